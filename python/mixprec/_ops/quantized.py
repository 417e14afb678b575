"""Codes with their scales."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .. import _native
from .._core.arrays import Array, Shape
from .._core.blocks import Block
from .._core.formats import Format, FormatLike, stored_type
from .._core.schemes import SCHEMES
from .._native import parts_of

_DEFAULT_MATMUL_OPTIONS = None, None, None, None, False, None, "auto", 1, None, None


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

    _data: Array
    _scale: Array
    _block: Block
    # Whether writing into it would change scales that other codes depend on, or the other way round.
    _is_partial_view = False
    # A block or integer format's name; the axis along which codes lie two to a byte (-1 or -2, or 0 for none); and
    # whether the last byte along that axis holds only one. It is None for fp8 with float32 scales. Pickles hold it.
    _encoding: tuple[str, int, bool] | None = None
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
        _native.quantized.initialize(self, data, scale, block, scheme, tensor_scale, shape)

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
        return _native.quantized.shape(self)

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
        return _native.quantized.transposed(self)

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
        return _native.quantized.get_item(self, key)

    def reshape(self, *shape: int | Shape) -> Quantized:
        """Regroup the leading axes: a view where the strides allow, else a copy. One length may be -1."""
        return _native.quantized.reshape(self, shape)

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

    def _with(self, arrays: Sequence[Array]) -> Quantized:
        """The same scheme and block on other parts, which are not checked."""
        return _native.quantized.with_parts(self, arrays)

    def _first_axis(self) -> range:
        """Python would otherwise iterate by indexing, and take a refusal for the end."""
        if self.ndim <= _native.quantized.spanned_axes(self._block):
            raise TypeError(
                f"Quantized: shape {self.shape} with block={self._block} has no axis that is free of blocks, and so "
                "cannot be iterated over; iterate over its dequantize()"
            )
        return range(len(self))


@dataclass(frozen=True, eq=False)
class GroupedQuantized:
    """The transposed result of ``quantize_with_transpose(x, offsets=offsets)``, which `grouped_matmul` takes.

    Args:
        padded: The codes and scales. Group g, which begins at row b of `x`, starts at column ``128 * (b // 128 + g)``,
            and zeros lie between the groups. The rows after the last offset are one more group.
        offsets: A copy of those that it was made with.
        shape: That of the values, without the padding.
        block: Each group is cut into such blocks by itself.
    """

    padded: Quantized = field(repr=False)
    offsets: Array = field(repr=False)
    shape: Shape
    block: tuple[int, int]

    @property
    def T(self) -> GroupedQuantized:
        """The transpose, as a view."""
        return GroupedQuantized(self.padded.T, self.offsets, self.shape[::-1], self.block[::-1])

    mT = T

    def dequantize(self, dtype: FormatLike = "fp32", *, out: Array | None = None) -> Array:
        """The values without the padding, as `Quantized.dequantize` gives them."""
        return _native.dequantize_groups(self, dtype, out)


_native.connect(quantized_class=Quantized, grouped_class=GroupedQuantized)
