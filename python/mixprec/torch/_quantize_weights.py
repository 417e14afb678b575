"""Which of a model's weights are packed, and `quantize_weights`."""

import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import torch

from .. import _native
from .._core.arguments import type_name
from .._core.blocks import Block
from .._core.formats import FormatLike
from .._core.patterns import matching
from .._core.schemes import SCHEMES
from ._checks import check_model
from ._convert import Model
from ._matrices import Matrix, close_fast_paths, flaw_of, matrices_of
from ._packed_layers import PackedLayer, has_inputs_first, pack_layer, weight_names
from ._packed_matrix import PackedMatrix
from ._pretrained import require_transformers
from ._selection import sensitive_matrices, skipped_matrices, warn_of_share_left
from ._wrappers import has_own_forward

_log = logging.getLogger("mixprec.torch")
_FUNCTION = "quantize_weights"
_FP8_BLOCK = (128, 128)


def quantize_weights(model: Model, fmt: FormatLike = "e4m3", *, block: Block = None, skip: Iterable[str] = ()) -> Model:
    """Freeze and pack the weights of the model's linear layers, `Conv1D` layers and stacked experts, in place.

    Each layer stays the same object, becomes a `PackedLayer`, and multiplies by its codes as they are stored. Gradients
    reach its input and its bias. The output head, routers, adapters, and tied weights stay as they are.
    The logger and the warning are those of `convert`.

    Args:
        fmt: A format that `mixprec.quantize` takes.
        block: Outputs by inputs, whichever way the layer stores its weight. None is ``(128, 128)`` for fp8, and
            otherwise the format's own.
        skip: As for `convert`. It must name any layer that is already packed in another way.

    Returns:
        `model`.
    """
    check_model(_FUNCTION, model)
    _check_savable(model)
    packing = _quantized(torch.zeros(2, 2, device="cpu"), fmt, block).packing
    if block is None and SCHEMES[packing.scheme].is_plain_fp8:
        block = _FP8_BLOCK
        packing = packing._replace(block_rows=block[0], block_columns=block[1])

    matrices = [_with_values(matrix) for matrix in packable_matrices(model)]
    on_purpose = dict.fromkeys(_kept_in_float32(model, matrices), "the model asks for float32 there")
    on_purpose |= sensitive_matrices(model, matrices)
    on_purpose |= dict.fromkeys(skipped_matrices(_FUNCTION, model, matrices, skip), "skip names it")
    for matrix in matrices:
        if isinstance(matrix.module, PackedLayer) and matrix.name not in on_purpose:
            if (earlier := matrix.module._matrix(matrix.attribute).packing)[:3] != packing[:3]:
                raise ValueError(
                    f"{_FUNCTION}: {matrix.name!r} is already packed as {earlier.scheme} in blocks of {earlier[1:3]}, "
                    "and would be rounded twice; name it in skip, or start from the unquantised model"
                )
            on_purpose[matrix.name] = "it is already packed"
    reasons = {matrix.name: matrix.obstacle for matrix in matrices if matrix.obstacle} | on_purpose
    left_layers = {matrix.module for matrix in matrices if matrix.name in reasons}
    for matrix in matrices:
        if matrix.module in left_layers:
            reasons.setdefault(matrix.name, "the experts' other weight is left")
    warn_of_share_left(_FUNCTION, [matrix for matrix in matrices if matrix.name not in on_purpose])

    packed = [matrix for matrix in matrices if matrix.name not in reasons]
    for layer in dict.fromkeys(matrix.module for matrix in packed):
        _pack(layer, fmt, block)
    finish_packing(model)

    level = logging.INFO if packed else logging.WARNING
    names = [matrix.name for matrix in packed]
    _log.log(level, "packed %d of %d weight matrices as %s: %s", len(names), len(matrices), packing.scheme, names)
    for name, reason in reasons.items():
        _log.log(level, "left %r: %s", name, reason)
    return model


def _with_values(matrix: Matrix) -> Matrix:
    if (
        matrix.obstacle
        or isinstance(matrix.module, PackedLayer)
        or not getattr(matrix.module, matrix.attribute).is_meta
    ):
        return matrix
    return matrix._replace(obstacle="its weight is on the meta device, and has no values")


def _quantized(weight: torch.Tensor, fmt: FormatLike, block: Block) -> PackedMatrix:
    options = "nearest", None, False, 0.0, None, None, None, None
    return PackedMatrix.of(_native.quantize(_FUNCTION, weight.detach(), fmt, block, *options))


