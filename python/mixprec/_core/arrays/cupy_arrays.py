"""CuPy arrays. This module is imported only once one has been seen."""

import math
import operator

import cupy

from .view import GLANCES, Allocator, Array, Library, NumPyDType, Shape, View, c_strides


def _allocate(nbytes: int, device: int) -> Array:
    if device == cupy.cuda.runtime.getDevice():
        return cupy.cuda.alloc(nbytes)
    with cupy.cuda.Device(device):
        return cupy.cuda.alloc(nbytes)


class CuPy(Library):
    name = "CuPy"
    reuses_captured_memory = True

    def view(self, array: Array) -> View:
        memory = array.data
        return View(self, array, memory.ptr, array.shape, array.strides, array.dtype, memory.device_id)

    def empty(self, shape: Shape, dtype: NumPyDType, device: int) -> View:
        # Given its memory, an array may have an fp8 dtype, which cupy.empty refuses.
        memory = _allocate(math.prod(shape) * dtype.itemsize, device)
        array = cupy.ndarray(shape, dtype, memory)
        return View(self, array, memory.ptr, shape, array.strides, dtype, device)

    def allocator(self, like: View, shown: View | None) -> Allocator:
        nbytes, device, dtype = like.layout.high, like.device, like.dtype
        shape = shown.shape if shown else None
        # Given strides, CuPy takes longer.
        strides = shown.strides if shown and shown.strides != c_strides(shown.shape, dtype.itemsize) else None

        def allocate() -> tuple[Array, int]:
            memory = _allocate(nbytes, device)
            return memory if shape is None else cupy.ndarray(shape, dtype, memory, strides), memory.ptr

        return allocate

    def wrap(self, view: View) -> Array:
        _, _, low, high, _ = view.layout
        if high == low:
            return self.empty(view.shape, view.dtype, view.device).owner
        if isinstance(view.owner, cupy.ndarray):
            start = view.owner.data
            return cupy.ndarray(view.shape, view.dtype, start + (view.pointer - start.ptr), view.strides)
        memory = cupy.cuda.UnownedMemory(view.pointer + low, high - low, view.owner, view.device)
        return cupy.ndarray(view.shape, view.dtype, cupy.cuda.MemoryPointer(memory, -low), view.strides)

    def can_wrap(self, view: View) -> bool:
        return view.writable and view.is_aligned

    def stream(self, device: int) -> int:
        stream: int = cupy.cuda.get_current_stream(device).ptr
        return stream

    def stream_owner(self, device: int) -> object:
        stream = cupy.cuda.get_current_stream(device)
        is_wrapper = isinstance(stream, cupy.cuda.ExternalStream) or vars(stream).get("_foreign_stream_ref") is not None
        return None if is_wrapper and stream.ptr else stream


CUPY = CuPy()
GLANCES[cupy.ndarray] = operator.attrgetter("data.ptr", "data.device_id", "shape", "strides", "dtype")
