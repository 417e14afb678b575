"""The steps of a linear layer: casting an operand, a GEMM, and the bias gradient.

In plain eager mode an operand is a Quantized or a bf16 matrix. Otherwise each step is a custom operator, which takes
only tensors, so an operand is packed into a list: its codes and scales, with bytes for fp8, or the one bf16 matrix.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch.utils.flop_counter import register_flop_formula

from .. import Quantized, _native, sum
from .._core.arrays.torch_arrays import TORCH
from .._core.blocks import Block, ceil_div, round_up
from .._core.formats import named_type
from .._native import SCALE_PITCH_MULTIPLE as PITCH_MULTIPLE
from .._native import assemble
from ._dispatch import custom_op
from ._layer_state import LayerState
from ._passes import as_rows
from ._recipes import HADAMARD_SIZE, NATIVE_FP8, RECIPES, Storage, operands
from ._transforms import refuse_tangents
from ._weight_cache import cached, is_caching

Operand: TypeAlias = Quantized | torch.Tensor
Packed: TypeAlias = list[torch.Tensor]

_CODES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# How many tensors a packed operand has.
PACKED_LENGTH = {"bf16": 1, **dict.fromkeys(NATIVE_FP8, 2), "mxfp8": 2, "nvfp4": 3}


def cast_operand(
    x: torch.Tensor, recipe: str, role: str, transposed: bool, handle: torch.Tensor | None, is_direct: bool
) -> tuple[Any, ...]:
    """The matrix or stack `x` as an operand, then its transpose if `transposed`. They are packed unless `is_direct`."""
    if recipe == "bf16":  # 16-bit tensor cores take either layout, so the transpose is a view.
        if x.dtype != torch.bfloat16:
            x = (_cast(x, recipe, role, False, None) if is_direct else _prepare(x, recipe, role, False, None))[0]
        matrices = (x, x.mT) if transposed else (x,)
        return matrices if is_direct else tuple([matrix] for matrix in matrices)
    if is_direct:
        return _cast(x, recipe, role, transposed, handle)
    tensors = _prepare(x, recipe, role, transposed, handle)
    return (tensors[: PACKED_LENGTH[recipe]], tensors[PACKED_LENGTH[recipe] :]) if transposed else (tensors,)


def gemm(
    a: Any,
    b: Any,
    recipe: str,
    a_role: str,
    b_role: str,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    emulate: str | None,
    shape: Sequence[int] | None = None,
) -> torch.Tensor:
    """``a @ b.T + bias``, as a matrix or in `shape`. Packed operands go through the custom operator."""
    if isinstance(a, list):
        return product(a, b, recipe, a_role, b_role, bias, dtype, emulate, shape)
    result = _native.matmul("Linear", a, b.mT, None, None, dtype, bias, False, None, "auto", 1, emulate, None)
    # If the result were a view, an operation in place on it would drop its hooks, FSDP's among them.
    return result if shape is None or len(shape) == 2 else torch.ops.aten._unsafe_view.default(result, shape)


def gradient_gemm(
    a: Any,
    b: Any,
    recipe: str,
    a_role: str,
    b_role: str,
    target: torch.dtype | torch.Tensor,
    emulate: str | None,
    shape: Sequence[int] | None = None,
) -> torch.Tensor | None:
    """``a @ b.T`` as dgrad or wgrad. `target` is its dtype, or a contiguous total to add it to."""
    if not isinstance(target, torch.Tensor):
        return gemm(a, b, recipe, a_role, b_role, None, target, emulate, shape)
    if isinstance(a, list):
        add_product(a, b, recipe, a_role, b_role, as_rows(target), emulate)
    else:
        _native.matmul("Linear", a, b.mT, None, as_rows(target), None, None, True, None, "auto", 1, emulate, None)
    return None


@functools.cache
def fused_options(recipe: str, emulate: str | None) -> _native.LinearOptions:
    """For csrc/ops/linear.hpp, which runs a whole pass in one call."""
    input, weight, gradient = ((find_code(storage.fmt), storage.block) for storage in RECIPES[recipe].values())
    return _native.LinearOptions(input, weight, gradient, emulate, TORCH, torch.Tensor.__dlpack_c_exchange_api__)


@functools.cache
def find_code(fmt: object) -> _native.DType:
    return named_type("Linear", "dtype", fmt).code


def pack(operand: Operand | Packed) -> Packed:
    if isinstance(operand, list):
        return operand
    if not isinstance(operand, Quantized):
        return [operand]
    return [part if part.dtype == torch.float32 else part.view(torch.uint8) for part in operand._parts]


def unpack(tensors: Packed, recipe: str, role: str, block: Block = None) -> Operand:
    """`block` takes the place of the recipe's."""
    storage = RECIPES[recipe][role]
    fmt, block = storage.fmt, block or storage.block
    if recipe in NATIVE_FP8:
        return assemble(tensors[0].view(_CODES[fmt]), tensors[1], block)
    if recipe == "mxfp8":
        return Quantized(tensors[0].view(_CODES["e4m3"]), tensors[1], block, scheme=fmt)
    if recipe == "nvfp4":
        return Quantized(tensors[0], tensors[1], block, scheme=fmt, tensor_scale=tensors[2])
    return tensors[0]


