"""Products with a tensor core's bits: on a GPU, or on the CPU under `emulate`."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from ... import _native
from ..._core.arrays import Shape, View, c_strides
from ..._core.blocks import ceil_div, round_up
from ..._core.call import Call
from ..._core.device import ADA, HOPPER
from ..._core.formats import FP16, FP32, HALVES, TF32
from ..cast import converted
from .accumulation import CHAINED, SCALE_BLOCK_K
from .layout import BATCH_AXES, batch_strides, has_lines, merged_axes, once_for_each_matrix, with_lines
from .models import GPUS
from .operands import Operand
from .task import Task

_MOST_LENGTH = 2**31 - 1024  # Tiles are placed with 32 bits, and the last may overhang.


@functools.cache
def capability_of(device: int) -> int:
    return _native.device_info(device)[1]


def check_size(function: str, stack: Shape, k: int) -> None:
    if max(math.prod(stack[:-2]), *stack[-2:], k) > _MOST_LENGTH:
        raise ValueError(f"{function}: an axis of a or b has about 2^31 elements or more; split the product")


def multiply(call: Call, task: Task, model: str | None) -> None:
    """`model` is the GPU to emulate."""
    capability = None if model is not None else capability_of(call.device)
    a, b = (_laid_out(call, side, task, capability, model) for side in (task.a, task.b))
    target = task.out.data
    # Stores along columns would be scattered: multiply the transposes instead or, failing that, transpose afterwards.
    by_columns = min(target.shape[-2:]) > 1 and target.strides[-2] == target.dtype.itemsize
    if by_columns and task.bias is None and task.ends is None:
        a, b, target, by_columns = b, a, target.transposed(), False
    could_be_cut = task.accumulate and model is not None  # Ctrl-C must not leave the sum added to a part of `out`.
    out = call.stage(target, usable=target.is_aligned and not (by_columns or could_be_cut))
    addend = with_lines(call, call.fetch(target)) if task.accumulate else None
    bias = task.bias if task.bias is None or task.bias.data.is_aligned else task.bias.on(call.pack(task.bias.data))
    task = task._replace(a=a, b=b, bias=bias, out=task.out.on(out))
    if len(out.shape) > 2 and len(b.data.shape) == 2:
        task, addend = _rows_merged(task, addend) or (task, addend)

    parts = None
    if (depth := task.accumulation.k_per_split) and model is None:
        *_, rows, columns = task.out.data.shape
        count = ceil_div(a.data.shape[-1], depth) * math.prod(task.out.data.shape[:-2])
        parts = call.scratch((count, rows, round_up(columns, 4)), FP32.dtype)
    for product in _describe(task, addend, parts):
        if capability is not None:
            _native.matmul(call.where, product, capability)
        elif model is not None:
            _native.emulate_matmul(product, GPUS[model], 0)
    call.deliver(out, target)


def _laid_out(call: Call, side: Operand, task: Task, capability: int | None, model: str | None) -> Operand:
    """In the type and the layout that the kernels load."""
    rounds_float32 = task.common is TF32 and side.type is FP32
    if rounds_float32 and capability == HOPPER:
        side = side._replace(type=TF32)  # TMA rounds it on the way in.
    elif rounds_float32 and model == "h100":
        side = side._replace(data=once_for_each_matrix(side.data, functools.partial(_rounded_by_tma, call)), type=TF32)
    elif task.common is not None:
        side = side.as_type(call, task.common)
    elif capability is not None and capability < ADA:
        side = side.recoded(call, FP16)
    if side.scale is not None and not side.scale.is_aligned:
        side = side._replace(scale=call.pack(side.scale))
    transposes = capability is not None and side.type in HALVES and task.accumulation.kind == CHAINED
    transposes &= task.ends is None or side.name == "b"  # A group may start anywhere in a column.
    if transposes and not has_lines(side.data) and side.data.strides[-2] == 2 and min(side.data.shape[-2:]) > 1:
        return side.on(with_lines(call, side.data.transposed()).transposed())
    return side.on(with_lines(call, side.data))


def _rounded_by_tma(call: Call, source: View) -> View:
    """Host float32 as Hopper's tensor cores get it in tf32.

    TMA rounds numbers to nearest even and leaves a NaN as it is. The tensor core then ignores the low 13 bits, so a NaN
    whose payload lies only in those counts as an infinity.
    """
    rounded = converted(call, source, FP32, TF32)
    kept = source.as_numpy().view(np.uint32) & np.uint32(0xFFFF_E000)
    np.copyto(rounded.as_numpy(), kept.view(np.float32), where=np.isinf(kept.view(np.float32)))
    return rounded


def _rows_merged(task: Task, addend: View | None) -> tuple[Task, View | None] | None:
    """A stack by one matrix as a single tall product, if strides allow and no block of scales straddles two."""
    a, out = task.a, task.out
    height = a.block[0] if a.block else 1
    if height == -1 or a.data.shape[-2] % height or math.prod(out.data.shape[:-1]) > _MOST_LENGTH:
        return None
    views = (a.data, out.data, addend, a.scale if a.block else None)
    data, target, addend, scale = merged = [v and v.reshaped((math.prod(v.shape[:-1]), v.shape[-1])) for v in views]
    if data is None or target is None or merged.count(None) > views.count(None):
        return None
    if not (has_lines(data) and (addend is None or has_lines(addend))):
        return None
    return task._replace(a=a._replace(data=data, scale=scale or a.scale), out=out.on(target)), addend


def _matrix_strides(view: View) -> tuple[int, int]:
    """A single row gets a stride of 0, which serves for any row, and a single column its item's size."""
    rows, columns = view.shape[-2:]
    return view.strides[-2] if rows > 1 else 0, view.strides[-1] if columns > 1 else view.dtype.itemsize


