"""The tuner on a made-up GPU, whose times and checksums the test chooses."""

import math
import random

from mixprec import _native
from mixprec._bench.cases import gemms
from mixprec._core import plan_tables

CARD = ("A card", 90, 132)
GEMM = gemms.Gemm("bf16", 4096, 4096, 4096)


def device_info(device):
    return CARD


def chosen(gemm=GEMM, device=0):
    return _native.chosen_gemm_plan(gemms.described(gemm, CARD[1]), *CARD[1:], device)


def listed(gemm=GEMM):
    """The cost model's plans, cheapest first, in the form that `chosen` gives."""
    keys = ("cluster", "stages", "raster_width", "balanced")
    return [{"kernel": plan["name"], **{key: plan[key] for key in keys}} for plan in gemms.plans(gemm, *CARD[1:])]


def call(timer, gemm=GEMM, checksum=lambda plan: 0, device=0):
    """What a call of this product does under `autotune`."""
    _native.tune_with_timer(gemms.described(gemm, CARD[1]), *CARD[1:], device, timer, checksum)


def favouring(winner):
    return lambda plan: 0.5 if plan == winner else 1.0


def untimed(plan):
    raise AssertionError(f"{plan} was tried")


def noisy(timer, seed):
    """The clock swings by 10% about every ten rounds, samples scatter by 0.5%, and one in 30 is interrupted."""
    rng = random.Random(seed)
    angle = rng.uniform(0, 7)

    def sample(plan):
        nonlocal angle
        angle += 0.06
        return timer(plan) * (1 + 0.05 * math.sin(angle)) * rng.gauss(1, 0.005) * (3 if rng.random() < 1 / 30 else 1)

    return sample


def restart():
    """Leave the planner as a new process would find it."""
    _native.clear_tuned_plans()
    plan_tables.load(0)
