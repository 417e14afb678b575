"""One call of a public function: where it runs, and how arrays get into and out of a kernel's form."""

import threading
from dataclasses import dataclass, field

import numpy as np

from .. import _native
from . import device as _device
from . import keepalive
from .arrays import DEVICE, NUMPY, Array, NumPyDType, Shape, View, view_of
from .arrays.memory import copy, transfer
from .device import CPU, device_name

_BYTE = np.dtype(np.uint8)


@dataclass(slots=True)
class Notes:
    """What a call does beside its launches, which a repeat of it must do too."""

    allocations: list[View] = field(default_factory=list)
    has_drawn: bool = False


class _Noting(threading.local):
    notes: Notes | None = None


noting = _Noting()


def check_writable(start: str, view: View) -> None:
    if not view.writable:
        raise ValueError(f"{start} is read-only; pass a writable array in native byte order")
    if not view.layout.disjoint:
        raise ValueError(f"{start} has elements that overlap, as a broadcast view does; pass a copy")


def kept_for_graph(view: View) -> View:
    """New memory that each replay will write, even if its array has been dropped."""
    if noting.notes:
        noting.notes.allocations.append(view)
    if view.library.reuses_captured_memory and _native.is_capturing(where := view.where):
        keepalive.deferred_free(where, view.owner)
    return view


class Call:
    """Results belong to the inputs' library and device. Kernels run there too, unless `device` sends
    host arrays through a GPU.

    Nothing here writes to the caller's memory before `finish`, or a kernel given what `stage` returned.
    """

    __slots__ = ("device", "function", "home", "inputs", "library", "where")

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
        self.where = (self.device, self.library.stream(self.device))
        # Freeing GPU memory can spoil a capture, and a forked child, which stays on the CPU, must not touch CUDA.
        if (keepalive.held or keepalive.parked) and self.device != CPU and not self.is_capturing:
            keepalive.unpark(self.where)
            keepalive.release_finished()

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
        return self.device != CPU and _native.is_capturing(self.where)

    def output(self, out: Array | None, shape: Shape, dtype: NumPyDType, name: str = "out") -> View:
        """The caller's `out`, checked, or a new array."""
        if out is None:
            return kept_for_graph(self.home.library.empty(shape, dtype, self.home.device))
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
        return kept_for_graph((NUMPY if self.device == CPU else self.library).scratch(shape, dtype, self.device))

    def zeros(self, shape: Shape, dtype: NumPyDType) -> View:
        """A read-only view of one zero, broadcast."""
        zero = self.scratch((), dtype)
        self.clear(zero)
        return zero.restrided(shape, (0,) * len(shape))

    def clear(self, view: View) -> None:
        """Fill a contiguous view with zeros."""
        if self.device == CPU:
            view.as_numpy()[...] = 0
        elif view.layout.size:
            _native.fill_zero(self.where, view.pointer, view.layout.high)

    def fetch(self, view: View) -> View:
        """An input on the device that computes."""
        return view if view.device == self.device else transfer(view, self.library, self.device)

    def pack(self, view: View) -> View:
        """A contiguous copy of a fetched view."""
        target = self.scratch(view.shape, view.dtype)
        copy(self.where, view, target)
        return target

    def read(self, view: View) -> View:
        """An input as elementwise kernels take it."""
        view = self.fetch(view)
        return view if view.is_plain else self.pack(view)

    def stage(self, target: View, usable: bool | None = None) -> View:
        """What a kernel writes: `target` if it is usable, by default as elementwise kernels need, or scratch."""
        if target.device == self.device and (target.is_plain if usable is None else usable):
            return target
        return self.scratch(target.shape, target.dtype)

    def deliver(self, staged: View, target: View) -> None:
        if staged is target or not target.layout.size:
            return
        if target.device == self.device:
            copy(self.where, staged, target, whole=True)
        elif staged.layout.contiguous and target.layout.contiguous:
            _native.download(self.where, target.pointer, staged.pointer, target.layout.high)
        else:
            copy(target.where, transfer(staged, NUMPY, CPU), target, whole=True)

    def finish(self, staged: View, target: View, out: Array | None) -> Array:
        """Deliver the result, and return it as the caller's kind of array."""
        self.deliver(staged, target)
        if out is None:
            return target.library.array_of(target)
        target.library.mark_written(target.owner)
        return out
