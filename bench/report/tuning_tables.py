"""A tuning run as the rows of tables."""

import collections
import statistics
from collections.abc import Iterator

from ..harness import Result
from .records import Report

Rows = list[list[str]]


def _model_and_winner(result: Result) -> tuple[Result, Result]:
    last = result["phases"][-1]
    return last["candidates"][0], last["candidates"][last["winner"]]


def _products(results: list[Result]) -> Rows:
    rows = [["Product", "Model's plan", "ms", "Tuned plan", "ms", "TFLOP/s", "Speedup"]]
    for result in results:
        model, winner = _model_and_winner(result)
        plans = [cell for each in (model, winner) for cell in (each["name"], f"{each['seconds'] * 1e3:.4g}")]
        rate, speedup = result["flops"] / winner["seconds"] / 1e12, result["phases"][-1]["speedup"]
        rows.append([result["case"], *plans, f"{rate:.0f}", f"{speedup:.3f}"])
    return rows


def _speedups(results: list[Result], suite: dict[str, list[str]]) -> Rows:
    speedups = collections.defaultdict(list)
    for result in results:
        for tag in ("all", *suite[result["case"]]):
            speedups[tag].append(result["phases"][-1]["speedup"])
    rows = [["Speedup", "Products", "Changed", "Mean", "Best"]]
    for tag, each in speedups.items():
        changed = sum(speedup > 1 for speedup in each)
        rows.append([tag, str(len(each)), str(changed), f"{statistics.geometric_mean(each):.3f}", f"{max(each):.3f}"])
    return rows


def _kernels(results: list[Result]) -> Rows:
    chosen, won = (
        collections.Counter(each["plan"]["kernel"] for each in side)
        for side in zip(*map(_model_and_winner, results), strict=True)
    )
    rows = [[kernel, str(chosen[kernel]), str(won[kernel])] for kernel, _ in (chosen + won).most_common()]
    return [["Kernel", "Model's plan", "Tuned plan"], *rows]


def summary(report: Report) -> Iterator[Rows]:
    """Each product, the speedup by kind of product, and how often each kernel is chosen before and after tuning."""
    if results := [result for result in report["results"] if "failed" not in result]:
        yield from (_products(results), _speedups(results, report["suite"]), _kernels(results))
