"""Memory that must outlive the work queued on it."""

import weakref
from collections import deque
from typing import Protocol

from .. import _native
from .device import LEGACY_STREAM


class Pending(Protocol):
    @property
    def done(self) -> bool: ...


pending_frees: deque[tuple[Pending, object]] = deque()
# Memory that was last used on a foreign stream, which cannot be watched until a caller shows that it is still alive.
parked_frees: "dict[_native.DeviceStream, list[object]]" = {}
_MOST_PARKED_STREAMS = 16


class _LateFlag:
    """The legacy stream's completion flag, made late: that stream is barred while a blocking stream is captured."""

    def __init__(self, stream: "_native.DeviceStream") -> None:
        self._stream = stream
        self._flag: _native.CompletionFlag | None = None

    @property
    def done(self) -> bool:
        self._flag = self._flag or _native.completion_flag(self._stream)
        return self._flag is not None and self._flag.done


def deferred_free(stream: "_native.DeviceStream", memory: object) -> Pending:
    """Keep `memory` until the stream gets to this point or, during a capture, for as long as the graph lives."""
    flag: Pending = _native.completion_flag(stream) or _LateFlag(stream)
    free_when(flag, memory)
    return flag


def free_when(pending: Pending, memory: object) -> None:
    pending_frees.append((pending, memory))


def poll_frees(stream: "_native.DeviceStream") -> None:
    """Poll at most four pending frees, and requeue the unfinished ones.

    A call thus stays quick even when long-lived CUDA graphs pin many buffers. `stream` is the caller's, and is not
    being captured.
    """
    _unpark(stream)
    for _ in range(min(len(pending_frees), 4)):
        try:
            entry = pending_frees.popleft()
        except IndexError:  # Another thread took it.
            return
        if not entry[0].done:
            pending_frees.append(entry)


def _unpark(stream: "_native.DeviceStream") -> None:
    """For a stream that the caller is using, and that is not being captured."""
    if memory := parked_frees.pop(stream, None):
        deferred_free(stream, memory)


def wait_for_gpu(device: int) -> None:
    """Wait for all of its streams."""
    finished = [parked_frees.pop(stream, None) for stream in list(parked_frees) if stream[0] == device]
    _native.synchronize_device((device, LEGACY_STREAM))
    finished.clear()


def _park(stream: "_native.DeviceStream", memory: object) -> None:
    parked_frees.setdefault(stream, []).append(memory)


class StreamKeepAlive:
    """Stands in for the owner of memory that another stream uses, and lets it go only after that stream has.

    `stream_owner` is None for a foreign stream, whose owner may have destroyed it by the time the memory is dropped.
    """

    def __init__(self, stream: "_native.DeviceStream", memory: object, stream_owner: object) -> None:
        is_foreign = stream_owner is None
        if is_foreign and not _native.is_capturing(stream):
            _unpark(stream)
            if sum(device == stream[0] for device, _ in list(parked_frees)) >= _MOST_PARKED_STREAMS:
                wait_for_gpu(stream[0])  # These streams may never come back, and nothing else shows that they are done.
        weakref.finalize(self, _park if is_foreign else deferred_free, stream, (memory, stream_owner)).atexit = False
