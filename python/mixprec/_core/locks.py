"""Locks that a forked child can take, though the threads that held them do not exist there.

All are reentrant, because a signal handler may call in while its thread holds one.
"""

import os
import threading
import weakref


def global_lock() -> "threading.RLock":
    """A lock for the life of the process. A fork waits until no other thread holds it."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


# Held around late imports, since Python's own lock on a module that is being imported survives a fork.
importing = global_lock()


class Locked:
    """An object with a `_lock` of its own, which a forked child replaces in `_after_fork`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _all_locked.add(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


_all_locked: "weakref.WeakSet[Locked]" = weakref.WeakSet()


def _repair_all() -> None:
    for each in _all_locked:
        each._after_fork()


os.register_at_fork(after_in_child=_repair_all)
