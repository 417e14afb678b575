"""Layer, RMS and group norm."""

from .. import _native
from .._core.arrays import Array
from .._core.formats import FormatLike

_LAYER, _RMS, _GROUP = _native.NormKind.layer, _native.NormKind.rms, _native.NormKind.group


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
    return _native.normalize("layer_norm", _LAYER, x, 1, weight, bias, eps, out, out_dtype)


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
    return _native.normalize_backward("layer_norm_backward", _LAYER, dy, x, 1, weight, eps, out, out_dtype)


def rms_norm(
    x: Array,
    weight: Array | None = None,
    eps: float = 1e-6,
    *,
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """``x / sqrt(mean(x**2) + eps) * weight`` over the last axis. Arguments and NaNs are as for `layer_norm`."""
    return _native.normalize("rms_norm", _RMS, x, 1, weight, None, eps, out, out_dtype)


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
    return _native.normalize_backward("rms_norm_backward", _RMS, dy, x, 1, weight, eps, out, out_dtype)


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
    return _native.normalize("group_norm", _GROUP, x, groups, weight, bias, eps, out, out_dtype)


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
    return _native.normalize_backward("group_norm_backward", _GROUP, dy, x, groups, weight, eps, out, out_dtype)
