"""The fp32 ops. A GPU's last bits differ from the CPU's, within the bounds of docs/guide/fp32-ops.md."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import mixprec as mxp

from .._core.arrays import Array, Shape
from .cases import Arrays
from .data import Data
from .operation import Operation, Options, Setup

_EPS = 1e-3
_IGNORED = -100


def _within(*scales: Array, ulps: float = 1) -> Callable[[Arrays], Arrays]:
    """Each result's bound, doubled, since the CPU may be that far from the exact value on the other side."""

    def tolerance(result: Array, scale: Array) -> Array:
        # The exact value may lie just past a power of two, where an ulp is twice as large.
        ulp = mxp.ulp(_size(result) * np.float32(1 + 2**-6), result.dtype)
        return 2 * np.maximum(np.maximum(ulps * ulp, 2.0**-19 * scale), 2.0**-125)

    return lambda results: {name: tolerance(x, scale) for (name, x), scale in zip(results.items(), scales, strict=True)}


def _floats(x: Array) -> Array:
    return mxp.cast(x, "fp32")


def _size(x: Array) -> Array:
    return np.abs(_floats(x))


def _probability_scale(x: Array) -> Array:
    x = _floats(x)
    return mxp.softmax(x) * (1 + (x.max(-1, keepdims=True) - x) / 4)


def _softmax(data: Data, shape: Shape, fmt: str) -> Setup:
    x = data.normal(shape, fmt)
    return Setup({"x": x}, mxp.softmax, _within(_probability_scale(x)))


def _log_softmax(data: Data, shape: Shape, fmt: str) -> Setup:
    x = data.normal(shape, fmt)
    return Setup({"x": x}, mxp.log_softmax, _within(1 + _size(mxp.log_softmax(x))))


def _softmax_backward(data: Data, shape: Shape, fmt: str) -> Setup:
    dy, y = data.normal(shape, fmt), mxp.softmax(data.normal(shape, fmt))
    terms = _size(dy) * _floats(y)
    return Setup({"dy": dy, "y": y}, mxp.softmax_backward, _within(terms + _floats(y) * terms.sum(-1, keepdims=True)))


def _log_softmax_backward(data: Data, shape: Shape, fmt: str) -> Setup:
    dy, y = data.normal(shape, fmt), mxp.log_softmax(data.normal(shape, fmt))
    scale = _size(dy) + np.exp(_floats(y)) * _size(dy).sum(-1, keepdims=True)
    return Setup({"dy": dy, "y": y}, mxp.log_softmax_backward, _within(scale))


def _norm(kind: str, backward: bool, data: Data, shape: Shape, fmt: str) -> Setup:
    """In every shape the channels are the second axis."""
    x, dy, weight, bias = (data.normal(each, fmt) for each in (shape, shape, shape[1:2], shape[1:2]))
    groups = [math.gcd(shape[1], 2)] if kind == "group" else []
    rows = _floats(x).reshape(shape[0] * math.prod(groups), -1)
    centered = rows if kind == "rms" else rows - rows.mean(1, keepdims=True)
    slope = 1 / np.sqrt(np.square(centered).mean(1, keepdims=True) + _EPS)
    spread = 1 + np.abs(centered * slope)
    weight_size, bias_size = (_size(each).reshape(-1, *[1] * (len(shape) - 2)) for each in (weight, bias))
    if not backward:
        forward = getattr(mxp, f"{kind}_norm")
        inputs = {"x": x, "weight": weight} if kind == "rms" else {"x": x, "weight": weight, "bias": bias}
        scale = weight_size * spread.reshape(shape) + (0 if kind == "rms" else bias_size)
        return Setup(inputs, lambda x, *parameters: forward(x, *groups, *parameters, _EPS), _within(scale))
    gradients, dy_size, others = getattr(mxp, f"{kind}_norm_backward"), _size(dy), (0, *range(2, len(shape)))
    dx_scale = slope * (dy_size * weight_size).reshape(rows.shape).max(1, keepdims=True) * spread
    scales = dx_scale.reshape(shape), (dy_size * spread.reshape(shape)).sum(others), dy_size.sum(others)
    return Setup(
        {"dy": dy, "x": x, "weight": weight},
        lambda dy, x, weight: gradients(dy, x, *groups, weight, _EPS),
        _within(*scales[: 2 if kind == "rms" else 3]),
    )


def _classified(data: Data, shape: Shape, fmt: str) -> Arrays:
    targets = data.rng.integers(0, shape[1], shape[0])
    targets[1::4] = _IGNORED
    return {"logits": data.normal(shape, fmt), "targets": targets}


def _cross_entropy(data: Data, shape: Shape, fmt: str, reduction: str) -> Setup:
    inputs, loss = _classified(data, shape, fmt), partial(mxp.cross_entropy, reduction=reduction)
    return Setup(inputs, loss, _within(1 + _size(loss(*inputs.values()))))


