"""Time each tile and cluster on each GPU product, then stages and bands, to show what the cost model's choice loses."""

from __future__ import annotations

import argparse
import collections
import statistics
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import driver
import gemms
from accuracy import bits
from harness import Sampler, checked, interleave, short, summarise
from isolation import Setting
from mixprec import _native
from targets import Result

if TYPE_CHECKING:
    from gpu import Gpu

Plan = dict[str, Any]
HEADING = f"{'product':<46}{'choice':<24}{'ms':>9}  {'fastest':<24}{'ms':>9}{'loss':>8}"


def _name(plan: Plan) -> str:
    return f"{gemms.plan_name(plan)} s{plan['stages']} b{plan['band']}"


def _variants(plan: Plan, columns: int, bands: list[int]) -> Iterator[Plan]:
    """Those that differ from the plan in one setting. Only Hopper's kernels can use fewer stages."""
    for stages in range(2, plan["stages"]) if plan["family"] == "sm90" else ():
        yield {**plan, "stages": stages}
    across = -(-columns // (plan["tile"][1] * plan["cluster"][1]))
    for band in sorted({min(band, across) for band in bands} - {plan["band"]}):
        yield {**plan, "band": band}


class Trials:
    """One product under forced plans. Each must give the bits of the unforced call, which is held to float64."""

    def __init__(self, gpu: Gpu, gemm: gemms.Gemm) -> None:
        from gpu_products import Product

        product = Product(gpu, gemm)
        self._gpu, self._case = gpu, product.case()
        checked(self._case, self._case.ours)
        self._result = bits(product.sets[0].y)
        self._expected = self._result.copy()
        self._samplers: dict[str, Sampler] = {}

    def _sampler(self, plan: Plan) -> Sampler:
        """A graph keeps the plan that was forced while it was captured."""
        _native.force_gemm_plan(plan["kernel"], plan["cluster"], plan["stages"], plan["band"])
        try:
            self._case.reset()
            self._case.ours.runs[0]()
            if not (self._result == self._expected).all():
                raise AssertionError("its bits differ from those of the cost model's choice")
            return self._gpu.sampler(self._case.ours, brief=True)
        except (AssertionError, RuntimeError) as error:
            raise RuntimeError(f"{_name(plan)}: {error}") from error
        finally:
            _native.force_gemm_plan(None)

    def timed(self, plans: list[Plan], rounds: int) -> list[Plan]:
        """In turns, and in the order given."""
        for plan in plans:
            if _name(plan) not in self._samplers:
                self._samplers[_name(plan)] = self._sampler(plan)
        samples = interleave({_name(plan): self._samplers[_name(plan)] for plan in plans}, rounds)
        return [{**plan, "seconds": summarise(samples[_name(plan)])["seconds"]} for plan in plans]


def _products(gpu: Any) -> dict[str, gemms.Listed]:
    return {listed.gemm.name: listed for listed in gemms.suite(gpu.tiny)}


def _listing(gpu: Any) -> driver.Listing:
    return {name: (listed.tags, listed.quick) for name, listed in _products(gpu).items()}


def _fastest(plans: list[Plan]) -> Plan:
    return min(plans, key=lambda plan: plan["seconds"])


def _sweep(gpu: Gpu, name: str, bands: list[int], rounds: int) -> Result:
    gemm = _products(gpu)[name].gemm
    trials = Trials(gpu, gemm)
    tiles = trials.timed(gemms.plans(gemm, gpu.capability, gpu.sms), rounds)
    choice, best_tile = tiles[0], _fastest(tiles)
    settings = trials.timed([best_tile, *_variants(best_tile, gemm.n, bands)], rounds)
    # The least of many noisy times is too low, so the loss comes from fresh ones.
    choice, fastest = trials.timed([choice, _fastest(settings)], 2 * rounds)

    def kept(plan: Plan) -> Plan:
        return {"plan": _name(plan), **{key: plan[key] for key in ("kernel", "cluster", "stages", "band", "seconds")}}

    return {
        "choice": kept(choice),
        "fastest": kept(fastest),
        "loss": short(max(0, 1 - fastest["seconds"] / choice["seconds"])),
        "tiles": [{**kept(plan), "model_clocks": round(plan["clocks"])} for plan in tiles],
        "settings": list(map(kept, settings)),
    }


def _row(result: Result) -> str:
    if "failed" in result:
        return f"{result['case']:<46}FAILED: {result['failed']}"
    sides = "  ".join(f"{result[key]['plan']:<24}{result[key]['seconds'] * 1e3:>9.4g}" for key in ("choice", "fastest"))
    return f"{result['case']:<46}{sides}{result['loss']:>8.1%}"


def summary(results: list[Result], suite: dict[str, list[str]]) -> Iterator[str]:
    """The loss by kind of product, how often each tile is chosen and is fastest, and what the settings change."""
    losses = collections.defaultdict(list)
    for result in results:
        for tag in ("all", *suite[result["case"]]):
            losses[tag].append(result["loss"])
    yield f"\n{'speed lost':<24}{'products':>9}{'mean':>8}{'worst':>8}"
    for tag, values in losses.items():
        yield f"{tag:<24}{len(values):>9}{statistics.mean(values):>8.1%}{max(values):>8.1%}"

    chosen, won = (collections.Counter(r[key]["plan"].split()[0] for r in results) for key in ("choice", "fastest"))
    yield f"\n{'tile/cluster':<24}{'chosen':>9}{'fastest':>8}"
    for tile, _ in (chosen + won).most_common():
        yield f"{tile:<24}{chosen[tile]:>9}{won[tile]:>8}"

    speeds = collections.defaultdict(list)
    for plain, *variants in (result["settings"] for result in results):
        for variant in variants:
            if variant["stages"] != plain["stages"]:
                change = f"{variant['stages']} stages"
            else:
                change = "a wider band" if variant["band"] > plain["band"] else "a narrower band"
            speeds[change].append(plain["seconds"] / variant["seconds"])
    yield f"\n{'speed of the fastest tile':<26}{'trials':>7}{'mean':>8}{'best':>8}"
    for change, values in sorted(speeds.items(), key=lambda item: (len(item[0]), item[0])):
        yield f"{'with ' + change:<26}{len(values):>7}{statistics.geometric_mean(values):>8.3f}{max(values):>8.3f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    driver.add_options(parser, rounds=3)
    parser.add_argument(
        "--bands", nargs="+", type=int, default=[1, 2, 4, 8, 16, 32, 1024], metavar="WIDTH", help="in clusters of tiles"
    )
    options = parser.parse_args()
    if min(options.bands) < 1:
        parser.error("--bands must be 1 or more")
    run = driver.Run(parser, options, Setting("cuda", options.tiny, cublas=False), _listing)
    run.each(
        HEADING, lambda name: [{"case": name, **run.child.call(_sweep, name, options.bands, options.rounds)}], _row
    )
    sound = [result for result in run.report["results"] if "failed" not in result]
    failures = len(run.report["results"]) - len(sound)
    print(*summary(sound, run.report["suite"]), sep="\n")
    print(f"\n{len(sound)} products in {run.seconds:.0f} s, and {failures} that failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
