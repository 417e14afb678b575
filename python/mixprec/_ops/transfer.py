"""Moving arrays between devices and libraries, with their formats."""

from collections.abc import Mapping
from typing import Any

from .. import _native
from .._core import device as _device
from .._core.arguments import integer
from .._core.arrays import DEVICE, NUMPY, Library, view_of
from .quantized import Quantized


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


def _move(function: str, name: str, x: Any, library: Library, device: int, is_nested: bool = False) -> Any:
    def move(key: object, value: Any) -> Any:
        return _move(function, f"{name}[{key!r}]", value, library, device, True)

    if isinstance(x, Mapping):
        return {key: move(key, value) for key, value in x.items()}
    if is_nested and type(x) in (list, tuple):
        return type(x)(move(index, value) for index, value in enumerate(x))
    if is_nested and (x is None or isinstance(x, int | float | str | bytes)):
        return x
    move_arrays = _native.quantized.move if isinstance(x, Quantized) else _native.move_array
    return move_arrays(function, name, x, library, device)
