"""Single calls with the profiler on, for `ncu --profile-from-start off`."""

import contextlib

import cupy

from . import OURS, Case, Unsupported
from .gpu import Gpu


def call_once(gpu: Gpu, case: Case) -> list[str]:
    """Profile mixprec and then the first baseline, each after a warm-up call, and return their names."""
    candidates = {OURS: case.ours}
    for name, make in list(case.baselines.items())[:1]:
        with contextlib.suppress(Unsupported):
            gpu.require_wanted(name)
            candidates[name] = make()
    for candidate in candidates.values():
        candidate.runs[0]()
        gpu.stream.synchronize()
        cupy.cuda.runtime.profilerStart()
        candidate.runs[0]()
        gpu.stream.synchronize()
        cupy.cuda.runtime.profilerStop()
    return list(candidates)
