"""Running a check, and working out what its failure means."""

import enum
import time
from typing import Any, NamedTuple

from .cases import Case, Check
from .worker import Failure, Worker

_MOST_SHRINKING_RUNS = 100


class Verdict(enum.Enum):
    PASSED = "passed"
    WRONG_RESULT = "wrong result"
    WRONG_MODEL = "wrong model"
    HANG = "hang"
    FAULT = "fault"
    ERROR = "error"


class Result(NamedTuple):
    verdict: Verdict
    cases: int  # How many of the check's own cases ran.
    seconds: float
    failure: dict[str, Any] | None = None


def judge(check: Check, worker: Worker) -> Result:
    start = time.perf_counter()
    for count, case in enumerate(check.cases, 1):
        failure = worker.run(case, check.processor)
        if failure is None:
            continue
        if failure.kind == "mismatch":
            case, failure = _smallest(case, failure, check, worker)
            verdict = _blame(case, check, worker)
        else:
            verdict = Verdict(failure.kind)
        return Result(verdict, count, time.perf_counter() - start, {**failure.facts, "case": case.facts()})
    return Result(Verdict.PASSED, len(check.cases), time.perf_counter() - start)


def _smallest(case: Case, failure: Failure, check: Check, worker: Worker) -> tuple[Case, Failure]:
    """Simplify a case for as long as it stays wrong. A hang or a fault ends the search, since each costs seconds."""
    candidates = case.smaller()
    for _ in range(_MOST_SHRINKING_RUNS):
        candidate = next(candidates, None)
        if candidate is None:
            break
        if found := worker.run(candidate, check.processor):
            if found.kind != "mismatch":
                break
            case, failure, candidates = candidate, found, candidate.smaller()
    return case, failure


def _blame(case: Case, check: Check, worker: Worker) -> Verdict:
    """Blame the kernel or the tensor-core model for a mismatch.

    The kernel has already been exact on integers, so the model is at fault unless another kernel agrees with it.
    """
    others = case.other_kernels()
    if others is None or any(worker.run(other, check.processor) is None for other in others):
        return Verdict.WRONG_RESULT
    return Verdict.WRONG_MODEL
