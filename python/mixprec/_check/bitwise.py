"""The operations that have the same bits on every processor."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import mixprec as mxp

from .. import _native
from .._core.arrays import Array, Shape
from .data import Data
from .operation import Operation, Options, Setup

_WIDE, _FP8 = ("fp32", "bf16", "fp16"), ("e4m3", "e5m2")
_ROUNDINGS = ("nearest", "stochastic", "toward_zero")
_BLOCKS = [None, (1, 128), (128, 128), (128, 1), (1, -1), (-1, 1), (1, 32), (3, 50)]
_EDGES = (np.nan, np.inf, -np.inf, 0.0, -0.0, 464.5, 65520.0, 3.4e38, 2.0**-10, 2.0**-25, -(2.0**-130))
_PEAK = -192.0  # It is larger than any other element, so a maximum that misses a part of the array shows.


def _shapes(sms: int) -> list[Shape]:
    """Shapes that are ragged, tiny, aligned, and large enough that every SM takes several tiles."""
    return [(131, 301), (3, 5), (256, 512), (8 * sms, 4104)]


def _seeded(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """Each call draws the same random bits."""
    if options.get("rounding") == "stochastic":
        return lambda *arrays: function(*arrays, **options, rng=mxp.Generator(1))
    return partial(function, **options)


def _on_edges(function: Callable[..., Any], data: Data, shape: Shape, source: str, **options: Any) -> Setup:
    return Setup({"x": data.with_values(data.normal(shape, source), *_EDGES)}, _seeded(function, options))


def _with_peak(function: Callable[..., Any], data: Data, shape: Shape, source: str, **options: Any) -> Setup:
    return Setup({"x": data.with_values(data.normal(shape, source), _PEAK)}, _seeded(function, options))


def _dequantize(data: Data, shape: Shape, source: str, block: Any, dtype: str) -> Setup:
    return Setup({"q": mxp.quantize(data.normal(shape, "fp32"), source, block=block)}, lambda q: q.dequantize(dtype))


def _quantize_swiglu(data: Data, shape: Shape, source: str) -> Setup:
    """SwiGLU's last bits depend on the processor, so the result is where the fused and the separate calls differ."""

    def differences(dy: Array, gate: Array, up: Array) -> list[Array]:
        fused = _native.quantize_swiglu(gate, up, None) + _native.quantize_swiglu(gate, up, dy)
        values = mxp.swiglu(gate, up), *mxp.swiglu_backward(dy, gate, up)
        separate = [part for x in values for q in mxp.quantize_with_transpose(x, block=(1, 128)) for part in q._parts]
        pairs = zip(map(mxp.to_host, fused), map(mxp.to_host, separate), strict=True)
        return [np.uint8(ours != theirs.view(ours.dtype)) for ours, theirs in pairs]

    return Setup({name: data.normal(shape, source) for name in ("dy", "gate", "up")}, differences)


def _gather(data: Data, shape: Shape, source: str) -> Setup:
    inputs = {"q": mxp.quantize(data.normal(shape, "fp32"), source), "rows": np.arange(-shape[0], shape[0], 3)}
    return Setup(inputs, lambda q, rows: q[rows])


