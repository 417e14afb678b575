"""Rounding to any format, by gfloat."""

import numpy as np
import pytest

gfloat = pytest.importorskip("gfloat")

MODES = {
    "nearest": gfloat.RoundMode.TiesToEven,
    "stochastic": gfloat.RoundMode.StochasticFastest,
    "toward_zero": gfloat.RoundMode.TowardZero,
}


def describe(exponent_bits, mantissa_bits, has_infinity=True):
    return gfloat.FormatInfo(
        "any",
        k=1 + exponent_bits + mantissa_bits,
        precision=mantissa_bits + 1,
        bias=2 ** (exponent_bits - 1) - 1,
        is_signed=True,
        domain=gfloat.Domain.Extended if has_infinity else gfloat.Domain.Finite,
        has_nz=True,
        num_high_nans=2**mantissa_bits - 1 if has_infinity else 1,
        has_subnormals=True,
        is_twos_complement=False,
    )


@np.errstate(all="ignore")
def round_to(x, info, rounding="nearest", saturate=False, noise=None):
    """In float64."""
    x = np.asarray(x).astype(np.float64)
    bits = np.asarray(noise).astype(np.int64) if rounding == "stochastic" else None
    return gfloat.round_ndarray(info, x, MODES[rounding], saturate, bits, 16)
