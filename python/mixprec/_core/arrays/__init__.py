"""One adapter for each array library. Outside this package, every array is a View."""

import sys
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ... import _native
from ..._native import View, view_of
from .. import device as _device
from ..locks import importing
from ..site import CallSite
from . import cuda_interface
from .device_array import DEVICE, DeviceArray
from .library import Array, Description, Library, NumPyDType, Shape, UnusableArray
from .numpy_arrays import NUMPY, view_of_scalar

__all__ = [
    "DEVICE",
    "NUMPY",
    "Array",
    "DeviceArray",
    "Library",
    "NumPyDType",
    "Shape",
    "View",
    "is_instance",
    "numpy_dtype",
    "view_of",
]

Adapter: TypeAlias = Callable[[Array], Description | View] | Library

_adapters: dict[type, Adapter] = {}


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module: if it is not loaded, nothing is an instance of its classes."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _kept_for_stream(view: View) -> View:
    """Keeps a producer's memory until the GPU is done with it."""
    return view if view.device == _device.CPU or not _device.cuda_available() else _native.kept_for_legacy_stream(view)


def _find_adapter(array: Array) -> Adapter:
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise UnusableArray("is a masked array, whose mask would be lost; pass its filled(value)")
    if isinstance(array, np.ndarray):
        return NUMPY.describe
    if isinstance(array, np.generic):
        return view_of_scalar
    if isinstance(array, DeviceArray):
        return DEVICE.describe
    if is_instance(array, "cupy", "ndarray"):
        from .cupy_arrays import CUPY

        return CUPY  # The extension reads its arrays itself.
    if is_instance(array, "torch", "Tensor"):
        from .torch_arrays import TORCH

        return TORCH.describe
    if hasattr(type(array), "__dlpack__"):
        return lambda producer: _kept_for_stream(_native.import_dlpack(producer))
    if hasattr(array, "__cuda_array_interface__"):
        return lambda producer: _kept_for_stream(cuda_interface.borrow(producer, DEVICE))
    if hasattr(array, "dequantize"):
        raise UnusableArray("is a Quantized; pass its dequantize() for the values, or its data for the codes")
    raise UnusableArray(f"has type {type(array).__name__}; pass a NumPy, CuPy, PyTorch or other DLPack array")


def _adapter_for(array: Array) -> Adapter:
    """The extension calls this for a type that it does not find in `_adapters`."""
    with importing:
        return _adapters.setdefault(type(array), _find_adapter(array))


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


_native.set_own_libraries(NUMPY, DEVICE)
_native.connect(
    adapters=_adapters,
    adapter_for=_adapter_for,
    unusable_array=UnusableArray,
    require_gpu=_device.require_gpu,
    named_device=_device.named_device,
    call_site=CallSite,
)
