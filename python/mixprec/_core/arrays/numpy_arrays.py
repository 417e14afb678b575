"""NumPy arrays, and Python's numbers and lists."""

import itertools
import math
import sys

import numpy as np

from ... import _native
from ..device import CPU
from .dlpack import CODES
from .view import Array, Library, NumPyDType, Shape, UnusableArray, View, c_strides

_HUGE_PAGE = 2 << 20
_MOST_AXES = 64

HOLDS_MASKED = "holds a masked array, whose mask would be lost; pass its filled(value)"


class NumPy(Library):
    name = "NumPy"

    def view(self, array: Array) -> View:
        dtype, writable = array.dtype, array.flags.writeable
        if not dtype.isnative:  # The copy cannot stand in for an output.
            array, writable = array.astype(dtype.newbyteorder("=")), False
        return View(self, array, _native.address(array), array.shape, array.strides, array.dtype, CPU, writable)

    def empty(self, shape: Shape, dtype: NumPyDType, device: int) -> View:
        array = np.empty(shape, dtype)
        return View(self, array, _native.address(array), shape, array.strides, dtype, CPU)

    def scratch(self, shape: Shape, dtype: NumPyDType, device: int) -> View:
        """Large scratch covers whole huge pages: faulting in the small ones at its ends takes as long as a cast."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _HUGE_PAGE:
            return self.empty(shape, dtype, device)
        memory = np.empty(nbytes + 2 * _HUGE_PAGE, np.uint8)
        start = _native.address(memory)
        return View(self, memory, start + -start % _HUGE_PAGE, shape, c_strides(shape, dtype.itemsize), dtype, CPU)

    def wrap(self, view: View) -> Array:
        return view.as_numpy()


NUMPY = NumPy()


def view_of_scalar(scalar: np.generic) -> View:
    view = NUMPY.view(np.asarray(scalar))
    view.writable = False
    return view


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
        is_real = array.dtype in CODES and array.dtype.kind != "c"
        if not (is_real or all(isinstance(item, int | float) for item in array.flat)):
            raise TypeError(f"it reads as {array.dtype}")
        view = NUMPY.view(array.astype(np.float64))
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise UnusableArray(f"is not made of real numbers in rows of equal length ({error}); pass an array") from None
    view.writable = False
    return view
