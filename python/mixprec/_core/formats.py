"""Floating-point formats, the types that store them, and the ways to name both."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from .. import _native
from .arguments import flag, integer
from .arrays import NumPyDType, View, numpy_dtype

FormatLike: TypeAlias = Any


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with subnormals, whose values all fit in float32.

    Args:
        exponent_bits: From 2 to 8.
        mantissa_bits: The stored fraction bits, from 1 to 23.
        has_infinity: False gives the top exponent to numbers and keeps only all ones for NaN, as
            e4m3 does. So ``Format(4, 3)`` ends at 240 and ``finfo("e4m3")`` at 448.
        has_nan: False, with `has_infinity` False, gives all ones to a number too, as e2m1 does. Rounding to such a
            format keeps NaN, and overflows to NaN unless it saturates.
    """

    exponent_bits: int
    mantissa_bits: int
    has_infinity: bool = field(default=True, kw_only=True)
    has_nan: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        widest = 8 if flag("Format", "has_infinity", self.has_infinity) else 7
        if not flag("Format", "has_nan", self.has_nan) and self.has_infinity:
            raise ValueError("Format: has_nan is False but has_infinity is True; pass has_infinity=False too")
        object.__setattr__(self, "exponent_bits", integer("Format", "exponent_bits", self.exponent_bits, 2, widest))
        object.__setattr__(self, "mantissa_bits", integer("Format", "mantissa_bits", self.mantissa_bits, 1, 23))

    def __repr__(self) -> str:
        bits = f"exponent_bits={self.exponent_bits}, mantissa_bits={self.mantissa_bits}"
        return f"Format({bits}, has_infinity={self.has_infinity}{'' if self.has_nan else ', has_nan=False'})"

    @property
    def name(self) -> str | None:
        """The short name, such as ``"bf16"``, or None for a format that has none."""
        return _FORMAT_NAMES.get(self)

    @property
    def bits(self) -> int:
        """Sign, exponent and mantissa together: 19 for tf32."""
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def precision(self) -> int:
        """Significant bits, the implicit one included."""
        return self.mantissa_bits + 1

    @property
    def eps(self) -> float:
        """The gap between 1 and the next value."""
        return 2.0**-self.mantissa_bits

    @property
    def unit_roundoff(self) -> float:
        """The bound on the relative error of rounding to nearest."""
        return self.eps / 2

    @property
    def max(self) -> float:
        """The largest finite value."""
        if self.has_infinity:
            return (2 - self.eps) * 2 / self.smallest_normal
        return (2 - self.eps * (1 + self.has_nan)) * 4 / self.smallest_normal

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (2 - (1 << (self.exponent_bits - 1)))

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * self.eps


@dataclass(frozen=True, eq=False, slots=True)
class DType:
    """How elements are stored: a row of kDTypeTraits in csrc/numerics/dtype.hpp."""

    code: _native.DType
    name: str
    dtype: NumPyDType
    format: Format


_DTYPES = {
    code.name: DType(
        code, code.name, np.dtype(storage), Format(exponent_bits, mantissa_bits, has_infinity=has_infinity)
    )
    for code, storage, exponent_bits, mantissa_bits, has_infinity in _native.DTYPE_TRAITS
}
FP64, FP32, TF32, BF16, FP16, E4M3, E5M2 = (
    _DTYPES[name] for name in ("fp64", "fp32", "tf32", "bf16", "fp16", "e4m3", "e5m2")
)

NAMED = (FP32, TF32, BF16, FP16, E4M3, E5M2)
WIDE = (FP32, BF16, FP16)
HALVES = (BF16, FP16)
FP8 = (E4M3, E5M2)

# The elements of the 4-bit and 6-bit block formats. No array has them as its dtype.
_UNSTORED = {f"e{e}m{m}": Format(e, m, has_infinity=False, has_nan=False) for e, m in ((2, 1), (2, 3), (3, 2))}
E2M1: Format = _UNSTORED["e2m1"]

_FORMAT_NAMES = {type_.format: type_.name for type_ in NAMED} | {format_: name for name, format_ in _UNSTORED.items()}
_BY_CODE = {type_.code: type_ for type_ in _DTYPES.values()}
_BY_FORMAT = {type_.format: type_ for type_ in NAMED}
_BY_DTYPE = {type_.dtype: type_ for type_ in (FP64, *WIDE, *FP8)}
_BY_NAME = {
    **_DTYPES,
    **{dtype.name: type_ for dtype, type_ in _BY_DTYPE.items()},
    **{"double": FP64, "single": FP32, "half": FP16, "tfloat32": TF32, "tensorfloat32": TF32},
    **{"e4m3fn": E4M3, "fp8_e4m3": E4M3, "fp8_e5m2": E5M2},
}


def find_type(fmt: FormatLike) -> DType | None:
    """The type that a name, a dtype of any library or a Format stands for, if there is one."""
    if isinstance(fmt, str):
        return _BY_NAME.get(fmt.lower())
    if isinstance(fmt, Format):
        return _BY_FORMAT.get(fmt)
    dtype = numpy_dtype(fmt)
    return None if dtype is None else _BY_DTYPE.get(dtype)


def find_unstored_format(fmt: FormatLike) -> Format | None:
    return _UNSTORED.get(fmt.lower()) if isinstance(fmt, str) else None


def named_type(function: str, name: str, fmt: FormatLike, allowed: Collection[DType] = NAMED) -> DType:
    return _BY_CODE[_native.named_type(function, name, fmt, [type_.code for type_ in allowed])]


def stored_type(function: str, name: str, view: View) -> DType:
    """The type of an array's elements."""
    return _BY_CODE[_native.dtype_of(function, name, view)]


def format_of(function: str, fmt: FormatLike) -> Format:
    return fmt if isinstance(fmt, Format) else find_unstored_format(fmt) or named_type(function, "fmt", fmt).format


def finfo(fmt: FormatLike) -> Format:
    """Describe a format, given as a name in any letter case, a dtype of any library, or a Format.

    ``"e2m1"``, ``"e2m3"`` and ``"e3m2"`` have no dtype. They serve wherever any `Format` does.
    """
    return format_of("finfo", fmt)


_native.connect(find_type=find_type, find_unstored_format=find_unstored_format, format_class=Format)
