"""Seeds for child processes, so that workers do not all draw the random bits that their parent would."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from .locks import importing

_MASK = 2**64 - 1
_KEY = "mixprec_seed"


def mixed(seed: int, *numbers: int) -> int:
    """A seed that depends on each number, which is added to it before a step of SplitMix64."""
    for number in numbers:
        seed = (seed + (number + 1) * 0x9E3779B97F4A7C15) & _MASK
        seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        seed = (seed ^ seed >> 27) * 0x94D049BB133111EB & _MASK
        seed ^= seed >> 31
    return seed


@functools.cache
def _multiprocessing() -> Any:
    with importing:
        import multiprocessing

    return multiprocessing


class Inheritance:
    """Hands each child process a seed.

    A fork has hooks for that. Under spawn and forkserver, all that reaches a child unasked is its parent's `_config`,
    pickled as it starts. This object sits there and becomes a tuple of numbers, so the child need not import mixprec.

    Args:
        next_seed: Called in the parent, once for each child.
        adopt: Called in the child with that seed.
    """

    def __init__(self, next_seed: Callable[[], int], adopt: Callable[[int], None]) -> None:
        self._next_seed, self._adopt = next_seed, adopt
        self._forking = threading.local()
        os.register_at_fork(
            before=lambda: setattr(self._forking, "seed", next_seed()), after_in_child=lambda: adopt(self._forking.seed)
        )

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ([self._next_seed(), len(_multiprocessing().current_process()._identity) + 1],)

    def claim(self, is_seeding: bool = False) -> None:
        """Adopt a seed that multiprocessing has brought, which arrives after the main module has been imported.

        multiprocessing is slow to import, so that is done only when a seed of the user's must reach later children.
        """
        if not (is_seeding or "multiprocessing" in sys.modules):
            return
        multiprocessing = _multiprocessing()
        process = multiprocessing.current_process()
        # Without an entry, no ancestor has had a seed to pass on.
        entry = process._config.get(_KEY, (0, 0))
        if entry is self:
            return
        process._config[_KEY] = self
        # A spawned process that is no daemon is usually a rank, and starts as it would under torchrun.
        is_rank = not process.daemon and multiprocessing.get_start_method(allow_none=True) == "spawn"
        if process._identity and not is_rank:
            # An ancestor that never claimed its seed has passed it to all its children, which differ in their places.
            seed, generations = entry
            self._adopt(mixed(seed, *process._identity[generations:]))
