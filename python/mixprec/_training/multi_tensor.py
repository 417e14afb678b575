"""The table from which one kernel handles many arrays."""

from __future__ import annotations

import signal
import struct
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from .. import _native
from .._core.arrays import View
from .._core.blocks import ceil_div
from .._core.call import Call, converted
from .._core.device import CPU
from .._core.formats import FP32, WIDE, stored_type

# TensorEntry in csrc/numerics/gradients.hpp.
LISTED_TENSOR = struct.Struct("qqQQii")


class Table:
    """Arrays that a kernel cannot take as they are go through scratch memory, which `deliver` copies back."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.tiles = 0
        self._records: list[bytes] = []
        self._gradients: list[tuple[View, View]] = []
        self._targets: list[tuple[View, View]] = []

    def __len__(self) -> int:
        return len(self._records)

    def add(self, gradient: View, target: View | None = None, more: bytes = b"") -> None:
        call = self.call
        gradient_type = stored_type(call.function, "a gradient", gradient)
        plain = call.read(gradient)
        if gradient_type not in WIDE:
            plain, gradient_type = converted(call, plain, gradient_type, FP32), FP32
        self._gradients.append((plain, gradient))
        address, target_type = 0, FP32
        if target is not None:
            staged = plain if target is gradient else call.read(target)
            address, target_type = staged.pointer, stored_type(call.function, "a target", target)
            self._targets.append((staged, target))
        size = gradient.size
        self._records.append(
            LISTED_TENSOR.pack(size, self.tiles, plain.pointer, address, gradient_type.code, target_type.code) + more
        )
        self.tiles += ceil_div(size, _native.TILE_ELEMENTS)

    def native(self) -> _native.List:
        return self._pinned(b"".join(self._records))

    def gradients_only(self) -> _native.List:
        """The table without its targets."""
        fields = (LISTED_TENSOR.unpack_from(record) for record in self._records)
        return self._pinned(b"".join(LISTED_TENSOR.pack(*each[:3], 0, *each[4:]) for each in fields))

    @property
    def is_staged(self) -> bool:
        return any(staged is not target for staged, target in self._targets)

    def deliver(self, gradients_too: bool = False) -> None:
        for staged, target in self._targets + (self._gradients if gradients_too else []):
            self.call.deliver(staged, target)
            target.library.mark_written(target.owner)

    def _pinned(self, records: bytes) -> _native.List:
        self._memory = np.frombuffer(records, np.int64)  # It must outlive the native call.
        return _native.address(self._memory), len(self._records)


def uninterrupted(*tables: Table) -> AbstractContextManager[None]:
    """Ctrl-C waits for the end of the region, so that a pass over these tables is never left half done.

    One GPU with nothing to copy back needs no help: a single call queues all that it writes.
    """
    if len(tables) == 1 and tables[0].call.device != CPU and not tables[0].is_staged:
        return nullcontext()
    return _deferring_sigint()


@contextmanager
def _deferring_sigint() -> Iterator[None]:
    handler, frames = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])
