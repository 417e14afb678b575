"""SwiGLU with autograd, and as the source of a layer's quantised operands."""

from typing import Any

import torch

import mixprec as mxp

from .. import _native
from ._dispatch import custom_op
from ._linear_ops import Operand, Packed, empty_operand, unpack
from ._recipes import RECIPES
from ._transforms import refuse_tangents

FUSED_RECIPE = "blockwise"  # Its scales lie within a tile. The other recipes need an amax before they can cast.


@custom_op("swiglu_backward", lambda dy, gate, up: (gate.new_empty(gate.shape), up.new_empty(up.shape)))
def _swiglu_backward(dy: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_tangents("swiglu")
    return mxp.swiglu_backward(dy, gate, up)


def _save(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return _swiglu_backward(dy, *ctx.saved_tensors)


@custom_op("swiglu", lambda gate, up: gate.new_empty(gate.shape), _save, _gradients)
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    refuse_tangents("swiglu")
    return mxp.swiglu(gate, up)


def _empty_operands(gate: torch.Tensor, up: torch.Tensor, dy: torch.Tensor | None) -> list[torch.Tensor]:
    shapes = [gate.shape, gate.shape[::-1]] * (1 if dy is None else 2)
    storage = RECIPES[FUSED_RECIPE]["input"]
    return [tensor for rows, columns in shapes for tensor in empty_operand(gate, rows, columns, storage)]


@custom_op("prepare_swiglu", _empty_operands)
def _prepare_swiglu(gate: torch.Tensor, up: torch.Tensor, dy: torch.Tensor | None) -> list[torch.Tensor]:
    refuse_tangents("Linear")
    return _native.quantize_swiglu(gate, up, dy)


def cast_swiglu(
    gate: torch.Tensor, up: torch.Tensor, dy: torch.Tensor | None, is_direct: bool
) -> list[Operand | Packed]:
    """As `cast_operand` gives it with its transpose: the output, or with `dy` the gradients of gate and then of up."""
    tensors = _prepare_swiglu(gate, up, dy)
    packed = [tensors[first : first + 2] for first in range(0, len(tensors), 2)]
    return [unpack(each, FUSED_RECIPE, "input") if is_direct else each for each in packed]
