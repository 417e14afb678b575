"""Single calls with the profiler on, for `ncu --profile-from-start off`."""

import contextlib

import cupy

from . import OURS, Case, Unserved
from .gpu import Gpu


def call_once(gpu: Gpu, case: Case) -> list[str]:
    """Ours and then the first rival, each after a call to warm up. It returns their names."""
    contenders = {OURS: case.ours}
    for name, make in list(case.rivals.items())[:1]:
        with contextlib.suppress(Unserved):
            gpu.require_wanted(name)
            contenders[name] = make()
    for contender in contenders.values():
        contender.runs[0]()
        gpu.stream.synchronize()
        cupy.cuda.runtime.profilerStart()
        contender.runs[0]()
        gpu.stream.synchronize()
        cupy.cuda.runtime.profilerStop()
    return list(contenders)
