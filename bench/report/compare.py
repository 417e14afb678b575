"""Compare two runs: our speed in the new one over that in the old, and the same for the baselines."""

import statistics
from collections.abc import Iterable, Iterator

from ..harness import OURS
from .records import Report
from .tables import label

LEAST_NOISE = 0.01


def require_comparable(old: Report, new: Report, cases: Iterable[str]) -> None:
    """`cases` are those that the new run has, or will have."""
    if (old["device"], old["tiny"]) != (new["device"], new["tiny"]):
        raise ValueError("the runs differ in --device or --tiny, and so have no case in common")
    if {result["case"] for result in old["results"]}.isdisjoint(cases):
        raise ValueError("the runs have no case in common; pass the shapes and filters of the run that --against names")


def comparison(old: Report, new: Report) -> Iterator[str]:
    """The baselines' column shows whether the machine itself changed."""
    for key in {**old["machine"], **new["machine"]}:
        if (before := old["machine"].get(key)) != (after := new["machine"].get(key)):
            yield f"{key}: {before} -> {after}"
    olds, news = ({label(result): result for result in report["results"]} for report in (old, new))
    yield f"{'case':<70}{'old ms':>9}{'new ms':>9}{'speed':>8}{'baselines':>8}"
    gains = []
    for name in (name for name in olds if name in news):
        if failed := [age for age, results in (("old", olds), ("new", news)) if "failed" in results[name]]:
            yield f"{name:<70}FAILED in the {' and the '.join(failed)} run"
            continue
        before, after = olds[name]["sides"], news[name]["sides"]
        speeds = {side: before[side]["seconds"] / after[side]["seconds"] for side in before if side in after}
        gains.append(gain := speeds.pop(OURS))
        drift = f"{statistics.geometric_mean(speeds.values()):.3f}" if speeds else ""
        noise = max(before[OURS]["spread"] + after[OURS]["spread"], LEAST_NOISE)
        mark = "  faster" if gain > 1 + noise else "  SLOWER" if 1 / gain > 1 + noise else ""
        times = "".join(f"{sides[OURS]['seconds'] * 1e3:>9.4g}" for sides in (before, after))
        yield f"{name:<70}{times}{gain:>8.3f}{drift:>8}{mark}"
    if gains:
        yield f"Geometric mean of the speeds, over {len(gains)} cases: {statistics.geometric_mean(gains):.3f}"
    yield f"Cases in only the old run: {len(olds.keys() - news.keys())}; only the new: {len(news.keys() - olds.keys())}"
