"""What the child process does. The modules that need CuPy are imported only on a GPU."""

import dataclasses
import functools
from typing import Any

from mixprec import _native

from . import harness
from .cases import gemms, on_cpu
from .harness import OURS, Contender, Entry, Place, Result, Shape, Work
from .harness.cpu import Cpu
from .report import records

Shapes = tuple[Shape, ...]


@functools.cache
def _entries(place: Any, shapes: Shapes) -> dict[str, Entry]:
    if isinstance(place, Cpu):
        return {entry.name: entry for entry in on_cpu.entries(place, shapes)}
    from .cases import on_gpu

    return {entry.name: entry for entry in on_gpu.entries(place, shapes)}


def survey(place: Place, shapes: Shapes, sweeps: bool) -> Result:
    """The machine, and by name each case's tags and whether the default run takes it."""
    if sweeps:
        cases = {gemm.name: (tags, is_default) for gemm, tags, is_default in gemms.chosen(place.tiny, shapes)}
    else:
        cases = {name: (entry.tags, entry.is_default) for name, entry in _entries(place, shapes).items()}
    return {"machine": records.machine(place), "cases": cases}


def _at_level(contender: Contender, level: str | None) -> Contender:
    if level is None:
        return contender

    def run(work: Work) -> Any:
        _native.set_cpu_isa(level)
        return work()

    return dataclasses.replace(contender, runs=[functools.partial(run, work) for work in contender.runs])


def measure(place: Place, shapes: Shapes, name: str, levels: list[str | None], rounds: int) -> dict[Any, Any]:
    """A result for each instruction set. They take their turns in the same rounds, and share the rivals' times."""
    entry = _entries(place, shapes)[name]
    cases = {level: entry.make() for level in (levels[:1] if entry.once else levels)}
    ours = {f"{OURS} {level}": _at_level(case.ours, level) for level, case in cases.items()}
    shared = harness.measure(cases[levels[0]], ours, place, 0 if entry.once else rounds)
    rivals = {side: figures for side, figures in shared["sides"].items() if side not in ours}
    results = {}
    for (level, case), side in zip(cases.items(), ours, strict=True):
        results[level] = {"curve": entry.curve, **shared, "sides": {OURS: shared["sides"][side], **rivals}}
        if case.weigh:
            results[level]["mib"] = harness.short(case.weigh(ours[side].runs[0]))
    return results


def sweep(gpu: Any, shapes: Shapes, name: str, rounds: int) -> Result:
    from .sweep import sweep

    (gemm,) = (gemm for gemm, _, _ in gemms.chosen(gpu.tiny, shapes) if gemm.name == name)
    return sweep(gpu, gemm, rounds)


def profile(gpu: Any, shapes: Shapes, name: str) -> Result:
    from .harness.profiling import call_once

    return {"profiled": call_once(gpu, _entries(gpu, shapes)[name].make())}
