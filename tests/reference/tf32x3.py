"""A float32 product on tensor cores in exact fractions, as docs/guide/matmul.md defines it."""

import math

import numpy as np

from .rounding import FORMATS, cast, store, values
from .tensor_core import chain, fma

TF32 = ("tf32", "tf32")


def split(x):
    """The high and the low terms of a vector."""
    largest, largest_sum = FORMATS["tf32"].max, 2.0**128 - 2.0**106
    high = values(cast(np.clip(x, -largest, largest), "tf32"))
    low = values(cast((np.clip(x, -largest_sum, largest_sum) - high) * 1024, "tf32"))
    return np.where(np.isfinite(x), high, x), low


def in_turn(first, second):
    """Eight values of one vector, and then eight of the other."""
    return np.stack([first.reshape(-1, 8), second.reshape(-1, 8)], 1).ravel().tolist()


def dot(a, b, gpu):
    total = 0.0
    for k in range(0, len(a), 64):
        (a_high, a_low), (b_high, b_low) = (split(np.pad(x[k : k + 64], (0, max(k + 64 - len(x), 0)))) for x in (a, b))
        partial = chain(a_high.tolist(), b_high.tolist(), gpu, TF32)
        if math.isfinite(partial):
            partial = fma(chain(in_turn(a_low, a_high), in_turn(b_high, b_low), gpu, TF32), 1 / 1024, partial)
        total = fma(partial, 1.0, total)
    return total


def matmul(a, b, gpu):
    return store(np.array([[dot(row, column, gpu) for column in values(b).T] for row in values(a)]), "fp32")