def _quantize_groups(x: Array, **options: Any) -> list[Any]:
    """The groups are short, empty and long, and some rows follow the last."""
    rows = x.shape[0]
    direct, grouped = mxp.quantize_with_transpose(x, offsets=[rows // 64, rows // 64, rows - rows // 128], **options)
    return [direct, grouped, grouped.dequantize("bf16")]


def _copies(x: Array) -> Array:
    """A cast to the same type packs a view. One of these is a transpose, and the others are gathered."""
    return [mxp.cast(view, x.dtype) for view in (x.T, x[::-1, ::2], x[:, 1:])]


def _delayed_steps(x: Array, fmt: str) -> list[Any]:
    scaling, results = mxp.DelayedScaling(fmt, history=2), []
    for part in (x[:1], x, x[-1:]):
        results += [scaling.quantize(part), scaling.quantize_with_transpose(part)]
        scaling.update()
    return results


def _analysis(x: Array, fmt: str) -> dict[str, Any]:
    report = mxp.analyze(x, fmt, scale=2.0**-6)
    names = ("zeros", "flushed", "subnormal", "overflowed", "nonfinite", "amin", "amax", "histogram")
    return {name: getattr(report, name) for name in names}


def _lost_updates(data: Data, shape: Shape, source: str, fmt: str) -> Setup:
    inputs = {"weights": data.normal(shape, source), "updates": data.normal(shape, "fp32") / 512}
    return Setup(inputs, partial(mxp.lost_updates, fmt=fmt))


def _adamw(data: Data, shape: Shape, source: str, **options: Any) -> Setup:
    def steps(weights: Array, bias: Array, gradient: Array, bias_gradient: Array, overflow: Array) -> Any:
        optimizer = mxp.AdamW([weights, bias], max_grad_norm=1.0, **options)
        optimizer.lr = 0.01  # Setting it takes a kernel of its own.
        scaler = mxp.LossScaler(4.0, growth_interval=1)
        results = [optimizer.step([gradient, each], scaler) for each in (bias_gradient, overflow, bias_gradient)]
        return {
            "weights": [weights, bias],
            "state": optimizer.state_dict()["state"],
            "skipped": [result.skipped for result in results],
            "grad_norm": results[-1].grad_norm,
            "scale": scaler.get_scale(),
        }

    shapes = {"weights": shape, "bias": shape[1:], "gradient": shape, "bias_gradient": shape[1:]}
    inputs = {name: data.normal(each, source) for name, each in shapes.items()}
    return Setup({**inputs, "overflow": data.with_values(data.normal(shape[1:], source), np.inf)}, steps)


def _scaler_step(gradient: Array) -> list[Any]:
    scaler = mxp.LossScaler(3.0, growth_interval=1)
    loss = scaler.scale_loss(gradient[0, :1])
    unscaled, found = scaler.unscale([gradient])
    scaler.update(found)
    return [loss, unscaled, found, scaler.get_scale()]


def _clipped(gradient: Array) -> list[Array]:
    return [mxp.clip_grad_norm([gradient], 0.5), gradient]


def _accumulate(data: Data, shape: Shape, source: str, total: str = "fp32", rounding: str | None = None) -> Setup:
    def run(total: Array, grad: Array) -> Array:
        rng = mxp.Generator(1) if rounding == "stochastic" else None
        return mxp.accumulate(total, grad, 0.3, rounding=rounding, rng=rng)

    return Setup({"total": data.normal(shape, total), "grad": data.normal(shape, source)}, run)


def _operation(setup: Callable[..., Setup], sources: tuple[str, ...], options: list[Options]) -> Operation:
    """An operation whose cases use every source type and every set of options at least once."""
    count = max(len(sources), len(options))
    variants = itertools.islice(zip(itertools.cycle(sources), itertools.cycle(options)), count)
    return Operation(setup, _shapes, list(variants))


_CASTS = [
    (source, {"fmt": fmt, "rounding": rounding, "saturate": index % 2 == 1})
    for index, (source, fmt) in enumerate(itertools.product(("fp32", "bf16"), ("bf16", "fp16", "tf32", *_FP8)))
    for rounding in _ROUNDINGS
]
_CASTS += [(source, {"fmt": fmt}) for source in ("fp64", "fp16", *_FP8) for fmt in ("fp32", "bf16")]
_HALF_TOTALS: list[Options] = [{"total": fmt, "rounding": mode} for fmt in ("bf16", "fp16") for mode in _ROUNDINGS]
_QUANTIZERS: list[Options] = [
    *({"block": block} for block in _BLOCKS),
    *({"fmt": "e5m2", "block": block, "rounding": "stochastic", "power_of_two": True} for block in _BLOCKS[:3]),
]
_SCHEMES = ("mxfp8", "mxfp4", "nvfp4", "int8", "int4")
_BLOCK_QUANTIZERS: list[Options] = [
    *({"fmt": fmt, "rounding": rounding} for rounding in _ROUNDINGS[:2] for fmt in _SCHEMES),
    {"fmt": "mxfp4", "scale_rule": "even"},
    {"fmt": "nvfp4", "block": (16, 16)},
    {"fmt": "int8", "block": (-1, 1)},
]
_GROUP_QUANTIZERS: list[Options] = [
    *({"block": block} for block in ((1, 128), (1, -1), (1, 32))),
    {"fmt": "e5m2", "block": (1, 128), "rounding": "stochastic"},
    {"fmt": "mxfp8"},
]
_SUMS: list[Options] = [
    *({"axis": axis} for axis in (None, 0, 1)),
    {"axis": 1, "accumulator": "bf16", "rounding": "stochastic"},
    {"axis": 0, "accumulator": "bf16", "method": "naive"},
    {"axis": 1, "accumulator": "fp16", "method": "kahan"},
]
_OPTIMIZERS: list[Options] = [
    {"update": "master"},
    {"update": "kahan"},
    {},
    {"update": "stochastic", "moments": "bf16"},
    {"update": "nearest"},
]

CASTS = {
    "cast": Operation(partial(_on_edges, mxp.cast), _shapes, _CASTS),
    "round_to": _operation(
        partial(_on_edges, mxp.round_to), _WIDE, [{"fmt": fmt, "rounding": each} for fmt in _FP8 for each in _ROUNDINGS]
    ),
    "ulp": _operation(partial(_on_edges, mxp.ulp), _WIDE, [{"fmt": "e4m3"}, {"fmt": "fp16"}]),
    "copy": _operation(partial(_with_peak, _copies), ("fp32", "bf16", "e4m3"), [{}]),
}
QUANTIZATION = {
    "amax": _operation(partial(_with_peak, mxp.amax), (*_WIDE, "e4m3"), [{}]),
    "quantize": _operation(partial(_with_peak, mxp.quantize), ("bf16", "fp32"), _QUANTIZERS),
    "quantize_with_transpose": _operation(
        partial(_with_peak, mxp.quantize_with_transpose), ("fp32", "bf16", "fp16"), _QUANTIZERS
    ),
    "quantize_with_transpose, of swiglu": _operation(_quantize_swiglu, ("bf16", "fp16"), [{}]),
    "quantize_with_transpose, groups": _operation(partial(_with_peak, _quantize_groups), _WIDE, _GROUP_QUANTIZERS),
    "dequantize": _operation(
        _dequantize, _FP8, [{"block": block, "dtype": dtype} for block, dtype in zip(_BLOCKS, itertools.cycle(_WIDE))]
    ),
    "quantize, block formats": _operation(partial(_with_peak, mxp.quantize), _WIDE, _BLOCK_QUANTIZERS),
    "quantize_with_transpose, block formats": _operation(
        partial(_with_peak, mxp.quantize_with_transpose), _WIDE, _BLOCK_QUANTIZERS
    ),
    "dequantize, block formats": _operation(_dequantize, _SCHEMES, [{"block": None, "dtype": each} for each in _WIDE]),
    "gather": _operation(_gather, ("mxfp4", "nvfp4", "int8"), [{}]),
    "DelayedScaling": _operation(partial(_with_peak, _delayed_steps), ("bf16", "fp32"), [{"fmt": fmt} for fmt in _FP8]),
}
SUMS = {
    function.__name__: _operation(partial(_with_peak, function), _WIDE, _SUMS)
    for function in (mxp.sum, mxp.mean, mxp.norm, mxp.cumsum)
}
TRAINING = {
    "AdamW": _operation(_adamw, ("bf16", "fp16", "fp32"), _OPTIMIZERS),
    "LossScaler": _operation(partial(_with_peak, _scaler_step), _WIDE, [{}]),
    "clip_grad_norm": _operation(partial(_with_peak, _clipped), _WIDE, [{}]),
    "accumulate": _operation(_accumulate, _WIDE, [{}, {}, {}, *_HALF_TOTALS]),
}
DIAGNOSIS = {
    "analyze": _operation(partial(_on_edges, _analysis), (*_WIDE, "fp64"), [{"fmt": "e4m3"}, {"fmt": "fp16"}]),
    "lost_updates": _operation(_lost_updates, ("fp32", "bf16"), [{"fmt": "bf16"}]),
    "sum_error_bound": _operation(partial(_with_peak, mxp.sum_error_bound), ("fp32", "bf16"), [{"fmt": "fp32"}]),
}
