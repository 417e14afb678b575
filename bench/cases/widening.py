"""Products of bf16 activations by quantised weights, beside cuBLAS on the same values in bf16."""

from collections.abc import Iterator
from functools import partial

import mixprec as mxp

from ..harness import CUBLAS, Candidate, Case, Entry
from ..harness.gpu import Gpu
from .gemms import Block, Gemm
from .products import Product

BITS = {"e4m3": 8, "mxfp8": 8, "int8": 8, "mxfp4": 4, "nvfp4": 4, "int4": 4}
BLOCKS: dict[str, Block] = {"e4m3": (128, 128)}
_LAYER = (7168, 16384)


def _case(gpu: Gpu, gemm: Gemm, scheme: str) -> Case:
    dense = Product(gpu, gemm, checks=False)
    first = dense.sets[0]
    quantize = partial(mxp.quantize, first.w.copy(), scheme, block=BLOCKS.get(scheme))
    weights = quantize()
    for arrays in dense.sets:
        weights.dequantize("bf16", out=arrays.w)
    dense.draw_samples()
    nbytes = first.x.nbytes + weights.nbytes + first.y.nbytes
    calls = [dense.our_call(first._replace(w=each)) for each in gpu.sets(nbytes, quantize)]
    return Case(Candidate(calls, dense.check), {CUBLAS: dense.cublas}, gemm.flops, nbytes, dense.reset)


def _products() -> Iterator[tuple[Gemm, str, tuple[str, ...]]]:
    for scheme, bits in BITS.items():
        yield from ((Gemm("bf16", m, *_LAYER), scheme, (f"widening {bits}-bit",)) for m in (1, 16))
    for scheme in ("e4m3", "nvfp4"):
        yield from ((Gemm("bf16", m, *_LAYER), scheme, ("widening many rows",)) for m in (2048, 8192))
        others = [(64, *_LAYER), (256, *_LAYER), (1, 4096, 4096), (16, 28672, 4096)]
        yield from ((Gemm("bf16", *shape), scheme, ("widening",)) for shape in others)
    # The first product of eight of gpt-oss's experts.
    yield Gemm("bf16", 256, 5760, 2880, groups=8), "mxfp4", ("widening",)


def entries(gpu: Gpu) -> Iterator[Entry]:
    found: dict[str, Entry] = {}
    for gemm, scheme, tags in _products():
        if gpu.tiny:
            gemm = Gemm("bf16", 40 if gemm.m > 16 else 8, 144, 256, groups=min(gemm.groups, 3))
        name = f"matmul widening {scheme} by {gemm.name}"
        tags = tuple(dict.fromkeys(found[name].tags + tags)) if name in found else tags
        found[name] = Entry(name, partial(_case, gpu, gemm, scheme), tags)
    yield from found.values()
