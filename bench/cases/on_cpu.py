"""The CPU's benchmarks. Those that need PyTorch, transformers or matplotlib are left out where it is missing."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import mixprec as mxp

from ..harness import GFLOAT, NUMPY, TORCH, Backend, Candidate, Case, Entry, Shape, baseline_module
from ..harness.accuracy import require_close
from ..harness.cpu_memory import peak_mib
from . import casts, conv, cpu_weights, host_time, linear, linear_loss, models, programs, swiglu, training
from .gemms import DEFAULT_KINDS, KINDS, Gemm
from .rowwise import ELEMENTWISE, both_ways, every_fp32_op

NARROW = ("bf16", "fp16", "e4m3", "e5m2")
FP32_OP_TAGS = {"softmax": "softmax", "log_softmax": "softmax", "layer_norm": "norms", "group_norm": "norms"}


def _weighed(make: Callable[..., Case], *arguments: Any) -> Callable[[], Case]:
    def weighed() -> Case:
        case = make(*arguments)
        case.weigh = peak_mib
        return case

    return weighed


def _round_to(backend: Backend, shape: Shape) -> Case:
    case = casts.round_to(backend, shape, "fp32", "stochastic")

    def gfloats() -> Candidate:
        """gfloat is given its random bits, so only its rounding is timed."""
        gfloat = baseline_module("gfloat")
        from gfloat.formats import format_info_ocp_e5m2 as e5m2

        x, random_bits = backend.normal(shape, 0), np.random.default_rng(1).integers(0, 1 << 16, shape)
        mode = gfloat.RoundMode.StochasticFastest
        return Candidate(
            [partial(gfloat.round_ndarray, e5m2, x, mode, srbits=random_bits, srnumbits=16)], case.ours.check
        )

    case.baselines[GFLOAT] = gfloats
    return case


def _matmul(backend: Backend, gemm: Gemm, emulate: str | None = None) -> Case:
    """NumPy multiplies the same values in float32."""
    kind = KINDS[gemm.kind]
    ours_x, ours_w = (
        kind.operand(backend.normal((gemm.m, gemm.k), 1), 0),
        kind.operand(backend.normal((gemm.n, gemm.k), 2), 1),
    )
    x, w = (each.dequantize() if kind.is_fp8 else each.astype(np.float32) for each in (ours_x, ours_w))
    expected, full = x[:64].astype(np.float64) @ w.T, np.zeros((gemm.m, gemm.n), np.float32)
    work = partial(mxp.matmul, ours_x, ours_w.T, out=mxp.cast(full, "bf16"), emulate=emulate)
    ours = Candidate([work], lambda y: require_close(y[:64], expected, 0.004))
    baseline = Candidate([partial(np.matmul, x, w.T, out=full)], lambda y: require_close(y[:64], expected, 1e-5))
    return Case(ours, {NUMPY: lambda: baseline}, 2 * gemm.m * gemm.n * gemm.k)


def _product(backend: Backend, gemm: Gemm) -> Entry:
    return Entry(f"matmul {gemm.name}", partial(_matmul, backend, gemm), is_default=True)


def _casts(backend: Backend, shape: Shape) -> Iterator[Entry]:
    for fmt in NARROW:
        for tag, source, target, rounding in [
            ("narrow", "fp32", fmt, "nearest"),
            ("widen", fmt, "fp32", "nearest"),
            ("stochastic", "fp32", fmt, "stochastic"),
        ]:
            make = _weighed(casts.cast, backend, shape, source, target, rounding)
            yield Entry(f"cast {source} to {target}, {rounding}", make, (tag, "in place"), fmt in ("bf16", "e4m3"))
    quantizers: dict[str, dict[Any, str]] = {
        "quantize": {
            None: "tensor",
            **dict.fromkeys([(1, 128), (128, 128), (128, 1), (1, -1)], "blocks"),
            "delayed": "delayed",
        },
        "quantize_with_transpose": {(1, 128): "both 1x128", **dict.fromkeys([None, (128, 128), (1, -1)], "both")},
    }
    for source in ("fp32", "bf16"):
        for name, blocks in quantizers.items():
            for block, tag in blocks.items():
                make = _weighed(casts.quantize, backend, shape, source, name, block)
                tags = (tag, "in place") if name == "quantize" else (tag,)
                is_default = (name, source) == ("quantize", "bf16") and block in (None, (1, 128), (128, 128))
                yield Entry(f"{name} {source}, block={block}", make, tags, is_default)
        for scheme in casts.SCHEME_ERRORS:
            for name, rounding, tag in [
                ("quantize", "nearest", "nvfp4" if scheme == "nvfp4" else "block formats"),
                ("quantize", "stochastic", "block formats, other"),
                ("quantize_with_transpose", "nearest", "block formats, other"),
            ]:
                make_case = partial(casts.quantize_to_scheme, backend, shape, source, name, scheme, rounding)
                yield Entry(f"{name} {source} to {scheme}, {rounding}", make_case, (tag,))
            make_case = partial(casts.dequantize, backend, shape, source, scheme)
            yield Entry(f"dequantize {scheme} to {source}", make_case, ("block formats, back",))
        yield Entry(f"analyze {source}", partial(casts.analyze, backend, shape, source), ("analyze",))
    yield Entry("lost_updates bf16", partial(casts.lost_updates, backend, shape), ("lost",))
    yield Entry("round_to fp32, stochastic", partial(_round_to, backend, shape), ("round_to",))
    yield Entry("dequantize to fp32, block=(128, 128)", partial(casts.dequantize, backend, shape, "fp32"))


def _training(backend: Backend, shape: Shape) -> Iterator[Entry]:
    for name, axis in [("sum", None), ("sum", 1), ("sum", 0), ("norm", None), ("cumsum", 1), ("cumsum", 0)]:
        make = partial(training.long_sum, backend, shape, "bf16", name, axis)
        yield Entry(f"{name} bf16, axis={axis}", make, (name,))
    for update, moments in [("master", "fp32"), ("stochastic", "bf16"), ("kahan", "fp32")]:
        step = _weighed(training.adamw, backend, shape[0] * shape[1], update, moments)
        tags = ("AdamW", "masters") if update == "master" else ("AdamW",)
        yield Entry(f"AdamW bf16, update={update}, moments={moments}", step, tags)
    step = _weighed(training.accumulate_stochastically, backend, shape[0] * shape[1])
    yield Entry("accumulate into bf16, stochastic", step, ("stochastic totals",))


def _beside_pytorch(backend: Backend, shape: Shape) -> Iterator[Entry]:
    ops = [*every_fp32_op(shape, (2, 64, 4, 4) if backend.tiny else (16, 256, 64, 64))]
    for kind in () if backend.tiny else ("softmax", "layer_norm", "cross_entropy"):
        ops += [*both_ways(kind, (2**18, 64)), *both_ways(kind, (128, 2**17))]
    for op in ops:
        tag = FP32_OP_TAGS.get(op.kind, "elementwise" if op.kind in ELEMENTWISE else "losses")
        yield Entry(op.title, partial(op.case, backend, allocates=True), (tag,))
    yield from swiglu.entries(backend, shape)
    layer = (64, 128, 256) if backend.tiny else (1024, 1024, 3584)
    for recipe in linear.RECIPES:
        yield Entry(linear.title(layer, recipe), partial(linear.case, backend, layer, recipe))
    yield from linear_loss.entries(backend, ("bf16", "fp32"), peak_mib)


def _suite(backend: Backend) -> Iterator[Entry]:
    shape, size = ((128, 256), 128) if backend.tiny else ((4096, 4096), 2048)
    yield from (_product(backend, Gemm(kind, size, size, size)) for kind in DEFAULT_KINDS if kind != "e4m3 blocks")
    for tag, emulate in (("matmul", None), ("emulate", "h100")):
        make = partial(_matmul, backend, Gemm("e4m3 blocks", size, size, size), emulate)
        yield Entry(f"matmul e4m3 blocks {size}^3, emulate={emulate}", make, (tag,), not emulate)
    yield from cpu_weights.entries(backend)
    yield from conv.entries(backend, on_gpu=False)
    yield from _casts(backend, shape)
    yield from _training(backend, shape)
    if importlib.util.find_spec("torch") and TORCH not in backend.without:
        yield from _beside_pytorch(backend, shape)
        yield from host_time.on_cpu(backend)
        if importlib.util.find_spec("transformers"):
            yield from models.entries(backend)
    yield Entry("load one tensor", partial(programs.load, backend, (size, size)), ("load",))
    yield Entry("import mixprec", programs.importing, ("import",))
    for name in ("quantize", "dequantize", "inspect"):
        yield Entry(f"the command: mixprec {name}", partial(programs.command, backend, name), once=True)
    if programs.EXAMPLE.exists() and importlib.util.find_spec("matplotlib"):
        yield Entry(str(programs.EXAMPLE), partial(programs.training, backend), ("example",), once=True)


def entries(backend: Backend, shapes: Sequence[Shape] = ()) -> Iterator[Entry]:
    """The suite, or the cases at the user's own shapes."""
    for shape in shapes:
        if len(shape) == 2:
            yield from casts.at_shape(backend, shape)
        else:
            yield from (_product(backend, Gemm(kind, *shape)) for kind in DEFAULT_KINDS)
    if not shapes:
        yield from _suite(backend)
