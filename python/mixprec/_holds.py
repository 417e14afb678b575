"""Memory that must outlive the work queued on it."""

import weakref
from collections import deque

from . import _native

held: deque[tuple["_native.Watch | None", "_native.Where", object]] = deque()


def hold(where: "_native.Where", memory: object) -> None:
    """Keep `memory` until the stream gets to this point or, during a capture, for as long as the graph lives."""
    held.append((_native.watch(where), where, memory))


def release_finished() -> None:
    """Look at the oldest few holds. They go round, so the graphs that live on cost a call nothing more."""
    for _ in range(min(len(held), 4)):
        try:
            watch, where, memory = entry = held.popleft()
        except IndexError:  # Another thread took it.
            return
        if watch is None:  # The stream could not be used at the time.
            hold(where, memory)
        elif not watch.done:
            held.append(entry)


class Loan:
    """Stands in for the owner of memory that another stream uses, and lets it go only after that stream has."""

    def __init__(self, where: "_native.Where", *keep: object) -> None:
        weakref.finalize(self, hold, where, keep).atexit = False
