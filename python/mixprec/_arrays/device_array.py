"""mixprec's own GPU array, for programs that have no GPU array library."""

from __future__ import annotations

import math
import operator
from typing import NoReturn

from .. import _native
from . import dlpack
from .memory import packed
from .view import GLANCES, Array, DType, Library, Shape, View, c_strides


class DeviceArray:
    """An array in GPU memory. `to_device` makes one, and `to_host` brings it back.

    It has no arithmetic of its own. Work on it is ordered on the legacy default stream; other
    libraries take it without a copy through `asarray` or DLPack.
    """

    __slots__ = ("__weakref__", "_view")
    _view: View

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("DeviceArray: make one with mixprec.to_device(x)")

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def dtype(self) -> DType:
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
        return self._view.layout.size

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
        return DEVICE.wrap(packed(self._view, self._view.resolve_shape("DeviceArray.reshape", shape)))

    def __getitem__(self, key: object) -> DeviceArray:
        """A view, by integers, slices, None and ``...``."""
        return DEVICE.wrap(self._view.indexed(key))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a DeviceArray with no axes has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a DeviceArray lives on the GPU; fetch its values with mixprec.to_host(x)")

    __bool__ = __float__ = __array__

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._view)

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
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"DeviceArray: dl_device is {dl_device}; move the array with to_host or to_device")
        view = packed(self._view, self.shape, always_copy=True) if copy else self._view
        versioned = max_version is not None and max_version[0] >= 1
        if not (view.writable or versioned):
            raise BufferError("DeviceArray: this array is read-only; pass max_version=(1, 0) or copy=True")
        if stream is not None and stream > dlpack.LEGACY_STREAM_CODE:
            _native.order_streams(view.where, stream)
        return dlpack.export(view, view.dtype, versioned)


class Device(Library):
    name = "DeviceArray"

    def view(self, array: Array) -> View:
        view: View = array._view
        return view

    def empty(self, shape: Shape, dtype: DType, device: int) -> View:
        memory = _native.Allocation(device, math.prod(shape) * dtype.itemsize)
        return View(self, memory, memory.pointer, shape, c_strides(shape, dtype.itemsize), dtype, device)

    def wrap(self, view: View) -> DeviceArray:
        array = DeviceArray.__new__(DeviceArray)
        array._view = view
        return array

    def is_view_of(self, view: View, array: Array) -> bool:
        return isinstance(array, DeviceArray) and array._view is view

    def array_of(self, view: View) -> DeviceArray:
        return self.wrap(view)


DEVICE = Device()
GLANCES[DeviceArray] = operator.attrgetter(
    *(f"_view.{name}" for name in ("pointer", "device", "shape", "strides", "dtype", "writable"))
)
