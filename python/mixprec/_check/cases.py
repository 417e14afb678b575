"""A check is a list of cases. A case is a few numbers, from which any process can make the same trial."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._core.arrays import Array
from .._core.device import CPU
from .._ops.quantized import GroupedQuantized, Quantized
from .._ops.transfer import to_device, to_host

Arrays: TypeAlias = dict[str, Array]


class Processor(NamedTuple):
    """A GPU, or the CPU with one of its instruction sets."""

    device: int
    isa: str | None = None

    def put(self, x: Array | Quantized) -> Array | Quantized:
        """Copy an input to this processor. The call may overwrite the copy."""
        if self.device != CPU:
            return to_device(x, self.device)
        return x._with(list(map(np.copy, x._parts))) if isinstance(x, Quantized) else np.copy(x)


class Trial(NamedTuple):
    inputs: dict[str, Array | Quantized | GroupedQuantized]
    run: Callable[[Processor], Arrays]
    expected: Arrays
    # The absolute error that each element of a result may have. A result that is not named must have the same bits.
    allowed: Arrays


@dataclass(frozen=True)
class Case(ABC):
    shape: tuple[int, ...]
    seed: int = field(default=0, kw_only=True)

    @abstractmethod
    def prepare(self) -> Trial:
        """Make the inputs, and work out on the CPU what must come of them."""

    @abstractmethod
    def smaller(self) -> Iterator[Case]:
        """Simpler cases that might fail in the same way."""

    def other_kernels(self) -> list[Case] | None:
        """This case on each kernel that must give the same bits, or None if no tensor-core model is in question."""
        return None

    def facts(self) -> dict[str, Any]:
        """Everything that a report needs to make this case again, given the name of its check."""
        return {name: value for name, value in vars(self).items() if not callable(value)}

    def halved_shapes(self) -> Iterator[tuple[int, ...]]:
        for axis, length in enumerate(self.shape):
            if length > 1:
                yield (*self.shape[:axis], (length + 1) // 2, *self.shape[axis + 1 :])


class Check(NamedTuple):
    """One kernel or operation on one processor. Its cases run in order, until one fails."""

    group: str
    name: str
    processor: Processor
    cases: list[Case]


def fetched(value: Any, name: str = "result") -> Arrays:
    """Every array and number in a call's result, on the host, under a name that says where it was."""
    if isinstance(value, GroupedQuantized):
        value = value.padded
    if isinstance(value, Quantized):
        value = dict(zip(("data", "scale", "tensor_scale"), value._parts, strict=False))
    elif isinstance(value, tuple | list):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        return {
            path: x for key, part in value.items() for path, x in fetched(part, f"{name}.{key}".lstrip(".")).items()
        }
    return {name: np.asarray(value) if isinstance(value, int | float) else to_host(value)}
