"""What a benchmark is, and how its candidates are checked and timed, on either kind of machine."""

import abc
import importlib
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import mixprec as mxp

OURS, COPY, NUMPY, ML_DTYPES, GFLOAT = "mixprec", "copy", "NumPy", "ml_dtypes", "gfloat"
CUBLAS, DEEPGEMM, TORCH, TORCH_BF16 = "cuBLASLt", "DeepGEMM", "PyTorch", "PyTorch to bf16"
TE = "Transformer Engine"
BASELINES = (CUBLAS, NUMPY, COPY, ML_DTYPES, GFLOAT, TORCH, TORCH_BF16, DEEPGEMM, TE)

Shape = tuple[int, ...]
Result = dict[str, Any]  # A case's line in the JSON.
Work = Callable[[], Any]
Check = Callable[[Any], float]  # A result's error against float64. It raises if that is too large.
Sampler = Callable[[], float]  # Seconds for one call.
T = TypeVar("T")


class Unsupported(Exception):
    """A baseline is missing: it is not installed, it cannot run here, or it refuses this case."""


@dataclass
class Candidate:
    runs: list[Work]  # The same call on each set of arrays. The first one's result is checked.
    check: Check
    # How it is timed. On a GPU: "graph", "torch" for a graph of PyTorch's, or "waits" if it cannot be captured. On the
    # CPU, "own" is for a run that returns its own seconds. On either, "host" is the calling thread's time.
    clock: str = "graph"


@dataclass
class Case:
    ours: Candidate
    baselines: dict[str, Callable[[], Candidate]] = field(default_factory=dict)
    flops: int = 0
    nbytes: int = 0  # The bytes read and written.
    reset: Work = lambda: None  # Spoils an output that the candidates share.
    weigh: Callable[[Work], float] | None = None  # The MiB of memory that our call takes.
    weighs_beside: str | None = None  # A baseline whose memory is measured too.


class Entry(NamedTuple):
    name: str
    make: Callable[[], Case]
    tags: tuple[str, ...] = ()  # The tags select the targets that judge the case.
    is_default: bool = False  # Whether the case runs when no option chooses the cases.
    curve: tuple[str, int] | None = None  # The chart's panel, and the size at which it stands there.
    once: bool = False  # Whether the case is so long that only its checked call is timed.


class Backend(abc.ABC):
    """The CPU or a GPU: where arrays are made and calls are timed."""

    def __init__(self, tiny: bool, without: tuple[str, ...]) -> None:
        self.tiny, self.without = tiny, without

    def require_wanted(self, baseline: str) -> None:
        if baseline in self.without:
            raise Unsupported("--without leaves it out")

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def normal(self, shape: Shape, seed: int) -> Any:
        """Read-only normal float32 values. Zeros and small integers would draw less power, and so run faster."""

    @abc.abstractmethod
    def own(self, x: Any) -> Any:
        """Return `x` as this back end's arrays, which are NumPy's or CuPy's."""

    @abc.abstractmethod
    def tensors(self, x: Any) -> Any:
        """Return `x` as PyTorch's tensors in the same memory, or raise Unsupported if PyTorch cannot run here."""

    @abc.abstractmethod
    def copy(self, elements: int, nbytes: int) -> Candidate:
        """The baseline of a kernel that moves `nbytes` for an array of `elements`."""

    @abc.abstractmethod
    def sampler(self, candidate: Candidate) -> Sampler: ...

    def sets(self, nbytes: int, make: Callable[[], T]) -> list[T]:
        """The sets of arrays, all with the same values, that a call which moves `nbytes` takes in turn."""
        return [make()]

    def tidy(self) -> None:
        """Clean up between two cases, and raise if this process can run no more of them."""
        return

    def drawn(self, shape: Shape, seed: int, fmt: str) -> Any:
        return mxp.cast(self.normal(shape, seed), fmt)


def interleave(samplers: dict[T, Sampler], rounds: int) -> dict[T, list[float]]:
    """Candidates take turns, and another one starts each round."""
    names = list(samplers)
    samples: dict[T, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(samplers[name]())
    return samples


def summarise(samples: list[float]) -> dict[str, Any]:
    """The spread is the distance between the quartiles, over the median."""
    low, median, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
    return {"seconds": short(median), "spread": short((high - low) / median), "samples": list(map(short, samples))}


def short(value: float) -> float:
    return float(f"{value:.4g}")


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error).strip() else ''}"[:300]


def baseline_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:  # An installed library can fail to load in any way, for want of a driver or a compiler.
        absent = isinstance(error, ModuleNotFoundError) and error.name == name
        raise Unsupported("it is not installed" if absent else f"it cannot be imported: {one_line(error)}") from error


def checked(case: Case, candidate: Candidate) -> float:
    case.reset()
    return short(candidate.check(candidate.runs[0]()))


def measure(case: Case, ours: dict[str, Candidate], backend: Backend, rounds: int) -> dict[str, Any]:
    """Check every candidate, then time them. A baseline that cannot run, or is wrong, is noted and left out.

    With no rounds, the checked call is the one that is timed.
    """
    errors, samplers, samples = {}, {}, {}

    def enter(name: str, candidate: Candidate) -> None:
        start = time.perf_counter()
        errors[name] = checked(case, candidate)
        if rounds:
            samplers[name] = backend.sampler(candidate)
        else:
            samples[name] = [time.perf_counter() - start]

    for name, candidate in ours.items():
        enter(name, candidate)
    unsupported, broken, tracebacks = {}, {}, {}
    for name, make in case.baselines.items():
        try:
            backend.require_wanted(name)
            enter(name, make())
        except Unsupported as reason:
            unsupported[name] = str(reason)
        except Exception as error:
            broken[name], tracebacks[name] = one_line(error), traceback.format_exc()
    samples |= interleave(samplers, rounds)
    sides = {name: {**summarise(times), "error": errors[name]} for name, times in samples.items()}
    result = {"flops": case.flops, "bytes": case.nbytes, "sides": sides, "unserved": unsupported, "broken": broken}
    return {**result, "tracebacks": tracebacks} if tracebacks else result
