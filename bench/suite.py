"""A run: it chooses the cases, hands them one by one to a child process, and keeps the results."""

import importlib.util
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mixprec._core.device import require_gpu
from mixprec._tuning import SAMPLES

from . import jobs
from .harness import Result
from .harness.isolation import Child, Setting
from .report import records
from .report.records import Report
from .report.targets import judge

HANG_SECONDS = {"cpu": 360, "cuda": 90}
ROUNDS = {"measure": 9, "tune": SAMPLES, "profile": 1}

Mode = Literal["measure", "tune", "profile"]


@dataclass
class Choice:
    """Which cases to run."""

    shapes: jobs.Shapes = ()
    everything: bool = False
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    names: Sequence[str] | None = None

    @property
    def is_default(self) -> bool:
        return not (self.everything or self.only or self.names is not None)

    def takes(self, name: str, is_default: bool) -> bool:
        return (
            (is_default or not self.is_default)
            and (self.names is None or name in self.names)
            and (not self.only or any(text in name for text in self.only))
            and not any(text in name for text in self.skip)
        )


def worst_cases(report: Report) -> list[str]:
    """The worst case of each target that a run on a GPU fell short of."""
    return [verdict.worst_first[0] for verdict in judge(report, None) if verdict.misses]


class Run:
    """Use it in a `with` statement, which starts the child process and ends it."""

    def __init__(
        self,
        setting: Setting,
        choice: Choice,
        mode: Mode,
        *,
        isas: Sequence[str | None],
        rounds: int | None,
        seconds: float | None,
        hang_seconds: float | None,
    ) -> None:
        if setting.device == "cuda":
            require_gpu("bench", "--device cuda", 0)
            if not importlib.util.find_spec("cupy"):
                raise ImportError(
                    "bench needs CuPy to time a GPU; run: pip install 'mixprec[cuda13]' (or cuda12), "
                    "or pass --device cpu"
                )
        self._choice, self.mode, self._isas = choice, mode, list(isas)
        self._start, self._allowed = time.monotonic(), seconds or math.inf
        self._child = Child(setting, hang_seconds or HANG_SECONDS[setting.device])
        self.report: Report = {"device": setting.device, "tiny": setting.tiny}
        self.report["rounds"] = rounds or (1 if setting.tiny else ROUNDS[mode])
        if mode == "measure":
            self.report |= {"instructions": self._isas, "brief": not choice.everything or bool(choice.shapes)}

    def __enter__(self) -> "Run":
        inventory = self._child.call(jobs.inventory, self._choice.shapes, self.mode == "tune")
        cases = inventory.get("cases", {})
        self.names = [name for name, (_, is_default) in cases.items() if self._choice.takes(name, is_default)]
        if not self.names:
            self._child.close()
            if "failed" in inventory:
                raise ValueError(f"the benchmarks cannot start: {inventory['failed']}")
            raise ValueError("the options leave no case; --list --all prints the names")
        if self._allowed < math.inf:  # The default cases go first, and those that no target judges last.
            self.names.sort(key=lambda name: (not cases[name][1], not cases[name][0]))
        suite = {name: tags for name, (tags, _) in cases.items()}
        self.report |= {"machine": inventory["machine"], "suite": suite, "results": []}
        return self

    def __exit__(self, *_: object) -> None:
        self._child.close()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    @property
    def cases_left(self) -> int:
        return len(self.names) - len({result["case"] for result in self.report["results"]})

    def _results(self, name: str) -> list[Result]:
        shapes, rounds = self._choice.shapes, self.report["rounds"]
        if self.mode == "tune":
            return [{"case": name, **self._child.call(jobs.tune, shapes, name, rounds)}]
        if self.mode == "profile":
            return [{"case": name, **self._child.call(jobs.profile, shapes, name)}]
        answer = self._child.call(jobs.measure, shapes, name, self._isas, rounds)
        by_isa = dict.fromkeys(self._isas, answer) if "failed" in answer else answer
        return [{"case": name, "instructions": isa, **result} for isa, result in by_isa.items()]

    def cases(self, path: Path | None) -> Iterator[str]:
        """Runs the cases, and yields the name of each before it starts. `path` is written again after each."""
        for done, name in enumerate(self.names):
            if done and self.seconds > self._allowed:
                return
            yield name
            self.report["results"] += self._results(name)
            if path:
                records.save(path, self.report)
