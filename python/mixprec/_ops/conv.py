"""Convolutions."""

from .. import _native
from .._core.arrays import Array
from .._core.formats import FormatLike

Pair = int | tuple[int, int]


# fmt: off
def conv2d(
    x: Array, weight: Array, bias: Array | None = None, *, stride: Pair = 1, padding: Pair | str = 0,
    dilation: Pair = 1, groups: int = 1, out: Array | None = None, out_dtype: FormatLike | None = None,
    compute: FormatLike | None = None, emulate: str | None = None, device: str | None = None,
) -> Array:
    """PyTorch's ``conv2d``, summed in float32 and rounded once. Types and the last five options are `matmul`'s.

    Args:
        x: Of shape (N, C, H, W) or (C, H, W), at any strides. Channels-last is fastest, and gives such a result.
        weight: Of shape (K, C / groups, R, S).
        bias: Of shape (K,), added before the rounding.
        stride: One integer, or two for the height and the width. So are `padding` and `dilation`.
        padding: The zeros on each side, or ``"same"`` or ``"valid"``.
    """
    options = stride, padding, dilation, groups, compute, emulate, device
    return _native.conv2d(x, weight, bias, out, out_dtype, *options)


def conv2d_backward(
    dy: Array, x: Array, weight: Array, *, stride: Pair = 1, padding: Pair | str = 0, dilation: Pair = 1,
    groups: int = 1, output_mask: tuple[bool, bool, bool] = (True, True, True), compute: FormatLike | None = None,
    emulate: str | None = None, device: str | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients ``(dx, dweight, dbias)`` of `conv2d` with the same options, from `dy`, that of its result.

    `dx` has `x`'s type, and the other two are float32. Each is None unless its flag in `output_mask` is set.
    """
    options = stride, padding, dilation, groups, compute, emulate, device
    return _native.conv2d_backward(dy, x, weight, output_mask, *options)
