"""The memory that a call takes on the CPU."""

import ctypes
import re
import tracemalloc
from pathlib import Path

from . import Work


def _peak_resident_kib() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_mib(work: Work) -> float:
    """The larger of two counts: tracemalloc misses native code, and the resident size misses memory that is reused."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # The peak falls back to the present size.
    before = _peak_resident_kib()
    tracemalloc.start()
    work()
    traced = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return max(traced / 2**20, (_peak_resident_kib() - before) / 2**10)
