"""What tensors lose in each scheme, found by converting them and converting them back."""

import itertools
from collections.abc import Iterator
from enum import Enum

import numpy as np

from .._core.arrays import Array
from .._core.formats import FP32
from .._ops.cast import cast
from .._ops.quantize import quantize
from .output import Facts

# Small enough that a piece and its copies stay in the cache.
PIECE_ELEMENTS = 2**17
# A tensor of three axes whose last is shorter than this is a convolution's, and not a stack of matrices.
_SHORTEST_ROW = 32


class Scheme(str, Enum):
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"
    BLOCK_FP8 = "block-fp8"


def losses(stack: Array, amaxes: Array, block: int) -> list[dict[str, Facts]]:
    """For each tensor of a stack, which is one tensor or fits in a piece. Where anything overflows, the error is None.

    The tensors are finite and not empty, and `amaxes` has the largest magnitude of each.
    """
    count, size = len(stack), stack[0].size
    units = np.where(amaxes, amaxes, 1)[:, None]  # They keep the squares in range.
    totals = np.zeros(count)
    squares, flushed, overflowed = ({scheme: np.zeros(count) for scheme in Scheme} for _ in range(3))
    for piece in _pieces(stack, block):
        matrices = piece if piece.dtype == np.float64 else cast(piece, "fp32")
        values = matrices.reshape(count, -1)
        totals += _sums_of_squares(values, units)
        nonzero = _counts(values != 0)
        for scheme in Scheme:
            back = _round_trip(matrices, scheme, amaxes, block).reshape(count, -1)
            flushed[scheme] += nonzero - _counts(back != 0)
            square = _sums_of_squares(back - values, units)
            if not np.isfinite(square).all():
                overflowed[scheme] += _counts(~np.isfinite(back))
            squares[scheme] += square

    def in_scheme(scheme: Scheme) -> Iterator[Facts]:
        errors = np.sqrt(squares[scheme] / np.where(totals, totals, 1))
        for error, lost, infinite in np.stack([errors, flushed[scheme] / size, overflowed[scheme] / size], 1).tolist():
            yield {"error": None if infinite else error, "flushed": lost, "overflowed": infinite}

    names = [scheme.value for scheme in Scheme]
    return [dict(zip(names, each, strict=True)) for each in zip(*map(in_scheme, Scheme), strict=True)]


def _counts(rows: Array) -> Array:
    """With an axis, count_nonzero is many times slower on long rows."""
    return np.array([np.count_nonzero(row) for row in rows])


def _sums_of_squares(rows: Array, units: Array) -> Array:
    scaled = rows / units.astype(rows.dtype)
    return np.vecdot(scaled, scaled)


def _round_trip(matrices: Array, scheme: Scheme, amaxes: Array, block: int) -> Array:
    if scheme is Scheme.BLOCK_FP8:
        return quantize(matrices, block=(block, block)).dequantize()
    if scheme is not Scheme.FP8:
        return cast(cast(matrices, scheme.value), "fp32")
    if len(amaxes) > 1:
        return quantize(matrices.reshape(len(amaxes), -1), block=(1, -1)).dequantize()
    # The floor gives every piece the scale of the whole.
    return quantize(matrices, amax_floor=min(float(amaxes[0]), FP32.format.max)).dequantize()


def _pieces(stack: Array, block: int) -> Iterator[Array]:
    """Stacks of matrices that hold whole blocks."""
    shape = stack.shape[1:]
    if len(shape) < 2:
        x = stack.reshape(len(stack), 1, -1)
    elif len(shape) != 3 or shape[-1] < _SHORTEST_ROW:
        x = stack.reshape(len(stack), shape[0], -1)
    else:
        x = stack.reshape(-1, *shape[1:])
    if x.size <= PIECE_ELEMENTS:
        yield x
        return
    batches, rows, columns = x.shape
    width = min(columns, block * max(1, PIECE_ELEMENTS // (min(rows, block) * block)))
    height = min(rows, block * max(1, PIECE_ELEMENTS // (width * block)))
    depth = max(1, PIECE_ELEMENTS // (height * width))
    for i, j, k in itertools.product(range(0, batches, depth), range(0, rows, height), range(0, columns, width)):
        yield x[i : i + depth, j : j + height, k : k + width]
