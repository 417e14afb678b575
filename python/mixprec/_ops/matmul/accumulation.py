"""How K is summed: promotion, scales along K, and parts."""

from typing import Any, NamedTuple

from ..._core.arguments import integer, is_integer
from ..._core.blocks import ceil_div
from .operands import Operand

# The values of the Accumulation enum in csrc/.
CHAINED, PROMOTED, BLOCK_SCALED = range(3)
SCALE_BLOCK_K = 128


class Accumulation(NamedTuple):
    kind: int = CHAINED
    promote_every: int = 0
    k_per_split: int = 0  # 0 if K is not split.


def is_auto(promote_every: object) -> bool:
    return isinstance(promote_every, str) and promote_every == "auto"


def k_per_split(function: str, k: int, split_k: object) -> int:
    depth = SCALE_BLOCK_K * ceil_div(k, SCALE_BLOCK_K * integer(function, "split_k", split_k, 1, 2**31 - 1))
    return depth if depth < k else 0


def _scales_vary_along_k(function: str, operand: Operand) -> bool:
    depth = -1 if operand.block is None else operand.block[1]
    if depth == SCALE_BLOCK_K:
        return True
    if depth == -1 or depth >= operand.data.shape[-1]:
        return False
    cure = "quantize(a, block=(1, 128))"
    if operand.name == "b":
        cure = "quantize(w, block=(128, 128)).T for a weight, or quantize(b, block=(128, 1))"
    raise ValueError(
        f"{function}: the scales of {operand.name} change every {depth} elements of K, but tensor cores take one "
        f"for each {SCALE_BLOCK_K} or for all; pass {cure}"
    )


def fp8_promotion(function: str, a: Operand, b: Operand, promote_every: Any, emulated: bool) -> tuple[int, int]:
    """The kind of accumulation, and its interval."""
    step = 32 if emulated else 128
    every = SCALE_BLOCK_K if is_auto(promote_every) else promote_every
    if every is not None and not (is_integer(every) and every > 0 and every % step == 0):
        error = ValueError if is_integer(every) or isinstance(every, str) else TypeError
        raise error(f"{function}: promote_every is {every!r}; pass 'auto', None or a multiple of {step}")
    if _scales_vary_along_k(function, a) | _scales_vary_along_k(function, b):
        if every != SCALE_BLOCK_K:
            raise ValueError(
                f"{function}: promote_every is {every}, but scales that change along K are applied every "
                f"{SCALE_BLOCK_K} products; leave it out, or quantize with block=None"
            )
        return BLOCK_SCALED, SCALE_BLOCK_K
    return (CHAINED, 0) if every is None else (PROMOTED, min(int(every), 1 << 62))
