"""Stacks of matrices as the kernels address them: aligned lines, and at most three leading axes."""

import functools
import itertools
import math
from collections.abc import Callable

from ..._core.arrays import ALIGNMENT, Shape, View
from ..._core.arrays.memory import copy
from ..._core.blocks import round_up
from ..._core.call import Call
from ..._core.device import CPU

BATCH_AXES = 3
LINE_BYTES = ALIGNMENT  # What TMA and cp.async need.
_CACHE_LINE_BYTES = 128


def has_lines(view: View) -> bool:
    """Whether a kernel can load its rows as they lie."""
    item_bytes, (*_, rows, length) = view.dtype.itemsize, view.shape
    outer = [stride for stride, count in zip(view.strides[:-1], view.shape, strict=False) if count > 1]
    if length > 1 and view.strides[-1] != item_bytes:
        return False
    return view.device == CPU or (
        math.gcd(view.pointer, *outer) % LINE_BYTES == 0
        and min(outer, default=0) >= 0
        and (rows == 1 or view.strides[-2] >= length * item_bytes)
    )


def once_for_each_matrix(view: View, change: Callable[[View], View]) -> View:
    """`change(view)`, without repeating a matrix that is broadcast."""
    batch = view.shape[:-2]
    distinct = (count if stride else 1 for count, stride in zip(batch, view.strides, strict=False))
    changed = change(view.restrided((*distinct, *view.shape[-2:]), view.strides))
    return changed.restrided(view.shape, (*batch_strides(changed, len(batch)), *changed.strides[-2:]))


def with_lines(call: Call, view: View) -> View:
    """`view`, repacked unless it `has_lines`."""
    item_bytes, length = view.dtype.itemsize, view.shape[-1]
    if has_lines(view):
        return view if length > 1 else view.restrided(view.shape, (*view.strides[:-1], item_bytes))
    line_bytes = length * item_bytes
    pitch = round_up(line_bytes, _CACHE_LINE_BYTES if line_bytes > _CACHE_LINE_BYTES else LINE_BYTES)

    def repacked(source: View) -> View:
        padded = call.scratch((*source.shape[:-1], pitch // item_bytes), view.dtype)
        target = padded.restrided(source.shape, padded.strides)
        copy(call.where, source, target)
        return target

    return once_for_each_matrix(view, repacked)


def batch_strides(view: View | None, axes: int) -> Shape:
    """Of the leading axes, broadcast to `axes` of them."""
    if view is None:
        return (0,) * axes
    own = [stride if count > 1 else 0 for stride, count in zip(view.strides[:-2], view.shape, strict=False)]
    return (0,) * (axes - len(own)) + tuple(own)


@functools.lru_cache(maxsize=1024)
def merged_axes(batch: Shape, strides: tuple[Shape, ...], most: int) -> tuple[Shape, list[Shape], list[Shape]]:
    """A stack as launches over at most `most` axes, padded to BATCH_AXES.

    Returns a launch's lengths, each array's strides along them, and each launch's offsets into the arrays.
    """
    axes: list[tuple[int, Shape]] = []
    for length, steps in zip(batch, zip(*strides, strict=True), strict=True):
        if axes and axes[-1][1] == tuple(length * step for step in steps):
            axes[-1] = (axes[-1][0] * length, steps)
        elif length > 1:
            axes.append((length, steps))
    axes.sort(key=lambda axis: axis[0])  # The shortest are the ones to loop over.
    looped, launched = axes[:-most], ([(1, (0,) * len(strides))] * BATCH_AXES + axes[-most:])[-BATCH_AXES:]
    offsets = [
        tuple(
            sum(at * steps[array] for at, (_, steps) in zip(index, looped, strict=True))
            for array in range(len(strides))
        )
        for index in itertools.product(*(range(length) for length, _ in looped))
    ]
    lengths, launched_steps = zip(*launched, strict=True)
    return lengths, list(zip(*launched_steps, strict=True)), offsets
