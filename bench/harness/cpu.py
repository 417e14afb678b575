"""The CPU as a back end to measure on: NumPy's arrays, the wall clock, and a call's memory."""

import ctypes
import functools
import platform
import re
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np

import mixprec as mxp

from . import TORCH, Backend, Candidate, Sampler, Shape, baseline_module
from .accuracy import require_close
from .host_clock import host_sampler

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
LONG_CALL_SECONDS = 0.05  # Longer calls gain nothing from a warm-up.
WARM_UP_SECONDS = 0.02  # A core that has slept takes several milliseconds to join in again.


@functools.lru_cache(6)
def _normal(shape: Shape, seed: int) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _wait_until_idle() -> None:
    """The last candidate's threads spin for a while before they sleep."""
    for _ in range(60):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


class Cpu(Backend):
    def __init__(self, tiny: bool, without: tuple[str, ...] = ()) -> None:
        super().__init__(tiny, without)
        if not tiny:  # Keep freed memory in the process: page faults on fresh memory take longer than most kernels.
            ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
            ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)

    def describe(self) -> dict[str, Any]:
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return {"cpu": name[1] if name else platform.machine(), "threads": mxp.get_num_threads()}

    def normal(self, shape: Shape, seed: int) -> Any:
        return _normal(shape, seed)

    def own(self, x: Any) -> Any:
        return mxp.to_host(x)

    def tensors(self, x: Any) -> Any:
        self.require_wanted(TORCH)
        return mxp.asarray(x, like=baseline_module("torch").empty(0))

    def copy(self, elements: int, nbytes: int) -> Candidate:
        source, target = self.normal((elements,), 0), np.zeros(elements, np.float32)
        return Candidate([lambda: np.copyto(target, source)], lambda _: require_close(target[-99:], source[-99:], 0))

    def sampler(self, candidate: Candidate) -> Sampler:
        if candidate.clock == "host":
            return host_sampler(candidate.runs, self.tiny)
        (work,), seconds = candidate.runs, 0.0

        def sample() -> float:
            nonlocal seconds
            if not self.tiny:
                _wait_until_idle()
                warm = time.perf_counter() + WARM_UP_SECONDS
                while seconds < LONG_CALL_SECONDS and time.perf_counter() < warm:
                    work()
            seconds = work() if candidate.clock == "own" else timeit.timeit(work, number=1)
            return seconds

        return sample
