"""`mixprec check`."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

from .. import _native
from .._check import Verdict, Worker, checks_for, judge
from .._core.device import CPU, cuda_available, named_device
from .._ops.tensor_core_models import model_of
from . import machine
from .output import Facts, counted, steps, table

# A GPU after Hopper may have to compile a kernel's PTX at its first launch.
_TIMEOUT_SECONDS, _COMPILING_TIMEOUT_SECONDS = 30, 300

_MEANINGS = {
    Verdict.WRONG_RESULT: "a kernel is wrong, so do not trust its results on this machine",
    Verdict.WRONG_MODEL: "the kernels are exact on integers, but emulate does not give this GPU's bits",
    Verdict.HANG: "a call did not finish; if the machine is busy or slow, raise --timeout",
    Verdict.FAULT: "a call ended in a CUDA error or a crash",
    Verdict.ERROR: "a case could not be run, so its kernel is unchecked",
}


def _may_compile_ptx(device: int) -> bool:
    """Whether this GPU is of a later generation than its family's code, which the driver may then have to compile."""
    capability = _native.device_info(device)[1]
    return capability // 10 > _native.arch_of(capability).code // 10


def check(device_name: str | None, quick: bool, only: list[str], timeout_seconds: int | None) -> Facts:
    start = time.perf_counter()
    device = named_device("check", ("cuda" if cuda_available() else "cpu") if device_name is None else device_name)
    checks = checks_for(device, quick)
    for text in only:
        if not any(text in each.name for each in checks):
            raise ValueError(f"--only is {text!r}; pass a part of a check's name, such as {checks[-1].name}")
    checks = [each for each in checks if not only or any(text in each.name for text in only)]
    if timeout_seconds is None:
        compiles = device != CPU and _may_compile_ptx(device)
        timeout_seconds = _COMPILING_TIMEOUT_SECONDS if compiles else _TIMEOUT_SECONDS

    results = []
    with contextlib.closing(Worker(timeout_seconds)) as worker, steps(len(checks)) as announce:
        for each in checks:
            announce(each.name)
            verdict, cases, seconds, failure = judge(each, worker)
            facts = {"verdict": verdict.value, "cases": cases, "seconds": round(seconds, 3), "failure": failure}
            results.append({"name": each.name, "group": each.group, **facts})
    return {
        "passed": all(result["failure"] is None for result in results),
        "device": "cpu" if device == CPU else f"cuda:{device}",
        "model": None if device == CPU else model_of(device),
        "quick": quick,
        "only": only,
        "seconds": round(time.perf_counter() - start, 3),
        "machine": machine.survey(),
        "checks": results,
    }


def _subject(facts: Facts) -> tuple[str, str]:
    """What was checked, and what against."""
    if facts["device"] == "cpu":
        baseline, *others = facts["machine"]["cpu"]["levels"]
        reasons = [facts["machine"]["why_no_gpu"], *(gpu["why_no_kernels"] for gpu in facts["machine"]["gpus"])]
        why = next(filter(None, reasons), None)
        against = f"{', '.join(others)} against {baseline}" if others else f"{baseline}, its only instruction set"
        return "the CPU alone", f"The CPU: {against}. No GPU is checked{f': {why}' if why else ''}."
    name = facts["machine"]["gpus"][int(facts["device"].removeprefix("cuda:"))]["name"]
    then = f"then bit for bit with emulate={facts['model']!r}" if facts["model"] else "as emulate has no model of it"
    return name, f"{name} ({facts['device']}) against the CPU. Products are compared on small integers, {then}."


def describe(facts: Facts) -> Iterator[str]:
    subject, heading = _subject(facts)
    yield heading
    yield ""
    rows = [("", "checks", "cases", "seconds", "result")]
    for group in dict.fromkeys(each["group"] for each in facts["checks"]):
        checks = [each for each in facts["checks"] if each["group"] == group]
        cases, seconds = (sum(each[key] for each in checks) for key in ("cases", "seconds"))
        verdicts = Counter(each["verdict"] for each in checks if each["failure"])
        result = ", ".join(f"{verdict} in {count}" for verdict, count in verdicts.items()) or Verdict.PASSED.value
        rows.append((group, str(len(checks)), f"{cases:,}", f"{seconds:.1f}", result))
    yield from table(rows, "<>>><")
    yield ""

    failed = [each for each in facts["checks"] if each["failure"]]
    for verdict, meaning in _MEANINGS.items():
        if failures := [(each["name"], each["failure"]) for each in failed if each["verdict"] == verdict.value]:
            yield f"{verdict.value.capitalize()}: {meaning}."
            lines = [("", name, "x".join(map(str, each["case"]["shape"])), each["message"]) for name, each in failures]
            yield from table(lines, "<<<<")
            yield ""
    total = counted(len(facts["checks"]), "quick check" if facts["quick"] else "check")
    if failed:
        yield f"FAILED: {len(failed)} of {total} on {subject}. Send the output of --json with a bug report."
    else:
        yield f"Passed: {total} on {subject}, in {facts['seconds']:.0f} s."