def _cross_entropy_backward(data: Data, shape: Shape, fmt: str, reduction: str) -> Setup:
    inputs, dloss = _classified(data, shape, fmt), 1024.0
    logits, targets = inputs.values()
    counted = (targets != _IGNORED)[:, None]
    share = np.float32(dloss / (counted.sum() if reduction == "mean" else 1)) * counted
    scale = share * (_probability_scale(logits) + (np.arange(shape[1]) == targets[:, None]))
    return Setup(inputs, partial(mxp.cross_entropy_backward, dloss, reduction=reduction), _within(scale))


def _squared_error(function: Callable[..., Array], data: Data, shape: Shape, fmt: str, reduction: str) -> Setup:
    x, target, call = data.normal(shape, fmt), data.normal(shape, fmt), partial(function, reduction=reduction)
    return Setup({"x": x, "target": target}, call, _within(_size(call(x, target))))


def _elementwise(
    function: Callable[..., Array], ulps: float, data: Data, shape: Shape, fmt: str, *, positive: bool = False
) -> Setup:
    x = _floats(data.normal(shape, fmt)) / 2
    x = mxp.cast(np.abs(x) + 2.0**-10 if positive else x, fmt)
    return Setup({"x": x}, function, _within(0, ulps=ulps if fmt == "fp32" else 1))


def _swiglu(data: Data, shape: Shape, fmt: str) -> Setup:
    gate, up = data.normal(shape, fmt), data.normal(shape, fmt)
    return Setup({"gate": gate, "up": up}, mxp.swiglu, _within(_size(mxp.swiglu(gate, up))))


def _swiglu_backward(data: Data, shape: Shape, fmt: str) -> Setup:
    dy, gate, up = (data.normal(shape, fmt) for _ in range(3))
    dgate_scale = _size(dy) * _size(up) * (1 + _size(gate)) / (1 + np.exp(-_floats(gate)))
    return Setup(
        {"dy": dy, "gate": gate, "up": up}, mxp.swiglu_backward, _within(dgate_scale, _size(mxp.swiglu(gate, dy)))
    )


def _row_shapes(sms: int) -> list[Shape]:
    """Rows that take a thread, a warp, a CTA, a cluster and the whole GPU, and then several rows for every SM."""
    few = [(19, 77), (3, 4101), (41, 10), (33, 64), (6, 1024), (11, 12_290), (5, 50_257), (1, 300_001)]
    return [*few, (8 * sms + 1, 1000), (40 * sms + 1, 256)]


def _image_shapes(sms: int) -> list[Shape]:
    return [(5, 8, 49), (2, 6, 600), (7, 12, 1), (2, 260, 65), (1, 4, 100_001), (2 * sms + 1, 8, 512)]


def _flat_shapes(sms: int) -> list[Shape]:
    return [(8195,), (5,), (16_384 * sms + 3,)]


def _operation(setup: Callable[..., Setup], shapes: Callable[[int], list[Shape]], *options: Options) -> Operation:
    formats = ("bf16", "fp32", "fp16")
    return Operation(setup, shapes, list(zip(formats, options or [dict[str, Any]()] * 3, strict=True)))


_REDUCTIONS = [{"reduction": reduction} for reduction in ("mean", "none", "mean")]

FP32_OPS = {
    "softmax": _operation(_softmax, _row_shapes),
    "softmax_backward": _operation(_softmax_backward, _row_shapes),
    "log_softmax": _operation(_log_softmax, _row_shapes),
    "log_softmax_backward": _operation(_log_softmax_backward, _row_shapes),
    **{
        f"{kind}_norm{'_backward' * backward}": _operation(partial(_norm, kind, backward), shapes)
        for kind, shapes in (("layer", _row_shapes), ("rms", _row_shapes), ("group", _image_shapes))
        for backward in (False, True)
    },
    "cross_entropy": _operation(_cross_entropy, _row_shapes, *_REDUCTIONS),
    "cross_entropy_backward": _operation(_cross_entropy_backward, _row_shapes, *_REDUCTIONS),
    "mse_loss": _operation(partial(_squared_error, mxp.mse_loss), _flat_shapes, *_REDUCTIONS),
    "mse_loss_backward": _operation(
        partial(_squared_error, partial(mxp.mse_loss_backward, 3.0)), _flat_shapes, *_REDUCTIONS
    ),
    "swiglu": _operation(_swiglu, _flat_shapes),
    "swiglu_backward": _operation(_swiglu_backward, _flat_shapes),
    "exp": _operation(partial(_elementwise, mxp.exp, 3), _flat_shapes),
    "log": _operation(partial(_elementwise, mxp.log, 3, positive=True), _flat_shapes),
    "pow": _operation(partial(_elementwise, partial(mxp.pow, p=1.5), 7, positive=True), _flat_shapes),
}
