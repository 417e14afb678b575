"""The description of one way to store a quantised weight, and a weight that is stored so."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._core.arrays import NUMPY, Array, Shape, view_of
from ..._core.blocks import Block, ceil_div
from ..._core.device import CPU
from ..._core.schemes import SCHEMES
from ..._native import moved, tiling
from ..._ops.quantized import Quantized

FLOAT_SCALES = ("F32", "BF16", "F16", "F64", "F8_E8M0")
EXPONENT_SCALES = ("U8", "F8_E8M0")
WORD = "I32"
# Flipping each code's top bit turns two's complement into the offset binary that words hold, and back.
OFFSET_BITS = {"int8": 0x80, "int4": 0x88}


def usual_scale_shapes(grid: Shape, block: Block) -> list[Shape]:
    """Writers differ in whether they keep the last axes that a whole-axis block leaves with a length of 1."""
    if block is None:
        return [(), (1,), (1, 1), (1, 1, 1)]
    return [grid, *(grid[:-count] for count in (1, 2) if block[-count:] == (-1,) * count)]


class Layout(NamedTuple):
    """In the names of tensors, `{weight}` is the weight's name in the plain model, and `{module}` is its module's."""

    scheme: str
    block: Block  # None is one scale for the tensor.
    code_types: tuple[str, ...]  # As safetensors spells them. WORD is several codes in offset binary, lowest first.
    scale: str = "{weight}_scale"
    scale_types: tuple[str, ...] = FLOAT_SCALES
    codes: str = "{weight}"
    tensor_scale: str | None = None
    tensor_scale_divides: bool = False
    shape: str | None = None  # A tensor that holds the weight's shape, since the last word of a row may be padded.
    scale_shapes: Callable[[Shape, Block], list[Shape]] = usual_scale_shapes
    has_block_axis: bool = False  # Whether the codes of each block have an axis of their own.
    is_transposed: bool = False  # Whether the plain model's weight is the mT of what is stored.

    def names(self, weight: str) -> tuple[str, ...]:
        """Those of the codes, the scales, the tensor scale and the shape, where the layout has them."""
        templates = filter(None, (self.codes, self.scale, self.tensor_scale, self.shape))
        return tuple(each.format(weight=weight, module=weight.removesuffix(".weight")) for each in templates)


class Method(NamedTuple):
    """What a checkpoint's config says of its weights."""

    name: str | None
    config: Path
    # The layouts that the config allows for a weight. A string in place of one is the reason why it cannot be read.
    layouts_for: Callable[[str], Sequence[Layout | str]]
    quantizes_cache: bool = False  # Whether attention's keys and values have scales too.
    damage: str | None = None  # Why the config could not be parsed.


class Weight(NamedTuple):
    """A quantised weight that has not been read."""

    name: str  # In the plain model.
    layout: Layout
    stored_shape: Shape  # Of the values, before any transposition.

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the stored tensors, with the codes first."""
        return self.layout.names(self.name)

    @property
    def shape(self) -> Shape:
        """In the plain model."""
        shape = self.stored_shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.layout.is_transposed else shape

    def assemble(
        self, arrays: Mapping[str, Array], place: Callable[[Array], Array] = lambda x: x, overwrite: bool = False
    ) -> Quantized:
        """The weight, on the memory of `arrays` wherever it can be.

        Args:
            arrays: Holds each of `parts`, in any library and in its stored type.
            place: Takes each NumPy array of the result to the library and device that it should have.
            overwrite: Codes in words may be changed in place, which saves their one copy.
        """
        layout, shape, scheme = self.layout, self.stored_shape, SCHEMES[self.layout.scheme]
        codes, scale, *rest = (on_host(arrays[name]) for name in self.parts)
        if layout.has_block_axis:
            codes = codes.reshape(*shape[:-1], shape[-1] // 2)
        if WORD in layout.code_types:
            codes = _from_words(codes, shape[-1], scheme.name, overwrite)
        elif "I8" in layout.code_types and scheme.is_packed:
            codes = codes.view(np.uint8)

        if scale.dtype == np.uint8 and "U8" in layout.scale_types:
            scale = scale.view(SCHEMES["mxfp8"].scale_dtype)
        if scheme.scale_dtype == np.float32 and scale.dtype.kind not in "iub":
            scale = scale.astype(np.float32, copy=False)
        block = layout.block
        if block is None and not scheme.is_plain_fp8:  # An integer format has no scale that spans a stack.
            block, scale = (-1, -1), np.full((*shape[:-2], 1, 1), scale.item(), np.float32)
        if scale.ndim != len(shape):
            scale = scale.reshape(tiling("load", self.name, shape, block)[0])

        factor = None
        if layout.tensor_scale:
            with np.errstate(all="ignore"):
                factor = rest[0].astype(np.float32)
                factor = place((1 / factor.reshape(1) if layout.tensor_scale_divides else factor).reshape(()))
        stored = Quantized(place(codes), place(scale), block, scheme=scheme.name, tensor_scale=factor, shape=shape)
        return stored.mT if layout.is_transposed else stored


def on_host(array: Array) -> Array:
    """As a NumPy array. Host memory is not copied."""
    return array if isinstance(array, np.ndarray) else moved(view_of("load", "array", array), NUMPY, CPU).as_numpy()


def _from_words(words: Array, columns: int, scheme: str, overwrite: bool) -> Array:
    is_packed = SCHEMES[scheme].is_packed
    offset = np.ascontiguousarray(words).view(np.uint8)[..., : ceil_div(columns, 1 + is_packed)]
    in_place = overwrite and offset.flags.writeable and offset.flags.c_contiguous
    codes = np.bitwise_xor(offset, OFFSET_BITS[scheme], out=offset if in_place else None)
    if is_packed and columns % 2:
        codes[..., -1] &= 0x0F
    return codes.view(SCHEMES[scheme].code_dtype)
