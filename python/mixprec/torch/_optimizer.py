"""AdamW as a PyTorch optimiser."""

import itertools
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .. import LossScaler, StepResult
from .._core.arguments import integer, type_name
from .._core.arrays import View
from .._core.tensors import check_shapes, written_type
from .._training.alarms import SkipAlarm
from .._training.grad_stats import LossScale
from .._training.masters import EXTRAS
from .._training.multi_tensor import uninterrupted
from .._training.updates import Hyperparameters, Storage, checked_max_norm, hyperparameters, update_parameters
from ._buckets import Bucket, Entry, entries_of, gradient_views, judge, local, sort_into_buckets, weight_views
from ._optimizer_state import (
    State,
    address,
    corrected_state,
    corrections,
    fresh_state,
    loaded_state,
    overwritten,
    state_dtypes,
)
from ._sharded_checkpoints import accept_pytorchs_checkpoints

_GLOBAL = ("max_grad_norm", "seed")
_ADDRESSES = ("lr_address", "beta1_address", "beta2_address")


def _settings(function: str, group: dict[str, Any], waits: bool = True) -> tuple[Hyperparameters, Storage]:
    """Unless it `waits`, a setting on a GPU counts as 0, and is left for the kernel to read and check."""

    def number(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.numel() != 1:
            raise ValueError(f"{function}: {name} has shape {tuple(value.shape)}; pass a tensor with one element")
        return value.item() if waits or not value.is_cuda else 0.0

    for option in ("amsgrad", "maximize", "differentiable"):
        if group.get(option):
            raise ValueError(f"{function}: a group has {option}=True, which is not supported; use torch.optim.AdamW")
    if not group.get("decoupled_weight_decay", True) and group["weight_decay"]:
        raise ValueError(f"{function}: a group has Adam's coupled weight decay; use torch.optim.Adam")
    betas = group["betas"]
    if isinstance(betas, tuple | list):
        betas = [number(f"betas[{index}]", beta) for index, beta in enumerate(betas)]
    values = hyperparameters(function, number("lr", group["lr"]), betas, group["eps"], group["weight_decay"])
    return values, Storage.checked(function, group["update"], group["moments"])


def _with_addresses(
    values: Hyperparameters, group: dict[str, Any], device: torch.device, kept: list[torch.Tensor]
) -> Hyperparameters:
    """Adds the settings that are CUDA tensors, as float64 tensors on `device`, which go into `kept`."""
    for name, value in zip(_ADDRESSES, (group["lr"], *group["betas"]), strict=True):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            kept.append(value.to(device, torch.float64))
            values = values._replace(**{name: kept[-1].data_ptr()})
    return values


def _global_settings(function: str, groups: list[dict[str, Any]]) -> tuple[float, int]:
    for key in _GLOBAL:
        if any(group[key] != groups[0][key] for group in groups):
            raise ValueError(f"{function}: {key} differs between groups, but holds for all; pass it to AdamW itself")
    first = groups[0]
    return checked_max_norm(function, first["max_grad_norm"]), integer(function, "seed", first["seed"], 0, 2**64 - 1)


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

    `lr` and `betas` may be CUDA tensors, which a step reads on the GPU, so the replays of a graph follow them.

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
        return any(entry.parameter.dtype is torch.float16 for entry in entries_of(self))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"AdamW: a group has type {type_name(param_group)}; pass a dict with the key 'params'")
        group = self.defaults | param_group
        _settings("AdamW", group)
        _global_settings("AdamW", [*self.param_groups, group])
        super().add_param_group(param_group)

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        function, loss = "AdamW.step", None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        max_norm, seed = _global_settings(function, self.param_groups)
        groups = {id(group): group for group in self.param_groups}
        settings = {key: _settings(function, group, waits=False) for key, group in groups.items()}
        buckets = sort_into_buckets(function, self)
        if not buckets:
            return loss
        # torch.amp.GradScaler sets these two for one step.
        scale, found = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        is_scaled = scale is not None or self._scaler is not None

        entries = [entry for bucket in buckets for entry in bucket.entries]
        views = zip(weight_views(function, entries), gradient_views(function, entries, is_scaled), strict=True)
        tensors: list[torch.Tensor] = []  # The kernels get their addresses, so they are kept until those are queued.
        for bucket in buckets:
            for key, members in itertools.groupby(bucket.entries, lambda entry: id(entry.group)):
                values, storage = settings[key]
                values = _with_addresses(values, groups[key], bucket.device, tensors)
                for entry in members:
                    self._add(function, bucket, entry, next(views), values, storage)
        scales = {bucket.device: scale.to(bucket.device, torch.float32) for bucket in buckets if scale is not None}

        def scale_of(bucket: Bucket) -> AbstractContextManager[LossScale]:
            if self._scaler is not None:
                return self._scaler._for_survey(bucket.table.call, bucket.keys)
            if scale is None and found is None:
                alarm = self._alarms[bucket.device, bucket.shard_groups]
                return nullcontext(alarm.for_survey(bucket.table.call, bucket.keys))
            return nullcontext(LossScale(scales[bucket.device].data_ptr() if scales else 0))

        self._was_captured |= any(bucket.table.call.is_capturing for bucket in buckets)
        result = judge(buckets, scale_of, max_norm, found)
        with uninterrupted(*(bucket.table for bucket in buckets)):
            self.last_step, self._has_just_loaded = result, False
            for bucket in buckets:
                update_parameters(bucket.table, bucket.survey, seed, is_scaled)
            # A sharded parameter has a version beside its shard's.
            torch.autograd.graph.increment_version([entry.parameter for entry in entries])
        for alarm in self._alarms.values():
            alarm.warn(stacklevel=6)
        return loss

    @torch.no_grad()
    def sync_master(self) -> None:
        """Take up weights that were written from outside at once, as the next step would by itself."""
        for entry in entries_of(self):
            state = self.state.get(entry.parameter, {})
            for name, correction in corrections(entry.parameter, state).items():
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
        # The caller's own hooks come before the first of these and after the second, and so see the whole state.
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
        self, states: dict[torch.Tensor, State], old_states: dict[Any, State], old_groups: list[dict[str, Any]]
    ) -> None:
        if self._was_captured:
            for group, old in zip(self.param_groups, old_groups, strict=True):
                group |= {key: overwritten(old[key], group[key]) for key in ("lr", "betas")}
            states = {parameter: overwritten(old_states.get(parameter), state) for parameter, state in states.items()}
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
        _global_settings(function, groups)
        saved_entries = [(_settings(function, group)[1], index) for group in groups for index in group["params"]]
        states |= {
            entry.parameter: loaded_state(function, entry, storage, state_dict["state"].get(index))
            for entry, (storage, index) in zip(entries_of(self), saved_entries, strict=True)
            if state_dict["state"].get(index) or (self._was_captured and self.state.get(entry.parameter))
        }
        others = state_dict["state"].keys() - {index for _, index in saved_entries}
        return {"state": {key: state_dict["state"][key] for key in others}, "param_groups": groups}

    def _add(
        self,
        function: str,
        bucket: Bucket,
        entry: Entry,
        views: tuple[View, View],
        values: Hyperparameters,
        storage: Storage,
    ) -> None:
        parameter, label, (weights, gradient) = entry.parameter, f"parameter {entry.key!r}", views
        weight_type = written_type(function, label, weights)
        check_shapes(function, {f"the gradient of {label}": gradient}, {label: weights})
        state, dtypes = self.state[parameter], state_dtypes(storage, weight_type)
        if "step" not in state:
            if bucket.table.call.is_capturing:
                raise ValueError(
                    f"{function}: {label} has no state yet, and each replay of this CUDA graph would make it afresh; "
                    "take one step before the capture"
                )
            state.update(fresh_state(parameter, dtypes))
        # Kernels get bare addresses, so whatever has been put in the state is checked first.
        shape, device = weights.shape, bucket.device
        addresses = [address(local(state.get(name)), dtype, shape, device) for name, dtype in dtypes.items()]
        steps = address(state["step"], torch.int64, (), device)
        if steps is None or None in addresses:
            raise ValueError(
                f"{function}: the state of {label} no longer fits its dtype, shape, device or group; "
                "call load_state_dict(state_dict()) to convert it"
            )
        for name in EXTRAS - dtypes.keys():  # The dtype or the group has changed, and its memory is not needed.
            state.pop(name, None)
        bucket.table.add(gradient, weights, storage.record(weight_type, addresses, steps, values, entry.place))
