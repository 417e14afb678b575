"""CuPy arrays. This module is imported only once one has been seen."""

import math

import cupy

from .view import Array, DType, Library, Shape, View


class CuPy(Library):
    name = "CuPy"
    reuses_captured_memory = True

    def view(self, array: Array) -> View:
        memory = array.data
        return View(self, array, memory.ptr, array.shape, array.strides, array.dtype, memory.device_id)

    def empty(self, shape: Shape, dtype: DType, device: int) -> View:
        if device != cupy.cuda.runtime.getDevice():
            with cupy.cuda.Device(device):
                return self.empty(shape, dtype, device)
        # Given its memory, an array may have an fp8 dtype, which cupy.empty refuses.
        memory = cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
        array = cupy.ndarray(shape, dtype, memory)
        return View(self, array, memory.ptr, shape, array.strides, dtype, device)

    def wrap(self, view: View) -> Array:
        _, _, low, high, _ = view.layout
        if high == low:
            return self.empty(view.shape, view.dtype, view.device).owner
        memory = cupy.cuda.UnownedMemory(view.pointer + low, high - low, view.owner, view.device)
        return cupy.ndarray(view.shape, view.dtype, cupy.cuda.MemoryPointer(memory, -low), view.strides)

    def can_wrap(self, view: View) -> bool:
        return view.writable and view.is_aligned

    def stream(self, device: int) -> int:
        stream: int = cupy.cuda.get_current_stream(device).ptr
        return stream

    def stream_owner(self, device: int) -> object:
        return cupy.cuda.get_current_stream(device)


CUPY = CuPy()
