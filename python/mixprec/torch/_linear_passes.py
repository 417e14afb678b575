"""The forward and the backward pass of one linear layer, for the autograd Functions that are made of such layers.

Either pass may be given `casts`: its first operand already cast and packed, followed by the transpose if wgrad needs
that. The tensor that it stands for then gives only the shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._native import linear_backward, linear_cast, linear_forward
from ._linear_ops import (
    PACKED_LENGTH,
    Packed,
    cast_operand,
    column_sums,
    find_code,
    fused_options,
    gemm,
    gradient_gemm,
    pack,
    unpack,
)
from ._passes import as_rows, output_shape
from ._recipes import NATIVE_FP8
from ._weight_cache import is_caching

Gradients = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]


class Settings(NamedTuple):
    recipe: str
    emulate: str | None
    handle: torch.Tensor | None  # That of the layer's state, if this pass uses it.
    is_sharded: bool
    is_turned: bool  # Whether the weight's shape is (inputs, outputs).
    # A whole pass is one call, unless a cast needs the state, or has to be repeated in the backward pass.
    suits_one_call: bool


def settings_of(
    recipe: str, emulate: str | None, handle: torch.Tensor | None, is_sharded: bool, is_turned: bool = False
) -> Settings:
    suits_one_call = recipe in NATIVE_FP8 and handle is None and not (is_sharded or is_turned)
    return Settings(recipe, emulate, handle, is_sharded, is_turned, suits_one_call)


def input_casts(x: torch.Tensor, recipe: str, transposed: bool, is_direct: bool) -> Packed:
    if is_direct and recipe in NATIVE_FP8:
        return linear_cast(fused_options(recipe, None), x, transposed)
    operands = cast_operand(as_rows(x), recipe, "input", transposed, None, is_direct)
    return [tensor for operand in operands for tensor in pack(operand)]


def _operands(
    x: torch.Tensor, casts: Packed | None, settings: Settings, role: str, transposed: bool, is_direct: bool
) -> Sequence[Any]:
    recipe, length = settings.recipe, PACKED_LENGTH[settings.recipe]
    if casts is None:
        return cast_operand(as_rows(x), recipe, role, transposed, settings.handle, is_direct)
    parts = [casts[:length], casts[length:]][: 1 + transposed]
    return [unpack(part, recipe, role) for part in parts] if is_direct else parts


def forward_pass(
    x: torch.Tensor,
    casts: Packed | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    settings: Settings,
    dtype: torch.dtype,
    needs: tuple[bool, bool],
    is_direct: bool,
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The output, and the tensors to save. `needs` says whether dx and dw may be asked for."""
    (recipe, emulate, _, is_sharded, is_turned, suits_one_call), (needs_dx, needs_dw) = settings, needs
    if is_direct and suits_one_call and not is_caching(weight):
        options = fused_options(recipe, emulate)
        y, *saved = linear_forward(options, x, casts, weight, bias, find_code(dtype), needs_dx, needs_dw)
        return y, saved

    inputs = _operands(x, casts, settings, "input", needs_dw, is_direct)
    # FSDP frees a gathered weight until the backward pass, and a saved or cached cast would keep a copy of it.
    # So dgrad casts it again, and it is detached here, since only a Parameter is cached.
    source = weight.detach() if is_sharded else weight
    weights = cast_operand(source, recipe, "weight", is_turned or (needs_dx and not is_sharded), None, is_direct)
    # Operands are saved packed, since a mode may be on for only the backward pass or a checkpoint's recomputation.
    for_wgrad = pack(inputs[1]) if needs_dw else []
    for_dgrad = [] if not needs_dx else [weight] if is_sharded else pack(weights[int(not is_turned)])
    shape = output_shape(x, weight.mT if is_turned else weight)
    y = gemm(inputs[0], weights[int(is_turned)], recipe, "input", "weight", bias, dtype, emulate, shape)
    return y, [*for_wgrad, *for_dgrad]


def backward_pass(
    dy: torch.Tensor,
    casts: Packed | None,
    saved: Sequence[torch.Tensor],
    settings: Settings,
    dx: torch.dtype | torch.Tensor | None,
    dw: torch.dtype | torch.Tensor | None,
    wants_dbias: bool,
    is_direct: bool,
) -> Gradients:
    """dx, dw, and dbias in float32.

    `dx` and `dw` are each the gradient's dtype, or None if it is not wanted, or a contiguous total. The GEMM adds to a
    total, and None is returned in its place.
    """
    recipe, emulate, _, is_sharded, is_turned, suits_one_call = settings
    if is_direct and suits_one_call:
        dx_target = find_code(dx) if type(dx) is torch.dtype else dx
        dw_target = find_code(dw) if type(dw) is torch.dtype else dw
        return linear_backward(fused_options(recipe, emulate), dy, casts, saved, dx_target, dw_target, wants_dbias)

    length = PACKED_LENGTH[recipe]
    if dx is not None or dw is not None:
        gradients = _operands(dy, casts, settings, "gradient", dw is not None, is_direct)
    if dx is not None:
        if is_sharded:
            weight_t = cast_operand(saved[-1].detach(), recipe, "weight", not is_turned, None, is_direct)[-1]
        else:
            weight_t = unpack(list(saved[-length:]), recipe, "weight") if is_direct else list(saved[-length:])
        features = saved[-1].shape[int(not is_turned)] if is_sharded else saved[-length].shape[0]
        shape = None if dy.ndim == 2 else (*dy.shape[:-1], features)
        dx = gradient_gemm(gradients[0], weight_t, recipe, "gradient", "weight", dx, emulate, shape)
    if dw is not None:
        input_t = unpack(list(saved[:length]), recipe, "input") if is_direct else list(saved[:length])
        if is_turned:
            dw = gradient_gemm(input_t, gradients[1], recipe, "input", "gradient", dw, emulate)
        else:
            dw = gradient_gemm(gradients[1], input_t, recipe, "gradient", "input", dw, emulate)
    return dx, dw, column_sums(as_rows(dy)) if wants_dbias else None