def _pack(layer: torch.nn.Module, fmt: FormatLike, block: Block) -> None:
    matrices = {}
    for name in weight_names(layer):
        weight = layer._parameters[name]
        is_turned = has_inputs_first(layer)
        matrices[name] = _quantized(weight.mT if is_turned else weight, fmt, block)._replace(is_transposed=is_turned)
    pack_layer(layer, matrices, weight.dtype)


def finish_packing(model: torch.nn.Module) -> None:
    """Adapt the modules that hold packed layers."""
    close_fast_paths(model, PackedLayer)
    for module in _transformers_models(model):
        if any(isinstance(inner, PackedLayer) for inner in module.modules()):
            from ._hf_quantizer import attach_quantizer  # It imports transformers.

            attach_quantizer(module)


def _transformers_models(model: torch.nn.Module) -> list[torch.nn.Module]:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def _check_savable(model: torch.nn.Module) -> None:
    """Without mixprec's quantizer, save_pretrained would write codes that no loader understands."""
    for module in _transformers_models(model):
        require_transformers(_FUNCTION)
        from ._hf_quantizer import PackedQuantizer

        if not isinstance(other := getattr(module, "hf_quantizer", None), PackedQuantizer | None):
            raise ValueError(
                f"{_FUNCTION}: model was loaded through transformers' {type_name(other)}; start from the unquantised "
                "model, or load its folder with mixprec.torch.from_pretrained"
            )


def packable_matrices(model: torch.nn.Module) -> Iterator[Matrix]:
    """The model's weight matrices, each with the reason why it cannot be packed, if there is one."""
    names = {module: name for name, module in model.named_modules()}
    seen, tied = set(), _tied_weights(model)
    for matrix in matrices_of(model):
        layer = matrix.module
        attributes = weight_names(layer)
        if not attributes:
            lack = f"it belongs to a {type_name(layer)}, which has no packed form"
            yield matrix._replace(obstacle=matrix.obstacle if isinstance(layer, torch.nn.Linear) else lack)
        elif layer not in seen:
            seen.add(layer)
            for attribute in attributes:
                name = names[layer] if attribute == "weight" else f"{names[layer]}.{attribute}".lstrip(".")
                weight = getattr(layer, attribute, None)
                obstacle = None if isinstance(layer, PackedLayer) else _obstacle(name, matrix, attribute)
                if not obstacle and (layer, attribute) in tied:
                    obstacle = "it is tied to another weight"
                yield Matrix(name, layer, attribute, 0 if weight is None else weight.numel(), obstacle)


def _obstacle(name: str, matrix: Matrix, attribute: str) -> str | None:
    layer = matrix.module
    if isinstance(layer, torch.nn.Linear) and matrix.obstacle:
        return matrix.obstacle
    weight = layer._parameters.get(attribute)
    if not has_own_forward(layer):
        return "its forward has been replaced"
    if weight is None:
        return "its weight is computed from other parameters"
    is_distributed = hasattr(weight, "placements") or hasattr(layer, "_is_fsdp_managed_module")
    if is_distributed or getattr(layer, "_is_expert_parallel", False):
        return "it is sharded"
    if attribute != "weight" and name.endswith(f"base_layer.{attribute}"):
        return "an adapter is added to its weights"
    if weight.ndim != (2 if attribute == "weight" else 3) or weight.numel() == 0:
        return f"its weight has shape {tuple(weight.shape)}"
    flaw = flaw_of(weight)
    return flaw and f"its weight is {flaw}"


def _kept_in_float32(model: torch.nn.Module, matrices: list[Matrix]) -> list[str]:
    """transformers lists the layers of a model whose results overflow fp16, or that need float32's precision."""
    lists = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    patterns = {name for module in model.modules() for each in lists for name in getattr(module, each, None) or ()}
    return [name for pattern in patterns for name in matching((matrix.name for matrix in matrices), pattern)]


def _tied_weights(model: torch.nn.Module) -> set[tuple[torch.nn.Module, str]]:
    """Those that several modules hold, or that transformers will look up as parameters when it ties weights again."""
    holders: dict[int, list[tuple[torch.nn.Module, str]]] = defaultdict(list)
    tied = set()
    for module in model.modules():
        for attribute, parameter in module._parameters.items():
            holders[id(parameter)].append((module, attribute))
        for pair in vars(module).get("all_tied_weights_keys", {}).items():
            for path, _, attribute in (name.rpartition(".") for name in pair):
                with suppress(AttributeError):  # The module may have been taken out of the model.
                    tied.add((module.get_submodule(path), attribute))
    return tied.union(*(each for each in holders.values() if len(each) > 1))
