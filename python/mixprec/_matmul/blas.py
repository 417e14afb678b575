"""Products on the CPU at its full speed: decode, then NumPy's BLAS."""

import numpy as np

from .._arrays import View
from .._call import Call
from .._cast import converted
from .._formats import FP32, FP64, TF32, Type
from .operands import Operand


def multiply(call: Call, a: Operand, b: Operand, target: View, target_type: Type) -> None:
    sum_type = FP64 if FP64 in (a.type, b.type) else FP32
    left, right = (
        (side if side.type in (FP64, TF32) else side.as_type(call, FP32))
        .data.as_numpy()
        .astype(sum_type.dtype, copy=False)
        for side in (a, b)
    )
    sums = call.stage(target) if target_type is sum_type else call.scratch(target.shape, sum_type.dtype)
    result = sums.as_numpy()
    if right.ndim == 2 and left.ndim > 2:  # One large product is faster than a loop over small ones.
        left, result = left.reshape(-1, left.shape[-1]), result.reshape(-1, result.shape[-1])
    with np.errstate(all="ignore"):
        np.matmul(left, right.mT, out=result)
    if target_type is not sum_type:
        sums = converted(call, sums, sum_type, target_type, call.stage(target))
    call.deliver(sums, target)
