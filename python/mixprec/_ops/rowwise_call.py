"""What all the islands do around their kernels: bring arrays into the form that those take, and results out of it."""

from collections.abc import Collection
from enum import IntEnum
from typing import Any

from .. import _native
from .._core.arrays import Array, Shape, View, view_of
from .._core.autocast import autocast_type
from .._core.call import Call, converted
from .._core.device import CPU
from .._core.formats import BF16, FP8, FP32, FP64, WIDE, DType, FormatLike, named_type, stored_type


# These three mirror the enums of csrc/ops/params/rowwise.hpp.
class RowFunction(IntEnum):
    SOFTMAX = 0
    SOFTMAX_BACKWARD = 1
    LOG_SOFTMAX = 2
    LOG_SOFTMAX_BACKWARD = 3
    NORM = 4
    NORM_BACKWARD = 5
    CROSS_ENTROPY = 6
    CROSS_ENTROPY_BACKWARD = 7


class MapFunction(IntEnum):
    EXP = 0
    LOG = 1
    POW = 2
    SQUARED_ERROR = 3
    SQUARED_ERROR_BACKWARD = 4
    TO_FLOAT64 = 5


class Reduction(IntEnum):
    NONE = 0
    SUM = 1
    MEAN = 2


NO_GRADIENT = (0, False, 0.0)
_OUTPUT_TYPES = (*WIDE, *FP8, FP64)


def with_axis_last(view: View, axis: int) -> View:
    if axis == -1:
        return view
    return view.permuted([*range(axis), *range(axis + 1, len(view.shape)), axis])


class Island(Call):
    """A call whose floating-point inputs have been checked. Those that are None are left out."""

    __slots__ = ("_kept", "types", "views")

    def __init__(self, function: str, arrays: dict[str, Array], **optional: Array | None) -> None:
        arrays |= {name: array for name, array in optional.items() if array is not None}
        self.views = {name: view_of(function, name, array) for name, array in arrays.items()}
        self.types = {name: stored_type(function, name, view) for name, view in self.views.items()}
        self._kept: list[View] = []
        super().__init__(function, dict(self.views))

    def add_input(self, name: str, view: View) -> None:
        """One more, whose dtype is the caller's business."""
        self._check_place(name, view)
        self.inputs[name] = view

    def require_shape(self, name: str, shape: Shape, meaning: str) -> None:
        if name in self.inputs and (given := self.inputs[name].shape) != shape:
            raise ValueError(f"{self.function}: {name} has shape {given}; pass an array of shape {shape}, {meaning}")

    def require_axes(self, name: str, count: int, meaning: str) -> Shape:
        shape = self.views[name].shape
        if len(shape) < count:
            raise ValueError(f"{self.function}: {name} has shape {shape}; pass an array of shape {meaning}")
        return shape

    def suits_kernels(self, view: View) -> bool:
        return view.is_dense and (self.device == CPU or view.pointer % 16 == 0)

    def keep(self, view: View) -> int:
        """The view's address. Its memory now lasts as long as the call."""
        self._kept.append(view)
        return view.pointer

    def operand(self, name: str, axis: int = -1, types: Collection[DType] = WIDE) -> "_native.Elements":
        """An input, contiguous with `axis` last, in one of `types`. It is null if it was left out."""
        if name not in self.views:
            return 0, FP32.code
        view, type_ = with_axis_last(self.views[name], axis), self.types[name]
        if type_ not in types:
            wide = BF16 if type_ in FP8 and BF16 in types else FP32
            return self.keep(converted(self, view, type_, wide)), wide.code
        return self.keep(view if self.suits_kernels(view) else self.pack(view)), type_.code

    def run_rows(
        self,
        function: RowFunction,
        size: tuple[int, int],
        x: "_native.Elements",
        dy: "_native.Elements | None" = None,
        out: "_native.Elements | None" = None,
        norm: tuple[Any, ...] | None = None,
        cross_entropy: tuple[Any, ...] | None = None,
    ) -> None:
        absent = (0, x[1])
        op = (function, (x, dy or absent, out or absent), *size, norm, cross_entropy)
        nbytes = 0 if self.device == CPU else _native.rowwise_workspace_bytes(self.stream, op)
        _native.rowwise(self.stream, op, self.keep(self.scratch((nbytes,))) if nbytes else 0)

    def run_map(
        self,
        function: MapFunction,
        count: int,
        x: "_native.Elements",
        out: "_native.Elements",
        target: "_native.Elements | None" = None,
        exponent: float = 0.0,
        reduction: Reduction = Reduction.NONE,
        dloss: "_native.LossGradient" = NO_GRADIENT,
    ) -> None:
        totals = function is MapFunction.SQUARED_ERROR and reduction is not Reduction.NONE
        workspace = self.keep(self.scratch((_native.TOTAL_WORKSPACE_BYTES,))) if totals and self.device != CPU else 0
        if count or totals:
            arrays = (x, target or (0, x[1]), out)
            _native.elementwise(self.stream, function, arrays, count, exponent, reduction, dloss, workspace)


class Result:
    """An output, and what the kernel writes in its place if it cannot write there.

    Its type is `out_dtype`, else `out`'s, else autocast's, else `default`. The kernel has `axis` last, and can
    write any of `types`.
    """

    __slots__ = ("_arranged", "_call", "_out", "_staged", "_target", "_type", "elements")

    def __init__(
        self,
        call: Island,
        shape: Shape,
        default: DType,
        out: Array | None = None,
        out_dtype: FormatLike | None = None,
        axis: int = -1,
        types: Collection[DType] = WIDE,
    ) -> None:
        if out_dtype is not None:
            self._type = named_type(call.function, "out_dtype", out_dtype, _OUTPUT_TYPES)
        elif out is not None:
            self._type = stored_type(call.function, "out", view_of(call.function, "out", out))
        else:
            self._type = autocast_type(call.function) or default
        self._call, self._out, self._target = call, out, call.output(out, shape, self._type.dtype)
        self._arranged = with_axis_last(self._target, axis)
        written = self._type if self._type in types else FP32
        self._staged = self._stage() if written is self._type else call.scratch(self._arranged.shape, FP32.dtype)
        self.elements = (self._staged.pointer, written.code)

    def _stage(self) -> View:
        return self._call.stage(self._arranged, self._call.suits_kernels(self._arranged))

    def clear(self) -> None:
        """In place of a kernel."""
        self._call.clear(self._staged)

    def finish(self) -> Array:
        call, staged = self._call, self._staged
        if staged.dtype != self._type.dtype:
            staged = self._stage()
            if self._type is FP64:
                call.run_map(MapFunction.TO_FLOAT64, staged.size, self.elements, (staged.pointer, FP64.code))
            else:
                converted(call, self._staged, FP32, self._type, staged)
        call.deliver(staged, self._arranged)
        return call.finish(self._target, self._target, self._out)
