"""transformers' stacked experts, as its `use_experts_implementation` describes them, run with no wait for the GPU."""

from collections.abc import Callable
from typing import Any

import torch

# multiply(rows, the name of a weight, each expert's end row) gives the rows times their experts' matrices.
Multiply = Callable[[torch.Tensor, str, torch.Tensor], torch.Tensor]


def expert_weight_names(layer: torch.nn.Module) -> tuple[str, ...]:
    """The two stacked weights, or none if the layer is not such a module."""
    # The decorator puts its own forward on the class, which a subclass may have replaced.
    code = getattr(type(layer).forward, "__code__", None)
    if code is not None and "experts_interface" in code.co_freevars and hasattr(layer, "has_gate"):
        return ("gate_up_proj" if layer.has_gate else "up_proj", "down_proj")
    return ()


class _Gather(torch.autograd.Function):
    """``x[sources]``, where each row of `places` lists the places to which that row of `x` goes.

    The backward pass is then a gather too. PyTorch's own would sort the indices, or add in no fixed order.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sources: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (places,) = ctx.saved_tensors
        rows = dy.index_select(0, places.flatten())
        return rows if places.shape[1] == 1 else rows.unflatten(0, places.shape).sum(1), None, None


def _gather(x: torch.Tensor, sources: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return _Gather.apply(x, sources, places) if x.requires_grad else x.index_select(0, sources)


def route(
    layer: Any,
    count: int,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    multiply: Multiply,
) -> torch.Tensor:
    """The forward pass of a layer with `count` experts. An index of `count` or more stands for none of them."""
    experts, order = top_k_index.reshape(-1).sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
    offsets = torch.searchsorted(experts, torch.arange(count, dtype=experts.dtype, device=experts.device), right=True)
    has_norm = getattr(layer, "has_post_expert_norm", False)
    if layer.has_bias or has_norm:  # Otherwise the rows of no expert stay zero.
        experts, top_k_weights = experts.clamp(max=count - 1), top_k_weights.masked_fill(top_k_index >= count, 0)

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        y = multiply(x, name, offsets)
        # In float32, so that the bias's gradient is not summed in 16 bits.
        return y + getattr(layer, f"{name}_bias").float()[experts].to(y.dtype) if layer.has_bias else y

    rows = _gather(hidden_states, order // top_k_index.shape[1], places.view(top_k_index.shape))
    rows = (
        layer._apply_gate(project(rows, "gate_up_proj")) if layer.has_gate else layer.act_fn(project(rows, "up_proj"))
    )
    rows = project(rows, "down_proj")
    if has_norm:
        rows = layer._apply_post_expert_norm(rows, experts)
    rows = _gather(rows, places, order[:, None]).unflatten(0, top_k_index.shape)
    return (rows * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
