"""Softmax and its logarithm."""

from .._core.arguments import integer
from .._core.arrays import Array
from .._core.autograd import without_gradient
from .._core.formats import FormatLike
from .rowwise_call import Island, Result, RowFunction


def _along_axis(
    call: Island, kernel: RowFunction, name: str, axis: int, out: Array | None, out_dtype: FormatLike | None
) -> Array:
    shape = call.require_axes(name, 1, "(..., n)")
    call.require_shape("dy", shape, f"like {name}")
    axis = integer(call.function, "axis", axis, -len(shape), len(shape) - 1) % len(shape)
    axis = -1 if axis == len(shape) - 1 else axis
    result = Result(call, shape, call.types[name], out, out_dtype, axis)
    if size := call.views[name].size:
        dy = call.operand("dy", axis) if "dy" in call.views else None
        call.run_rows(kernel, (size // shape[axis], shape[axis]), call.operand(name, axis), dy, result.elements)
    return result.finish()


@without_gradient
def softmax(x: Array, axis: int = -1, *, out: Array | None = None, out_dtype: FormatLike | None = None) -> Array:
    """``exp(x) / sum(exp(x))`` along an axis, worked out in float32.

    -inf gets probability 0. A row that holds a NaN or +inf, or nothing but -inf, comes out all NaN.

    Args:
        x: A floating-point array with any strides.
        axis: Any but the last costs a transposing copy each way.
        out: Where to write. It may be any view that does not overlap `x`.
        out_dtype: The result's dtype. By default it is `out`'s, else float32 under `autocast`, else `x`'s.
    """
    return _along_axis(Island("softmax", {"x": x}), RowFunction.SOFTMAX, "x", axis, out, out_dtype)


@without_gradient
def softmax_backward(
    dy: Array, y: Array, axis: int = -1, *, out: Array | None = None, out_dtype: FormatLike | None = None
) -> Array:
    """The gradient of x, given ``y = softmax(x, axis)`` and its gradient `dy`. By default it has `y`'s dtype."""
    call = Island("softmax_backward", {"y": y, "dy": dy})
    return _along_axis(call, RowFunction.SOFTMAX_BACKWARD, "y", axis, out, out_dtype)


@without_gradient
def log_softmax(x: Array, axis: int = -1, *, out: Array | None = None, out_dtype: FormatLike | None = None) -> Array:
    """``x - log(sum(exp(x)))`` along an axis, worked out in float32. Arguments and NaNs are as for `softmax`."""
    return _along_axis(Island("log_softmax", {"x": x}), RowFunction.LOG_SOFTMAX, "x", axis, out, out_dtype)


@without_gradient
def log_softmax_backward(
    dy: Array, y: Array, axis: int = -1, *, out: Array | None = None, out_dtype: FormatLike | None = None
) -> Array:
    """The gradient of x, given ``y = log_softmax(x, axis)`` and its gradient `dy`. By default it has `y`'s dtype."""
    call = Island("log_softmax_backward", {"y": y, "dy": dy})
    return _along_axis(call, RowFunction.LOG_SOFTMAX_BACKWARD, "y", axis, out, out_dtype)
