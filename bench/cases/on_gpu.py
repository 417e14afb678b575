"""The GPU's benchmarks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import mixprec as mxp

from ..harness import Case, Entry, Shape
from ..harness.gpu import Gpu
from . import casts, conv, experts, gemms, host_time, linear, linear_loss, swiglu, training, whole_block, widening
from .products import Product
from .rowwise import Fp32Op, both_ways, every_fp32_op

# Bytes of a memory-bound kernel's input. Targets hold from LARGE on.
LARGE = 256 << 20
SIZES = (64 << 10, 1 << 20, 16 << 20, LARGE, 1 << 30)
WIDTHS = (8, 64, 768, 16384, 50257, 2**18)
ROUNDINGS = ("nearest", "stochastic")


def _size_name(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"


def _matrix(size: int, fmt: str, width: int = 0) -> Shape:
    elements = size * 8 // mxp.finfo(fmt).bits
    width = width or min(8192, elements // 128)
    return -(-elements // width), width


def _sized(
    gpu: Gpu, title: str, tag: str, make: Callable[[int], Case], drawn: bool = False, is_default: bool = False
) -> Iterator[Entry]:
    """The case at the size that the targets judge or, if it is `drawn` in the chart, at every size."""
    for size in SIZES[:1] if gpu.tiny else SIZES if drawn else (LARGE,):
        tags = (tag,) if size >= LARGE or gpu.tiny else ()
        name, curve = f"{title}, {_size_name(size)}", (title, size) if drawn else None
        yield Entry(name, partial(make, size), tags, is_default and (size == LARGE or gpu.tiny), curve)


def _on_matrix(make: Callable[..., Case], gpu: Gpu, fmt: str, *arguments: object) -> Callable[[int], Case]:
    return lambda size: make(gpu, _matrix(size, fmt), *arguments)


def _products(gpu: Gpu, shapes: Sequence[Shape]) -> Iterator[Entry]:
    for gemm, tags, is_default in gemms.chosen(gpu.tiny, shapes):
        is_square = gemm.m == gemm.n == gemm.k and gemm.kind in gemms.MAIN_KINDS
        curve = (f"matmul {gemm.kind}", gemm.m) if is_square else None
        make = partial(lambda gemm: Product(gpu, gemm).case(), gemm)
        yield Entry(f"matmul {gemm.name}", make, tags, is_default, curve)


def _casts(gpu: Gpu) -> Iterator[Entry]:
    for rounding in ROUNDINGS:
        for source, target in (("fp32", "bf16"), ("bf16", "e4m3"), ("e4m3", "bf16"))[
            : 3 if rounding == "nearest" else 2
        ]:
            make = _on_matrix(casts.cast, gpu, source, source, target, rounding)
            title = f"cast {source} to {target}, {rounding}"
            yield from _sized(gpu, title, "casts", make, source == "fp32", source != "e4m3")
        for source in ("fp32", "bf16"):
            make = _on_matrix(casts.round_to, gpu, source, source, rounding)
            yield from _sized(gpu, f"round_to {source}, {rounding}", "casts", make)
        for name, more in (("quantize", [(128, 1), (1, 32), (64, 64)]), ("quantize_with_transpose", [])):
            for block in (None, (1, 128), (128, 128), (1, -1), "delayed", *more):
                make = _on_matrix(casts.quantize, gpu, "bf16", "bf16", name, block, rounding)
                drawn = (name, rounding) == ("quantize", "nearest") and block in (None, (1, 128))
                is_default = drawn or (name, rounding, block) == ("quantize", "nearest", (128, 128))
                title = f"{name} bf16, block={block}, {rounding}"
                yield from _sized(gpu, title, "blocks" if block else "tensor", make, drawn, is_default)
        for scheme in casts.SCHEME_ERRORS:
            for name in ("quantize", "quantize_with_transpose"):
                make = _on_matrix(casts.quantize_to_scheme, gpu, "bf16", "bf16", name, scheme, rounding)
                tag = "block formats" if name == "quantize" else "block formats, both"
                yield from _sized(gpu, f"{name} bf16 to {scheme}, {rounding}", tag, make)
    for scheme in casts.SCHEME_ERRORS:
        make = _on_matrix(casts.dequantize, gpu, "e4m3", "bf16", scheme)
        yield from _sized(gpu, f"dequantize {scheme} to bf16", "block formats", make)
    yield from _sized(gpu, "dequantize to bf16", "casts", _on_matrix(casts.dequantize, gpu, "e4m3", "bf16"))
    for source in ("fp32", "bf16"):
        yield from _sized(gpu, f"analyze {source}", "analyze", _on_matrix(casts.analyze, gpu, source, source))
    yield from _sized(gpu, "lost_updates bf16", "analyze", _on_matrix(casts.lost_updates, gpu, "bf16"))


def _fp32_ops(gpu: Gpu) -> Iterator[Entry]:
    matrix = (8, 256) if gpu.tiny else _matrix(LARGE, "bf16", 4096)
    ops = [*every_fp32_op(matrix, (2, 64, 4, 4) if gpu.tiny else (128, 256, 64, 64))]
    if not gpu.tiny:
        for kind in ("softmax", "layer_norm", "cross_entropy"):
            ops += both_ways(kind, _matrix(LARGE, "fp32", 4096), "fp32")
            for width in WIDTHS[: 4 if kind == "layer_norm" else None]:
                ops += both_ways(kind, _matrix(LARGE, "bf16", width))
        ops += both_ways("group_norm", (1, 128, 1024, 1024))
    for op in ops:
        yield Entry(op.title, partial(op.case, gpu, allocates=False), ("fp32 ops",))
    yield from swiglu.entries(gpu, (128, 256) if gpu.tiny else (8192, 14336))

    def drawn(name: str, size: int) -> Case:
        return Fp32Op(name, _matrix(size, "bf16", 8192)).case(gpu, allocates=False)

    for name in ("softmax", "layer_norm"):
        yield from _sized(gpu, f"{name} bf16, rows of 8192", "fp32 ops", partial(drawn, name), True)


def _training(gpu: Gpu) -> Iterator[Entry]:
    for source in ("bf16", "fp32"):
        for name in ("sum", "norm", "cumsum"):
            for axis in (None, 1, 0):
                make = _on_matrix(training.long_sum, gpu, source, source, name, axis)
                yield from _sized(
                    gpu, f"{name} {source}, axis={axis}", "sums", make, (source, name, axis) == ("bf16", "sum", None)
                )

    def adamw(update: str, moments: str, size: int) -> Case:
        """The size counts 16 bytes of state for each parameter."""
        return training.adamw(gpu, size // (2 if gpu.tiny else 16), update, moments)

    for update, moments in [("master", "fp32"), ("stochastic", "bf16"), ("kahan", "fp32")]:
        title = f"AdamW bf16, update={update}, moments={moments}"
        yield from _sized(gpu, title, "AdamW", partial(adamw, update, moments), update == "master")
    yield from _sized(gpu, "accumulate bf16", "AdamW", lambda size: training.accumulate(gpu, size // 2))
    yield from _sized(
        gpu, "accumulate into bf16", "AdamW", lambda size: training.accumulate_stochastically(gpu, size // 2)
    )
    yield from _sized(gpu, "clip_grad_norm bf16", "AdamW", lambda size: training.clip(gpu, size // 2))
    layer = (64, 128, 256) if gpu.tiny else (8192, 4096, 14336)
    for recipe in linear.RECIPES if gpu.torch else ():
        tags = ("Linear",) if recipe in linear.FP8_RECIPES else ()
        yield Entry(linear.title(layer, recipe), partial(linear.case, gpu, layer, recipe), tags)
    yield from conv.entries(gpu, on_gpu=True)
    yield from linear_loss.entries(gpu, ("bf16",) if gpu.torch else (), None)


def entries(gpu: Gpu, shapes: Sequence[Shape] = ()) -> Iterator[Entry]:
    """The suite, or the cases at the user's own shapes."""
    yield from _products(gpu, shapes)
    for shape in shapes:
        if len(shape) == 2:
            yield from casts.at_shape(gpu, shape)
    for family in (
        ()
        if shapes
        else (widening.entries, _casts, _fp32_ops, _training, whole_block.entries, experts.entries, host_time.on_gpu)
    ):
        yield from family(gpu)
