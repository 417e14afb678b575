"""The block and integer formats, from the formulas in docs/guide/formats.md, in float32 and float64 arithmetic."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from .rounding import DTYPES, FORMATS, Spec, cast, round_to, store

E8M0 = ml_dtypes.float8_e8m0fnu
E2M1 = Spec(ml_dtypes.float4_e2m1fn, 1, 0, 6.0, has_infinity=False)
E2M1_VALUES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCKS = {"mxfp8": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16), "int8": (1, -1), "int4": (1, 128)}
F32 = np.float32


class Parts(NamedTuple):
    data: np.ndarray
    scale: np.ndarray
    tensor_scale: np.ndarray | None = None


def _sides(shape, block):
    """The side of a block along each axis that it may span."""
    axes = range(-min(len(shape), 2), 0)
    return {axis: max(shape[axis], 1) if block[axis] == -1 else block[axis] for axis in axes}


def block_amaxes(x, block):
    amax = np.abs(x)
    for axis, side in _sides(x.shape, block).items():
        amax = np.maximum.reduceat(amax, np.arange(0, x.shape[axis], side), axis)
    return amax


def spread(per_block, shape, block):
    for axis, side in _sides(shape, block).items():
        per_block = per_block.take(np.arange(shape[axis]) // side, axis)
    return per_block


def pack(codes):
    codes = np.pad(codes.astype(np.uint8) & 15, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack(data, width):
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)[..., :width]


def mx_exponents(amax, spec, rule):
    """The exponent of each block's scale."""
    top = math.frexp(spec.max)[1] - 1
    if rule == "up":
        fraction, exponent = np.frexp((amax * F32(1 / spec.max)).astype(np.float64))
        exponent = exponent - (fraction == 0.5)
        return np.maximum(np.where(fraction == 0, -127, exponent), -127)
    fraction, exponent = np.frexp(amax.astype(np.float64))
    if rule == "even":
        exponent = exponent + (fraction >= 1 - 2.0 ** -(spec.mantissa_bits + 2))
    return np.maximum(np.where(amax == 0, -127, exponent - 1 - top), -127)


def _ratio(largest, amax):
    ratio = np.where(amax == 0, F32(1), np.minimum(F32(largest) / amax, F32(2.0**126)))
    return np.where(np.isfinite(amax), ratio, F32(np.nan))


@np.errstate(all="ignore")
def quantize(x, scheme, block=None, rounding="nearest", random_bits=None, scale_rule="up"):
    x, block, tensor_scale = np.asarray(x).astype(F32), block or BLOCKS[scheme], None
    amax = block_amaxes(x, block)
    if scheme.startswith("mx"):
        exponent = mx_exponents(amax, FORMATS["e4m3"] if scheme == "mxfp8" else E2M1, scale_rule)
        scale = np.where(np.isfinite(amax), exponent + 127, 255).astype(np.uint8).view(E8M0)
        multiplier = np.where(np.isfinite(amax), 2.0**-exponent, np.nan).astype(F32)
    elif scheme == "nvfp4":
        ratio = _ratio(2688, amax.max())
        tensor_scale = store(F32(1) / ratio, "fp32")
        scale = cast(amax * (ratio * F32(1 / 6)), "e4m3", saturate=True)
        multiplier = np.minimum(F32(1) / (scale.astype(F32) * tensor_scale), np.finfo(F32).max)
        multiplier[scale.astype(F32) == 0] = np.nan
    else:
        multiplier = _ratio(127.5 if scheme == "int8" else 7.5, amax)
        scale = store(F32(1) / multiplier, "fp32")

    scaled = x * spread(multiplier, x.shape, block)
    if scheme == "mxfp8":
        return Parts(cast(scaled, "e4m3", rounding, True, random_bits), scale)
    scaled = np.where(np.isnan(scaled), 0, scaled)
    if scheme.endswith("fp4"):
        rounded = round_to(scaled, E2M1, rounding, True, random_bits)
        codes = np.searchsorted(E2M1_VALUES[:8], np.abs(rounded)) + 8 * np.signbit(rounded)
        return Parts(pack(codes), scale, tensor_scale)
    whole = round_to(scaled, Spec(None, 20, 20, 2.0**20), rounding, True, random_bits)  # Its step is 1 throughout.
    if scheme == "int8":
        return Parts(np.clip(whole, -128, 127).astype(np.int8), scale)
    return Parts(pack(np.clip(whole, -8, 7).astype(np.int8)), scale)


@np.errstate(all="ignore")
def dequantize(parts, scheme, shape, block=None, fmt="fp32"):
    data, scale, tensor_scale = parts
    if scheme.endswith("fp4"):
        codes = E2M1_VALUES[unpack(data, shape[-1])]
    else:
        codes = (((unpack(data, shape[-1]) ^ 8).astype(int) - 8) if scheme == "int4" else data).astype(F32)
    factors = spread(scale.astype(F32), shape, block or BLOCKS[scheme])
    product, exact = codes * factors, codes.astype(np.float64) * factors
    if tensor_scale is not None:
        product, exact = product * tensor_scale, exact * tensor_scale
    largest, share = FORMATS[fmt].max, {"int8": 127.5 / 128, "int4": 7.5 / 8}.get(scheme, 1)
    is_held = np.abs(exact) * share <= 2.0 ** math.frexp(largest)[1]
    return cast(np.where(is_held, np.clip(product, -largest, largest), product), fmt)


def random_parts(rng, scheme, shape, block=None, spread_of_scales=12):
    """Any codes, under scales of many sizes."""
    scale_shape = block_amaxes(np.zeros(shape, F32), block or BLOCKS[scheme]).shape
    data = rng.integers(0, 256, shape, np.uint8)
    data = pack(data) if scheme[-1] == "4" else data.view(np.int8 if scheme == "int8" else DTYPES["e4m3"])
    if scheme == "nvfp4":
        return Parts(data, rng.integers(0, 256, scale_shape, np.uint8).view(DTYPES["e4m3"]), np.array(0.3, F32))
    exponents = rng.integers(-spread_of_scales, spread_of_scales + 1, scale_shape)
    if scheme.startswith("mx"):
        return Parts(data, (exponents + 127).astype(np.uint8).view(E8M0))
    return Parts(data, F32(rng.standard_normal(scale_shape) * 2.0**exponents))
