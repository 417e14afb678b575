"""Which of a model's matrices `convert` and `quantize_weights` leave by choice, and the warning about the rest."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch

from .._core.arguments import type_name
from .._core.patterns import OUTPUT_HEADS, ROUTERS, matching
from ._matrices import Matrix

# What torch.compile and checkpoint wrappers put into a module's name.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_HEAD, _ROUTER, _ADAPTER = "it is the output head", "it is a router", "it is an adapter"
_NAMES = {
    _HEAD: OUTPUT_HEADS,
    _ROUTER: ROUTERS,
    _ADAPTER: r"\.(lora_\w*|\w*adapters?|modules_to_save|prompt_encoder)\.",
}


def sensitive_matrices(model: torch.nn.Module, matrices: list[Matrix]) -> dict[str, str]:
    """The names of the matrices of output heads, routers and adapters, each with the reason to log."""
    by_module: dict[torch.nn.Module, str] = {}
    for module in model.modules():
        if type_name(module).endswith("Router"):
            by_module.update(dict.fromkeys(module.modules(), _ROUTER))
        for attribute in getattr(type(module), "adapter_layer_names", ()):  # peft's layers list their adapters so.
            if isinstance(adapter := getattr(module, attribute, None), torch.nn.Module):
                by_module.update(dict.fromkeys(adapter.modules(), _ADAPTER))
        if isinstance(head := _output_head(module), torch.nn.Module):
            by_module.update(dict.fromkeys(head.modules(), _HEAD))

    names, reasons = {module: name for name, module in model.named_modules()}, {}
    for matrix in matrices:
        layer = matrix.module
        dotted = ".".join(["", *plain_name(model, names[layer]), ""]).replace(".base_layer.", ".").lower()
        found = [reason for reason, pattern in _NAMES.items() if re.search(pattern, dotted)]
        # A SwiGLU has a layer called `gate` too. That one widens its input, which a router does not.
        if found == [_ROUTER] and "router" not in dotted and _widens(layer):
            found = []
        if reason := by_module.get(layer) or next(iter(found), None):
            reasons[matrix.name] = reason
    return reasons


def _widens(layer: torch.nn.Module) -> bool:
    return isinstance(layer, torch.nn.Linear) and layer.out_features > layer.in_features


def _output_head(module: torch.nn.Module) -> object:
    try:
        return getattr(module, "get_output_embeddings", lambda: None)()
    except (NotImplementedError, AttributeError):
        return None


def skipped_matrices(function: str, model: torch.nn.Module, matrices: list[Matrix], skip: Iterable[str]) -> set[str]:
    """The names of the matrices that the patterns cover, under any name that their module has."""
    modules = dict(model.named_modules(remove_duplicate=False))
    aliases = {".".join(plain_name(model, name)): module for name, module in modules.items()} | modules
    held: dict[torch.nn.Module, list[Matrix]] = {module: [] for module in modules.values()}
    for matrix in matrices:
        held[matrix.module].append(matrix)
    weights = {f"{name}.{matrix.attribute}": matrix for name, module in aliases.items() for matrix in held[module]}

    skipped: list[Matrix] = []
    for pattern in list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]:
        if not isinstance(pattern, str):
            raise TypeError(f"{function}: skip holds a {type_name(pattern)}; pass names, such as skip=['lm_head']")
        names = [name for name in modules if fnmatchcase(name, pattern)]
        if not names:
            names, weight_names = matching(aliases, pattern), matching(weights, pattern)
            if not (names or weight_names):
                raise ValueError(
                    f"{function}: skip holds {pattern!r}, which matches no module or weight; pass whole parts of a "
                    "name from model.named_modules(), or use * for the rest"
                )
            skipped += [weights[name] for name in weight_names]
        skipped += [matrix for name in names for inner in aliases[name].modules() for matrix in held[inner]]
    return {matrix.name for matrix in skipped}


def warn_of_share_left(function: str, matrices: list[Matrix]) -> None:
    left = [matrix for matrix in matrices if matrix.obstacle]
    total, by_class = sum(matrix.size for matrix in matrices), Counter[str]()
    for matrix in left:
        by_class[type_name(matrix.module)] += matrix.size
    if 10 * by_class.total() > total:
        classes = ", ".join(f"{name} ({size / total:.0%})" for name, size in by_class.most_common())
        largest = max(left, key=lambda matrix: matrix.size)
        warnings.warn(
            f"{function}: {by_class.total() / total:.0%} of the weights in the model's matrices were left as they "
            f"are, in {classes}. The largest is {largest.name!r}: {largest.obstacle}. The logger 'mixprec.torch' lists "
            "them all at the level INFO; name them in skip to leave them without this warning",
            stacklevel=3,
        )


def plain_name(model: torch.nn.Module, name: str) -> list[str]:
    """The parts of a module's name that it would have with no wrapper around it, at any depth."""
    parts = []
    for part in name.split(".") if name else ():
        if part not in _WRAPPED and not isinstance(model, torch.nn.parallel.DistributedDataParallel):
            parts.append(part)
        model = model.get_submodule(part)
    return parts
