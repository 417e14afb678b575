"""Long sums, with a choice of order and of accumulator."""

import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

from .. import _native
from .._core.arguments import choice, flag, is_integer
from .._core.arrays import Array, Shape, View, view_of
from .._core.autograd import without_gradient
from .._core.call import Call, converted, value_rule
from .._core.formats import BF16, FP8, FP32, FP64, NAMED, Format, FormatLike, named_type, stored_type
from .._core.random import NEAREST, Generator
from .._core.random import LegacyRounding as Rounding

Axes: TypeAlias = int | Sequence[int] | None

# The values of SumOp's enums in csrc/numerics/summation.hpp.
_METHODS = {"pairwise": 0, "naive": 1, "kahan": 2}
_RESULTS = {"sum": 0, "mean": 1, "norm": 2, "cumsum": 3}
# With fewer columns than this, kernels that sum across rows would leave most of their lanes idle.
_FEWEST_COLUMNS = 16


@without_gradient
def sum(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    accumulator: FormatLike | None = None,
    method: str = "pairwise",
    rounding: str = "nearest",
    rng: Generator | None = None,
    out: Array | None = None,
) -> Array:
    """Add up elements, with the same bits on every device and for every layout.

    Args:
        x: An array of float64, float32, bf16, fp16 or fp8, with any strides.
        axis: An axis or several, whose elements are taken in C order; None for all.
        keepdims: Leave those axes in the result, with length 1.
        accumulator: The format to which each term and each partial sum is rounded: any `Format`, or ``"fp64"``.
            By default float32, or float64 for float64 input.
        method: ``"pairwise"`` adds neighbours level by level, and is the fast one. ``"naive"`` adds from left to
            right, and ``"kahan"`` does so with a correction; both are serial.
        rounding: ``"nearest"``, ``"stochastic"`` or ``"toward_zero"``.
        rng: The noise of stochastic rounding; `default_generator` if None.
        out: Where to write.

    Returns:
        float32, or float64 if the input or the accumulator is.
    """
    return _sum("sum", x, axis, keepdims, accumulator, method, rounding, rng, out)


@without_gradient
def mean(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    accumulator: FormatLike | None = None,
    method: str = "pairwise",
    rounding: str = "nearest",
    rng: Generator | None = None,
    out: Array | None = None,
) -> Array:
    """`sum`, divided by the number of terms in the result's type. The mean of nothing is NaN."""
    return _sum("mean", x, axis, keepdims, accumulator, method, rounding, rng, out)


@without_gradient
def norm(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    accumulator: FormatLike | None = None,
    method: str = "pairwise",
    rounding: str = "nearest",
    rng: Generator | None = None,
    out: Array | None = None,
) -> Array:
    """The square root of the `sum` of squares.

    An accumulator with float32's exponent range gets float64's, so a norm that fits float32 neither overflows nor
    underflows on the way.
    """
    return _sum("norm", x, axis, keepdims, accumulator, method, rounding, rng, out)


@without_gradient
def cumsum(
    x: Array,
    axis: int | None = None,
    *,
    accumulator: FormatLike | None = None,
    method: str = "pairwise",
    rounding: str = "nearest",
    rng: Generator | None = None,
    out: Array | None = None,
) -> Array:
    """Running sums along one axis, or along the flattened array. Element i is the `sum` of elements 0 to i."""
    if not (axis is None or is_integer(axis)):
        raise TypeError(f"cumsum: axis is {axis!r}; pass one integer, or None for the flattened array")
    return _sum("cumsum", x, axis, False, accumulator, method, rounding, rng, out)


def _sum(
    function: str,
    x: Array,
    axis: Axes,
    keepdims: object,
    accumulator: FormatLike | None,
    method: object,
    rounding: object,
    rng: object,
    out: Array | None,
) -> Array:
    source = view_of(function, "x", x)
    source_type, axes = stored_type(function, "x", source), _checked_axes(function, axis, len(source.shape))
    keepdims, method = flag(function, "keepdims", keepdims), choice(function, "method", method, _METHODS)
    mode = Rounding(function, rounding, rng)
    if accumulator is None:
        accumulator = "fp64" if source_type is FP64 else "fp32"
    fmt = accumulator_format(function, "accumulator", accumulator)
    rule = _rule(function, fmt, mode.code)
    target_type = FP64 if fmt is None or source_type is FP64 else FP32
    in_float32 = target_type is FP32 and rule[0] >= 8 and rule[1:3] == (23, True) and mode.code == NEAREST

    if function == "cumsum":
        shape = (source.size,) if axis is None else source.shape
    else:
        shape = tuple(1 if i in axes else n for i, n in enumerate(source.shape) if keepdims or i not in axes)
    call = Call(function, {"x": source})
    result = target = call.output(out, shape, target_type.dtype)
    order, lines = _arrangement(source, axes)
    if function == "cumsum" and axis is not None:
        target = target.permuted(order)

    source, staged = call.read(source.permuted(order)), call.stage(target)
    is_fast = in_float32 and method == _METHODS["pairwise"]
    if source_type in FP8 or not (is_fast or source_type is FP64 or source_type is FP32):
        wider = BF16 if is_fast else FP32
        source, source_type = converted(call, source, source_type, wider), wider
    noise = mode.draw(call)
    if target.size:
        workspace = call.scratch((_native.sum_workspace_bytes(*lines),))
        elements = (source.pointer, source_type.code), (staged.pointer, target_type.code)
        _native.sum(
            call.stream, *elements, lines, method, _RESULTS[function], rule, in_float32, noise, workspace.pointer
        )
    call.deliver(staged, target)
    return call.finish(result, result, out)


def _checked_axes(function: str, axis: Any, count: int) -> list[int]:
    if axis is None:
        return list(range(count))
    named = axis if isinstance(axis, tuple | list) else [axis]
    if not all(map(is_integer, named)):
        raise TypeError(f"{function}: axis is {axis!r}; pass an integer, a tuple of them, or None")
    axes = sorted({int(each) % count for each in named if -count <= each < count})
    if len(axes) < len(named):
        raise ValueError(f"{function}: axis is {axis!r}, but x has {count} axes; name each at most once")
    return axes


def accumulator_format(function: str, name: str, fmt: FormatLike) -> Format | None:
    """None stands for float64, which no `Format` describes."""
    if isinstance(fmt, Format):
        return fmt
    named = named_type(function, name, fmt, (FP64, *NAMED))
    return None if named is FP64 else named.format


def _rule(function: str, fmt: Format | None, rounding: int) -> "_native.ValueRule":
    if fmt is None:
        if rounding != NEAREST:
            raise ValueError(f"{function}: a float64 accumulator rounds only to nearest; pass accumulator='fp32'")
        return 11, 52, True, sys.float_info.max, NEAREST, False
    if function == "norm" and fmt.exponent_bits == 8:
        return 11, fmt.mantissa_bits, True, math.ldexp(2 - fmt.eps, 1023), rounding, False
    return value_rule(fmt, fmt, rounding, False)


def _arrangement(source: View, axes: list[int]) -> tuple[list[int], Shape]:
    """An order of the axes with the summed ones together, and the lengths before, of and after those.

    It is one in which the array is contiguous, if there is any.
    """
    kept = [i for i in range(len(source.shape)) if i not in axes]
    for split in (*range(len(kept)), len(kept)):
        groups = kept[:split], axes, kept[split:]
        order, lines = [i for group in groups for i in group], [math.prod(source.shape[i] for i in g) for g in groups]
        if lines[2] >= _FEWEST_COLUMNS and source.permuted(order).is_contiguous:
            break
    return order, tuple(lines)
