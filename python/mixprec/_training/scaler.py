"""Dynamic loss scaling."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._core.arguments import check_keys, integer, number
from .._core.arrays import Array, View, view_of
from .._core.device import CPU
from .._core.formats import FP32
from .._core.site import CallSite
from .._core.state import DeviceState
from .alarms import TensorNumbers, warn_of_scaler_alarms
from .grad_stats import field_array
from .gradients import Gradients

# The keys of a state dict, which are PyTorch's, and the field of ScalerState that each one saves.
_SAVED = {
    **{key: key for key in ("scale", "growth_factor", "backoff_factor", "growth_interval")},
    "_growth_tracker": "growth_tracker",
}
_REASONS = {
    _native.ScaleChangeCause.growth: "growth",
    _native.ScaleChangeCause.gradient: "a gradient was not finite",
    _native.ScaleChangeCause.loss: "the loss was not finite before scaling",
}


class ScaleChange(NamedTuple):
    step: int  # Counted from 0.
    before: float
    scale: float
    reason: str
    tensor: Hashable | None  # The key or place of the gradient that was not finite, if it alone was not.


class LossScaler:
    """A factor for the loss that keeps fp16 gradients from flushing to zero, by the rule of PyTorch's GradScaler.

    A step with a gradient that is not finite is skipped, and the scale shrinks, but not below `min_scale`. After
    `growth_interval` clean steps in a row it grows. The state lives on the device, so no step waits for the GPU.

    It warns, once for each run of skipped steps, when lowering the scale cannot be the cure: the loss was not finite
    before scaling, or the scale is at its floor or has fallen 24 times. From a GPU the warning comes with a later call.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 1.0,
    ) -> None:
        self._min_scale = number("LossScaler", "min_scale", min_scale, FP32.format.smallest_normal)
        saved = dict(zip(_SAVED, (init_scale, growth_factor, backoff_factor, growth_interval, 0), strict=True))
        self._state = DeviceState(self._packed("LossScaler", saved, "init_scale"))
        self._alarms, self._numbers = _native.ScalerAlarms(), TensorNumbers()

    def get_scale(self) -> float:
        """The scale, after waiting for the GPU."""
        return float(self._read("LossScaler.get_scale")["scale"])

    @property
    def scale_array(self) -> Array:
        """The scale itself, as a float32 array with no axes that follows each update. Reading it does not wait.

        It has the library and device of the last loss or gradients, and is NumPy's before any. Take it afresh at each
        step: when the state moves to another device, the old array turns NaN.
        """
        with self._field("scale") as scale:
            return scale

    @contextmanager
    def _field(self, name: str) -> Iterator[Array]:
        """A field of the state. Work that is queued in the block uses it before a later call changes or moves it."""
        with self._state:
            state = self._state.view()
            # This orders the current stream after the last update, and lets a capture keep the state on its GPU.
            self._state.address(CallSite.of("LossScaler.scale_array", state))
            yield _native.scaler_field(state, name).as_array()

    @property
    def history(self) -> list[ScaleChange]:
        """The last 256 skipped steps and growths, oldest first, after waiting for the GPU."""
        changes = _native.scale_history(self._state.read("LossScaler.history"))
        self._warn(stacklevel=2)
        return [
            ScaleChange(step, before, after, _REASONS[cause], self._numbers.key_of(culprit))
            for step, before, after, cause, culprit in changes
        ]

    def scale_loss(self, loss: Array, *, out: Array | None = None) -> Array:
        """``loss * scale`` in float32. A loss that is not finite already is noted for `history` and the warnings."""
        with self._state:
            return _native.scale_loss(loss, self._state, out)

    def unscale(self, grads: Any) -> tuple[Any, Array]:
        """Divide gradients by the scale, for an optimiser other than `AdamW`.

        Args:
            grads: A list or a dict of arrays, or one.

        Returns:
            New float32 gradients in the same form, and `found`: a bool array with no axes, on their device, that is
            true if one of them is not finite. Skip the step if so, and pass it to `update` either way.
        """
        function = "LossScaler.unscale"
        gradients = Gradients(function, "grads", grads)
        if not gradients.arrays:
            return gradients.holding([]), np.zeros((), np.bool_)
        with self._state:
            first_number = self._numbers.first_number(tuple(gradients.arrays))
            unscaled, stats = _native.unscale(gradients.labelled(), self._state, first_number)
        return gradients.holding(unscaled), field_array(stats, "found")

    def update(self, found: Array) -> None:
        """Close a step. `found` is a bool, or one element on any device that is not zero if the step was skipped."""
        function = "LossScaler.update"
        view = view_of(function, "found", found)
        if view.size != 1 or view.dtype.kind not in "biufV":
            raise ValueError(f"{function}: found is {view.dtype} of shape {view.shape}; pass the one from unscale")
        with self._state:
            # A flag on the host goes to wherever the state is, and one on a GPU brings the state to itself.
            where, flag = (self._state.view(), bool(view.as_numpy())) if view.device == CPU else (view, view)
            _native.update_scale(CallSite.of(function, where), self._state, self._alarms, flag)
        self._warn(stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        """With the keys of PyTorch's GradScaler, so either loads the other's. It waits for the GPU."""
        return self._read("LossScaler.state_dict")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved state, with this scaler's `min_scale` and an empty history."""
        function = "LossScaler.load_state_dict"
        check_keys(function, state, _SAVED)
        self._state.write(function, self._packed(function, state, "scale"))
        self._alarms.reset()

    def __reduce__(self) -> tuple[object, ...]:
        return LossScaler, (self._min_scale, 2.0, 0.5, 1, self._min_scale), self.state_dict()

    __setstate__ = load_state_dict

    def _packed(self, function: str, saved: Mapping[str, Any], scale_name: str) -> Array:
        fields: dict[str, Any] = {
            field: self._checked(function, key, scale_name if key == "scale" else key, saved[key])
            for key, field in _SAVED.items()
        }
        return _native.new_scaler_state(min_scale=self._min_scale, **fields)

    def _checked(self, function: str, key: str, name: str, value: object) -> float:
        """Check the value for a key of the state dict. `name` is the argument that the value came from."""
        if key == "growth_factor":
            return number(function, name, value, 1, math.inf, "[)")
        if key == "backoff_factor":
            return number(function, name, value, 0, 1, "(]")
        if key != "scale":
            return integer(function, name, value, int(key == "growth_interval"), 2**31 - 2)
        scale = number(function, name, value, 0, ends="(]")
        if np.float32(scale) < np.float32(self._min_scale):
            raise ValueError(f"{function}: {name} is {value}, below min_scale={self._min_scale}; lower min_scale too")
        return scale

    def _read(self, function: str) -> dict[str, Any]:
        state = _native.numpy_view(self._state.read(function), False)
        self._warn(stacklevel=3)
        return {key: _native.scaler_field(state, field).as_numpy().item() for key, field in _SAVED.items()}

    def _grad_stats(self, tensors: _native.TensorList, keys: Sequence[Hashable], max_norm: float, **more: Any) -> View:
        """For an optimiser. The pass unscales by this scaler, and tells it which gradient is not finite."""
        with self._state:
            first_number = self._numbers.first_number(tuple(keys))
            return _native.unscale_check_norm(tensors, max_norm, scaler=self._state, first_number=first_number, **more)

    def _warn(self, stacklevel: int) -> None:
        warn_of_scaler_alarms(self._alarms, self._numbers, stacklevel + 1)
