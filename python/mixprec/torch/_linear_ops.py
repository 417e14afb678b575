"""The steps of a linear layer as PyTorch operators, which torch.compile treats as opaque.

An operand travels as a list of tensors: fp8 codes as bytes and their scales, or one bf16 matrix.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .. import Quantized, matmul, sum
from .._core.blocks import PITCH_MULTIPLE, Block, ceil_div, round_up
from .._ops.quantized import assemble
from ._histories import Histories
from ._recipes import RECIPES, operands
from ._transforms import refuse_tangents
from ._weight_cache import cached, is_caching

_CODES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


@torch.library.custom_op("mixprec::prepare", mutates_args=())
def prepare(
    x: torch.Tensor, recipe: str, role: str, transposed: bool, handle: torch.Tensor | None, compiled: bool
) -> list[torch.Tensor]:
    """The matrix `x` as an operand, followed by its transpose as one if the recipe is fp8 and `transposed` asks."""
    refuse_tangents("Linear")

    def make(transposed: bool) -> list[torch.Tensor]:
        if recipe == "bf16":
            return list(operands(x, RECIPES[recipe][role], False))
        if handle is None or role == "weight":
            results = operands(x, RECIPES[recipe][role], transposed)
        elif role == "input":
            results = Histories.of(handle).cast_input(x, transposed)
        else:
            results = Histories.of(handle).cast_gradient(x, transposed)
        return [tensor for q in results for tensor in (q.data.view(torch.uint8), q.scale)]

    if role != "weight" or not is_caching(x):
        return make(transposed)
    tensors = cached(x, RECIPES[recipe][role], lambda: make(True))[: 4 if transposed else 2]
    # A compiled graph reuses the memory of an operator's results.
    return [_empty_strided_like(tensor).copy_(tensor) for tensor in tensors] if compiled else tensors


def _empty_strided_like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty_strided(x.shape, x.stride())


def _empty_operand(x: torch.Tensor, rows: int, columns: int, block: Block) -> list[torch.Tensor]:
    """With the strides of _blocks.tiling, whose cache cannot hold symbolic sizes."""
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    if block is not None:
        shape = ceil_div(rows, block[0]), ceil_div(columns, block[1])
        strides = (1, round_up(rows, PITCH_MULTIPLE)) if block[0] == 1 else (round_up(shape[1], PITCH_MULTIPLE), 1)
    return [x.new_empty((rows, columns), dtype=torch.uint8), x.new_empty_strided(shape, strides, dtype=torch.float32)]


@prepare.register_fake
def _(
    x: torch.Tensor, recipe: str, role: str, transposed: bool, handle: torch.Tensor | None, compiled: bool
) -> list[torch.Tensor]:
    if recipe == "bf16":
        return [x.new_empty(x.shape, dtype=torch.bfloat16)]
    (rows, columns), block = x.shape, RECIPES[recipe][role].block
    return _empty_operand(x, rows, columns, block) + (_empty_operand(x, columns, rows, block) if transposed else [])


def _operand(tensors: list[torch.Tensor], recipe: str, role: str) -> torch.Tensor | Quantized:
    fmt, block = RECIPES[recipe][role]
    return tensors[0] if recipe == "bf16" else assemble(tensors[0].view(_CODES[fmt]), tensors[1], block)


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
    """``a @ b.T + bias``, as a matrix or in `shape`.

    A view made outside would lose its hooks, FSDP's among them, to an operation in place.
    """
    refuse_tangents("Linear")
    left, right = _operand(a, recipe, a_role), _operand(b, recipe, b_role).T
    # Naming the type keeps an enclosing mixprec.autocast from choosing another.
    result = matmul(
        left, right, bias=bias, out_dtype=dtype, compute="bf16" if recipe == "bf16" else None, emulate=emulate
    )
    return result if shape is None or len(shape) == 2 else torch.ops.aten._unsafe_view(result, shape)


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


@register_flop_formula(torch.ops.mixprec.product)
def _(a: list[torch.Size], b: list[torch.Size], *args: Any, **kwargs: Any) -> Any:
    return 2 * math.prod(a[0]) * b[0][0]


@torch.library.custom_op("mixprec::column_sums", mutates_args=())
def column_sums(x: torch.Tensor) -> torch.Tensor:
    refuse_tangents("Linear")
    return sum(x, 0)


@column_sums.register_fake
def _(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape[1], dtype=torch.float32)
