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

    @property
    def is_plain_fp8(self) -> bool:
        return self.format is not None and self.scale_dtype == np.float32


SCHEMES = {
    name: Scheme(
        name,
        np.dtype(code),
        bits == 4,
        None if is_integer else E2M1 if bits == 4 else finfo(code),
        np.dtype(scale),
        both,
    )
    for name, (code, bits, is_integer, scale, both) in _native.QUANT_FORMATS.items()
}
