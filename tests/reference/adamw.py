"""One AdamW step in NumPy's float32, with the roundings of the reference casts."""

import numpy as np

from . import philox
from .rounding import cast

F = np.float32
NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


class AdamW:
    def __init__(self, weights, place, update, moments, seed, lr, betas, eps, weight_decay):
        self.weights, self.place, self.moments, self.seed = weights, place, moments, seed
        self.update = "nearest" if weights.dtype == F else update
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        self.master, self.steps = weights.astype(F), 0
        self.first = self.second = self.remainder = np.zeros(weights.shape, F)

    def rounded(self, x, fmt, stochastic, slot):
        random_bits = philox.random_bits(x.shape, self.seed, 4 * self.place + slot, self.steps - 1)
        return cast(x, fmt, "stochastic" if stochastic else "nearest", random_bits=random_bits)

    def taken_up(self):
        """The master and the remainder, dropped wherever an outside write to the weights has made them stale."""
        weights, fmt = self.weights.astype(F), NAMES[self.weights.dtype.name]
        rounded = cast(self.master, fmt).astype(F)
        master = np.where((rounded == weights) & (np.signbit(rounded) == np.signbit(weights)), self.master, weights)
        with np.errstate(all="ignore"):
            toward = np.copysign(F(np.inf), self.remainder).astype(self.weights.dtype)
            gap = abs(np.nextafter(self.weights, toward).astype(np.float64) - weights)
        crosses_zero = (weights == 0) & (np.signbit(weights) != np.signbit(self.remainder))
        return master, np.where((abs(self.remainder) <= gap / 2) & ~crosses_zero, self.remainder, F(0))

    def step(self, gradient):
        self.master, self.remainder = self.taken_up()
        self.steps += 1
        beta1, beta2 = self.betas
        first = self.first + (gradient - self.first) * F(1 - beta1)
        second = self.second * F(beta2) + gradient * F(1 - beta2) * gradient
        root = np.sqrt(second) * F((1 - beta2**self.steps) ** -0.5) + F(self.eps)
        w = self.master if self.update == "master" else self.weights.astype(F)
        w = w + self.remainder if self.update == "kahan" else w
        self.master = w * F(1 - self.lr * self.weight_decay) - F(self.lr / (1 - beta1**self.steps)) * (first / root)
        self.weights = self.rounded(self.master, NAMES[self.weights.dtype.name], self.update == "stochastic", 0)
        self.remainder = cast(self.master - self.weights.astype(F), "bf16").astype(F)
        self.first, self.second = (
            self.rounded(x, self.moments, True, slot).astype(F) for slot, x in ((1, first), (2, second))
        )
