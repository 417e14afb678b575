"""How each recipe stores a linear layer's three tensors. Nothing here depends on the array library."""

from typing import Any, NamedTuple

from .. import _native, cast
from .._core.arrays import Array
from .._core.blocks import Block

ROLES = ("input", "weight", "gradient")


class Storage(NamedTuple):
    fmt: str
    block: Block = None


_PER_TENSOR = {"input": Storage("e4m3"), "weight": Storage("e4m3"), "gradient": Storage("e5m2")}
RECIPES = {
    "bf16": dict.fromkeys(ROLES, Storage("bf16")),
    "current": _PER_TENSOR,
    "delayed": _PER_TENSOR,
    "blockwise": {
        "input": Storage("e4m3", (1, 128)),
        "weight": Storage("e4m3", (128, 128)),
        "gradient": Storage("e4m3", (1, 128)),
    },
}


def operands(x: Array, storage: Storage, transposed: bool) -> tuple[Any, ...]:
    """`x` as a GEMM operand and, if asked for, its transpose as another. The scales come from `x`'s own amax."""
    if storage.fmt == "bf16":
        low = cast(x, "bf16")
        return (low, low.T) if transposed else (low,)
    arguments = "Linear", x, storage.fmt, storage.block, "nearest", None, False, 0.0, None, None, None, None
    return _native.quantize_with_transpose(*arguments) if transposed else (_native.quantize(*arguments),)
