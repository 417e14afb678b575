"""Dynamic loss scaling."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._core.arguments import check_keys, integer, number
from .._core.arrays import Array, View, view_of
from .._core.autograd import derived, without_gradient
from .._core.call import Call, converted
from .._core.device import CPU
from .._core.formats import FP32, stored_type
from .._core.state import DeviceState
from .alarms import Alarms, Names
from .grad_stats import LossScale, Survey
from .gradients import Gradients
from .multi_tensor import Table

# ScaleChange and ScalerState in csrc/numerics/loss_scale.hpp.
_CHANGE = np.dtype([("step", "i8"), ("before", "f4"), ("after", "f4"), ("culprit", "i4"), ("cause", "i4")])
STATE = np.dtype(
    [
        *((name, "f4") for name in ("scale", "min_scale")),
        *((name, "f8") for name in ("growth_factor", "backoff_factor")),
        *((name, "i4") for name in ("growth_interval", "_growth_tracker")),
        *((name, "i8") for name in ("steps", "changes")),
        *((name, "i4") for name in ("culprit", "loss_not_finite", "skipped_in_a_row", "alarms_in_a_row")),
        ("history", _CHANGE, 256),
    ]
)
_FIELDS: Any = STATE.fields
_SAVED = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")
OPEN_STEP = {"culprit": -1, "loss_not_finite": 0}  # What a step gathers, as it begins.
_REASONS = ("growth", "a gradient was not finite", "the loss was not finite before scaling")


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
        self._alarms = Alarms()
        self._names = Names()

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
        """Work that is queued inside uses this part of the state before any later call changes or moves it."""
        state, (dtype, offset) = self._state.view(), _FIELDS[name]
        with self._state:  # The current stream now follows the last update, and a capture keeps the state in place.
            self._state.address(Call("LossScaler.scale_array", {"state": state}))
            yield View(state.library, state.owner, state.pointer + offset, (), (), dtype, state.device).as_array()

    @property
    def history(self) -> list[ScaleChange]:
        """The last 256 skipped steps and growths, oldest first, after waiting for the GPU."""
        state = self._read("LossScaler.history")
        ring, count = state["history"], int(state["changes"])
        return [
            ScaleChange(step, before, after, _REASONS[cause], self._names.key_of(culprit))
            for index in range(max(count - len(ring), 0), count)
            for step, before, after, culprit, cause in [ring[index % len(ring)].item()]
        ]

    @without_gradient
    def scale_loss(self, loss: Array, *, out: Array | None = None) -> Array:
        """``loss * scale`` in float32. A loss that is not finite already is noted for `history` and the warnings."""
        function = "LossScaler.scale_loss"
        source = view_of(function, "loss", loss)
        source_type, call = stored_type(function, "loss", source), Call(function, {"loss": source})
        target = call.output(out, source.shape, FP32.dtype)
        staged = call.stage(target)
        source = call.read(source) if source_type is FP32 else converted(call, source, source_type, FP32)
        with self._state:
            state = self._state.address(call)
            _native.scale_loss(call.stream, state, source.pointer, staged.pointer, source.size)
        return call.finish(staged, target, out)

    def unscale(self, grads: Any) -> tuple[Any, Array]:
        """Divide gradients by the scale, for an optimiser other than `AdamW`.

        Args:
            grads: A list or a dict of arrays, or one.

        Returns:
            New float32 gradients in the same form, and `found`: a bool array with no axes, on their device, that is
            true if one of them is not finite. Skip the step if so, and pass it to `update` either way.
        """
        function = "LossScaler.unscale"
        tensors = Gradients(function, "grads", grads)
        views = tensors.views()
        if not views:
            return tensors.holding([]), np.zeros((), np.bool_)
        for label, view in views.items():
            stored_type(function, label, view)
        call = Call(function, dict(views))
        table, targets = Table(call), [call.output(None, view.shape, FP32.dtype) for view in views.values()]
        for view, target in zip(views.values(), targets, strict=True):
            table.add(view, target)
        with self._for_survey(call, list(tensors.arrays)) as scale:
            survey = Survey(table, table.native(), math.inf, scale)
        pairs = zip(targets, tensors.arrays.values(), strict=True)
        unscaled = [derived(function, call.finish(target, target, None), grad) for target, grad in pairs]
        return tensors.holding(unscaled), survey.array("found")

    def update(self, found: Array) -> None:
        """Close a step. `found` is a bool, or one element on any device that is not zero if the step was skipped."""
        function = "LossScaler.update"
        view = view_of(function, "found", found)
        if view.size != 1 or view.dtype.kind not in "biufV":
            raise ValueError(f"{function}: found is {view.dtype} of shape {view.shape}; pass the one from unscale")
        if view.device == CPU:
            self._update(Call(function, {"state": self._state.view()}), 0, bool(view.as_numpy()))
        else:
            self._update(Call(function, {"found": view}), view.pointer, view.dtype.itemsize)

    def state_dict(self) -> dict[str, Any]:
        """With the keys of PyTorch's GradScaler, so either loads the other's. It waits for the GPU."""
        state = self._read("LossScaler.state_dict")
        return {key: state[key].item() for key in _SAVED}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved state, with this scaler's `min_scale` and an empty history."""
        function = "LossScaler.load_state_dict"
        check_keys(function, state, _SAVED)
        self._state.write(function, self._packed(function, state, "scale"))
        self._alarms.forget()

    def __reduce__(self) -> tuple[object, ...]:
        return LossScaler, (self._min_scale, 2.0, 0.5, 1, self._min_scale), self.state_dict()

    __setstate__ = load_state_dict

    def _packed(self, function: str, saved: Mapping[str, Any], scale_name: str) -> Array:
        state = np.zeros((), STATE)
        for key, value in (OPEN_STEP | {"min_scale": self._min_scale}).items():
            state[key] = value
        for key in _SAVED:
            state[key] = self._checked(function, key, scale_name if key == "scale" else key, saved[key])
        return state

    def _checked(self, function: str, key: str, name: str, value: object) -> float:
        """The value for a saved field of the state, which the caller passed as `name`."""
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

    def _read(self, function: str) -> Array:
        state = self._state.read(function)
        self._alarms.warn(self._names.key_of)
        return state

    @contextmanager
    def _for_survey(self, call: Call, keys: Sequence[Hashable]) -> Iterator[LossScale]:
        with self._state:
            state = self._state.address(call)  # The scale comes first in it.
            yield LossScale(state, state, self._names.first_number(tuple(keys)))

    def _update(self, call: Call, found: int, found_bytes: int) -> None:
        with self._state:
            _native.update_scale(call.stream, self._state.address(call), found, found_bytes, self._alarms.address(call))
        self._alarms.warn(self._names.key_of)
