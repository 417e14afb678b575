"""The quantizer through which transformers saves a packed model. Importing this module imports transformers."""

import copy
import math
import warnings
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import asarray
from .._checkpoint.layouts.storing import Storage, kind_of
from .._core.schemes import SCHEMES
from ._frozen_tensor import FrozenTensor, is_packed
from ._matrices import matrices_of
from ._packed_layers import PackedLayer, weight_names
from ._packed_matrix import PackedMatrix

METHOD = "mixprec"
_SMALLEST_BLOCK = 16  # Below this, the repeated scales would take a noticeable share of a file.


class PackedQuantizer(HfQuantizer):
    """`save_pretrained` and `generate` ask a model's `hf_quantizer` what it can do, and for the tensors to write."""

    is_trainable = is_compileable = True

    def __init__(self, conversions: list[Any] | None) -> None:
        super().__init__(QuantizationConfigMixin(METHOD))
        self._conversions = conversions  # Those that led from the model's files to its parameters.

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapters will be written.
            return None, {}
        with torch.inference_mode(False):  # In that mode, PyTorch would hand a FrozenTensor other operators.
            state = self._state_under_file_names(model)
            weights = _in_whole_blocks({name: each.content for name, each in state.items() if _is_storable(each)})
            wide = {name: each for name, each in state.items() if name not in weights}
            tensors = {name: each.clone() if isinstance(each, FrozenTensor) else each for name, each in wide.items()}
        _unshare_config(model)
        vars(model.config).pop("quantization_config", None)
        if weights:
            _warn_of_misreading(model)
            quantized = {name: matrix.quantized() for name, matrix in weights.items()}
            storage = Storage({name: kind_of(each) for name, each in quantized.items()}, _wide_modules(model, wide))
            for name, weight in quantized.items():
                tensors |= asarray(storage.tensors(name, weight), like=torch.empty(0, device="cpu"))
            model.config.quantization_config = storage.config
        return tensors, {}

    def _state_under_file_names(self, model: Any) -> dict[str, Any]:
        """transformers would rename and split the stored tensors, but only whole weights can be split rightly."""
        state = model.state_dict()
        for path, layer in model.named_modules(remove_duplicate=False):
            if isinstance(layer, PackedLayer):
                for name in layer._parts():
                    if state.pop(f"{path}.{name}").is_meta:
                        raise ValueError(
                            f"save_pretrained: {path!r} is offloaded; load the model onto its devices alone"
                        )
        state = remove_tied_weights_from_state_dict(state, model)
        for path, layer in model.named_modules(remove_duplicate=False):
            if isinstance(layer, PackedLayer):
                state |= {f"{path}.{name}": getattr(layer, name) for name in weight_names(layer)}
        model._weight_conversions = self._conversions
        reverted: dict[str, Any] = revert_weight_conversion(model, state)
        model._weight_conversions = []
        # transformers also loads a model's own names, and some models' files arrange weights as no blocks could be.
        return reverted if _storable_size(reverted) >= _storable_size(state) else state


def _is_storable(tensor: Any) -> bool:
    return is_packed(tensor) and not tensor.content.has_row_factors()


def _storable_size(state: dict[str, Any]) -> int:
    return sum(tensor.numel() for tensor in state.values() if _is_storable(tensor))


def attach_quantizer(model: Any) -> None:
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = PackedQuantizer(getattr(model, "_weight_conversions", None))


def _in_whole_blocks(weights: dict[str, PackedMatrix]) -> dict[str, PackedMatrix]:
    """Other loaders take fp8 blocks only of one size, and none short. Repeating the scales gives them that."""
    blocked = {
        name: matrix
        for name, matrix in weights.items()
        if SCHEMES[matrix.packing.scheme].is_plain_fp8 and min(matrix.packing[1:3]) > 1
    }
    edges = [
        math.gcd(side, length) if length > side else side
        for matrix in blocked.values()
        for side, length in zip(matrix.packing[1:3], matrix.stored_shape[-2:], strict=True)
    ]
    side = math.gcd(*edges)
    if side < _SMALLEST_BLOCK:
        return weights
    return weights | {name: matrix.with_block(side, side) for name, matrix in blocked.items()}


def _warn_of_misreading(model: Any) -> None:
    for path, layer in model.named_modules():
        matrices = map(layer._matrix, weight_names(layer)) if isinstance(layer, PackedLayer) else ()
        if any(matrix.codes.ndim == 3 and matrix.tensor_scale is not None for matrix in matrices):
            warnings.warn(
                f"save_pretrained: {path!r} holds nvfp4 experts, whose tensor scales transformers' own from_pretrained "
                "drops without an error; load the folder with mixprec.torch.from_pretrained, or use mxfp4",
                stacklevel=4,
            )
            return


def _wide_modules(model: Any, wide: dict[str, torch.Tensor]) -> list[str]:
    """Servers know a module by its name in the files, and transformers by its name in the model."""
    names = {module: name for name, module in model.named_modules()}
    in_model = [names[matrix.module] for matrix in matrices_of(model) if not isinstance(matrix.module, PackedLayer)]
    in_files = [
        name.removesuffix(".weight") for name, each in wide.items() if name.endswith(".weight") and each.ndim == 2
    ]
    return [name for name in (*in_model, *in_files) if name]


def _unshare_config(model: Any) -> None:
    """Models that were built from one config share it, and the others must not come to be saved as quantised."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if "config" in vars(module):
            module.config = copies.get(id(module.config), module.config)
