"""What the autograd Functions of linear layers share."""

import math
from typing import Any

import torch

from ._checks import DTYPES


def gradient_dtype(tensor: torch.Tensor) -> torch.dtype:
    """A leaf may ask for gradients of another dtype with `grad_dtype`, which torch.compile cannot read."""
    asked = None if torch.compiler.is_compiling() or not tensor.is_leaf else tensor.grad_dtype
    return asked if asked in DTYPES else tensor.dtype


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def output_shape(x: torch.Tensor, weight: torch.Tensor) -> tuple[int, ...] | None:
    """None stands for a matrix, which is what a GEMM gives anyway."""
    return None if x.ndim == 2 else (*x.shape[:-1], weight.shape[0])


def wanted_gradients(ctx: Any, count: int) -> list[bool]:
    """Whether this pass uses the first `count` gradients. ``autograd.grad`` and ``inputs=`` may ask for only some."""
    needed = ctx.needs_input_grad
    if torch.compiler.is_compiling():
        return list(needed[:count])
    edges = ctx.next_functions
    return [needed[i] and _will_run(edges[i][0]) for i in range(count)]


def _will_run(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # PyTorch raises for a leaf whose gradient autograd.grad returns.
        return True


def refuse_second_derivative(function: str = "Linear") -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"{function}: create_graph=True needs a second derivative; leave such layers unconverted")
