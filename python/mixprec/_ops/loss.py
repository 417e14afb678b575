"""Cross-entropy and the mean squared error."""

import math

import numpy as np

from .. import _native
from .._core.arguments import choice, integer, is_number, number
from .._core.arrays import NUMPY, Array, Shape, View, view_of
from .._core.arrays.numpy_arrays import HOLDS_MASKED, holds_masked_array
from .._core.autograd import without_gradient
from .._core.device import CPU
from .._core.formats import FP32, FormatLike
from .rowwise_call import NO_GRADIENT, Island, MapFunction, Reduction, Result, RowFunction

_REDUCTIONS = {"mean": Reduction.MEAN, "sum": Reduction.SUM, "none": Reduction.NONE}


class _Targets:
    """Class numbers, checked as far as they can be without waiting for a GPU."""

    def __init__(self, call: Island, targets: Array, ignore_index: int) -> None:
        *leading, self.classes = shape = call.require_axes("logits", 1, "(..., classes)")
        self.shape, self.rows = tuple(leading), math.prod(leading)
        if self.rows and not self.classes:
            raise ValueError(f"{call.function}: logits has shape {shape}; pass at least one class")
        self._call, self._ignored = call, integer(call.function, "ignore_index", ignore_index, -(2**63), 2**63 - 1)
        if isinstance(targets, int | np.integer | list | tuple | range):
            self._view = call.inputs["targets"] = self._view_of_numbers(targets)
        else:
            self._view = view_of(call.function, "targets", targets)
            call.add_input("targets", self._view)
        if self._view.dtype not in (np.int32, np.int64):
            raise TypeError(f"{call.function}: targets has dtype {self._view.dtype}; pass int32 or int64 class numbers")
        call.require_shape("targets", self.shape, "like logits without its last axis")
        if self._view.device == CPU and self.rows:
            self._check(self._view.as_numpy())

    def _view_of_numbers(self, numbers: Array) -> View:
        if holds_masked_array(numbers):
            raise TypeError(f"{self._call.function}: targets {HOLDS_MASKED}")
        try:
            array = np.asarray(numbers)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"{self._call.function}: targets is not made of integers in rows of equal length ({error}); "
                "pass an array"
            ) from None
        return NUMPY.describe(array.astype(np.int64) if array.size == 0 else array)

    def _check(self, values: Array) -> None:
        bad = ((values < 0) | (values >= self.classes)) & (values != self._ignored)
        if bad.any():
            index = tuple(map(int, np.argwhere(bad)[0]))
            raise ValueError(
                f"{self._call.function}: targets holds {values[index]} at index {index}; pass classes from 0 to "
                f"{self.classes - 1}, or ignore_index, which is {self._ignored}"
            )

    def arguments(self) -> tuple[int, int, int]:
        return self._call.keep(self._call.read(self._view)), self._view.dtype.itemsize, self._ignored


def _with_dloss(function: str, arrays: dict[str, Array], dloss: Array) -> Island:
    call = Island(function, arrays)
    # A scaler's scale is a NumPy array until it has met the caller's arrays.
    is_host_scalar = type(dloss) is np.ndarray and dloss.ndim == 0 and dloss.dtype.kind == "f"
    if is_host_scalar and call.is_capturing:
        raise ValueError(
            f"{function}: dloss is on the host, and a CUDA graph would freeze it; for a loss scale, call "
            "scaler.scale_loss(loss) first and then take scaler.scale_array afresh"
        )
    if is_number(dloss) or is_host_scalar:
        return call
    return Island(function, {**arrays, "dloss": dloss})


def _loss_gradient(call: Island, dloss: Array, reduction: Reduction, shape: Shape) -> "_native.LossGradient":
    """`shape` is that of the unreduced losses."""
    if "dloss" not in call.views:
        return 0, False, number(call.function, "dloss", dloss) if isinstance(dloss, int) else float(dloss)
    each = call.views["dloss"].size != 1
    if each and reduction is Reduction.NONE:
        call.require_shape("dloss", shape, "like the losses, or a scalar")
    elif each:
        call.require_shape("dloss", (), "or a number; there is one for each loss only with reduction='none'")
    return call.operand("dloss", types=(FP32,))[0], each, 0.0


