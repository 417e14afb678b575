"""The CUDA Array Interface, version 3, in and out."""

import math
import operator
from typing import Any

from ... import _native
from ..._native import MOVABLE_DTYPES, View
from .. import device as _device
from .library import Array, Library, UnusableArray

VERSION = 3
LEGACY_STREAM_CODE = 1

# A typestr can name only NumPy's own dtypes, and so neither bf16 nor fp8.
_DTYPES = {dtype.str: dtype for dtype in MOVABLE_DTYPES if dtype.isbuiltin == 1}


def export(view: View) -> dict[str, Any]:
    """The interface of a view whose work is on the legacy stream."""
    if view.dtype not in _DTYPES.values():
        # With this error `hasattr` is false, and a consumer can turn to DLPack.
        raise AttributeError(f"__cuda_array_interface__ cannot name the dtype {view.dtype}; use DLPack or asarray")
    return {
        "version": VERSION,
        "shape": view.shape,
        "strides": None if view.is_contiguous else view.strides,
        "typestr": view.dtype.str,
        "data": (view.pointer if view.size else 0, not view.writable),
        "stream": LEGACY_STREAM_CODE,
    }


def borrow(array: Array, library: Library) -> View:
    """A view of any producer's array, ready for the legacy stream."""
    try:
        view, stream = _read(array.__cuda_array_interface__, array, library)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnusableArray(f"has no valid __cuda_array_interface__ ({error!r}); pass another array") from None
    if not _device.cuda_available():
        return view  # The caller refuses it, and says why there is no GPU.
    device = _native.device_of(view.pointer) if view.size else _native.current_device()
    if device is None:
        raise UnusableArray("has a __cuda_array_interface__ whose data no GPU can reach; pass an array on a GPU")
    if stream is not None and stream != LEGACY_STREAM_CODE:
        _native.order_streams((device, stream), LEGACY_STREAM_CODE)
    return View(library, array, view.pointer, view.shape, view.strides, view.dtype, device, view.writable)


def _read(interface: dict[str, Any], owner: object, library: Library) -> tuple[View, int | None]:
    """The view and the producer's stream. The interface names no device, so the view claims GPU 0."""
    if interface["version"] > VERSION:
        raise ValueError(f"version {interface['version']} is newer than mixprec reads")
    if interface.get("mask") is not None:
        raise UnusableArray("is a masked array, whose mask would be lost; fill in its masked values")
    dtype = _DTYPES.get(interface["typestr"])
    if dtype is None:
        raise UnusableArray(f"has the typestr {interface['typestr']!r}; pass it by DLPack, or convert it to float32")
    shape, strides = tuple(map(operator.index, interface["shape"])), interface.get("strides")
    strides = (
        _native.contiguous_strides(shape, dtype.itemsize) if strides is None else tuple(map(operator.index, strides))
    )
    if len(strides) != len(shape) or min(shape, default=0) < 0:
        raise ValueError(f"the shape is {shape} and the strides are {strides}")
    pointer, read_only = interface["data"]
    pointer = operator.index(pointer) if math.prod(shape) else 0  # Before version 2 it could be None.
    stream = interface.get("stream")
    if pointer < 0 or not (stream is None or operator.index(stream) > 0):
        raise ValueError(f"the pointer is {pointer} and the stream is {stream}")
    return View(library, owner, pointer, shape, strides, dtype, 0, not read_only), stream
