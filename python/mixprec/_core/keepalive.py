"""Memory that must outlive the work queued on it."""

import weakref
from collections import deque
from typing import Protocol

from .. import _native
from .device import LEGACY_STREAM


class Pending(Protocol):
    @property
    def done(self) -> bool: ...


held: deque[tuple[Pending, object]] = deque()
# Memory that was last used on a foreign stream, which cannot be watched until a caller shows that it is still alive.
parked: "dict[_native.DeviceStream, list[object]]" = {}
_MOST_PARKED_STREAMS = 16


class _LateWatch:
    """Of the legacy stream, which cannot be used while a blocking stream is being captured."""

    def __init__(self, where: "_native.DeviceStream") -> None:
        self._where = where
        self._watch: _native.Watch | None = None

    @property
    def done(self) -> bool:
        self._watch = self._watch or _native.watch(self._where)
        return self._watch is not None and self._watch.done


def deferred_free(where: "_native.DeviceStream", memory: object) -> Pending:
    """Keep `memory` until the stream gets to this point or, during a capture, for as long as the graph lives."""
    watch: Pending = _native.watch(where) or _LateWatch(where)
    free_when(watch, memory)
    return watch


def free_when(pending: Pending, memory: object) -> None:
    held.append((pending, memory))


def release_finished() -> None:
    """Look at the oldest few holds. They go round, so the graphs that live on cost a call nothing more."""
    for _ in range(min(len(held), 4)):
        try:
            entry = held.popleft()
        except IndexError:  # Another thread took it.
            return
        if not entry[0].done:
            held.append(entry)


def unpark(where: "_native.DeviceStream") -> None:
    """For a stream that the caller is using, and that is not being captured."""
    if memory := parked.pop(where, None):
        deferred_free(where, memory)


def wait_for_gpu(device: int) -> None:
    """Wait for all of its streams."""
    finished = [parked.pop(where, None) for where in list(parked) if where[0] == device]
    _native.synchronize_device((device, LEGACY_STREAM))
    finished.clear()


def _park(where: "_native.DeviceStream", memory: object) -> None:
    parked.setdefault(where, []).append(memory)


class ForeignStreamKeepAlive:
    """A `StreamKeepAlive` to a stream that nothing here can keep alive, so that it may be gone when the loan ends."""

    def __init__(self, where: "_native.DeviceStream", memory: object) -> None:
        if not _native.is_capturing(where):
            unpark(where)
            if sum(device == where[0] for device, _ in list(parked)) >= _MOST_PARKED_STREAMS:
                wait_for_gpu(where[0])  # These streams may never come back, and nothing else shows that they are done.
        weakref.finalize(self, _park, where, memory).atexit = False


class StreamKeepAlive:
    """Stands in for the owner of memory that another stream uses, and lets it go only after that stream has."""

    def __init__(self, where: "_native.DeviceStream", *keep: object) -> None:
        weakref.finalize(self, deferred_free, where, keep).atexit = False
