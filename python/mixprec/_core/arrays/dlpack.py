"""DLPack, in and out."""

import ml_dtypes
import numpy as np

from ... import _native
from ..._native import View
from ..device import CPU
from .library import Array, Library, NumPyDType, UnusableArray

HOST, CUDA, PINNED, MANAGED = 1, 2, 3, 13
NO_STREAM_CODE, LEGACY_STREAM_CODE = -1, 1

# The dtypes that can move between libraries and devices, with DLPack's code for each.
CODES: dict[NumPyDType, int] = {
    np.dtype(scalar): code
    for code, scalars in {
        0: (np.int8, np.int16, np.int32, np.int64),
        1: (np.uint8, np.uint16, np.uint32, np.uint64),
        2: (np.float16, np.float32, np.float64),
        4: (ml_dtypes.bfloat16,),
        5: (np.complex64, np.complex128),
        6: (np.bool_,),
        10: (ml_dtypes.float8_e4m3fn,),
        12: (ml_dtypes.float8_e5m2,),
    }.items()
    for scalar in scalars
}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in CODES.items()}


def device_of(view: View) -> tuple[int, int]:
    return (HOST, 0) if view.device == CPU else (CUDA, view.device)


def export(view: View, dtype: NumPyDType, versioned: bool, copied: bool = False) -> object:
    """A capsule that shows the view's items as `dtype`."""
    kind = (CODES[dtype], 8 * dtype.itemsize)
    layout = (view.shape, view.element_strides)
    return _native.export_dlpack(
        view.owner, view.pointer, device_of(view), kind, *layout, view.writable, copied, versioned
    )


def borrow(array: Array, on_host: Library, on_gpu: Library) -> View:
    """A view of any producer's array. On a GPU it is ready for the legacy stream."""
    if not hasattr(array, "__dlpack_device__"):
        raise UnusableArray(f"is a {type(array).__name__}, which has no memory yet; pass an array, outside any tracing")
    kind, number = array.__dlpack_device__()
    if kind not in (HOST, CUDA, PINNED, MANAGED):
        raise UnusableArray(f"is on DLPack device type {int(kind)}; move it to the CPU or a CUDA GPU")
    library, device, stream = (on_host, CPU, None) if kind in (HOST, PINNED) else (on_gpu, number, LEGACY_STREAM_CODE)
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # The protocol's way to meet a producer from before version 1.
        capsule = array.__dlpack__(stream=stream)
    owner, pointer, _, item, lengths, steps, writable = _native.import_dlpack(capsule)
    if item not in _DTYPES:
        raise UnusableArray(f"has the DLPack type (code, bits, lanes) = {item}; convert it to float32")
    dtype, shape = _DTYPES[item], tuple(lengths)
    strides = (
        _native.contiguous_strides(shape, dtype.itemsize)
        if steps is None
        else tuple(step * dtype.itemsize for step in steps)
    )
    return View(library, owner, pointer, shape, strides, dtype, device, writable)
