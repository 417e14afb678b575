"""A model's weight matrices, and which of them `convert` can take over."""

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor

from .._core.arguments import type_name
from .._core.device import require_gpu
from ._checks import DTYPES
from ._experts import uses_plain_registry
from ._linear import Linear
from ._routing import expert_weight_names
from ._wrappers import has_own_forward, is_split_by_transformers, own_class

_HOLD_NO_MATRIX = (torch.nn.Embedding, torch.nn.EmbeddingBag, torch.nn.LayerNorm, torch.nn.RMSNorm)


class Matrix(NamedTuple):
    """A linear layer's weight, or any other parameter that looks like the operand of a GEMM."""

    name: str
    module: torch.nn.Module
    attribute: str
    size: int
    obstacle: str | None  # Why it cannot be converted.


def matrices_of(model: torch.nn.Module) -> Iterator[Matrix]:
    """The model's weight matrices. Embeddings are left out, but an output head that is tied to one is included."""
    uncalled = {each.out_proj for each in model.modules() if isinstance(each, torch.nn.MultiheadAttention)}
    covered: set[torch.nn.Module] = set()
    for name, module in model.named_modules():
        if module in covered:
            continue
        is_linear, stacks = isinstance(module, (torch.nn.Linear, conv1d_class())), expert_weight_names(module)
        if (is_linear or stacks or isinstance(module, _HOLD_NO_MATRIX)) and hasattr(module, "parametrizations"):
            covered.update(module.get_submodule("parametrizations").modules())
        if is_linear:
            obstacle = "MultiheadAttention reads its weight without calling it" if module in uncalled else None
            size = (
                module.in_features * module.out_features
                if isinstance(module, torch.nn.Linear)
                else module.nx * module.nf
            )
            yield Matrix(name, module, "weight", size, obstacle or _obstacle(module))
        elif stacks:
            obstacle = _experts_obstacle(module, stacks)
            for attribute in stacks:
                size = math.prod(getattr(getattr(module, attribute, None), "shape", [0]))
                yield Matrix(f"{name}.{attribute}".lstrip("."), module, attribute, size, obstacle)
        elif not isinstance(module, _HOLD_NO_MATRIX):
            obstacle = f"it belongs to a {type_name(module)}, which is not a torch.nn.Linear"
            for attribute, parameter in module.named_parameters(recurse=False):
                if _is_matrix(parameter) and "emb" not in attribute.lower():
                    full_name = f"{name}.{attribute}".lstrip(".")
                    yield Matrix(full_name, module, attribute, math.prod(parameter.shape), obstacle)


def _is_matrix(parameter: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(parameter) and sum(length > 1 for length in parameter.shape) > 1


def close_fast_paths(model: torch.nn.Module, layer_class: type) -> None:
    """Switch off the inference path of PyTorch's encoder, which reads its layers' weights without calling them."""
    for module in model.modules():
        is_encoder = isinstance(module, torch.nn.TransformerEncoder | torch.nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(inner, layer_class) for inner in module.modules()):
            if isinstance(module, torch.nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0  # Only the fast path reads this flag.


def conv1d_class() -> Any:
    """transformers' Conv1D, for `isinstance`. If that has not been imported, nothing is an instance of the result."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())


def converted_class(layer: torch.nn.Module) -> type | None:
    """The class that takes over a linear layer. A subclass has none, since it may compute something else."""
    kind = own_class(layer)
    if kind in (torch.nn.Linear, Linear):
        return Linear
    if isinstance(layer, conv1d_class()):
        from ._conv1d import Conv1D  # It imports transformers.

        return Conv1D if kind in (Conv1D, conv1d_class()) else None
    return None


def _obstacle(layer: torch.nn.Module) -> str | None:
    if not converted_class(layer):
        return f"it is a {type_name(layer)}, which may compute something else"
    if not has_own_forward(layer):
        return "its forward has been replaced"
    weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
    if weight is None:
        return "it has no weight"
    for name, tensor, axes in (("weight", weight, 2), ("bias", bias, 1)):
        # FSDP gathers a DTensor, or else the layer runs on this rank's part.
        part = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if part is not None and (flaw := flaw_of(part)):
            return f"its {name} is {flaw}"
        outputs = weight.shape[-1 if isinstance(layer, conv1d_class()) else 0 :][:1]
        if tensor is not None and (tensor.dim() != axes or (name == "bias" and tensor.shape != outputs)):
            return f"its {name} has shape {tuple(tensor.shape)}"
    return None


def _experts_obstacle(layer: torch.nn.Module, stacks: tuple[str, ...]) -> str | None:
    is_split = is_split_by_transformers(layer)
    if not (is_split or has_own_forward(layer)):
        return "its forward has been replaced"
    for name in stacks:
        weight = getattr(layer, name, None)
        if not isinstance(weight, torch.Tensor) or weight.dim() != 3:
            return f"its {name} is not a stack of matrices"
        if isinstance(weight, DTensor) and not (is_split or hasattr(layer, "_is_fsdp_managed_module")):
            return f"its {name} is a DTensor, and nothing gives the layer this rank's part"
        if flaw := flaw_of(weight._local_tensor if isinstance(weight, DTensor) else weight):
            return f"its {name} is {flaw}"
    return None if uses_plain_registry(layer) else f"it is a {type_name(layer)}, which may compute something else"


def flaw_of(tensor: torch.Tensor) -> str | None:
    if _has_own_operators(type(tensor)):
        return f"a {type_name(tensor)}, which has operators of its own"
    if tensor.dtype not in DTYPES:
        return str(tensor.dtype)
    if tensor.layout != torch.strided:
        return "sparse"
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        return f"on {tensor.device}, where there are no kernels"
    if tensor.is_cuda and not isinstance(tensor, FakeTensor):
        try:
            require_gpu("convert", "it", tensor.get_device())
        except ValueError as refusal:
            return f"on {tensor.device}, where there are no kernels ({refusal})"
    return None


def _has_own_operators(kind: type) -> bool:
    added = [base for base in kind.__mro__ if base not in (*torch.nn.Parameter.__mro__, FakeTensor)]
    return any(vars(base).keys() & {"__torch_function__", "__torch_dispatch__"} for base in added)
