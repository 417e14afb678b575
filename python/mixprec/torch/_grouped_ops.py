"""The steps of a grouped linear layer that differ from a dense one's: casting the rows, and a grouped GEMM.

Operands are always packed, as in _linear_ops.py. In plain eager mode each step skips its custom operator.
"""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .. import GroupedQuantized, _native
from ._layer_state import LayerState
from ._linear_ops import PACKED_LENGTH, Packed, cast_operand, empty_operand, pack, unpack
from ._recipes import HADAMARD_SIZE, RECIPES, Storage, operands
from ._transforms import refuse_tangents

FUNCTION = "grouped_linear"
_PADDING = 128  # Each group of a GroupedQuantized starts on a multiple of this.


def cast_rows(
    x: torch.Tensor,
    offsets: torch.Tensor,
    recipe: str,
    role: str,
    transposed: bool,
    handle: torch.Tensor | None,
    is_direct: bool,
) -> tuple[Packed, ...]:
    """The matrix `x` as an operand and then, if `transposed`, its transpose, in which blocks restart at each group."""
    if not transposed or RECIPES[recipe][role].block is None:
        return tuple(map(pack, cast_operand(x, recipe, role, transposed, handle, is_direct)))
    tensors = (_cast_groups if is_direct else prepare_groups)(x, offsets, recipe, role, handle)
    return tensors[: PACKED_LENGTH[recipe]], tensors[PACKED_LENGTH[recipe] :]


def _stored(storage: Storage) -> Storage:
    """A GroupedQuantized repeats a group's one scale for each of its blocks."""
    return storage._replace(block=(1, _PADDING)) if storage.block == (1, -1) else storage


def _bounds_in_runs(offsets: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's first row and then the end of the last, before and after groups are padded to whole runs.

    The layout is that of a GroupedQuantized, with runs in place of its blocks.
    """
    bounds = torch.nn.functional.pad(offsets.long().clamp(0, rows).cummax(0).values, (1, 0))
    return bounds, (bounds // HADAMARD_SIZE + torch.arange(bounds.shape[0], device=bounds.device)) * HADAMARD_SIZE


def _rows_in_runs(rows: int, groups: int) -> int:
    return (rows // HADAMARD_SIZE + groups) * HADAMARD_SIZE


def _in_runs(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """`x` with rows of zeros after each group, so that the Hadamard transform mixes no two groups."""
    rows, groups = x.shape[0], offsets.shape[0]
    bounds, padded = _bounds_in_runs(offsets, rows)
    place = torch.arange(_rows_in_runs(rows, groups), device=x.device)
    group = torch.searchsorted(padded, place, right=True) - 1
    row = place - padded[group] + bounds[group]
    exists = row < bounds[(group + 1).clamp(max=groups)]
    return torch.nn.functional.pad(x, (0, 0, 0, 1))[torch.where(exists, row, rows)]


def _cast_groups(
    x: torch.Tensor, offsets: torch.Tensor, recipe: str, role: str, handle: torch.Tensor | None
) -> list[torch.Tensor]:
    refuse_tangents(FUNCTION)
    storage = RECIPES[recipe][role]
    if storage.has_hadamard:
        rng = LayerState.of(handle).generator if handle is not None and storage.rounding == "stochastic" else None
        matrices = x, _native.hadamard_transpose(FUNCTION, _in_runs(x, offsets))
        return [tensor for matrix in matrices for tensor in pack(operands(matrix, storage, False, rng)[0])]
    options = storage.fmt, storage.block, "nearest", None, False, 0.0, None, None, offsets, None, False
    direct, grouped = _native.quantize_groups(FUNCTION, x, *options)
    return pack(direct) + pack(grouped.padded)


prepare_groups = torch.library.custom_op("mixprec::prepare_groups", _cast_groups, mutates_args=())


@prepare_groups.register_fake
def _(x: torch.Tensor, offsets: torch.Tensor, recipe: str, role: str, handle: torch.Tensor | None) -> Packed:
    (rows, columns), groups, storage = x.shape, offsets.shape[0], RECIPES[recipe][role]
    padded = _rows_in_runs(rows, groups) if storage.has_hadamard else (rows // _PADDING + groups + 1) * _PADDING
    return empty_operand(x, (rows, columns), storage) + empty_operand(x, (columns, padded), _stored(storage))


def _transposed_operand(tensors: Packed, offsets: torch.Tensor, rows: int, recipe: str, role: str) -> Any:
    storage = RECIPES[recipe][role]
    if storage.block is None or storage.has_hadamard:
        return unpack(tensors, recipe, role)
    padded = unpack(tensors, recipe, role, _stored(storage).block)
    return GroupedQuantized(padded, offsets, (tensors[0].shape[0], rows), storage.block)


def _gemm_operands(
    a: Packed, b: Packed, offsets: torch.Tensor, rows: int, recipe: str, a_role: str, b_role: str
) -> tuple[Any, Any, torch.Tensor]:
    """The first three arguments of `grouped_matmul`."""
    refuse_tangents(FUNCTION)
    if b_role == "weight":
        return unpack(a, recipe, a_role), unpack(b, recipe, b_role).mT, offsets
    left, right = (_transposed_operand(x, offsets, rows, recipe, role) for x, role in ((a, a_role), (b, b_role)))
    return left, right.mT, _bounds_in_runs(offsets, rows)[1][1:] if RECIPES[recipe][a_role].has_hadamard else offsets


def multiply(
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    offsets: torch.Tensor,
    rows: int,
    recipe: str,
    a_role: str,
    b_role: str,
    dtype: torch.dtype,
    emulate: str | None,
) -> torch.Tensor:
    """``a @ b.mT`` for each group of the layer's `rows`. Unless `b` is the weight, those are the summed axis."""
    arguments = _gemm_operands(a, b, offsets, rows, recipe, a_role, b_role)
    return _native.matmul(FUNCTION, *arguments, None, dtype, None, False, None, "auto", 1, emulate, None)


def add_wgrad(
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    offsets: torch.Tensor,
    rows: int,
    recipe: str,
    a_role: str,
    b_role: str,
    total: torch.Tensor,
    emulate: str | None,
) -> None:
    """Add what `multiply` would give to `total`, inside the GEMM."""
    arguments = _gemm_operands(a, b, offsets, rows, recipe, a_role, b_role)
    _native.matmul(FUNCTION, *arguments, total, None, None, True, None, "auto", 1, emulate, None)


add_grouped_product = torch.library.custom_op("mixprec::add_grouped_product", add_wgrad, mutates_args=("total",))
grouped_product = torch.library.custom_op("mixprec::grouped_product", multiply, mutates_args=())


@grouped_product.register_fake
def _(
    a: Packed,
    b: Packed,
    offsets: torch.Tensor,
    rows: int,
    recipe: str,
    a_role: str,
    b_role: str,
    dtype: torch.dtype,
    emulate: str | None,
) -> torch.Tensor:
    stack = () if b_role == "weight" else offsets.shape
    return a[0].new_empty((*stack, a[0].shape[0], b[0].shape[-2]), dtype=dtype)


@register_flop_formula([torch.ops.mixprec.grouped_product, torch.ops.mixprec.add_grouped_product])
def _(a: list[torch.Size], b: list[torch.Size], offsets: torch.Size, rows: int, recipe: str, *_: Any, **__: Any) -> Any:
    if len(b[0]) == 2:
        return 2 * rows * a[0][0] * b[0][0]
    codes_per_byte = 2 if recipe == "nvfp4" else 1
    return 2 * rows * math.prod(b[0][1:]) * codes_per_byte
