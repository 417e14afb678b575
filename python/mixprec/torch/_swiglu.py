"""SwiGLU with autograd, and as the source of a layer's quantised operands."""

import math
from typing import Any

import torch

import mixprec as mxp

from .. import _native
from ._dispatch import custom_op
from ._linear_ops import empty_operand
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
    matrix = math.prod(gate.shape[:-1]), gate.shape[-1]
    shapes = [matrix, matrix[::-1]] * (1 if dy is None else 2)
    storage = RECIPES[FUSED_RECIPE]["input"]
    return [tensor for shape in shapes for tensor in empty_operand(gate, shape, storage)]


@custom_op("prepare_swiglu", _empty_operands)
def swiglu_casts(gate: torch.Tensor, up: torch.Tensor, dy: torch.Tensor | None) -> list[torch.Tensor]:
    """The packed operand and its transpose: of the output, or with `dy` of the gate's gradient and then of up's."""
    refuse_tangents("Linear")
    return _native.quantize_swiglu(gate, up, dy)
