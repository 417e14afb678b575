"""A list or a dict of arrays, and the table from which one kernel handles them all."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from .. import _native
from .._arguments import type_name
from .._arrays import View, view_of
from .._blocks import ceil_div
from .._call import Call, check_writable
from .._cast import converted
from .._formats import FP32, WIDE, Type, stored_type

# ListedTensor in csrc/numerics/gradients.hpp.
LISTED_TENSOR = struct.Struct("qqQQii")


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

    def views(self, function: str | None = None) -> dict[str, View]:
        """By their labels."""
        labelled = {self.label(key): array for key, array in self.arrays.items()}
        return {label: view_of(function or self.function, label, array) for label, array in labelled.items()}

    def holding(self, arrays: Iterable[Any]) -> Any:
        """Other arrays in this argument's form."""
        if self.kind is dict:
            return dict(zip(self.arrays, arrays, strict=True))
        return list(arrays) if self.kind else next(iter(arrays))

    def follow(self, model: Tensors) -> Tensors:
        """Put in the order of `model`, whose keys it must have."""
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


def check_shapes(function: str, views: dict[str, View], models: dict[str, View]) -> None:
    for (label, view), (model_label, model) in zip(views.items(), models.items(), strict=True):
        stored_type(function, label, view)
        if view.shape != model.shape:
            raise ValueError(
                f"{function}: {label} has shape {view.shape} but {model_label} has {model.shape}; "
                "pass the same shapes, in the same order"
            )


def written_type(function: str, label: str, view: View, allowed: tuple[Type, ...] = WIDE) -> Type:
    """The type of an array that will be changed in place."""
    found = stored_type(function, label, view)
    if found not in allowed:
        names = " or ".join(each.dtype.name for each in allowed)
        raise TypeError(
            f"{function}: {label} has dtype {view.dtype}, and is changed in place; pass an array of {names}"
        )
    check_writable(f"{function}: {label}", view)
    return found


def check_apart(function: str, written: dict[str, View], read: dict[str, View] | None = None) -> None:
    """No array that is written may share memory with another."""
    views = written | (read or {})
    spans = sorted(
        (view.pointer + view.layout.low, view.pointer + view.layout.high, label) for label, view in views.items()
    )
    reaching: list[tuple[int, str]] = []
    for low, high, label in spans:
        reaching = [span for span in reaching if span[0] > low]
        for _, other in reaching:
            if (label in written or other in written) and views[label].overlaps(views[other]):
                raise ValueError(f"{function}: {label} overlaps {other}; pass each array once, tied weights too")
        reaching.append((high, label))


class Table:
    """Arrays that a kernel cannot take as they are go through scratch memory, which `deliver` copies back."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.tiles = 0
        self._records: list[bytes] = []
        self._gradients: list[View] = []
        self._targets: list[tuple[View, View]] = []

    def __len__(self) -> int:
        return len(self._records)

    def add(self, gradient: View, target: View | None = None, more: bytes = b"") -> None:
        call = self.call
        gradient_type = stored_type(call.function, "a gradient", gradient)
        plain = call.read(gradient)
        if gradient_type not in WIDE:
            plain, gradient_type = converted(call, plain, gradient_type, FP32), FP32
        self._gradients.append(plain)
        address, target_type = 0, FP32
        if target is not None:
            staged = plain if target is gradient else call.read(target)
            address, target_type = staged.pointer, stored_type(call.function, "a target", target)
            self._targets.append((staged, target))
        size = gradient.layout.size
        self._records.append(
            LISTED_TENSOR.pack(size, self.tiles, plain.pointer, address, gradient_type.code, target_type.code) + more
        )
        self.tiles += ceil_div(size, _native.TILE_ELEMENTS)

    def native(self) -> _native.List:
        return self._pinned(b"".join(self._records))

    def gradients_only(self) -> _native.List:
        """The table without its targets."""
        fields = (LISTED_TENSOR.unpack_from(record) for record in self._records)
        return self._pinned(b"".join(LISTED_TENSOR.pack(*each[:3], 0, *each[4:]) for each in fields))

    def deliver(self) -> None:
        for staged, target in self._targets:
            self.call.deliver(staged, target)
            target.library.mark_written(target.owner)

    def _pinned(self, records: bytes) -> _native.List:
        self._memory = np.frombuffer(records, np.int64)  # It must outlive the native call.
        return _native.address(self._memory), len(self._records)
