"""What a GEMM's main loop asks of an SM for one stage, as a table, and that table's comparison with the docs'."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from listing import Listing, count

DOCS = Path(__file__).parents[2] / "docs/internals/gemm-kernels.md"
ACCUM_MODES = ("chained", "promoted", "block-scaled-1d2d", "block-scaled-1d1d")
MMA_CLOCKS = {"sm_80": 2, "sm_89": 4}  # Of a whole SM, for 16 x 8 outputs and 32 bytes of K.
SPARE_INSTRUCTIONS = 1.05  # For another version of ptxas.

Kernel = dict[str, Any]


class Cost(NamedTuple):
    tensor_clocks: float
    instructions: float  # Issued by each of the four schedulers.
    smem_clocks: float  # Bytes, over the 128 that move in a clock.


def stages_in(loop: Listing, kernel: Kernel) -> int:
    """Of a Hopper loop."""
    subtiles: int = kernel["tile"][0] // kernel["atom_layout"][0] // 64
    return count(loop, "[HQ]GMMA") // (4 * subtiles)


def cost_of(loop: Listing, kernel: Kernel, arch: str) -> Cost:
    (rows, columns), (atoms_m, atoms_n) = kernel["tile"], kernel["atom_layout"]
    # The dummy loads that ptxas puts ahead of cp.async never run.
    lane_bytes = sum(
        count(loop, opcode) * size for opcode, size in {"LDS R[0-9]": 4, "LDS.64": 8, "LDS.128": 16, "LDSM": 16}.items()
    )
    smem = (rows + columns) * kernel["tile_k_bytes"]
    if arch == "sm_90a":
        share = atoms_m / stages_in(loop, kernel)
        widths = [int(found[1]) for _, text in loop if (found := re.match(r"[HQ]GMMA\.64x(\d+)x", text))]
        smem += share * (128 * lane_bytes + sum(32 * (64 + width) for width in widths))
        return Cost(share * sum(widths) / 2, share * len(loop), smem / 128)
    warps = atoms_m * atoms_n
    smem += warps * 32 * lane_bytes
    return Cost(warps * count(loop, "[HQ]MMA") * MMA_CLOCKS[arch], len(loop) * max(warps / 4, 1), smem / 128)


def table(costs: list[tuple[str, Kernel, Cost]]) -> str:
    """A row for each architecture and tile, and a column for each way of summing."""
    rows: dict[tuple[str, tuple[int, int], float], dict[str, str]] = {}
    for arch, kernel, cost in costs:
        cells = rows.setdefault((arch, kernel["tile"], cost.tensor_clocks), {})
        cells[kernel["accum_mode"]] = f"{cost.instructions:.0f} / {cost.smem_clocks:.0f}"
    lines = [["Code", "Tile", "Tensor clocks", *ACCUM_MODES], ["---"] * (3 + len(ACCUM_MODES))]
    for (arch, tile, clocks), cells in sorted(rows.items(), reverse=True):
        lines.append([arch, "{}x{}".format(*tile), f"{clocks:.0f}", *(cells.get(mode, "") for mode in ACCUM_MODES)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cells_of(text: str) -> dict[str, list[int]]:
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| sm_")]
    return {
        f"{arch} {mode} {tile} in {clocks} clocks": list(map(int, cell.split("/")))
        for arch, tile, clocks, *cells in rows
        for mode, cell in zip(ACCUM_MODES, cells, strict=True)
        if cell
    }


def regressions(measured: str) -> Iterator[str]:
    found, recorded = cells_of(measured), cells_of(DOCS.read_text())
    yield from (f"{name}: in only one of the build and {DOCS.name}" for name in sorted(found.keys() ^ recorded.keys()))
    for name in sorted(found.keys() & recorded.keys()):
        (instructions, smem), (most_instructions, most_smem) = found[name], recorded[name]
        if instructions > most_instructions * SPARE_INSTRUCTIONS or smem > most_smem:
            yield f"{name}: {instructions} / {smem}, up from {most_instructions} / {most_smem} in {DOCS.name}"
