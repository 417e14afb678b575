"""What every way of scaling shares: the outputs, and the kernels that fill them."""

from dataclasses import dataclass
from typing import TypeAlias

from .. import _native
from .._core.arguments import flag, number, type_name
from .._core.arrays import Array, Shape, View, view_of
from .._core.blocks import SCALE_BYTES, Block, checked_block, tiling
from .._core.call import Call
from .._core.device import CPU
from .._core.formats import FP32, WIDE, DType, stored_type
from .._core.random import Rounding
from .._core.state import DeviceState
from .cast import converted
from .quantized import Quantized, assemble

# The values of TileBlocks in csrc/ops/params/cast_quantize.hpp: the blocks for which one kernel makes both orientations.
_ROWS, _COLUMNS, _SQUARES, _TENSOR = range(4)
_SIDES = (16, 32, 64, 128)
_TILE_BLOCKS: dict[Block, tuple[int, int]] = {
    None: (_TENSOR, 0),
    **{(1, side): (_ROWS, max(side, 0)) for side in (*_SIDES, -1)},
    **{(side, 1): (_COLUMNS, max(side, 0)) for side in (*_SIDES, -1)},
    **{(side, side): (_SQUARES, side) for side in _SIDES},
}

ScaleRule: TypeAlias = tuple[float, float, bool]
# The input as the kernels take it, its type, its noise, and the history's address.
Prepared: TypeAlias = tuple[View, DType, "_native.Noise", int]


def scale_rule(function: str, largest: float, amax_floor: object, power_of_two: object) -> ScaleRule:
    floor = number(function, "amax_floor", amax_floor, 0)
    return largest, floor, flag(function, "power_of_two", power_of_two)


class _Result:
    """One Quantized in the making."""

    def __init__(self, call: Call, name: str, out: object, shape: Shape, code_type: DType, block: Block) -> None:
        self.call, self.block = call, block
        tiles = tiling(shape, block)
        if out is None:
            self.codes = call.output(None, shape, code_type.dtype)
            self.scales = call.output(None, () if block is None else (tiles.scale_count,), FP32.dtype)
            self.scales = self.scales.restrided(tiles.scale_shape, tiles.scale_strides)
        elif not isinstance(out, Quantized):
            raise TypeError(
                f"{call.function}: {name} has type {type_name(out)}; pass a Quantized, such as an earlier result"
            )
        elif out.block != block:
            raise ValueError(f"{call.function}: {name} has block {out.block} but block is {block}; pass the same block")
        elif out._is_partial_view:
            raise ValueError(
                f"{call.function}: {name} is a view that shares a scale with values outside it, which would change "
                "too; write into the whole Quantized, or make it with a scale for each row, as block=(1, -1) does"
            )
        else:
            self.codes = call.output(out.data, shape, code_type.dtype, f"{name}.data")
            self.scales = call.output(out.scale, tiles.scale_shape, FP32.dtype, f"{name}.scale")
        self.out = out

    def finish(self) -> Quantized:
        library = self.codes.library
        if self.out is not None:
            library.mark_written(self.codes.owner)
            library.mark_written(self.scales.owner)
            return self.out
        scale = library.array_of(self.scales) if self.block is None else self.scales.as_array()
        return assemble(library.array_of(self.codes), scale, self.block)


