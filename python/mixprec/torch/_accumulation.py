"""Adding a weight's gradient to ``.grad`` inside its GEMM.

The layer then hands autograd no gradient. The weight's AccumulateGrad node still runs, and so do the hooks with which
DDP and FSDP learn that ``.grad`` is ready.
"""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ._dispatch import is_under_dynamo


class _Join:
    """A hook that makes the node's stream wait for the GEMM's, once. Autograd does that only for a real gradient."""

    handle: RemovableHandle

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self.stream = stream

    def __call__(self, gradients: object) -> None:
        self.handle.remove()
        if self.stream is not None and (own := torch.cuda.current_stream(self.stream.device)) != self.stream:
            own.wait_stream(self.stream)


def gradient_total(ctx: Any, index: int, dtype: torch.dtype) -> torch.Tensor | None:
    """The ``.grad`` of the Function's tensor input `index`, if the caller is to add this pass's gradient to it.

    That is so only if autograd would do just that, and no hook waits to see the gradient by itself.
    """
    if is_under_dynamo():
        return None
    node = ctx.next_functions[index][0]
    if type(node) is not torch._C._functions.AccumulateGrad:
        return None
    weight = node.variable
    total: torch.Tensor = weight.grad
    if type(total) is not torch.Tensor or weight._backward_hooks or not _can_take_a_sum(total, dtype):
        return None
    try:
        if not torch._C._will_engine_execute_node(node):
            return None
    except RuntimeError:  # autograd.grad is to return this gradient, and to leave .grad alone.
        return None

    # A node shows its hooks only through the handle of a new one.
    join = _Join(torch.cuda.current_stream(total.device) if total.is_cuda else None)
    with node.register_hook(join) as probe:
        is_watched = len(probe.hooks_dict_ref()) > 1
    join.handle = node.register_prehook(join)
    others = join.handle.hooks_dict_ref().values()
    if is_watched or not all(isinstance(hook, _Join) and hook.stream == join.stream for hook in others):
        join.handle.remove()
        return None
    return total


def weight_gradient_target(ctx: Any, index: int, dtype: torch.dtype) -> torch.Tensor | torch.dtype:
    """As `backward_pass` takes it: that total if there is one, and otherwise the dtype of a new gradient."""
    total = gradient_total(ctx, index, dtype)
    return dtype if total is None else total


def _can_take_a_sum(total: torch.Tensor, dtype: torch.dtype) -> bool:
    is_plain = total.layout == torch.strided and not (total.requires_grad or total.is_meta or total.is_neg())
    return is_plain and total.dtype == dtype and total.is_contiguous() and not total.is_inference()
