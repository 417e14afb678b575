"""Moving arrays between devices and libraries, with their formats."""

from collections.abc import Mapping
from typing import Any

from .._core import device as _device
from .._core.arguments import integer
from .._core.arrays import DEVICE, NUMPY, Array, Library, view_of
from .._core.arrays.memory import derived, moved
from .._native import MOVABLE_DTYPES
from .quantized import Quantized, is_partial_view


def to_device(x: Any, device: int = 0) -> Any:
    """`x` as a `DeviceArray` on a GPU. See `asarray` for what `x` may be and when it is copied."""
    device = integer("to_device", "device", device, 0, 1023)
    _device.require_gpu("to_device", "device", device)
    return _move("to_device", "x", x, DEVICE, device)


def to_host(x: Any) -> Any:
    """`x` as a NumPy array, after waiting for the GPU. See `asarray` for what `x` may be and when it is copied."""
    return _move("to_host", "x", x, NUMPY, _device.CPU)


def asarray(x: Any, *, like: Any) -> Any:
    """`x` in the library and on the device of `like`, with its dtype, bf16 and fp8 included.

    On one device the result shares `x`'s memory, unless that library cannot describe the same view: PyTorch has no
    negative strides, and only NumPy and DeviceArray can be read-only. Gradients do not flow through a move to another
    device, so backward raises there.

    Args:
        x: An array, a Quantized, or a dict. Dicts are walked through, with the dicts and lists inside
            them, and their Python numbers, strings and Nones stay as they are.
        like: An array or a Quantized.
    """
    model = view_of("asarray", "like", like.data if isinstance(like, Quantized) else like)
    return _move("asarray", "x", x, model.library, model.device)


def _move(function: str, name: str, x: Any, library: Library, device: int) -> Any:
    def move_array(name: str, array: Array, keep_gaps: bool = False) -> Array:
        view = view_of(function, name, array)
        if view.dtype not in MOVABLE_DTYPES:
            raise TypeError(f"{function}: {name} has dtype {view.dtype}; convert it to a plain number type")
        if view.library is library and view.device == device:
            return library.array_for(view, array)
        return derived(function, moved(view, library, device, keep_gaps), view)

    def move(name: str, item: Any, nested: bool) -> Any:
        if isinstance(item, Quantized):
            arrays = [move_array(name, part, keep_gaps=index > 0) for index, part in enumerate(item._parts)]
            old, new = ([view_of(function, name, part) for part in parts] for parts in (item._parts, arrays))
            return item._with(arrays, is_partial=is_partial_view(item, old, new))
        if isinstance(item, Mapping):
            return {key: move(f"{name}[{key!r}]", value, True) for key, value in item.items()}
        if nested and type(item) in (list, tuple):
            return type(item)(move(f"{name}[{index}]", value, True) for index, value in enumerate(item))
        if nested and (item is None or isinstance(item, int | float | str | bytes)):
            return item
        return move_array(name, item)

    return move(name, x, False)
