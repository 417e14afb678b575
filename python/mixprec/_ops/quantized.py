"""fp8 codes with their scales."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from .. import _native
from .._core.arrays import Array, Shape, View, view_of
from .._core.arrays.memory import derived, indexed, moved, reshaped, resolve_shape
from .._core.blocks import Block
from .._core.formats import FP32, Format, FormatLike, stored_type
from .cast import cast

Parts: TypeAlias = tuple[View, View]  # Codes and scales.


class Quantized:
    """An fp8 array with a float32 scale for each block: ``x ~ data * scale``.

    Args:
        data: e4m3 or e5m2 codes.
        scale: Of shape ``ceil(data.shape / block)`` and any strides, in `data`'s library and on its
            device. Without blocks it is one number or one element. Other float types are rounded to float32.
        block: Rows and columns over the last two axes, with -1 for a whole axis; None for one scale.
    """

    # Whether writing into it would change scales that other codes depend on, or the other way round.
    _is_partial_view = False

    def __init__(self, data: Array, scale: Array, block: Block = None) -> None:
        function = "Quantized"
        codes, given = view_of(function, "data", data), view_of(function, "scale", scale)
        self._block = _native.checked_block(function, block)
        scales = given
        if stored_type(function, "scale", given) is not FP32:
            scales = view_of(function, "scale", cast(given, "fp32"))
        if isinstance(scale, int | float | list | tuple | np.generic):
            scales = moved(scales, codes.library, codes.device)
        shape = _native.check_parts(codes, scales, self._block)
        if scales.shape != shape:
            scales = reshaped(scales, shape)
        self._data = codes.library.array_for(codes, data)
        self._scale = given.library.array_for(given, scale) if scales is given else derived(function, scales, given)

    @property
    def data(self) -> Array:
        """The fp8 codes."""
        return self._data

    @property
    def scale(self) -> Array:
        """What a block's codes are multiplied by, in float32."""
        return self._scale

    @property
    def block(self) -> Block:
        return self._block

    @property
    def shape(self) -> Shape:
        return tuple(self._data.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def format(self) -> Format:
        return stored_type("Quantized", "data", parts_of("Quantized", "self", self)[0]).format

    @property
    def T(self) -> Quantized:
        """The transpose of a matrix, as a view."""
        if self.ndim != 2:
            raise ValueError(f"Quantized.T: the shape is {self.shape}, not a matrix; use mT for a stack of matrices")
        return self.mT

    @property
    def mT(self) -> Quantized:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"Quantized.mT: the shape is {self.shape}; reshape it to two axes or more")
        if self._block is None:
            return assemble(self._data.mT, self._scale, None, self._is_partial_view)
        return assemble(self._data.mT, self._scale.mT, (self._block[1], self._block[0]), self._is_partial_view)

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Quantized]:
        return map(self.__getitem__, self._first_axis())

    def __reversed__(self) -> Iterator[Quantized]:
        return map(self.__getitem__, reversed(self._first_axis()))

    def __getitem__(self, key: object) -> Quantized:
        """Index the leading axes: those that no block spans, so with blocks of one row all but the last."""
        codes, scales = old = parts_of("Quantized", "self", self)
        chosen, first = indexed(codes, key), -self._spanned_axes()
        if self._block is None:
            return self._on("Quantized.__getitem__", old, chosen, scales)
        if chosen.shape[first:] != codes.shape[first:] or (
            chosen.size and chosen.strides[first:] != codes.strides[first:]
        ):
            raise IndexError(
                f"Quantized: the index {key!r} reaches into blocks of {self._block}; index only the first "
                f"{self.ndim + first} axes of shape {self.shape}, or dequantize first"
            )
        return self._on("Quantized.__getitem__", old, chosen, indexed(scales, key))

    def reshape(self, *shape: int | Shape) -> Quantized:
        """Regroup the leading axes: a view where the strides allow, else a copy. One length may be -1."""
        codes, scales = old = parts_of("Quantized.reshape", "self", self)
        new_shape = resolve_shape("Quantized.reshape", codes, shape)
        spanned = self._spanned_axes()
        if spanned and new_shape[-spanned:] != self.shape[-spanned:]:
            raise ValueError(
                f"Quantized.reshape: shape is {new_shape}, which would cut blocks of {self._block}; "
                f"end it with {self.shape[-spanned:]}, or dequantize first"
            )
        scale_shape, _ = _native.tiling("Quantized.reshape", "self", new_shape, self._block)
        new_codes, new_scales = codes.reshaped(new_shape), scales.reshaped(scale_shape) if self._block else scales
        if new_codes is None or new_scales is None:
            new_codes, new_scales = _native.clone(codes, new_shape), _native.clone(scales, scale_shape)
        return self._on("Quantized.reshape", old, new_codes, new_scales)

    def dequantize(self, dtype: FormatLike = "fp32", *, out: Array | None = None) -> Array:
        """``data * scale`` in float32, rounded to ``"fp32"``, ``"bf16"`` or ``"fp16"``.

        A magnitude past the type's largest value becomes that value if it is at most the next power of two, which the
        rounding of a code can reach. Anything larger becomes infinite.
        """
        return _native.dequantize(self, dtype, out)

    def __repr__(self) -> str:
        return f"Quantized(shape={self.shape}, format={self.format.name!r}, block={self._block})"

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise TypeError("a Quantized is not an array; take its dequantize() for the values, or its data for the codes")

    @property
    def _parts(self) -> tuple[Array, Array]:
        return self._data, self._scale

    def _on(self, function: str, old: Parts, codes: View, scales: View) -> Quantized:
        new = moved(codes, codes.library, codes.device), moved(scales, scales.library, scales.device)
        scale = self._scale if new[1] is old[1] else derived(function, new[1], old[1])
        return assemble(derived(function, new[0], old[0]), scale, self._block, is_partial_view(self, old, new))

    def _first_axis(self) -> range:
        """Python would otherwise iterate by indexing, and take a refusal for the end."""
        if self.ndim <= self._spanned_axes():
            raise TypeError(
                f"Quantized: shape {self.shape} with block={self._block} has no axis that is free of blocks, and so "
                "cannot be iterated over; iterate over its dequantize()"
            )
        return range(len(self))

    def _spanned_axes(self) -> int:
        return 0 if self._block is None else 1 if self._block[0] == 1 else 2


def assemble(data: Array, scale: Array, block: Block, is_partial: bool = False) -> Quantized:
    """A Quantized from parts that are known to fit."""
    quantized = Quantized.__new__(Quantized)
    quantized._data, quantized._scale, quantized._block = data, scale, block
    if is_partial:
        quantized._is_partial_view = True
    return quantized


def is_partial_view(original: Quantized, old: Parts, new: Parts) -> bool:
    """Of a Quantized on `new`, which are views or copies of `original`'s parts, or of some of them."""
    shares_codes, shares_scales = map(_starts_within, new, old)
    is_part = original._is_partial_view or (original.block is None and new[0].size < old[0].size)
    return (shares_scales and is_part) or (shares_codes != shares_scales and old[0].size > 0)


def _starts_within(view: View, whole: View) -> bool:
    return view.device == whole.device and whole.span[0] <= view.pointer - whole.pointer < whole.span[1]


def parts_of(function: str, name: str, quantized: Quantized) -> Parts:
    """Arrays can be resized in place, so their shapes are checked at each use."""
    codes, scales = view_of(function, name, quantized._data), view_of(function, name, quantized._scale)
    _native.check_unchanged(function, name, codes, scales, quantized._block)
    return codes, scales


_native.connect(quantized_class=Quantized)
