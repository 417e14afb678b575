"""Whole models: converting their layers, and the state of their delayed scaling."""

import copy
import logging
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch

from .. import DelayedScaling, Generator, asarray
from .._core.arguments import flag, type_name
from ._checks import check_model
from ._experts import experts_config, experts_scaling_state, take_over_experts
from ._fusion import set_fusion
from ._linear import Linear, RecipeLayer, checked_options
from ._matrices import close_fast_paths, converted_class, matrices_of
from ._noise import seed_of_name
from ._recipes import ROLES
from ._routing import expert_weight_names
from ._selection import plain_name, sensitive_matrices, skipped_matrices, warn_of_share_left
from ._wrappers import change_class

Model = TypeVar("Model", bound=torch.nn.Module)

_log = logging.getLogger("mixprec.torch")
_PARTNER = "skip names the experts' other weight"


def convert(
    model: Model, recipe: str = "blockwise", *, skip: Iterable[str] = (), emulate: str | None = None, fuse: bool = True
) -> Model:
    """Turn `torch.nn.Linear` layers into `Linear`, in place, and likewise transformers' `Conv1D` and experts.

    Each stays the same object, so parameters, tied weights, hooks and ``state_dict`` keys are kept. The output head,
    routers and adapters keep their own precision on purpose; to convert one, pass it as `model`. A subclass may compute
    something else, and is left, as is a layer that the kernels cannot run. The logger ``mixprec.torch`` lists every
    weight matrix at the level INFO, with the reason for each that was left. A warning is given if those that were not
    left on purpose or by `skip` hold over a tenth of the weights.

    Args:
        recipe: As for `Linear`. A layer that was converted before takes the new one.
        skip: Patterns, which may have wildcards. One that matches the whole name of some modules leaves those, with all
            that they hold. Any other may match a run of whole parts anywhere in the name of a module or a weight, as
            ``"down_proj"`` and ``"layers.0"`` do.
        fuse: Compute SwiGLU inside the quantiser, cast an input once for the layers that share it, and add gradients
            inside the GEMMs. Results in 16 bits are then rounded less often. Nothing is fused past a hook.

    Returns:
        `model`.
    """
    check_model("convert", model)
    options = checked_options("convert", recipe, emulate)
    fuse = flag("convert", "fuse", fuse)
    matrices = list(matrices_of(model))
    skipped = skipped_matrices("convert", model, matrices, skip)
    on_purpose = sensitive_matrices(model, matrices) | dict.fromkeys(skipped, "skip names it")
    partly_left = {each.module for each in matrices if each.name in on_purpose and expert_weight_names(each.module)}
    on_purpose = {each.name: _PARTNER for each in matrices if each.module in partly_left} | on_purpose
    wanted = [matrix for matrix in matrices if matrix.name not in on_purpose]
    converted = [matrix for matrix in wanted if not matrix.obstacle]
    warn_of_share_left("convert", wanted)  # If a filter makes the warning an error, the model is still unchanged.
    for matrix in converted:
        layer: Any = matrix.module
        if expert_weight_names(layer):
            take_over_experts(layer, ".".join(plain_name(model, matrix.name.rpartition(".")[0])), *options)
        else:
            change_class(layer, converted_class(layer))
            layer._configure(*options, seed_of_name(".".join(plain_name(model, matrix.name))))
    close_fast_paths(model, RecipeLayer)
    fused = set_fusion(model, [matrix.module for matrix in converted], fuse)

    level, names = logging.INFO if converted else logging.WARNING, [matrix.name for matrix in converted]
    _log.log(level, "converted %d of %d weight matrices to %s: %s", len(names), len(matrices), options[0], names)
    for matrix in matrices:
        if reason := on_purpose.get(matrix.name, matrix.obstacle):
            kept = matrix.module if isinstance(matrix.module, RecipeLayer) else experts_config(matrix.module)
            earlier = "" if kept is None else f", so it keeps the recipe {kept.recipe!r}"
            _log.log(level, "left %r: %s%s", matrix.name, reason, earlier)
    for name, description in fused.items():
        _log.info("fused %r: %s", name, description)
    return model


def _scaling_state(layer: torch.nn.Module) -> dict[str, Any]:
    return layer._scaling_state() if isinstance(layer, RecipeLayer) else experts_scaling_state(layer)


def _scalings(function: str, model: torch.nn.Module, kind: Any = object) -> dict[str, DelayedScaling | Generator]:
    check_model(function, model)
    return {
        ".".join([*plain_name(model, name), role]): scaling
        for name, layer in model.named_modules()
        if isinstance(layer, kind)
        for role, scaling in _scaling_state(layer).items()
    }


def scaling_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """What the model's ``state_dict`` leaves out: the histories of delayed layers, and the generators of nvfp4 ones.

    Each rank has its own. `torch.save` and `mixprec.save` both take it. It waits for the GPU.
    """
    state = {name: scaling.state_dict() for name, scaling in _scalings("scaling_state_dict", model).items()}
    tensors: dict[str, Any] = asarray(state, like=torch.empty(0, device="cpu"))
    return tensors


def _unused_histories(model: torch.nn.Module, scalings: Mapping[str, object]) -> set[str]:
    """Older states also have histories for weights, and for the heads, routers and adapters that `convert` leaves."""
    matrices = list(matrices_of(model))
    sensitive = sensitive_matrices(model, matrices)
    left = [each.name for each in matrices if each.name in sensitive and isinstance(each.module, torch.nn.Linear)]
    unused = {".".join([*plain_name(model, name), role]) for name in left for role in ROLES}
    unused |= {name.removesuffix("input") + "weight" for name in scalings if name.endswith("input")}
    return unused - scalings.keys()


def load_scaling_state_dict(model: torch.nn.Module, state: Mapping[str, Any]) -> None:
    """Restore what `scaling_state_dict` gave, for a model that was converted in the same way."""
    function = "load_scaling_state_dict"
    scalings = _scalings(function, model)
    if not isinstance(state, Mapping):
        raise TypeError(f"{function}: state has type {type_name(state)}; pass what scaling_state_dict returned")
    # An older state has no histories for the kinds of layer that `convert` left at that time. Those start anew.
    of_linear = _scalings(function, model, Linear)
    if state.keys().isdisjoint(scalings.keys() - of_linear.keys()):
        scalings = of_linear
    if different := sorted((state.keys() - _unused_histories(model, scalings)) ^ scalings.keys()):
        raise ValueError(
            f"{function}: only one of state and model has {different[:3]}; convert the model as it was when saved"
        )
    for name, scaling in scalings.items():  # Copies are loaded first, so that a bad entry changes nothing.
        copy.copy(scaling).load_state_dict(state[name])
    for name, scaling in scalings.items():
        scaling.load_state_dict(state[name])
