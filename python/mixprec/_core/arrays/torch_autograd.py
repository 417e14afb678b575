"""The core functions have no gradients, and PyTorch's autograd must not mistake their results for constants.

So a result that depends on a tensor which requires grad gets a `grad_fn` that raises in backward.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from .library import Array

_WITH_AUTOGRAD = {
    "matmul": "Linear",
    **{name: name for name in ("cross_entropy", "layer_norm", "log_softmax", "rms_norm", "softmax")},
}


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: torch.Tensor, function: str, in_place: bool, *sources: torch.Tensor) -> torch.Tensor:
        ctx.function = function
        if not in_place:
            return target.detach()
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        twin = _WITH_AUTOGRAD.get(ctx.function)
        cure = f"use mixprec.torch.{twin}" if twin else "call it inside a torch.autograd.Function of your own"
        raise RuntimeError(
            f"mixprec.{ctx.function} has no gradient, but backward needs one; {cure} or, if the result is meant to be "
            "a constant, pass x.detach() or call it under torch.no_grad()"
        )


def _is_parameter(tensor: torch.Tensor) -> bool:
    """Whether it is a leaf that requires grad, or a view of one."""
    base = tensor if tensor._base is None else tensor._base
    return bool(tensor.requires_grad and (tensor.is_leaf or base.is_leaf))


def _can_record_write(tensor: torch.Tensor) -> bool:
    autograd = torch._C._autograd
    is_odd_view = tensor._base is not None and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT
    return not (is_odd_view or _is_parameter(tensor) or tensor.is_inference())


def check_recordable(function: str, target: torch.Tensor) -> None:
    """For a call with an input that requires grad."""
    if not _can_record_write(target):
        raise ValueError(
            f"{function}: an input requires grad, and out is a parameter or another tensor that autograd does not let "
            "be changed in place; make the call under torch.no_grad()"
        )


def refuse_backward(function: str, target: torch.Tensor, sources: Sequence[torch.Tensor]) -> None:
    """`target` has just been written, so what it was computed from before no longer gives its gradient either."""
    if (sources or target.requires_grad) and not _is_parameter(target):
        NoGradient.apply(target, function, True, *sources)


def tied_alias(function: str, array: Array, source: torch.Tensor) -> Array:
    """Whatever leaves PyTorch, as for NumPy, leaves autograd in plain sight."""
    return NoGradient.apply(array, function, False, source) if isinstance(array, torch.Tensor) else array
