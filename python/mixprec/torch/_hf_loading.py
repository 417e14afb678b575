"""Loading a quantised folder through transformers, which this module imports.

transformers gets the plain model's state dict, in which each tensor is read when it is asked for, and each quantised
weight is a FrozenTensor. It renames, stacks and places those as it would any weights, and they stay packed. Its hook
for quantising a weight as it is loaded then puts them into their layers.
"""

import copy
import json
import logging
import math
import re
import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming, rename_source_key
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import Quantized, asarray
from .._checkpoint.folder import config_of, config_parts, read_json
from .._checkpoint.layouts.methods import CONFIG_KEYS
from .._checkpoint.source import FLOAT_TYPES, Source
from .._core.schemes import SCHEMES
from ._frozen_tensor import FrozenTensor, is_packed
from ._hf_quantizer import METHOD
from ._matrices import matrices_of
from ._packed_layers import has_inputs_first, pack_layer, weight_names
from ._packed_matrix import PackedMatrix
from ._quantize_weights import finish_packing, packable_matrices

_log = logging.getLogger("mixprec.torch")


class _Unread:
    """It stands for a tensor as safetensors' slices do: indexing it reads it."""

    def __init__(self, source: Source, name: str) -> None:
        self._source, self._name = source, name

    def __getitem__(self, index: Any) -> torch.Tensor:
        read = asarray(self._source.read(self._name), like=torch.empty(0, device="cpu"))
        tensor = FrozenTensor(PackedMatrix.of(read), torch.float32) if isinstance(read, Quantized) else read
        return tensor if index is ... else tensor[index]


class _Mismatch(BaseException):
    """transformers would catch an Exception, load the rest, and give its cause only in a long report."""


class _Request(QuantizationConfigMixin):
    """transformers makes the quantizer from this, and copies it along with the model's config."""

    def __init__(self, bits: dict[str, int]) -> None:
        self.quant_method = METHOD
        self.bits = bits  # Those of each quantised weight's codes, by its name in the files.

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Request":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class _Loader(HfQuantizer, ConversionOps):
    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("from_pretrained: device_map puts layers on the disk; pass one of GPUs and the CPU alone")

    def preprocess_model(self, model: Any, **kwargs: Any) -> None:
        """The base class would mark the model as one that cannot be cast, or trained without adapters."""
        if any(".experts.0." in name for name in self.quantization_config.bits):
            # Llama 4's quantised files hold each expert apart, and transformers has another class for those.
            for path, module in list(model.named_modules()):
                patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
                if patch and not weight_names(module):
                    model.set_submodule(path, patch["module_name"](model.config.get_text_config()))
        names = {module: name for name, module in model.named_modules()}
        self._obstacles = {
            f"{names[matrix.module]}.{matrix.attribute}".lstrip("."): matrix.obstacle
            for matrix in packable_matrices(model)
        }
        self._prefix, self._skeleton = model.base_model_prefix, model.state_dict()
        self._waiting: dict[str, FrozenTensor] = {}  # The weights of experts whose other weight has not come yet.
        self._packed_size = 0
        self._widened: dict[str, tuple[int, str]] = {}  # The size of each weight that was dequantised, and the reason.

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        renamings = [each for each in weight_conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in weight_conversions if isinstance(each, WeightConverter)]
        self._origins: dict[str, str] = {}  # For each parameter that quantised weights go into, one of those.
        for name in self.quantization_config.bits:
            target = rename_source_key(name, renamings, converters, self._prefix, self._skeleton)[0]
            self._origins[target if target in self._skeleton else name] = name
        return weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._origins

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """For planning a device map. A code's share of the scales is taken to be half a bit."""
        if param_name in self._origins and self._obstacles.get(param_name, "") is None:
            return float(self.quantization_config.bits[self._origins[param_name]] + 0.5) / 8
        return float(param.element_size())

    def get_quantize_ops(self) -> ConversionOps:
        return self

    def convert(self, input_dict: dict[str, Any], *, model: Any, missing_keys: set[str], **kwargs: Any) -> Any:
        """Returns the tensors that transformers is to assign itself."""
        wide: dict[str, torch.Tensor] = {}
        for name, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            if tensor.shape != (shape := model.get_parameter_or_buffer(name).shape):
                raise _Mismatch(self._origins[kwargs["full_layer_name"]], name, tuple(tensor.shape), tuple(shape))
            path = name.rpartition(".")[0]
            layer = model.get_submodule(path)
            together = {f"{path}.{each}": each for each in weight_names(layer)}
            if name not in together or not together.keys() <= self._origins.keys():
                wide |= self._dequantized({name: tensor}, "the experts' other weight is not quantised")
                continue
            self._waiting[name] = tensor
            if together.keys() <= self._waiting.keys():
                tensors = {each: self._waiting.pop(each) for each in together}
                if any(map(self._obstacles.get, tensors)) or not all(map(is_packed, tensors.values())):
                    wide |= self._dequantized(
                        tensors, "transformers rearranges it in a way that its blocks do not allow"
                    )
                    continue
                is_turned = has_inputs_first(layer)
                matrices = {together[key]: each.content.stored_as(is_turned) for key, each in tensors.items()}
                pack_layer(layer, matrices, tensor.dtype)
                missing_keys.difference_update(together)
                self._packed_size += sum(each.numel() for each in tensors.values())
        return wide

    def _dequantized(self, tensors: dict[str, torch.Tensor], reason: str) -> dict[str, torch.Tensor]:
        for name, tensor in tensors.items():
            self._widened[name] = tensor.numel(), self._obstacles.get(name, "it is no layer's matrix") or reason
        return {name: each.clone() if isinstance(each, FrozenTensor) else each for name, each in tensors.items()}

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        for name, (_, reason) in self._widened.items():
            _log.info("dequantised %r: %s", name, reason)
        widened = sum(size for size, _ in self._widened.values())
        if widened > 0.1 * (widened + self._packed_size):
            name = max(self._widened, key=self._widened.__getitem__)
            warnings.warn(
                f"from_pretrained: {widened / (widened + self._packed_size):.0%} of the quantised weights could not "
                f"stay packed, and were dequantised. The largest is {name!r}: {self._widened[name][1]}. The logger "
                "'mixprec.torch' lists them all at the level INFO",
                stacklevel=5,
            )
        del model.hf_quantizer, model.config.quantization_config
        finish_packing(model)


