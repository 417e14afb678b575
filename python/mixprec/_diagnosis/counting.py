"""What the counting kernels share: their arguments, and their results on the host."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._arrays import NUMPY, Array, View
from .._arrays.memory import moved
from .._call import Call
from .._cuda import CPU
from .._tensors import Tensors


def tensors_of(function: str, name: str, x: Any) -> Tensors:
    """A dict, a list or a generator of arrays; or one array, as a number or a list of numbers is."""
    if isinstance(x, list | tuple):
        is_many = any(item is None or (hasattr(item, "shape") and not np.isscalar(item)) for item in x)
    else:
        is_many = isinstance(x, Mapping | Iterator | type({}.values()))
    tensors = Tensors(function, name, x if is_many else [x])
    tensors.kind = tensors.kind if is_many else None
    return tensors


def drop_missing(tensors: Tensors) -> None:
    """A frozen parameter's gradient is None."""
    if tensors.kind is not None:
        tensors.arrays = {key: array for key, array in tensors.arrays.items() if array is not None}
    if not tensors.arrays:
        raise ValueError(f"{tensors.function}: {tensors.name} holds no arrays; pass at least one that is not None")


def zeroed_counts(call: Call, rows: int, words: int) -> View:
    counts = call.scratch((rows, words), np.dtype(np.int64))
    call.clear(counts)
    return counts


def on_host(counts: View) -> Array:
    return moved(counts, NUMPY, CPU).as_numpy()
