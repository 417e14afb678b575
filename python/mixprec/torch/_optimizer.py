"""AdamW as a PyTorch optimiser."""

import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from .. import LossScaler, StepResult, _native
from .._core.arguments import type_name
from .._core.arrays import View
from .._training.alarms import SkipAlarm
from .._training.masters import EXTRAS
from .._training.settings import Hyperparameters, Storage
from ._buckets import Bucket, keep_buckets_apart, local, parameters_of, reduce_grad_stats, sort_into_buckets
from ._optimizer_groups import CapturedGroup, Group, global_settings, group_settings, setting_addresses
from ._optimizer_state import (
    State,
    corrected_state,
    corrections,
    fresh_state,
    loaded_state,
    overwritten,
    state_dtypes,
)
from ._sharded_checkpoints import accept_pytorchs_checkpoints


def _refuse_zero_redundancy() -> None:
    """ZeroRedundancyOptimizer leaves no mark on the optimiser that it makes, so only the call stack can tell."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    if "torch.distributed.optim.zero_redundancy_optimizer" in callers:
        raise ValueError(
            "AdamW: under ZeroRedundancyOptimizer each rank would clip and skip steps by its own share of the "
            "gradients; shard the model with torch.distributed.fsdp.fully_shard, which shards this state too"
        )


class AdamW(torch.optim.Optimizer):
    """`mixprec.AdamW` for PyTorch parameters, whole or sharded by FSDP2, with groups and schedulers.

    The arguments are those of `mixprec.AdamW`. Each but `max_grad_norm` and `seed` may differ by group. It takes the
    loss scale from `GradScaler` or `torch.amp.GradScaler` in the same pass, and leaves ``.grad`` unscaled. A step with
    a gradient that is not finite, on any rank, changes nothing. Weights may be written from outside at any time.

    The replays of a CUDA graph follow a scheduler's changes to `lr` and `betas`, which may be numbers or CUDA tensors.

    Attributes:
        last_step: The `StepResult` of the last step that had gradients, or None.
    """

    last_step: StepResult | None
    _scaler: LossScaler | None = None  # GradScaler sets it for one step.

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        update: str = "master",
        moments: str = "fp32",
        max_grad_norm: float | None = None,
        seed: int = 0,
    ) -> None:
        _refuse_zero_redundancy()
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "update": update}
        defaults |= {"moments": moments, "max_grad_norm": max_grad_norm, "seed": seed}
        super().__init__(params, defaults)
        self._start_afresh()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_alarms" not in vars(self):  # load_state_dict comes here too, and a CUDA graph keeps its alarms.
            self._start_afresh()

    def _start_afresh(self) -> None:
        self.last_step = None
        self._alarms: defaultdict[Hashable, SkipAlarm] = defaultdict(SkipAlarm)  # One for each bucket.
        self._has_just_loaded = self._was_captured = False

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells `torch.amp.GradScaler` to hand over its scale and overflow flag, and not to wait for the GPU.

        Lightning reads the same attribute as "cannot be unscaled beforehand", and then refuses to clip, even with no
        scaler. That is true only of fp16 gradients, so Lightning gets an answer of its own.
        """
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("lightning"):
            return True
        return any(parameter.dtype is torch.float16 for _, _, parameter, _ in parameters_of(self))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"AdamW: a group has type {type_name(param_group)}; pass a dict with the key 'params'")
        group = self.defaults | param_group
        group_settings("AdamW", group)
        global_settings("AdamW", [*self.param_groups, group])
        super().add_param_group(param_group)

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        function, loss = "AdamW.step", None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        max_norm, seed = global_settings(function, self.param_groups)
        settings = [group_settings(function, group, waits=False) for group in self.param_groups]
        buckets = sort_into_buckets(function, self)
        if not buckets:
            return loss
        # torch.amp.GradScaler sets these two for one step.
        scale, found = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        is_scaled = scale is not None or self._scaler is not None
        keep_buckets_apart(function, buckets, writes_weights=True, writes_gradients=is_scaled)
        for bucket in buckets:
            bucket.list_parameters(function, writes_gradients=is_scaled)
        kept: list[torch.Tensor] = []  # The kernels get their addresses, so they must live until those are queued.
        states = [self._kernel_states(function, bucket, settings, kept) for bucket in buckets]

        def grad_stats(bucket: Bucket, **options: Any) -> View:
            if self._scaler is not None:
                return self._scaler._grad_stats(bucket.tensors, bucket.keys, max_norm, **options)
            if scale is None and found is None:
                alarm = self._alarms[bucket.device, bucket.shard_groups]
                return alarm.grad_stats(bucket.tensors, bucket.keys, max_norm, **options)
            on_device = None if scale is None else scale.to(bucket.device, torch.float32)
            return _native.unscale_check_norm(bucket.tensors, max_norm, scale=on_device, **options)

        result = reduce_grad_stats(buckets, grad_stats, found)
        updates = []
        for bucket, bucket_states in zip(buckets, states, strict=True):
            # A sharded parameter has a version counter of its own, beside that of its shard.
            written = bucket.parameters + bucket.weights + (bucket.gradients if is_scaled else [])
            torch.autograd.graph.increment_version(written)
            updates.append((bucket.tensors, bucket_states, bucket.stats))
        self.last_step, self._has_just_loaded = result, False
        _native.adamw(updates, seed, is_scaled, None, None)
        for alarm in self._alarms.values():
            alarm.warn(stacklevel=6)
        return loss

    @torch.no_grad()
    def sync_master(self) -> None:
        """Bring the masters in line with weights that were written from outside. The next step would do so too."""
        for _, _, parameter, _ in parameters_of(self):
            state = self.state.get(parameter, {})
            for name, correction in corrections(parameter, state).items():
                local(state[name]).copy_(correction)

    def state_dict(self) -> dict[str, Any]:
        """Masters and remainders are those that the next step would start from. It waits for the GPU to check them.

        Between `load_state_dict` and a step they are as loaded, since their weights may be still to come.
        """
        accept_pytorchs_checkpoints()
        with self.register_state_dict_post_hook(lambda _, packed: self._correct(packed["state"]), prepend=True):
            packed: dict[str, Any] = super().state_dict()
        for alarm in self._alarms.values():
            alarm.warn()
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state keeps its own dtypes, where PyTorch would cast it to the parameters'.

        That of `torch.optim.AdamW` is taken too. Graphs that were captured earlier follow the loaded state.
        """
        states: dict[torch.Tensor, State] = {}
        before = self.state, self.param_groups
        # The user's own hooks run before this pre-hook and after this post-hook, and so see the whole state.
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: self._set_aside(saved, states)),
            self.register_load_state_dict_post_hook(lambda _: self._put_back(states, *before), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _correct(self, packed: dict[Any, State]) -> None:
        if self._has_just_loaded:
            return
        owners = {id(state): key for key, state in self.state.items() if isinstance(key, torch.Tensor)}
        for index, state in packed.items():
            if id(state) in owners:
                packed[index] = corrected_state(owners[id(state)], state)

    def _put_back(
        self, states: dict[torch.Tensor, State], old_states: dict[Any, State], old_groups: list[Group]
    ) -> None:
        for index, old in enumerate(old_groups):
            if isinstance(old, CapturedGroup):
                old.load(self.param_groups[index])
                self.param_groups[index] = old
        if self._was_captured:
            states = {key: overwritten(old_states.get(key, {}), state) for key, state in states.items()}
        self.state.update(states)
        self._has_just_loaded = True

    def _set_aside(self, state_dict: dict[str, Any], states: dict[torch.Tensor, Any]) -> dict[str, Any]:
        """Checks a saved state, fills `states` from it, and returns the rest."""
        function, saved_groups = "AdamW.load_state_dict", state_dict["param_groups"]
        if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError(
                f"{function}: the state's groups have other sizes than this optimiser's; make it as before"
            )
        groups = [
            {key: ours[key] for key in self.defaults if key in ours} | saved
            for ours, saved in zip(self.param_groups, saved_groups, strict=True)
        ]
        global_settings(function, groups)
        saved_entries = [(group_settings(function, group)[1], index) for group in groups for index in group["params"]]
        states |= {
            parameter: loaded_state(function, key, parameter, storage, state_dict["state"].get(index))
            for (_, key, parameter, _), (storage, index) in zip(parameters_of(self), saved_entries, strict=True)
            if state_dict["state"].get(index) or (self._was_captured and self.state.get(parameter))
        }
        others = state_dict["state"].keys() - {index for _, index in saved_entries}
        return {"state": {key: state_dict["state"][key] for key in others}, "param_groups": groups}

    def _kernel_states(
        self, function: str, bucket: Bucket, settings: list[tuple[Hyperparameters, Storage]], kept: list[torch.Tensor]
    ) -> "list[_native.ParameterState]":
        """The settings and the state of each parameter in a bucket, as the update takes them. Missing state is made."""
        tensors, site, groups = bucket.tensors, bucket.tensors.site, {}
        self._was_captured |= site.is_capturing
        for index in dict.fromkeys(bucket.group_indices):
            if site.is_capturing and not isinstance(self.param_groups[index], CapturedGroup):
                self.param_groups[index] = CapturedGroup(self.param_groups[index])
            values, storage = settings[index]
            addresses = setting_addresses(self.param_groups[index], values, site, kept)
            groups[index] = storage.kernel_settings(values, **addresses), state_dtypes(storage)

        states = []
        members = zip(bucket.places, bucket.group_indices, bucket.parameters, bucket.weights, strict=True)
        for index, (place, group_index, parameter, weights) in enumerate(members):
            kernel_settings, dtypes_by_weights = groups[group_index]
            state, dtypes = self.state[parameter], dtypes_by_weights[weights.dtype]
            if "step" not in state:
                if site.is_capturing:
                    raise ValueError(
                        f"{function}: parameter {bucket.keys[index]!r} has no state yet, and each replay of this CUDA "
                        "graph would make it afresh; take one step before the capture"
                    )
                state.update(fresh_state(parameter, dtypes))
            shards = state if weights is parameter else {name: local(value) for name, value in state.items()}
            arrays = _native.torch_state_addresses(tensors, index, shards, dtypes, torch.Tensor)
            if arrays is None:
                raise ValueError(
                    f"{function}: the state of parameter {bucket.keys[index]!r} no longer fits its dtype, shape, "
                    "device or group; call load_state_dict(state_dict()) to convert it"
                )
            if len(state) > len(arrays):
                for name in EXTRAS - dtypes.keys():  # The dtype or the group has changed, and no longer needs it.
                    state.pop(name, None)
            states.append((kernel_settings, place, arrays))
        return states
