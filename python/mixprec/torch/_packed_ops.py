"""The operators of packed layers: a product with its gradient, and dequantisation."""

import ctypes
import functools
import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .. import _native
from .._core.arrays.torch_arrays import TORCH
from ._checks import DTYPES
from ._dispatch import custom_op
from ._packed_matrix import PackedMatrix, Packing
from ._transforms import refuse_tangents


def _openmp_entry_points() -> tuple[int, int] | None:
    """The addresses of the functions in csrc/cpu/runtime/openmp_team.hpp, in the runtime that PyTorch is linked to."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = library.GOMP_parallel, library.omp_get_max_threads
    except (OSError, AttributeError):
        return None
    parallel, get_max_threads = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    return (parallel, get_max_threads) if "backend: OpenMP" in torch.__config__.parallel_info() else None


@functools.cache
def native_product(scheme: str, block_rows: int, block_columns: int, is_odd: bool) -> _native.PackedProduct:
    exchange_table, block = torch.Tensor.__dlpack_c_exchange_api__, (block_rows, block_columns)
    return _native.PackedProduct(scheme, block, is_odd, TORCH, exchange_table, _openmp_entry_points())


def _fake_product(x: torch.Tensor, codes: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, scheme, block_rows, block_columns, is_odd, transposes = arguments
    width = codes.shape[-2] if transposes else Packing(scheme, block_rows, block_columns, is_odd).columns_of(codes)
    return x.new_empty((*x.shape[:-1], width))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, *weight, bias = inputs[:6]
    ctx.save_for_backward(*weight)
    ctx.packing, ctx.transposes, ctx.bias_dtype = inputs[6:-1], inputs[-1], None if bias is None else bias.dtype


def _backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """dgrad is the same operator on the same codes, so derivatives of any order follow."""
    dx = dbias = None
    if ctx.needs_input_grad[0]:
        arguments: list[Any] = [*ctx.saved_tensors, None, *ctx.packing, not ctx.transposes]
        dx = product(dy, *arguments)
    if ctx.needs_input_grad[5]:
        dbias = dy.reshape(math.prod(dy.shape[:-1]), dy.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return dx, None, None, None, None, dbias, None, None, None, None, None


@custom_op("packed_product", _fake_product, _save_weight, _backward)
def product(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    tensor_scale: torch.Tensor | None,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    scheme: str,
    block_rows: int,
    block_columns: int,
    is_odd: bool,
    transposes: bool,
) -> torch.Tensor:
    """`x` times the stored matrix or its transpose, plus `bias`. A stack takes `offsets`, as `grouped_matmul` does."""
    refuse_tangents("a packed layer")
    multiply = native_product(scheme, block_rows, block_columns, is_odd).multiply
    x = x.resolve_neg()
    if tensor_scale is None or tensor_scale.ndim == 0:
        return multiply(x, codes, scales, tensor_scale, offsets, bias, transposes, False)

    # The kernels take one tensor scale. They get the largest, and each row's share of it is applied outside them.
    factors = tensor_scale.view(torch.float32)
    largest = factors.abs().amax().clamp_min(torch.finfo(torch.float32).tiny)
    shares, common = factors / largest, largest.view(torch.int32)
    if offsets is not None:
        groups = torch.searchsorted(offsets, torch.arange(len(x), device=x.device), right=True)
        shares = shares[groups.clamp_max(len(offsets) - 1)]
    if not transposes:
        return multiply((x * shares).to(x.dtype), codes, scales, common, offsets, bias, False, False)
    y = multiply(x, codes, scales, common, offsets, None, True, True).mul_(shares)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


@register_flop_formula(torch.ops.mixprec.packed_product)
def _(x: torch.Size, *args: Any, out_shape: torch.Size, **kwargs: Any) -> Any:
    return 2 * math.prod(x) * out_shape[-1]


def _fake_values(codes: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, scheme, block_rows, block_columns, is_odd, dtype = arguments
    columns = Packing(scheme, block_rows, block_columns, is_odd).columns_of(codes)
    return codes.new_empty((*codes.shape[:-1], columns), dtype=dtype)


@custom_op("packed_values", _fake_values)
def _stored_values(
    codes: torch.Tensor,
    scales: torch.Tensor,
    tensor_scale: torch.Tensor | None,
    scheme: str,
    block_rows: int,
    block_columns: int,
    is_odd: bool,
    dtype: torch.dtype,
) -> torch.Tensor:
    matrix = PackedMatrix(codes, scales, tensor_scale, Packing(scheme, block_rows, block_columns, is_odd))
    if tensor_scale is None or tensor_scale.ndim == 0:
        return matrix.quantized().dequantize(dtype if dtype in DTYPES else torch.float32).to(dtype)
    one = torch.ones((), dtype=torch.float32, device=codes.device).view(torch.int32)
    unscaled = matrix._replace(tensor_scale=one).quantized().dequantize()
    return unscaled.mul_(tensor_scale.view(torch.float32)[..., None]).to(dtype)


def values_of(matrix: PackedMatrix, dtype: torch.dtype) -> torch.Tensor:
    """A new, contiguous tensor."""
    stored = _stored_values(matrix.codes, matrix.scales, matrix.tensor_scale, *matrix.packing, dtype)
    return stored.mT.contiguous() if matrix.is_transposed else stored
