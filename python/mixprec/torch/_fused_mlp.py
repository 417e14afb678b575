"""A gated MLP as one autograd Function, so that neither SwiGLU's output nor its gradients are stored in 16 bits.

It has the bits of three `Linear` layers with `swiglu` between them, the first two of which share their input.
"""

from typing import Any

import torch

from ._accumulation import weight_gradient_target
from ._checks import DTYPES
from ._dispatch import is_plain_eager
from ._linear import Linear
from ._linear_passes import backward_pass, forward_pass, input_casts, settings_of
from ._passes import gradient_dtype, refuse_second_derivative, wanted_gradients
from ._swiglu import FUSED_RECIPE, swiglu_casts
from ._transforms import autocast_dtype, is_exporting


class _MlpFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        gate_weight: torch.Tensor,
        up_weight: torch.Tensor,
        down_weight: torch.Tensor,
        options: tuple[str | None, torch.dtype, bool, bool, bool],
    ) -> torch.Tensor:
        emulate, dtype, needs_dx, is_sharded, is_direct = options
        settings = settings_of(FUSED_RECIPE, emulate, None, is_sharded)
        casts = input_casts(x, FUSED_RECIPE, True, is_direct)
        gate, for_gate = forward_pass(x, casts, gate_weight, None, settings, dtype, (needs_dx, True), is_direct)
        up, for_up = forward_pass(x, casts, up_weight, None, settings, dtype, (needs_dx, True), is_direct)
        casts = swiglu_casts(gate, up, None)
        y, for_down = forward_pass(gate, casts, down_weight, None, settings, dtype, (True, True), is_direct)
        dtypes = [x.dtype] + [gradient_dtype(weight) for weight in (gate_weight, up_weight, down_weight)]
        ctx.options = settings, dtypes, len(for_gate)
        ctx.save_for_backward(*for_gate, *for_up, gate, up, *for_down)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        (settings, dtypes, count), saved = ctx.options, ctx.saved_tensors
        for_gate, for_up, (gate, up, *for_down) = saved[:count], saved[count : 2 * count], saved[2 * count :]
        is_direct, wants = is_plain_eager(dy, *saved), wanted_gradients(ctx, 4)

        def layer(index: int, dy: torch.Tensor, casts: Any, operands: Any, dx: Any) -> Any:
            dw = weight_gradient_target(ctx, index, dtypes[index]) if wants[index] else None
            return backward_pass(dy, casts, operands, settings, dx, dw, False, is_direct)[:2]

        dhidden, down_dw = layer(3, dy, None, for_down, gate.dtype if any(wants[:3]) else None)
        if dhidden is None:
            return None, None, None, down_dw, None
        casts = swiglu_casts(gate, up, dhidden)
        del dhidden
        dx, up_dw = layer(2, up, casts[4:], for_up, dtypes[0] if wants[0] else None)
        casts = casts[:4]  # This frees the others.
        _, gate_dw = layer(1, gate, casts, for_gate, dx)
        return dx, gate_dw, up_dw, down_dw, None


def fused_mlp(x: torch.Tensor, gate: Linear, up: Linear, down: Linear) -> torch.Tensor | None:
    """The MLP's output, or None if the layers must run one by one.

    The caller has seen that gradients are on, and that the layers have no hooks. Without wgrad no transpose is
    needed, and a bias's gradient needs the values that this Function never stores.
    """
    if is_exporting():
        return None
    emulate, is_sharded = gate._emulate, gate._is_sharded()
    weights = gate.weight, up.weight, down.weight
    for layer, weight in zip((gate, up, down), weights, strict=True):
        is_alike = layer._recipe == FUSED_RECIPE and layer._emulate == emulate and layer._is_sharded() == is_sharded
        is_trained = type(weight) in (torch.nn.Parameter, torch.Tensor) and weight.requires_grad
        if not (is_alike and is_trained and layer.bias is None):
            return None
        if (weight.device, weight.layout, weight.ndim) != (x.device, torch.strided, 2) or weight.dtype not in DTYPES:
            return None
    if weights[0].shape != weights[1].shape or weights[0].shape[0] != weights[2].shape[1]:
        return None
    gate._check(x, weights[0], None)
    options = emulate, autocast_dtype(x) or x.dtype, x.requires_grad, is_sharded, is_plain_eager(x, *weights)
    y: torch.Tensor = _MlpFunction.apply(x, *weights, options)
    return y
