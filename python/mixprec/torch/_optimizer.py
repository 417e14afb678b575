"""AdamW as a PyTorch optimiser."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import LossScaler, StepResult
from .._arguments import integer
from .._arrays import Shape
from .._formats import BF16, FP32, Type, named_type
from .._tensors import check_shapes, written_type
from .._training.survey import LossScale
from .._training.updates import Hyperparameters, Storage, checked_max_norm, hyperparameters, update_parameters
from ._buckets import Bucket, Entry, entries_of, judge, local, sort_into_buckets

_DTYPES = {FP32.dtype: torch.float32, BF16.dtype: torch.bfloat16}
_GLOBAL = ("max_grad_norm", "seed")
_EXTRAS = {"master", "remainder"}
_ADDRESSES = ("lr_address", "beta1_address", "beta2_address")


def _settings(function: str, group: dict[str, Any], waits: bool = True) -> tuple[Hyperparameters, Storage]:
    """Unless it `waits`, a setting on a GPU counts as 0, and is left for the kernel to read and check."""

    def number(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.numel() != 1:
            raise ValueError(f"{function}: {name} has shape {tuple(value.shape)}; pass a tensor with one element")
        return value.item() if waits or not value.is_cuda else 0.0

    for option in ("amsgrad", "maximize"):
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


class AdamW(torch.optim.Optimizer):
    """`mixprec.AdamW` for PyTorch parameters, whole or sharded by FSDP2, with groups and schedulers.

    The arguments are those of `mixprec.AdamW`. Each but `max_grad_norm` and `seed` may differ by group. It takes the
    loss scale from `GradScaler` or `torch.amp.GradScaler` in the same pass. A step with a gradient that is not finite,
    on any rank, changes nothing. Weights that are changed in place from outside are taken up by the next step.

    `lr` and `betas` may be CUDA tensors, which a step reads on the GPU, so the replays of a graph follow them.

    Attributes:
        last_step: The `StepResult` of the last step that had gradients, or None.
    """

    last_step: StepResult | None = None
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
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "update": update}
        defaults |= {"moments": moments, "max_grad_norm": max_grad_norm, "seed": seed}
        super().__init__(params, defaults)
        self._versions: dict[torch.Tensor, int] = {}  # Each parameter's, as the last step left it.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._versions = {}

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
        tensors: list[torch.Tensor] = []  # The kernels get their addresses, so they are kept until those are queued.
        for bucket in buckets:
            for key, entries in itertools.groupby(bucket.entries, lambda entry: id(entry.group)):
                values, storage = settings[key]
                values = _with_addresses(values, groups[key], bucket.device, tensors)
                for entry in entries:
                    self._add(function, bucket, entry, values, storage)

        # torch.amp.GradScaler sets these two for one step.
        scale, found = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        scales = {bucket.device: scale.to(bucket.device, torch.float32) for bucket in buckets if scale is not None}

        def scale_of(bucket: Bucket) -> AbstractContextManager[LossScale]:
            if self._scaler is not None:
                return self._scaler._for_survey(bucket.table.call, bucket.keys)
            return nullcontext(LossScale(scales[bucket.device].data_ptr() if scales else 0))

        self.last_step = judge(buckets, scale_of, max_norm, found)
        for bucket in buckets:
            update_parameters(bucket.table, bucket.survey, seed)
            parameters = [entry.parameter for entry in bucket.entries]
            torch.autograd.graph.increment_version(parameters)  # A sharded one has a version beside its shard's.
            self._versions.update((parameter, parameter._version) for parameter in parameters)
        return loss

    @torch.no_grad()
    def sync_master(self) -> None:
        """Take up weights that were changed through ``.data`` or by a collective, which a step cannot see."""
        for parameter, state in self.state.items():
            _take_up(parameter, state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state keeps its own dtypes, where PyTorch would cast it to the parameters'.

        That of `torch.optim.AdamW` is taken too.
        """
        states: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
        # The caller's own hooks come before the first of these and after the second, and so see the whole state.
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: self._set_aside(saved, states)),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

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
            entry.parameter: _loaded(function, entry, storage, state_dict["state"][index])
            for entry, (storage, index) in zip(entries_of(self), saved_entries, strict=True)
            if state_dict["state"].get(index)
        }
        return {"state": {}, "param_groups": groups}

    def _add(self, function: str, bucket: Bucket, entry: Entry, values: Hyperparameters, storage: Storage) -> None:
        parameter, label = entry.parameter, f"parameter {entry.key!r}"
        weights, gradient = (
            entry.view(function, "the weights", parameter),
            entry.view(function, "the gradient", parameter.grad),
        )
        weight_type = written_type(function, label, weights)
        check_shapes(function, {f"the gradient of {label}": gradient}, {label: weights})
        state, dtypes = self.state[parameter], _state_dtypes(storage, weight_type)
        if not state:
            if bucket.table.call.is_capturing:
                raise ValueError(
                    f"{function}: {label} has no state yet, and each replay of this CUDA graph would make it afresh; "
                    "take one step before the capture"
                )
            state.update(_fresh(parameter, dtypes))
            self._versions[parameter] = parameter._version
        # Kernels get bare addresses, so whatever has been put in the state is checked first.
        shape, device = weights.shape, bucket.device
        addresses = [_address(local(state.get(name)), dtype, shape, device) for name, dtype in dtypes.items()]
        steps = _address(state["step"], torch.int64, (), device)
        if steps is None or None in addresses:
            raise ValueError(
                f"{function}: the state of {label} no longer fits its dtype, shape, device or group; "
                "call load_state_dict(state_dict()) to convert it"
            )
        for name in _EXTRAS - dtypes.keys():  # It would be out of date if the dtype or the group changed back.
            state.pop(name, None)
        is_untraced = isinstance(parameter, DTensor) and "master" in state  # Writing to a shard leaves no trace.
        if is_untraced or self._versions.get(parameter) != parameter._version:
            _take_up(parameter, state)
        bucket.table.add(gradient, weights, storage.record(weight_type, addresses, steps, values, entry.place))


