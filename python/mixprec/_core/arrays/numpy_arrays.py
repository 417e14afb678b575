"""NumPy's arrays and scalars."""

import numpy as np

from ... import _native
from ..._native import View
from .library import Array, Library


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
