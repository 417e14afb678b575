"""Long sums, with a choice of order and of accumulator."""

from collections.abc import Sequence
from typing import TypeAlias

from .. import _native
from .._core.arrays import Array
from .._core.formats import FormatLike
from .._core.random import Generator

Axes: TypeAlias = int | Sequence[int] | None


def sum(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    accumulator: FormatLike | None = None,
    method: str = "pairwise",
    rounding: str = "nearest",
    rng: Generator | None = None,
    out: Array | None = None,
) -> Array:
    """Add up elements, with the same bits on every device and for every layout.

    Args:
        x: An array of float64, float32, bf16, fp16 or fp8, with any strides.
        axis: An axis or several, whose elements are taken in C order; None for all.
        keepdims: Leave those axes in the result, with length 1.
        accumulator: The format to which each term and each partial sum is rounded: any `Format`, or ``"fp64"``.
            By default float32, or float64 for float64 input.
        method: ``"pairwise"`` adds neighbours level by level, and is the fast one. ``"naive"`` adds from left to
            right, and ``"kahan"`` does so with a correction; both are serial.
        rounding: ``"nearest"``, ``"stochastic"`` or ``"toward_zero"``.
        rng: The random bits of stochastic rounding; `default_generator` if None.
        out: Where to write.

    Returns:
        float32, or float64 if the input or the accumulator is.
    """
    return _native.sum("sum", x, axis, keepdims, accumulator, method, rounding, rng, out)


def mean(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    accumulator: FormatLike | None = None,
    method: str = "pairwise",
    rounding: str = "nearest",
    rng: Generator | None = None,
    out: Array | None = None,
) -> Array:
    """`sum`, divided by the number of terms in the result's type. The mean of nothing is NaN."""
    return _native.sum("mean", x, axis, keepdims, accumulator, method, rounding, rng, out)


def norm(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    accumulator: FormatLike | None = None,
    method: str = "pairwise",
    rounding: str = "nearest",
    rng: Generator | None = None,
    out: Array | None = None,
) -> Array:
    """The square root of the `sum` of squares.

    An accumulator with float32's exponent range gets float64's, so a norm that fits float32 neither overflows nor
    underflows on the way.
    """
    return _native.sum("norm", x, axis, keepdims, accumulator, method, rounding, rng, out)


def cumsum(
    x: Array,
    axis: int | None = None,
    *,
    accumulator: FormatLike | None = None,
    method: str = "pairwise",
    rounding: str = "nearest",
    rng: Generator | None = None,
    out: Array | None = None,
) -> Array:
    """Running sums along one axis, or along the flattened array. Element i is the `sum` of elements 0 to i."""
    return _native.sum("cumsum", x, axis, False, accumulator, method, rounding, rng, out)
