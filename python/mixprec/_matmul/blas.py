"""Products on the CPU at its full speed: decode, then NumPy's BLAS."""

import numpy as np

from .._arrays import Array
from .._call import Call
from .._cast import converted
from .._formats import FP32, FP64, TF32, Type
from .operands import Operand
from .task import Task


def multiply(call: Call, task: Task) -> None:
    sum_type = FP64 if task.common is FP64 else FP32
    target, bias = task.out.data, task.bias

    def decoded(side: Operand, first: Type | None = None) -> Array:
        side = side if first in (None, FP64) else side.as_type(call, first)
        side = side if side.type in (FP64, TF32) else side.as_type(call, FP32)
        return side.data.as_numpy().astype(sum_type.dtype, copy=False)

    in_place = task.out.type is sum_type and not task.accumulate
    sums = call.stage(target) if in_place else call.scratch(target.shape, sum_type.dtype)
    left, result, start = decoded(task.a, task.common), sums.as_numpy(), 0
    with np.errstate(all="ignore"):
        # Each group's matrix is decoded only if it has rows, and just before it is used.
        for group, end in enumerate([None] if task.ends is None else task.ends.as_numpy().tolist()):
            if end != start:
                rows, key = np.s_[..., start:end, :], ... if end is None else group
                right = decoded(task.b.matrix(key), task.common)
                _sum_parts(left[rows], right.mT, result[rows], task.accumulation.part_depth)
                if bias is not None:
                    result[rows] += decoded(bias.matrix(key))
            start = end
        if start is not None:
            result[start:] = 0
        if task.accumulate:
            result += decoded(task.out)
    if task.out.type is not sum_type:
        sums = converted(call, sums, sum_type, task.out.type, call.stage(target))
    call.deliver(sums, target)


def _sum_parts(left: Array, right: Array, result: Array, part_depth: int) -> None:
    if right.ndim == 2 and left.ndim > 2:  # One large product is faster than a loop over small ones.
        left, result = left.reshape(-1, left.shape[-1]), result.reshape(-1, result.shape[-1])
    depth = part_depth or left.shape[-1]
    np.matmul(left[..., :depth], right[..., :depth, :], out=result)
    for k in range(depth, left.shape[-1], depth):
        result += left[..., k : k + depth] @ right[..., k : k + depth, :]
