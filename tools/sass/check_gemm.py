"""Check the SASS of the installed extension's GEMM kernels for what is known to cost speed.

It prints each kernel's mainloop costs, and fails if they have grown beyond baseline.json. After a deliberate change,
`--update` rewrites that file. A clean listing rules out the known losses, but does not prove that a kernel is fast.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gemm_costs import BASELINE, Cost, Kernel, as_json, cost_of, mmas_in, regressions, stages_in
from listing import Listing, count, cuobjdump, output_of, parse

from mixprec import _native
from mixprec._check.gemms import named_kernels

# nvcc's name for each GPU family. Code that is not portable is built for an "a" target.
TARGETS = {f"sm_{arch.code}{'' if arch.is_portable else 'a'}": arch for arch in _native.ARCH_SPECS}
KERNEL = r"\S*_gemm_kernelILi(\d+)E"
MMA = "[HQ]G?MMA"
BANNED_IN_LOOPS = ("MEMBAR", "CCTL", r"LDG\b", "CALL", "MUFU", "I2F")


def assembled(ptx: Path) -> tuple[str, str, str]:
    """Assemble embedded PTX again, and return its target, ptxas's messages and the SASS."""
    target, cubin = ptx.suffixes[-2][1:], ptx.with_suffix(".cubin")
    log = output_of("nvcc", "-cubin", f"-arch={target}", "--fmad=false", "-Xptxas=-v", "-o", cubin, ptx)
    return target, log, cuobjdump("-sass", cubin)


def loops_around(listing: Listing, pattern: str) -> list[Listing]:
    """The innermost loop around each instruction that matches."""
    branches = [(int(text.split()[-1], 16), address) for address, text in listing if text.startswith("BRA")]
    spans = {
        min(((start, end) for start, end in branches if start <= at <= end), key=lambda span: span[1] - span[0])
        for at, text in listing
        if re.match(pattern, text)
    }
    return [[line for line in listing if start <= line[0] <= end] for start, end in sorted(spans)]


def mainloops(listing: Listing) -> list[Listing]:
    """The loops around MMAs, without the deferred stores, which all but two stages of a tile branch over."""

    def without_stores(loop: Listing) -> Listing:
        skips = [(at, int(text.split()[-1], 16)) for at, text in loop if text.startswith("BRA")]
        for start, end in skips:
            if count([line for line in loop if start < line[0] < end <= loop[-1][0]], "STSM"):
                return [line for line in loop if not start < line[0] < end]
        return loop

    return list(map(without_stores, loops_around(listing, MMA)))


def banned(loop: Listing, name: str, *others: str) -> Iterator[str]:
    # ptxas leaves some long loops by a "call" to the instruction after them, which never returns.
    loop = [line for line in loop if line[1] != f"CALL.REL.NOINC {loop[-1][0] + 16:#x}"]
    return (f"{opcode} in {name}" for opcode in (*BANNED_IN_LOOPS, *others) if count(loop, opcode))


def promotion_faults(loop: Listing, kernel: Kernel, accumulators: int) -> Iterator[str]:
    additions = count(loop, "FFMA|FADD")
    if additions != {"chained": 0, "3xtf32": 2}.get(kernel["accum_mode"], 1) * accumulators:
        yield f"{additions} additions promote {accumulators} accumulators"
    if count(loop, "FMUL") > {"block-scaled-1d1d": accumulators, "block-scaled-1d2d": 6}.get(kernel["accum_mode"], 0):
        yield "the mainloop multiplies more scales than it needs"


def in_order(loop: Listing, letters: dict[str, str]) -> str:
    """Spell out a loop, with the letter of each instruction that matches one of the patterns."""
    return "".join(next((v for k, v in letters.items() if re.match(k, text)), "") for _, text in loop)


