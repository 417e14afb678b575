"""The core functions have no gradients, and PyTorch's autograd must not mistake their results for constants.

So a result that depends on a tensor which requires grad gets a `grad_fn` that raises in backward. PyTorch is imported
only once such a tensor has been seen.
"""

import sys
from typing import Any

from .arrays import Array, is_instance
from .locks import importing


def _recorder(source: Array) -> Any:
    """The module `torch_autograd` if autograd is recording what is done with `source`, or else None."""
    requires_grad = getattr(source, "requires_grad", False) is True and is_instance(source, "torch", "Tensor")
    if not (requires_grad and sys.modules["torch"].is_grad_enabled()):
        return None
    with importing:
        from .arrays import torch_autograd
    return torch_autograd


def derived(function: str, array: Array, source: Array) -> Array:
    """`array`, which was made as a view or a copy of `source` out of autograd's sight."""
    torch_autograd = None if array is source else _recorder(source)
    return array if torch_autograd is None else torch_autograd.tied_alias(function, array, source)


def note_update(function: str, target: Array, source: Array) -> None:
    """For a `target` that has been changed in place by the values of `source`."""
    if torch_autograd := _recorder(source):
        torch_autograd.refuse_backward(function, target, [source])
