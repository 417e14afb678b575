"""Rounding to any format. It needs no gfloat, which a machine may lack, but test_round_to.py holds it to gfloat's."""

from types import SimpleNamespace

from .rounding import round_to

__all__ = ["describe", "round_to"]


def describe(exponent_bits, mantissa_bits, has_infinity=True):
    """Without an infinity, the top exponent holds numbers too, but for one NaN."""
    bias, step = 2 ** (exponent_bits - 1) - 1, 2.0**-mantissa_bits
    return SimpleNamespace(
        mantissa_bits=mantissa_bits,
        precision=mantissa_bits + 1,
        bias=bias,
        min_exponent=1 - bias,
        max=(2 - step) * 2.0**bias if has_infinity else (2 - 2 * step) * 2.0 ** (bias + 1),
        smallest_normal=2.0 ** (1 - bias),
        smallest_subnormal=step * 2.0 ** (1 - bias),
        has_infinity=has_infinity,
    )
