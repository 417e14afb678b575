"""The magnitudes at which a cast changes its outcome, found by asking the rounding itself."""

import functools
import math
from typing import NamedTuple

import numpy as np

from .._core.arrays import Array
from .._core.formats import Format
from .._ops.cast import round_to


class Limits(NamedTuple):
    """The least magnitudes that a cast keeps above zero, keeps normal, and overflows."""

    kept: float
    normal: float
    overflowing: float


class Encoding(NamedTuple):
    """float32 or float64, in which the kernel sees a value and scales it."""

    name: str
    mantissa_bits: int
    bias: int

    @property
    def least_exponent(self) -> int:
        return 1 - self.bias - self.mantissa_bits

    def split(self, value: float) -> tuple[int, int]:
        """The exponent and the mantissa field, as if no exponent were out of range."""
        fraction, exponent = math.frexp(value)
        return exponent - 1, int(math.ldexp(2 * fraction - 1, self.mantissa_bits))

    def bits(self, value: float) -> int:
        """Of the least magnitude that is `value` or more."""
        exponent, mantissa = self.split(min(value, 2.0 ** min(self.bias + 1, 1023)))
        if exponent + self.bias > 0:
            return (exponent + self.bias) << self.mantissa_bits | mantissa
        return math.ceil(math.ldexp(value, -self.least_exponent))

    def value(self, bits: int) -> float:
        field, mantissa = divmod(bits, 1 << self.mantissa_bits)
        return math.ldexp(mantissa + (bool(field) << self.mantissa_bits), self.least_exponent + max(field - 1, 0))


FLOAT32, FLOAT64 = Encoding("float32", 23, 127), Encoding("float64", 52, 1023)

# Every limit lies between, at any scale that float32 holds.
_SEARCHED = np.array([2.0**-300, 2.0**300])
_PROBES = 256


@functools.lru_cache(maxsize=256)
def limits_of(format_: Format, scale: float, encoding: Encoding) -> Limits:
    """Among the numbers with the encoding's precision, whatever their exponent."""
    unused = FLOAT64.mantissa_bits - encoding.mantissa_bits
    factor = scale if encoding is FLOAT64 else float(round_to(scale, "fp32"))

    def values(indices: Array) -> Array:
        return (indices << unused).view(np.float64)

    floors = np.array([[format_.smallest_subnormal], [format_.smallest_normal], [math.inf]])
    first, last = (_SEARCHED.view(np.int64) >> unused).tolist()
    below, span = np.full((len(floors), 1), first), last - first
    while span > 1:
        span = -(-span // _PROBES)
        product = values(below + span * np.arange(1, _PROBES)) * factor
        rounded = round_to(product if encoding is FLOAT64 else round_to(product, "fp32"), format_)
        below += span * (rounded < floors).sum(axis=1, keepdims=True)
    return Limits(*values(below + 1).ravel().tolist())
