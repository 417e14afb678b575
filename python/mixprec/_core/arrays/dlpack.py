"""The handshake with a DLPack producer. csrc/bindings/dlpack.cpp reads and makes the capsules."""

from ... import _native
from ..._native import View
from ..device import CPU
from .library import Array, Library, UnusableArray

HOST, CUDA, PINNED, MANAGED = 1, 2, 3, 13
NO_STREAM_CODE, LEGACY_STREAM_CODE = -1, 1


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
    return _native.import_dlpack(capsule, library, device)
