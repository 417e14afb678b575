"""PyTorch's calls for a product y = x @ w.T."""

from functools import partial
from typing import Any

from mixprec import _native

from ..cases.gemms import FP32, KINDS, Arrays, Gemm, Kind
from ..harness import Unsupported, Work


def offers(gemm: Gemm) -> bool:
    """Whether PyTorch has a call for such a product. Its block scales must be for whole blocks."""
    kind = KINDS[gemm.kind]
    ragged = kind.has_block_scales and (gemm.n % 128 or gemm.k % 128)
    return not (kind.is_fp8 and (gemm.groups or gemm.batch > 1 or kind.accumulate or ragged))


def require_supported(gemm: Gemm, capability: int) -> None:
    kind = KINDS[gemm.kind]
    arch = _native.arch_of(capability)
    if kind.is_fp8 and not arch.has_fp8_mma:
        raise Unsupported("it has no fp8 products on this GPU")
    if kind.has_block_scales and arch.name != "hopper":
        raise Unsupported("it takes these block scales only on Hopper")
    if kind.is_fp8 and (gemm.n % 16 or gemm.k % 16):
        raise Unsupported("its fp8 products need N and K in multiples of 16")
    if kind.has_block_scales and gemm.m % 8:
        raise Unsupported("its block scales need M in multiples of 8")


def _scaled(kind: Kind, arrays: Arrays) -> Work:
    import torch

    x, w, y, bias, _ = arrays
    if not kind.has_block_scales:
        scales = (x.scale, w.scale) if x.block is None else (x.scale.flatten()[:, None], w.scale.flatten()[None])
        options = {"out_dtype": y.dtype, "use_fast_accum": not kind.promotes, "out": y}
        return partial(torch._scaled_mm, x.data, w.data.T, *scales, bias, **options)
    functional = torch.nn.functional
    tiles, squares = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128
    # PyTorch requires the scales' shape to include the padding of the leading dimension.
    w_scale = w.scale.as_strided((len(w.scale), w.scale.stride(0)), (w.scale.stride(0), 1)).T
    return partial(
        functional.scaled_mm, x.data, w.data.T, x.scale, tiles, w_scale, squares, bias=bias, output_dtype=y.dtype
    )


def ways(kind: Kind, arrays: Arrays) -> list[Work]:
    """PyTorch's calls for the product. Each returns the result, which is `y` where PyTorch takes `out=`."""
    import torch

    x, w, y, bias, offsets = arrays
    if kind.is_fp8:
        return [_scaled(kind, arrays)]
    if offsets is not None:
        return [partial(torch.nn.functional.grouped_mm, x, w.mT, offs=offsets)]
    if kind.accumulate:
        work = partial(torch.addmm, y, x, w.mT, out_dtype=y.dtype, out=y)
    elif bias is not None:
        work = partial(torch.addmm, bias, x, w.mT, out=y)
    else:
        work = partial(torch.matmul, x, w.mT, out=y)

    settings = torch.backends.cuda.matmul
    usual = settings.fp32_precision

    def through(library: str) -> Any:
        torch.backends.cuda.preferred_blas_library(library)
        settings.fp32_precision = "ieee" if kind.formats == FP32 else usual
        try:
            return work()
        finally:
            torch.backends.cuda.preferred_blas_library("default")
            settings.fp32_precision = usual

    return [partial(through, library) for library in ("cublas", "cublaslt")]
