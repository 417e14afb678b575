"""transformers loads what `mixprec quantize` writes, for models of several kinds."""

import pytest

from cli_tools import json_of, text_of, through_fp8

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("accelerate")

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 128, "num_key_value_heads": 2}
EXPERTS = {**TEXT, "num_experts": 32, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
VISION = {**SMALL, "model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
T5 = {"d_model": 64, "d_ff": 96, "d_kv": 2, "num_heads": 32, "num_layers": 1, "vocab_size": 128}
# The class, its settings, options of the command, and how many weights are converted.
MODELS = {
    "tied": ("LlamaForCausalLM", {**TEXT, "tie_word_embeddings": True}, [], 7),
    "skipped": ("LlamaForCausalLM", TEXT, ["--skip", "down_proj"], 6),
    "experts": ("Qwen2MoeForCausalLM", EXPERTS, [], 4 + 3 + 3 * 32),
    "one expert skipped": ("MixtralForCausalLM", {**TEXT, "num_local_experts": 2}, ["--skip", "experts.1.w2"], 4),
    "fused experts": ("MixtralForCausalLM", {**TEXT, "num_local_experts": 32}, [], 4),
    "renamed experts": ("GraniteMoeForCausalLM", {**TEXT, "num_local_experts": 2}, [], 4),
    "conv1d": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 128}, [], 4),
    "encoder": ("BertForMaskedLM", {**SMALL, "vocab_size": 128}, [], 6),
    "encoder and decoder": ("T5ForConditionalGeneration", T5, [], 14),
    "vision tower": ("LlavaForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}, [], 7),
}


def load(kind, folder):
    model, problems = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(problems.values())
    return model


@pytest.mark.parametrize("case", MODELS)
def test_transformers_loads_the_result(tmp_path, monkeypatch, case):
    name, settings, options, count = MODELS[case]
    kind, fp8 = getattr(transformers, name), tmp_path / "fp8"
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings))
    model.save_pretrained(tmp_path / "model", max_shard_size="200KB", save_original_format=case != "fused experts")
    facts = json_of("quantize", tmp_path / "model", fp8, *options)
    assert len(facts["converted"]) == count
    text_of("dequantize", fp8, tmp_path / "back")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loaded, back, changed = load(kind, fp8).state_dict(), load(kind, tmp_path / "back").state_dict(), set()
    for key, original in model.state_dict().items():
        assert torch.equal(loaded[key], back[key])
        if not torch.equal(loaded[key], original):
            changed.add(key)
            expected = through_fp8(original.flatten(0, -2).numpy(), facts["block"][0])
            assert torch.equal(loaded[key], torch.from_numpy(expected).view_as(original))
    assert changed

    # As on a GPU, where the layers stay in fp8: exactly those that were converted must be replaced and filled.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
    state = load(kind, fp8).state_dict()
    in_fp8 = {key for key, tensor in state.items() if tensor.dtype == torch.float8_e4m3fn}
    assert in_fp8 == (set() if case == "conv1d" else changed)
    assert case != "conv1d" or all(torch.equal(state[key], loaded[key]) for key in changed)
