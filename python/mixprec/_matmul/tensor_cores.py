"""Products with a tensor core's bits: on a GPU, or on the CPU under `emulate`."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._arguments import is_integer
from .._arrays import Shape, View
from .._arrays.memory import copy
from .._blocks import SCALE_BYTES, round_up
from .._call import Call
from .._cuda import CPU
from .._formats import BF16, E4M3, FP16, TF32, Type
from .operands import Operand

# The values of the Gpu and Accumulation enums in csrc/.
GPUS = {"v100": 0, "a100": 1, "ada": 2, "h100": 3, "b200": 4}
CHAINED, PROMOTED, BLOCK_SCALED = range(3)

SCALE_DEPTH = 128
_TILE = 128  # The rows of B that share a scale in the block-scaled kernel.
_TMA_BYTES = 16
_HOPPER = 90
_ON_CPU = "or multiply on the CPU, where emulate= takes it"


class Accumulation(NamedTuple):
    kind: int
    promote_every: int = 0


def _scales_vary_along_k(operand: Operand) -> bool:
    depth = -1 if operand.block is None else operand.block[1]
    if depth == SCALE_DEPTH:
        return True
    if depth == -1 or depth >= operand.data.shape[-1]:
        return False
    cure = "quantize(a, block=(1, 128))" if operand.name == "a" else "quantize(w, block=(128, 128)).T"
    raise ValueError(
        f"matmul: the scales of {operand.name} change every {depth} elements of K, but tensor cores take one "
        f"for each {SCALE_DEPTH} or for all; pass {cure}"
    )


def is_auto(promote_every: object) -> bool:
    return isinstance(promote_every, str) and promote_every == "auto"


def accumulation_for(a: Operand, b: Operand, promote_every: Any, emulated: bool) -> Accumulation:
    """For two fp8 operands."""
    step = 32 if emulated else 128
    every = SCALE_DEPTH if is_auto(promote_every) else promote_every
    if every is not None and not (is_integer(every) and every > 0 and every % step == 0):
        error = ValueError if is_integer(every) or isinstance(every, str) else TypeError
        raise error(f"matmul: promote_every is {every!r}; pass 'auto', None or a multiple of {step}")
    if _scales_vary_along_k(a) | _scales_vary_along_k(b):
        if every != SCALE_DEPTH:
            raise ValueError(
                f"matmul: promote_every is {every}, but scales that change along K are applied every "
                f"{SCALE_DEPTH} products; leave it out, or quantize with block=None"
            )
        return Accumulation(BLOCK_SCALED, SCALE_DEPTH)
    return Accumulation(CHAINED) if every is None else Accumulation(PROMOTED, min(int(every), 1 << 62))


def check_emulated(gpu: int, common: Type | None) -> None:
    if gpu == GPUS["v100"] and common in (BF16, TF32):
        raise ValueError(f"matmul: emulate is 'v100', which has no {common.name}; pass compute='fp16' or a later GPU")


_device_info = functools.cache(lambda device: _native.device_info(device))


def check_gpu(device: int, a: Operand, b: Operand, common: Type | None, accumulation: Accumulation) -> None:
    """Refuse what no kernel serves."""
    name, capability, _ = _device_info(device)
    if capability != _HOPPER:
        raise ValueError(f"matmul: the device is {name}; use a Hopper GPU (compute capability 9.0), {_ON_CPU}")
    if max(*a.data.shape[-2:], b.data.shape[-2]) >= 1 << 31:
        raise ValueError("matmul: an axis of a or b has 2^31 elements or more; split the product")
    if common is TF32:
        raise ValueError(f"matmul: compute is 'tf32', which has no GPU kernel; pass 'bf16' or 'fp16', {_ON_CPU}")
    if common in (BF16, FP16):
        return
    if accumulation.kind == PROMOTED and accumulation.promote_every != SCALE_DEPTH:
        raise ValueError(f"matmul: promote_every is {accumulation.promote_every}; on a GPU pass 128 or None, {_ON_CPU}")
    for side in (a, b):
        if side.type is not E4M3:
            raise TypeError(f"matmul: {side.name} is {side.type.name}; on a GPU pass e4m3 on both sides, {_ON_CPU}")
    if (a.block, b.block) not in ((None, None), ((1, SCALE_DEPTH), (_TILE, SCALE_DEPTH))):
        raise ValueError(
            f"matmul: a has block {a.block} and b has block {b.block and b.block[::-1]}; on a GPU pass one scale for "
            f"each, or quantize(a, block=(1, 128)) and quantize(w, block=(128, 128)).T, {_ON_CPU}"
        )


def _lines(call: Call, view: View, line_bytes: int) -> View:
    """`view` with contiguous lines that start on multiples of `line_bytes`, repacked if need be."""
    item_bytes, length = view.dtype.itemsize, view.shape[-1]
    outer = [stride for stride, count in zip(view.strides[:-1], view.shape, strict=False) if count > 1]
    pitch = round_up(length * item_bytes, line_bytes)
    if (
        (length == 1 or view.strides[-1] == item_bytes)
        and math.gcd(view.pointer, *outer) % line_bytes == 0
        and (view.shape[-2] == 1 or view.strides[-2] >= pitch)
    ):
        return view if view.shape[-2] > 1 else view.restrided(view.shape, (*view.strides[:-2], pitch, item_bytes))
    padded = call.scratch((*view.shape[:-1], pitch // item_bytes), view.dtype)
    repacked = padded.restrided(view.shape, padded.strides)
    copy(call.where, view, repacked)
    return repacked


def _laid_out(call: Call, side: Operand) -> Operand:
    """As the kernels load it."""
    on_gpu = call.device != CPU
    data, scale = _lines(call, side.data, _TMA_BYTES if on_gpu else side.data.dtype.itemsize), side.scale
    if scale and on_gpu and side.block and side.name == "a":
        scale = _lines(call, scale.transposed(), _TMA_BYTES).transposed()
    elif scale and not scale.is_aligned:
        scale = call.pack(scale)
    return Operand(side.name, data, side.type, scale, side.block)


def _rows_merged(call: Call, a: Operand, target: View) -> tuple[Operand, View] | None:
    """A stack of matrices as one tall matrix, if no block of scales would straddle two of them."""
    height = a.block[0] if a.block else 1
    if height == -1 or a.data.shape[-2] % height:
        return None

    def merged(view: View) -> View | None:
        return view.reshaped((math.prod(view.shape[:-1]), view.shape[-1]))

    def merged_input(view: View) -> View:
        result = merged(view) or merged(call.pack(view))
        assert result is not None
        return result

    out = merged(target)
    if out is None:
        return None
    return a._replace(data=merged_input(a.data), scale=merged_input(a.scale) if a.scale and a.block else a.scale), out


def _offset(view: View, index: Shape) -> int:
    """The address of one matrix of a stack that is broadcast to the index's axes."""
    axes = zip(reversed(index), view.shape[-3::-1], view.strides[-3::-1], strict=False)
    return (
        view.pointer + sum(position * stride for position, length, stride in axes if length > 1)
        if index
        else view.pointer
    )


