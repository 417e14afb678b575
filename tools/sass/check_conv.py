"""Check the SASS of the installed extension's convolution kernels for what is known to cost speed."""

import re
import sys
from collections.abc import Iterator

from check_gemm import MMA, banned, in_order, loops_around
from listing import Listing, count, cuobjdump, parse

from mixprec import _native

KERNEL = r"\S*?(tma|gather)_conv_kernelILi(\d+)E"
MAINLOOPS = {"tma": (3, 1), "gather": (5, 1)}  # A kernel for float32 has only one.
# In a gathering mainloop, for each MMA and each copy. The copies of the weight's gradient must find their pixels.
MOST_PER_MMA, MOST_PER_COPY = 2, 40


def faults_of(kind: str, listing: Listing) -> Iterator[str]:
    if count(listing, "LDL|STL"):
        yield "local memory is used"
    loops = loops_around(listing, MMA)
    if len(loops) not in MAINLOOPS[kind]:
        yield f"it has {len(loops)} mainloops"
    for loop in loops_around(listing, "UTMALDG"):
        yield from banned(loop, "the producer's loop", "BAR")
    for loop in loops:
        yield from banned(loop, "a mainloop")
        if kind == "tma":
            letters = {"WARPGROUP.ARRIVE": "a", "HGMMA.*gsb0": "L", "HGMMA": "m", "WARPGROUP.DEPBAR": "w"}
            if not re.fullmatch("am{3,}Lww?", pipeline := in_order(loop, letters)):
                yield f"the wgmma run is serialised: {pipeline}"
        elif len(loop) > MOST_PER_MMA * count(loop, MMA) + MOST_PER_COPY * count(loop, "LDGSTS"):
            yield f"a mainloop has {len(loop)} instructions"


def main() -> None:
    names = set(re.findall(r"Function (\S*_conv_kernel\S*):", cuobjdump("-res-usage", _native.__file__)))
    faults, found = [], 0
    for cubin in cuobjdump("-sass", "-fun", ",".join(names), _native.__file__).split("code for ")[1:]:
        for text in cubin.split("Function : "):
            if match := re.match(KERNEL, text):
                name, listing = f"{cubin.split()[0]} {match[1]} {match[2]}", parse(text)[0]
                sizes = [f"{len(loop)} for {count(loop, MMA)} MMAs" for loop in loops_around(listing, MMA)]
                print(f"{name}: instructions in each mainloop: {', '.join(sizes)}")
                faults += [f"{name}: {fault}" for fault in dict.fromkeys(faults_of(match[1], listing))]
                found += 1
    if faults or not found:
        sys.exit("\n".join(faults) or "there is no convolution kernel")
    print(f"The SASS of all {found} convolution kernels is clean.")


if __name__ == "__main__":
    main()
