"""The optimiser."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from .. import _native
from .._core.arguments import check_keys, integer, type_name
from .._core.arrays import NUMPY, Array, View
from .._core.device import CPU
from .._core.formats import FormatLike, stored_type
from .._core.site import CallSite
from .._core.state import DeviceState, read_when_idle
from .._core.tensors import Tensors, saved_view
from .._native import moved
from .alarms import SkipAlarm
from .grad_stats import StepResult
from .gradients import Gradients
from .masters import EXTRAS, checked_extra
from .scaler import LossScaler
from .settings import Hyperparameters, Storage, checked_lr, checked_max_norm, hyperparameters

_SETTINGS = ("lr", "betas", "eps", "weight_decay", "max_grad_norm", "seed")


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
        if not 0 < len(views) <= _native.MOST_PARAMETERS:
            raise ValueError(f"{function}: params has {len(views)} arrays; pass from 1 to {_native.MOST_PARAMETERS}")
        _native.check_weights(function, self._params.labelled())
        self._originals = list(views.values())  # Each call checks that the weights still have these shapes and dtypes.
        self._storage = Storage.checked(function, update, moments)
        settings = self._checked(function, lr, betas, eps, weight_decay, max_grad_norm, seed)
        site = CallSite.of(function, self._originals[0])
        if site.is_capturing:
            raise ValueError(f"{function}: every replay of this CUDA graph would reset it; make it before the capture")

        self._arrays = [
            {
                name: _native.zeros(site, view.shape, type_.code)
                for name, type_ in self._storage.arrays(stored_type(function, label, view)).items()
            }
            for label, view in views.items()
        ]
        self._alarm = SkipAlarm()
        self._has_just_loaded = False
        # The learning rate is kept on the device so that a graph follows it. Each parameter's step count follows.
        self._words = DeviceState(self._packed_words(settings[0][0].lr, 0))
        with self._words:
            self._words.address(site)
            self._take_settings(*settings)
            self.sync_master()

    @property
    def lr(self) -> float:
        """The learning rate. Setting it does not wait for the GPU, and holds for later replays of a graph too."""
        return self._lr

    @lr.setter
    def lr(self, lr: float) -> None:
        lr = checked_lr("AdamW.lr", lr)
        self._words.store_float64("AdamW.lr", lr)
        self._lr = lr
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
        gradients, keys = Gradients(function, "grads", grads).follow(self._params), list(self._params.arrays)
        with self._words, scaler._state if scaler else nullcontext():
            tensors = _native.parameter_list(
                function, self._params.labelled(), gradients.labelled(), self._originals, ""
            )
            self._words.address(site := tensors.site)
            if site.is_capturing:
                _native.deferred_free(site.stream, self._arrays)
            stats = (scaler._grad_stats if scaler else self._alarm.grad_stats)(tensors, keys, self._max_norm)
            tensors.mark_weights_written()
            self._has_just_loaded = False
            to_update = (scaler._state, scaler._alarms) if scaler else (None, None)
            _native.adamw([(tensors, self._kernel_states, stats)], self._seed, False, *to_update)
        if scaler:
            scaler._warn(stacklevel=2)
        self._alarm.warn()
        return StepResult(stats, [(stats, keys)])

    def sync_master(self) -> None:
        """Set the masters to the weights at once, and clear the remainders. A step does not need this."""
        extras = [arrays.get("master", arrays.get("remainder")) for arrays in self._arrays]
        with self._words:
            _native.sync_masters(self._params.labelled(), self._originals, extras)

    def state_dict(self) -> dict[str, Any]:
        """The settings, the ``"step"`` count, and each parameter's ``"state"`` as NumPy copies. It waits for the GPU.

        The weights themselves are not in it. Masters and remainders are those that the next step would start from,
        but between `load_state_dict` and a step they are as loaded, since their weights may be still to come.
        """
        function, first = "AdamW.state_dict", self._values[0]
        with self._words:
            state = [{name: read_when_idle(function, view) for name, view in each.items()} for each in self._arrays]
            for view, old, arrays in zip(self._params.views(function).values(), self._originals, state, strict=True):
                if not self._has_just_loaded and (view.shape, view.dtype) == (old.shape, old.dtype):
                    for name in arrays.keys() & EXTRAS:
                        arrays[name] = checked_extra(np, moved(view, NUMPY, CPU).as_numpy(), name, arrays[name])
            step = int(self._words.read(function)[1])
        self._alarm.warn()
        return {
            "lr": self._lr,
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
                pairs.append((saved_view(function, label, theirs[name], target.shape, target.dtype), target))

        with self._words:
            self._words.write(function, self._packed_words(settings[0][0].lr, step))
            self._take_settings(*settings)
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
        decays = [decay] * len(self._originals)
        if isinstance(decay, Mapping | list | tuple):
            decays = list(Tensors(function, "weight_decay", decay).follow(self._params).arrays.values())
        values = [hyperparameters(function, lr, betas, eps, each) for each in decays]
        return values, checked_max_norm(function, max_norm), integer(function, "seed", seed, 0, 2**64 - 1)

    def _take_settings(self, values: list[Hyperparameters], max_norm: float, seed: int) -> None:
        """The state's arrays never move, so what the update needs to know of them is worked out here, once."""
        self._values, self._lr, self._max_norm, self._seed = values, values[0].lr, max_norm, seed
        words = self._words.view()
        self._kernel_states: list[_native.ParameterState] = []
        for place, arrays in enumerate(self._arrays):
            settings = self._storage.kernel_settings(values[place], lr_address=words.pointer)
            step_count = words.pointer + words.strides[0] * (1 + place)
            self._kernel_states.append((settings, place, [step_count, *(view.pointer for view in arrays.values())]))

    def _packed_words(self, lr: float, step: int) -> Array:
        return np.array([np.float64(lr).view(np.int64), *[step] * len(self._originals)], np.int64)

    def _each(self, items: list[Any]) -> Any:
        return self._params.holding(items) if self._params.kind is dict else items
