"""transformers loads what `mixprec quantize` writes, for models of several kinds."""

import pytest
from safetensors.numpy import save_file

from support.cli_tools import json_of, read_tensors, text_of, through_fp8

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


def keep_fp8_layers(monkeypatch):
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)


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
    keep_fp8_layers(monkeypatch)
    state = load(kind, fp8).state_dict()
    in_fp8 = {key for key, tensor in state.items() if tensor.dtype == torch.float8_e4m3fn}
    assert in_fp8 == (set() if case == "conv1d" else changed)
    assert case != "conv1d" or all(torch.equal(state[key], loaded[key]) for key in changed)


def test_kept_weights_stay_wide_in_a_model_loaded_without_its_head(tmp_path, monkeypatch):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, tie_word_embeddings=True))
    model.save_pretrained(tmp_path / "model")
    text_of("quantize", tmp_path / "model", tmp_path / "fp8", "--skip", "down_proj")
    keep_fp8_layers(monkeypatch)
    mlp = load(transformers.AutoModel, tmp_path / "fp8").layers[0].mlp
    assert mlp.up_proj.weight.dtype == torch.float8_e4m3fn
    assert torch.equal(mlp.down_proj.weight, model.model.layers[0].mlp.down_proj.weight)


def test_short_blocks_load_where_the_report_says(tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "q_lora_rank": 128, "kv_lora_rank": 512}
    heads = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 64}
    kind = transformers.DeepseekV3ForCausalLM
    model = kind(kind.config_class(**TEXT | sizes | heads))
    model.save_pretrained(tmp_path / "model")
    loaders = json_of("quantize", tmp_path / "model", tmp_path / "fp8", "--block", "128")["loaders"]
    assert [verdict.split(",")[0] for verdict in loaders.values()] == ["no", "yes", "yes"]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        load(kind, tmp_path / "fp8")
    keep_fp8_layers(monkeypatch)
    before, after = model.model.layers[0].self_attn, load(kind, tmp_path / "fp8").model.layers[0].self_attn
    short = after.kv_a_proj_with_mqa
    values = short.weight.float() * short.weight_scale_inv.repeat_interleave(128, 0)[:576]
    assert torch.equal(values, torch.from_numpy(through_fp8(before.kv_a_proj_with_mqa.weight.detach().numpy(), 128)))
    assert after.q_b_proj.weight.shape == (192, 128)
    assert torch.equal(after.q_b_proj.weight, before.q_b_proj.weight)


@pytest.mark.full
def test_the_script_behind_the_list_sees_what_is_misread(tmp_path):
    pytest.importorskip("compressed_tensors")
    import gen_model_types as script

    for model_type, verdict in [("llama", script.IN_FP8), ("gpt2", script.ONLY_DEQUANTIZED), ("gte", script.WRONG)]:
        (tmp_path / model_type).mkdir()
        assert script.judge(model_type, tmp_path / model_type)[0] == verdict
    for model_type, verdict in [("llama", script.IN_FP8), ("gpt2", script.ONLY_DEQUANTIZED)]:
        assert script.judge(model_type, tmp_path / model_type, script.compressed_faults_of)[0] == verdict

    source, result = tmp_path / "llama/LlamaForCausalLM-published", tmp_path / "fp8"
    text_of("quantize", source, result, "--block", "32")
    tensors, name = read_tensors(result), "model.layers.1.self_attn.o_proj.weight"
    tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"][::-1].copy()
    save_file(tensors, result / "model.safetensors", {"format": "pt"})
    reference = script.load("LlamaForCausalLM", source)
    for in_fp8 in (False, True):
        assert script.fault("LlamaForCausalLM", reference, result, in_fp8) == f"{name} has wrong values"
