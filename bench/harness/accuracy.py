"""Errors against float64. Only sampled rows of a large array reach the host, and NumPy decodes them."""

from typing import Any

import numpy as np

import mixprec as mxp

SHORTEST_ROW = 16  # A shorter row can be so near zero that a right result looks far off.


def sample(length: int, count: int) -> Any:
    """Sorted indices at random, with the first and the last, where edges go wrong."""
    return np.unique([0, length - 1, *np.random.default_rng(length).integers(0, length, max(count - 2, 0))])


def bits(array: Any) -> Any:
    """CuPy copies, indexes and compares fp8 only as integers."""
    return array.view(f"u{array.itemsize}")


def _nibble_values(matrix: mxp.Quantized, codes: Any) -> Any:
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    table = np.r_[magnitudes, -magnitudes] if matrix.format else np.r_[0.0:8, -8:0]
    return table[codes.astype(int) % 16]


def rows_of(matrix: Any, rows: Any) -> Any:
    """The chosen rows in float64 on the host, from a NumPy or CuPy matrix or a Quantized of one."""
    if not isinstance(matrix, mxp.Quantized):
        return mxp.to_host(bits(matrix)[rows]).view(matrix.dtype).astype(np.float64)
    if matrix.data.dtype != np.uint8:
        codes = rows_of(matrix.data, rows)
    elif matrix.data.shape[0] != matrix.shape[0]:  # Its pairs lie down the columns.
        codes = _nibble_values(matrix, rows_of(matrix.data, rows // 2) // 16 ** (rows[:, None] % 2))
    else:
        pairs = rows_of(matrix.data, rows)
        codes = _nibble_values(matrix, np.stack([pairs, pairs // 16], -1).reshape(len(rows), -1)[:, : matrix.shape[1]])
    if matrix.tensor_scale is not None:
        codes *= mxp.to_host(matrix.tensor_scale)
    if matrix.block is None:
        return codes * mxp.to_host(matrix.scale)
    height, width = (side if side > 0 else length for side, length in zip(matrix.block, matrix.shape, strict=True))
    return codes * rows_of(matrix.scale, rows // height)[:, np.arange(matrix.shape[1]) // width]


def require_close(actual: Any, expected: Any, tolerance: float) -> float:
    """The error in relative 2-norm, of arrays of one library. Every row must be within `tolerance` by itself."""
    if actual.shape != expected.shape:
        raise AssertionError(f"a result has shape {actual.shape}, not {expected.shape}")
    if expected.ndim > 1 and expected.shape[-1] < SHORTEST_ROW:
        actual, expected = actual.ravel(), expected.ravel()
    expected = np.atleast_2d(expected).astype(np.float64, copy=False)
    misses, sizes = ((each * each).sum(-1) for each in (np.atleast_2d(actual).astype(np.float64) - expected, expected))
    misses, sizes = mxp.to_host(misses), mxp.to_host(sizes)
    if not (worst := np.sqrt(np.max(misses / sizes))) <= tolerance:
        raise AssertionError(f"a result is off by {worst:.3g}, more than {tolerance:.3g}")
    return float(np.sqrt(misses.sum() / sizes.sum()))