def _cast(
    x: torch.Tensor, recipe: str, role: str, transposed: bool, handle: torch.Tensor | None
) -> tuple[Operand, ...]:
    storage = RECIPES[recipe][role]
    if role == "weight" and is_caching(x):
        return cached(x, storage, lambda: operands(x, storage, True))[: 1 + transposed]
    if handle is None or role == "weight":
        return operands(x, storage, transposed)
    state = LayerState.of(handle)
    if recipe == "delayed":
        cast = state.cast_input if role == "input" else state.cast_gradient
        return tuple(cast(x, transposed))
    return operands(x, storage, transposed, state.generator if storage.rounding == "stochastic" else None)


def _prepare(x: torch.Tensor, recipe: str, role: str, transposed: bool, handle: torch.Tensor | None) -> Packed:
    tensors: Packed = prepare(x, recipe, role, transposed, handle, torch.compiler.is_compiling())
    return tensors


@torch.library.custom_op("mixprec::prepare", mutates_args=())
def prepare(
    x: torch.Tensor, recipe: str, role: str, transposed: bool, handle: torch.Tensor | None, compiled: bool
) -> list[torch.Tensor]:
    """The matrix `x` as a packed operand, followed by its transpose if the recipe quantises and `transposed` asks."""
    refuse_tangents("Linear")
    results = _cast(x, recipe, role, transposed and recipe != "bf16", handle)
    tensors = [tensor for operand in results for tensor in pack(operand)]
    # A compiled graph reuses the memory of an operator's results, so it must not be given the cache's own tensors.
    if compiled and role == "weight" and is_caching(x):
        return [_empty_strided_like(tensor).copy_(tensor) for tensor in tensors]
    return tensors


def _empty_strided_like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty_strided(x.shape, x.stride())


def empty_operand(x: torch.Tensor, shape: Sequence[int], storage: Storage) -> list[torch.Tensor]:
    """A matrix or a stack with the strides that `quantize` gives. The rule is repeated since sizes may be symbolic."""
    *stack, rows, columns = shape
    scales: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    if (block := storage.block) is not None:
        down, across = ceil_div(rows, block[0]), 1 if block[1] == -1 else ceil_div(columns, block[1])
        pitch = round_up(math.prod(stack) * rows if block[0] == 1 else across, PITCH_MULTIPLE)
        scales, strides = (*stack, down, across), (1, pitch) if block[0] == 1 else (pitch, 1)
        strides = (down * strides[0], *strides) if stack else strides
    if storage.fmt == "mxfp8":
        return [x.new_empty(each, dtype=torch.uint8) for each in (shape, scales)]
    if storage.fmt == "nvfp4":
        parts = [x.new_empty(each, dtype=torch.uint8) for each in ((*stack, rows, ceil_div(columns, 2)), scales)]
        return [*parts, x.new_empty((), dtype=torch.float32)]
    return [x.new_empty(shape, dtype=torch.uint8), x.new_empty_strided(scales, strides, dtype=torch.float32)]


@prepare.register_fake
def _(
    x: torch.Tensor, recipe: str, role: str, transposed: bool, handle: torch.Tensor | None, compiled: bool
) -> list[torch.Tensor]:
    if recipe == "bf16":
        return [x.new_empty(x.shape, dtype=torch.bfloat16)]
    (*stack, rows, columns), storage = x.shape, RECIPES[recipe][role]
    direct = empty_operand(x, x.shape, storage)
    tokens = round_up(rows, HADAMARD_SIZE) if storage.has_hadamard else rows
    return direct + empty_operand(x, (*stack, columns, tokens), storage) if transposed else direct


@torch.library.custom_op("mixprec::product", mutates_args=())
def product(
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    recipe: str,
    a_role: str,
    b_role: str,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    emulate: str | None,
    shape: Sequence[int] | None = None,
) -> torch.Tensor:
    refuse_tangents("Linear")
    left, right = unpack(a, recipe, a_role), unpack(b, recipe, b_role)
    return gemm(left, right, recipe, a_role, b_role, bias, dtype, emulate, shape)


@product.register_fake
def _(
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    recipe: str,
    a_role: str,
    b_role: str,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    emulate: str | None,
    shape: Sequence[int] | None = None,
) -> torch.Tensor:
    return a[0].new_empty((a[0].shape[0], b[0].shape[0]) if shape is None else shape, dtype=dtype)


@torch.library.custom_op("mixprec::add_product", mutates_args=("total",))
def add_product(
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    recipe: str,
    a_role: str,
    b_role: str,
    total: torch.Tensor,
    emulate: str | None,
) -> None:
    refuse_tangents("Linear")
    gradient_gemm(unpack(a, recipe, a_role), unpack(b, recipe, b_role), recipe, a_role, b_role, total, emulate)


@register_flop_formula([torch.ops.mixprec.product, torch.ops.mixprec.add_product])
def _(a: list[torch.Size], b: list[torch.Size], recipe: str, *args: Any, **kwargs: Any) -> Any:
    codes_per_byte = 2 if recipe == "nvfp4" else 1
    return 2 * math.prod(a[0]) * codes_per_byte * b[0][0]


@custom_op("column_sums", lambda x: x.new_empty(x.shape[1], dtype=torch.float32))
def column_sums(x: torch.Tensor) -> torch.Tensor:
    refuse_tangents("Linear")
    return sum(x, 0)
