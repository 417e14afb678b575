"""State that kernels keep for themselves, such as a history of amaxes or a step count."""

import numpy as np

from . import _cuda, _native
from ._arrays import NUMPY, Array, Library, View
from ._call import Call
from ._cuda import CPU, LEGACY_STREAM, device_name


class Resident:
    """A small array that lives on the device which last used it.

    It is put on a GPU outside any capture under way, so replays carry it forward instead of resetting it.
    """

    def __init__(self, values: Array) -> None:
        self.library: Library = NUMPY  # That of the last call, whose current stream orders the next.
        self.device = CPU
        self._values = values  # Out of date while the state is on a GPU.
        self._pointer = _native.address(values)
        self._memory: object = values
        self._loan: tuple[_native.Where, _cuda.Loan] | None = None
        self._captured = False

    def address(self, call: Call) -> int:
        """Where a call's kernels find the state. Leaving a GPU waits for it."""
        if call.device != self.device:
            self._move(call)
        self.library = call.library
        if self.device != CPU:
            if _native.is_capturing(call.where):
                self._captured = True
                _cuda.hold(call.where, self._memory)
            if self._loan is None or self._loan[0] != call.where:
                self._loan = call.where, _cuda.Loan(call.where, self._memory, self.library.stream_owner(self.device))
        return self._pointer

    def view(self) -> View:
        values = self._values
        library = NUMPY if self.device == CPU else self.library
        return View(library, self._memory, self._pointer, values.shape, values.strides, values.dtype, self.device)

    def read(self, function: str) -> Array:
        """A copy on the host, after waiting for the GPU."""
        if self.device == CPU:
            return self._values.copy()
        values = np.empty_like(self._values)
        _native.download(self._idle_gpu(function), _native.address(values), self._pointer, values.nbytes)
        return values

    def write(self, function: str, values: Array) -> None:
        """In place, so that graphs which were captured earlier follow."""
        where = None if self.device == CPU else self._idle_gpu(function)
        self._values[...] = values
        if where:
            _native.upload(where, self._pointer, _native.address(self._values), self._values.nbytes)
            _native.synchronize_device(where)

    def _idle_gpu(self, function: str) -> "_native.Where":
        if _native.is_capturing((self.device, self.library.stream(self.device))):
            raise ValueError(
                f"{function}: this waits for the GPU, which a CUDA graph cannot; call it after the capture"
            )
        _native.synchronize_device((self.device, LEGACY_STREAM))
        return self.device, LEGACY_STREAM

    def _move(self, call: Call) -> None:
        if self._captured:
            raise ValueError(
                f"{call.function}: this object's state is part of a CUDA graph on GPU {self.device}, but the call is "
                f"on {device_name(call.device)}; make another object, and give it this one's state_dict"
            )
        self._values = values = self.read(call.function)
        if call.device == CPU:
            self._memory, self._pointer = values, _native.address(values)
        else:
            self._memory = memory = _native.Allocation(call.device, values.nbytes, _native.address(values))
            self._pointer = memory.pointer
        self.device, self._loan = call.device, None
