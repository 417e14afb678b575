"""The tensors that AdamW keeps for one parameter."""

import copy
import functools
from typing import Any, TypeAlias

import torch

from .._core.arguments import integer
from .._core.arrays import Shape
from .._core.formats import BF16, FP32, DType, named_type
from .._training.masters import EXTRAS, taken_up
from .._training.updates import Storage
from ._buckets import Entry, local

State: TypeAlias = dict[str, Any]

_DTYPES = {FP32.dtype: torch.float32, BF16.dtype: torch.bfloat16}


@functools.cache
def state_dtypes(storage: Storage, weights: DType) -> dict[str, torch.dtype]:
    return {name: _DTYPES[dtype] for name, dtype in storage.arrays(weights).items()}


def address(array: object, dtype: torch.dtype, shape: Shape, device: torch.device) -> Any:
    """None unless it is such an array, and contiguous."""
    if not isinstance(array, torch.Tensor) or (array.dtype, array.shape, array.device) != (dtype, shape, device):
        return None
    return array.data_ptr() if array.is_contiguous() else None


def fresh_state(parameter: torch.Tensor, dtypes: dict[str, torch.dtype]) -> State:
    state = {"step": torch.zeros((), dtype=torch.int64, device=local(parameter).device)}
    for name, dtype in dtypes.items():
        state[name] = torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
    if "master" in state:
        state["master"].copy_(parameter)
    return state


@torch.no_grad()
def loaded_state(function: str, entry: Entry, storage: Storage, saved: State | None) -> State:
    parameter = entry.parameter
    state = fresh_state(parameter, state_dtypes(storage, named_type(function, "a parameter's dtype", parameter.dtype)))
    if not saved:
        return state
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
    return state | {name: copy.deepcopy(saved[name]) for name in saved if name not in (*state, *EXTRAS)}


@torch.no_grad()
def overwritten(old: Any, new: Any) -> Any:
    """`new`, in the memory of `old` wherever that is a CUDA tensor that fits, so that a graph follows it."""
    if isinstance(old, dict):
        return {key: overwritten(old.get(key), value) for key, value in new.items()}
    if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
        return type(new)(map(overwritten, old, new))
    if not (isinstance(old, torch.Tensor) and old.is_cuda) or old is new:
        return new
    if isinstance(new, float):
        return old.fill_(new)
    return old.copy_(new) if isinstance(new, torch.Tensor) and (new.dtype, new.shape) == (old.dtype, old.shape) else new


@torch.no_grad()
def corrections(parameter: torch.Tensor, state: State) -> dict[str, torch.Tensor]:
    """This rank's part of the master or the remainder, as the next step would take it.

    There is none if the parameter has been converted or moved, so that its state no longer fits.
    """
    weights = local(parameter).detach()
    return {
        name: taken_up(torch, weights, name, extra)
        for name in EXTRAS
        if name in state and weights.itemsize == 2
        if ((extra := local(state[name])).shape, extra.device) == (weights.shape, weights.device)
    }


@torch.no_grad()
def corrected_state(parameter: torch.Tensor, state: State) -> State:
    """`state` itself, unless the weights have been written. It stays as it is, since they may be written back."""
    for name, correction in corrections(parameter, state).items():
        if not torch.equal(correction, local(state[name])):
            state = state | {name: state[name].clone()}
            local(state[name]).copy_(correction)
    return state
