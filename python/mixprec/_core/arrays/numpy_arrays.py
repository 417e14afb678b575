"""NumPy arrays, and Python's numbers and lists."""

import itertools
import sys

import numpy as np

from ... import _native
from ..._native import MOVABLE_DTYPES, View
from .library import Array, Library, UnusableArray

_MOST_AXES = 64

HOLDS_MASKED = "holds a masked array, whose mask would be lost; pass its filled(value)"


class NumPy(Library):
    name = "NumPy"

    def describe(self, array: Array) -> View:
        """The extension reads an exact ndarray in native byte order without this."""
        if array.dtype.isnative:
            return _native.numpy_view(array, True)
        return _native.numpy_view(array.astype(array.dtype.newbyteorder("=")), False)  # A copy cannot be an output.

    def wrap(self, view: View) -> Array:
        return view.as_numpy()


NUMPY = NumPy()


def view_of_scalar(scalar: np.generic) -> View:
    return _native.numpy_view(np.asarray(scalar), False)


def holds_masked_array(numbers: object) -> bool:
    """Whether nested lists do. NumPy would read its data and drop its mask."""
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    items = [numbers] if masked else []
    for _ in range(_MOST_AXES):  # A list may hold itself.
        kinds = set(map(type, items))
        if any(issubclass(kind, masked or ()) for kind in kinds):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        rows = {id(item): item for item in items if isinstance(item, list | tuple)}
        items = list(itertools.chain.from_iterable(rows.values()))
    return False


def view_of_numbers(numbers: Array) -> View:
    """A Python number, or nested lists of them, as float64."""
    if holds_masked_array(numbers):
        raise UnusableArray(HOLDS_MASKED)
    try:
        array = np.asarray(numbers)
        is_real = array.dtype in MOVABLE_DTYPES and array.dtype.kind != "c"
        if not (is_real or all(isinstance(item, int | float) for item in array.flat)):
            raise TypeError(f"it reads as {array.dtype}")
        return _native.numpy_view(array.astype(np.float64), False)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise UnusableArray(f"is not made of real numbers in rows of equal length ({error}); pass an array") from None
