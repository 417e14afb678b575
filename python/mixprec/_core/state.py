"""State that kernels keep for themselves, such as a history of amaxes or a step count."""

import weakref

import numpy as np

from .. import _native
from .arrays import NUMPY, Array, Library, View
from .device import CPU, LEGACY_STREAM
from .locks import Locked
from .site import CallSite

_NAN_WORD = 2**64 - 1


def _idle_gpu(function: str, view: View) -> "_native.DeviceStream":
    """Wait for all of the GPU's streams, since a graph may have been replayed on any, and return one for copies."""
    if _native.is_capturing(view.stream):
        raise ValueError(f"{function}: this waits for the GPU, which a CUDA graph cannot; call it after the capture")
    _native.synchronize_device(view.device)
    return view.device, LEGACY_STREAM


def read_when_idle(function: str, view: View) -> Array:
    """A NumPy copy of a contiguous view, made after all work on its GPU has finished."""
    if view.device == CPU:
        return view.as_numpy().copy()
    values, stream = np.empty(view.shape, view.dtype), _idle_gpu(function, view)
    if values.nbytes:
        _native.download(stream, _native.address(values), view.pointer, values.nbytes)
    return values


class _Place:
    """The state's memory on one GPU, and an event that follows its last use."""

    def __init__(self, device: int, values: Array) -> None:
        self.memory = _native.Allocation(device, values.nbytes, _native.address(values))
        self.last_use = _native.Event(device)
        weakref.finalize(self, _native.free_after, self.last_use, self.memory).atexit = False


class DeviceState(Locked):
    """A small array that lives on the device which last used it. Uses run in the order of their calls, on any stream.

    A call takes `address` and queues its kernels inside ``with state:``. The end of that block records an event, which
    the next use waits for. Other threads cannot enter the block meanwhile.

    The upload to a GPU bypasses any capture that is under way, so replays carry the state forward instead of resetting
    it. While such a graph lives, the state stays on that GPU, and a call on another device works on a copy that is
    written back.
    """

    def __init__(self, values: Array) -> None:
        super().__init__()
        self.library: Library = NUMPY  # The last call's. A call with no array runs on its current stream.
        self.device = CPU
        self.was_updated_on_host = False  # Whether the last call had no array, and so ran on the CPU.
        self._values = values  # Out of date while the state is on a GPU.
        self._pointer = _native.address(values)
        self._places: dict[int, _Place] = {}  # A GPU's memory is kept, since the state may return at each step.
        self._graphs: list[_native.CompletionFlag] = []
        self._in_use_on: _native.DeviceStream | None = None
        self._copy: tuple[str, DeviceState] | None = None  # The function that is using a copy, and that copy.

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            self._end_use()
        finally:
            self._lock.release()

    def _end_use(self) -> None:
        stream, copy, self._in_use_on, self._copy = self._in_use_on, self._copy, None, None
        if stream:
            self._places[stream[0]].last_use.record(stream)
        if copy:
            function, state = copy
            self.write(function, state.read(function))

    @property
    def is_in_a_graph(self) -> bool:
        """CUDA reports a graph's end from a thread of its own, so this may stay true for a moment longer."""
        while self._graphs and self._graphs[-1].done:
            self._graphs.pop()
        return bool(self._graphs)

    def address(self, call: CallSite) -> int:
        """Where a call's kernels find the state. A move from one GPU to another waits for neither."""
        if call.device != self.device:
            if self.is_in_a_graph:
                return self._address_of_copy(call)
            self._move(call)
        self.library, self.was_updated_on_host = call.library, False
        if self.device != CPU:
            place, self._in_use_on = self._places[self.device], call.stream
            place.last_use.block(call.stream)
            if call.is_capturing:
                self._graphs.append(_native.deferred_free(call.stream, place))
        return self._pointer

    def view(self) -> View:
        with self._lock:
            values, owner = self._values, self._values if self.device == CPU else self._places[self.device]
            return View(self.library, owner, self._pointer, values.shape, values.strides, values.dtype, self.device)

    def read(self, function: str) -> Array:
        with self._lock:
            return read_when_idle(function, self.view())

    def write(self, function: str, values: Array) -> None:
        """The memory is overwritten in place, so that graphs which were captured earlier see the new values."""
        with self._lock:
            stream = None if self.device == CPU else _idle_gpu(function, self.view())
            self._values[...] = values
            if stream:
                _native.upload(stream, self._pointer, _native.address(self._values), self._values.nbytes)
                _native.synchronize_device(self.device)

    def store_float64(self, function: str, value: float) -> None:
        """Overwrite the state's first word in stream order, without waiting for the GPU."""
        site = CallSite.of(function, self.view())
        if site.is_capturing:
            raise ValueError(f"{function}: every replay of this CUDA graph would set it again; set it between replays")
        with self:
            _native.store_word(site, self.address(site), int(np.float64(value).view(np.uint64)))

    def _address_of_copy(self, call: CallSite) -> int:
        if call.is_capturing:
            raise ValueError(
                f"{call.function}: this object's state is part of a CUDA graph on GPU {self.device}, and cannot join "
                f"one on GPU {call.device}; make another object, and give it this one's state_dict"
            )
        self._copy = self._copy or (call.function, DeviceState(self.read(call.function)))
        return self._copy[1].address(call)

    def _move(self, call: CallSite) -> None:
        """The old memory is set to NaN, so that an old view of it cannot pass for the current value."""
        if self.was_updated_on_host and call.is_capturing:
            raise ValueError(
                f"{call.function}: the last update ran on the CPU, so this CUDA graph would lack it; "
                "capture the update after this call, or make one such call before the capture"
            )
        if CPU in (self.device, call.device) or call.is_capturing or _native.is_capturing(self.view().stream):
            self._move_through_host(call)
        else:
            self._move_between_gpus(call)
        self.device = call.device
        self._pointer = (
            _native.address(self._values) if call.device == CPU else self._places[call.device].memory.pointer
        )

    def _move_through_host(self, call: CallSite) -> None:
        values = self.read(call.function)
        places = {} if call.device == CPU else {call.device: _Place(call.device, values)}
        self.write(call.function, np.frombuffer(b"\xff" * values.nbytes, values.dtype).reshape(values.shape))
        self._values, self._places = values, places

    def _move_between_gpus(self, call: CallSite) -> None:
        if call.device not in self._places:
            self._places[call.device] = _Place(call.device, self._values)
        old, new = self._places[self.device], self._places[call.device]
        old_site = CallSite.of(call.function, self.view())
        old.last_use.block(call.stream)
        new.last_use.block(call.stream)
        _native.copy_from_peer(call.stream, new.memory.pointer, self._pointer, self.device, self._values.nbytes)
        new.last_use.record(call.stream)
        new.last_use.block(old_site.stream)
        _native.store_word(old_site, self._pointer, _NAN_WORD)  # Users get views of the first word only.
        old.last_use.record(old_site.stream)
