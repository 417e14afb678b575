"""A run as text: its cases and its targets."""

from collections.abc import Iterator
from typing import Any

from harness import OURS
from records import Report
from targets import TARGETS, Result, Target, Verdict, judge

HEADING = f"{'case':<70}{'ms':>9} spread{'rate':>15}{'error':>9}  each rival: our speed over its, spread, error"
LEVEL_NAMES = {"avx512": "AVX-512", "avx2": "AVX2", "sse2": "SSE2", "neon": "NEON", None: "Result"}
MOST_SHORTFALLS = 5


def machine_line(machine: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {value}" for key, value in machine.items() if value is not None)


def label(result: Result) -> str:
    return f"{result['case']} [{result['instructions']}]" if result["instructions"] else str(result["case"])


def case_row(result: Result) -> str:
    if "failed" in result:
        return f"{label(result):<70}FAILED: {result['failed']}"
    ours = result["sides"][OURS]
    seconds = ours["seconds"]
    rate = f"{result['bytes'] / seconds / 1e9:.4g} GB/s" if result["bytes"] else ""
    if result["flops"]:
        rate = f"{result['flops'] / seconds / 1e12:.4g} TFLOP/s"
    rivals = [
        f"{name} {side['seconds'] / seconds:.3g}, {side['spread']:.0%}, {side['error']:.1e}"
        for name, side in result["sides"].items()
        if name != OURS
    ]
    rivals += [f"{name} BROKEN: {why}" for name, why in result["broken"].items()]
    rivals += [f"{name} none" for name in result["unserved"]]
    figures = f"{seconds * 1e3:>9.4g}{ours['spread']:>7.1%}{rate:>15}{ours['error']:>9.1e}"
    return f"{label(result):<70}{figures}  {'; '.join(rivals)}"


def _number(value: float) -> str:
    return (
        f"{value:.0f}"
        if value >= 100
        else f"{value:.1f}"
        if value >= 10
        else f"{value:.{3 if 0 < value < 0.02 else 2}f}"
    )


def _range(verdict: Verdict) -> str:
    if not verdict.values:
        return ""
    ends = dict.fromkeys(_number(end(verdict.values.values())) for end in (min, max))
    return "-".join(ends) + _unit(verdict.target)


def _unit(target: Target) -> str:
    return "" if target.rivals else f" {target.unit}"


def _goal(target: Target) -> str:
    return "" if target.goal is None else f"{'mean ' * target.by_mean}{_number(target.goal)}{_unit(target)}"


def _markdown(rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]).replace("|  |", "| |").replace("|  |", "| |")


def target_table(report: Report) -> str:
    """In Markdown."""
    columns = [judge(report, level) for level in report["instructions"]]
    if report["device"] == "cuda":
        rows = [["Work", "Rival", "Target", "Geometric mean", "Range", "Cases", "Verdict"]]
        for verdict in columns[0]:
            mean = _number(verdict.mean) + _unit(verdict.target) if verdict.values else ""
            cases = f"{len(verdict.values)} of {verdict.planned}" if verdict.planned else ""
            target = verdict.target
            rows.append(
                [target.title, " or ".join(target.rivals), _goal(target), mean, _range(verdict), cases, verdict.word]
            )
        return _markdown(rows)
    rows = [["Work", "Rival", "At most", *(LEVEL_NAMES.get(level, level) for level in report["instructions"])]]
    for target, *verdicts in zip(TARGETS["cpu"], *columns, strict=True):
        cells = [", ".join(filter(None, [_range(verdict), verdict.word])) for verdict in verdicts]
        rows.append([target.title, " or ".join(target.rivals), _goal(target), *cells])
    return _markdown(rows)


def shortfalls(report: Report) -> Iterator[str]:
    """The worst cases of each target that is short."""
    for level in report["instructions"]:
        for verdict in judge(report, level):
            for name in verdict.worst_first[: min(verdict.misses, MOST_SHORTFALLS)]:
                target, where = verdict.target, label({"case": name, "instructions": level})
                against = f" against {' or '.join(target.rivals)}" * bool(target.rivals)
                yield f"Short: {where}: {_number(verdict.values[name])}{_unit(target)}{against}; target {_goal(target)}"
