"""Arguments that are a list or a dict of arrays, and their checks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from .arguments import type_name
from .arrays import Array, NumPyDType, Shape, View, view_of


class Tensors:
    """An argument that is a dict of arrays, a list of them, or one."""

    def __init__(self, function: str, name: str, arrays: Any) -> None:
        self.function, self.name = function, name
        self.kind: type | None = dict
        if not isinstance(arrays, Mapping):
            if hasattr(arrays, "shape"):
                self.kind, arrays = None, [arrays]
            elif isinstance(arrays, Iterable) and not isinstance(arrays, str | bytes):
                self.kind = list
            else:
                raise TypeError(f"{function}: {name} has type {type_name(arrays)}; pass a list or a dict of arrays")
            arrays = dict(enumerate(arrays))
        self.arrays: dict[Hashable, Any] = dict(arrays)

    def label(self, key: Hashable) -> str:
        return self.name if self.kind is None else f"{self.name}[{key!r}]"

    def labelled(self) -> tuple[list[Any], Callable[[int], str]]:
        """As the operators take them: the arrays, and a function that gives the label of one when an error needs it."""
        return list(self.arrays.values()), lambda index: self.label(list(self.arrays)[index])

    def views(self, function: str | None = None) -> dict[str, View]:
        """A view of each array, under its label."""
        labelled = {self.label(key): array for key, array in self.arrays.items()}
        return {label: view_of(function or self.function, label, array) for label, array in labelled.items()}

    def holding(self, arrays: Iterable[Any]) -> Any:
        """Other arrays, in the form of this argument: a dict with its keys, a list, or one array."""
        if self.kind is dict:
            return dict(zip(self.arrays, arrays, strict=True))
        return list(arrays) if self.kind else next(iter(arrays))

    def follow(self, model: Tensors) -> Tensors:
        """Put the arrays in the order of `model`, whose keys they must have."""
        start = f"{self.function}: {self.name}"
        if (self.kind is dict) != (model.kind is dict):
            wanted = "a dict with the same keys" if model.kind is dict else "a list in the same order"
            raise TypeError(f"{start} and {model.name} are not both dicts or both lists; pass {wanted}")
        if self.arrays.keys() != model.arrays.keys():
            if self.kind is not dict:
                raise ValueError(
                    f"{start} has {len(self.arrays)} items but {model.name} has {len(model.arrays)}; pass one for each"
                )
            missing, extra = (
                [key for key in a.arrays if key not in b.arrays] for a, b in ((model, self), (self, model))
            )
            came = f"lacks the keys {missing}" if missing else f"has the extra keys {extra}"
            raise ValueError(f"{start} {came}; pass the keys of {model.name}")
        self.arrays = {key: self.arrays[key] for key in model.arrays}
        return self


def saved_view(function: str, name: str, array: Array, shape: Shape, dtype: NumPyDType) -> View:
    """An array of any library, from a state dict that is being loaded."""
    view = view_of(function, name, array)
    if (view.shape, view.dtype) != (shape, dtype):
        raise ValueError(
            f"{function}: {name} is {view.dtype} of shape {view.shape}, not {dtype} of shape {shape}; "
            "pass the state as it was saved, by an object like this one"
        )
    return view
