"""The settings in AdamW's parameter groups, and how kernels and CUDA graphs get them."""

import warnings
from typing import Any

import numpy as np
import torch

from .._core.arguments import integer
from .._core.device import CPU
from .._core.site import CallSite
from .._core.state import DeviceState
from .._training.settings import Hyperparameters, Storage, checked_max_norm, hyperparameters

Group = dict[str, Any]

_GLOBAL = ("max_grad_norm", "seed")
_FIXED_IN_GRAPHS = ("eps", "weight_decay", "update", "moments", *_GLOBAL)
_ADDRESSES = ("lr_address", "beta1_address", "beta2_address")


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda


def _scheduled(group: Group) -> tuple[Any, ...]:
    """The settings that schedulers change, in the order of `_ADDRESSES`."""
    return group["lr"], *group["betas"]


def group_settings(function: str, group: Group, waits: bool = True) -> tuple[Hyperparameters, Storage]:
    """Unless this `waits`, a setting on a GPU counts as 0, and is left for the kernel to read and check."""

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


def global_settings(function: str, groups: list[Group]) -> tuple[float, int]:
    """`max_grad_norm` and `seed`."""
    for key in _GLOBAL:
        if any(group[key] != groups[0][key] for group in groups):
            raise ValueError(f"{function}: {key} differs between groups, but holds for all; pass it to AdamW itself")
    first = groups[0]
    return checked_max_norm(function, first["max_grad_norm"]), integer(function, "seed", first["seed"], 0, 2**64 - 1)


def setting_addresses(
    group: Group, values: Hyperparameters, site: CallSite, kept: list[torch.Tensor]
) -> dict[str, int]:
    """The addresses of the float64 settings that a kernel at `site` reads from memory, in place of `values`.

    Converted tensors go into `kept`, which the caller holds until the kernel has been queued.
    """
    addresses = group.addresses(values, site) if isinstance(group, CapturedGroup) and site.is_capturing else {}
    for name, value in zip(_ADDRESSES, _scheduled(group), strict=True):
        if _is_on_gpu(value):
            kept.append(value.to("cpu" if site.device == CPU else site.device, torch.float64))
            addresses[name] = kept[-1].data_ptr()
    return addresses


class CapturedGroup(Group):
    """A parameter group whose step a CUDA graph has captured.

    The graph reads `lr` and `betas` from GPU memory, and each assignment to them is copied there in stream order. So
    replays follow a scheduler even if the settings are Python numbers.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._copies: dict[int, list[DeviceState]] = {}  # For each GPU, one float64 for each of `_ADDRESSES`.

    def addresses(self, values: Hyperparameters, site: CallSite) -> dict[str, int]:
        """The addresses of the copies, for a capture at `site`."""
        if any(isinstance(value, torch.Tensor) and not value.is_cuda for value in _scheduled(self)):
            raise ValueError(
                f"{site.function}: lr or a beta is a CPU tensor, which the replays of this CUDA graph would not "
                "follow; pass a number or a CUDA tensor"
            )
        if not self._has_graph_on(site.device):
            self._copies[site.device] = [DeviceState(np.array(value)) for value in values[: len(_ADDRESSES)]]
        addresses = {}
        for name, copy in zip(_ADDRESSES, self._copies[site.device], strict=True):
            with copy:
                addresses[name] = copy.address(site)
        return addresses

    def load(self, saved: Group) -> None:
        """Become a saved group. A setting that graphs have captured as a number stays a number."""
        if self._has_graph():
            pairs = zip(_scheduled(self), _scheduled(saved), strict=True)
            lr, *betas = (new if _is_on_gpu(old) else float(new) for old, new in pairs)
            saved = saved | {"lr": lr, "betas": tuple(betas)}
        self.update(saved)
        for key in self.keys() - saved.keys():
            del self[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        changes = dict(*args, **kwargs)
        if self._has_graph():
            changes |= self._pass_to_graphs({**self, **changes})
        super().update(changes)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __ior__(self, other: Any) -> "CapturedGroup":  # type: ignore[override, misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A copy belongs to no graph."""
        return dict, (dict(self),)

    def _has_graph_on(self, device: int) -> bool:
        return device in self._copies and self._copies[device][0].is_in_a_graph

    def _has_graph(self) -> bool:
        return any(map(self._has_graph_on, self._copies))

    @torch.no_grad()
    def _pass_to_graphs(self, changed: Group) -> Group:
        """Returns the `lr` and `betas` to keep. A CUDA tensor that a graph reads stays, and takes the new value."""
        function = "AdamW.param_groups"
        numbers, _ = group_settings(function, changed, waits=False)
        pairs = list(zip(_scheduled(self), _scheduled(changed), strict=True))
        if any(isinstance(new, torch.Tensor) and not _is_on_gpu(old) for old, new in pairs):
            raise ValueError(
                f"{function}: a CUDA graph has captured lr or a beta as a number, and would not follow a tensor in its "
                "place; assign a number"
            )
        if fixed := [key for key in _FIXED_IN_GRAPHS if changed[key] != self[key]]:
            message = f"{function}: a CUDA graph has captured {fixed[0]}, and its replays keep the old value"
            warnings.warn(f"{message}; capture the step again", RuntimeWarning, stacklevel=5)
        for index, (old, new) in enumerate(pairs):
            if not _is_on_gpu(old):
                for copies in self._copies.values() if new != old else ():
                    copies[index].store_float64(function, numbers[index])
            elif new is not old:
                old.fill_(new.to(old.device).reshape(()) if _is_on_gpu(new) else numbers[index])
        lr, *betas = (old if _is_on_gpu(old) else new for old, new in pairs)
        return {"lr": lr, "betas": tuple(betas)}
