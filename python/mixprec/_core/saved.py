"""The arrays in a state dict that is being loaded."""

from . import device as _device
from .arrays import NUMPY, Array, NumPyDType, Shape, View, view_of
from .arrays.memory import moved


def host_values(function: str, name: str, array: Array, shape: Shape, dtype: NumPyDType) -> Array:
    """A saved array, of any library, in NumPy."""
    view = view_of(function, name, array)
    check_saved(function, name, view, shape, dtype)
    return moved(view, NUMPY, _device.CPU).as_numpy()


def check_saved(function: str, name: str, view: View, shape: Shape, dtype: NumPyDType) -> None:
    if (view.shape, view.dtype) != (shape, dtype):
        raise ValueError(
            f"{function}: {name} is {view.dtype} of shape {view.shape}, not {dtype} of shape {shape}; "
            "pass the state as it was saved, by an object like this one"
        )
