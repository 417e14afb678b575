"""Time each tile and cluster of a GEMM, then stages and raster widths, to show what the cost model loses."""

from collections.abc import Iterator
from typing import Any

from mixprec import _native

from .cases import gemms
from .cases.products import Product
from .harness import Result, Sampler, checked, interleave, short, summarise
from .harness.accuracy import bits
from .harness.gpu import Gpu

Plan = dict[str, Any]
RASTER_WIDTHS = (1, 2, 4, 8, 16, 32, 1024)  # In cluster tiles.


def _name(plan: Plan) -> str:
    return f"{gemms.plan_name(plan)} s{plan['stages']} r{plan['raster_width']}"


def _variants(plan: Plan, columns: int) -> Iterator[Plan]:
    """The plans that differ from this one in their stages or in their raster width."""
    for stages in range(plan["min_stages"], plan["stages"]):
        yield {**plan, "stages": stages}
    cluster_tiles_n = -(-columns // (plan["tile"][1] * plan["cluster"][1]))
    for width in sorted({min(width, cluster_tiles_n) for width in RASTER_WIDTHS} - {plan["raster_width"]}):
        yield {**plan, "raster_width": width}


class Trials:
    """One product under forced plans. Each must give the bits of the unforced call, which is held to float64."""

    def __init__(self, gpu: Gpu, gemm: gemms.Gemm) -> None:
        product = Product(gpu, gemm)
        self._gpu, self._case = gpu, product.case()
        checked(self._case, self._case.ours)
        self._result = bits(product.sets[0].y)
        self._expected = self._result.copy()
        self._samplers: dict[str, Sampler] = {}

    def _sampler(self, plan: Plan) -> Sampler:
        """A graph keeps the plan that was forced while it was captured."""
        _native.force_gemm_plan(plan["kernel"], plan["cluster"], plan["stages"], plan["raster_width"])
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
        """Time the plans in interleaved rounds, and return them in the order given."""
        for plan in plans:
            if _name(plan) not in self._samplers:
                self._samplers[_name(plan)] = self._sampler(plan)
        samples = interleave({_name(plan): self._samplers[_name(plan)] for plan in plans}, rounds)
        return [{**plan, "seconds": summarise(samples[_name(plan)])["seconds"]} for plan in plans]


def _fastest(plans: list[Plan]) -> Plan:
    return min(plans, key=lambda plan: plan["seconds"])


def sweep(gpu: Gpu, gemm: gemms.Gemm, rounds: int) -> Result:
    trials = Trials(gpu, gemm)
    tiles = trials.timed(gemms.plans(gemm, gpu.capability, gpu.sms), rounds)
    choice, best_tile = tiles[0], _fastest(tiles)
    settings = trials.timed([best_tile, *_variants(best_tile, gemm.n)], rounds)
    # The minimum of many noisy times is biased low, so the loss is computed from new samples.
    choice, fastest = trials.timed([choice, _fastest(settings)], 2 * rounds)

    def kept(plan: Plan) -> Plan:
        return {
            "plan": _name(plan),
            **{key: plan[key] for key in ("kernel", "cluster", "stages", "raster_width", "seconds")},
        }

    return {
        "choice": kept(choice),
        "fastest": kept(fastest),
        "loss": short(max(0, 1 - fastest["seconds"] / choice["seconds"])),
        "tiles": [{**kept(plan), "model_clocks": round(plan["clocks"])} for plan in tiles],
        "settings": list(map(kept, settings)),
    }
