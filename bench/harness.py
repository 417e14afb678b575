"""Checking, timing and reporting, for both kinds of machine."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

OURS = "mixprec"

Work = Callable[[], object]
Sampler = Callable[[], float]  # Seconds for one call.


@dataclass
class Contender:
    run: Work
    check: Work  # Raises if what `run` left behind is wrong.


@dataclass
class Case:
    contenders: dict[str, Contender]
    # For each rival, the most that our time may be as a multiple of theirs.
    targets: dict[str, float] = field(default_factory=dict)
    flops: int = 0
    nbytes: int = 0  # Read once and written once.


# A case's name, and what makes its arrays.
Named = tuple[str, Callable[[], Case]]


def measure(title: str, case: Case, make_sampler: Callable[[Work], Sampler], rounds: int) -> dict[str, Any]:
    """Check every contender, then time them in turn, starting with another one in each round."""
    for contender in case.contenders.values():
        contender.run()
        contender.check()
    samplers = [(name, make_sampler(contender.run)) for name, contender in case.contenders.items()]
    samples: dict[str, list[float]] = {name: [] for name in case.contenders}
    for turn in range(rounds):
        first = turn % len(samplers)
        for name, sample in samplers[first:] + samplers[:first]:
            samples[name].append(sample())
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    return {
        "case": title,
        "seconds": seconds,
        "ratios": {name: seconds[OURS] / time for name, time in seconds.items() if name != OURS},
        "targets": {name: target for name, target in case.targets.items() if name in seconds},
        "flops": case.flops,
        "bytes": case.nbytes,
        "samples": samples,
    }


HEADING = f"{'case':<64}{'ms':>9}{'rate':>17}  our time as a multiple of each rival's (target)"


def table_row(result: dict[str, Any]) -> str:
    seconds = result["seconds"][OURS]
    rate = f"{result['bytes'] / seconds / 1e9:.1f} GB/s"
    if result["flops"]:
        rate = f"{result['flops'] / seconds / 1e12:.3f} TFLOP/s"
    rivals = []
    for name, ratio in result["ratios"].items():
        target = result["targets"].get(name)
        verdict = "" if target is None else f" ({target:.3g}{'' if ratio <= target else ', MISSED'})"
        rivals.append(f"{name} {ratio:.3g}{verdict}")
    return f"{result['case']:<64}{seconds * 1e3:>9.3f}{rate:>17}  {', '.join(rivals)}"


def normal(shape: Iterable[int], seed: int) -> Any:
    """Zeros and small integers would draw less power, and so run faster than real data."""
    return np.random.default_rng(seed).standard_normal(tuple(shape), np.float32)


def require_close(actual: Any, expected: Any, tolerance: float) -> None:
    """Every row must be within `tolerance` of its expected value, in relative 2-norm."""
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    error = np.max(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
    if not error <= tolerance:
        raise AssertionError(f"a result is off by {error:.3g}, more than {tolerance:.3g}")


def require_equal(actual: Any, expected: Any) -> None:
    if actual.shape != expected.shape or actual.tobytes() != expected.tobytes():
        raise AssertionError("a result has the wrong bits")
