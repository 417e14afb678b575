"""A product that has passed every check, as a back end gets it."""

from typing import NamedTuple

from .._arrays import View
from .._formats import Type
from .accumulation import Accumulation
from .operands import Operand


class Task(NamedTuple):
    """No length is zero. All but `out` are on the device that computes."""

    a: Operand
    b: Operand
    common: Type | None  # What both operands become before they are multiplied; None if they stay fp8.
    accumulation: Accumulation
    bias: Operand | None
    accumulate: bool
    ends: View | None  # With groups, the leading axis of b and of the bias, if they have one, counts them.
    out: Operand
