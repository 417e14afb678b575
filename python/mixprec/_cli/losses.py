"""What a tensor loses in each scheme, found by converting it and converting it back."""

import itertools
import math
from collections.abc import Iterator
from enum import Enum

import numpy as np

from .._arrays import Array
from .._cast import cast
from .._formats import FP32
from .._quantize import quantize
from .output import Facts

# Small enough that a piece and its copies stay in the cache.
_PIECE_ELEMENTS = 2**17
# A tensor of three axes whose last is shorter than this is a convolution's, and not a stack of matrices.
_SHORTEST_ROW = 32


class Scheme(str, Enum):
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"
    BLOCK_FP8 = "block-fp8"


def losses(x: Array, amax: float, block: int) -> dict[str, Facts]:
    """`x` is finite and not empty, and `amax` is its largest magnitude. Where anything overflows, the error is None."""
    unit = amax or 1.0  # Keeps the squares in range.
    total = 0.0
    squares, flushed, overflowed = (dict.fromkeys(Scheme, 0.0) for _ in range(3))
    for piece in _pieces(x, block):
        values = piece if piece.dtype == np.float64 else cast(piece, "fp32")
        total += _sum_of_squares(values, unit)
        nonzero = np.count_nonzero(values != 0)
        for scheme in Scheme:
            back = _round_trip(values, scheme, amax, block)
            flushed[scheme] += nonzero - np.count_nonzero(back != 0)
            square = _sum_of_squares(back - values, unit)
            if not math.isfinite(square):
                overflowed[scheme] += np.count_nonzero(~np.isfinite(back))
            squares[scheme] += square
    return {
        scheme.value: {
            "error": None if overflowed[scheme] else math.sqrt(squares[scheme] / (total or 1)),
            "flushed": flushed[scheme] / x.size,
            "overflowed": overflowed[scheme] / x.size,
        }
        for scheme in Scheme
    }


def _sum_of_squares(values: Array, unit: float) -> float:
    scaled = values / unit
    return float(np.vdot(scaled, scaled))


def _round_trip(values: Array, scheme: Scheme, amax: float, block: int) -> Array:
    if scheme is Scheme.BLOCK_FP8:
        return quantize(values, block=(block, block)).dequantize()
    if scheme is Scheme.FP8:  # The floor gives every piece the scale of the whole.
        return quantize(values, amax_floor=min(amax, FP32.format.max)).dequantize()
    return cast(cast(values, scheme.value), "fp32")


def _pieces(x: Array, block: int) -> Iterator[Array]:
    """Stacks of matrices that hold whole blocks."""
    if x.ndim < 2:
        x = x.reshape(1, 1, -1)
    elif x.ndim != 3 or x.shape[-1] < _SHORTEST_ROW:
        x = x.reshape(1, len(x), -1)
    batches, rows, columns = x.shape
    width = min(columns, block * max(1, _PIECE_ELEMENTS // (min(rows, block) * block)))
    height = min(rows, block * max(1, _PIECE_ELEMENTS // (width * block)))
    depth = max(1, _PIECE_ELEMENTS // (height * width))
    for i, j, k in itertools.product(range(0, batches, depth), range(0, rows, height), range(0, columns, width)):
        yield x[i : i + depth, j : j + height, k : k + width]
