"""An array of any library as a pointer, a shape and strides; and what a library's adapter provides."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from ..arguments import is_integer

Array: TypeAlias = Any
NumPyDType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Allocator: TypeAlias = Callable[[], tuple[Any, int]]  # Gives what holds new memory, and its address.


# For each exact type of GPU array, the quickest way to its address followed by all else that checks and choices
# depend on. It gives None for an array that needs a View.
GLANCES: dict[type, Callable[[Array], tuple[Any, ...] | None]] = {}
PLAIN_KINDS: set[type] = set()  # Types whose values never change, and are alike if they are equal.
ALIGNMENT = 16  # No choice depends on more of an address than its remainder by this.


class UnusableArray(Exception):
    """An adapter's refusal. Its text follows the argument's name, and ends with the cure."""


class Library(ABC):
    name: str
    # Whether memory dropped during a graph capture can be handed out again while the graph lives.
    reuses_captured_memory = False

    @abstractmethod
    def view(self, array: Array) -> View: ...

    @abstractmethod
    def empty(self, shape: Shape, dtype: NumPyDType, device: int) -> View:
        """A new contiguous array, owned by the current stream."""

    @abstractmethod
    def wrap(self, view: View) -> Array:
        """An array of this library on the view's memory, whoever owns that."""

    def scratch(self, shape: Shape, dtype: NumPyDType, device: int) -> View:
        """As `empty`, for memory that the caller never sees."""
        return self.empty(shape, dtype, device)

    def allocator(self, like: View, shown: View | None) -> Allocator:
        """For memory like some that `empty` gave, held by an array like `shown`, or by anything if that is None."""
        arguments = like.shape, like.dtype, like.device
        is_plain = shown is None or (shown.shape, shown.strides) == (like.shape, like.strides)
        shape, strides = (shown or like).shape, (shown or like).strides

        def allocate() -> tuple[Any, int]:
            view = self.empty(*arguments)
            return self.array_of(view) if is_plain else self.wrap(view.restrided(shape, strides)), view.pointer

        return allocate

    def array_of(self, view: View) -> Array:
        """The array that `empty` made."""
        return view.owner

    def is_view_of(self, view: View, array: Array) -> bool:
        return view.owner is array

    def can_wrap(self, view: View) -> bool:
        return True

    def stream(self, device: int) -> int:
        return 0

    def stream_owner(self, device: int) -> object:
        """What keeps the current stream alive. None if it is foreign: its owner may destroy it at any time."""
        return self

    def mark_written(self, array: Array) -> None:
        """Called after writing into an array that the caller passed."""
        return None


class Layout(NamedTuple):
    size: int
    contiguous: bool
    low: int  # The bytes touched, as offsets from the pointer.
    high: int
    disjoint: bool  # Whether the elements certainly keep clear of each other.


@functools.lru_cache(maxsize=4096)
def c_strides(shape: Shape, item_bytes: int) -> Shape:
    return tuple(item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(maxsize=4096)
def _layout(shape: Shape, strides: Shape, item_bytes: int) -> Layout:
    size = math.prod(shape)
    if size == 0:
        return Layout(0, True, 0, 0, True)
    axes = [axis for axis in zip(shape, strides, c_strides(shape, item_bytes), strict=True) if axis[0] > 1]
    span, disjoint = item_bytes, True
    for step, length in sorted((abs(stride), length) for length, stride, _ in axes):
        disjoint &= step >= span
        span += step * (length - 1)
    low = sum(stride * (length - 1) for length, stride, _ in axes if stride < 0)
    return Layout(size, all(stride == dense for _, stride, dense in axes), low, low + span, disjoint)


def _numpy_at(pointer: int, shape: Shape, strides: Shape, item_bytes: int, writable: bool, owner: object) -> Array:
    """Opaque items at an address. On a GPU's address this serves for index arithmetic and must never be read."""
    interface = {"version": 3, "data": (pointer or 256, not writable), "typestr": f"|V{item_bytes}"}
    interface["descr"] = [("", interface["typestr"])]  # It is optional, but NumPy 2.1 crashes without it.
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "shape": shape, "strides": strides}, o=owner))


@functools.lru_cache(maxsize=4096)
def _reshaped_strides(shape: Shape, strides: Shape, item_bytes: int, new_shape: Shape) -> Shape | None:
    try:
        return tuple(_numpy_at(0, shape, strides, item_bytes, False, None).reshape(new_shape, copy=False).strides)
    except ValueError:
        return None


