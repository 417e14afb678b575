"""Whole models: converting their layers, and the state of their delayed scaling."""

import copy
import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any, TypeVar

import torch

from .. import DelayedScaling, asarray
from .._core.arguments import type_name
from .._core.patterns import matching
from ._linear import Linear, checked_options
from ._matrices import Matrix, forward_attribute, matrices_of

Model = TypeVar("Model", bound=torch.nn.Module)

_log = logging.getLogger("mixprec.torch")
# What torch.compile and checkpoint wrappers put into a module's name.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def convert(model: Model, recipe: str = "blockwise", *, skip: Iterable[str] = (), emulate: str | None = None) -> Model:
    """Turn the model's `torch.nn.Linear` layers into `Linear`, in place.

    Each stays the same object, so parameters, tied weights, hooks and ``state_dict`` keys are kept. A subclass may
    compute something else, and is left, as is a layer that the kernels cannot run. The logger ``mixprec.torch`` lists
    every weight matrix at the level INFO, with the reason for each that was left. A warning is given if those hold over
    a tenth of the weights; embeddings, routers and what `skip` names do not count.

    Args:
        recipe: As for `Linear`. A layer that was converted before takes the new one.
        skip: Patterns, which may have wildcards. One that matches the whole name of some modules leaves those, with all
            that they hold. Any other may match a run of whole parts anywhere in the name of a module or a weight, as
            ``"down_proj"`` and ``"layers.0"`` do.

    Returns:
        `model`.
    """
    _check_model("convert", model)
    options = checked_options("convert", recipe, emulate)
    matrices = list(matrices_of(model))
    skipped = _skipped(model, matrices, skip)
    wanted = [matrix for matrix in matrices if matrix.name not in skipped]
    converted = [matrix for matrix in wanted if not matrix.obstacle]
    _warn_of_share_left(wanted)  # If a filter makes the warning an error, the model is still unchanged.
    for matrix in converted:
        _take_over(matrix.module, *options)
    _close_fast_paths(model)

    level, names = logging.INFO if converted else logging.WARNING, [matrix.name for matrix in converted]
    _log.log(level, "converted %d of %d weight matrices to %s: %s", len(names), len(matrices), options[0], names)
    for matrix in matrices:
        if reason := "skip names it" if matrix.name in skipped else matrix.obstacle:
            earlier = f", so it keeps the recipe {matrix.module.recipe!r}" if isinstance(matrix.module, Linear) else ""
            _log.log(level, "left %r: %s%s", matrix.name, reason, earlier)
    return model


def _skipped(model: torch.nn.Module, matrices: list[Matrix], skip: Iterable[str]) -> set[str]:
    """The names of the matrices that the patterns cover, under any name that their module has."""
    modules = dict(model.named_modules(remove_duplicate=False))
    aliases = {".".join(_plain_name(model, name)): module for name, module in modules.items()} | modules
    held: dict[torch.nn.Module, list[Matrix]] = {module: [] for module in modules.values()}
    for matrix in matrices:
        held[matrix.module].append(matrix)
    weights = {f"{name}.{matrix.attribute}": matrix for name, module in aliases.items() for matrix in held[module]}

    skipped: list[Matrix] = []
    for pattern in list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]:
        if not isinstance(pattern, str):
            raise TypeError(f"convert: skip holds a {type_name(pattern)}; pass names, such as skip=['lm_head']")
        names = [name for name in modules if fnmatchcase(name, pattern)]
        if not names:
            names, weight_names = matching(aliases, pattern), matching(weights, pattern)
            if not (names or weight_names):
                raise ValueError(
                    f"convert: skip holds {pattern!r}, which matches no module or weight; pass whole parts of a name "
                    "from model.named_modules(), or use * for the rest"
                )
            skipped += [weights[name] for name in weight_names]
        skipped += [matrix for name in names for inner in aliases[name].modules() for matrix in held[inner]]
    return {matrix.name for matrix in skipped}


def _warn_of_share_left(matrices: list[Matrix]) -> None:
    # Routers are not counted: their choice of experts is sensitive to rounding, so they are best left unconverted.
    counted = [matrix for matrix in matrices if not type_name(matrix.module).endswith("Router")]
    left = [matrix for matrix in counted if matrix.obstacle]
    total, by_class = sum(matrix.size for matrix in counted), Counter[str]()
    for matrix in left:
        by_class[type_name(matrix.module)] += matrix.size
    if 10 * by_class.total() > total:
        classes = ", ".join(f"{name} ({size / total:.0%})" for name, size in by_class.most_common())
        largest = max(left, key=lambda matrix: matrix.size)
        warnings.warn(
            f"convert: {by_class.total() / total:.0%} of the weights in the model's matrices were left as they are, in "
            f"{classes}. The largest is {largest.name!r}: {largest.obstacle}. The logger 'mixprec.torch' lists them "
            "all at the level INFO; name them in skip to leave them without this warning",
            stacklevel=3,
        )


def _take_over(layer: Any, recipe: str, emulate: str | None) -> None:
    layer.__class__ = Linear
    layer._configure(recipe, emulate)
    # A bound method that is stored on the instance, as accelerate does, would still run the old class's forward.
    if (attribute := forward_attribute(layer)) in vars(layer):
        setattr(layer, attribute, MethodType(Linear.forward, layer))


def _close_fast_paths(model: torch.nn.Module) -> None:
    """Switch off the inference path of PyTorch's encoder, which reads its layers' weights without calling them."""
    for module in model.modules():
        is_encoder = isinstance(module, torch.nn.TransformerEncoder | torch.nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(inner, Linear) for inner in module.modules()):
            if isinstance(module, torch.nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0  # Only the fast path reads this flag.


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
    # An older state also has a history for each weight, which is ignored.
    weights = {name.removesuffix("input") + "weight" for name in scalings if name.endswith("input")}
    if different := sorted((state.keys() - weights) ^ scalings.keys()):
        raise ValueError(
            f"{function}: only one of state and model has {different[:3]}; convert the model as it was when saved"
        )
    for name, scaling in scalings.items():  # Copies are loaded first, so that a bad entry changes nothing.
        copy.copy(scaling).load_state_dict(state[name])
    for name, scaling in scalings.items():
        scaling.load_state_dict(state[name])
