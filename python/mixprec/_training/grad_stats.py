"""The pass that unscales gradients, checks that they are finite and takes their norm; and what it found."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .. import _native
from .._core.arrays import Array, View
from .._core.call import empty, kept_for_graph
from .._core.state import read_when_idle
from .multi_tensor import Table

# Verdict in csrc/numerics/gradients.hpp. An int32 for each tensor follows it.
VERDICT = np.dtype([("squares", "f8"), ("norm", "f4"), ("unscale", "f4"), ("clip", "f4"), ("found", "?")], align=True)
_FLAG = np.dtype(np.int32)


class LossScale(NamedTuple):
    """Addresses on the device, each 0 if there is none."""

    scale: int = 0
    scaler: int = 0  # The state that is told which tensor is not finite.
    first_number: int = 0  # That state's number for the first tensor, or the alarm's.
    alarm: int = 0


_UNSCALED = LossScale()


class Survey:
    """Its findings stay on the device.

    Args:
        native: The table's records, with or without their targets.
        others: The address of a float64 sum of squares to add, or 0.
    """

    def __init__(
        self,
        table: Table,
        native: "_native.List",
        max_norm: float = math.inf,
        scale: LossScale = _UNSCALED,
        others: int = 0,
    ) -> None:
        call, self._library = table.call, table.call.library
        self.memory = call.scratch((VERDICT.itemsize + _FLAG.itemsize * native[1],))
        tiles = call.scratch((table.tiles,), np.dtype(np.float64))
        _native.unscale_check_norm(
            call.stream, native, scale[0], scale[1:], others, max_norm, tiles.pointer, self.memory.pointer
        )

    def field(self, name: str) -> View:
        memory, fields = self.memory, VERDICT.fields
        assert fields is not None
        dtype, offset = fields[name][:2]
        return View(memory.library, memory.owner, memory.pointer + offset, (), (), dtype, memory.device)

    def array(self, name: str) -> Array:
        """A field, as an array of the gradients' library with no axes."""
        field = self.field(name)
        target = kept_for_graph(empty(self._library, (), field.dtype, field.device))
        _native.copy(field, target)
        return target.owner

    def read(self, function: str) -> tuple[Array, Array]:
        """The verdict and the tensors' flags, after waiting for the GPU."""
        memory = read_when_idle(function, self.memory)
        return memory[: VERDICT.itemsize].view(VERDICT)[0], memory[VERDICT.itemsize :].view(_FLAG)


class StepResult:
    """What `AdamW.step` found. Reading any of it waits for the GPU; after a graph's replay, it tells of that replay."""

    def __init__(self, survey: Survey, parts: Sequence[tuple[Survey, Sequence[Hashable]]]) -> None:
        self._survey, self._parts = survey, parts

    @property
    def skipped(self) -> bool:
        """Whether a gradient was not finite, so that nothing but the scaler changed."""
        return bool(self._survey.read("StepResult.skipped")[0]["found"])

    @property
    def grad_norm(self) -> float:
        """The norm of all gradients, unscaled and not yet clipped. NaN if the step was skipped."""
        return float(self._survey.read("StepResult.grad_norm")[0]["norm"])

    @property
    def nonfinite(self) -> list[Hashable]:
        """The keys, or the places in the list, of the gradients that were not finite."""
        flagged = ((keys, survey.read("StepResult.nonfinite")[1]) for survey, keys in self._parts)
        return [keys[index] for keys, flags in flagged for index in np.flatnonzero(flags).tolist()]

    def __repr__(self) -> str:
        return f"StepResult(skipped={self.skipped}, grad_norm={self.grad_norm}, nonfinite={self.nonfinite})"
