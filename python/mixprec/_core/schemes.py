"""The quantised formats: the rows of kQuantFormats in csrc/numerics/quant_format.hpp."""

from typing import NamedTuple

import numpy as np

from .. import _native
from .arrays import NumPyDType
from .formats import E2M1, Format, finfo


class Scheme(NamedTuple):
    name: str
    code_dtype: NumPyDType
    is_packed: bool  # Whether codes lie two to a byte.
    format: Format | None  # Of the codes. Integers have none.
    scale_dtype: NumPyDType
    has_tensor_scale: bool
    is_plain_fp8: bool  # Whether it is fp8 with float32 scales.


def _scheme(name: str, code: str, bits: int, is_integer: bool, scale: str, has_tensor_scale: bool) -> Scheme:
    format_ = None if is_integer else E2M1 if bits == 4 else finfo(code)
    is_plain_fp8 = not is_integer and scale == "float32"
    return Scheme(name, np.dtype(code), bits == 4, format_, np.dtype(scale), has_tensor_scale, is_plain_fp8)


SCHEMES = {name: _scheme(name, *row) for name, row in _native.QUANT_FORMATS.items()}
