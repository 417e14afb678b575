"""How `block` cuts an array, and where the scales go."""

import functools
import math
from typing import NamedTuple, TypeAlias

from .arguments import is_integer
from .arrays import Shape, View, c_strides

Block: TypeAlias = tuple[int, int] | None

SCALE_BYTES = 4
# TMA and cuBLAS want each line of scales to start on 16 bytes.
PITCH_MULTIPLE = 4


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def checked_block(function: str, block: object, name: str, shape: Shape) -> Block:
    if block is None:
        return None
    cure = "pass None or (rows, columns), such as (1, 128) or (128, 128), with -1 for a whole axis"
    if not (isinstance(block, tuple | list) and len(block) == 2 and is_integer(block[0]) and is_integer(block[1])):
        raise TypeError(f"{function}: block is {block!r}; {cure}")
    rows, columns = int(block[0]), int(block[1])
    if not ((rows > 0 or rows == -1) and (columns > 0 or columns == -1)):
        raise ValueError(f"{function}: block is {block!r}; {cure}")
    if len(shape) < (1 if rows == 1 else 2):
        raise ValueError(
            f"{function}: block {block!r} covers two axes but {name} has shape {shape}; "
            f"reshape {name} to a matrix, or pass block=None"
        )
    return rows, columns


class Tiling(NamedTuple):
    """An array as kernels see it: a stack of matrices, with a stack of scales."""

    matrices: Shape  # Batches, rows and columns, then a block's rows and columns.
    stacked_scales: Shape  # Batches, blocks down and blocks across.
    scale_shape: Shape
    scale_strides: Shape  # Those that the GEMM loads fastest.
    scale_count: int  # With the padding.

    def grid(self, scale: View) -> Shape | None:
        """The fields of a BlockGrid, or None if a kernel cannot address these scales."""
        stacked = scale.reshaped(self.stacked_scales) if self.scale_shape else scale.restrided((1, 1, 1), (0, 0, 0))
        if stacked is None or not stacked.is_aligned:
            return None
        return (*self.matrices, stacked.pointer, *stacked.element_strides)


@functools.lru_cache(maxsize=4096)
def tiling(shape: Shape, block: Block, merge_rows: bool = True) -> Tiling:
    """`merge_rows` lets kernels see a stack as one matrix, or one row, where the blocks allow it."""
    if block is None and merge_rows:
        size = math.prod(shape)
        return Tiling((1, 1, size, 1, size), (1, 1, 1), (), (), 1)
    *batch, rows, columns = shape if len(shape) > 1 else (1, *shape)
    batches = math.prod(batch)
    if block is None:
        return Tiling((batches, rows, columns, rows, columns), (1, 1, 1), (), (), 1)
    down, across = (
        1 if side == -1 else ceil_div(length, side) for side, length in zip(block, (rows, columns), strict=True)
    )
    height, width = (
        length if side == -1 else min(side, length) for side, length in zip(block, (rows, columns), strict=True)
    )
    scale_shape = (*batch, down, across)[-len(shape) :]
    if block[0] == 1:
        # The scales of all the stack's rows lie column by column.
        pitch = round_up(batches * rows, PITCH_MULTIPLE) if len(shape) > 1 else 1
        strides = (*c_strides(scale_shape[:-1], SCALE_BYTES), pitch * SCALE_BYTES)
        stack = (1, batches * rows) if merge_rows else (batches, rows)
        return Tiling((*stack, columns, 1, width), (*stack, across), scale_shape, strides, pitch * across)
    padded = (*batch, down, round_up(across, PITCH_MULTIPLE))
    matrices, stacked = (batches, rows, columns, height, width), (batches, down, across)
    return Tiling(matrices, stacked, scale_shape, c_strides(padded, SCALE_BYTES), math.prod(padded))
