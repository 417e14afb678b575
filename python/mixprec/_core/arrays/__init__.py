"""One adapter for each array library. Outside this package, every array is a View."""

import sys
from collections.abc import Callable

import numpy as np

from .. import device as _device
from .. import keepalive
from ..locks import importing
from . import cuda_interface, dlpack
from .device_array import DEVICE, DeviceArray
from .numpy_arrays import NUMPY, view_of_numbers, view_of_scalar
from .view import (
    ALIGNMENT,
    GLANCES,
    PLAIN_KINDS,
    Allocator,
    Array,
    Library,
    NumPyDType,
    Shape,
    UnusableArray,
    View,
    c_strides,
)

__all__ = [
    "ALIGNMENT",
    "DEVICE",
    "GLANCES",
    "NUMPY",
    "PLAIN_KINDS",
    "Allocator",
    "Array",
    "DeviceArray",
    "Library",
    "NumPyDType",
    "Shape",
    "View",
    "c_strides",
    "is_instance",
    "numpy_dtype",
    "view_of",
]

_adapters: dict[type, Callable[[Array], View]] = {}


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module: if it is not loaded, nothing is an instance of its classes."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _on_loan(view: View) -> View:
    """Keeps a producer's memory until the GPU is done with it."""
    if view.device != _device.CPU and _device.cuda_available():
        view.owner = keepalive.StreamKeepAlive(view.where, view.owner)
    return view


def _adapter_for(array: Array) -> Callable[[Array], View]:
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise UnusableArray("is a masked array, whose mask would be lost; pass its filled(value)")
    if isinstance(array, np.ndarray):
        return NUMPY.view
    if isinstance(array, np.generic):
        return view_of_scalar
    if isinstance(array, int | float | list | tuple | range):
        return view_of_numbers
    if isinstance(array, DeviceArray):
        return DEVICE.view
    if is_instance(array, "cupy", "ndarray"):
        from .cupy_arrays import CUPY

        return CUPY.view
    if is_instance(array, "torch", "Tensor"):
        from .torch_arrays import TORCH

        return TORCH.view
    if hasattr(type(array), "__dlpack__"):
        return lambda producer: _on_loan(dlpack.borrow(producer, NUMPY, DEVICE))
    if hasattr(array, "__cuda_array_interface__"):
        return lambda producer: _on_loan(cuda_interface.borrow(producer, DEVICE))
    if hasattr(array, "dequantize"):
        raise UnusableArray("is a Quantized; pass its dequantize() for the values, or its data for the codes")
    raise UnusableArray(f"has type {type(array).__name__}; pass a NumPy, CuPy, PyTorch or other DLPack array")


def view_of(function: str, name: str, array: Array) -> View:
    try:
        adapter = _adapters.get(type(array))
        if adapter is None:
            with importing:
                adapter = _adapters[type(array)] = _adapter_for(array)
        view = adapter(array)
    except UnusableArray as refusal:
        raise TypeError(f"{function}: {name} {refusal}") from None
    if view.device != _device.CPU:
        _device.require_gpu(function, name, view.device)
    return view


def numpy_dtype(dtype: object) -> NumPyDType | None:
    """A dtype or scalar type of any library as NumPy's, or None if it is neither."""
    if is_instance(dtype, "torch", "dtype"):
        with importing:
            from .torch_arrays import NUMPY_DTYPES

        return NUMPY_DTYPES.get(dtype)
    try:
        return np.dtype(dtype) if isinstance(dtype, np.dtype | type) else None
    except TypeError:
        return None
