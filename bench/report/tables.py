"""A run as text: its cases and its targets."""

import collections
from collections.abc import Iterator
from typing import Any

from ..harness import BASELINES, OURS, Result
from .records import Report
from .targets import TARGETS, Target, Verdict, judge

DRY_RUN = "This was a dry run, and its times mean nothing."
ISA_NAMES = {"avx512": "AVX-512", "avx2": "AVX2", "sse2": "SSE2", "neon": "NEON", None: "Result"}
MOST_SHORTFALLS = 5


def machine_line(machine: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {value}" for key, value in machine.items() if value is not None)


def label(result: Result) -> str:
    return f"{result['case']} [{result['instructions']}]" if result.get("instructions") else str(result["case"])


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{_number(seconds * scale)} {unit}"


def _rate(result: Result) -> str:
    seconds = result["sides"][OURS]["seconds"]
    if result["flops"]:
        rate = result["flops"] / seconds / 1e12
        return f"{_number(rate)} TFLOP/s" if rate >= 1 else f"{_number(rate * 1e3)} GFLOP/s"
    return f"{_number(result['bytes'] / seconds / 1e9)} GB/s" if result["bytes"] else ""


def _ratio(result: Result, baseline: str) -> str:
    if baseline in result["sides"]:
        return _number(result["sides"][baseline]["seconds"] / result["sides"][OURS]["seconds"])
    return "missing" if baseline in result["unserved"] else "BROKEN" if baseline in result["broken"] else ""


def case_rows(report: Report) -> list[list[str]]:
    """A heading and a row for each result, without the columns that would be empty."""
    rows = [["Case", "Time", "Spread", "Rate", "Error", "MiB", *BASELINES]]
    for result in report["results"]:
        name = label(result) if len(report["instructions"]) > 1 else result["case"]
        if "failed" in result:
            rows.append([name, "FAILED", *[""] * (len(rows[0]) - 2)])
            continue
        ours = result["sides"][OURS]
        memory = _number(result["mib"]) if "mib" in result and not report.get("brief") else ""
        figures = _duration(ours["seconds"]), f"{ours['spread']:.0%}", _rate(result), f"{ours['error']:.0e}", memory
        rows.append([name, *figures, *(_ratio(result, baseline) for baseline in BASELINES)])
    return list(map(list, zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True)))


def problems(report: Report) -> Iterator[str]:
    """Why each baseline is missing, and what went wrong."""
    reasons = collections.Counter(each for result in report["results"] for each in result.get("unserved", {}).items())
    for (baseline, why), count in reasons.items():
        yield f"{baseline} is missing in {count} of the cases: {why}"
    for result in report["results"]:
        if "failed" in result:
            yield f"FAILED: {label(result)}: {result['failed']}"
        for baseline, why in result.get("broken", {}).items():
            yield f"BROKEN: {baseline} in {label(result)}: {why}"


def _number(value: float) -> str:
    decimals = 0 if value >= 100 else 1 if value >= 10 else 3 if 0 < value < 0.02 else 2
    return f"{value:.{decimals}f}"


def _range(verdict: Verdict) -> str:
    if not verdict.values:
        return ""
    ends = dict.fromkeys(_number(end(verdict.values.values())) for end in (min, max))
    return "-".join(ends) + _unit(verdict.target)


def _unit(target: Target) -> str:
    return "" if target.baselines else f" {target.unit}"


def _goal(target: Target) -> str:
    return "" if target.goal is None else f"{'mean ' * target.by_mean}{_number(target.goal)}{_unit(target)}"


def _markdown(rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]).replace("|  |", "| |").replace("|  |", "| |")


def target_table(report: Report) -> str:
    """The targets and their verdicts, as a Markdown table."""
    columns = [judge(report, isa) for isa in report["instructions"]]
    if report["device"] == "cuda":
        rows = [["Work", "Baseline", "Target", "Geometric mean", "Range", "Cases", "Verdict"]]
        for verdict in columns[0]:
            mean = _number(verdict.mean) + _unit(verdict.target) if verdict.values else ""
            cases = f"{len(verdict.values)} of {verdict.planned}" if verdict.planned else ""
            target = verdict.target
            rows.append(
                [target.title, " or ".join(target.baselines), _goal(target), mean, _range(verdict), cases, verdict.word]
            )
        return _markdown(rows)
    rows = [["Work", "Baseline", "At most", *(ISA_NAMES.get(isa, isa) for isa in report["instructions"])]]
    for target, *verdicts in zip(TARGETS["cpu"], *columns, strict=True):
        cells = [", ".join(filter(None, [_range(verdict), verdict.word])) for verdict in verdicts]
        rows.append([target.title, " or ".join(target.baselines), _goal(target), *cells])
    return _markdown(rows)


def shortfalls(report: Report) -> Iterator[str]:
    """The worst cases of each target that is short."""
    for isa in report["instructions"]:
        for verdict in judge(report, isa):
            for name in verdict.worst_first[: min(verdict.misses, MOST_SHORTFALLS)]:
                target, where = verdict.target, label({"case": name, "instructions": isa})
                against = f" against {' or '.join(target.baselines)}" * bool(target.baselines)
                yield f"Short: {where}: {_number(verdict.values[name])}{_unit(target)}{against}; target {_goal(target)}"
