"""Layer, RMS and group norm."""

import math
from typing import NamedTuple

from .._core.arguments import integer, number
from .._core.arrays import Array
from .._core.autograd import without_gradient
from .._core.formats import FP32, FormatLike
from .rowwise_call import Island, Result, RowFunction


class _Layout(NamedTuple):
    channels: int
    groups: int = 1
    spatial: int = 1
    centered: bool = True


def _last_axis(call: Island, centered: bool = True) -> _Layout:
    channels = call.require_axes("x", 1, "(..., n)")[-1]
    for name in ("weight", "bias"):
        call.require_shape(name, (channels,), "like x's last axis (reshape both to normalise over several)")
    return _Layout(channels, centered=centered)


def _grouped(call: Island, groups: int) -> _Layout:
    _, channels, *spatial = call.require_axes("x", 2, "(batch, channels, ...)")
    groups = integer(call.function, "groups", groups, 1, max(channels, 1))
    if channels % groups:
        raise ValueError(f"{call.function}: groups is {groups}; pass a divisor of x's {channels} channels")
    for name in ("weight", "bias"):
        call.require_shape(name, (channels,), "one for each of x's channels")
    return _Layout(channels, groups, math.prod(spatial))


def _run(call: Island, layout: _Layout, eps: float, result: Result, sums: list[Result]) -> None:
    """The forward pass, or with `sums` the backward one."""
    columns = layout.channels // layout.groups * layout.spatial
    dweight, dbias, *_ = *(each.elements[0] for each in sums), 0, 0
    weights = call.operand("weight"), call.operand("bias")
    call.run_rows(
        RowFunction.NORM_BACKWARD if sums else RowFunction.NORM,
        (call.views["x"].size // columns, columns),
        call.operand("x"),
        call.operand("dy") if sums else None,
        result.elements,
        norm=(*weights, eps, layout.centered, layout.groups, layout.spatial, dweight, dbias),
    )


def _forward(call: Island, layout: _Layout, eps: float, out: Array | None, out_dtype: FormatLike | None) -> Array:
    x, eps = call.views["x"], number(call.function, "eps", eps, 0)
    result = Result(call, x.shape, call.types["x"], out, out_dtype)
    if x.size:
        _run(call, layout, eps, result, [])
    return result.finish()


def _backward(
    call: Island, layout: _Layout, eps: float, out: Array | None, out_dtype: FormatLike | None
) -> list[Array]:
    x, eps = call.views["x"], number(call.function, "eps", eps, 0)
    call.require_shape("dy", x.shape, "like x")
    dx = Result(call, x.shape, call.types["x"], out, out_dtype)
    sums = [Result(call, (layout.channels,), FP32) for _ in range(1 + layout.centered)]
    if x.size:
        _run(call, layout, eps, dx, sums)
    else:
        for each in sums:
            each.clear()
    return [each.finish() for each in (dx, *sums)]


@without_gradient
def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """``(x - mean) / sqrt(variance + eps) * weight + bias`` over the last axis, worked out in float32.

    The variance is the biased one. Any finite row works, however large its mean or its values. A row that holds
    an infinity or a NaN comes out all NaN.

    Args:
        x: A floating-point array with any strides.
        weight: As long as the last axis, in any floating-point dtype. None is ones.
        bias: Likewise. None is zeros.
        eps: Zero or more.
        out: Where to write. It may be any view that overlaps no input.
        out_dtype: The result's dtype. By default it is `out`'s, else float32 under `autocast`, else `x`'s.
    """
    call = Island("layer_norm", {"x": x}, weight=weight, bias=bias)
    return _forward(call, _last_axis(call), eps, out, out_dtype)


@without_gradient
def layer_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of `layer_norm`'s inputs, given its output's gradient `dy`.

    Returns:
        ``(dx, dweight, dbias)``. `out` and `out_dtype` are for `dx`, which by default has `x`'s dtype. The others
        are float32, summed in a fixed order, and are there even if `weight` is None.
    """
    call = Island("layer_norm_backward", {"x": x, "dy": dy}, weight=weight)
    dx, dweight, dbias = _backward(call, _last_axis(call), eps, out, out_dtype)
    return dx, dweight, dbias


@without_gradient
def rms_norm(
    x: Array,
    weight: Array | None = None,
    eps: float = 1e-6,
    *,
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """``x / sqrt(mean(x**2) + eps) * weight`` over the last axis. Arguments and NaNs are as for `layer_norm`."""
    call = Island("rms_norm", {"x": x}, weight=weight)
    return _forward(call, _last_axis(call, centered=False), eps, out, out_dtype)


@without_gradient
def rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    eps: float = 1e-6,
    *,
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> tuple[Array, Array]:
    """``(dx, dweight)`` for `rms_norm`, on the terms of `layer_norm_backward`."""
    call = Island("rms_norm_backward", {"x": x, "dy": dy}, weight=weight)
    dx, dweight = _backward(call, _last_axis(call, centered=False), eps, out, out_dtype)
    return dx, dweight


@without_gradient
def group_norm(
    x: Array,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """Standardise each group of each sample's channels, then apply each channel's weight and bias.

    `x` has shape ``(batch, channels, ...)``, and `groups` divides the channels. The rest is as for `layer_norm`.
    """
    call = Island("group_norm", {"x": x}, weight=weight, bias=bias)
    return _forward(call, _grouped(call, groups), eps, out, out_dtype)


@without_gradient
def group_norm_backward(
    dy: Array,
    x: Array,
    groups: int,
    weight: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)`` for `group_norm`, on the terms of `layer_norm_backward`."""
    call = Island("group_norm_backward", {"x": x, "dy": dy}, weight=weight)
    dx, dweight, dbias = _backward(call, _grouped(call, groups), eps, out, out_dtype)
    return dx, dweight, dbias
