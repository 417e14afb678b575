"""A product as the caller asks for it, and as a back end gets it."""

from typing import NamedTuple

from ..._core.arrays import Array, View
from ..._core.formats import DType, FormatLike
from .accumulation import Accumulation
from .operands import Operand


class Options(NamedTuple):
    """As the caller gave them."""

    out: Array | None
    out_dtype: FormatLike | None
    accumulate: object
    compute: FormatLike | None
    promote_every: object
    split_k: object
    emulate: object


class Task(NamedTuple):
    """It has passed every check, and no length is zero. All but `out` are on the device that computes."""

    a: Operand
    b: Operand
    common: DType | None  # What both operands become before they are multiplied; None if they stay fp8.
    accumulation: Accumulation
    bias: Operand | None
    accumulate: bool
    ends: View | None  # With groups, the leading axis of b and of the bias, if they have one, counts them.
    out: Operand
