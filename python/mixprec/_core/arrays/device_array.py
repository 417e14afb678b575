"""mixprec's own GPU array, for programs that have no GPU array library."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from ... import _native
from ..._native import View
from . import cuda_interface
from .library import Array, Library, NumPyDType, Shape


class DeviceArray:
    """An array in GPU memory. `to_device` makes one, and `to_host` brings it back.

    It has no arithmetic of its own. Work on it is ordered on the legacy default stream; other
    libraries take it without a copy through `asarray`, DLPack or the CUDA Array Interface.
    """

    __slots__ = ("__weakref__", "_view")
    _view: View

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("DeviceArray: make one with mixprec.to_device(x)")

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def dtype(self) -> NumPyDType:
        """A NumPy dtype; ml_dtypes provides bf16 and fp8."""
        return self._view.dtype

    @property
    def strides(self) -> Shape:
        """In bytes."""
        return self._view.strides

    @property
    def device(self) -> int:
        """The GPU's number."""
        return self._view.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> DeviceArray:
        """A view with the axes reversed."""
        return DEVICE.wrap(self._view.restrided(self.shape[::-1], self.strides[::-1]))

    @property
    def mT(self) -> DeviceArray:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"DeviceArray.mT: the shape is {self.shape}; reshape it to two axes or more")
        return DEVICE.wrap(self._view.transposed())

    def reshape(self, *shape: int | Shape) -> DeviceArray:
        """The same elements in C order: a view where the strides allow, else a copy. One length may be -1."""
        return DEVICE.wrap(_native.reshaped("DeviceArray.reshape", self._view, shape))

    def __getitem__(self, key: object) -> DeviceArray:
        """A view, by integers, slices, None and ``...``."""
        return DEVICE.wrap(_native.indexed(self._view, key))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a DeviceArray with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[DeviceArray]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a DeviceArray lives on the GPU; fetch its values with mixprec.to_host(x)")

    __bool__ = __float__ = __array__

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Absent for bf16 and fp8, which it cannot name."""
        return cuda_interface.export(self._view)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _native.DLPACK_CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Export, and make the consumer's stream wait for the work queued so far.

        As everywhere in DLPack, a consumer on a non-blocking stream must keep the array until its own
        work is done. `asarray` sees to that by itself.
        """
        return _native.export_device_array(self._view, stream, max_version, dl_device, copy)


class Device(Library):
    name = "DeviceArray"

    def describe(self, array: Array) -> View:
        view: View = array._view
        return view

    def allocate(
        self, shape: Shape, strides: Shape | None, dtype: NumPyDType, nbytes: int, device: int
    ) -> tuple[Array, int]:
        memory, strides = (
            _native.Allocation(device, nbytes),
            strides or _native.contiguous_strides(shape, dtype.itemsize),
        )
        return self.wrap(View(self, memory, memory.pointer, shape, strides, dtype, device)), memory.pointer

    def wrap(self, view: View) -> DeviceArray:
        array = DeviceArray.__new__(DeviceArray)
        array._view = view
        return array

    def array_for(self, view: View, original: Array) -> Array:
        return original if isinstance(original, DeviceArray) else self.wrap(view)


DEVICE = Device()
