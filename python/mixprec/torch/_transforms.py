"""Which of PyTorch's transforms is under way. The operators support only first derivatives, in reverse mode."""

import torch
from torch.autograd import forward_ad


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """The dtype of `torch.autocast` on `x`'s device, or None where it is off."""
    if not torch._C._is_any_autocast_enabled():
        return None
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and not x.is_meta else None


def is_forward_mode() -> bool:
    """Whether tensors may carry tangents, under `forward_ad` or ``torch.func.jvp``."""
    return bool(forward_ad._current_level >= 0)


def is_func_transform() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def is_exporting() -> bool:
    """Some releases of torch.compile take ``torch.compiler.is_exporting()`` to be always true."""
    return bool(torch.compiler._is_exporting_flag)


def refuse_tangents(function: str) -> None:
    """Raise inside an operator in forward mode, where PyTorch would silently drop the tangents.

    The layers deal with forward mode themselves, so only a traced graph or a backward pass gets this far.
    """
    if is_forward_mode() and torch._C._is_fwd_grad_enabled():
        raise NotImplementedError(
            f"{function}: its operator has no forward-mode derivative; run this call outside jvp and dual_level"
        )


def refuse_transforms(function: str, cure: str, *tensors: torch.Tensor | None) -> None:
    if is_func_transform():
        transform = "torch.func's transforms are"
    elif is_forward_mode() and any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        transform = "forward-mode derivatives are"
    elif torch.jit.is_tracing():
        transform = "torch.jit.trace is"
    else:
        return
    raise NotImplementedError(f"{function}: {transform} not supported; {cure}")
