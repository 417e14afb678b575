"""The CPU's products by BLAS. csrc/ops/matmul/blas.cpp decodes the operands, and then calls these."""

import contextvars

import numpy as np

from .._core.arrays import Array
from .._core.threads import get_num_threads

# In multiply-adds times their bytes: 34 GFLOP of float32 for each thread. BLAS starts with as many as the pool does.
_MOST_WORK = 2**36 * get_num_threads()

# The extension calls the functions below in this context, where NumPy ignores overflow. np.errstate would take longer.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")

multiply_small = np.matmul


def multiply(left: Array, right: Array, bias: Array | None, result: Array, k_per_split: int) -> None:
    """``result = left @ right + bias`` in the dtype of `result`, which is contiguous."""
    if result.itemsize == 8:
        left, right = left.astype(np.float64, copy=False), right.astype(np.float64, copy=False)
    if right.ndim == 2 and left.ndim > 2:  # One large product is faster than a loop over small ones.
        left, result = left.reshape(-1, left.shape[-1]), result.reshape(-1, result.shape[-1])
    if k_per_split:
        _in_pieces(left[..., :k_per_split], right[..., :k_per_split, :], result)
        for k in range(k_per_split, left.shape[-1], k_per_split):
            split = slice(k, k + k_per_split)
            result += _in_pieces(left[..., split], right[..., split, :], np.empty_like(result))
    else:
        _in_pieces(left, right, result)
    if bias is not None:
        result += bias


def add(result: Array, term: Array) -> None:
    result += term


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
