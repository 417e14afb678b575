"""Views under other shapes and indices, in other libraries and on other devices."""

from typing import Any

import numpy as np

from ... import _native
from ..._native import View
from ..arguments import is_integer
from ..keepalive import StreamKeepAlive
from .library import Array, Library, NumPyDType, Shape


def resolve_shape(function: str, view: View, arguments: tuple[int | Shape, ...]) -> Shape:
    """The arguments of a reshape method as a shape, with its -1 worked out."""
    lengths: Any = arguments[0] if len(arguments) == 1 else arguments
    try:
        return tuple(np.broadcast_to(0, view.shape).reshape(lengths).shape)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{function}: shape is {lengths}; pass integer lengths that multiply to {view.size}"
        ) from None


def reshaped(view: View, shape: Shape) -> View:
    """It is copied if its strides do not allow that shape."""
    return view.reshaped(shape) or _native.clone(view, shape)


def retyped(view: View, dtype: NumPyDType) -> View:
    """The same bytes as another dtype of the same size."""
    return View(view.library, view.owner, view.pointer, view.shape, view.strides, dtype, view.device, view.writable)


def indexed(view: View, key: object) -> View:
    """NumPy's basic indexing."""
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if not (is_integer(part) or isinstance(part, slice) or part is None or part is ...):
            raise TypeError(f"the index is a {type(part).__name__}; pass integers, slices, None or ...")
    whole = view.as_numpy()
    chosen = whole[parts if ... in parts else (*parts, ...)]  # With an ellipsis, NumPy never fetches an element.
    offset = _native.address(chosen) - _native.address(whole)
    return view.restrided(chosen.shape, chosen.strides, offset if chosen.size else 0)


def moved(view: View, library: Library, device: int, keep_gaps: bool = False) -> View:
    """`view` ready for `library` to wrap on `device`, on its current stream. It is copied only if it must be."""
    if view.device != device:
        return _native.transfer(view, library, device, keep_gaps)
    if not library.can_wrap(view):
        view = _native.clone(view, view.shape)
    if view.library is library:
        return view
    owner, stream = view.owner, (device, library.stream(device))
    if stream != view.stream:
        _native.order_streams(view.stream, stream[1])
        owner = StreamKeepAlive(stream, owner, library.stream_owner(device))
    return View(library, owner, view.pointer, view.shape, view.strides, view.dtype, device, view.writable)


def derived(function: str, view: View, source: View) -> Array:
    """The array of a view or a copy of `source`. If autograd is recording the source, backward will raise."""
    array = view.as_array()
    return source.library.tied_alias(function, array, source.owner) if source.is_recorded else array
