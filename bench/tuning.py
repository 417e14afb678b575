"""Run one GEMM through the library's own tuner, which saves the winner, and keep every candidate's time."""

from mixprec import _native
from mixprec._tuning import results

from .cases import gemms
from .cases.products import Product
from .harness import Result, short
from .harness.gpu import Gpu

TILES = 18  # This is more than `autotune` tries, so that the cost model can be fitted to the times.


def tune(gpu: Gpu, gemm: gemms.Gemm, samples: int) -> Result:
    (call,) = Product(gpu, gemm, rotates=False, checks=False).ours().runs
    _native.clear_tuned_plans()  # A product that is in the table would not be tried again.
    _native.begin_tuning(TILES, samples)
    try:
        for _ in range(_native.TUNING_PHASES):
            call()
            gpu.stream.synchronize()
    finally:
        phases = _native.end_tuning()
    results.save(phases)
    for phase in phases:
        phase["speedup"] = short(phase["speedup"])
        for candidate in phase["candidates"]:
            candidate |= {"name": gemms.full_plan_name(candidate["plan"]), "seconds": short(candidate["seconds"])}
    faults = results.wrong_bits(phases)
    return {"flops": gemm.flops, "phases": phases, **({"failed": "; ".join(faults)} if faults else {})}
