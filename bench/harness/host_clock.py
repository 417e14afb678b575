"""The time that the calling thread spends in a small call."""

import contextlib
import ctypes
import itertools
import time
from collections.abc import Iterator

from . import Sampler, Work

SAMPLE_SECONDS = 1e-3  # A longer sample is more often interrupted by another process.
MOST_CALLS = 200  # This is fewer than the launches that a stream can queue.
WARM_UP_CALLS = 10

_process = ctypes.CDLL(None)


def host_sampler(runs: list[Work], tiny: bool) -> Sampler:
    """Each sample goes on through `runs` from where the last one stopped, so no run recurs until all have been used."""
    upcoming = itertools.cycle(runs[1:] + runs[:1])  # The check has used the first.

    def mean_seconds(count: int) -> float:
        chosen = list(itertools.islice(upcoming, count))
        start = time.perf_counter()
        for run in chosen:
            run()
        return (time.perf_counter() - start) / count

    def sample() -> float:
        if tiny:
            return mean_seconds(1)
        estimate = min(mean_seconds(1) for _ in range(WARM_UP_CALLS))
        return mean_seconds(min(1 + int(SAMPLE_SECONDS / estimate), MOST_CALLS))

    return sample


def can_drop_launches() -> bool:
    """Whether this process runs under bench/drop_launches.sh."""
    return hasattr(_process, "mixprec_drops_launches")


@contextlib.contextmanager
def dropping_launches() -> Iterator[None]:
    is_on = ctypes.c_int.in_dll(_process, "mixprec_drops_launches")
    dropped = ctypes.c_long.in_dll(_process, "mixprec_dropped_launches")
    is_on.value, dropped.value = 1, 0
    try:
        yield
    finally:
        is_on.value = 0
    if not dropped.value:
        raise RuntimeError("no launch was dropped; build mixprec with CMAKE_CUDA_RUNTIME_LIBRARY=Shared")
