"""Products on the CPU at its full speed: decode, then NumPy's BLAS."""

import itertools

import numpy as np

from ..._core.arrays import Array
from ..._core.call import Call
from ..._core.formats import FP32, FP64, TF32, DType
from ..._core.threads import get_num_threads
from ..cast import converted
from .operands import Operand
from .task import Task

# In multiply-adds times their bytes: 34 GFLOP of float32 for each thread. BLAS starts with as many as the pool does.
_MOST_WORK = 2**36 * get_num_threads()


def multiply(call: Call, task: Task) -> None:
    sum_type = FP64 if task.common is FP64 else FP32
    target, bias = task.out.data, task.bias

    def decoded(side: Operand, first: DType | None = None) -> Array:
        side = side if first in (None, FP64) else side.as_type(call, first)
        side = side if side.type in (FP64, TF32) else side.as_type(call, FP32)
        return side.data.as_numpy().astype(sum_type.dtype, copy=False)

    in_place = task.out.type is sum_type and not task.accumulate
    sums = call.stage(target) if in_place else call.scratch(target.shape, sum_type.dtype)
    left, result = decoded(task.a, task.common), sums.as_numpy()
    runs: list[tuple[object, slice]] = [(..., slice(None))]  # An index into b, and the rows that meet it.
    if task.ends is not None:
        edges = [0, *task.ends.as_numpy().tolist()]
        runs = [(group, slice(*rows)) for group, rows in enumerate(itertools.pairwise(edges)) if rows[0] < rows[1]]
        result[edges[-1] :] = 0
    with np.errstate(all="ignore"):
        for key, rows in runs:
            part = result[..., rows, :]
            _sum_parts(
                left[..., rows, :], decoded(task.b.matrix(key), task.common).mT, part, task.accumulation.k_per_split
            )
            if bias is not None:
                part += decoded(bias.matrix(key))
        if task.accumulate:
            result += decoded(task.out)
    if task.out.type is not sum_type:
        # Ctrl-C must not leave the sum added to a part of `out`.
        sums = converted(call, sums, sum_type, task.out.type, call.stage(target, False if task.accumulate else None))
    call.deliver(sums, target)


def _sum_parts(left: Array, right: Array, result: Array, k_per_split: int) -> None:
    if right.ndim == 2 and left.ndim > 2:  # One large product is faster than a loop over small ones.
        left, result = left.reshape(-1, left.shape[-1]), result.reshape(-1, result.shape[-1])
    depth = k_per_split or left.shape[-1]
    _in_pieces(left[..., :depth], right[..., :depth, :], result)
    for k in range(depth, left.shape[-1], depth):
        result += _in_pieces(left[..., k : k + depth], right[..., k : k + depth, :], np.empty_like(result))


def _in_pieces(left: Array, right: Array, result: Array) -> Array:
    """Halves the result until BLAS, which Ctrl-C cannot stop, needs under a second for a piece."""
    if result.size * left.shape[-1] * result.itemsize <= _MOST_WORK:
        return np.matmul(left, right, out=result)
    left, right = (np.broadcast_to(side, (*result.shape[:-2], *side.shape[-2:])) for side in (left, right))
    axis = next((axis for axis, length in enumerate(result.shape[:-2]) if length > 1), None)
    if axis is None:
        axis = result.ndim - (2 if result.shape[-2] >= result.shape[-1] else 1)
    if result.shape[axis] == 1:
        return np.matmul(left, right, out=result)
    lefts = [left] * 2 if axis == result.ndim - 1 else np.array_split(left, 2, axis)
    rights = [right] * 2 if axis == result.ndim - 2 else np.array_split(right, 2, axis)
    for halves in zip(lefts, rights, np.array_split(result, 2, axis), strict=True):
        _in_pieces(*halves)
    return result
