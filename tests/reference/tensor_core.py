"""A tensor core's dot product in exact fractions, as docs/reference/tensor-cores.md defines it."""

import math
from fractions import Fraction

import numpy as np

from .rounding import FORMATS, cast, store, values

FP8 = ("e4m3", "e5m2")


def parameters(gpu, fmt):
    """Products in a block, bits kept of each term, bits kept of the sum, and the floor of the exponent."""
    if fmt in FP8:
        return {"ada": 16, "h100": 32}[gpu], 13, 13, -math.inf
    if gpu == "v100":
        return 4, 23, 23, -math.inf
    if gpu in ("a100", "ada"):
        return 4 if fmt == "tf32" else 8, 24, 23, -132
    return 8 if fmt == "tf32" else 16, 25, 23, -133


def exponent(x, fmt):
    return max(math.frexp(x)[1] - 1, FORMATS[fmt].min_exponent)


def cut(x, power):
    unit = Fraction(2) ** power
    return math.trunc(x / unit) * unit


def block(pairs, c, formats, kept_bits, result_bits, floor):
    special = sum(a * b for a, b in pairs if not math.isfinite(a * b)) + c
    if not math.isfinite(special):
        return special
    terms = [(Fraction(a * b), exponent(a, formats[0]) + exponent(b, formats[1])) for a, b in pairs if a * b]
    terms += [(Fraction(c), exponent(c, "fp32"))] if c else []
    if not terms:
        return 0.0
    largest = max(floor, *(power for _, power in terms))
    total = sum(cut(term, largest - kept_bits) for term, _ in terms)
    if abs(total) >= 2**128:
        return math.copysign(math.inf, total)
    return float(cut(total, exponent(total, "fp32") - result_bits))


def rounded(exact):
    """A fraction or a float to the nearest float32, once."""
    if isinstance(exact, Fraction) and exact:
        unit = Fraction(2) ** (exponent(exact, "fp32") - 23)
        exact = math.copysign(round(exact / unit) * unit, exact)
    return float(cast(float(exact), "fp32"))


def fma(a, b, c):
    exact = Fraction(a) * Fraction(b) + Fraction(c) if math.isfinite(a * b + c) else 0
    return rounded(exact or a * b + c)


def chain(a, b, gpu, formats, c=0.0):
    pairs = list(zip(a, b, strict=True))
    if formats[0] in FP8 and gpu == "b200":
        for start in range(0, len(pairs), 32):
            total = 0.0
            for residues in ((0, 1), (2, 3)):
                chosen = [pair for k, pair in enumerate(pairs[start : start + 32]) if k % 4 in residues]
                total = block(chosen, total, ("fp16", "fp16"), *parameters(gpu, "fp16")[1:])
            c = fma(total, 1.0, c)
        return c
    if formats[0] in FP8 and gpu in ("v100", "a100"):
        formats = ("fp16", "fp16")
    length, *rule = parameters(gpu, formats[0])
    for start in range(0, len(pairs), length):
        c = block(pairs[start : start + length], c, formats, *rule)
    return c


def matmul(a, b, gpu, formats, promote_every=None, scales=None, along_k=False):
    """`scales` holds each element's scale, for a and for b."""
    a, b = values(a), values(b)
    sa, sb = (np.ones_like(a), np.ones_like(b)) if scales is None else map(values, scales)
    result = np.empty((a.shape[0], b.shape[1]))
    for i, j in np.ndindex(*result.shape):
        row, column = a[i].tolist(), b[:, j].tolist()
        total = 0.0 if promote_every else chain(row, column, gpu, formats)
        for k in range(0, len(row), promote_every) if promote_every else ():
            partial = chain(row[k : k + promote_every], column[k : k + promote_every], gpu, formats)
            total = fma(partial, rounded(sa[i, k] * sb[k, j]) if along_k else 1.0, total)
        result[i, j] = total if along_k else rounded(total * rounded(sa[i, 0] * sb[0, j]))
    return store(result, "fp32")
