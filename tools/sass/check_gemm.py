"""Read the installed extension's GEMMs, print what their main loops cost, and fail on what is known to cost speed.

A clean listing rules out those losses. It does not prove that a kernel is fast.
"""

import re
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gemm_costs import Cost, Kernel, cost_of, regressions, stages_in, table
from listing import Listing, count, cuobjdump, output_of, parse

from mixprec import _native

FAMILIES = {"sm_80": "sm80", "sm_89": "sm80", "sm_90a": "sm90"}
KERNEL = r"\S*_gemm_kernelILi(\d+)E"
BANNED_IN_LOOPS = ("MEMBAR", "CCTL", r"LDG\b", "CALL", "MUFU", "I2F")


def assembled(ptx: Path) -> tuple[str, str, str]:
    """The architecture, ptxas's messages and the SASS, from embedded PTX assembled again."""
    arch, cubin = ptx.suffixes[-2][1:], ptx.with_suffix(".cubin")
    log = output_of("nvcc", "-cubin", f"-arch={arch}", "--fmad=false", "-Xptxas=-v", "-o", cubin, ptx)
    return arch, log, cuobjdump("-sass", cubin)


def loops_around(listing: Listing, pattern: str) -> list[Listing]:
    """The shortest backward branch around each instruction that matches."""
    branches = [(int(text.split()[-1], 16), address) for address, text in listing if text.startswith("BRA")]
    spans = {
        min(((start, end) for start, end in branches if start <= at <= end), key=lambda span: span[1] - span[0])
        for at, text in listing
        if re.match(pattern, text)
    }
    return [[line for line in listing if start <= line[0] <= end] for start, end in sorted(spans)]


def banned(loop: Listing, name: str, *others: str) -> Iterator[str]:
    # ptxas leaves some long loops by a "call" to the instruction after them, which never returns.
    loop = [line for line in loop if line[1] != f"CALL.REL.NOINC {loop[-1][0] + 16:#x}"]
    return (f"{opcode} in {name}" for opcode in (*BANNED_IN_LOOPS, *others) if count(loop, opcode))


def promotion_faults(loop: Listing, kernel: Kernel, accumulators: int) -> Iterator[str]:
    additions = count(loop, "FFMA|FADD")
    if additions != (0 if kernel["accum_mode"] == "chained" else accumulators):
        yield f"{additions} additions promote {accumulators} accumulators"
    if count(loop, "FMUL") > {"block-scaled-1d1d": accumulators, "block-scaled-1d2d": 6}.get(kernel["accum_mode"], 0):
        yield "the main loop multiplies more scales than it needs"


def in_order(loop: Listing, letters: dict[str, str]) -> str:
    """A letter for each instruction that matches."""
    return "".join(next((v for k, v in letters.items() if re.match(k, text)), "") for _, text in loop)


