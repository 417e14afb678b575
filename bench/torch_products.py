"""PyTorch's calls for a product y = x @ w.T."""

from functools import partial
from typing import Any, NamedTuple

from gemms import Kind
from harness import Unserved, Work


class Arrays(NamedTuple):
    x: Any
    w: Any
    y: Any
    bias: Any
    offsets: Any


def _scaled(kind: Kind, arrays: Arrays) -> Work:
    import torch

    x, w, y, bias, offsets = arrays
    if offsets is not None or kind.accumulate or x.ndim > 2:
        raise Unserved("PyTorch has no such product with these scales")
    if x.block is None or x.block == (1, -1):
        scales = (x.scale, w.scale) if x.block is None else (x.scale.flatten()[:, None], w.scale.flatten()[None])
        options = {"out_dtype": y.dtype, "use_fast_accum": not kind.promotes, "out": y}
        return partial(torch._scaled_mm, x.data, w.data.T, *scales, bias, **options)
    if any(length % 128 for length in w.data.shape):
        raise Unserved("PyTorch takes only whole blocks")
    functional = torch.nn.functional
    tiles, squares = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128
    w_scale, w_blocks = w.scale, tiles
    if w.block == (128, 128):  # It wants to see the padding of each line.
        w_scale, w_blocks = w.scale.as_strided((len(w.scale), w.scale.stride(0)), (w.scale.stride(0), 1)).T, squares
    return partial(
        functional.scaled_mm, x.data, w.data.T, x.scale, tiles, w_scale, w_blocks, bias=bias, output_dtype=y.dtype
    )


def ways(kind: Kind, arrays: Arrays) -> list[Work]:
    """Each returns the result, which is `y` where PyTorch takes `out=`."""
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

    def through(library: str) -> Any:
        torch.backends.cuda.preferred_blas_library(library)
        try:
            return work()
        finally:
            torch.backends.cuda.preferred_blas_library("default")

    return [partial(through, library) for library in ("cublas", "cublaslt")]
