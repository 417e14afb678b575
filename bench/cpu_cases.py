"""The CPU back end beside a plain copy, NumPy, ml_dtypes and, where it is installed, PyTorch."""

import importlib.util
import platform
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import cpu_islands
import cpu_training
import linear_layer
import mixprec as mxp
from harness import OURS, Case, Contender, Named, Sampler, Work, normal, require_close, require_equal
from mixprec import _native

DTYPES = {
    "fp32": np.float32,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
NARROW = ["bf16", "fp16", "e4m3", "e5m2"]
COPY = "copy"


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    cpu = names[0].partition(": ")[2] if names else platform.machine()
    return {"cpu": cpu, "instructions": _native.get_cpu_level(), "threads": mxp.get_num_threads()}


def time_once(work: Work) -> Sampler:
    return partial(timeit.timeit, work, number=1)


def make_sampler(work: Work) -> Sampler:
    def sample() -> float:
        time.sleep(0.15)  # The last contender's threads spin for a while before they sleep.
        work()
        return time_once(work)()

    return sample


def _copy(x: Any) -> Contender:
    target = np.empty_like(x)
    return Contender(lambda: np.copyto(target, x), lambda: require_equal(target, x))


def _nearest_cast(wide: Any, source: str, target: str) -> Case:
    x = wide.astype(DTYPES[source])
    expected = x.astype(DTYPES[target])

    def writer(write: Callable[[Any], object]) -> Contender:
        out = np.zeros_like(expected)
        return Contender(lambda: write(out), lambda: require_equal(out, expected))

    contenders = {
        OURS: writer(lambda out: mxp.cast(x, target, out=out)),
        COPY: _copy(wide),
        "ml_dtypes": writer(lambda out: np.copyto(out, x, casting="unsafe")),
    }
    if importlib.util.find_spec("torch"):
        import torch

        result = np.zeros_like(expected)
        tensor, into = (mxp.asarray(array, like=torch.empty(0)) for array in (x, result))
        contenders["torch"] = Contender(lambda: into.copy_(tensor), lambda: require_equal(result, expected))
    return Case(contenders, {COPY: 1.0, "torch": 1.1}, nbytes=x.nbytes + expected.nbytes)


def _stochastic_cast(x: Any, target: str) -> Case:
    out = mxp.cast(x, target)
    ours = Contender(
        lambda: mxp.cast(x, target, rounding="stochastic", out=out),
        lambda: require_close(out, x, mxp.finfo(target).eps / 2),
    )
    return Case({OURS: ours, COPY: _copy(x)}, {COPY: 2.0}, nbytes=x.nbytes + out.nbytes)


def _quantize(wide: Any, source: str, block: tuple[int, int] | None) -> Case:
    x = wide.astype(DTYPES[source])
    out = mxp.quantize(np.zeros_like(x), block=block)
    ours = Contender(lambda: mxp.quantize(x, block=block, out=out), lambda: require_close(out.dequantize(), x, 0.04))
    return Case({OURS: ours, COPY: _copy(wide)}, {COPY: 1.25 if block else 2.0}, nbytes=x.nbytes + x.size)


def _round_to(x: Any) -> Case:
    """gfloat is given its noise, so only its rounding is timed."""
    import gfloat
    from gfloat.formats import format_info_ocp_e5m2

    noise, out, results = np.random.default_rng(1).integers(0, 1 << 16, x.shape), np.zeros_like(x), {}

    def rival() -> None:
        mode = gfloat.RoundMode.StochasticFastest
        results["gfloat"] = gfloat.round_ndarray(format_info_ocp_e5m2, x, mode, srbits=noise, srnumbits=16)

    contenders = {
        OURS: Contender(
            lambda: mxp.round_to(x, mxp.Format(5, 2), rounding="stochastic", out=out),
            lambda: require_close(out, x, 0.125),
        ),
        COPY: _copy(x),
        "gfloat": Contender(rival, lambda: require_close(results["gfloat"], x, 0.125)),
    }
    return Case(contenders, {"gfloat": 0.01}, nbytes=2 * x.nbytes)


def _delayed(wide: Any, source: str) -> Case:
    x, scaling = wide.astype(DTYPES[source]), mxp.DelayedScaling()
    out = mxp.quantize(np.zeros_like(x))
    ours = Contender(
        lambda: (scaling.quantize(x, out=out), scaling.update()),  # type: ignore[func-returns-value]
        lambda: require_close(out.dequantize(), x, 0.04),
    )
    return Case({OURS: ours, COPY: _copy(wide)}, {COPY: 1.25}, nbytes=x.nbytes + x.size)


def _with_transpose(wide: Any, source: str, block: tuple[int, int] | None) -> Case:
    x = wide.astype(DTYPES[source])
    out = mxp.quantize_with_transpose(np.zeros_like(x), block=block)
    ours = Contender(
        lambda: mxp.quantize_with_transpose(x, block=block, out=out),
        lambda: require_close([out[0].dequantize(), out[1].dequantize().T], x, 0.04),
    )
    return Case({OURS: ours, COPY: _copy(wide)}, {COPY: 2.5}, nbytes=x.nbytes + 2 * x.size)


def _dequantize(x: Any) -> Case:
    q, out = mxp.quantize(x, block=(128, 128)), np.zeros_like(x)
    ours = Contender(lambda: q.dequantize(out=out), lambda: require_close(out, x, 0.04))
    return Case({OURS: ours, COPY: _copy(x)}, nbytes=x.nbytes + x.size)


def _matmul(size: int, emulate: str | None) -> Case:
    qx, qw = (
        mxp.quantize(normal((size, size), 1), block=(1, 128)),
        mxp.quantize(normal((size, size), 2), block=(128, 128)),
    )
    x, w = qx.dequantize(), qw.dequantize()
    expected = x[:64].astype(np.float64) @ w.T
    out, full = np.zeros((size, size), ml_dtypes.bfloat16), np.zeros((size, size), np.float32)
    contenders = {
        OURS: Contender(
            lambda: mxp.matmul(qx, qw.T, out=out, emulate=emulate), lambda: require_close(out[:64], expected, 0.004)
        ),
        "numpy fp32": Contender(lambda: np.matmul(x, w.T, out=full), lambda: require_close(full[:64], expected, 1e-5)),
    }
    return Case(contenders, {"numpy fp32": 25 if emulate else 1.3}, flops=2 * size**3)


def cases(tiny: bool) -> Iterator[Named]:
    x, size = (normal((128, 256), 0), 128) if tiny else (normal((4096, 4096), 0), 2048)
    for fmt in NARROW:
        yield f"cast fp32 to {fmt}", partial(_nearest_cast, x, "fp32", fmt)
        yield f"cast {fmt} to fp32", partial(_nearest_cast, x, fmt, "fp32")
    for fmt in NARROW:
        yield f"cast fp32 to {fmt}, stochastic", partial(_stochastic_cast, x, fmt)
    for source in ("fp32", "bf16"):
        for block in (None, (1, 128), (128, 128), (128, 1), (1, -1)):
            yield f"quantize {source}, block={block}", partial(_quantize, x, source, block)
        yield f"quantize {source}, delayed", partial(_delayed, x, source)
        for block in (None, (1, 128), (128, 128), (1, -1)):
            yield f"quantize_with_transpose {source}, block={block}", partial(_with_transpose, x, source, block)
    yield "round_to fp32, stochastic", partial(_round_to, x)
    yield "dequantize to fp32, block=(128, 128)", partial(_dequantize, x)
    yield from cpu_islands.cases(tiny)
    yield from cpu_training.cases(tiny)
    if importlib.util.find_spec("torch"):
        yield from linear_layer.cases(tiny, "cpu", lambda work: work)
    for emulate in (None, "h100"):
        yield f"matmul e4m3 blocks {size}^3, emulate={emulate}", partial(_matmul, size, emulate)
