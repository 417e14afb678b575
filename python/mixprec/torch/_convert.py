"""Whole models: converting their layers, and the state of their delayed scaling."""

import copy
import logging
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from .. import DelayedScaling, asarray
from .._arguments import type_name
from ._checks import DTYPES
from ._linear import Linear, checked_options

Model = TypeVar("Model", bound=torch.nn.Module)

_log = logging.getLogger("mixprec.torch")
# What torch.compile and checkpoint wrappers put into a module's name.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def convert(model: Model, recipe: str = "blockwise", *, skip: Iterable[str] = (), emulate: str | None = None) -> Model:
    """Turn the model's `torch.nn.Linear` layers into `Linear`, in place. Do it before FSDP shards the model.

    Each stays the same object, so parameters, tied weights, hooks and ``state_dict`` keys are kept. A subclass may
    compute something else, and is left. The logger ``mixprec.torch`` says, at the level INFO, what was done.

    Args:
        recipe: As for `Linear`. A layer that was converted before takes the new one.
        skip: Names of modules to leave, with all that they hold. They may have wildcards, as in ``"*.gate"``.

    Returns:
        `model`.
    """
    _check_model("convert", model)
    options = checked_options("convert", recipe, emulate)
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    skipped: set[torch.nn.Module] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"convert: skip holds a {type_name(pattern)}; pass names, such as skip=['lm_head']")
        matches = [module for name, module in model.named_modules(remove_duplicate=False) if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"convert: skip holds {pattern!r}, which matches no module; see model.named_modules()")
        skipped.update(inner for module in matches for inner in module.modules())

    layers = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    left = {name: reason for name, layer in layers.items() if (reason := _reason_to_leave(layer, skipped))}
    converted = [name for name in layers if name not in left]
    for name in converted:
        layers[name].__class__ = Linear
        layers[name]._configure(*options)
    level = logging.INFO if converted else logging.WARNING
    _log.log(level, "converted %d of %d linear layers to %s: %s", len(converted), len(layers), options[0], converted)
    for name, reason in left.items():
        _log.log(level, "left %r: %s", name, reason)
    return model


def _reason_to_leave(layer: torch.nn.Linear, skipped: set[torch.nn.Module]) -> str | None:
    if layer in skipped:
        return "skip names it"
    if type(layer) not in (torch.nn.Linear, Linear):
        return f"it is a {type_name(layer)}, which may compute something else"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    if layer.weight.dtype not in DTYPES:
        return f"its weight is {layer.weight.dtype}"
    return None


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model has type {type_name(model)}; pass a torch.nn.Module")


def _plain_name(model: torch.nn.Module, name: str) -> list[str]:
    """The parts of a module's name that it would have with no wrapper around it, at any depth."""
    parts = []
    for part in name.split(".") if name else ():
        if part not in _WRAPPED and not isinstance(model, torch.nn.parallel.DistributedDataParallel):
            parts.append(part)
        model = model.get_submodule(part)
    return parts


def _scalings(function: str, model: torch.nn.Module) -> dict[str, DelayedScaling]:
    _check_model(function, model)
    return {
        ".".join([*_plain_name(model, name), role]): scaling
        for name, layer in model.named_modules()
        if isinstance(layer, Linear) and layer._histories is not None
        for role, scaling in layer._histories.scalings.items()
    }


def scaling_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """The histories of the model's delayed layers, which its ``state_dict`` leaves out. Each rank has its own.

    `torch.save` and `mixprec.save` both take it. It waits for the GPU.
    """
    state = {name: scaling.state_dict() for name, scaling in _scalings("scaling_state_dict", model).items()}
    tensors: dict[str, Any] = asarray(state, like=torch.empty(0, device="cpu"))
    return tensors


def load_scaling_state_dict(model: torch.nn.Module, state: Mapping[str, Any]) -> None:
    """Restore what `scaling_state_dict` gave, for a model that was converted in the same way."""
    function = "load_scaling_state_dict"
    scalings = _scalings(function, model)
    if not isinstance(state, Mapping):
        raise TypeError(f"{function}: state has type {type_name(state)}; pass what scaling_state_dict returned")
    if different := sorted(state.keys() ^ scalings.keys()):
        raise ValueError(
            f"{function}: only one of state and model has {different[:3]}; convert the model as it was when saved"
        )
    for name, scaling in scalings.items():  # A trial, so that a bad entry changes nothing.
        copy.copy(scaling).load_state_dict(state[name])
    for name, scaling in scalings.items():
        scaling.load_state_dict(state[name])