def load_model(source: Source, model_class: Any, options: dict[str, Any]) -> Any:
    _check_not_a_state_dict(source)
    folder, weights = source.path, source.weights()
    if not weights:
        raise ValueError(
            f"from_pretrained: {folder} holds no quantised weight; load it with transformers, and call quantize_weights"
        )
    for name, entry in source.entries.items():
        if entry.dtype_code.startswith("F8") and name not in weights and name not in source.dropped:
            raise source.homes[name].error(f"{name!r} is fp8, but has no scales; fetch the checkpoint again")
    trusts_code = options.pop("trust_remote_code", None)
    dtypes: dict[str, Any] = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    config, options = _config_of(source, trusts_code, options)
    model_class = model_class or _saved_class(folder, config, trusts_code)
    if not issubclass(model_class, transformers.PreTrainedModel):  # An auto class would look for files of its own.
        with torch.device("meta"):
            chosen = model_class.from_config(copy.deepcopy(config), trust_remote_code=bool(trusts_code))
        model_class, config = type(chosen), config if type(chosen.config) is type(config) else config.get_text_config()
    if config.dtype is None:
        config.dtype = _stored_dtype(source)

    bits = {name: 4 if SCHEMES[weight.layout.scheme].is_packed else 8 for name, weight in weights.items()}
    state = {name: _Unread(source, name) for name in source.entries if name not in source.dropped}
    options.setdefault("use_kernels", False)  # The hub's kernels for experts would read the weights dequantised.
    options.setdefault("generation_config", _generation_config(source))
    wants_report = options.pop("output_loading_info", False)
    options |= {"config": config, "state_dict": state, "quantization_config": _Request(bits), **dtypes}
    try:
        with torch.inference_mode(False):  # In that mode, PyTorch would hand a FrozenTensor other operators.
            model, report = model_class.from_pretrained(None, output_loading_info=True, **options)
    except _Mismatch as mismatch:
        stored, name, shape, needed = mismatch.args
        verb = "has" if name == stored else f"gives {name!r}"
        raise source.homes[stored].error(
            f"{stored!r} {verb} the shape {shape}, but by {config_of(folder)} the model needs {needed}; "
            "mend the config or fetch the checkpoint again"
        ) from None
    _check_complete(folder, model, report["missing_keys"])
    model.name_or_path = model.config.name_or_path = str(folder)  # peft records it beside an adapter.
    return (model, report) if wants_report else model


