"""Clipping and accumulating gradients, each in one pass over all of them."""

import math
import sys
from typing import Any

import numpy as np

from .. import _native
from .._core.arguments import number
from .._core.arrays import Array
from .._core.autograd import note_update
from .._core.call import Call
from .._core.formats import FP32
from .._core.tensors import Tensors, check_apart, check_shapes, written_type
from .grad_stats import Survey
from .multi_tensor import Table, uninterrupted


class Gradients(Tensors):
    """Refuses PyTorch's weights, since its own functions take those and look up their gradients."""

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
    views = Gradients(function, "grads", grads).views()
    max_norm = number(function, "max_norm", max_norm, 0, math.inf, "(]")
    if not views:
        return np.zeros((), np.float32)
    for label, view in views.items():
        written_type(function, label, view)
    table = Table(Call(function, dict(views)))
    check_apart(function, views)
    for view in views.values():
        table.add(view, view)
    survey = Survey(table, table.gradients_only(), max_norm)
    with uninterrupted(table):
        _native.multi_tensor_scale(table.call.stream, table.native(), survey.memory.pointer, 1.0)
        table.deliver()
    return survey.array("norm")


def accumulate(total: Any, grad: Any, weight: float = 1.0) -> Any:
    """``total += weight * grad`` in float32, whatever the gradients' format.

    Args:
        total: A float32 array, or a list or a dict of them.
        grad: Arrays of the same shapes, in the same form.
        weight: Such as one over the number of micro-batches.

    Returns:
        `total`.
    """
    function = "accumulate"
    totals = Gradients(function, "total", total)
    targets, gradients = totals.views(), Tensors(function, "grad", grad).follow(totals).views()
    weight = number(function, "weight", weight)
    if not targets:
        return total
    for label, view in targets.items():
        written_type(function, label, view, (FP32,))
    check_shapes(function, gradients, targets)
    table = Table(Call(function, targets | gradients))
    check_apart(function, targets, gradients)
    for gradient, target in zip(gradients.values(), targets.values(), strict=True):
        table.add(gradient, target)
    with uninterrupted(table):
        _native.multi_tensor_scale(table.call.stream, table.native(), 0, weight)
        table.deliver()
    for gradient, target in zip(gradients.values(), targets.values(), strict=True):
        note_update(function, target.owner, gradient.owner)
    return total
