"""exp, log and pow."""

from .._core.arguments import number
from .._core.arrays import Array
from .._core.autograd import without_gradient
from .._core.formats import FormatLike
from .rowwise_call import Island, MapFunction, Result


def _map(
    function: str, kernel: MapFunction, x: Array, out: Array | None, out_dtype: FormatLike | None, exponent: float = 0.0
) -> Array:
    call = Island(function, {"x": x})
    view = call.views["x"]
    result = Result(call, view.shape, call.types["x"], out, out_dtype)
    call.run_map(kernel, view.size, call.operand("x"), result.elements, exponent=exponent)
    return result.finish()


@without_gradient
def exp(x: Array, *, out: Array | None = None, out_dtype: FormatLike | None = None) -> Array:
    """e to the power of each element, worked out in float32.

    Args:
        x: A floating-point array with any strides.
        out: Where to write. It may be any view that does not overlap `x`.
        out_dtype: The result's dtype. By default it is `out`'s, else float32 under `autocast`, else `x`'s.
    """
    return _map("exp", MapFunction.EXP, x, out, out_dtype)


@without_gradient
def log(x: Array, *, out: Array | None = None, out_dtype: FormatLike | None = None) -> Array:
    """The natural logarithm of each element: -inf at zero, and NaN below. Arguments are as for `exp`."""
    return _map("log", MapFunction.LOG, x, out, out_dtype)


@without_gradient
def pow(x: Array, p: float, *, out: Array | None = None, out_dtype: FormatLike | None = None) -> Array:
    """Each element to the power of the finite number `p`. The other arguments are as for `exp`.

    A negative element gives NaN unless `p` is whole. NaN stays NaN, even where `p` is 0.
    """
    return _map("pow", MapFunction.POW, x, out, out_dtype, number("pow", "p", p))
