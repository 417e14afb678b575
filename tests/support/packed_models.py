"""Tiny transformers models, and their twins that hold the reference's dequantised weights in plain layers."""

import copy

import numpy as np
import pytest

from reference import block_formats
from support.torch_tools import torch

transformers = pytest.importorskip("transformers")

SCHEMES = ["e4m3", "mxfp8", "int8", "mxfp4", "nvfp4", "int4"]
_SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = {**_SIZES, "num_key_value_heads": 1, "intermediate_size": 160}
_ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": {**_DECODER, "tie_word_embeddings": True},
    "gpt2": {**_SIZES, "n_positions": 32, "bos_token_id": 1, "eos_token_id": 2},
    "mixtral": {**_DECODER, **_ROUTED},  # Its files hold each expert apart.
    "gpt_oss": {**_DECODER, **_ROUTED, "head_dim": 32},  # Its experts have biases, and their inputs first.
}
TOKENS = torch.arange(3, 27).view(2, 12)


def tiny_model(kind, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**CONFIGS[kind], **settings}, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def rounded(weight, scheme, block=None):
    """A weight of outputs by inputs, after the reference has quantised and dequantised it."""
    x = weight.detach().float().cpu().numpy()
    if scheme != "e4m3":
        parts = block_formats.quantize(x, scheme, block)
        return torch.from_numpy(np.ascontiguousarray(block_formats.dequantize(parts, scheme, x.shape, block)))
    block = block or (128, 128)
    factors = torch.from_numpy(block_formats.spread(448 / block_formats.block_amaxes(x, block), x.shape, block))
    return (torch.from_numpy(x) * factors).to(torch.float8_e4m3fn).float() * (1 / factors)


def layer_matrices(model):
    """The names of the weights that should be packed."""
    names = [name for name, each in model.named_parameters() if each.ndim > 1 and ".0." in name]
    return [name for name in names if not name.endswith(("gate.weight", "router.weight", "bias"))]


def twin_of(model, scheme, block=None):
    twin, kind = copy.deepcopy(model), model.config.model_type
    for name in layer_matrices(twin):
        weight = twin.get_parameter(name).data
        weight = weight.mT if kind == "gpt2" or (kind == "gpt_oss" and weight.ndim == 3) else weight
        weight.copy_(rounded(weight, scheme, block))
    return twin


def weight_at(model, name):
    path, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(path), attribute)


def logits_of(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits
