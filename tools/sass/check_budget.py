"""Count the instructions that each memory-bound sm_90 kernel issues for a byte moved, and fail on too many.

The limits are calculated, not measured: docs/reference/performance.md derives the overall one, and slower pipes get a
share of it. The count is of the longest path through a kernel among those with the widest accesses, with each loop
taken once. So it is an upper bound for aligned arrays.
"""

import argparse
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from listing import Listing, count, cuobjdump, output_of, parse

from mixprec import _native

TYPES = {dtype.value: dtype.name for dtype, *_ in _native.DTYPE_TRAITS}
# Each pipe's instructions, and how many it can take for a byte.
PIPES = {
    "all": ("", 9.9),
    "logic": (r"P?LOP3|SHF\.|[IF]SET|F?SEL|\w*MNMX|PRMT|V?IADD|IABS|LEA|MOV|[FI]2FP", 4.9),
    "multiply": ("IMAD|IDP", 4.9),
    "float64": ("D(ADD|MUL|FMA|SETP)", 4.9),
    "shuffle": ("SHFL", 2.5),
    "special": (r"MUFU|FRND|(F2F|F2I|I2F)\b|POPC|FLO|BREV", 1.2),
}
# The kernels that training runs at every step.
CHECKED = "|".join(
    [
        r"^(amax|cast|quantize_(rows|tiles|tensor|with_transpose_\w+)|line_amaxes|round_to)_kernel<(fp32|bf16|fp16)",
        r"block_(quantize_rows|dequantize)_kernel<\w+, \d, true",
        r"block_quantize_rows_kernel<\w+, [2-5], false",  # Stochastic int4 takes its whole budget, and is left out.
        r"block_quantize_tiles_kernel<\d, true|hadamard_transpose_kernel|tf32_split_kernel",
        r"sum_(rows|columns)_kernel<\w+, [01]",
        "(unscale_check_norm|multi_tensor_scale|adamw|^dequantize|elementwise|swiglu)_kernel",
    ]
)


def access_bytes(text: str) -> int:
    found = re.match(r"(?:LDG|STG)\.E(\S*)", text)
    return 0 if not found else int(bits[0]) // 8 if (bits := re.findall(r"\.[US]?(\d+)\b", found[1])) else 4


def hot_path(listing: Listing, predicated: set[int]) -> Listing:
    """Wide accesses win; narrow ones lose, and so does a way out through float64; length settles the rest."""
    end = listing[-1][0] + 16
    best: dict[int, tuple[int, int, int]] = {end: (0, 0, end)}  # The score from an address on, and the next address.
    for address, text in reversed(listing):
        target = int(text.split()[-1], 16) if text.startswith("BRA") else end if text.startswith("EXIT") else None
        is_conditional = address in predicated or "," in text
        if target is not None and target <= address and not is_conditional:
            best[address] = (-(1 << 60), 0, end)  # Rare code, which the compiler has put out of line.
            continue
        if target is None or target <= address:
            ways = [end if text.startswith("RET") else address + 16]
        else:
            ways = [target, address + 16] if is_conditional else [target]
        following = max(ways, key=lambda way: best[way][:2])
        size = access_bytes(text)
        gain = size**3 if size >= 4 else -1 if size else -(16**3) if text.startswith("DMUL") else 0
        gain -= (1 << 30) * text.startswith("PMTRIG")
        best[address] = (best[following][0] + gain, best[following][1] + 1, following)
    texts, path, address = dict(listing), [], 0
    while address != end:
        path.append((address, texts[address]))
        address = best[address][2]
    return path


def shares_of(path: Listing) -> dict[str, float]:
    """How much of each pipe the path takes while memory runs at full speed."""
    moved = sum(access_bytes(text) for _, text in path)
    used = {pipe: count(path, opcodes) for pipe, (opcodes, _) in PIPES.items()}
    used["multiply"] += count(path, r"IMAD\.(WIDE|HI)")
    return {pipe: used[pipe] / moved / ceiling for pipe, (_, ceiling) in PIPES.items()}


def readable(symbol: str) -> str:
    name = re.sub(r"\(mixprec::DType\)(\d)", lambda code: TYPES[int(code[1])], output_of("c++filt", symbol))
    name = re.sub(r"^void |(mixprec|cuda|\(anonymous namespace\))::", "", name)
    return re.sub(r"\([\w:]+\)(?=\d)", "", name).partition("(")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", default=CHECKED, metavar="REGEX")
    pattern, faults, seen = parser.parse_args().kernels, [], 0
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        cuobjdump("-xelf", "all", _native.__file__, cwd=folder)
        cubins = [path for path in Path(folder).glob("*sm_90*") if b"_gemm_kernel" not in path.read_bytes()]
        functions = "".join(pool.map(lambda path: cuobjdump("-sass", path), cubins)).split("Function : ")[1:]
    print(f"{'share of the budget':<56}" + "".join(f"{pipe:>9}" for pipe in PIPES))
    for name, function in sorted((readable(each.split()[0]), each) for each in functions):
        if not re.search(pattern, name):
            continue
        seen += 1
        path = hot_path(*parse(function))
        shares = shares_of(path)
        print(f"{name:<56}" + "".join(f"{share:>9.2f}" for share in shares.values()))
        faults += [f"{name}: over the budget for {pipe}" for pipe, share in shares.items() if share > 1]
        faults += [f"{name}: uses local memory"] * bool(count(path, "LDL|STL"))
        faults += [f"{name}: has no 16-byte access"] * (not count(path, r"(LDG|STG)\S*\.128"))
    if faults or not seen:
        sys.exit("\n".join(faults) or "no kernel matches")


if __name__ == "__main__":
    main()
