"""Read the installed extension's Hopper GEMMs, and fail on what is known to cost speed.

A clean listing rules out those losses. It does not prove that a kernel is fast.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

from mixprec import _native

KERNEL = "sm90_gemm_kernel"
CUDA_BIN = Path(str(distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin")))
BANNED_IN_LOOP = ("MEMBAR", "CCTL", "BAR", "LDG", "CALL", "MUFU", "I2F")

Listing = list[tuple[int, str]]  # Each instruction's address and text, without its predicate.


def output_of(*command: object, cwd: str | None = None) -> str:
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=True)
    return result.stdout + result.stderr


def cuobjdump(*arguments: str, cwd: str | None = None) -> str:
    return output_of("env", f"NVDISASM_PATH={CUDA_BIN}", CUDA_BIN / "cuobjdump", *arguments, _native.__file__, cwd=cwd)


def assembler_faults() -> Iterator[str]:
    """Assemble the embedded PTX again, for the messages."""
    with tempfile.TemporaryDirectory() as folder:
        cuobjdump("-xptx", "sm_90a", cwd=folder)
        (ptx,) = (path for path in Path(folder).iterdir() if KERNEL in path.read_text())
        log = output_of("nvcc", "-cubin", "-arch=sm_90a", "--fmad=false", "-Xptxas=-v", ptx, cwd=folder)
    yield from (line for line in log.splitlines() if "(C75" in line)
    for wanted in (" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", "Used 168 registers"):
        if log.count(wanted) != _native.GEMM_KERNEL_COUNT:
            yield f"only {log.count(wanted)} of {_native.GEMM_KERNEL_COUNT} kernels report '{wanted.strip()}'"


def count(listing: Listing, prefix: str) -> int:
    return sum(text.startswith(prefix) for _, text in listing)


def innermost_loop(listing: Listing, pattern: str) -> Listing:
    """The shortest backward branch around every instruction that matches."""
    inside = [address for address, text in listing if re.match(pattern, text)]
    branches = [(int(text.split()[-1], 16), address) for address, text in listing if text.startswith("BRA")]
    loops = [(start, end) for start, end in branches if start <= min(inside) and max(inside) <= end]
    start, end = min(loops, key=lambda loop: loop[1] - loop[0])
    return [(address, text) for address, text in listing if start <= address <= end]


def listing_faults(listing: Listing) -> Iterator[str]:
    for needed in ("USETMAXREG.TRY_ALLOC", "USETMAXREG.DEALLOC", "UTMALDG.2D.MULTICAST", "F2FP", "STSM", "UTMASTG"):
        if not count(listing, needed):
            yield f"no {needed}"
    if count(listing, "LDL") or count(listing, "STL"):
        yield "local memory is used"

    main = innermost_loop(listing, "[HQ]GMMA")
    for name, loop in (("main loop", main), ("producer's loop", innermost_loop(listing, "UTMALDG"))):
        opcodes = Counter(re.split(r"[. ]", text)[0] for _, text in loop)
        yield from (f"{opcode} in the {name}" for opcode in BANNED_IN_LOOP if opcodes[opcode])

    # A letter for each instruction that the tensor core's pipeline sees.
    letters = {"WARPGROUP.ARRIVE": "a", "[HQ]GMMA.*gsb0": "L", "[HQ]GMMA": "m", "WARPGROUP.DEPBAR": "w"}
    pipeline = "".join(next((v for k, v in letters.items() if re.match(k, text)), "") for _, text in main)
    if not re.fullmatch("(am{3,}Lw)+", pipeline):
        yield f"the wgmma run is serialised: {pipeline}"
    products = [text for _, text in main if "GMMA" in text]
    accumulators = int(re.split("[x.]", products[0])[2]) // 2 * pipeline.count("a")
    promotions = count(main, "FFMA") + count(main, "FADD")
    if promotions not in (0, accumulators):
        yield f"{promotions} additions promote {accumulators} accumulators"
    if count(main, "R2UR") > 2 or count(main, "MOV") + count(main, "IMAD.MOV") > 8:
        yield "the main loop moves descriptors or accumulators between registers"
    if (overhead := len(main) - promotions - len(products)) > 64:
        yield f"the main loop has {overhead} other instructions"


def main() -> None:
    faults, checked = list(assembler_faults()), 0
    for function in cuobjdump("-sass", "-arch", "sm_90a").split("Function : ")[1:]:
        if index := re.match(rf"\S*{KERNEL}ILi(\d+)E", function):
            lines = re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(.*?)\s*;", function, re.MULTILINE)
            listing = [(int(address, 16), text) for address, text in lines]
            faults += [f"kernel {index[1]}: {fault}" for fault in listing_faults(listing)]
            checked += 1
    if checked != _native.GEMM_KERNEL_COUNT:
        faults.append(f"found the SASS of {checked} kernels, not {_native.GEMM_KERNEL_COUNT}")
    if faults:
        sys.exit("\n".join(faults))
    print(f"The SASS of all {checked} GEMM kernels is clean.")


if __name__ == "__main__":
    main()
