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
    """An object with a `_lock` of its own, which a forked child replaces."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _all_locked.add(self)


_all_locked: "weakref.WeakSet[Locked]" = weakref.WeakSet()


def _replace_locks() -> None:
    for each in _all_locked:
        each._lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_locks)
