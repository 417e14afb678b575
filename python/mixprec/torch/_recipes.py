"""How each recipe stores a linear layer's three tensors. Nothing here depends on the array library."""

from typing import Any, NamedTuple

from .. import Quantized, _native, cast
from .._core.arrays import Array
from .._core.blocks import Block
from .._core.random import Generator

ROLES = ("input", "weight", "gradient")
HADAMARD_SIZE = 16


class Storage(NamedTuple):
    fmt: str
    block: Block = None
    rounding: str = "nearest"
    # Whether the transpose, which wgrad takes, is padded to whole runs of 16 tokens and put through the transform.
    has_hadamard: bool = False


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
    "rowwise": dict.fromkeys(ROLES, Storage("e4m3", (1, -1))),
    "mxfp8": dict.fromkeys(ROLES, Storage("mxfp8", (1, 32))),
    "nvfp4": {
        "input": Storage("nvfp4", (1, 16), has_hadamard=True),
        "weight": Storage("nvfp4", (16, 16)),
        "gradient": Storage("nvfp4", (1, 16), "stochastic", has_hadamard=True),
    },
}
# The recipes whose operands fp8 tensor cores take. The others multiply in bf16.
NATIVE_FP8 = ("current", "delayed", "blockwise", "rowwise")


def operands(x: Array, storage: Storage, transposed: bool, rng: Generator | None = None) -> tuple[Any, ...]:
    """`x` as a GEMM operand and, if asked for, its transpose as another. The scales come from `x`'s own amax."""
    if storage.fmt == "bf16":
        low = cast(x, "bf16")
        return (low, low.mT) if transposed else (low,)
    options = storage.fmt, storage.block, storage.rounding, rng, False, 0.0, None, None, None, None
    if transposed and not storage.has_hadamard:
        results: tuple[Quantized, ...] = _native.quantize_with_transpose("Linear", x, *options)
    else:
        matrices = (x, _native.hadamard_transpose("Linear", x)) if transposed else (x,)
        results = tuple(_native.quantize("Linear", matrix, *options) for matrix in matrices)
    return tuple(map(_whole_bytes, results)) if storage.fmt == "nvfp4" else results


def _whole_bytes(operand: Quantized) -> Quantized:
    """The code of zero that pads an odd row becomes a value, so that the arrays alone tell the operand's shape.

    Both operands of a GEMM gain that zero, so their product stays the same.
    """
    if operand.shape[-1] % 2 == 0:
        return operand
    return Quantized(operand.data, operand.scale, operand.block, scheme="nvfp4", tensor_scale=operand.tensor_scale)
