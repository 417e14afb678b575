"""Clipping and accumulating gradients, each in one pass over all of them."""

import math
import sys
from typing import Any

import numpy as np

from .. import _native
from .._core.arguments import number
from .._core.arrays import Array
from .._core.random import Generator
from .._core.tensors import Tensors
from .grad_stats import field_array


class Gradients(Tensors):
    """Refuses PyTorch's parameters. Users pass them by habit, since PyTorch's functions look up their gradients."""

    def __init__(self, function: str, name: str, arrays: Any) -> None:
        super().__init__(function, name, arrays)
        if torch := sys.modules.get("torch"):
            for key, item in self.arrays.items():
                array = item[-1] if isinstance(item, tuple) and item else item  # As named_parameters() gives it.
                if isinstance(array, torch.Tensor) and (
                    isinstance(array, torch.nn.Parameter) or (array.requires_grad and array.is_leaf)
                ):
                    raise TypeError(
                        f"{function}: {self.label(key)} is a parameter, not a gradient; "
                        "pass [p.grad for p in model.parameters() if p.grad is not None]"
                    )


def clip_grad_norm(grads: Any, max_norm: float) -> Array:
    """Multiply the gradients, in place, by ``min(max_norm / (norm + 1e-6), 1)``.

    The norm is that of all of them together, and cannot overflow on the way. If one is not finite, the norm is NaN and
    none is changed.

    Args:
        grads: A list or a dict of float32, bf16 or fp16 arrays, or one. Unscale them first. PyTorch's parameters
            are refused: pass their ``.grad``.
        max_norm: Above 0. With infinity they are only measured.

    Returns:
        The norm before clipping, as a float32 array with no axes on the gradients' device.
    """
    function = "clip_grad_norm"
    gradients = Gradients(function, "grads", grads)
    max_norm = number(function, "max_norm", max_norm, 0, math.inf, "(]")
    if not gradients.arrays:
        return np.zeros((), np.float32)
    return field_array(_native.clip_grad_norm(gradients.labelled(), max_norm), "norm")


def accumulate(
    total: Any, grad: Any, weight: float = 1.0, *, rounding: str | None = None, rng: Generator | None = None
) -> Any:
    """``total += weight * grad``, formed in float32 whatever the formats, and rounded once.

    Args:
        total: A float32, bf16 or fp16 array, or a list or a dict of them.
        grad: Arrays of the same shapes, in the same form.
        weight: Such as one over the number of micro-batches.
        rounding: As for `cast`, like `rng`. A 16-bit total needs it: ``"stochastic"`` keeps small terms on average.

    Returns:
        `total`.
    """
    function = "accumulate"
    totals = Gradients(function, "total", total)
    gradients = Tensors(function, "grad", grad).follow(totals)
    _native.accumulate(totals.labelled(), gradients.labelled(), number(function, "weight", weight), rounding, rng)
    return total
