"""A gated MLP as one autograd Function, so that neither SwiGLU's output nor its gradients are stored in 16 bits.

It has the bits of three `Linear` layers with `swiglu` between them, the first two of which share their input.
"""

from typing import Any

import torch

from ._accumulation import gradient_total
from ._checks import DTYPES
from ._dispatch import is_plain_eager
from ._linear import Linear
from ._linear_ops import cast_operand, cast_weight, gemm, gradient_gemm, pack, saved_weight, unpack
from ._passes import as_rows, gradient_dtype, output_shape, refuse_second_derivative, wanted_gradients
from ._swiglu import FUSED_RECIPE as RECIPE
from ._swiglu import cast_swiglu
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
        weights = gate_weight, up_weight, down_weight
        ctx.options = emulate, is_sharded, x.shape, (x.dtype, *[gradient_dtype(weight) for weight in weights])

        def fprop(a: Any, weight: torch.Tensor, is_needed: bool, shape: Any = None) -> Any:
            b, for_dgrad = cast_weight(weight, RECIPE, is_needed, is_sharded, is_direct)
            return gemm(a, b, RECIPE, "input", "weight", None, dtype, emulate, shape), for_dgrad

        inputs = cast_operand(as_rows(x), RECIPE, "input", True, None, is_direct)
        (gate, for_gate), (up, for_up) = fprop(inputs[0], gate_weight, needs_dx), fprop(inputs[0], up_weight, needs_dx)
        hidden = cast_swiglu(gate, up, None, is_direct)
        y, for_down = fprop(hidden[0], down_weight, True, output_shape(x, down_weight))
        ctx.save_for_backward(gate, up, *pack(inputs[1]), *pack(hidden[1]), *for_down, *for_gate, *for_up)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        emulate, is_sharded, shape, dtypes = ctx.options
        gate, up, *saved = ctx.saved_tensors
        is_direct = is_plain_eager(dy, gate, up, *saved)
        wants = wanted_gradients(ctx, 4)

        def weight_t(index: int) -> Any:
            length = 1 if is_sharded else 2
            return saved_weight(saved[4 + index * length :][:length], RECIPE, is_sharded, is_direct)

        def wgrad(index: int, gradient_t: Any, for_wgrad: list[torch.Tensor]) -> torch.Tensor | None:
            if not wants[index]:
                return None
            input_t = unpack(for_wgrad, RECIPE, "input") if is_direct else for_wgrad
            total = gradient_total(ctx, index, dtypes[index])
            return gradient_gemm(gradient_t, input_t, RECIPE, "input", dtypes[index], emulate, total)

        gradients = cast_operand(as_rows(dy), RECIPE, "gradient", wants[3], None, is_direct)
        down_dw = wgrad(3, gradients[-1], saved[2:4])
        if not any(wants[:3]):
            return None, None, None, down_dw, None
        dhidden = gemm(gradients[0], weight_t(0), RECIPE, "gradient", "weight", None, gate.dtype, emulate)
        dgate, dgate_t, dup, dup_t = cast_swiglu(gate, up, dhidden, is_direct)
        del gradients, dhidden
        dx = None
        if wants[0]:
            dx = gemm(dup, weight_t(2), RECIPE, "gradient", "weight", None, dtypes[0], emulate)
            gradient_gemm(dgate, weight_t(1), RECIPE, "weight", dtypes[0], emulate, dx)
            dx = dx.view(shape)
        del dgate, dup
        return dx, wgrad(1, dgate_t, saved[:2]), wgrad(2, dup_t, saved[:2]), down_dw, None


def fused_mlp(x: torch.Tensor, gate: Linear, up: Linear, down: Linear) -> torch.Tensor | None:
    """The MLP's output, or None if the layers must run one by one. The caller has seen that they have no hooks.

    Without wgrad no transpose is needed, and a bias's gradient needs the values that this Function never stores.
    """
    if not torch.is_grad_enabled() or is_exporting():
        return None
    emulate, is_sharded = gate._emulate, gate._is_sharded()
    weights = gate.weight, up.weight, down.weight
    for layer, weight in zip((gate, up, down), weights, strict=True):
        is_alike = layer._recipe == RECIPE and layer._emulate == emulate and layer._is_sharded() == is_sharded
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
