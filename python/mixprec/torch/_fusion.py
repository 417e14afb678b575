"""Fusing the modules that hold converted layers: gated MLPs, and those whose layers share an input.

Such a module gets a subclass of its own class, with the same name. Hooks and wrappers come and go, so its forward
method decides at each call what may be fused, and otherwise runs the class's own.
"""

import abc
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as modules

from ._checks import DTYPES
from ._dispatch import is_under_dynamo
from ._forward_code import Forward, GatedMlp, Run, gated_mlp, is_silu, shared_input_runs
from ._fused_mlp import fused_mlp
from ._linear import Linear
from ._sharing import sharing
from ._swiglu import swiglu
from ._transforms import is_forward_mode, is_func_transform

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def _is_unwatched(module: torch.nn.Module) -> bool:
    """Whether calling the module runs its class's forward method and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
        or "forward" in module.__dict__
        or module._compiled_call_impl is not None
    )


def _unwrapped(module: Any) -> Any:
    """The layer inside one of PEFT's wrappers, or else the module."""
    kind = type(module)
    is_wrapper = kind is not Linear and kind.__module__.startswith("peft.") and "base_layer" in module._modules
    return module.base_layer if is_wrapper else module


def _is_fusing(module: Any) -> bool:
    layer = _unwrapped(module)
    return isinstance(layer, Linear) and layer._fuses


def _sharing_layers(module: Any, run: Run) -> list[torch.nn.Module]:
    """The layers of the run, or none if it hands their input to code that is not known to leave it alone."""
    children, fusing = module._modules, []
    for name in (*run.layers, *run.between):
        if (child := children.get(name)) is None or not _is_unwatched(child):
            return []
    for name in run.layers:
        layer = _unwrapped(child := children[name])
        if type(layer) not in (Linear, torch.nn.Linear) or not (layer is child or _is_unwatched(layer)):
            return []
        if type(layer) is Linear and layer._fuses:
            fusing.append(layer)
    return fusing if len(fusing) > 1 else []


def _call_sharing(module: Any, runs: Sequence[Run], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if is_under_dynamo():  # The compiler merges equal casts, and fuses the additions.
        return forward(module, *args, **kwargs)
    with sharing(_sharing_layers(module, run) for run in runs):
        return forward(module, *args, **kwargs)


@torch.compiler.assume_constant_result
def _is_silu_class(kind: Any) -> bool:
    return is_silu(kind.forward)


def _is_bare_silu(activation: Any) -> bool:
    if not isinstance(activation, torch.nn.Module):
        return activation is torch.nn.functional.silu
    kind = type(activation)
    return _is_unwatched(activation) and (not activation.inplace if kind is torch.nn.SiLU else _is_silu_class(kind))


def _can_fuse_mlp(module: Any, mlp: GatedMlp) -> bool:
    if mlp.activation is not None and not _is_bare_silu(getattr(module, mlp.activation, None)):
        return False
    layers = [module._modules.get(name) for name in (mlp.gate, mlp.up, mlp.down)]
    return all(layer is not None for layer in layers) and any(_is_fusing(layer) for layer in layers)


def _suit_swiglu(gate: Any, up: Any) -> bool:
    """Whether the kernel takes what the layers gave, which a hook or a wrapper may have changed."""
    for each in (gate, up):
        if type(each) not in _PLAIN_TENSORS or each.is_nested or each.layout != torch.strided:
            return False
    has_kernel = gate.dtype in DTYPES and (gate.is_cuda or gate.is_cpu or gate.is_meta)
    return bool(has_kernel and gate.shape == up.shape and gate.dtype == up.dtype and gate.device == up.device)


def _call_mlp(module: Any, mlp: GatedMlp, x: Any) -> Any:
    layers = [module._modules[name] for name in (mlp.gate, mlp.up, mlp.down)]
    if torch.is_grad_enabled() and type(x) in _PLAIN_TENSORS:
        is_bare = all(type(layer) is Linear and layer._fuses and _is_unwatched(layer) for layer in layers)
        if is_bare and (y := fused_mlp(x, *layers)) is not None:
            return y
    order = 1 if mlp.calls_gate_first else -1
    run = Run((mlp.gate, mlp.up)[::order], frozenset())
    gate, up = _call_sharing(module, [run], lambda _: [layer(x) for layer in layers[:2][::order]])[::order]
    return layers[2](swiglu(gate, up) if _suit_swiglu(gate, up) else torch.nn.functional.silu(gate) * up)


@functools.cache
def _fused_class(base: Any) -> Any:
    """The subclass that fuses `base`, or None if there is nothing to fuse or a subclass might not behave as it does."""
    has_plain_subclasses = type(base) in (type, abc.ABCMeta) and not hasattr(base.__init_subclass__, "__func__")
    has_plain_copies = base.__reduce_ex__ is object.__reduce_ex__ and base.__reduce__ is object.__reduce__
    if not (has_plain_subclasses and has_plain_copies):
        return None
    known = base.forward
    mlp = gated_mlp(known)
    runs = shared_input_runs(known)
    names = [*(mlp[:4] if mlp else ()), *(name for run in runs for name in (*run.layers, *run.between))]
    if not names or any(hasattr(base, str(name)) for name in names):  # A method or a property is not a child module.
        return None

    @functools.wraps(known)
    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if base.forward is not known or is_func_transform() or is_forward_mode():
            return base.forward(self, *args, **kwargs)
        if mlp is not None and len(args) == 1 and not kwargs and _can_fuse_mlp(self, mlp):
            return _call_mlp(self, mlp, args[0])
        return _call_sharing(self, runs, known, *args, **kwargs)

    members = {
        "forward": forward,
        "__reduce_ex__": lambda self, _: (new_fused, (base,), self.__getstate__()),
        "_findings": (mlp, runs),
        **{name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    return type(base.__name__, (base,), members)


def new_fused(base: Any) -> torch.nn.Module:
    """An empty module for a copy to fill. Pickles name this function, so it must stay where it is."""
    return object.__new__(_fused_class(base) or base)


def _description(module: Any, mlp: GatedMlp | None, runs: Sequence[Run]) -> str:
    """What can be fused in this module, which may be nothing."""
    if mlp is not None and _can_fuse_mlp(module, mlp):
        return "a gated MLP with SwiGLU"
    sharers = [[name for name in run.layers if _is_fusing(module._modules.get(name))] for run in runs]
    return "; ".join(f"one input for {', '.join(names)}" for names in sharers if len(names) > 1)


def set_fusion(model: torch.nn.Module, layers: Iterable[Any], fuse: bool) -> dict[str, str]:
    """Switch fusion on or off for these layers, and for the modules that hold them. Returns what is fused, by name."""
    for layer in layers:
        layer._fuses = fuse
    fused = {}
    module: Any
    for name, module in model.named_modules():
        if "_findings" in vars(type(module)):
            module.__class__ = type(module).__bases__[0]
        # A forward on the instance would hide the subclass's, and parametrize counts on its own class being the last.
        if any(hasattr(module, each) for each in ("_findings", "parametrizations")) or "forward" in vars(module):
            continue
        kind = _fused_class(module.__class__) if any(map(_is_fusing, module.children())) else None
        if kind is not None and (description := _description(module, *vars(kind)["_findings"])):
            module.__class__, fused[name] = kind, description
    return fused
