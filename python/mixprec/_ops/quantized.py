"""Codes with their scales."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from .. import _native
from .._core.arguments import is_integer
from .._core.arrays import Array, Shape, View, view_of
from .._core.arrays.memory import derived, indexed, moved, reshaped, resolve_shape, retyped
from .._core.blocks import Block, ceil_div
from .._core.formats import FP32, Format, FormatLike, stored_type
from .._core.schemes import SCHEMES, Scheme
from .._native import parts_of
from .cast import cast

Parts: TypeAlias = Sequence[View]  # Codes, scales, and the tensor scale if there is one.
# A block or integer format's name; the axis along which codes lie two to a byte (-1 or -2, or 0 for none); and whether
# the last byte along that axis holds only one. Pickles hold it, so it is a plain tuple.
Encoding: TypeAlias = tuple[str, int, bool]

_DEFAULT_MATMUL_OPTIONS = None, False, None, None, None, False, None, "auto", 1, None, None


class Quantized:
    """An array of codes with a scale for each block: ``x ~ data * scale``. ``a @ b`` is ``matmul(a, b)``.

    Args:
        data: e4m3, e5m2 or int8 codes, or uint8 that holds two 4-bit codes along the last axis, the first in the
            low bits.
        scale: Of shape ``ceil(shape / block)`` and any strides, in `data`'s library and on its device. Without blocks
            it is one number or one element. MX takes e8m0 and nvfp4 takes e4m3, or either as uint8. The rest take
            float32, to which other float types are rounded.
        block: Rows and columns over the last two axes, with -1 for a whole axis. None is one scale for fp8, and
            otherwise the scheme's own block.
        scheme: A name that `quantize` takes. By default, that of `data`'s fp8 dtype.
        tensor_scale: For nvfp4, the one number that multiplies every value. Invert a factor that divides.
        shape: That of the values. It is needed only if a row of 4-bit codes has an odd length.
    """

    # Whether writing into it would change scales that other codes depend on, or the other way round.
    _is_partial_view = False
    _encoding: Encoding | None = None  # None for fp8 with float32 scales.
    _tensor_scale: Array | None = None
    __array_ufunc__ = None  # NumPy and CuPy then leave `x @ q` to this class.

    def __init__(
        self,
        data: Array,
        scale: Array,
        block: Block = None,
        *,
        scheme: str | None = None,
        tensor_scale: Array | None = None,
        shape: Shape | None = None,
    ) -> None:
        function = "Quantized"
        codes = view_of(function, "data", data)
        row = SCHEMES["e4m3"] if scheme is None else _native.choice(function, "scheme", scheme, SCHEMES)
        if shape is not None and not (isinstance(shape, tuple | list) and all(map(is_integer, shape))):
            raise TypeError(f"{function}: shape is {shape!r}; pass a tuple of integers")
        self._block = _native.scheme_block(function, row.name, block, True)
        if not row.is_plain_fp8:
            is_odd = bool(row.is_packed and shape and shape[-1] > 0 and shape[-1] % 2)
            self._encoding = row.name, -row.is_packed, is_odd
        if scheme is not None and codes.dtype != row.code_dtype:
            raise TypeError(f"{function}: data has dtype {codes.dtype}; pass {row.name} codes as {row.code_dtype}")
        if (tensor_scale is None) == row.has_tensor_scale:
            cure = "pass nvfp4's factor, or 1.0" if row.has_tensor_scale else "leave it out, or pass scheme='nvfp4'"
            raise ValueError(f"{function}: tensor_scale is {'None' if row.has_tensor_scale else 'given'}; {cure}")

        self._data = codes.library.array_for(codes, data)
        if shape is not None and tuple(shape) != (codes.shape and self.shape):
            cure = "pass the shape of its values, or leave it out"
            raise ValueError(f"{function}: shape is {tuple(shape)} but data has shape {codes.shape}; {cure}")
        self._scale = _scales_from("scale", scale, row, codes)
        if tensor_scale is not None:
            self._tensor_scale = _scales_from("tensor_scale", tensor_scale, SCHEMES["e4m3"], codes)
        self._scale = _in_shape(self._scale, _native.check_parts(self))
        if tensor_scale is not None:
            self._tensor_scale = _in_shape(self._tensor_scale, ())

    @property
    def data(self) -> Array:
        """The codes. For 4 bits it is uint8, and counts bytes."""
        return self._data

    @property
    def scale(self) -> Array:
        """What a block's codes are multiplied by: float32, or e8m0 for MX and e4m3 for nvfp4."""
        return self._scale

    @property
    def tensor_scale(self) -> Array | None:
        """For nvfp4, a float32 array with no axes, by which ``data * scale`` is multiplied. Otherwise None."""
        return self._tensor_scale

    @property
    def scheme(self) -> str:
        """The name that `quantize` takes for it."""
        if self._encoding:
            return self._encoding[0]
        return stored_type("Quantized", "data", parts_of("Quantized", "self", self)[0]).name

    @property
    def block(self) -> Block:
        return self._block

    @property
    def shape(self) -> Shape:
        """That of the values."""
        if not self._encoding:
            return tuple(self._data.shape)
        shape, (_, axis, is_odd) = list(self._data.shape), self._encoding
        if axis:
            shape[axis] = 2 * shape[axis] - is_odd
        return tuple(shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and the scales."""
        return sum(part.size * part.dtype.itemsize for part in parts_of("Quantized", "self", self))

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def format(self) -> Format | None:
        """That of the codes, or None for integers."""
        return SCHEMES[self.scheme].format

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
        turned = assemble(self._data.mT, self._scale.mT, (self._block[1], self._block[0]), self._is_partial_view)
        if self._encoding:
            name, axis, is_odd = self._encoding
            turned._encoding, turned._tensor_scale = (name, axis and -3 - axis, is_odd), self._tensor_scale
        return turned

    def __matmul__(self, other: Array | Quantized) -> Array:
        return _native.matmul("matmul", self, other, *_DEFAULT_MATMUL_OPTIONS)

    def __rmatmul__(self, other: Array) -> Array:
        return _native.matmul("matmul", other, self, *_DEFAULT_MATMUL_OPTIONS)

    def __len__(self) -> int:
        return self.shape[0] if self._encoding else len(self._data)

    def __iter__(self) -> Iterator[Quantized]:
        return map(self.__getitem__, self._first_axis())

    def __reversed__(self) -> Iterator[Quantized]:
        return map(self.__getitem__, reversed(self._first_axis()))

    def __getitem__(self, key: object) -> Quantized:
        """A view, by any basic index of the axes that no block spans, and by slices on block edges of the others.

        An array or a list of row numbers gives a copy of those rows. On a GPU, one that is out of range gives NaN.
        """
        if isinstance(key, list):
            return _native.gather_rows(self, np.array(key, None if key else np.int64), True)
        is_one_index = is_integer(key)
        if not is_one_index and hasattr(key, "shape"):
            return _native.gather_rows(self, key, False)
        function = "Quantized.__getitem__"
        codes, scales, *rest = old = parts_of("Quantized", "self", self)
        if self._block is None:
            return self._on(function, old, [indexed(codes, key), scales])
        if (is_one_index or isinstance(key, slice)) and self.ndim > self._spanned_axes():
            return self._on(function, old, [indexed(codes, key), indexed(scales, key), *rest])
        indexed(codes.restrided(self.shape, (0,) * self.ndim), key)  # It raises for an index that no array takes.
        parts = key if isinstance(key, tuple) else (key,)
        left = self.ndim - sum(part is not None and part is not ... for part in parts)
        at = parts.index(...) if ... in parts else len(parts)
        code_key = [*parts[:at], *[slice(None)] * left, *parts[at + 1 :]]
        scale_key, encoding = code_key.copy(), self._encoding
        for axis in range(-self._spanned_axes(), 0):
            part, length = code_key[axis], self.shape[axis]
            side = max(length, 1) if self._block[axis] == -1 else self._block[axis]
            start, stop, step = part.indices(length) if isinstance(part, slice) else (0, 0, 0)
            if step != 1 or any(edge % side and edge != length for edge in (start, stop)):
                raise IndexError(
                    f"Quantized: the index {key!r} reaches into blocks of {self._block}; index only the first "
                    f"{self.ndim - self._spanned_axes()} axes of shape {self.shape}, slice the others on block edges, "
                    "or dequantize first"
                )
            if self._block[axis] != -1:
                scale_key[axis] = slice(ceil_div(start, side), ceil_div(stop, side))
            else:
                scale_key[axis] = slice(None)
            if encoding and encoding[1] == axis:
                code_key[axis] = slice(ceil_div(start, 2), ceil_div(stop, 2))
                encoding = encoding[0], axis, stop > start and stop % 2 == 1
        chosen = self._on(function, old, [indexed(codes, tuple(code_key)), indexed(scales, tuple(scale_key)), *rest])
        chosen._encoding = encoding
        return chosen

    def reshape(self, *shape: int | Shape) -> Quantized:
        """Regroup the leading axes: a view where the strides allow, else a copy. One length may be -1."""
        function = "Quantized.reshape"
        codes, scales, *rest = old = parts_of(function, "self", self)
        values = codes.restrided(self.shape, (0,) * self.ndim) if self._encoding else codes
        new_shape = resolve_shape(function, values, shape)
        spanned = self._spanned_axes()
        if spanned and new_shape[-spanned:] != self.shape[-spanned:]:
            raise ValueError(
                f"{function}: shape is {new_shape}, which would cut blocks of {self._block}; "
                f"end it with {self.shape[-spanned:]}, or dequantize first"
            )
        code_shape = new_shape[:-spanned] + codes.shape[-spanned:] if spanned else new_shape
        scale_shape, _ = _native.tiling(function, "self", new_shape, self._block)
        views = [codes.reshaped(code_shape), scales.reshaped(scale_shape) if self._block else scales, *rest]
        if not all(views):
            return self._on(function, old, list(map(_native.clone, old, (code_shape, scale_shape, ()))))
        return self._on(function, old, list(filter(None, views)))

    def dequantize(self, dtype: FormatLike = "fp32", *, out: Array | None = None) -> Array:
        """``data * scale``, times `tensor_scale`, in float32, rounded to ``"fp32"``, ``"bf16"`` or ``"fp16"``.

        A magnitude past the type's largest value becomes that value if it is at most the next power of two, which the
        rounding of a code can reach (times 128/127.5 for int8 and 8/7.5 for int4). Anything larger becomes infinite.
        """
        return _native.dequantize(self, dtype, out)

    def __repr__(self) -> str:
        label = "scheme" if self._encoding else "format"
        return f"Quantized(shape={self.shape}, {label}={self.scheme!r}, block={self._block})"

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise TypeError("a Quantized is not an array; take its dequantize() for the values, or its data for the codes")

    @property
    def _parts(self) -> tuple[Array, ...]:
        return (
            (self._data, self._scale) if self._tensor_scale is None else (self._data, self._scale, self._tensor_scale)
        )

    def _with(self, arrays: Sequence[Array], *, is_partial: bool = False) -> Quantized:
        """The same scheme and block on other parts."""
        quantized = assemble(arrays[0], arrays[1], self._block, is_partial)
        if self._encoding:
            quantized._encoding, quantized._tensor_scale = self._encoding, arrays[2] if len(arrays) > 2 else None
        return quantized

    def _on(self, function: str, old: Parts, views: Parts) -> Quantized:
        new, arrays = [], []
        for view, source, array in zip(views, old, self._parts, strict=True):
            new.append(view if view is source else moved(view, view.library, view.device))
            arrays.append(array if view is source else derived(function, new[-1], source))
        return self._with(arrays, is_partial=is_partial_view(self, old, new))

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
    shares = list(map(_starts_within, new, old))
    has_common_scale = original._block is None or len(old) > 2 or new[0].size == 0 < new[1].size
    is_part = original._is_partial_view or (has_common_scale and new[0].size < old[0].size)
    return (is_part and any(shares[1:])) or (any(shares) != all(shares) and old[0].size > 0)


def _starts_within(view: View, whole: View) -> bool:
    return view.device == whole.device and whole.span[0] <= view.pointer - whole.pointer < whole.span[1]


def _scales_from(name: str, scale: Array, scheme: Scheme, codes: View) -> Array:
    """An argument of the constructor, in the dtype of the scheme's scales."""
    function = "Quantized"
    scales = given = view_of(function, name, scale)
    if scheme.scale_dtype == FP32.dtype:
        if stored_type(function, name, given) is not FP32:
            scales = view_of(function, name, cast(given, "fp32"))
    elif given.dtype == np.uint8:
        scales = retyped(given, scheme.scale_dtype)
    elif given.dtype != scheme.scale_dtype:
        raise TypeError(
            f"{function}: {name} has dtype {given.dtype}; pass {scheme.name} scales as {scheme.scale_dtype} or uint8"
        )
    if isinstance(scale, int | float | list | tuple | np.generic):
        scales = moved(scales, codes.library, codes.device)
    return given.library.array_for(given, scale) if scales is given else derived(function, scales, given)


def _in_shape(scale: Array, shape: Shape) -> Array:
    """A single scale may come in any shape."""
    if scale.shape == shape:
        return scale
    view = view_of("Quantized", "scale", scale)
    return derived("Quantized", reshaped(view, shape), view)


_native.connect(quantized_class=Quantized)
