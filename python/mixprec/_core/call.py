"""One call of a public function: where it runs, and how arrays get into and out of a kernel's form."""

import math

import numpy as np

from .. import _native
from . import device as _device
from . import keepalive
from .arrays import DEVICE, NUMPY, Array, NumPyDType, Shape, View, view_of
from .device import CPU, device_name

_BYTE = np.dtype(np.uint8)


def empty(library, shape, dtype, device):
    nbytes = math.prod(shape) * dtype.itemsize
    if library is NUMPY:
        return NUMPY.describe(np.empty(shape, dtype))
    array, pointer = library.allocate(shape, None, dtype, nbytes, device)
    return View(library, array, pointer, shape, _native.contiguous_strides(shape, dtype.itemsize), dtype, device)


def converted(call, source, source_type, target_type, target=None):
    source = call.read(source)
    target = target or call.scratch(source.shape, target_type.dtype)
    if size := source.size:
        _native.launch_cast(call.stream, (source.pointer, source_type.code), (target.pointer, target_type.code), size)
    return target


def check_writable(start: str, view: View) -> None:
    if not view.writable:
        raise ValueError(f"{start} is read-only; pass a writable array in native byte order")
    if not view.is_disjoint:
        raise ValueError(f"{start} has elements that overlap, as a broadcast view does; pass a copy")


def kept_for_graph(view: View) -> View:
    """New memory that each replay will write, even if its array has been dropped."""
    if view.library.reuses_captured_memory and _native.is_capturing(where := view.stream):
        keepalive.deferred_free(where, view.owner)
    return view


class Call:
    """Results belong to the inputs' library and device. Kernels run there too, unless `device` sends
    host arrays through a GPU.

    Nothing here writes to the caller's memory before `finish`, or a kernel given what `stage` returned.
    """

    __slots__ = ("device", "function", "home", "inputs", "library", "stream")

    def __init__(self, function: str, inputs: dict[str, View], device: object = None) -> None:
        self.function = function
        self.inputs = inputs
        first, *others = inputs
        self.home = home = inputs[first]
        for name in others:
            self._check_place(name, inputs[name])
        self.library, self.device = home.library, home.device
        if device is not None:
            self.device = _device.named_device(function, device)
            if home.device == CPU != self.device:
                self.library = DEVICE
            elif home.device != self.device and str(device).lower() == "cuda":
                self.device = home.device
            elif home.device != self.device:
                raise ValueError(
                    f"{function}: device is {device!r} but {first} is on {device_name(home.device)}; "
                    f"leave device out, or move {first} with to_host or to_device"
                )
        self.stream = (self.device, self.library.stream(self.device))
        # Freeing GPU memory can spoil a capture, and a forked child, which stays on the CPU, must not touch CUDA.
        if (keepalive.pending_frees or keepalive.parked_frees) and self.device != CPU and not self.is_capturing:
            keepalive.poll_frees(self.stream)

    def _check_place(self, name: str, view: View) -> None:
        home = self.home
        if view.device != home.device or view.library is not home.library:
            first = next(iter(self.inputs))
            raise (TypeError if view.device == home.device else ValueError)(
                f"{self.function}: {name} is a {view.library.name} array on {device_name(view.device)} but {first} is "
                f"a {home.library.name} array on {device_name(home.device)}; move it with asarray({name}, like={first})"
            )

    @property
    def is_capturing(self) -> bool:
        return self.device != CPU and _native.is_capturing(self.stream)

    def output(self, out: Array | None, shape: Shape, dtype: NumPyDType, name: str = "out") -> View:
        """The caller's `out`, checked, or a new array."""
        if out is None:
            return kept_for_graph(empty(self.home.library, shape, dtype, self.home.device))
        view = view_of(self.function, name, out)
        self._check_place(name, view)
        start = f"{self.function}: {name}"
        if view.dtype != dtype:
            raise TypeError(f"{start} has dtype {view.dtype}; pass an array of dtype {dtype}")
        if view.shape != shape:
            raise ValueError(f"{start} has shape {view.shape}; pass an array of shape {shape}")
        check_writable(start, view)
        for other_name, other in self.inputs.items():
            if view.overlaps(other):
                raise ValueError(f"{start} overlaps {other_name}; pass an array with memory of its own")
        self.inputs[name] = view  # A second output must keep clear of this one.
        return view

    def scratch(self, shape: Shape, dtype: NumPyDType = _BYTE) -> View:
        """Memory for this call alone. Keep the view until the last kernel that uses it has been queued."""
        return kept_for_graph(empty(NUMPY if self.device == CPU else self.library, shape, dtype, self.device))

    def zeros(self, shape: Shape, dtype: NumPyDType) -> View:
        """A read-only view of one zero, broadcast."""
        zero = self.scratch((), dtype)
        self.clear(zero)
        return zero.restrided(shape, (0,) * len(shape))

    def clear(self, view: View) -> None:
        """Fill a contiguous view with zeros."""
        if self.device == CPU:
            view.as_numpy()[...] = 0
        elif view.size:
            _native.fill_zero(self.stream, view.pointer, view.span[1])

    def fetch(self, view: View) -> View:
        """An input on the device that computes."""
        return view if view.device == self.device else _native.transfer(view, self.library, self.device, False)

    def pack(self, view: View) -> View:
        """A contiguous copy of a fetched view."""
        target = self.scratch(view.shape, view.dtype)
        _native.copy(view, target)
        return target

    def read(self, view: View) -> View:
        """An input as elementwise kernels take it."""
        view = self.fetch(view)
        return view if view.is_dense else self.pack(view)

    def stage(self, target: View, usable: bool | None = None) -> View:
        """What a kernel writes: `target` if it is usable, by default as elementwise kernels need, or scratch."""
        if target.device == self.device and (target.is_dense if usable is None else usable):
            return target
        return self.scratch(target.shape, target.dtype)

    def deliver(self, staged: View, target: View) -> None:
        if staged is target or not target.size:
            return
        if target.device == self.device:
            _native.copy(staged, target)
        elif staged.is_contiguous and target.is_contiguous:
            _native.download(self.stream, target.pointer, staged.pointer, target.span[1])
        else:
            _native.copy(_native.transfer(staged, NUMPY, CPU, False), target)

    def finish(self, staged: View, target: View, out: Array | None) -> Array:
        """Deliver the result, and return it as the caller's kind of array."""
        self.deliver(staged, target)
        if out is None:
            return target.owner
        target.library.mark_written(target.owner)
        return out
