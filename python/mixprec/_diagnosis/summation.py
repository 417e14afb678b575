"""Where a sum stalls, and how wrong it can be."""

import math
import sys
from typing import NamedTuple

import numpy as np

from .. import _native
from .._core.arguments import choice, number
from .._core.arrays import Array, view_of
from .._core.formats import FP32, FP64, NAMED, Format, FormatLike, format_of, named_type, stored_type
from .._ops.cast import round_to
from .._ops.quantize import amax
from .._ops.reduce import sum as pairwise_sum
from .._ops.transfer import to_host


def stagnation_point(term: float, fmt: FormatLike) -> float:
    """The value at which a naive sum of equal terms stops growing, in an accumulator of format `fmt`.

    With p significant bits, it is 2^p times the least power of two that is the rounded term or more. It is 0 for a
    term that flushes, and what overflow gives if the sum gets there first.
    """
    format_ = format_of("stagnation_point", fmt)
    if isinstance(term, np.generic) and term.dtype in {each.dtype for each in NAMED}:
        term = float(term)
    rounded = float(round_to(number("stagnation_point", "term", term), format_))
    if rounded == 0 or not math.isfinite(rounded):
        return rounded
    power = 2.0 ** (math.ceil(math.log2(abs(rounded))) + format_.precision)
    return float(round_to(math.copysign(power, rounded), format_))


class _Accumulator(NamedTuple):
    unit_roundoff: float
    smallest_subnormal: float
    max: float


_FLOAT64 = _Accumulator(2.0**-53, math.ulp(0.0), sys.float_info.max)


def _accumulator(function: str, fmt: FormatLike) -> Format | _Accumulator:
    if isinstance(fmt, Format):
        return fmt
    named = named_type(function, "fmt", fmt, (FP64, *NAMED))
    return _FLOAT64 if named is FP64 else named.format


def sum_error_bound(x: Array, fmt: FormatLike, method: str = "pairwise") -> float:
    """A bound on how far ``sum(x, accumulator=fmt, method=method)`` is from the exact sum, in any order of `x`.

    It covers the rounding of the terms, and the higher orders that matter in narrow formats. It is infinite if some
    order might overflow, and NaN if `x` holds a NaN. The call waits for the GPU.
    """
    function = "sum_error_bound"
    source = view_of(function, "x", x)
    source_type, additions = stored_type(function, "x", source), choice(function, "method", method, _METHODS)
    accumulator = _accumulator(function, fmt)
    terms_are_exact = not isinstance(accumulator, Format) or (
        source_type is not FP64
        and source_type.format.mantissa_bits <= accumulator.mantissa_bits
        and source_type.format.smallest_subnormal >= accumulator.smallest_subnormal
    )
    n, u = source.size, accumulator.unit_roundoff
    if n == 0:
        return 0.0

    array = _native.magnitudes(source).owner
    summed_in = FP64 if source_type is FP64 or accumulator is _FLOAT64 else FP32
    total, largest = float(to_host(pairwise_sum(array, accumulator=summed_in.name))), float(to_host(amax(array)))
    if total == 0 or not math.isfinite(total):
        return total
    # Both were rounded, perhaps down.
    total += _pairwise(total, largest, n, 2 * (_FLOAT64 if summed_in is FP64 else FP32.format).unit_roundoff)
    largest = min(total, largest * (1 + FP32.format.eps) + FP32.format.smallest_subnormal)

    def rounding(size: float, count: int) -> float:
        return 0.0 if terms_are_exact else min(size, u * size + count * accumulator.smallest_subnormal / 2)

    bound = rounding(total, n)
    bound += additions(total + bound, largest + rounding(largest, 1), n, u)
    # Kahan's differences can pass its sum by a few roundings.
    reach = (total + bound) * (1 + 4 * u * (additions is _kahan))
    return bound if reach <= accumulator.max else math.inf


# Each bounds the error of adding n stored terms, whose magnitudes sum to `total` and are at most `largest`.


def _naive(total: float, largest: float, n: int, u: float) -> float:
    """With no higher orders (Rump, 2012). And no addition errs by more than its term."""
    return min((n - 1) * u, 1) * total


def _pairwise(total: float, largest: float, n: int, u: float) -> float:
    return _compounded(u, (n - 1).bit_length()) * total


def _kahan(total: float, largest: float, n: int, u: float) -> float:
    """To first order, 2u (total + largest) + n u^2 total.

    One u is the rounding of each corrected term. The other is the last correction, which is never added, with the
    corrections that are inexact because a term outweighed the sum so far. Each correction is a u of the sum, and is
    itself rounded into the next term: that is the u^2 for each step, which compounds.
    """
    if n <= 2:
        return _naive(total, largest, n, u)
    correction = 1 + 5 * u + 2 * u**2  # Its size over u times the sum's.
    room = 1 - u * (1 + u) * (1 + correction)
    growth = correction * (1 + u) / room if room > 0 else math.inf
    damping = 1 - u - growth**2 * u
    if damping <= 0:
        return math.inf
    first_order = (u * total * (1 + growth + growth * u + growth**3 * u) + 2 * growth**2 * u * largest) / damping
    return first_order + (total + first_order) * _compounded(u**2 / damping, n)


def _compounded(rate: float, steps: int) -> float:
    """(1 + rate)^steps - 1"""
    exponent = steps * math.log1p(rate)
    return math.expm1(exponent) if exponent < 700 else math.inf


_METHODS = {"pairwise": _pairwise, "naive": _naive, "kahan": _kahan}
