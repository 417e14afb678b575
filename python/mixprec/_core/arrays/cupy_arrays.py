"""CuPy arrays. This module is imported only once one has been seen."""

import cupy
from cupy import ndarray
from cupy.cuda import MemoryAsync, alloc, get_current_stream
from cupy.cuda.runtime import getDevice

from ..._native import View, connect
from .library import Array, Library, NumPyDType, Shape


class CuPy(Library):
    name = "CuPy"
    reuses_captured_memory = True

    def allocate(
        self, shape: Shape, strides: Shape | None, dtype: NumPyDType, nbytes: int, device: int
    ) -> tuple[Array, int]:
        if device != getDevice():
            with cupy.cuda.Device(device):
                return self.allocate(shape, strides, dtype, nbytes, device)
        memory = alloc(nbytes)
        if type(memory.mem) is MemoryAsync and get_current_stream(device).is_capturing():
            # CUDA replays no graph that leaves an allocation of its own unfreed.
            memory = cupy.get_default_memory_pool().malloc(nbytes)
        # Given its memory, an array may have an fp8 dtype, which cupy.empty refuses.
        return ndarray(shape, dtype, memory, strides), memory.ptr

    def wrap(self, view: View) -> Array:
        low, high = view.span
        if high == low:
            return self.allocate(view.shape, None, view.dtype, 0, view.device)[0]
        if isinstance(view.owner, ndarray):
            start = view.owner.data
            return ndarray(view.shape, view.dtype, start + (view.pointer - start.ptr), view.strides)
        memory = cupy.cuda.UnownedMemory(view.pointer + low, high - low, view.owner, view.device)
        return ndarray(view.shape, view.dtype, cupy.cuda.MemoryPointer(memory, -low), view.strides)

    def can_wrap(self, view: View) -> bool:
        return view.writable and view.is_aligned

    def stream(self, device: int) -> int:
        stream: int = get_current_stream(device).ptr
        return stream

    def stream_owner(self, device: int) -> object:
        stream = get_current_stream(device)
        is_wrapper = isinstance(stream, cupy.cuda.ExternalStream) or vars(stream).get("_foreign_stream_ref") is not None
        return None if is_wrapper and stream.ptr else stream


CUPY = CuPy()
connect(cupy=CUPY)
