"""Random inputs. Drawing each element would take longer than all the kernels do, so arrays are cut from a pool."""

import functools

import numpy as np

from .._core.arrays import Array, Shape
from .._core.formats import FP64, NAMED

DTYPES = {type_.name: type_.dtype for type_ in (FP64, *NAMED)}

_POOL_LENGTH = 262_147  # This length is prime, so the data's period matches no row and no tile.


@functools.cache
def _pool(kind: str, fmt: str) -> Array:
    rng = np.random.default_rng(0)
    if kind == "integers":
        return rng.integers(-3, 4, _POOL_LENGTH).astype(np.float32).astype(DTYPES[fmt])
    return (rng.standard_normal(_POOL_LENGTH) * 2.0 ** rng.integers(-2, 3, _POOL_LENGTH)).astype(DTYPES[fmt])


class Data:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def integers(self, shape: Shape, fmt: str) -> Array:
        """Integers from -3 to 3. Thousands of their products sum to far less than 2^14, so any tensor core is exact."""
        return self._cut(_pool("integers", fmt), shape)

    def normal(self, shape: Shape, fmt: str) -> Array:
        """Normal values times powers of two from 1/4 to 4."""
        return self._cut(_pool("normal", fmt), shape)

    def with_values(self, x: Array, *values: float) -> Array:
        """`x`, with each value written to a random place in it."""
        with np.errstate(all="ignore"):
            x.flat[self.rng.integers(x.size, size=len(values))] = np.array(values).astype(x.dtype)
        return x

    def _cut(self, pool: Array, shape: Shape) -> Array:
        return np.resize(np.roll(pool, self.rng.integers(len(pool))), shape)