class View:
    """`owner` keeps the memory alive. Strides are in bytes, and `device` is -1 for the CPU."""

    __slots__ = ("device", "dtype", "layout", "library", "owner", "pointer", "shape", "strides", "writable")

    def __init__(
        self,
        library: Library,
        owner: Any,
        pointer: int,
        shape: Shape,
        strides: Shape,
        dtype: NumPyDType,
        device: int,
        writable: bool = True,
    ) -> None:
        self.library = library
        self.owner = owner
        self.pointer = pointer
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.device = device
        self.writable = writable
        self.layout = _layout(shape, strides, dtype.itemsize)

    def __reduce__(self) -> NoReturn:
        raise TypeError("this mixprec object holds an address, which a copy or a pickle cannot follow; save its values")

    @property
    def where(self) -> tuple[int, int]:
        """The device, and the library's current stream on it."""
        return self.device, self.library.stream(self.device)

    @property
    def is_plain(self) -> bool:
        """Whether an elementwise kernel can take it as it is."""
        return self.layout.contiguous and self.pointer % self.dtype.itemsize == 0

    @property
    def is_aligned(self) -> bool:
        """Whether every element starts on a multiple of its size."""
        return math.gcd(self.pointer, *self.strides) % self.dtype.itemsize == 0

    @property
    def element_strides(self) -> Shape:
        return tuple(stride // self.dtype.itemsize for stride in self.strides)

    def restrided(self, shape: Shape, strides: Shape, offset: int = 0) -> View:
        return View(
            self.library, self.owner, self.pointer + offset, shape, strides, self.dtype, self.device, self.writable
        )

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in C order under another shape of the same size, or None if that takes a copy."""
        if shape == self.shape:
            return self
        strides = _reshaped_strides(self.shape, self.strides, self.dtype.itemsize, shape)
        return None if strides is None else self.restrided(shape, strides)

    def in_any_order(self) -> View:
        """For work that does not depend on the elements' order, so that a transpose needs no copy."""
        (size, _, low, high, disjoint), item_bytes = self.layout, self.dtype.itemsize
        return self.restrided((size,), (item_bytes,), low) if disjoint and high - low == size * item_bytes else self

    def resolve_shape(self, function: str, arguments: tuple[int | Shape, ...]) -> Shape:
        """The arguments of a reshape method as a shape, with its -1 worked out."""
        lengths: Any = arguments[0] if len(arguments) == 1 else arguments
        try:
            return tuple(np.broadcast_to(0, self.shape).reshape(lengths).shape)
        except (TypeError, ValueError) as error:
            message = f"{function}: shape is {lengths}; pass integer lengths that multiply to {self.layout.size}"
            raise type(error)(message) from None

    def transposed(self) -> View:
        """With the last two axes swapped."""
        shape, strides = self.shape, self.strides
        return self.restrided((*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))

    def permuted(self, order: list[int]) -> View:
        return self.restrided(tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order))

    def indexed(self, key: object) -> View:
        """NumPy's basic indexing."""
        parts = key if isinstance(key, tuple) else (key,)
        for part in parts:
            if not (is_integer(part) or isinstance(part, slice) or part is None or part is ...):
                raise TypeError(f"the index is a {type(part).__name__}; pass integers, slices, None or ...")
        whole = self._items()
        # With an ellipsis NumPy never fetches an element.
        chosen = whole[parts if ... in parts else (*parts, ...)]
        offset = chosen.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
        return self.restrided(chosen.shape, chosen.strides, offset if chosen.size else 0)

    def overlaps(self, other: View) -> bool:
        """Whether the two share a byte. Views too tangled to settle quickly count as overlapping."""
        gap = other.pointer - self.pointer
        if gap + other.layout.low >= self.layout.high or gap + other.layout.high <= self.layout.low:
            return False
        try:
            return bool(np.shares_memory(self._items(), other._items(), max_work=100_000))  # type: ignore[arg-type, unused-ignore]
        except np.exceptions.TooHardError:
            return True

    def as_numpy(self) -> Array:
        """Host memory as a NumPy array."""
        return self._items().view(self.dtype)

    def as_array(self, original: Array = None) -> Array:
        """An array of the view's library: `original` itself, if that is one and this is its view."""
        return original if self.library.is_view_of(self, original) else self.library.wrap(self)

    def _items(self) -> Array:
        return _numpy_at(self.pointer, self.shape, self.strides, self.dtype.itemsize, self.writable, self.owner)
