"""What the suite and the sweep share: their options, and the loop that runs their cases and keeps the results."""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mixprec as mxp
import records
import tables
from harness import Place
from isolation import Child, Setting
from records import Report
from targets import Result

Listing = dict[str, tuple[tuple[str, ...], bool]]  # By name: a case's tags, and whether the quick mode takes it.
HANG_SECONDS = {"cpu": 360, "cuda": 90}


def add_options(parser: argparse.ArgumentParser, rounds: int) -> None:
    add = parser.add_argument
    add("--only", nargs="+", default=[""], metavar="TEXT", help="take the cases whose name holds any of these")
    add("--skip", nargs="+", default=[], metavar="TEXT", help="leave out those whose name holds any of these")
    add("--quick", action="store_true", help="take only a case or two for each target")
    add("--list", action="store_true", help="print the names of the cases, and run none")
    add("--rounds", type=int, default=rounds, help="samples for each contender; the median is reported")
    add("--seconds", type=float, default=math.inf, help="take the most telling first, and start none after this long")
    add("--hang-seconds", type=float, help="a case that takes longer fails; 90 on a GPU and 360 on the CPU")
    add("--json", type=Path, metavar="FILE", help="write the results here, after each case")
    add("--tiny", action="store_true", help="a dry run on tiny arrays; its times mean nothing")


def _survey(place: Place, listing: Callable[[Place], Listing]) -> dict[str, Any]:
    return {"machine": records.machine(place), "cases": listing(place)}


class Run:
    """It exits if the options are wrong, or only ask for a list. No file is touched before a case has run."""

    def __init__(
        self,
        parser: argparse.ArgumentParser,
        options: argparse.Namespace,
        setting: Setting,
        listing: Callable[[Place], Listing],
        **heading: Any,
    ) -> None:
        self._options, self._start = options, time.monotonic()
        limit = HANG_SECONDS[setting.device] if options.hang_seconds is None else options.hang_seconds
        if not (options.rounds >= 1 and options.seconds > 0 and 0 < limit < 1e6):
            parser.error("--rounds must be 1 or more, --seconds above 0, and --hang-seconds between 0 and a million")
        if options.json and (problem := records.cannot_write(options.json)):
            parser.error(f"--json: {problem}")
        if setting.device == "cuda" and not mxp.cuda_available():
            parser.error("mixprec finds no GPU")
        self.child = Child(setting, limit)
        if "failed" in (survey := self.child.call(_survey, listing)):
            parser.exit(1, f"the benchmarks cannot start: {survey['failed']}\n")
        self._names = self._chosen(survey["cases"])
        if not self._names:
            parser.error("--only, --skip and --quick leave no case; --list alone prints their names")
        if options.list:
            print(*self._names, sep="\n")
            parser.exit()
        self.report: Report = {"device": setting.device, "tiny": setting.tiny, "rounds": options.rounds, **heading}
        suite = {name: tags for name, (tags, _) in survey["cases"].items()}
        self.report |= {"machine": survey["machine"], "suite": suite, "results": []}

    def _chosen(self, cases: Listing) -> list[str]:
        options = self._options
        names = [
            name
            for name, (_, quick) in cases.items()
            if any(text in name for text in options.only)
            and not any(text in name for text in options.skip)
            and (quick or not options.quick)
        ]
        if options.seconds < math.inf:
            names.sort(key=lambda name: (not cases[name][1], not cases[name][0]))
        return names

    def each(self, heading: str, measure: Callable[[str], list[Result]], row: Callable[[Result], str]) -> None:
        print(tables.machine_line(self.report["machine"]), heading, sep="\n", flush=True)
        for done, name in enumerate(self._names):
            if done and self.seconds > self._options.seconds:
                print(f"Out of time, with {len(self._names) - done} cases not run.")
                break
            for result in measure(name):
                self.report["results"].append(result)
                print(row(result), flush=True)
            if self._options.json:
                records.save(self._options.json, self.report)
        self.child.close()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start