def _describe(side: Operand, index: Shape) -> "_native.Operand":
    data, scale, block = side.data, side.scale, side.block
    rows = data.shape[-2]
    if scale is None or block is None:
        return (_offset(data, index), side.type.code, data.strides[-2], scale.pointer if scale else 0, rows, 0, 0)
    rows_per_scale = rows if block[0] == -1 else min(block[0], rows)
    row_stride = scale.strides[-2] // SCALE_BYTES
    k_stride = scale.strides[-1] // SCALE_BYTES if block[1] == SCALE_DEPTH else 0
    return (
        _offset(data, index),
        side.type.code,
        data.strides[-2],
        _offset(scale, index),
        rows_per_scale,
        row_stride,
        k_stride,
    )


def multiply(
    call: Call, a: Operand, b: Operand, target: View, target_type: Type, accumulation: Accumulation, gpu: int | None
) -> None:
    staged = out = call.stage(target, usable=target.is_aligned)
    if len(out.shape) > 2 and len(b.data.shape) == 2:
        a, out = _rows_merged(call, a, out) or (a, out)
    a, b = _laid_out(call, a), _laid_out(call, b)
    *batch, m, n = out.shape
    for index in np.ndindex(*batch) if batch else [()]:
        output = (_offset(out, index), target_type.code, out.strides[-2], out.strides[-1])
        product = (_describe(a, index), _describe(b, index), output, m, n, a.data.shape[-1], *accumulation)
        if gpu is None:
            _native.matmul(call.where, product)
        else:
            _native.emulate_matmul(product, gpu, 0)
    call.deliver(staged, target)
