"""A sweep as the rows of tables."""

import collections
import statistics
from collections.abc import Iterator

from ..harness import Result
from .records import Report

Rows = list[list[str]]


def _products(results: list[Result]) -> Rows:
    rows = [["Product", "Choice", "ms", "Fastest", "ms", "Loss"]]
    for result in results:
        choice, fastest = (
            [result[key]["plan"], f"{result[key]['seconds'] * 1e3:.4g}"] for key in ("choice", "fastest")
        )
        rows.append([result["case"], *choice, *fastest, f"{result['loss']:.1%}"])
    return rows


def _losses(results: list[Result], suite: dict[str, list[str]]) -> Rows:
    losses = collections.defaultdict(list)
    for result in results:
        for tag in ("all", *suite[result["case"]]):
            losses[tag].append(result["loss"])
    rows = [[tag, str(len(each)), f"{statistics.mean(each):.1%}", f"{max(each):.1%}"] for tag, each in losses.items()]
    return [["Speed lost", "Products", "Mean", "Worst"], *rows]


def _tiles(results: list[Result]) -> Rows:
    chosen, won = (collections.Counter(r[key]["plan"].split()[0] for r in results) for key in ("choice", "fastest"))
    rows = [[tile, str(chosen[tile]), str(won[tile])] for tile, _ in (chosen + won).most_common()]
    return [["Tile/cluster", "Chosen", "Fastest"], *rows]


def _settings(results: list[Result]) -> Rows:
    speeds = collections.defaultdict(list)
    for plain, *variants in (result["settings"] for result in results):
        for variant in variants:
            if variant["stages"] != plain["stages"]:
                change = f"{variant['stages']} stages"
            else:
                change = (
                    "a wider raster group"
                    if variant["raster_width"] > plain["raster_width"]
                    else "a narrower raster group"
                )
            speeds[change].append(plain["seconds"] / variant["seconds"])
    rows = [["Speed of the fastest tile", "Trials", "Mean", "Best"]]
    for change, each in sorted(speeds.items(), key=lambda item: (len(item[0]), item[0])):
        rows.append([f"with {change}", str(len(each)), f"{statistics.geometric_mean(each):.3f}", f"{max(each):.3f}"])
    return rows


def summary(report: Report) -> Iterator[Rows]:
    """Each product, the loss by kind of product, how often each tile is chosen and wins, and what settings change."""
    if results := [result for result in report["results"] if "failed" not in result]:
        yield from (_products(results), _losses(results, report["suite"]), _tiles(results), _settings(results))
