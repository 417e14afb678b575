"""Count what a GEMM's mainloop asks of an SM for one stage, and compare the counts with baseline.json."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from listing import Listing, count

BASELINE = Path(__file__).with_name("baseline.json")
# The clocks that a whole SM needs for one mma.sync, which is 16 x 8 outputs and 32 bytes of K.
MMA_CLOCKS = {"sm_80": 2, "sm_89": 4}
# Another version of ptxas may need a few more instructions.
SPARE_INSTRUCTIONS = 1.05
# The bytes that each lane reads from smem. The dummy loads that ptxas puts before cp.async never run, and do not match.
LANE_BYTES = {"LDS R[0-9]": 4, "LDS.64": 8, "LDS.128": 16, "LDSM": 16}

Kernel = dict[str, Any]


class Cost(NamedTuple):
    """A mainloop keeps the tensor cores busy only if the last two counts are below the first."""

    tensor_clocks: int
    instructions: int  # The instructions that each of the SM's four schedulers issues.
    smem_clocks: int  # The bytes that pass through smem, divided by the 128 that move in one clock.


def mmas_in(steps: int, kernel: Kernel) -> int:
    """The MMAs that each output needs for some steps of 32 bytes. 3xTF32 has three for a high and a low step."""
    return steps * 3 // 2 if kernel["accum_mode"] == "3xtf32" else steps


def stages_in(loop: Listing, kernel: Kernel) -> int:
    """The number of stages that one iteration of a wgmma mainloop consumes."""
    subtiles: int = kernel["tile"][0] // kernel["atom_layout"][0] // 64
    return count(loop, "[HQ]GMMA") // (mmas_in(4, kernel) * subtiles)


def cost_of(loop: Listing, kernel: Kernel, target: str) -> Cost:
    (rows, columns), (atoms_m, atoms_n) = kernel["tile"], kernel["atom_layout"]
    lane_bytes = sum(count(loop, opcode) * size for opcode, size in LANE_BYTES.items())
    smem_bytes = (rows + columns) * kernel["tile_k_bytes"]
    if kernel["family"] == "sm90":
        iterations = atoms_m / stages_in(loop, kernel)  # For one stage, over all the warpgroups that share it.
        widths = [int(found[1]) for _, text in loop if (found := re.match(r"[HQ]GMMA\.64x(\d+)x", text))]
        smem_bytes += iterations * (128 * lane_bytes + sum(32 * (64 + width) for width in widths))
        tensor_clocks, instructions = iterations * sum(widths) / 2, iterations * len(loop)
    else:
        warps = atoms_m * atoms_n
        smem_bytes += warps * 32 * lane_bytes
        tensor_clocks, instructions = warps * count(loop, "[HQ]MMA") * MMA_CLOCKS[target], len(loop) * max(warps / 4, 1)
    return Cost(round(tensor_clocks), round(instructions), round(smem_bytes / 128))


def as_json(costs: dict[str, Cost]) -> str:
    """The text of baseline.json, with one line for each kernel so that a diff is easy to read."""
    lines = (f"  {json.dumps(name)}: {json.dumps(cost._asdict())}" for name, cost in sorted(costs.items()))
    return "{\n" + ",\n".join(lines) + "\n}\n"


def regressions(costs: dict[str, Cost]) -> Iterator[str]:
    baseline = {name: Cost(**fields) for name, fields in json.loads(BASELINE.read_text()).items()}
    for name in sorted(costs.keys() ^ baseline.keys()):
        yield f"{name}: in only one of the build and {BASELINE.name}"
    for name in sorted(costs.keys() & baseline.keys()):
        cost, limit = costs[name], baseline[name]
        if (
            cost.tensor_clocks != limit.tensor_clocks
            or cost.instructions > limit.instructions * SPARE_INSTRUCTIONS
            or cost.smem_clocks > limit.smem_clocks
        ):
            yield f"{name}: {cost}, where {BASELINE.name} has {limit}"
