"""Quantisation, one block at a time."""

import math

import numpy as np

from .rounding import FORMATS, cast, store


def blocks(shape, block):
    """The shape of the scales, and for each its index and the slices that it covers."""
    if block is None:
        return (), [((), ...)]
    sides = (*[1] * len(shape), *block)[-len(shape) :]
    counts = tuple(1 if side == -1 else math.ceil(length / side) for length, side in zip(shape, sides, strict=True))

    def cover(index):
        return tuple(slice(None) if s == -1 else slice(i * s, (i + 1) * s) for i, s in zip(index, sides, strict=True))

    return counts, [(index, cover(index)) for index in np.ndindex(*counts)]


def spread(scale, shape, block):
    """Each element's scale."""
    result = np.empty(shape, np.float32)
    for index, cover in blocks(shape, block)[1]:
        result[cover] = scale[index]
    return result


@np.errstate(all="ignore")
def quantize(x, fmt="e4m3", block=None, rounding="nearest", random_bits=None, power_of_two=False, amax_floor=0.0):
    x = np.asarray(x).astype(np.float32)
    shape, covers = blocks(x.shape, block)
    multipliers = np.empty(shape, np.float32)
    for index, cover in covers:
        amax = np.max(np.abs(x[cover]), initial=np.float32(amax_floor))
        if not np.isfinite(amax):
            multiplier = np.nan
        elif amax == 0:
            multiplier = 1
        else:
            multiplier = min(np.float32(FORMATS[fmt].max) / amax, np.float32(2.0**126))
            if power_of_two:
                multiplier = 2.0 ** (math.frexp(multiplier)[1] - 1)
        multipliers[index] = multiplier
    codes = cast(x * spread(multipliers, x.shape, block), fmt, rounding, saturate=True, random_bits=random_bits)
    return codes, store(np.float32(1) / multipliers, "fp32")


@np.errstate(all="ignore")
def dequantize(codes, scale, block, fmt="fp32"):
    factors, codes = spread(scale, codes.shape, block), codes.astype(np.float32)
    product, exact, largest = codes * factors, codes.astype(np.float64) * factors, FORMATS[fmt].max
    is_held = np.abs(exact) <= 2.0 ** math.frexp(largest)[1]
    return cast(np.where(is_held, np.clip(product, -largest, largest), product), fmt)
