"""A quantised matrix, or a stack of them, as a layer holds it, and how such matrices are cut and joined.

Unlike a `Quantized`, it can join nvfp4 matrices whose tensor scales differ, and cut through a block. Loaders need both,
to stack a checkpoint's experts. No cut or join changes a value.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .. import Quantized
from .._core.blocks import ceil_div
from .._core.schemes import SCHEMES

WHOLE_AXIS = -1


class Packing(NamedTuple):
    """How codes are read. The block is that of the matrix as it is stored."""

    scheme: str
    block_rows: int
    block_columns: int
    is_odd: bool  # Whether the last byte of a row of 4-bit codes holds only one.

    def columns_of(self, codes: torch.Tensor) -> int:
        row_bytes: int = codes.shape[-1]
        return 2 * row_bytes - self.is_odd if SCHEMES[self.scheme].is_packed else row_bytes


class PackedMatrix(NamedTuple):
    """The tensors hold the bits of the codes and scales as uint8 or int32, so that no cast of a model changes them."""

    codes: torch.Tensor
    scales: torch.Tensor
    tensor_scale: torch.Tensor | None  # It has no axes, or one element for each stored row.
    packing: Packing
    is_transposed: bool = False  # Whether it stands for the transpose of what is stored.

    @classmethod
    def of(cls, quantized: Quantized) -> "PackedMatrix":
        """From a Quantized of tensors, which may be a transposed view."""
        is_transposed = _is_transposed(quantized)
        if is_transposed:
            quantized = quantized.mT
        scales = quantized.scale if quantized.block else quantized.scale.expand(*quantized.shape[:-2], 1, 1)
        is_odd = SCHEMES[quantized.scheme].is_packed and quantized.shape[-1] % 2 == 1
        packing = Packing(quantized.scheme, *(quantized.block or (WHOLE_AXIS, WHOLE_AXIS)), is_odd)
        tensor_scale = None if quantized.tensor_scale is None else _bits(quantized.tensor_scale)
        return cls(_bits(quantized.data), _bits(scales), tensor_scale, packing, is_transposed)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.packing.columns_of(self.codes))

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, columns = self.stored_shape
        return (*stack, columns, rows) if self.is_transposed else (*stack, rows, columns)

    @property
    def block_sides(self) -> tuple[int, int]:
        """The block's, cut down to the stored matrix."""
        (rows, columns), (_, height, width, _) = self.stored_shape[-2:], self.packing
        return _side(height, rows), _side(width, columns)

    def quantized(self) -> Quantized:
        """A view. There must be at most one tensor scale."""
        scheme = SCHEMES[self.packing.scheme]
        codes = self.codes.view(getattr(torch, scheme.code_dtype.name))
        scales = self.scales.view(torch.float32) if self.scales.dtype == torch.int32 else self.scales
        tensor_scale = None if self.tensor_scale is None else self.tensor_scale.view(torch.float32)
        block = self.packing.block_rows, self.packing.block_columns
        has_one_scale = scheme.is_plain_fp8 and block == (WHOLE_AXIS, WHOLE_AXIS) and codes.ndim == 2
        stored = Quantized(
            codes,
            scales,
            None if has_one_scale else block,
            scheme=scheme.name,
            tensor_scale=tensor_scale,
            shape=self.stored_shape,
        )
        return stored.mT if self.is_transposed else stored

    def has_row_factors(self) -> bool:
        return self.tensor_scale is not None and self.tensor_scale.ndim > 0

    def mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "PackedMatrix":
        """`function` is applied to each of the tensors."""
        tensor_scale = None if self.tensor_scale is None else function(self.tensor_scale)
        return self._replace(codes=function(self.codes), scales=function(self.scales), tensor_scale=tensor_scale)

    def transposed(self) -> "PackedMatrix":
        return self._replace(is_transposed=not self.is_transposed)

    def stored_as(self, is_transposed: bool) -> "PackedMatrix":
        """The same values in the given orientation, unless the format ties its blocks or its pairs to the rows."""
        scheme, rows, columns, is_odd = self.packing
        if is_transposed == self.is_transposed or SCHEMES[scheme].is_packed or self.scales.dtype != torch.int32:
            return self
        turned = self.mapped(lambda tensor: tensor.mT.contiguous())
        return turned._replace(packing=Packing(scheme, columns, rows, is_odd), is_transposed=is_transposed)

    def with_block(self, rows: int, columns: int) -> "PackedMatrix":
        """The same values in smaller blocks, none of which may cross an edge of the present ones."""
        scales = self.scales
        for axis, old, new in zip((-2, -1), self.block_sides, (rows, columns), strict=True):
            length = self.stored_shape[axis]
            if (side := _side(new, length)) != old:
                scales = scales.index_select(axis, torch.arange(0, length, side, device=scales.device) // old)
        return self._replace(scales=scales, packing=self.packing._replace(block_rows=rows, block_columns=columns))

    def regrouped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "PackedMatrix":
        """`function` indexes or reshapes the axes of the stack, which it counts from the first."""
        return self._with_row_factors().mapped(function)._with_common_factor()

    def narrowed(self, axis: int, begin: int, end: int) -> "PackedMatrix | None":
        """A slice, or None if it cuts the stored rows."""
        axis = self._stored_axis(axis)
        if axis < self.codes.ndim - 2:
            return self.regrouped(lambda tensor: tensor.narrow(axis, begin, end - begin))
        if axis == self.codes.ndim - 1 or begin == end:
            return None
        matrix = self._with_edges_at([begin] if end == self.codes.shape[axis] else [begin, end])._with_row_factors()
        height, factors = matrix.block_sides[0], matrix.tensor_scale
        return matrix._replace(
            codes=matrix.codes[..., begin:end, :],
            scales=matrix.scales[..., begin // height : ceil_div(end, height), :],
            tensor_scale=None if factors is None else factors[..., begin:end],
        )._with_common_factor()

    def _stored_axis(self, axis: int) -> int:
        ndim = self.codes.ndim
        axis %= ndim
        return 2 * ndim - 3 - axis if self.is_transposed and axis >= ndim - 2 else axis

    def _with_edges_at(self, rows: Sequence[int]) -> "PackedMatrix":
        """The same values, in blocks that start at each of these rows."""
        old = self.packing.block_rows
        if not any(rows) or (old != WHOLE_AXIS and all(row % old == 0 for row in rows)):
            return self
        # With 8-bit scales the only other block is one row high. Any loader takes a scale for each row.
        height = 1 if old == WHOLE_AXIS or self.scales.dtype == torch.uint8 else math.gcd(old, *rows)
        return self.with_block(height, self.packing.block_columns)

    def _with_row_factors(self) -> "PackedMatrix":
        if self.tensor_scale is None:
            return self
        return self._replace(tensor_scale=self.tensor_scale.expand(self.codes.shape[:-1]))

    def _with_common_factor(self) -> "PackedMatrix":
        if self.tensor_scale is None or self.tensor_scale.numel() == 0:
            return self
        first = self.tensor_scale[(0,) * self.tensor_scale.ndim]
        is_common = not any(self.tensor_scale.stride()) or bool((self.tensor_scale == first).all())
        return self._replace(tensor_scale=first.clone()) if is_common else self


def joined(matrices: Sequence[PackedMatrix], axis: int) -> PackedMatrix | None:
    """The concatenation, or None if the matrices are packed in different ways or it would lengthen the stored rows."""
    first = matrices[0]
    axis = first._stored_axis(axis)
    if axis == first.codes.ndim - 1 or any(m[3:] != first[3:] for m in matrices):
        return None
    if axis == first.codes.ndim - 2:
        heights = [matrix.codes.shape[-2] for matrix in matrices[:-1]]
        matrices = [matrix._with_edges_at(heights) for matrix in matrices]
    matrices = [matrix._with_row_factors() for matrix in matrices]
    return (
        matrices[0]
        ._replace(
            codes=torch.cat([matrix.codes for matrix in matrices], axis),
            scales=torch.cat([matrix.scales for matrix in matrices], axis),
            tensor_scale=None if first.tensor_scale is None else torch.cat([m.tensor_scale for m in matrices], axis),
        )
        ._with_common_factor()
    )


def _side(side: int, length: int) -> int:
    return length if side == WHOLE_AXIS else min(side, length)


def _is_transposed(quantized: Quantized) -> bool:
    """Whether its codes, or its pairs of them, run down the columns."""
    if quantized._encoding and quantized._encoding[1]:
        return quantized._encoding[1] == -2
    if quantized.scheme == "mxfp8":
        return quantized.block != (1, 32)
    return bool(quantized.data.stride(-2) < quantized.data.stride(-1) and min(quantized.shape[-2:]) > 1)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int32)
