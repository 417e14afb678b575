"""A delayed layer's three histories, and when its step closes."""

import itertools
import weakref
from typing import Any

import torch

from .. import DelayedScaling
from ._recipes import RECIPES, ROLES

_by_number: "weakref.WeakValueDictionary[int, Histories]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Histories:
    """Operators find it by `handle`, a tensor, so that one compiled graph serves every layer.

    Buffers would not do: DDP overwrites them with rank 0's, and `to_empty` leaves them unset.
    """

    def __init__(self) -> None:
        self.scalings = {role: DelayedScaling(RECIPES["delayed"][role].fmt) for role in ROLES}
        self._closing = False
        number = next(_numbers)
        _by_number[number] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")
        self.handle.histories = self  # A backward pass may outlive the layer.

    @staticmethod
    def of(handle: torch.Tensor) -> "Histories":
        return _by_number[int(handle)]

    def note_cast(self, role: str) -> None:
        """The step closes when the outermost backward pass ends, so what that recomputes gets the same scales."""
        if torch._C._current_graph_task_id() < 0:
            self._closing = False  # An exception may have cut the last pass short.
            if role == "gradient":
                self._close()
        elif not self._closing:
            self._closing = True
            torch.autograd.Variable._execution_engine.queue_callback(self._close)

    def _close(self) -> None:
        self._closing = False
        for scaling in self.scalings.values():
            scaling.update()

    def __reduce__(self) -> tuple[Any, ...]:
        return Histories, (), {"scalings": self.scalings}
