"""The findings of the pass that unscales gradients, checks that they are finite and takes their norm.

They are a GradStats, which stays on the device. Python holds a View of it, and reads its fields by name.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from .. import _native
from .._core.arrays import Array, View
from .._core.state import read_when_idle


def field_array(stats: View, name: str) -> Array:
    """A copy of a field, as an array of the gradients' library with no axes. It does not wait for the GPU."""
    return _native.clone(_native.grad_stats_field(stats, name), ()).owner


def _read(function: str, stats: View, name: str) -> Array:
    return read_when_idle(function, _native.grad_stats_field(stats, name))


class StepResult:
    """What `AdamW.step` found. Reading any of it waits for the GPU; after a graph's replay, it tells of that replay."""

    def __init__(self, stats: View, lists: Sequence[tuple[View, Sequence[Hashable]]]) -> None:
        self._stats = stats  # Of the whole model.
        self._lists = lists  # The GradStats and the keys of each list of gradients.

    @property
    def skipped(self) -> bool:
        """Whether a gradient was not finite, so that nothing but the scaler changed."""
        return bool(_read("StepResult.skipped", self._stats, "found"))

    @property
    def grad_norm(self) -> float:
        """The norm of all gradients, unscaled and not yet clipped. NaN if the step was skipped."""
        return float(_read("StepResult.grad_norm", self._stats, "norm"))

    @property
    def nonfinite(self) -> list[Hashable]:
        """The keys, or the places in the list, of the gradients that were not finite."""
        flagged = ((keys, _read("StepResult.nonfinite", stats, "flags")) for stats, keys in self._lists)
        return [keys[index] for keys, flags in flagged for index in np.flatnonzero(flags).tolist()]

    def __repr__(self) -> str:
        return f"StepResult(skipped={self.skipped}, grad_norm={self.grad_norm}, nonfinite={self.nonfinite})"