def _check_not_a_state_dict(source: Source) -> None:
    """A model saves so if only a part of it was passed to quantize_weights, which cannot reach the rest."""
    for name, file in source.homes.items():
        if re.search(rf"(weight|_proj)_({'|'.join(SCHEMES)})(_transposed)?$", name):
            raise file.error(
                f"{name!r} is a packed layer's own parameter, so the model was saved after quantize_weights had got "
                "only a part of it; quantise the original in the same way, and give its load_state_dict these tensors"
            )


def _check_complete(folder: Path, model: Any, missing_keys: Collection[str]) -> None:
    """transformers leaves a weight that the files lack at random values. That suits only a new head or a pooler."""
    names = {module: name for name, module in model.named_modules()}
    for matrix in matrices_of(model):
        name = f"{names[matrix.module]}.{matrix.attribute}"
        if name in missing_keys and re.search(r"\.\d+\.", name):
            raise ValueError(
                f"from_pretrained: {folder} holds no weight for {name!r} of a {type(model).__name__}; "
                "fetch the checkpoint again, or pass the model_class that it was saved from"
            )


def _config_of(source: Source, trusts_code: bool | None, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config without its quantisation, and the options that are not settings of it."""
    config = copy.deepcopy(options.pop("config", None))
    if config is None:
        with tempfile.TemporaryDirectory() as scratch:  # transformers reads only UTF-8 with no byte order mark.
            config_of(Path(scratch)).write_text(json.dumps(source.config))
            place = source.path if trusts_code else scratch
            try:
                config, options = transformers.AutoConfig.from_pretrained(
                    place, return_unused_kwargs=True, trust_remote_code=bool(trusts_code), **options
                )
            except ValueError as error:
                raise ValueError(f"from_pretrained: {str(error).replace(scratch, str(source.path))}") from None
    elif not isinstance(config, transformers.PreTrainedConfig):
        raise TypeError(f"from_pretrained: config is {config!r}; pass a PreTrainedConfig, or leave it out")
    for part in (config, config.get_text_config(decoder=True)):
        for key in CONFIG_KEYS:
            vars(part).pop(key, None)
    return config, options


def _saved_class(folder: Path, config: Any, trusts_code: bool | None) -> Any:
    name = next(iter(config.architectures or ()), "")
    for reference in getattr(config, "auto_map", {}).values() if trusts_code else ():
        if isinstance(reference, str) and reference.endswith(f".{name}"):
            return get_class_from_dynamic_module(reference, folder)
    if not hasattr(transformers, name):
        claim = f"gives the architecture {name!r}, which transformers lacks" if name else "gives no architectures"
        raise ValueError(
            f"from_pretrained: {config_of(folder)} {claim}; pass model_class, such as transformers.AutoModelForCausalLM"
        )
    return getattr(transformers, name)


def _stored_dtype(source: Source) -> torch.dtype:
    """That of the largest tensor that is not quantised."""
    wide = [
        each for name, each in source.entries.items() if name not in source.quantized and each.dtype_code in FLOAT_TYPES
    ]
    largest = max(wide, key=lambda entry: math.prod(entry.shape), default=None)
    return getattr(torch, FLOAT_TYPES[largest.dtype_code].dtype.name) if largest else torch.bfloat16


def _generation_config(source: Source) -> Any:
    path = source.path / "generation_config.json"
    if path.exists():
        return transformers.GenerationConfig.from_dict(read_json(path))
    settings = {
        key: value for part in reversed(config_parts(source.config)) for key, value in part.items() if value is not None
    }
    return transformers.GenerationConfig.from_model_config(settings)
