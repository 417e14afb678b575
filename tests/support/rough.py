"""Random arrays in awkward places, and calls on them that are watched for stray writes."""

import math

import numpy as np
import pytest

from reference.rounding import DTYPES
from support.checks import normal, poison

STORED = ("fp64", "fp32", "bf16", "fp16", "e4m3", "e5m2")
WIDE = STORED[1:4]
SPECIAL = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -(2.0**-24), 448, 65504, -3e38])


class Trial:
    """One call's arguments, on a backend. Each lies in a larger array of 0xFF bytes."""

    def __init__(self, rng, backend):
        self.rng, self.backend, self._homes = rng, backend, []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, fewest_axes=0, least=0, most_elements=3000):
        while True:
            lengths = [max(least, self.pick(0, 1, 1, 2, 2, 3, 3, 5, 7, 16, 17, 33, 128, 129, 300)) for _ in range(4)]
            shape = tuple(lengths[: self.rng.integers(fewest_axes, 5)])
            if math.prod(filter(None, shape)) <= most_elements:
                return shape

    def values(self, shape, formats=STORED, special=None):
        x = normal(self.rng, shape, "fp64", spread=2)
        if self.pick(False, False, True) if special is None else special:
            x = np.where(self.rng.random(shape) < 0.05, self.rng.choice(SPECIAL, shape), x)
        with np.errstate(all="ignore"):
            return np.asarray(x).astype(DTYPES[self.pick(*formats)])

    def put(self, x, written=False):
        """Place x with its axes in any order, gaps, reversals and, on the host, any alignment and byte order."""
        order = self.rng.permutation(x.ndim) if self.pick(False, True) else np.arange(x.ndim)
        plain = self.pick(False, True)
        steps = [1 if plain else self.pick(1, 1, -1, 2) for _ in order]
        shape = [
            x.shape[axis] * abs(step) + (0 if plain else self.pick(0, 1))
            for axis, step in zip(order, steps, strict=True)
        ]
        start, size = self.pick(0, 1, 16), math.prod(shape)
        whole = poison(start + size + 16, x.dtype)
        if not self.backend.on_gpu and self.pick(False, False, True):
            whole = poison(whole.nbytes + 1, np.uint8)[1:].view(x.dtype)
        if (
            not (self.backend.on_gpu or written)
            and x.dtype.kind in "fi"
            and x.itemsize > 1
            and self.pick(False, False, True)
        ):
            whole = whole.view(x.dtype.newbyteorder())

        def view(array):
            block = array[start : start + size].reshape(tuple(shape))
            block = block[(*(slice(x.shape[axis] * abs(step)) for axis, step in zip(order, steps, strict=True)), ...)]
            block = block[(*(slice(None, None, step) for step in steps), ...)]
            back = np.argsort(order).tolist()
            return block.transpose(back) if isinstance(block, np.ndarray) else block._view.permuted(back).as_array()

        view(whole)[...] = x
        placed = self.backend.put(whole) if self.backend.on_gpu else whole
        self._homes.append((whole.copy(), placed, view, written))
        return view(placed)

    def get(self, array):
        return np.array(self.backend.get(array))

    def call(self, function, *arguments, result=None, **options):
        """The result on the host. Given its shape and dtype as `result`, the call may get an `out`, good or bad."""
        if result is not None:
            shape, dtype = result
            first = next(iter(arguments), None)
            same = (getattr(first, "shape", None), getattr(first, "dtype", None)) == result and math.prod(shape)
            bad = self.pick(
                self.put(poison((*shape, 2), dtype)), self.put(poison(shape, np.int32)), *[first] * bool(same)
            )
            with pytest.raises((TypeError, ValueError), match=f"{function.__name__}: out"):
                function(*arguments, **options, out=bad)
            if self.pick(False, True):
                options["out"] = self.put(poison(shape, dtype), written=True)
        returned = function(*arguments, **options)
        self.check_bounds()
        if "out" in options and result is not None:
            assert (returned[0] if isinstance(returned, tuple) else returned) is options["out"]
        return returned

    def check_bounds(self):
        for before, placed, view, written in self._homes:
            after = self.get(placed)
            if written:
                view(after)[...] = view(before)
            assert after.tobytes() == before.tobytes()
