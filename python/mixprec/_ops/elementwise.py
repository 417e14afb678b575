"""Functions of each element, worked out in float32."""

from .. import _native
from .._core.arrays import Array
from .._core.formats import FormatLike


def exp(x: Array, *, out: Array | None = None, out_dtype: FormatLike | None = None) -> Array:
    """e to the power of each element, worked out in float32.

    Args:
        x: A floating-point array with any strides.
        out: Where to write. It may be any view that does not overlap `x`.
        out_dtype: The result's dtype. By default it is `out`'s, else float32 under `autocast`, else `x`'s.
    """
    return _native.elementwise("exp", x, 0.0, out, out_dtype)


def log(x: Array, *, out: Array | None = None, out_dtype: FormatLike | None = None) -> Array:
    """The natural logarithm of each element: -inf at zero, and NaN below. Arguments are as for `exp`."""
    return _native.elementwise("log", x, 0.0, out, out_dtype)


def pow(x: Array, p: float, *, out: Array | None = None, out_dtype: FormatLike | None = None) -> Array:
    """Each element to the power of the finite number `p`. The other arguments are as for `exp`.

    A negative element gives NaN unless `p` is whole. NaN stays NaN, even where `p` is 0.
    """
    return _native.elementwise("pow", x, p, out, out_dtype)


def swiglu(gate: Array, up: Array, *, out: Array | None = None, out_dtype: FormatLike | None = None) -> Array:
    """``silu(gate) * up`` for arrays of one shape, in float32 and rounded once, by default to `gate`'s dtype."""
    return _native.swiglu(gate, up, out, out_dtype)


def swiglu_backward(
    dy: Array, gate: Array, up: Array, *, out: tuple[Array, Array] | None = None, out_dtype: FormatLike | None = None
) -> tuple[Array, Array]:
    """``(dgate, dup)`` from the gradient `dy` of `swiglu`'s output. By default each has its input's dtype."""
    return _native.swiglu_backward(dy, gate, up, out, out_dtype)
