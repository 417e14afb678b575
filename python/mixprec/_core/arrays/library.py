"""What the adapter of an array library provides. The operators in csrc/ops see every array as a view."""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np

from ..._native import View

Array: TypeAlias = Any
NumPyDType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
# The arguments of a View, and then whether autograd is recording the array. A tuple is quicker to make than a View.
Description: TypeAlias = tuple["Library", object, int, Shape, Shape, NumPyDType, int, bool, bool]


class UnusableArray(Exception):
    """An adapter's refusal. Its text follows the argument's name, and ends with the cure."""


class Library(ABC):
    """The extension reads NumPy's and CuPy's arrays itself. For others, `describe` gives a Description or a View."""

    name: str
    counts_strides_in_items = False  # In `describe` and `allocate`. A View's strides are always in bytes.
    # Whether memory that is dropped during a graph capture can be handed out again while the graph lives.
    reuses_captured_memory = False

    def allocate(
        self, shape: Shape, strides: Shape | None, dtype: NumPyDType, nbytes: int, device: int
    ) -> tuple[Array, int]:
        """A new array that belongs to the current stream, and its address. The extension makes NumPy's itself."""
        raise NotImplementedError

    @abstractmethod
    def wrap(self, view: View) -> Array:
        """An array of this library on the view's memory, whoever owns that."""

    def array_for(self, view: View, original: Array) -> Array:
        """`original` if the view is its own, or else a new array on the view's memory."""
        return original if view.owner is original else self.wrap(view)

    def can_wrap(self, view: View) -> bool:
        return True

    def stream(self, device: int) -> int:
        return 0

    def stream_owner(self, device: int) -> object:
        """What keeps the current stream alive. None if it is foreign: its owner may destroy it at any time."""
        return self

    def mark_written(self, array: Array) -> None:
        """Called after a write into an array that the caller passed."""
        return None

    def tied_alias(self, function: str, array: Array, source: Array) -> Array:
        """`array`, which was made out of autograd's sight from a `source` that autograd is recording."""
        return array
