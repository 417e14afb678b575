"""Argument checks. They run before the core functions do, so that an error names the user's own arguments."""

import torch

from .._core.arguments import type_name
from .._core.device import require_gpu

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model has type {type_name(model)}; pass a torch.nn.Module")


def check_dtypes(function: str, **tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in DTYPES:
            raise TypeError(f"{function}: {name} has dtype {tensor.dtype}; convert it to float32, bfloat16 or float16")


def check_class_indices(function: str, target: torch.Tensor) -> None:
    if target.is_floating_point():
        raise TypeError(f"{function}: target has dtype {target.dtype}; pass class indices, not probabilities")
    if target.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{function}: target has dtype {target.dtype}; pass int32 or int64 class indices")


def check_features(function: str, input: torch.Tensor, weight: torch.Tensor) -> None:
    if input.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"{function}: input has shape {tuple(input.shape)}; pass {weight.shape[1]} features last")


def check_places(function: str, input: torch.Tensor, **others: torch.Tensor | None) -> None:
    """Check that all the tensors are dense, and on one device that has kernels."""
    if not (input.is_cuda or input.is_cpu or input.is_meta):
        raise TypeError(f"{function}: input is on the device {input.device}; move it to the CPU or a CUDA GPU")
    # A tensor that is being traced, or a fake one, needs no GPU yet.
    if not torch.compiler.is_compiling() and input.is_cuda and type(input) is torch.Tensor:
        require_gpu(function, "input", input.get_device())
    for name, tensor in {"input": input, **others}.items():
        if tensor is None:
            continue
        if tensor.is_nested:
            raise TypeError(f"{function}: {name} is a nested tensor; pass a dense one, such as {name}.values()")
        if tensor.layout != torch.strided:
            raise TypeError(f"{function}: {name} is a sparse tensor; pass {name}.to_dense()")
        if tensor.device != input.device:
            raise ValueError(
                f"{function}: input is on {input.device} but {name} is on {tensor.device}; "
                f"move them to one device, such as with input.to('{tensor.device}')"
            )
