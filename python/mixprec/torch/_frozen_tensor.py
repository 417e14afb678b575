"""What a packed layer gives for its weight: a tensor that any code can read, and none can write.

Models and libraries read a layer's `weight` for its shape, dtype and device, and some multiply by it themselves. They
must get the values, never the codes. A write, as when an adapter is merged, must raise, since it would be lost.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ._checks import DTYPES
from ._packed_matrix import PackedMatrix, joined
from ._packed_ops import values_of

aten = torch.ops.aten


def refuse_write(*_: object) -> NoReturn:
    raise RuntimeError(
        "a packed weight is frozen, and cannot be written or trained; clone() it for a tensor that can. To merge an "
        "adapter, load the adapter into the unquantised model, merge it there, and call quantize_weights again"
    )


class FrozenTensor(torch.Tensor):
    """Moves, transposes, cuts and joins leave it packed where they can. Other operators get its dequantised values."""

    content: PackedMatrix | torch.Tensor  # It is a tensor in a view that could not stay packed.
    __torch_function__ = torch._C._disabled_torch_function_impl
    _is_hf_initialized = True  # transformers' initialisers pass over a weight that has this mark.

    @staticmethod
    def __new__(cls: type["FrozenTensor"], content: PackedMatrix | torch.Tensor, dtype: torch.dtype) -> "FrozenTensor":
        if isinstance(content, PackedMatrix):
            strides, device = None, content.codes.device
        else:
            strides, device = content.stride(), content.device
        with torch.inference_mode(False):  # PyTorch refuses an inference tensor as the view of a normal one.
            tensor: FrozenTensor = cls._make_wrapper_subclass(cls, content.shape, strides, dtype=dtype, device=device)
        tensor.content = content
        return tensor

    def dequantize(self) -> torch.Tensor:
        """The values, in float32."""
        content = self.content
        return values_of(content, torch.float32) if isinstance(content, PackedMatrix) else content.float().clone()

    def _values(self) -> torch.Tensor:
        return values_of(self.content, self.dtype) if isinstance(self.content, PackedMatrix) else self.content

    data = property(torch.Tensor.detach, refuse_write)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> "FrozenTensor":
        if requires_grad:
            refuse_write()
        return self

    # PyTorch's own versions of these read a tensor's memory.
    def numpy(self, **options: Any) -> Any:
        array = self._values().numpy(**options)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._values().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __repr__(self, **options: Any) -> str:
        return repr(self._values())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, op._schema
        for argument, value in (*zip(schema.arguments, args, strict=False), *_named(schema, kwargs)):
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(isinstance(leaf, FrozenTensor) for leaf in tree_leaves(value)):
                refuse_write()
        if op in _KEEP_PACKED and all(map(is_packed, tree_leaves(args[0]))):
            result = _KEEP_PACKED[op](*args, **kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(FrozenTensor, FrozenTensor._values, (args, kwargs))
        result = op(*args, **kwargs)
        return (
            tree_map_only(torch.Tensor, lambda view: FrozenTensor(view, view.dtype), result) if op.is_view else result
        )


def is_packed(tensor: object) -> bool:
    return isinstance(tensor, FrozenTensor) and isinstance(tensor.content, PackedMatrix)


def _named(schema: Any, kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    return [(argument, kwargs[argument.name]) for argument in schema.arguments if argument.name in kwargs]


# Each of these stands for an operator, and returns None where the result cannot be packed.


def _like(x: Any, matrix: PackedMatrix | None) -> FrozenTensor | None:
    return None if matrix is None else FrozenTensor(matrix, x.dtype)


def _to_copy(x: Any, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any) -> Any:
    dtype = dtype or x.dtype
    return FrozenTensor(x.content.mapped(lambda tensor: tensor.to(device)), dtype) if dtype in DTYPES else None


def _transpose(x: Any, first: int = 0, second: int = 1) -> Any:
    return _like(x, x.content.transposed()) if {first % x.ndim, second % x.ndim} == {x.ndim - 2, x.ndim - 1} else None


def _on_the_stack(op: Any, new_axes: int = 0) -> Callable[..., Any]:
    def run(x: Any, axis: int, *rest: Any) -> Any:
        axis %= x.ndim + new_axes
        if axis >= x.ndim + new_axes - 2:
            return None
        return _like(x, x.content.regrouped(lambda tensor: op(tensor, axis, *rest)))

    return run


def _slice(x: Any, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Any:
    begin, end, _ = slice(start, stop).indices(x.shape[axis])
    return _like(x, x.content.narrowed(axis, begin, max(begin, end))) if step == 1 else None


def _split_with_sizes(x: Any, sizes: Sequence[int], axis: int = 0) -> Any:
    edges = [0, *itertools.accumulate(sizes)]
    pieces = [_slice(x, axis, begin, end) for begin, end in itertools.pairwise(edges)]
    return pieces if edges[-1] == x.shape[axis] and all(piece is not None for piece in pieces) else None


def _split(x: Any, size: int, axis: int = 0) -> Any:
    length = x.shape[axis]
    return _split_with_sizes(x, [min(size, length - begin) for begin in range(0, length, size)], axis)


def _squeeze(x: Any) -> Any:
    for axis in reversed(range(x.ndim - 2)):
        x = x.squeeze(axis)
    return None if 1 in x.shape else x.detach()


def _cat(tensors: Sequence[Any], axis: int = 0) -> Any:
    if len({tensor.dtype for tensor in tensors}) > 1:
        return None
    return _like(tensors[0], joined([tensor.content for tensor in tensors], axis))


def _stack(tensors: Sequence[Any], axis: int = 0) -> Any:
    axis %= tensors[0].ndim + 1
    return _cat([tensor.unsqueeze(axis) for tensor in tensors], axis) if axis <= tensors[0].ndim - 2 else None


_KEEP_PACKED: dict[Any, Callable[..., Any]] = {
    aten.detach.default: lambda x: _like(x, x.content),
    aten.alias.default: lambda x: _like(x, x.content),
    aten._to_copy.default: _to_copy,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.select.int: _on_the_stack(aten.select.int),
    aten.squeeze.dim: _on_the_stack(aten.squeeze.dim),
    aten.unsqueeze.default: _on_the_stack(aten.unsqueeze.default, 1),
    aten.squeeze.default: _squeeze,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
}
