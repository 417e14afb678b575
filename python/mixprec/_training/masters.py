"""Masters and Kahan remainders whose weights were written from outside. A step checks them by itself."""

from types import ModuleType

import numpy as np

from .._core.arrays import Array
from .._ops.cast import cast

EXTRAS = ("master", "remainder")


def taken_up(xp: ModuleType, weights: Array, name: str, extra: Array) -> Array:
    """A master or a remainder as the next step would take it, by the rule of csrc/numerics/adamw.hpp.

    `xp` is the arrays' library, NumPy or PyTorch.
    """
    wide = cast(weights, "fp32")
    with np.errstate(all="ignore"):
        implied = extra if name == "master" else wide + cast(extra, "fp32") * (1 - 2**-9)
    belongs = cast(implied, weights.dtype).view(xp.int16) == weights.view(xp.int16)
    return xp.where(belongs, extra, wide if name == "master" else xp.zeros_like(extra))
