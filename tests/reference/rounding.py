"""Rounding by exact float64 arithmetic on values; no bit tricks."""

from typing import NamedTuple

import ml_dtypes
import numpy as np


class Spec(NamedTuple):
    dtype: type
    mantissa_bits: int
    min_exponent: int
    max: float
    has_infinity: bool = True


FORMATS = {
    "fp32": Spec(np.float32, 23, -126, (2 - 2.0**-23) * 2.0**127),
    "tf32": Spec(np.float32, 10, -126, (2 - 2.0**-10) * 2.0**127),
    "bf16": Spec(ml_dtypes.bfloat16, 7, -126, (2 - 2.0**-7) * 2.0**127),
    "fp16": Spec(np.float16, 10, -14, 65504.0),
    "e4m3": Spec(ml_dtypes.float8_e4m3fn, 3, -6, 448.0, has_infinity=False),
    "e5m2": Spec(ml_dtypes.float8_e5m2, 2, -14, 57344.0),
}
DTYPES = {"fp64": np.float64, **{name: spec.dtype for name, spec in FORMATS.items()}}


def values(x):
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def gap(x, spec):
    """The distance between the format's values around finite x."""
    exponent = np.where(x == 0, spec.min_exponent, np.frexp(x)[1] - 1)
    return np.ldexp(1.0, np.maximum(exponent, spec.min_exponent) - spec.mantissa_bits)


@np.errstate(all="ignore")
def round_to(x, spec, rounding="nearest", saturate=False, random_bits=None):
    """Round x to the format `spec`, in float64."""
    x = values(x)
    magnitude = np.where(np.isfinite(x), np.abs(x), 0)
    unit = gap(magnitude, spec)
    steps = magnitude / unit
    below = np.floor(steps)
    fraction = steps - below
    if rounding == "nearest":
        up = (fraction > 0.5) | ((fraction == 0.5) & (below % 2 == 1))
    elif rounding == "stochastic":
        up = np.floor(fraction * 2**16) + random_bits >= 2**16
    else:
        up = False
    rounded = (below + up) * unit

    beyond = spec.max if saturate else np.inf if spec.has_infinity else np.nan
    rounded = np.where(rounded > spec.max, spec.max if rounding == "toward_zero" else beyond, rounded)
    rounded = np.where(np.isinf(x), beyond, rounded)
    return np.where(np.isnan(x), np.nan, np.copysign(rounded, x))


def cast(x, fmt, rounding="nearest", saturate=False, random_bits=None):
    return store(round_to(x, FORMATS[fmt], rounding, saturate, random_bits), fmt)


@np.errstate(all="ignore")
def store(exact, fmt):
    """Values that the format holds, in its dtype. NaN gets the sign clear and every other bit set."""
    stored = np.array(exact).astype(FORMATS[fmt].dtype)
    nan_bits = 0x7FFFE000 if fmt == "tf32" else (1 << 8 * stored.itemsize - 1) - 1
    stored.view(f"u{stored.itemsize}")[np.isnan(exact)] = nan_bits
    return stored


def every_code(fmt):
    """Every bit pattern of an 8- or 16-bit format, or of tf32."""
    if fmt == "tf32":
        return (np.arange(1 << 19, dtype=np.uint32) << 13).view(np.float32)
    size = np.dtype(DTYPES[fmt]).itemsize
    return np.arange(1 << 8 * size, dtype=f"u{size}").view(DTYPES[fmt])


@np.errstate(all="ignore")
def boundaries(fmt, dtype):
    """Every value of the format and every midpoint, with one step past its end, and their neighbours in dtype."""
    spec = FORMATS[fmt]
    points = values(every_code(fmt))
    points = np.unique(np.append(np.abs(points[np.isfinite(points)]), spec.max + gap(np.float64(spec.max), spec)))
    points = np.concatenate([points, (points[:-1] + points[1:]) / 2]).astype(dtype)
    points = np.concatenate([points, np.nextafter(points, dtype(np.inf)), np.nextafter(points, dtype(-np.inf))])
    return np.concatenate([points, -points, np.array([np.inf, -np.inf, np.nan, -np.nan], dtype)])
