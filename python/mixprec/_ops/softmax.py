"""Softmax and its logarithm."""

from .. import _native
from .._core.arrays import Array
from .._core.formats import FormatLike


def softmax(x: Array, axis: int = -1, *, out: Array | None = None, out_dtype: FormatLike | None = None) -> Array:
    """``exp(x) / sum(exp(x))`` along an axis, worked out in float32.

    -inf gets probability 0. A row that holds a NaN or +inf, or nothing but -inf, comes out all NaN.

    Args:
        x: A floating-point array with any strides.
        axis: Any but the last costs a transposing copy each way.
        out: Where to write. It may be any view that does not overlap `x`.
        out_dtype: The result's dtype. By default it is `out`'s, else float32 under `autocast`, else `x`'s.
    """
    return _native.softmax(x, axis, out, out_dtype)


def softmax_backward(
    dy: Array, y: Array, axis: int = -1, *, out: Array | None = None, out_dtype: FormatLike | None = None
) -> Array:
    """The gradient of x, given ``y = softmax(x, axis)`` and its gradient `dy`. By default it has `y`'s dtype."""
    return _native.softmax_backward(dy, y, axis, out, out_dtype)


def log_softmax(x: Array, axis: int = -1, *, out: Array | None = None, out_dtype: FormatLike | None = None) -> Array:
    """``x - log(sum(exp(x)))`` along an axis, worked out in float32. Arguments and NaNs are as for `softmax`."""
    return _native.log_softmax(x, axis, out, out_dtype)


def log_softmax_backward(
    dy: Array, y: Array, axis: int = -1, *, out: Array | None = None, out_dtype: FormatLike | None = None
) -> Array:
    """The gradient of x, given ``y = log_softmax(x, axis)`` and its gradient `dy`. By default it has `y`'s dtype."""
    return _native.log_softmax_backward(dy, y, axis, out, out_dtype)
