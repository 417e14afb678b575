"""`diagnose`: one forward pass, with a hook on every module."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .. import analyze
from ._checks import DTYPES, check_model
from ._diagnosis_report import Diagnosis, ModuleFacts
from ._matrices import conv1d_class, matrices_of
from ._recipes import RECIPES, operands
from ._selection import sensitive_matrices

_ROOT = "(model)"
# The recipe "delayed" has the formats of "current", and in a steady run nearly its scales.
_JUDGED = [recipe for recipe in RECIPES if recipe not in ("bf16", "delayed")]
_MOST_TOKENS = 256  # A layer's error is averaged over so many, evenly spaced.
_TOLERATED = 2  # A layer should be skipped if its error is so many times that of normally distributed operands.


def diagnose(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Diagnosis:
    """Run ``model(*args, **kwargs)`` once, and report what low precision would lose in each module.

    The pass runs in evaluation mode, uncompiled and without gradients, so the model's state does not change. It waits
    for the GPU after each module.

    Returns:
        A `Diagnosis`, which prints as a table.
    """
    check_model("diagnose", model)
    watcher = _Watcher(model)
    with torch.compiler.set_stance("force_eager"), torch.no_grad(), _evaluating(model), ExitStack() as hooks:
        for module in watcher.names:
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                hooks.enter_context(module.register_forward_pre_hook(watcher.enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(watcher.leave))
        model(*args, **kwargs)

    matrices = list(matrices_of(model))
    sensitive = sensitive_matrices(model, matrices)
    converted = {matrix.name for matrix in matrices if not matrix.obstacle and matrix.name not in sensitive}
    skip = {
        recipe: [
            name
            for name, facts in watcher.modules.items()
            if name in converted and facts.errors and facts.errors[recipe] > _TOLERATED * _usual_errors()[recipe]
        ]
        for recipe in _JUDGED
    }
    return Diagnosis(watcher.modules, watcher.first_nonfinite, skip)


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """The flags are set directly, since a module's own `train` method may change its weights."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


class _Watcher:
    def __init__(self, model: torch.nn.Module) -> None:
        self.names = {module: name or _ROOT for name, module in model.named_modules()}
        self.modules: dict[str, ModuleFacts] = {}  # In the order in which they first finish.
        self.first_nonfinite: tuple[str, str] | None = None  # A module's name, and where in it.
        self._running: list[tuple[str, dict[str, float]]] = []  # Each with its errors.

    def enter(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name, errors = self.names[module], {}
        # Later arguments are often masks, which hold infinities on purpose.
        x = _first_tensor(args[:1] or [value for key, value in kwargs.items() if "mask" not in key])
        if x is not None and analyze(x, "fp16").nonfinite:
            caller = (
                (self._running[-1][0], f"the input that it gave {name!r}") if self._running else (name, "its input")
            )
            self.first_nonfinite = self.first_nonfinite or caller
        elif x is not None and x.dtype in DTYPES and (weight := _plain_weight(module)) is not None:
            errors = _errors(x, weight) if x.shape[-1:] == weight.shape[1:] else {}
        self._running.append((name, errors))

    def leave(self, module: torch.nn.Module, args: object, output: object) -> None:
        name, errors = self._running.pop()
        while name != self.names[module]:  # A module that it called has raised, and it caught the error.
            name, errors = self._running.pop()
        y = _first_tensor(output)
        if y is None:
            return
        cast = analyze(y, "fp16")
        if cast.nonfinite:
            self.first_nonfinite = self.first_nonfinite or (name, "its output")
        facts = ModuleFacts(type(module).__name__, cast.amax, cast.nonfinite, cast.overflowed, cast.flushed, errors)
        self.modules[name] = facts.worst_with(self.modules.get(name, facts))


def _plain_weight(module: torch.nn.Module) -> torch.Tensor | None:
    """A linear layer's weight as (outputs, inputs), unless it is packed, sharded, offloaded or empty."""
    weight = module._parameters.get("weight")
    if type(weight) not in (torch.nn.Parameter, torch.Tensor) or weight is None or weight.dtype not in DTYPES:
        return None
    if weight.is_meta or weight.ndim != 2 or weight.layout != torch.strided or not weight.numel():
        return None
    if isinstance(module, conv1d_class()):
        return weight.T
    return weight if isinstance(module, torch.nn.Linear) else None


def _first_tensor(value: object) -> torch.Tensor | None:
    """The first floating-point tensor with values in a structure, as a dense tensor on this rank."""
    if isinstance(value, Mapping | tuple | list):
        found = map(_first_tensor, value.values() if isinstance(value, Mapping) else value)
        return next((each for each in found if each is not None), None)
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return None
    if value.is_meta:
        raise ValueError("diagnose: the model runs on the meta device, which has no values; move it to a CPU or a GPU")
    if value.is_nested:
        return torch.cat([part.flatten(0, -2) if part.ndim > 1 else part for part in value.unbind()])
    if value.layout != torch.strided:
        return value.to_sparse_coo().coalesce().values()
    local = value.to_local() if hasattr(value, "device_mesh") else value
    # Adding zero waits for a collective that is still under way.
    return (local if type(local) is torch.Tensor else local + 0) if local.numel() else None


def _errors(x: torch.Tensor, weight: torch.Tensor) -> dict[str, float]:
    """For each recipe, the relative error of a token's ``x @ weight.T``, as a root mean square over the tokens.

    One norm over all tokens would be ruled by the few with huge activations, and hide what the rest lose.
    """
    x = x.reshape(-1, x.shape[-1]).to(weight.device)
    tokens = torch.arange(0, len(x), -(-len(x) // _MOST_TOKENS), device=x.device)
    with torch.autocast(x.device.type, enabled=False):
        exact = x[tokens].float() @ weight.float().T
        sizes, errors = exact.norm(dim=1, dtype=torch.float64), {}
        for recipe in _JUDGED:
            (a,), (b,) = (
                operands(x, RECIPES[recipe]["input"], False),
                operands(weight, RECIPES[recipe]["weight"], False),
            )
            lost = (a[tokens].dequantize() @ b.dequantize().T - exact).norm(dim=1, dtype=torch.float64)
            errors[recipe] = float((lost / sizes)[sizes > 0].square().mean().sqrt()) if sizes.any() else 0.0
    return errors


@functools.cache
def _usual_errors() -> dict[str, float]:
    generator = torch.Generator().manual_seed(0)
    return _errors(*torch.randn(2, 128, 512, generator=generator, dtype=torch.float32, device="cpu"))
