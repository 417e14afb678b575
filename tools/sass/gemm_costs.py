"""What a GEMM's main loop asks of an SM for one stage, as a table, and that table's comparison with the docs'."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from listing import Listing, count

DOCS = Path(__file__).parents[2] / "docs/internals/gemm-kernels.md"
SUMS = ("chained", "promoted", "row-scaled", "fully-scaled")
MMA_CLOCKS = {"sm_80": 2, "sm_89": 4}  # Of a whole SM, for 16 x 8 outputs and 32 bytes of K.
SPARE_INSTRUCTIONS = 1.05  # For another version of ptxas.

Kernel = dict[str, Any]


class Cost(NamedTuple):
    tensor_clocks: float
    instructions: float  # Issued by each of the four schedulers.
    shared_clocks: float  # Bytes, over the 128 that move in a clock.


def stages_in(loop: Listing, kernel: Kernel) -> int:
    """Of a Hopper loop."""
    slabs: int = kernel["tile"][0] // kernel["split"][0] // 64
    return count(loop, "[HQ]GMMA") // (4 * slabs)


def cost_of(loop: Listing, kernel: Kernel, arch: str) -> Cost:
    (rows, columns), (down, across) = kernel["tile"], kernel["split"]
    # The dummy loads that ptxas puts ahead of cp.async never run.
    lane_bytes = sum(
        count(loop, opcode) * size for opcode, size in {"LDS R[0-9]": 4, "LDS.64": 8, "LDS.128": 16, "LDSM": 16}.items()
    )
    shared = (rows + columns) * kernel["row_bytes"]
    if arch == "sm_90a":
        share = down / stages_in(loop, kernel)
        widths = [int(found[1]) for _, text in loop if (found := re.match(r"[HQ]GMMA\.64x(\d+)x", text))]
        shared += share * (128 * lane_bytes + sum(32 * (64 + width) for width in widths))
        return Cost(share * sum(widths) / 2, share * len(loop), shared / 128)
    warps = down * across
    shared += warps * 32 * lane_bytes
    return Cost(warps * count(loop, "[HQ]MMA") * MMA_CLOCKS[arch], len(loop) * max(warps / 4, 1), shared / 128)


def table(costs: list[tuple[str, Kernel, Cost]]) -> str:
    """A row for each architecture and tile, and a column for each way of summing."""
    rows: dict[tuple[str, tuple[int, int], float], dict[str, str]] = {}
    for arch, kernel, cost in costs:
        cells = rows.setdefault((arch, kernel["tile"], cost.tensor_clocks), {})
        cells[kernel["sums"]] = f"{cost.instructions:.0f} / {cost.shared_clocks:.0f}"
    lines = [["Code", "Tile", "Tensor clocks", *SUMS], ["---"] * (3 + len(SUMS))]
    for (arch, tile, clocks), cells in sorted(rows.items(), reverse=True):
        lines.append([arch, "{}x{}".format(*tile), f"{clocks:.0f}", *(cells.get(sums, "") for sums in SUMS)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cells_of(text: str) -> dict[str, list[int]]:
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| sm_")]
    return {
        f"{arch} {sums} {tile} in {clocks} clocks": list(map(int, cell.split("/")))
        for arch, tile, clocks, *cells in rows
        for sums, cell in zip(SUMS, cells, strict=True)
        if cell
    }


def regressions(measured: str) -> Iterator[str]:
    found, recorded = cells_of(measured), cells_of(DOCS.read_text())
    yield from (f"{name}: in only one of the build and {DOCS.name}" for name in sorted(found.keys() ^ recorded.keys()))
    for name in sorted(found.keys() & recorded.keys()):
        (instructions, shared), (most_instructions, most_shared) = found[name], recorded[name]
        if instructions > most_instructions * SPARE_INSTRUCTIONS or shared > most_shared:
            yield f"{name}: {instructions} / {shared}, up from {most_instructions} / {most_shared} in {DOCS.name}"