@without_gradient
def cross_entropy(
    logits: Array,
    targets: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """``-log_softmax(logits)`` at each row's target, worked out in float32. No probability is stored.

    Args:
        logits: Of shape ``(..., classes)``.
        targets: int32 or int64 class numbers of shape ``(...)``, or a list of them.
        ignore_index: A row with this target has loss 0 and does not count toward the mean.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. The mean of no rows is NaN.
        out: Where to write.
        out_dtype: The result's dtype. By default it is `out`'s, else float32.

    Raises:
        ValueError: If a target on the host is out of range. One on a GPU gives NaN instead.
    """
    call = Island("cross_entropy", {"logits": logits})
    labels, mode = _Targets(call, targets, ignore_index), choice(call.function, "reduction", reduction, _REDUCTIONS)
    loss = Result(call, labels.shape if mode is Reduction.NONE else (), FP32, out, out_dtype, types=(FP32,))
    if labels.rows:
        arguments = (*labels.arguments(), mode, NO_GRADIENT, loss.elements[0])
        size = labels.rows, labels.classes
        call.run_rows(RowFunction.CROSS_ENTROPY, size, call.operand("logits"), cross_entropy=arguments)
    else:  # The sum or mean of nothing is the same for every loss.
        call.run_map(MapFunction.SQUARED_ERROR, 0, (0, FP32.code), loss.elements, reduction=mode)
    return loss.finish()


@without_gradient
def cross_entropy_backward(
    dloss: Array,
    logits: Array,
    targets: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """The gradient of the logits. It is zero in a finite row that is ignored.

    Args:
        dloss: The gradient of the loss: a number, or an array of one element such as a loss scale. With
            ``reduction="none"`` it may also have the shape of `targets`.
        logits: As given to `cross_entropy`, like `targets`, `ignore_index` and `reduction`.
        out: Where to write. It may be `logits` itself.
        out_dtype: The result's dtype. By default it is `out`'s, else `logits`'s.
    """
    call = _with_dloss("cross_entropy_backward", {"logits": logits}, dloss)
    labels, mode = _Targets(call, targets, ignore_index), choice(call.function, "reduction", reduction, _REDUCTIONS)
    gradient, source = _loss_gradient(call, dloss, mode, labels.shape), call.views["logits"]
    if out is not None and _is_same_memory(view_of(call.function, "out", out), source):
        call.inputs["logits"] = source.restrided((0,), (0,))  # It may overlap those, and only those.
    result = Result(call, source.shape, call.types["logits"], out, out_dtype)
    if labels.rows:
        call.run_rows(
            RowFunction.CROSS_ENTROPY_BACKWARD,
            (labels.rows, labels.classes),
            call.operand("logits"),
            out=result.elements,
            cross_entropy=(*labels.arguments(), mode, gradient, 0),
        )
    return result.finish()


def _is_same_memory(a: View, b: View) -> bool:
    return (a.pointer, a.strides, a.dtype) == (b.pointer, b.strides, b.dtype)


@without_gradient
def mse_loss(
    x: Array,
    target: Array,
    *,
    reduction: str = "mean",
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """``(x - target)**2``, worked out in float32 and reduced in a fixed order.

    Args:
        x: A floating-point array with any strides.
        target: Of the same shape, in any floating-point dtype. It is not broadcast.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. The mean of nothing is NaN.
        out: Where to write.
        out_dtype: The result's dtype. By default it is `out`'s, else float32.
    """
    call = Island("mse_loss", {"x": x, "target": target})
    view, mode = call.views["x"], choice(call.function, "reduction", reduction, _REDUCTIONS)
    call.require_shape("target", view.shape, "like x")
    if mode is Reduction.NONE:
        loss = Result(call, view.shape, FP32, out, out_dtype)
    else:
        loss = Result(call, (), FP32, out, out_dtype, types=(FP32,))
    operands = call.operand("x"), loss.elements, call.operand("target")
    call.run_map(MapFunction.SQUARED_ERROR, view.size, *operands, reduction=mode)
    return loss.finish()


@without_gradient
def mse_loss_backward(
    dloss: Array,
    x: Array,
    target: Array,
    *,
    reduction: str = "mean",
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """The gradient of `x`, by default in its dtype. That of `target` is the negative.

    `dloss` is a number, or an array of one element such as a loss scale. With ``reduction="none"`` it may also
    have the shape of `x`.
    """
    call = _with_dloss("mse_loss_backward", {"x": x, "target": target}, dloss)
    view, mode = call.views["x"], choice(call.function, "reduction", reduction, _REDUCTIONS)
    call.require_shape("target", view.shape, "like x")
    gradient = _loss_gradient(call, dloss, mode, view.shape)
    result = Result(call, view.shape, call.types["x"], out, out_dtype)
    operands = call.operand("x"), result.elements, call.operand("target")
    call.run_map(MapFunction.SQUARED_ERROR_BACKWARD, view.size, *operands, reduction=mode, dloss=gradient)
    return result.finish()