def sm90_faults(listing: Listing, kernel: Kernel) -> Iterator[str]:
    needed = ["UTMALDG.5D.MULTICAST", "F2FP", "STSM", "UTMASTG"]
    needed += ["USETMAXREG.TRY_ALLOC", "USETMAXREG.DEALLOC"] * (kernel["threads"] == 384)
    yield from (f"no {opcode}" for opcode in needed if not count(listing, opcode))
    if count(listing, "MEMBAR.*GPU"):
        yield "a GPU-wide memory barrier"
    for loop in loops_around(listing, "UTMALDG|LDGSTS"):
        yield from banned(loop, "a producer's loop", "BAR")

    loops = loops_around(listing, "[HQ]GMMA")
    # A lone consumer that promotes has a second loop, which takes several stages at once.
    if len(loops) != (13 if kernel["accum_mode"] == "chained" else 4 if kernel["threads"] == 384 else 8):
        yield f"{len(loops)} main loops"
    for loop in loops:
        yield from banned(loop, "a main loop", "BAR")
        letters = {"WARPGROUP.ARRIVE": "a", "[HQ]GMMA.*gsb0": "L", "[HQ]GMMA": "m", "WARPGROUP.DEPBAR": "w"}
        pipeline = in_order(loop, letters)
        stages = stages_in(loop, kernel)
        if not re.fullmatch("(am{3,}Lw)+" if stages == 1 else "ammmL" * stages + "w" * stages, pipeline):
            yield f"the wgmma run is serialised: {pipeline}"
        if count(loop, "[HQ]GMMA") != count(loop, rf"[HQ]GMMA.64x{kernel['tile'][1]}x"):
            yield "a wgmma is narrower than the tile"
        yield from promotion_faults(loop, kernel, kernel["tile"][1] // 2 * pipeline.count("a"))
        if count(loop, "R2UR") > 2 or count(loop, "MOV|IMAD.MOV") > 8:
            yield "a main loop moves descriptors or accumulators between registers"
        if stages == 1 and "s" in (order := in_order(loop, {**letters, "LDS": "s"})).split("L")[0]:
            yield f"reading scales holds up a wgmma run: {order}"
        if (overhead := len(loop) - count(loop, "FFMA|FADD|FMUL|LDS|[HQ]GMMA")) > 64 * stages:
            yield f"a main loop has {overhead} other instructions"


def sm80_faults(listing: Listing, kernel: Kernel, has_fp8: bool) -> Iterator[str]:
    (rows, columns), (warps_m, warps_n), steps = kernel["tile"], kernel["atom_layout"], kernel["tile_k_bytes"] // 32
    rows, columns = rows // warps_m, columns // warps_n
    expected = {
        "[HQ]MMA": steps * rows * columns // 128,
        "LDSM": steps * (rows + columns) // 16,
        "BAR": 1,
        r"LDGSTS\S*\.128 ": sum(kernel["tile"]) * kernel["tile_k_bytes"] // (16 * kernel["threads"]),
    }
    loops = loops_around(listing, "[HQ]MMA")
    if len(loops) != (9 + 4 * has_fp8 if kernel["accum_mode"] == "chained" else 4 if has_fp8 else 1):
        yield f"{len(loops)} main loops"
    for loop in loops:
        yield from banned(loop, "a main loop")
        yield from promotion_faults(loop, kernel, rows * columns // 32)
        for opcode, wanted in expected.items():
            if count(loop, opcode) != wanted:
                yield f"a main loop has {count(loop, opcode)} of {opcode}, not {wanted}"
        if count(loop, "MOV|IMAD.MOV") > 32:
            yield "a main loop moves accumulators between registers"


def kernel_faults(arch: str, kernel: Kernel, messages: str, listing: Listing) -> Iterator[str]:
    if " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" not in messages or count(listing, "LDL|STL"):
        yield "local memory is used"
    if kernel["threads"] == 384 and "Used 168 registers" not in messages:
        yield "it does not start with 168 registers"
    yield from sm90_faults(listing, kernel) if arch == "sm_90a" else sm80_faults(listing, kernel, arch == "sm_89")


def dearest_loop(arch: str, kernel: Kernel, listing: Listing) -> Cost:
    """Among those for each type and layout, leaving out any that only finishes off another's stages."""
    loops = loops_around(listing, "[HQ]G?MMA")
    most = max(count(loop, "[HQ]G?MMA") for loop in loops)
    return max(cost_of(loop, kernel, arch) for loop in loops if count(loop, "[HQ]G?MMA") == most)


def by_kernel(text: str, separator: str) -> dict[int, str]:
    return {int(found[1]): part for part in text.split(separator) if (found := re.match(KERNEL, part))}


def main() -> None:
    kernels, faults, checked, costs = _native.gemm_kernels(), [], set(), []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        cuobjdump("-xptx", "all", _native.__file__, cwd=folder)
        for arch, log, sass in pool.map(
            assembled, [p for p in Path(folder).iterdir() if "_gemm_kernel" in p.read_text()]
        ):
            faults += [line for line in log.splitlines() if "(C75" in line]
            messages = by_kernel(log, "Compiling entry function '")
            for index, text in by_kernel(sass, "Function : ").items():
                listing, _ = parse(text)
                costs.append((arch, kernels[index], dearest_loop(arch, kernels[index], listing)))
                found = dict.fromkeys(kernel_faults(arch, kernels[index], messages[index], listing))
                faults += [f"{arch}, kernel {index}: {fault}" for fault in found]
                checked.add((arch, index))
    wanted = {(arch, each["kernel"]) for arch in FAMILIES for each in kernels if each["family"] == FAMILIES[arch]}
    faults += [f"{arch}, kernel {index}: not found" for arch, index in sorted(wanted - checked)]
    print(measured := table(costs))
    faults += regressions(measured)
    if faults:
        sys.exit("\n".join(faults))
    print(f"The SASS of all {len(kernels)} GEMM kernels is clean.")


if __name__ == "__main__":
    main()