def _scale_strides(side: Operand) -> tuple[int, int]:
    if side.scale is None or side.block is None:
        return 0, 0
    return side.scale.strides[-2], side.scale.strides[-1] if side.block[1] == SCALE_BLOCK_K else 0


def _rows_per_scale(side: Operand) -> int:
    rows = side.data.shape[-2]
    return rows if side.block is None or side.block[0] == -1 else min(side.block[0], rows)


def _describe(task: Task, addend: View | None, parts: View | None) -> Iterator["_native.Product"]:
    """The launches of a task that is laid out: one, unless more than three leading axes refuse to merge."""
    a, b, out, bias, ends = task.a, task.b, task.out, task.bias, task.ends
    arrays = (
        (a.data, a.type, _matrix_strides(a.data)),
        (a.scale, FP32, _scale_strides(a)),
        (b.data, b.type, _matrix_strides(b.data)),
        (b.scale, FP32, _scale_strides(b)),
        (out.data, out.type, _matrix_strides(out.data)),
        (bias.data, bias.type, _matrix_strides(bias.data)) if bias else (None, FP32, (0, 0)),
        (addend, out.type, _matrix_strides(addend) if addend else (0, 0)),
    )
    batch, (m, n), k = out.data.shape[:-2], out.data.shape[-2:], a.data.shape[-1]
    if batch:
        most = BATCH_AXES - bool(task.accumulation.k_per_split)
        lengths, strides, launches = merged_axes(batch, tuple(batch_strides(v, len(batch)) for v, _, _ in arrays), most)
    else:
        lengths, launches = (1,) * BATCH_AXES, [(0,) * len(arrays)]
        strides = [batch_strides(view if ends else None, BATCH_AXES) for view, _, _ in arrays]
    scratch = None
    if parts is not None:
        shape = (ceil_div(k, task.accumulation.k_per_split), *lengths[1:], *parts.shape[1:])
        parts = parts.restrided(shape, c_strides(shape, parts.dtype.itemsize))
        scratch = (parts.pointer, FP32.code, *batch_strides(parts, BATCH_AXES), *parts.strides[-2:])
    rows_per_scale = _rows_per_scale(a), _rows_per_scale(b)
    groups = (ends.pointer, ends.dtype.itemsize, ends.shape[0]) if ends else (0, 0, 0)
    for offsets in launches:
        matrices = [
            None if view is None else (view.pointer + offset, type_.code, *outer, *inner)
            for (view, type_, inner), outer, offset in zip(arrays, strides, offsets, strict=True)
        ]
        yield [*matrices, scratch], rows_per_scale, (*lengths, m, n, k), task.accumulation, groups
