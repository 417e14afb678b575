"""Draw a run: each case against its baselines or its target, and speed against size."""

import collections
import textwrap
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, LogLocator, NullLocator

from ..harness import COPY, CUBLAS, DEEPGEMM, GFLOAT, ML_DTYPES, NUMPY, OURS, TE, TORCH, TORCH_BF16, Result
from . import tables
from .records import Report
from .targets import Target, judge

PANELS_ACROSS = 4
COLOURS = {OURS: "#0072b2", CUBLAS: "#009e73", NUMPY: "#009e73", TORCH: "#e69f00", TORCH_BF16: "#f0e442"}
COLOURS |= {COPY: "#777777", DEEPGEMM: "#cc79a7", ML_DTYPES: "#cc79a7", GFLOAT: "#56b4e9", TE: "#56b4e9"}
MET, SHORT = COLOURS[OURS], "#d55e00"


def _margin(target: Target, value: float) -> float:
    """The ratio of a value to its goal, turned so that above 1 is better than the goal."""
    assert target.goal is not None
    return value / target.goal if target.more_is_better else target.goal / value


def _rows(report: Report) -> dict[str, list[float]]:
    rows: dict[str, list[float]] = collections.defaultdict(list)
    for isa in report["instructions"]:
        for verdict in judge(report, isa):
            target = verdict.target
            if target.goal is not None and target.unit != "MiB" and verdict.values:
                title = f"{target.title.replace('`', '')}  [{' or '.join(target.baselines) or target.unit}]"
                rows[title] += [_margin(target, value) for value in verdict.values.values()]
    return rows


def _draw_targets(axes: Any, rows: dict[str, list[float]]) -> None:
    for height, margins in enumerate(rows.values()):
        colours = [MET if margin >= 1 else SHORT for margin in margins]
        axes.scatter(margins, [height] * len(margins), c=colours, s=22, alpha=0.6, linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if high / low > 6 else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 7, 8, 9))
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    axes.set_xlabel("Our speed over what the target asks. A dot is a case; right of the line meets it.")
    axes.grid(alpha=0.25)


def _rate(result: Result, side: str) -> float:
    """The rate: in TFLOP/s for a product, and in GB/s for anything else."""
    return float((result["flops"] / 1e12 or result["bytes"] / 1e9) / result["sides"][side]["seconds"])


def _draw_bars(axes: Any, results: list[Result], unit: str) -> None:
    thickness = 0.8 / max(len(result["sides"]) for result in results)
    for side, colour in COLOURS.items():
        served = {row: result for row, result in enumerate(results) if side in result["sides"]}
        heights = [row - 0.4 + thickness * (list(each["sides"]).index(side) + 0.5) for row, each in served.items()]
        if served:
            bars = axes.barh(
                heights, [_rate(each, side) for each in served.values()], thickness, color=colour, label=side
            )
            axes.bar_label(bars, fmt="%.4g", fontsize=7, padding=2)
    axes.set_yticks(range(len(results)), list(map(tables.label, results)))
    axes.invert_yaxis()
    axes.set_xlabel(unit)
    axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _draw_curve(axes: Any, title: str, points: dict[int, Result]) -> None:
    sizes = sorted(points)
    is_product = bool(points[sizes[0]]["flops"])
    for side, colour in COLOURS.items():
        if served := [size for size in sizes if side in points[size]["sides"]]:
            rates = [_rate(points[size], side) for size in served]
            axes.plot(served, rates, "o-", color=colour, label=side, markersize=3, zorder=2 + (side == OURS))
    axes.set_xscale("log", base=2)
    ticks = [size for size in sizes if size.bit_count() == 1] or sizes
    axes.xaxis.set_major_locator(FixedLocator(ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticklabels(
        [str(size) if is_product else f"{size / 2**20:.2g}" if size < 2**20 else size >> 20 for size in ticks]
    )
    axes.set_xlabel("M = N = K" if is_product else "MiB")
    axes.set_ylabel("TFLOP/s" if is_product else "GB/s")
    axes.set_ylim(bottom=0)
    axes.set_title(textwrap.fill(title, 34), fontsize=9)
    axes.grid(alpha=0.25)
    axes.legend(fontsize=7, frameon=False)


def _brief_figure(report: Report) -> Figure:
    """A bar for each candidate in each case."""
    timed = [result for result in report["results"] if "failed" not in result]
    panels = {"TFLOP/s": [r for r in timed if r["flops"]], "GB/s": [r for r in timed if r["bytes"] and not r["flops"]]}
    heights = {unit: 0.8 + 0.5 * len(results) for unit, results in panels.items() if results}
    if not heights:
        raise ValueError("no case has a speed to draw")
    figure = Figure((13, sum(heights.values()) + 0.5), layout="constrained")
    grid = figure.add_gridspec(len(heights), height_ratios=list(heights.values()))
    for index, unit in enumerate(heights):
        _draw_bars(figure.add_subplot(grid[index]), panels[unit], unit)
    return figure


def _whole_figure(report: Report) -> Figure:
    rows, curves = _rows(report), collections.defaultdict[str, dict[int, Result]](dict)
    for result in report["results"]:
        if result.get("curve"):
            title, size = result["curve"]
            curves[title][size] = result
    down = -(-len(curves) // PANELS_ACROSS)
    heights = [1.2 + 0.25 * len(rows), 0.01 + 2.6 * down]
    figure = Figure((13, sum(heights) + 0.5), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=heights)
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    _draw_targets(top.add_subplot(), rows)
    for index, (title, points) in enumerate(curves.items()):
        _draw_curve(bottom.add_subplot(down, PANELS_ACROSS, index + 1), title, points)
    return figure


def draw(report: Report, path: Path) -> None:
    figure = _brief_figure(report) if report.get("brief") else _whole_figure(report)
    caption = f"{tables.DRY_RUN} " * report["tiny"] + tables.machine_line(report["machine"])
    figure.suptitle(textwrap.fill(caption, 170), fontsize=9)
    figure.savefig(path, dpi=110)
