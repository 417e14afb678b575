"""Sums of one line, an addition at a time."""

import math
from fractions import Fraction

import numpy as np

from . import philox


class Rounder:
    """Rounds exact rationals to a precision, with an exponent range too wide to matter unless it is given."""

    def __init__(self, precision, least_exponent=-2000, rounding="nearest", seed=0, first_counter=0):
        self.precision, self.least_exponent, self.rounding = precision, least_exponent, rounding
        self.seed, self.first_counter = seed, first_counter

    def __call__(self, exact, term, slot):
        size = abs(exact)
        if size == 0:
            return exact
        exponent = size.numerator.bit_length() - size.denominator.bit_length()  # Denominators are powers of two.
        unit = Fraction(2) ** (max(exponent, self.least_exponent) - self.precision + 1)
        steps = size / unit
        if self.rounding == "nearest":
            whole = round(steps)
        elif self.rounding == "stochastic":
            random_bits = int(philox.random_bits((1,), self.seed, first=8 * (self.first_counter + term) + slot)[0])
            whole = (math.floor(steps * 2**16) + random_bits) // 2**16
        else:
            whole = math.floor(steps)
        return whole * unit * (1 if exact > 0 else -1)


def total(line, method, rounder, squares=False):
    terms = [rounder(Fraction(float(x)) ** (1 + squares), i, 0) for i, x in enumerate(line)]
    if method == "pairwise":
        level = list(enumerate(terms))
        while len(level) > 1:
            pairs = [(i, rounder(a + b, j, 1)) for (i, a), (j, b) in zip(level[::2], level[1::2], strict=False)]
            level = pairs + level[2 * len(pairs) :]
        return float(level[0][1])
    result = error = Fraction(0)
    for i, term in enumerate(terms):
        if method == "kahan":
            term = rounder(term - error, i, 2)
        following = rounder(result + term, i, 1)
        if method == "kahan":
            error = rounder(rounder(following - result, i, 3) - term, i, 4)
        result = following
    return float(result)


@np.errstate(all="ignore")
def pairwise(x):
    """The pairwise sum along the first axis, in x's own dtype."""
    while len(x) > 1:
        x = np.concatenate([x[0:-1:2] + x[1::2], x[len(x) // 2 * 2 :]])
    return x[0]
