"""What the child process does. The modules that need CuPy are imported only on a GPU."""

import dataclasses
import functools
from typing import Any

from mixprec import _native

from . import harness
from .cases import gemms, on_cpu
from .harness import OURS, Backend, Candidate, Entry, Result, Shape, Work
from .harness.cpu import Cpu
from .report import records

Shapes = tuple[Shape, ...]


@functools.cache
def _entries(backend: Any, shapes: Shapes) -> dict[str, Entry]:
    if isinstance(backend, Cpu):
        return {entry.name: entry for entry in on_cpu.entries(backend, shapes)}
    from .cases import on_gpu

    return {entry.name: entry for entry in on_gpu.entries(backend, shapes)}


def inventory(backend: Backend, shapes: Shapes, tunes: bool) -> Result:
    """Describe the machine, and give each case's tags and whether the default run takes it."""
    if tunes:
        cases = {gemm.name: (tags, is_default) for gemm, tags, is_default in gemms.chosen(backend.tiny, shapes)}
    else:
        cases = {name: (entry.tags, entry.is_default) for name, entry in _entries(backend, shapes).items()}
    return {"machine": records.machine(backend), "cases": cases}


def _on_isa(candidate: Candidate, isa: Any) -> Candidate:
    """The candidate, with each run choosing the instruction set first."""

    def run(work: Work) -> Any:
        _native.set_cpu_isa(isa)
        return work()

    return dataclasses.replace(candidate, runs=[functools.partial(run, work) for work in candidate.runs])


def measure(backend: Backend, shapes: Shapes, name: str, isas: list[str | None], rounds: int) -> dict[Any, Any]:
    """A result for each instruction set. They take their turns in the same rounds, and share the baselines' times."""
    entry = _entries(backend, shapes)[name]
    cases = {isa: entry.make() for isa in (isas[:1] if entry.once else isas)}
    if len(cases) == 1 and isas[0]:  # Choosing the ISA in every run would add to the host times.
        _native.set_cpu_isa(isas[0])
    ours = {f"{OURS} {isa}": _on_isa(case.ours, isa) if len(cases) > 1 else case.ours for isa, case in cases.items()}
    shared = harness.measure(cases[isas[0]], ours, backend, 0 if entry.once else rounds)
    baselines = {side: figures for side, figures in shared["sides"].items() if side not in ours}
    results = {}
    for (isa, case), side in zip(cases.items(), ours, strict=True):
        results[isa] = {"curve": entry.curve, **shared, "sides": {OURS: shared["sides"][side], **baselines}}
        if case.weigh:
            results[isa]["mib"] = harness.short(case.weigh(ours[side].runs[0]))
            if case.weighs_beside and case.weighs_beside in baselines:
                results[isa]["baseline_mib"] = harness.short(case.weigh(case.baselines[case.weighs_beside]().runs[0]))
    return results


def tune(gpu: Any, shapes: Shapes, name: str, rounds: int) -> Result:
    from .tuning import tune

    (gemm,) = (gemm for gemm, _, _ in gemms.chosen(gpu.tiny, shapes) if gemm.name == name)
    return tune(gpu, gemm, rounds)


def profile(gpu: Any, shapes: Shapes, name: str) -> Result:
    from .harness.profiling import call_once

    return {"profiled": call_once(gpu, _entries(gpu, shapes)[name].make())}
