"""Master weights and Kahan remainders, checked against weights that may have been written from outside."""

from types import ModuleType

import numpy as np

from .. import _native
from .._core.arrays import Array
from .._ops.cast import cast

EXTRAS = ("master", "remainder")


def checked_extra(xp: ModuleType, weights: Array, name: str, extra: Array) -> Array:
    """The master or the remainder that the next step would start from.

    The update kernel applies this rule itself (`full_weight` in csrc/numerics/adamw.hpp). This function serves a state
    dict, which must not change the state. `xp` is the arrays' library, NumPy or PyTorch.
    """
    wide = cast(weights, "fp32")
    with np.errstate(all="ignore"):
        implied = extra if name == "master" else wide + cast(extra, "fp32") * _native.REMAINDER_FACTOR
    belongs = cast(implied, weights.dtype).view(xp.int16) == weights.view(xp.int16)
    return xp.where(belongs, extra, wide if name == "master" else xp.zeros_like(extra))
