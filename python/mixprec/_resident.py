"""State that kernels keep for themselves, such as a history of amaxes or a step count."""

import numpy as np

from . import _holds, _native
from ._arrays import NUMPY, Array, Library, View
from ._call import Call
from ._cuda import CPU, LEGACY_STREAM, device_name


def _idle_gpu(function: str, view: View) -> "_native.Where":
    """Waits for every stream, since a graph may have been replayed on any."""
    if _native.is_capturing(view.where):
        raise ValueError(f"{function}: this waits for the GPU, which a CUDA graph cannot; call it after the capture")
    _native.synchronize_device((view.device, LEGACY_STREAM))
    return view.device, LEGACY_STREAM


def read_when_idle(function: str, view: View) -> Array:
    """A NumPy copy of a contiguous view."""
    if view.device == CPU:
        return view.as_numpy().copy()
    values, where = np.empty(view.shape, view.dtype), _idle_gpu(function, view)
    if values.nbytes:
        _native.download(where, _native.address(values), view.pointer, values.nbytes)
    return values


class Resident:
    """A small array that lives on the device which last used it.

    It is put on a GPU outside any capture under way, so replays carry it forward instead of resetting it.
    """

    def __init__(self, values: Array) -> None:
        self.library: Library = NUMPY  # That of the last call, whose current stream orders the next.
        self.device = CPU
        self.was_updated_on_host = False  # By a last call that had no array to take a device from.
        self._values = values  # Out of date while the state is on a GPU.
        self._pointer = _native.address(values)
        self._memory: object = values
        self._loan: tuple[_native.Where, _holds.Loan] | None = None
        self._captured = False

    def address(self, call: Call) -> int:
        """Where a call's kernels find the state. Leaving a GPU waits for it."""
        if call.device != self.device:
            self._move(call)
        self.library, self.was_updated_on_host = call.library, False
        if self.device != CPU:
            if call.is_capturing:
                self._captured = True
                _holds.hold(call.where, self._memory)
            if self._loan is None or self._loan[0] != call.where:
                self._loan = call.where, _holds.Loan(call.where, self._memory, self.library.stream_owner(self.device))
        return self._pointer

    def view(self) -> View:
        values = self._values
        return View(self.library, self._memory, self._pointer, values.shape, values.strides, values.dtype, self.device)

    def read(self, function: str) -> Array:
        return read_when_idle(function, self.view())

    def write(self, function: str, values: Array) -> None:
        """In place, so that graphs which were captured earlier follow."""
        where = None if self.device == CPU else _idle_gpu(function, self.view())
        self._values[...] = values
        if where:
            _native.upload(where, self._pointer, _native.address(self._values), self._values.nbytes)
            _native.synchronize_device(where)

    def _move(self, call: Call) -> None:
        if self._captured:
            raise ValueError(
                f"{call.function}: this object's state is part of a CUDA graph on GPU {self.device}, but the call is "
                f"on {device_name(call.device)}; make another object, and give it this one's state_dict"
            )
        if self.was_updated_on_host and call.is_capturing:
            raise ValueError(
                f"{call.function}: the last update ran on the CPU, so this CUDA graph would lack it; "
                "capture the update after this call, or make one such call before the capture"
            )
        values, memory = self.read(call.function), None
        if call.device != CPU:
            memory = _native.Allocation(call.device, values.nbytes, _native.address(values))
        # Whoever still has a view of the old place sees NaN, and not a value that has stopped changing.
        self.write(call.function, np.frombuffer(b"\xff" * values.nbytes, values.dtype).reshape(values.shape))
        self._values, self._memory, self.device, self._loan = values, memory or values, call.device, None
        self._pointer = memory.pointer if memory else _native.address(values)
