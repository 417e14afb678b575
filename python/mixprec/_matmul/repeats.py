"""A short cut for GPU products that differ from an earlier one only in their addresses.

Checking and describing a product takes Python longer than a small one takes the GPU. So a product that was one launch
on the caller's own arrays is remembered under everything that those steps looked at.
"""

from collections.abc import Hashable
from typing import NamedTuple

from .. import _native
from .._arrays import Array, DType, Shape, View, view_of
from .._autocast import autocast_type
from .._blocks import Block
from .._call import Call
from .._cuda import CPU
from . import tensor_cores
from .layout import LINE_BYTES
from .task import Launch, Options

_MOST_KNOWN = 1024
_PLAIN = (type(None), bool, int, str)


class _Known(NamedTuple):
    launch: Launch
    shape: Shape
    dtype: DType


_known: dict[Hashable, _Known] = {}


def key_of(call: Call, blocks: tuple[Block, Block], options: Options) -> Hashable | None:
    if call.home.device == CPU:
        return None
    views = list(call.inputs.values())
    if options.out is not None:
        views.append(view_of(call.function, "out", options.out))
    # An option's type counts, since 1, 1.0 and True are equal but not equally allowed.
    settings = [(type(value), value if type(value) in _PLAIN else repr(value)) for value in options[1:]]
    layouts = [(view.shape, view.strides, view.dtype, view.pointer % LINE_BYTES) for view in views]
    return call.function, call.device, autocast_type(call.function), blocks, *call.inputs, *settings, *layouts


def _addressed(launch: Launch, views: dict[str, View]) -> "_native.Product":
    arrays, rows_per_scale, shape, accumulation, groups = launch.product
    pairs = zip(launch.sources, arrays, strict=True)
    arrays = [None if array is None else (views[name].pointer, *array[1:]) for name, array in pairs]
    return arrays, rows_per_scale, shape, accumulation, (views["offsets"].pointer, *groups[1:]) if groups[0] else groups


def remember(key: Hashable, call: Call, launch: Launch, target: View) -> None:
    """Unless the launch used a copy or scratch memory."""
    try:
        in_place = _addressed(launch, {**call.inputs, "out": target}) == launch.product
    except KeyError:
        return
    if in_place:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = _Known(launch, target.shape, target.dtype)


def repeat(key: Hashable | None, call: Call, out: Array | None) -> Array | None:
    """The result, or None if no such product is known."""
    known = _known.get(key)
    if known is None:
        return None
    target = call.inputs["out"] = call.output(out, known.shape, known.dtype)
    _native.matmul(call.where, _addressed(known.launch, call.inputs), tensor_cores.capability_of(call.device))
    return call.finish(target, target, out)
