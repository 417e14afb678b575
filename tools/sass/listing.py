"""Read the installed extension's machine code."""

import re
import subprocess
from importlib.metadata import distribution
from pathlib import Path

CUDA_BIN = Path(str(distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin")))

Listing = list[tuple[int, str]]  # Each instruction's address and text.


def output_of(*command: object, cwd: str | None = None) -> str:
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=True)
    return result.stdout + result.stderr


def cuobjdump(*arguments: object, cwd: str | None = None) -> str:
    return output_of("env", f"NVDISASM_PATH={CUDA_BIN}", CUDA_BIN / "cuobjdump", *arguments, cwd=cwd)


def parse(sass: str) -> tuple[Listing, set[int]]:
    """One function's instructions without their predicates, and the addresses of those that had one."""
    lines = re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?(.*?)\s*;", sass, re.MULTILINE)
    return [(int(at, 16), text) for at, _, text in lines], {int(at, 16) for at, predicate, _ in lines if predicate}


def count(listing: Listing, pattern: str) -> int:
    return sum(bool(re.match(pattern, text)) for _, text in listing)
