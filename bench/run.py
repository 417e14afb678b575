"""Time mixprec beside its rivals, and judge it by its targets: on the GPU if there is one, else on the CPU."""

import argparse
import dataclasses
import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

import driver
import harness
import mixprec as mxp
import records
import tables
from harness import OURS, Contender, Entry, Place, Work
from isolation import Setting
from mixprec import _native
from targets import Result


@functools.cache
def _entries(place: Place) -> dict[str, Entry]:
    return {entry.name: entry for entry in place.entries()}


def _listing(place: Place) -> driver.Listing:
    return {name: (entry.tags, entry.quick) for name, entry in _entries(place).items()}


def _at_level(contender: Contender, level: str | None) -> Contender:
    if level is None:
        return contender

    def run(work: Work) -> Any:
        _native.set_cpu_level(level)
        return work()

    return dataclasses.replace(contender, runs=[functools.partial(run, work) for work in contender.runs])


def _measure(place: Place, name: str, levels: list[str | None], rounds: int) -> dict[Any, Any]:
    """A result for each instruction set. They take their turns in the same rounds, and share the rivals' times."""
    entry = _entries(place)[name]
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if mxp.cuda_available() else "cpu")
    driver.add_options(parser, rounds=9)
    parser.add_argument("--chart", type=Path, metavar="FILE.png", help="draw the results; it needs matplotlib")
    parser.add_argument(
        "--instructions", nargs="+", choices=_native.cpu_levels(), default=[_native.get_cpu_level()], help="the CPU's"
    )
    parser.add_argument("--no-cublas", action="store_true", help="leave out cuBLASLt")
    options = parser.parse_args()
    if options.chart and not importlib.util.find_spec("matplotlib"):
        parser.error('--chart needs matplotlib; pip install "mixprec[plot]"')
    if options.chart and (problem := records.cannot_write(options.chart, ".png", ".svg", ".pdf")):
        parser.error(f"--chart: {problem}")
    levels = list(dict.fromkeys(options.instructions)) if options.device == "cpu" else [None]
    setting = Setting(options.device, options.tiny, not options.no_cublas)
    run = driver.Run(parser, options, setting, _listing, instructions=levels)

    def measure(name: str) -> list[Result]:
        answer = run.child.call(_measure, name, levels, options.rounds)
        by_level: dict[Any, Any] = dict.fromkeys(levels, answer) if "failed" in answer else answer
        return [{"case": name, "instructions": level, **result} for level, result in by_level.items()]

    run.each(tables.HEADING, measure, tables.case_row)
    results = run.report["results"]
    faulty = sum("failed" in result or bool(result["broken"]) for result in results)
    print("", tables.target_table(run.report), "", *tables.shortfalls(run.report), sep="\n")
    if options.chart:
        import chart

        chart.draw(run.report, options.chart)
    print(f"{len(results)} results in {run.seconds:.0f} s, {faulty} with a failure or a broken rival")
    return int(faulty > 0)


if __name__ == "__main__":
    sys.exit(main())
