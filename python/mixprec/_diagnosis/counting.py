"""The arguments of `analyze` and `lost_updates`, which may be whole models."""

from collections import Counter
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np

from .._core.arrays import Library, View, numpy_dtype
from .._core.tensors import Tensors


def tensors_of(function: str, name: str, x: Any) -> Tensors:
    """A model, a dict, or a list or a generator of arrays or of named ones; or one array, as a list of numbers is."""
    if hasattr(x, "named_parameters"):
        x = x.named_parameters()
    is_many = isinstance(x, Mapping)
    if isinstance(x, Iterator | ValuesView | ItemsView):
        is_many, x = True, list(x)
    if isinstance(x, list | tuple):
        is_many |= any(item is None or _is_named(item) or _is_array(item) for item in x)
        if x and all(map(_is_named, x)):
            if repeated := [key for key, count in Counter(key for key, _ in x).items() if count > 1]:
                raise ValueError(f"{function}: {name} has the name {repeated[0]!r} twice; pass each name once")
            x = dict(x)
    tensors = Tensors(function, name, x if is_many else [x])
    tensors.kind = tensors.kind if is_many else None
    return tensors


def _is_array(item: object) -> bool:
    return hasattr(item, "shape") and not np.isscalar(item)


def _is_named(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def _holds_no_floats(item: object) -> bool:
    """A frozen parameter's gradient is None, and a state dict has counters and masks."""
    if item is None or isinstance(item, int | str | bytes):
        return True
    dtype = numpy_dtype(getattr(item, "dtype", None))
    return dtype is not None and dtype.kind in "iub"


def keep_floats(tensors: Tensors) -> None:
    if tensors.kind is not None:
        tensors.arrays = {key: array for key, array in tensors.arrays.items() if not _holds_no_floats(array)}
    if not tensors.arrays:
        raise ValueError(f"{tensors.function}: {tensors.name} holds no arrays of floats; pass at least one")


def by_place(views: dict[str, View]) -> list[dict[str, View]]:
    """A model may be spread over devices, and one call serves one library on one device."""
    places: dict[tuple[Library, int], dict[str, View]] = {}
    for label, view in views.items():
        places.setdefault((view.library, view.device), {})[label] = view
    return list(places.values())
