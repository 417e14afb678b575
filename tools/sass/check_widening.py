"""Check the SASS of the installed extension's kernels that widen weights in registers.

Each warp that widens has a scheduler almost to itself, so its speed is set by the instructions of its mainloop.
docs/internals/widening.md derives the limits.
"""

import re
import sys
from collections.abc import Iterator

from check_gemm import banned
from listing import Listing, count, cuobjdump, parse

from mixprec import _native

CODES = [("e4m3", 8), ("e5m2", 8), ("e2m1", 4), ("int8", 8), ("int4", 4)]  # In the order of CodeType.
TYPES = {dtype.value: dtype.name for dtype, *_ in _native.DTYPE_TRAITS}
KERNEL = r"\S*widening_kernelIL\w*?CodeTypeE(\d)EL\w*?DTypeE(\d)ELi(\d+)ELi(\d)E"
KERNELS_PER_TARGET = 2 * (4 * len(CODES) + 2 * 2)  # Two dtypes, with four tiles, and two relays for each 4-bit code.
# Instructions for each byte of codes that a lane widens, at up to 16 rows. Each further 8 rows add a load and an MMA.
MOST_PER_BYTE = {8: 6.5, 4: 10.75}
EXTRA_BEFORE_HOPPER = 2  # Those GPUs gather their codes in pairs, and Ampere reads e4m3 in software.


def faults_of(listing: Listing, bits: int, tile_m: int, name: str) -> Iterator[str]:
    if count(listing, "LDL|STL"):
        yield "local memory is used"
    steps = 128 * 8 // bits // 16
    # The exact sum has a shorter loop, and a jump back from code that is out of line looks like a longer one.
    jumps = [(int(text.split()[-1], 16), at) for at, text in listing if text.startswith("BRA")]
    loops = (listing[start // 16 : end // 16 + 1] for start, end in jumps)
    loop = min((each for each in loops if count(each, "HMMA") >= steps), key=len)
    # Before Hopper, an arrival on an mbarrier is a fence and an atomic.
    yield from banned([line for line in loop if not re.match(r"MEMBAR\S*\.CTA", line[1])], "the mainloop")
    if count(loop, "HMMA") != steps * tile_m // 8:
        yield f"the mainloop has {count(loop, 'HMMA')} MMAs"
    lane_bytes = steps * bits  # A lane has 8 codes of each step.
    print(f"{name}: {len(loop) / lane_bytes:.2f} instructions a byte")
    most = MOST_PER_BYTE[bits] + (0 if name.startswith("sm_90") else EXTRA_BEFORE_HOPPER)
    if len(loop) > most * lane_bytes + 3 * steps * max(tile_m // 8 - 2, 0):
        yield f"the mainloop has {len(loop)} instructions"


def main() -> None:
    faults, found = [], dict[str, int]()
    for cubin in cuobjdump("-sass", "-fun", ",".join(kernel_names()), _native.__file__).split("code for ")[1:]:
        target = cubin.split()[0]
        for text in cubin.split("Function : "):
            if match := re.match(KERNEL, text):
                (code, bits), dtype, tile_m = CODES[int(match[1])], TYPES[int(match[2])], int(match[3])
                name = f"{target} {code} to {dtype}, {tile_m} rows, {match[4]} team(s)"
                faults += [f"{name}: {fault}" for fault in faults_of(parse(text)[0], bits, tile_m, name)]
                found[target] = found.get(target, 0) + 1
    if set(found.values()) != {KERNELS_PER_TARGET}:
        faults.append(f"each target should have {KERNELS_PER_TARGET} kernels, but there are {found}")
    if faults:
        sys.exit("\n".join(faults))
    print(f"The SASS of all {sum(found.values())} widening kernels is clean.")


def kernel_names() -> set[str]:
    return set(re.findall(r"Function (\S*widening_kernel\S*):", cuobjdump("-res-usage", _native.__file__)))


if __name__ == "__main__":
    main()
