"""Which of PyTorch's transforms is under way. The operators have a backward formula, and no other rule."""

import torch
from torch.autograd import forward_ad


def is_forward_mode() -> bool:
    """Whether tensors may carry tangents, under `forward_ad` or ``torch.func.jvp``."""
    return bool(forward_ad._current_level >= 0)


def is_func_transform() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def is_exporting() -> bool:
    """Some releases of torch.compile take ``torch.compiler.is_exporting()`` to be always true."""
    return bool(torch.compiler._is_exporting_flag)


def refuse_tangents(function: str) -> None:
    """PyTorch drops the tangents of a custom operator with no word, as in a traced graph or a backward pass."""
    if is_forward_mode() and torch._C._is_fwd_grad_enabled():
        raise NotImplementedError(
            f"{function}: its operator has no forward-mode derivative; run this call outside jvp and dual_level"
        )