def _address(array: torch.Tensor | None, dtype: torch.dtype, shape: Shape, device: torch.device) -> Any:
    """None unless it is such an array, and contiguous."""
    if array is None or array.dtype is not dtype or array.shape != shape or array.device != device:
        return None
    return array.data_ptr() if array.is_contiguous() else None


@functools.cache
def _state_dtypes(storage: Storage, weights: Type) -> dict[str, torch.dtype]:
    return {name: _DTYPES[dtype] for name, dtype in storage.arrays(weights).items()}


def _fresh(parameter: torch.Tensor, dtypes: dict[str, torch.dtype]) -> dict[str, torch.Tensor]:
    state = {"step": torch.zeros((), dtype=torch.int64, device=local(parameter).device)}
    for name, dtype in dtypes.items():
        state[name] = torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
    if "master" in state:
        state["master"].copy_(parameter)
    return state


@torch.no_grad()
def _loaded(function: str, entry: Entry, storage: Storage, saved: dict[str, Any]) -> dict[str, torch.Tensor]:
    parameter = entry.parameter
    state = _fresh(parameter, _state_dtypes(storage, named_type(function, "a parameter's dtype", parameter.dtype)))
    if not {"step", "exp_avg", "exp_avg_sq"} <= saved.keys():
        raise ValueError(
            f"{function}: the state of parameter {entry.key!r} has the keys {list(saved)}; pass an AdamW's"
        )
    state["step"].fill_(integer(function, "a step count", int(saved["step"]), 0, 2**62))
    for name in (state.keys() & saved.keys()) - {"step"}:
        if saved[name].shape != parameter.shape:
            raise ValueError(
                f"{function}: {name} of parameter {entry.key!r} has shape {tuple(saved[name].shape)}, "
                f"not {tuple(parameter.shape)}; pass the state of this model"
            )
        state[name].copy_(saved[name])
    return state


def _take_up(parameter: torch.Tensor, state: dict[str, torch.Tensor]) -> None:
    """What still rounds to its weight is kept, so loading a checkpoint or clamping at each step loses no update."""
    weights = local(parameter)
    if "master" in state:
        master = local(state["master"])
        master.copy_(torch.where(master.to(weights.dtype) == weights, master, weights))
    elif "remainder" in state:
        remainder = local(state["remainder"])
        # Rounding to bf16 may have made it exactly half an ulp, so it is taken a little short.
        whole = weights.float().add_(remainder, alpha=1 - 2**-9)
        remainder.masked_fill_(whole.to(weights.dtype) != weights, 0)
