"""Tiny transformers models of any type, with weights that block fp8 holds exactly."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

BLOCK = 32
MOST_VALUES = 20_000_000

# The heads that people load most come first.
_MAPPINGS = [
    "IMAGE_TEXT_TO_TEXT",
    "MULTIMODAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
]
# The new value of each setting whose whole name matches, if that is smaller. A head is narrower than a block.
_SIZES = {
    r".*vocab.*size.*|.*_vocab": 128,
    r"qk_head_dim": 32,
    r".*head_(dim|size)|d_kv|d_head|kv_channels": 16,
    r"(.*_)?(heads?|n_?heads?)(_.*)?": 4,
    r"(.*_)?(n|num)_(\w+_)?experts|moe_num_experts": 4,
    r".*experts_per_tok.*|moe_(top)?_?k|top_k_experts": 2,
    r"n_groups?|topk_group": 1,
    r".*(intermediate|ffn|mlp|inner|d_ff|feedforward).*(size|dim).*|d_ff|dff|d_inner|n_inner|dim_ff|.*ff_dim": 128,
    r".*(hidden|embed|embedding|model|projection|output|proj)_(size|dims?)(_\w+)?": 64,
    r"d_model|n_embd|dim|d_embed|emb_dim|codebook_dim|lru_width": 64,
    r".*lora_rank": 32,
    r"max_(\w+_)?position(s|_embeddings)|n_positions": 128,
}
# Settings that have no default, or that follow from those above. Each applies to any config that has it.
_FIXED = {"prediction_length": 8, "context_length": 8, "vocabulary_map": {"<image>": 3}, "mamba_d_head": 32}
# The same for single types.
_BY_TYPE: dict[str, dict[str, Any]] = {
    **{f"{name}_vqgan": {"base_channels": 32} for name in ("chameleon", "emu3", "janus")},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "esm": {"vocab_size": 32, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "florence_vision": {"embed_dim": [32, 64, 128, 256]},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 128},
    **{f"hunyuan_{name}": {"head_dim": 16} for name in ("v1_dense", "v1_moe", "vl_text")},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 32},
    "mimi": {"upsample_groups": 64, "num_filters": 4},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 16, "indexer_compress_ratio": 4},
    },
}
_DEPTH = r"(?!.*(dense|shared|nextn|mtp|window))(.*_)?(layers|n_layer|depth|num_blocks)"
_LAYER_KINDS = r".*layers?_(block_)?types?(_list)?|block_types"


def classes_of(model_type: str) -> list[Any]:
    """Every class that an Auto class gives for this type."""
    tables = [f"MODEL_FOR_{name}_MAPPING_NAMES" for name in _MAPPINGS] + ["MODEL_MAPPING_NAMES"]
    tables += [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_.*_NAMES", name)]
    entries = [getattr(modeling_auto, table).get(model_type, ()) for table in tables]
    names = [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)]
    classes = [getattr(transformers, name, None) for name in dict.fromkeys(names)]
    return [each for each in classes if getattr(each, "config_class", None) is transformers.CONFIG_MAPPING[model_type]]


def skeleton(kind: Any, config: Any) -> Any:
    with torch.device("meta"), no_init_weights():
        return kind._from_config(type(config).from_dict(config.to_dict()), dtype=torch.bfloat16)


def matrix_kinds(model: Any) -> set[str]:
    """The names of its matrices, without the layers' numbers."""
    names = [name for name, parameter in model.named_parameters() if parameter.ndim > 1]
    return {re.sub(r"\d+", "0", name).removeprefix(f"{model.base_model_prefix}.") for name in names}


def tiny_config(kind: Any) -> Any:
    """The smallest that has every kind of matrix that the default config has."""
    default, wanted = kind.config_class(), set()
    with contextlib.suppress(Exception):  # Some defaults are incomplete, and work only once they are shrunk.
        wanted = matrix_kinds(skeleton(kind, default))
    failures: list[Exception] = []
    for settings in _candidates(default):
        try:
            config = kind.config_class.from_dict(settings)
            model = skeleton(kind, config)
        except Exception as error:
            failures.append(error)
            continue
        if sum(each.numel() for each in model.parameters()) > MOST_VALUES:
            failures.append(ValueError("it stays too large"))
        elif lacking := wanted - matrix_kinds(model):
            failures.append(ValueError(f"the tiny model lacks {min(lacking)}"))
        else:
            return config
    raise failures[0]


def filled(kind: Any, config: Any) -> Any:
    """Each value is a signed power of two, within 2^10 of the others, and each block has its own largest."""
    model = skeleton(kind, config).to_empty(device="cpu")
    model.tie_weights()
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        if not tensor.is_floating_point():
            tensor.zero_()
            continue
        values = (torch.tensor([1, -1, 2, -2, 4, -4]) / 1024)[torch.randint(6, tensor.shape)]
        if tensor.ndim in (2, 3):
            *stack, rows, columns = tensor.shape
            grid = 2.0 ** torch.randint(8, (*stack, math.ceil(rows / BLOCK), math.ceil(columns / BLOCK)))
            values *= expanded(grid, BLOCK, tensor.shape)
        tensor.copy_(values)
    return model


def expanded(scales: Any, block: int, shape: Any) -> Any:
    return scales[..., torch.arange(shape[-2]) // block, :][..., torch.arange(shape[-1]) // block]


def _candidates(default: Any) -> Iterator[dict[str, Any]]:
    """Settings constrain each other, so later candidates leave more of them alone."""
    for left_alone in ("$^", "head_|kv", "head|kv|groups", "^(?!.*(vocab|experts|position|intermediate))"):
        for depth in (2, 4, 8, None):
            yield _shrunk(default.to_dict(), depth, left_alone)


def _shrunk(settings: dict[Any, Any], depth: int | None, left_alone: str) -> dict[str, Any]:
    result = dict(settings)
    layers = settings.get("num_hidden_layers")
    for key, value in settings.items():
        name = str(key)
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if name in _FIXED:
            result[key] = _FIXED[name]
        elif name == "per_layer_config" and depth:
            del result[key]
        elif isinstance(value, dict):
            result[key] = _shrunk(value, depth, left_alone)
        elif type(value) is int and name.endswith(("token_id", "token_index", "pad_index")):
            result[key] = min(value, 3)
        elif type(value) is int and depth and re.fullmatch(_DEPTH, name):
            result[key] = min(value, depth)
        elif type(value) is int and size and not re.search(left_alone, name):
            result[key] = min(value, size)
        elif isinstance(value, list | tuple) and depth and len(value) == layers and len(value) > depth:
            kinds = list(dict.fromkeys(value)) if re.fullmatch(_LAYER_KINDS, name) else []
            result[key] = [*kinds, *value[len(kinds) :]][:depth]
        elif isinstance(value, list | tuple) and depth and name == "depths":
            result[key] = [min(each, depth) for each in value]
    if depth and result.get("first_k_dense_replace"):
        result["first_k_dense_replace"] = 1
    return result | _BY_TYPE.get(settings.get("model_type", ""), {})
