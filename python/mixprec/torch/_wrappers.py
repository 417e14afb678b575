"""Changing the class of a layer that FSDP, accelerate or transformers has already wrapped."""

import functools
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule


def own_class(layer: torch.nn.Module) -> type:
    """The layer's class, or the one that it had before it was given to ``fully_shard``."""
    bases = type(layer).__bases__
    is_sharded = len(bases) == 2 and bases[0] is FSDPModule and type(layer).__module__.startswith("torch.")
    return bases[1] if is_sharded else type(layer)


def has_own_forward(layer: torch.nn.Module) -> bool:
    """Whether its class's forward is what runs, inside any wrapper that only moves tensors around it."""
    cell = _tensor_parallel_cell(layer)
    forward = getattr(layer, forward_attribute(layer)) if cell is None else cell.cell_contents
    return bool(forward == type(layer).forward.__get__(layer))


def is_split_by_transformers(experts: torch.nn.Module) -> bool:
    """Its tensor and expert parallelism wrap the experts' forward, and run it on this rank's part of each weight."""
    forward = vars(experts).get(forward_attribute(experts))
    wrappers = "transformers.distributed.tensor_parallel", "transformers.distributed.expert_parallel"
    return isinstance(forward, FunctionType) and forward.__module__ in wrappers


def change_class(layer: torch.nn.Module, new: Any) -> None:
    old: Any = type(layer)
    layer.__class__ = new if own_class(layer) is old else _sharded_class(old, new)
    # A bound method that a wrapper has kept would still run the old class's forward.
    if (cell := _tensor_parallel_cell(layer)) is not None:
        cell.cell_contents = MethodType(new.forward, layer)
    elif (attribute := forward_attribute(layer)) in vars(layer):
        setattr(layer, attribute, MethodType(new.forward, layer))


@functools.cache
def _sharded_class(old: type, new: type) -> type:
    """The class that ``fully_shard`` would have made of `new`."""
    return type(f"FSDP{new.__name__}", (FSDPModule, new), dict(vars(old)))


def forward_attribute(layer: torch.nn.Module) -> str:
    """accelerate's device hooks wrap the layer's forward, and keep it as `_old_forward`."""
    is_hooked = isinstance(vars(layer).get("forward"), functools.partial) and "_old_forward" in vars(layer)
    return "_old_forward" if is_hooked else "forward"


def _tensor_parallel_cell(layer: torch.nn.Module) -> CellType | None:
    """transformers' tensor parallelism replaces the forward with a closure. This is where that keeps the old one."""
    forward = vars(layer).get(forward_attribute(layer))
    if not isinstance(forward, FunctionType) or forward.__module__ != "transformers.distributed.tensor_parallel":
        return None
    return dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True)).get("original_forward")