@dataclass(slots=True)
class Recipe:
    function: str
    code_type: DType
    rule: ScaleRule
    rounding: Rounding
    history: DeviceState | None = None
    history_offset_bytes: int = 0

    def quantize(self, x: Array, block: Block, out: object, device: object) -> Quantized:
        call, source, block = self._begin(x, block, device)
        result = _Result(call, "out", out, source.shape, self.code_type, block)
        self._run(call, self._prepared(call, source, call.device != CPU), block, result.codes, result.scales)
        return result.finish()

    def quantize_with_transpose(
        self, x: Array, block: Block, out: object, device: object
    ) -> tuple[Quantized, Quantized]:
        call, source, block = self._begin(x, block, device)
        if len(source.shape) < 2:
            raise ValueError(f"{self.function}: x has shape {source.shape}; reshape it to two axes or more")
        outs = (None, None) if out is None else out
        if not (isinstance(outs, tuple | list) and len(outs) == 2):
            raise TypeError(f"{self.function}: out is {out!r}; pass a pair of Quantized, such as an earlier result")
        direct = _Result(call, "out[0]", outs[0], source.shape, self.code_type, block)
        turned = _Result(call, "out[1]", outs[1], source.transposed().shape, self.code_type, block)

        # In x's coordinates, the second result's blocks and scales are transposed.
        turned_block, turned_scales = block and block[::-1], turned.scales.transposed() if block else turned.scales
        prepared = self._prepared(call, source, block in _TILE_BLOCKS or call.device != CPU)
        if block in _TILE_BLOCKS and source.layout.size:
            codes, turned_codes = call.stage(direct.codes), call.stage(turned.codes)
            scales, grid = _staged_grid(call, direct.scales, source.shape, block, False)
            other_scales, other_grid = _staged_grid(call, turned_scales, source.shape, turned_block, False)
            kind, side = _TILE_BLOCKS[block]
            workspace = None if side else _workspace(call, grid, kind == _TENSOR)
            op = self._op(prepared, codes, grid, workspace)
            _native.quantize_with_transpose(call.where, op, turned_codes.pointer, other_grid, (kind, side))
            call.deliver(codes, direct.codes)
            call.deliver(scales, direct.scales)
            call.deliver(turned_codes, turned.codes)
            call.deliver(other_scales, turned_scales)
        else:
            self._run(call, prepared, block, direct.codes, direct.scales)
            self._run(call, prepared, turned_block, turned.codes.transposed(), turned_scales)
        return direct.finish(), turned.finish()

    def _begin(self, x: Array, block: Block, device: object) -> tuple[Call, View, Block]:
        source = view_of(self.function, "x", x)
        stored_type(self.function, "x", source)
        block = checked_block(self.function, block, "x", source.shape)
        return Call(self.function, {"x": source}, device), source, block

    def _prepared(self, call: Call, source: View, needs_wide: bool) -> Prepared:
        history = self.history.address(call) + self.history_offset_bytes if self.history else 0
        source, source_type = call.read(source), stored_type(self.function, "x", source)
        if needs_wide and source_type not in WIDE:
            source, source_type = converted(call, source, source_type, FP32), FP32
        return source, source_type, self.rounding.draw(call), history

    def _op(self, prepared: Prepared, codes: View, grid: Shape, workspace: View | None) -> "_native.Quantize":
        source, source_type, noise, history = prepared
        elements = (source.pointer, source_type.code), (codes.pointer, self.code_type.code)
        return *elements, grid, self.rule, self.rounding.code, noise, workspace.pointer if workspace else 0, history

    def _run(self, call: Call, prepared: Prepared, block: Block, codes: View, scales: View) -> None:
        source = prepared[0]
        if not source.layout.size:  # A block with no elements has the scale of a block of zeros.
            if scales.layout.size:
                zeros = call.read(call.zeros((*scales.shape, 1), source.dtype))
                column = scales.restrided(zeros.shape, (*scales.strides, 0))
                self._run(call, (zeros, *prepared[1:]), (1, 1), call.scratch(zeros.shape, codes.dtype), column)
            return
        staged_codes = call.stage(codes)
        staged_scales, grid = _staged_grid(call, scales, source.shape, block, True)
        _, rows, _, block_rows, block_columns = grid[:5]
        is_one_block, has_whole_columns = scales.layout.size == 1, (block_rows, block_columns) == (rows, 1)
        needs_workspace = call.device != CPU and (is_one_block or has_whole_columns)
        workspace = _workspace(call, grid, is_one_block) if needs_workspace else None
        _native.quantize(call.where, self._op(prepared, staged_codes, grid, workspace))
        call.deliver(staged_codes, codes)
        call.deliver(staged_scales, scales)


def _staged_grid(call: Call, scales: View, shape: Shape, block: Block, merge_rows: bool) -> tuple[View, Shape]:
    """Scales that a kernel can write, and its description of them."""
    tiles = tiling(shape, block, merge_rows)
    grid = tiles.grid(scales) if scales.device == call.device else None
    if grid is None:
        grid = tiles.grid(scales := call.stage(scales, usable=False))
    assert grid is not None
    return scales, grid


def _workspace(call: Call, grid: Shape, is_one_block: bool) -> View:
    batches, rows, columns = grid[:3]
    return call.scratch(
        (_native.QUANTIZE_WORKSPACE_BYTES if is_one_block else SCALE_BYTES * batches * (rows + columns),)
    )
