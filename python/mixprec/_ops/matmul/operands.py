"""One side of a product, and the rule for the type in which two are multiplied."""

from __future__ import annotations

from typing import NamedTuple

from ..._core.arrays import Array, Shape, View, view_of
from ..._core.blocks import Block
from ..._core.call import Call
from ..._core.formats import BF16, FP8, FP16, FP32, FP64, HALVES, TF32, DType, stored_type
from ..cast import converted
from ..quantized import Quantized, dequantize_into, parts_of
from .layout import once_for_each_matrix


class Operand(NamedTuple):
    """A stack of matrices whose rows run along K: `a` as given, and `b` transposed. Or a bias, or the output."""

    name: str
    data: View
    type: DType
    scale: View | None = None
    block: Block = None

    def transposed(self) -> Operand:
        if self.scale is None or self.block is None:
            return Operand(self.name, self.data.transposed(), self.type, self.scale)
        return Operand(self.name, self.data.transposed(), self.type, self.scale.transposed(), self.block[::-1])

    def on(self, data: View) -> Operand:
        return self if data is self.data else Operand(self.name, data, self.type, self.scale, self.block)

    def matrix(self, key: object) -> Operand:
        """Indexed along its leading axis, if it has one."""
        if len(self.data.shape) == 2:
            return self
        scale = self.scale.indexed(key) if self.scale and self.block else self.scale
        return self._replace(data=self.data.indexed(key), scale=scale)

    def fetched(self, call: Call) -> Operand:
        if self.data.device == call.device:
            return self
        return self._replace(data=call.fetch(self.data), scale=self.scale and call.fetch(self.scale))

    def recoded(self, call: Call, target: DType) -> Operand:
        """With its elements rounded to another type, and the same scales."""
        data = once_for_each_matrix(self.data, lambda view: converted(call, view, self.type, target))
        return self._replace(data=data, type=target)

    def as_type(self, call: Call, target: DType) -> Operand:
        """Plain values of another type: scales are applied, and the rest is rounded to nearest."""
        if self.type is target and self.scale is None:
            return self
        if not self.data.layout.contiguous and self.data.transposed().layout.contiguous:
            return self.transposed().as_type(call, target).transposed()
        if self.scale is None:
            return self.recoded(call, target)
        decoded_type = target if target in HALVES else FP32
        decoded = call.scratch(self.data.shape, decoded_type.dtype)
        dequantize_into(call, self.data, self.scale, self.block, decoded, TF32 if target is TF32 else decoded_type)
        return Operand(self.name, decoded, decoded_type).as_type(call, target)


def with_row_axis(view: View) -> View:
    return view.restrided((*view.shape[:-1], 1, view.shape[-1]), (*view.strides[:-1], 0, view.strides[-1]))


def views_of(function: str, a: Array, b: Array, bias: Array | None) -> tuple[dict[str, View], tuple[Block, Block]]:
    """Each array by its name, and the operands' blocks."""
    views: dict[str, View] = {}
    for name, array in (("a", a), ("b", b)):
        if isinstance(array, Quantized):
            views[name], views[f"{name}.scale"] = parts_of(function, name, array)
        else:
            views[name] = view_of(function, name, array)
    if bias is not None:
        views["bias"] = view_of(function, "bias", bias)
    return views, (a.block if "a.scale" in views else None, b.block if "b.scale" in views else None)


def operand_of(call: Call, name: str, block: Block) -> tuple[Operand, Shape]:
    """The operand and the shape that the caller sees."""
    data, scale = call.inputs[name], call.inputs.get(f"{name}.scale")
    operand = Operand(name, data, stored_type(call.function, name, data), scale, block)
    if not data.shape:
        raise ValueError(f"{call.function}: {name} has no axes; pass a vector or a matrix")
    if len(data.shape) == 1:
        scales = with_row_axis(scale) if scale and block else scale
        return operand._replace(data=with_row_axis(data), scale=scales), data.shape
    return operand.transposed() if name == "b" else operand, data.shape


def product_type(function: str, a: Operand, b: Operand, compute: DType | None, on_tensor_cores: bool) -> DType | None:
    """The type that both operands take before they are multiplied, or None if they stay fp8."""
    if compute is not None:
        if a.scale and b.scale:
            raise ValueError(f"{function}: compute rounds plain operands, but a and b are both Quantized; leave it out")
        return compute
    types = {a.type, b.type}
    if wide := next((type_ for type_ in (FP64, FP32) if type_ in types), None):
        if on_tensor_cores:
            raise TypeError(
                f"{function}: {a.name if a.type is wide else b.name} is {wide.dtype}, which tensor cores must round; "
                "allow that with compute='bf16', 'fp16' or 'tf32'"
            )
        return wide
    if types == {BF16, FP16}:
        raise TypeError(f"{function}: a is {a.type.name} and b is {b.type.name}; pass compute='bf16', 'fp16' or 'tf32'")
    return next((type_ for type_ in types if type_ not in FP8), None)


def natural_output(a: Operand, b: Operand, compute: DType | None) -> DType:
    """The narrowest type that holds both operands' as they were passed, and bf16 if both are fp8."""
    types = {a.type, b.type}.difference(FP8)
    if FP64 in types:
        return FP32 if compute else FP64
    return FP32 if len(types) > 1 else types.pop() if types else BF16
