"""The core functions have no gradients, and PyTorch's autograd must not mistake their results for constants.

So a result that depends on a tensor which requires grad gets a `grad_fn` that raises in backward. PyTorch is imported
only once such a tensor has been seen.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

from .arrays import Array, is_instance
from .locks import importing

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _arrays_in(values: Iterable[Any]) -> list[Array]:
    """With each Quantized as its codes and its scales."""
    return [array for value in values for array in getattr(value, "_parts", (value,))]


def _requires_grad(array: Any) -> bool:
    return getattr(array, "requires_grad", False) is True and is_instance(array, "torch", "Tensor")


def _recorder(values: Iterable[Any]) -> Any:
    """The module `torch_autograd` if autograd records what is done with one of the values, or else None."""
    for value in values:
        for array in getattr(value, "_parts", (value,)):
            if _requires_grad(array) and sys.modules["torch"].is_grad_enabled():
                with importing:
                    from .arrays import torch_autograd
                return torch_autograd
    return None


def _items(value: Any) -> Iterable[Any]:
    return value if isinstance(value, tuple | list) else (value,)


def call_without_gradient(function: Callable[..., _R], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _R | None:
    """The result of a call that autograd is recording. For any other call it does nothing, and gives None."""
    if "torch" not in sys.modules:
        return None
    out = kwargs.get("out")
    torch_autograd = _recorder((*args, *kwargs.values(), *(() if out is None else _items(out))))
    if torch_autograd is None:
        return None
    name, inputs = function.__qualname__, [*args, *(value for key, value in kwargs.items() if key != "out")]
    sources = [array for array in _arrays_in(inputs) if _requires_grad(array)]
    if sources:
        for target in _arrays_in(_items(out)):
            if is_instance(target, "torch", "Tensor"):
                torch_autograd.check_recordable(name, target)
    with torch_autograd.no_grad():
        result = function(*args, **kwargs)
    for array in _arrays_in(_items(result)):
        torch_autograd.refuse_backward(name, array, sources)
    return result


def without_gradient(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a function that returns arrays, and writes only to `out`."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        result = call_without_gradient(function, args, kwargs)
        return function(*args, **kwargs) if result is None else result

    return run


def derived(function: str, array: Array, source: Array) -> Array:
    """`array`, which was made as a view or a copy of `source` out of autograd's sight."""
    torch_autograd = None if array is source else _recorder((source,))
    return array if torch_autograd is None else torch_autograd.tied_alias(function, array, source)


def note_update(function: str, target: Array, source: Array) -> None:
    """For a `target` that has been changed in place by the values of `source`."""
    if torch_autograd := _recorder((source,)):
        torch_autograd.refuse_backward(function, target, [source])
