"""Casts, quantisation and the counts of what they lose, on either kind of machine. None allocates its result."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import mixprec as mxp

from ..harness import COPY, ML_DTYPES, TORCH, Backend, Candidate, Case, Check, Entry, Shape
from ..harness.accuracy import bits, require_close, rows_of, sample

SAMPLED_ROWS = 16
# For each block or integer format, a bound on the error of a row of normal values, under either rounding.
SCHEME_ERRORS = {"mxfp8": 0.06, "mxfp4": 0.25, "nvfp4": 0.2, "int8": 0.025, "int4": 0.25}
MOST_GAIN_ERROR = 0.04


def _arrays(result: Any) -> list[Any]:
    if isinstance(result, tuple):
        return [array for part in result for array in _arrays(part)]
    return list(result._parts) if isinstance(result, mxp.Quantized) else [result]


def _checker(backend: Backend, x: Any, fmt: Any, exact: bool) -> Check:
    rows = sample(x.shape[0], SAMPLED_ROWS)
    expected = rows_of(x, rows)

    def check(result: Any) -> float:
        results = (result[0], result[1].T) if isinstance(result, tuple) else (backend.own(result),)
        if exact:
            require_close(rows_of(results[0], rows), expected.astype(results[0].dtype), 0)
        values = [rows_of(each, rows) for each in results]
        if fmt in SCHEME_ERRORS:  # Their error is large, but has little bias, so a wrong scale shows in the gain.
            for each in values:
                require_close(np.vdot(each, expected), np.vdot(expected, expected), MOST_GAIN_ERROR)
        return max(require_close(each, expected, SCHEME_ERRORS.get(fmt) or mxp.finfo(fmt).eps / 2) for each in values)

    return check


def _case(
    backend: Backend, source: Callable[[], Any], function: Any, fmt: Any, *, reads: int = 1, exact: bool = False
) -> tuple[Case, list[tuple[Any, Any]]]:
    """The case for `function(source(), out=...)`, and its sets of arrays: each an input and a zeroed output."""

    def make() -> tuple[Any, Any]:
        x = source()
        out = function(x)
        for array in _arrays(out):
            bits(array).fill(0)
        return x, out

    def run(x: Any, out: Any) -> Any:
        return function(x, out=out)

    x, out = make()
    nbytes = reads * sum(array.nbytes for array in _arrays(x)) + sum(array.nbytes for array in _arrays(out))
    sets = backend.sets(nbytes, make)
    ours = Candidate([partial(run, *each) for each in sets], _checker(backend, x, fmt, exact))
    baselines: dict[str, Callable[[], Candidate]] = {COPY: partial(backend.copy, math.prod(x.shape), nbytes)}
    return Case(ours, baselines, nbytes=nbytes, reset=lambda: bits(_arrays(sets[0][1])[0]).fill(0)), sets


def _rounded(function: Any, rounding: str, **options: Any) -> Any:
    return partial(function, rounding=rounding, rng=mxp.Generator(1) if rounding == "stochastic" else None, **options)


def cast(backend: Backend, shape: Shape, source: str, target: str, rounding: str = "nearest") -> Case:
    x, function = backend.normal(shape, 0), _rounded(mxp.cast, rounding, fmt=target)
    case, sets = _case(backend, partial(mxp.cast, x, source), function, target, exact=rounding == "nearest")

    def pytorchs() -> Candidate:
        runs = [partial(backend.tensors(out).copy_, backend.tensors(x)) for x, out in sets]
        return Candidate([*runs], case.ours.check, "torch")

    def numpys() -> Any:
        np.copyto(sets[0][1], sets[0][0], casting="unsafe")
        return sets[0][1]

    if rounding == "nearest":
        case.baselines[TORCH] = pytorchs
        if isinstance(x, np.ndarray):
            case.baselines[ML_DTYPES] = lambda: Candidate([numpys], case.ours.check)
    return case


def round_to(backend: Backend, shape: Shape, source: str, rounding: str) -> Case:
    fmt = mxp.Format(5, 2)
    function = _rounded(mxp.round_to, rounding, fmt=fmt)
    return _case(backend, partial(mxp.cast, backend.normal(shape, 0), source), function, fmt)[0]


def quantize(backend: Backend, shape: Shape, source: str, name: str, block: Any, rounding: str = "nearest") -> Case:
    """`name` is quantize or quantize_with_transpose, and `block` may be "delayed"."""
    if block == "delayed":
        scaling = mxp.DelayedScaling()
        scaling.quantize([8.0])
        scaling.update()
        function = _rounded(getattr(scaling, name), rounding)
    else:
        function = _rounded(getattr(mxp, name), rounding, block=block)
    reads = 2 if block is None or (block == (1, -1) and name != "quantize") else 1
    return _case(backend, partial(mxp.cast, backend.normal(shape, 0), source), function, "e4m3", reads=reads)[0]


def quantize_to_scheme(
    backend: Backend, shape: Shape, source: str, name: str, scheme: str, rounding: str = "nearest"
) -> Case:
    function = _rounded(getattr(mxp, name), rounding, fmt=scheme)
    reads = 2 if scheme == "nvfp4" or (scheme == "int8" and name != "quantize") else 1
    return _case(backend, partial(mxp.cast, backend.normal(shape, 0), source), function, scheme, reads=reads)[0]


def dequantize(backend: Backend, shape: Shape, target: str, fmt: str = "e4m3") -> Case:
    source = partial(mxp.quantize, backend.normal(shape, 0), fmt, block=(128, 128) if fmt == "e4m3" else None)
    return _case(backend, source, partial(mxp.Quantized.dequantize, dtype=target), target)[0]


def at_shape(backend: Backend, shape: Shape) -> Iterator[Entry]:
    """The main casts of a matrix whose shape the user gave."""
    size = "{}x{}".format(*shape)
    for source, target in (("fp32", "bf16"), ("bf16", "e4m3")):
        yield Entry(
            f"cast {source} to {target}, {size}", partial(cast, backend, shape, source, target), is_default=True
        )
    for name in ("quantize", "quantize_with_transpose"):
        for block in (None, (1, 128), (128, 128)):
            make = partial(quantize, backend, shape, "bf16", name, block)
            yield Entry(f"{name} bf16, block={block}, {size}", make, is_default=name == "quantize")


def analyze(backend: Backend, shape: Shape, source: str) -> Case:
    wide = backend.normal(shape, 0)
    nbytes = wide.size * mxp.finfo(source).bits // 8
    sets = backend.sets(nbytes, partial(mxp.cast, wide, source))
    sizes = abs(sets[0].astype(np.float32))
    flushed = np.array(int(((sizes > 0) & (sizes <= 2.0**-10)).sum()) / wide.size)  # Half of e4m3's least value.
    ours = Candidate(
        [partial(mxp.analyze, x, "e4m3") for x in sets],
        lambda report: require_close(np.array(report.flushed), flushed, 1e-9),
        "waits",
    )
    return Case(ours, {COPY: partial(backend.copy, wide.size, nbytes)}, nbytes=nbytes)


def lost_updates(backend: Backend, shape: Shape) -> Case:
    """Updates of about the spacing of bf16 weights. Both are bf16, so those that come near a tie add exactly."""
    weights, updates = backend.drawn(shape, 0, "bf16"), mxp.cast(backend.normal(shape, 1) / 256, "bf16")
    nbytes = weights.nbytes + updates.nbytes
    sets = backend.sets(nbytes, lambda: (weights.copy(), updates.copy()))
    sums = (weights.astype(np.float32) + updates.astype(np.float32)).astype(weights.dtype)
    moving = updates.astype(np.float32) != 0
    lost = np.array(int(((bits(sums) == bits(weights)) & moving).sum()) / int(moving.sum()))
    runs = [partial(mxp.lost_updates, *each, "bf16") for each in sets]
    ours = Candidate([*runs], lambda share: require_close(np.array(share), lost, 1e-9), "waits")
    return Case(ours, {COPY: partial(backend.copy, weights.size, nbytes)}, nbytes=nbytes)
