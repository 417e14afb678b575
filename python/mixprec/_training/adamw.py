"""The optimiser."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from .. import _native
from .._core import keepalive
from .._core.arguments import check_keys, integer, type_name
from .._core.arrays import NUMPY, Array, View, view_of
from .._core.arrays.memory import moved
from .._core.call import Call, converted
from .._core.device import CPU
from .._core.formats import FP32, FormatLike
from .._core.saved import check_saved
from .._core.state import DeviceState, read_when_idle
from .._core.tensors import Tensors, check_apart, check_shapes, written_type
from .alarms import SkipAlarm
from .grad_stats import StepResult, Survey
from .gradients import Gradients
from .masters import EXTRAS, taken_up
from .multi_tensor import Table, uninterrupted
from .scaler import LossScaler
from .updates import (
    MOST_PARAMETERS,
    Hyperparameters,
    Storage,
    checked_lr,
    checked_max_norm,
    hyperparameters,
    update_parameters,
)

_SETTINGS = ("lr", "betas", "eps", "weight_decay", "max_grad_norm", "seed")
_WORD_BYTES = 8


class AdamW:
    """AdamW by PyTorch's formula, in float32, for weights of any precision. It changes them in place.

    A step unscales the gradients, checks that all are finite, takes their norm, clips, updates, and writes the
    low-precision weights: two passes in all, with no wait for the GPU, and the same bits on every device. Weights
    may be written from outside at any time: a step drops a master or a remainder that no longer rounds to its weight.

    Args:
        params: A list or a dict of float32, bf16 or fp16 arrays. They may be mixed.
        weight_decay: One number, or a list or a dict with one for each parameter.
        update: How 16-bit weights take updates that are smaller than their last place. ``"master"`` keeps a float32
            copy. ``"stochastic"`` rounds at random, and ``"kahan"`` keeps what was rounded off in bf16.
            ``"nearest"`` loses them, to show the failure.
        moments: ``"fp32"``, or ``"bf16"``, which are rounded stochastically.
        max_grad_norm: Clip as `clip_grad_norm` does. The gradients themselves are left as they are.
        seed: Of the stochastic rounding. Replicas with one seed stay equal.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | Sequence[float] | Mapping[Any, float] = 0.01,
        *,
        update: str = "master",
        moments: FormatLike = "fp32",
        max_grad_norm: float | None = None,
        seed: int = 0,
    ) -> None:
        function = "AdamW"
        self._params = Tensors(function, "params", params)
        views = self._params.views()
        if not 0 < len(views) <= MOST_PARAMETERS:
            raise ValueError(f"{function}: params has {len(views)} arrays; pass from 1 to {MOST_PARAMETERS}")
        self._types = [written_type(function, label, view) for label, view in views.items()]
        self._storage = Storage.checked(function, update, moments)
        self._values, self._max_norm, self._seed = self._checked(
            function, lr, betas, eps, weight_decay, max_grad_norm, seed
        )
        call = Call(function, dict(views))
        self._places: list[object] = []  # Where the weights lay when they were last found apart.
        self._alarm = SkipAlarm()
        self._has_just_loaded = False
        self._check_apart(function, views)
        if call.is_capturing:
            raise ValueError(f"{function}: every replay of this CUDA graph would reset it; make it before the capture")

        self._arrays = [
            {name: _zeros(call, view, dtype) for name, dtype in self._storage.arrays(type_).items()}
            for view, type_ in zip(views.values(), self._types, strict=True)
        ]
        # The learning rate, so that a graph follows it, and then each parameter's step count.
        self._words = DeviceState(self._packed_words(0))
        with self._words:
            self._words.address(call)
            self.sync_master()

    @property
    def lr(self) -> float:
        """The learning rate. Setting it does not wait for the GPU, and holds for later replays of a graph too."""
        return self._values[0].lr

    @lr.setter
    def lr(self, lr: float) -> None:
        lr = checked_lr("AdamW.lr", lr)
        call = Call("AdamW.lr", {"state": self._words.view()})
        if call.is_capturing:
            raise ValueError("AdamW.lr: every replay of this CUDA graph would set it again; set it between replays")
        self._values = [values._replace(lr=lr) for values in self._values]
        with self._words:
            _native.store_word(call.stream, self._words.address(call), int(np.float64(lr).view(np.uint64)))
        self._alarm.warn()

    def step(self, grads: Any, scaler: LossScaler | None = None) -> StepResult:
        """Update the weights, unless a gradient is not finite: such a step changes nothing but the scaler.

        With no scaler, 24 skipped steps in a row give a warning, which from a GPU comes with a later call.

        Args:
            grads: One for each parameter, in the form of `params`, and of any float type.
            scaler: What the gradients were scaled by. It is updated too.
        """
        function = "AdamW.step"
        if not (scaler is None or isinstance(scaler, LossScaler)):
            raise TypeError(f"{function}: scaler has type {type_name(scaler)}; pass a mixprec.LossScaler or None")
        weights, gradients = self._weights(function), Gradients(function, "grads", grads).follow(self._params).views()
        check_shapes(function, gradients, weights)
        call = Call(function, weights | gradients)
        table, keys = Table(call), list(self._params.arrays)
        with self._words:
            words = self._words.address(call)
            for place, (gradient, target) in enumerate(zip(gradients.values(), weights.values(), strict=True)):
                table.add(gradient, target, self._record(place, words))
            if call.is_capturing:
                keepalive.deferred_free(call.stream, self._arrays)

            scaling = scaler._for_survey(call, keys) if scaler else nullcontext(self._alarm.for_survey(call, keys))
            with uninterrupted(table):
                with scaling as scale:
                    survey = Survey(table, table.gradients_only(), self._max_norm, scale)
                update_parameters(table, survey, self._seed)
                self._has_just_loaded = False
                if scaler is not None:
                    scaler._update(call, survey.field("found").pointer, 1)
        self._alarm.warn()
        return StepResult(survey, [(survey, keys)])

    def sync_master(self) -> None:
        """Set the masters to the weights at once, and clear the remainders. A step does not need this."""
        weights = self._weights("AdamW.sync_master")
        call = Call("AdamW.sync_master", dict(weights))
        with self._words:
            for view, type_, arrays in zip(weights.values(), self._types, self._arrays, strict=True):
                if "master" in arrays:
                    converted(call, view, type_, FP32, arrays["master"])
                elif "remainder" in arrays:
                    call.clear(arrays["remainder"])

    def state_dict(self) -> dict[str, Any]:
        """The settings, the ``"step"`` count, and each parameter's ``"state"`` as NumPy copies. It waits for the GPU.

        The weights themselves are not in it. Masters and remainders are those that the next step would start from,
        but between `load_state_dict` and a step they are as loaded, since their weights may be still to come.
        """
        function, first = "AdamW.state_dict", self._values[0]
        with self._words:
            state = [{name: read_when_idle(function, view) for name, view in each.items()} for each in self._arrays]
            for view, type_, arrays in zip(self._params.views(function).values(), self._types, state, strict=True):
                if not self._has_just_loaded and (view.shape, view.dtype) == (arrays["exp_avg"].shape, type_.dtype):
                    for name in arrays.keys() & EXTRAS:
                        arrays[name] = taken_up(np, moved(view, NUMPY, CPU).as_numpy(), name, arrays[name])
            step = int(self._words.read(function)[1])
        self._alarm.warn()
        return {
            "lr": first.lr,
            "betas": (first.beta1, first.beta2),
            "eps": first.eps,
            "weight_decay": self._each([values.weight_decay for values in self._values]),
            "max_grad_norm": None if self._max_norm == math.inf else self._max_norm,
            "seed": self._seed,
            "update": self._storage.update,
            "moments": self._storage.moments.name,
            "step": step,
            "state": self._each(state),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved state, with its hyperparameters. Load the weights too, before or after."""
        function = "AdamW.load_state_dict"
        check_keys(function, state, (*_SETTINGS, "update", "moments", "step", "state"))
        if Storage.checked(function, state["update"], state["moments"]) != self._storage:
            raise ValueError(
                f"{function}: state has update={state['update']!r} and moments={state['moments']!r}; "
                "make the optimiser with those"
            )
        settings = self._checked(function, *(state[key] for key in _SETTINGS))
        step = integer(function, "state['step']", state["step"], 0, 2**62)
        saved = Tensors(function, "state['state']", state["state"]).follow(self._params)
        pairs: list[tuple[View, View]] = []
        for (key, theirs), ours in zip(saved.arrays.items(), self._arrays, strict=True):
            check_keys(function, theirs, ours, saved.label(key))
            for name, target in ours.items():
                label = f"{saved.label(key)}[{name!r}]"
                pairs.append((view_of(function, label, theirs[name]), target))
                check_saved(function, label, pairs[-1][0], target.shape, target.dtype)

        with self._words:
            self._words.write(function, self._packed_words(step, settings[0]))
            self._values, self._max_norm, self._seed = settings
            self._has_just_loaded = True
            for source, target in pairs:
                _native.copy(moved(source, target.library, target.device), target)

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        return self._params.holding(self._params.arrays.values()), self.state_dict()

    def __setstate__(self, saved: tuple[Any, dict[str, Any]]) -> None:
        params, state = saved
        AdamW.__init__(self, params, update=state["update"], moments=state["moments"])
        self.load_state_dict(state)

    def _checked(
        self, function: str, lr: object, betas: object, eps: object, decay: object, max_norm: object, seed: object
    ) -> tuple[list[Hyperparameters], float, int]:
        decays = [decay] * len(self._types)
        if isinstance(decay, Mapping | list | tuple):
            decays = list(Tensors(function, "weight_decay", decay).follow(self._params).arrays.values())
        values = [hyperparameters(function, lr, betas, eps, each) for each in decays]
        return values, checked_max_norm(function, max_norm), integer(function, "seed", seed, 0, 2**64 - 1)

    def _record(self, place: int, words: int) -> bytes:
        arrays, steps = [view.pointer for view in self._arrays[place].values()], words + _WORD_BYTES * (1 + place)
        values = self._values[place]._replace(lr_address=words)
        return self._storage.record(self._types[place], arrays, steps, values, place)

    def _packed_words(self, step: int, values: list[Hyperparameters] | None = None) -> Array:
        lr = np.float64((values or self._values)[0].lr)
        return np.array([lr.view(np.int64), *[step] * len(self._types)], np.int64)

    def _each(self, items: list[Any]) -> Any:
        return self._params.holding(items) if self._params.kind is dict else items

    def _weights(self, function: str) -> dict[str, View]:
        """Some libraries let an array be given other memory, so each call looks afresh."""
        views = self._params.views(function)
        for (label, view), type_, arrays in zip(views.items(), self._types, self._arrays, strict=True):
            model = arrays["exp_avg"]
            if (view.shape, view.device) != (model.shape, model.device) or written_type(
                function, label, view
            ) is not type_:
                raise ValueError(f"{function}: {label} has changed its shape, dtype or device; make a new AdamW")
        self._check_apart(function, views)
        return views

    def _check_apart(self, function: str, views: dict[str, View]) -> None:
        places: list[object] = [(view.pointer, view.strides) for view in views.values()]
        if places != self._places:
            check_apart(function, views)
            self._places = places


def _zeros(call: Call, like: View, dtype: Any) -> View:
    view = call.output(None, like.shape, dtype)
    call.clear(view)
    return view
