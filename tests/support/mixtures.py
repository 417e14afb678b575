"""Tiny mixtures of experts from transformers."""

import pytest

from support.torch_tools import torch

COMMON = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
MODELS = {
    "mixtral": {"intermediate_size": 48, "num_local_experts": 4},
    "qwen3_moe": {"moe_intermediate_size": 24, "num_experts": 8, "head_dim": 16},
    "deepseek_v3": {
        **{"moe_intermediate_size": 24, "n_routed_experts": 8, "n_group": 2, "topk_group": 1},
        **{"first_k_dense_replace": 0, "kv_lora_rank": 16, "q_lora_rank": 16},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    },
    # Its weights are transposed, and it has biases and a gate of its own.
    "gpt_oss": {"intermediate_size": 24, "num_local_experts": 4, "head_dim": 16},
}
TOKENS = (torch.arange(16)[:, None] + torch.arange(1, 13) * (1 + torch.arange(16)[:, None] % 3)) % 24


def mixture(kind, layers=1, dtype=torch.float32):
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    settings = {"vocab_size": 24, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1, "use_cache": False}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **settings, **COMMON, **MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def experts_of(model, layer=0):
    return model.model.layers[layer].mlp.experts