def sm90_faults(listing: Listing, kernel: Kernel) -> Iterator[str]:
    needed = ["UTMALDG.5D.MULTICAST", "F2FP", "STSM", "UTMASTG"]
    needed += ["USETMAXREG.TRY_ALLOC", "USETMAXREG.DEALLOC"] * (kernel["threads"] == 384)
    needed += ["UBLKCP"] * kernel["accum_mode"].startswith("block-scaled")
    yield from (f"no {opcode}" for opcode in needed if not count(listing, opcode))
    if count(listing, "MEMBAR.*GPU") > kernel["can_balance"]:
        yield "a GPU-wide memory barrier, beyond the one that publishes a suspended tile"
    for loop in loops_around(listing, "UTMALDG|LDGSTS"):
        yield from banned(loop, "a producer's loop", "BAR")

    for loop in mainloops(listing):
        yield from banned(loop, "a mainloop", "BAR")
        letters = {"WARPGROUP.ARRIVE": "a", "[HQ]GMMA.*gsb0": "L", "[HQ]GMMA": "m", "WARPGROUP.DEPBAR": "w"}
        pipeline = in_order(loop, letters)
        stages = stages_in(loop, kernel)
        # A chained loop may hold two waits, of which it runs one: the second is for releasing stages early.
        waits = "ww?" if kernel["accum_mode"] == "chained" else "w"
        if not re.fullmatch(f"(am{{3,}}L{waits})+" if stages == 1 else "ammmL" * stages + "w" * stages, pipeline):
            yield f"the wgmma run is serialised: {pipeline}"
        if count(loop, "[HQ]GMMA") != count(loop, rf"[HQ]GMMA.64x{kernel['tile'][1]}x"):
            yield "a wgmma is narrower than the tile"
        yield from promotion_faults(loop, kernel, kernel["tile"][1] // 2 * pipeline.count("a"))
        if count(loop, "R2UR") > 2 or count(loop, "MOV|IMAD.MOV") > 8:
            yield "a mainloop moves descriptors or accumulators between registers"
        if stages == 1 and "s" in (order := in_order(loop, {**letters, "LDS": "s"})).split("L")[0]:
            yield f"reading scales holds up a wgmma run: {order}"
        promoting = "FFMA|FADD|FMUL" + "|FSETP|FSEL" * (kernel["accum_mode"] == "3xtf32")
        if (overhead := len(loop) - count(loop, f"{promoting}|LDS|[HQ]GMMA")) > 64 * stages:
            yield f"a mainloop has {overhead} other instructions"


def sm80_faults(listing: Listing, kernel: Kernel) -> Iterator[str]:
    (rows, columns), (warps_m, warps_n), steps = kernel["tile"], kernel["atom_layout"], kernel["tile_k_bytes"] // 32
    rows, columns = rows // warps_m, columns // warps_n
    expected = {
        "[HQ]MMA": mmas_in(steps, kernel) * rows * columns // 128,
        "LDSM": steps * (rows + columns) // 16,
        "BAR": 1,
        r"LDGSTS\S*\.128 ": sum(kernel["tile"]) * kernel["tile_k_bytes"] // (16 * kernel["threads"]),
    }
    for loop in mainloops(listing):
        yield from banned(loop, "a mainloop")
        yield from promotion_faults(loop, kernel, rows * columns // 32)
        for opcode, wanted in expected.items():
            if count(loop, opcode) != wanted:
                yield f"a mainloop has {count(loop, opcode)} of {opcode}, not {wanted}"
        if count(loop, "MOV|IMAD.MOV") > 32:
            yield "a mainloop moves accumulators between registers"


FAMILY_FAULTS = {"sm90": sm90_faults, "sm80": sm80_faults}


def kernel_faults(target: str, kernel: Kernel, messages: str, listing: Listing) -> Iterator[str]:
    if " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" not in messages or count(listing, "LDL|STL"):
        yield "local memory is used"
    if kernel["threads"] == 384 and "Used 168 registers" not in messages:
        yield "it does not start with 168 registers"
    found, expected = len(mainloops(listing)), kernel["mainloops"][TARGETS[target].name]
    if found != expected:
        yield f"it has {found} mainloops, not {expected}"
    yield from FAMILY_FAULTS[kernel["family"]](listing, kernel)


def worst_cost(target: str, kernel: Kernel, listing: Listing) -> Cost:
    """The worst over all dtypes and layouts. It leaves out loops that only take the stages left over by another."""
    loops = mainloops(listing)
    most = max(count(loop, MMA) for loop in loops)
    return max(cost_of(loop, kernel, target) for loop in loops if count(loop, MMA) == most)


def by_kernel(text: str, separator: str) -> dict[int, str]:
    """Cut a tool's output into one part for each GEMM kernel, under the kernel's index in its family."""
    return {int(found[1]): part for part in text.split(separator) if (found := re.match(KERNEL, part))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help=f"write this build's costs to {BASELINE.name}")
    update = parser.parse_args().update

    kernels = named_kernels(_native.gemm_kernels())
    unchecked = {
        (target, kernel["index"]): (f"{target} {name}", kernel)
        for target, arch in TARGETS.items()
        for name, kernel in kernels.items()
        if kernel["mainloops"].get(arch.name)
    }
    faults, costs = [], {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        cuobjdump("-xptx", "all", _native.__file__, cwd=folder)
        gemm_files = [ptx for ptx in Path(folder).iterdir() if "_gemm_kernel" in ptx.read_text()]
        for target, log, sass in pool.map(assembled, gemm_files):
            faults += [line for line in log.splitlines() if "(C75" in line]  # ptxas warns that it serialised wgmmas.
            messages = by_kernel(log, "Compiling entry function '")
            for index, text in by_kernel(sass, "Function : ").items():
                if not count(parse(text)[0], MMA):  # It needs more smem than any GPU of this target has.
                    continue
                (name, kernel), (listing, _) = unchecked.pop((target, index)), parse(text)
                costs[name] = worst_cost(target, kernel, listing)
                found = dict.fromkeys(kernel_faults(target, kernel, messages[index], listing))
                faults += [f"{name}: {fault}" for fault in found]
    faults += [f"{name}: not found" for name, _ in unchecked.values()]
    print(as_json(costs))
    if update and not faults:
        BASELINE.write_text(as_json(costs))
    faults += regressions(costs)
    if faults:
        sys.exit("\n".join(faults))
    print(f"The SASS of all {len(kernels)} GEMM kernels is clean.")


if __name__ == "__main__":
    main()
