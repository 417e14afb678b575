"""The tensors that AdamW keeps for one parameter."""

import copy
import functools
from collections.abc import Hashable
from typing import Any, TypeAlias

import torch

from .._core.arguments import integer
from .._core.formats import WIDE, DType, named_type
from .._training.masters import EXTRAS, checked_extra
from .._training.settings import Storage
from ._buckets import local

State: TypeAlias = dict[str, Any]


@functools.cache
def state_dtypes(storage: Storage) -> dict[torch.dtype, dict[str, torch.dtype]]:
    """For each dtype of weights: that of the step count, and then those of the tensors with the weights' shape."""
    return {
        _torch_dtype(weights): {"step": torch.int64}
        | {name: _torch_dtype(type_) for name, type_ in storage.arrays(weights).items()}
        for weights in WIDE
    }


def _torch_dtype(type_: DType) -> torch.dtype:
    return getattr(torch, type_.dtype.name)


def fresh_state(parameter: torch.Tensor, dtypes: dict[str, torch.dtype]) -> State:
    state = {"step": torch.zeros((), dtype=dtypes["step"], device=local(parameter).device)}
    for name, dtype in dtypes.items():
        if name != "step":
            state[name] = torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
    if "master" in state:
        state["master"].copy_(parameter)
    return state


@torch.no_grad()
def loaded_state(function: str, key: Hashable, parameter: torch.Tensor, storage: Storage, saved: State | None) -> State:
    named_type(function, f"the dtype of parameter {key!r}", parameter.dtype, WIDE)
    state = fresh_state(parameter, state_dtypes(storage)[parameter.dtype])
    if not saved:
        return state
    if not {"step", "exp_avg", "exp_avg_sq"} <= saved.keys():
        raise ValueError(f"{function}: the state of parameter {key!r} has the keys {list(saved)}; pass an AdamW's")
    state["step"].fill_(integer(function, "a step count", int(saved["step"]), 0, 2**62))
    for name in (state.keys() & saved.keys()) - {"step"}:
        if saved[name].shape != parameter.shape:
            raise ValueError(
                f"{function}: {name} of parameter {key!r} has shape {tuple(saved[name].shape)}, "
                f"not {tuple(parameter.shape)}; pass the state of this model"
            )
        state[name].copy_(saved[name])
    return state | {name: copy.deepcopy(saved[name]) for name in saved if name not in (*state, *EXTRAS)}


@torch.no_grad()
def overwritten(old: State, new: State) -> State:
    """`new`, with each tensor copied into the CUDA tensor of `old` that it fits, so that a graph follows it."""

    def in_old_memory(kept: Any, value: Any) -> Any:
        are_tensors = isinstance(kept, torch.Tensor) and isinstance(value, torch.Tensor)
        fits = are_tensors and kept.is_cuda and (kept.dtype, kept.shape) == (value.dtype, value.shape)
        return kept.copy_(value) if fits else value

    return {name: in_old_memory(old.get(name), value) for name, value in new.items()}


@torch.no_grad()
def corrections(parameter: torch.Tensor, state: State) -> dict[str, torch.Tensor]:
    """This rank's part of the master or the remainder, as the next step would take it.

    There is none if the parameter has been converted or moved, so that its state no longer fits.
    """
    weights = local(parameter).detach()
    return {
        name: checked_extra(torch, weights, name, extra)
        for name in EXTRAS
        if name in state and weights.itemsize == 2
        if ((extra := local(state[name])).shape, extra.device) == (weights.shape, weights.device)
    }


@torch.no_grad()
def corrected_state(parameter: torch.Tensor, state: State) -> State:
    """`state`, or a corrected copy if the weights have been written. `state` is kept, as they may be written back."""
    for name, correction in corrections(parameter, state).items():
        if not torch.equal(correction, local(state[name])):
            state = state | {name: state[name].clone()}
            local(state[name]).copy_(correction)
    return state
