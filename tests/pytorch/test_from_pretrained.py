"""Loading and saving packed models. The folders in other writers' layouts are put together here, tensor by tensor."""

import copy
import json
import pickle

import pytest

import mixprec as mxp
from reference import block_formats
from support.packed_models import (
    CONFIGS,
    SCHEMES,
    TOKENS,
    layer_matrices,
    logits_of,
    rounded,
    tiny_model,
    transformers,
    twin_of,
    weight_at,
)
from support.torch_tools import NEEDS_CUDA, assert_same, distance, mxt, no_waiting, torch

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings(
    r"ignore:::(transformers|accelerate|compressed_tensors|torch|copyreg)", "ignore:.*holds nvfp4 experts"
)


def edit_config(folder, encoding="utf-8", **settings):
    config = json.loads((folder / "config.json").read_bytes()) | settings
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding, newline="\r\n")


def is_packed(model, name):
    return isinstance(model.get_submodule(name.rpartition(".")[0]), mxt.PackedLayer)


def modelopt_folder(folder, model, is_quantized=lambda name: True):
    """nvfp4, with a tensor scale for each matrix of the file. Returns the plain model with the same values."""
    model.save_pretrained(folder)
    plain, stored = safetensors.load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        stored[name] = weight
        if weight.ndim == 2 and is_quantized(name):
            codes, scales, factor = block_formats.quantize(weight.float().numpy(), "nvfp4")
            stored[name], stored[f"{name}_scale_2"] = torch.from_numpy(codes), torch.tensor(float(factor))
            stored[f"{name}_scale"] = torch.from_numpy(scales.view("u1")).view(torch.float8_e4m3fn)
            stored[name.replace("weight", "input_scale")] = torch.tensor(0.5)
            plain[name] = rounded(weight, "nvfp4").to(weight.dtype)
    safetensors.save_file(plain, folder / "model.safetensors", {"format": "pt"})
    twin = copy.deepcopy(type(model).from_pretrained(folder, experts_implementation="eager", use_kernels=False))
    safetensors.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    return twin


def in_layers(name):
    return ".0." in name and not name.endswith("gate.weight")


@pytest.mark.parametrize(
    ("kind", "scheme", "block"),
    [
        *((kind, scheme, None) for kind in CONFIGS for scheme in SCHEMES),
        *((kind, "e4m3", block) for kind in ("gpt2", "mixtral") for block in [(1, -1), (-1, -1), (48, 32)]),
        ("mixtral", "nvfp4", (16, 16)),
        ("gpt_oss", "int8", (-1, -1)),
    ],
    ids=str,
)
def test_a_saved_model_comes_back_packed_with_the_same_values(kind, scheme, block, tmp_path):
    model = tiny_model(kind)
    twin, names = twin_of(model, scheme, block), layer_matrices(model)
    mxt.quantize_weights(model, scheme, block=block).save_pretrained(tmp_path / "first", max_shard_size="40KB")
    loaded, report = mxt.from_pretrained(tmp_path / "first", output_loading_info=True)
    assert not any(report.values())
    assert all(is_packed(loaded, name) for name in names)
    assert_same([weight_at(loaded, name).clone() for name in names], [weight_at(twin, name).data for name in names])
    assert distance(logits_of(loaded), logits_of(twin)) < 1e-5

    for _ in range(2):  # A save must leave the model ready for the next.
        loaded.save_pretrained(tmp_path / "second")
    assert_same(mxt.from_pretrained(tmp_path / "second").state_dict(), loaded.state_dict())
    twin.save_pretrained(tmp_path / "plain")
    assert mxp.load(tmp_path / "second").keys() == mxp.load(tmp_path / "plain").keys()


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_transformers_itself_reads_saved_fp8(kind, tmp_path):
    """It would misread the short blocks of 128 that the model holds."""
    pytest.importorskip("accelerate")
    model = tiny_model(kind, torch.bfloat16, intermediate_size=192)
    twin = twin_of(model, "e4m3")
    mxt.quantize_weights(model).save_pretrained(tmp_path)
    options = transformers.FineGrainedFP8Config(dequantize=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=options, use_kernels=False)
    torch.testing.assert_close(loaded.state_dict(), twin.state_dict(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES[1:])
def test_compressed_tensors_reads_the_other_formats(scheme, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = tiny_model("llama", torch.bfloat16, hidden_size=128, intermediate_size=128)
    twin = twin_of(model, scheme)
    mxt.quantize_weights(model, scheme).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)
    assert distance(logits_of(loaded), logits_of(twin)) < 0.02


def test_experts_with_their_own_tensor_scales_stay_packed(tmp_path):
    twin = modelopt_folder(tmp_path / "first", tiny_model("mixtral"), in_layers)
    with pytest.warns(UserWarning, match="transformers' own from_pretrained drops"):
        mxt.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    twin(TOKENS, labels=TOKENS).loss.backward()
    for folder in ("first", "second"):
        model = mxt.from_pretrained(tmp_path / folder)
        for name in layer_matrices(twin):
            assert is_packed(model, name)
            assert distance(weight_at(model, name), weight_at(twin, name)) < 2e-7  # A saved factor is inverted.
        assert distance(logits_of(model), logits_of(twin)) < 1e-5
        model(TOKENS, labels=TOKENS).loss.backward()
        assert distance(*(each.get_input_embeddings().weight.grad for each in (model, twin))) < 1e-5


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_CUDA)])
def test_a_folder_loads_straight_onto_a_gpu(device, tmp_path):
    pytest.importorskip("accelerate")
    twin = modelopt_folder(tmp_path, tiny_model("mixtral"), in_layers)
    model = mxt.from_pretrained(tmp_path, device_map=device, dtype=torch.bfloat16)
    assert all(each.is_cuda for each in model.parameters())
    routes, shares = torch.tensor([[0, 3], [2, 0], [3, 1]]), torch.rand(3, 2)
    arguments = torch.randn(3, 64).bfloat16().to(device), routes.to(device), shares.to(device)
    with torch.no_grad(), no_waiting():
        result = model.model.layers[0].mlp.experts(*arguments)
    assert distance(result, twin.model.layers[0].mlp.experts(arguments[0].float().cpu(), routes, shares)) < 0.02
    model.save_pretrained(tmp_path / "again")
    assert distance(logits_of(mxt.from_pretrained(tmp_path / "again", dtype=torch.float32)), logits_of(twin)) < 0.02


@pytest.mark.parametrize("second", [pytest.param(each, marks=NEEDS_CUDA) for each in (1, "cpu")])
def test_a_device_map_spreads_packed_layers(second, tmp_path):
    pytest.importorskip("accelerate")
    if second == 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = mxt.quantize_weights(tiny_model("mixtral", torch.bfloat16), "mxfp4")
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], 0)
    spread = mxt.from_pretrained(tmp_path, device_map=places | {"model.layers": second})
    assert distance(logits_of(spread), logits_of(model)) < 0.02
    with pytest.raises(ValueError, match="device_map puts layers on the disk"):
        mxt.from_pretrained(tmp_path, device_map=places | {"model.layers": "disk"})


def test_llama_4s_experts_load_from_a_layer_each(tmp_path):
    settings = {**CONFIGS["mixtral"], "head_dim": 32, "intermediate_size_mlp": 64, "num_experts_per_tok": 1}
    model = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**settings)).eval()
    block = model.model.layers[0].feed_forward
    block.experts = transformers.quantizers.base.SequentialLlama4TextExperts(model.config)
    mxt.quantize_weights(model, "int8").save_pretrained(tmp_path)
    assert_same(logits_of(mxt.from_pretrained(tmp_path)), logits_of(model))


def test_weights_that_files_join_are_saved_apart_if_their_tensor_scales_differ(tmp_path):
    model, loading = mxt.quantize_weights(tiny_model("llama"), "nvfp4"), transformers.core_model_loading
    fused = loading.WeightConverter("gate_up.weight", ["gate_proj.weight", "up_proj.weight"], [loading.Chunk(0)])
    model.hf_quantizer = type(model.hf_quantizer)([fused])
    model.save_pretrained(tmp_path)
    assert_same(mxt.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_weights_that_no_packed_layer_holds_are_dequantised(tmp_path):
    """The embedding and the router have no packed form, and one expert's matrix is not quantised."""
    twin = modelopt_folder(tmp_path, tiny_model("mixtral"), lambda name: "experts.2.w1" not in name)
    with pytest.warns(UserWarning, match=r"could not stay packed.*experts\.gate_up_proj") as caught:
        model = mxt.from_pretrained(tmp_path)
    assert caught[0].filename == __file__
    assert is_packed(model, "lm_head.weight")
    assert distance(logits_of(model), logits_of(twin)) < 1e-5


@pytest.fixture
def folder(tmp_path):
    model = mxt.quantize_weights(tiny_model("llama", torch.bfloat16), "int8")
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(tmp_path)
    return tmp_path


def test_the_options_of_transformers_take_effect(folder):
    model = mxt.from_pretrained(str(folder))
    assert (model.dtype, model.name_or_path, model.training) == (torch.bfloat16, str(folder), False)
    assert model.generation_config.repetition_penalty == 1.5
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(logits_of(pickle.loads(pickle.dumps(model))), logits_of(model))
    with torch.inference_mode():
        model = mxt.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", use_cache=False)
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.float32, "eager", False)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.half().model.layers[0].mlp.up_proj.weight.dtype == torch.float16

    body = mxt.from_pretrained(folder, model_class=transformers.AutoModel)
    assert is_packed(body, "layers.0.mlp.up_proj.weight")
    kind = transformers.AutoModelForSequenceClassification
    assert mxt.from_pretrained(folder, model_class=kind, num_labels=3).score.weight.shape == (3, 64)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(folder, encoding):
    expected = logits_of(mxt.from_pretrained(folder))
    edit_config(folder, encoding, dtype=None)
    (folder / "generation_config.json").write_text('{"top_k": 3, "do_sample": true}', encoding)
    model = mxt.from_pretrained(folder)
    assert_same(logits_of(model), expected)
    assert model.generation_config.top_k == 3
    (folder / "generation_config.json").unlink()
    assert mxt.from_pretrained(folder).generation_config.eos_token_id == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"intermediate_size": 96}, r"model.safetensors: '.*down_proj.weight' has the shape \(64, 160\).*\(64, 96\)"),
        ({"quantization_config": {"quant_method": "gptq"}}, "model.safetensors: '.*weight_packed'.*'gptq'"),
        ({"quantization_config": None}, "model.safetensors: '.*weight_packed'"),
        ({"num_hidden_layers": 2}, "holds no weight for 'model.layers.1.self_attn.q_proj.weight'"),
        ({"architectures": None}, "config.json gives no architectures; pass model_class"),
    ],
)
def test_a_config_that_does_not_fit_gets_one_line(folder, settings, message):
    edit_config(folder, **settings)
    with pytest.raises(ValueError, match=f"^.*{message}.*$"):
        mxt.from_pretrained(folder)


def test_other_mistakes_are_named(folder):
    with pytest.raises(FileNotFoundError, match=r"not a folder with a config\.json"):
        mxt.from_pretrained(folder / "missing")
    with pytest.raises(TypeError, match="variant is not supported"):
        mxt.from_pretrained(folder, variant="fp16")
    tensors = safetensors.load_file(folder / "model.safetensors")
    del tensors["model.layers.0.mlp.up_proj.weight_scale"]
    safetensors.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"up_proj\.weight_scale', with its scales, is missing"):
        mxt.from_pretrained(folder)
    plain = tiny_model("llama")
    plain.save_pretrained(folder)
    with pytest.raises(ValueError, match="holds no quantised weight"):
        mxt.from_pretrained(folder)
    mxt.quantize_weights(plain.model.layers, "int8")
    plain.save_pretrained(folder)
    with pytest.raises(ValueError, match="quantize_weights had got only a part"):
        mxt.from_pretrained(folder)


def test_a_model_that_could_not_be_saved_is_not_quantised(monkeypatch):
    model = tiny_model("llama")
    model.hf_quantizer = object()
    with pytest.raises(ValueError, match="loaded through transformers' object"):
        mxt.quantize_weights(model)
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"needs transformers 5\..*has 4\.57\.1"):
        mxt.quantize_weights(model)
    assert not is_packed(model, "model.layers.0.mlp.up_proj.weight")


def test_saving_does_not_mark_a_model_that_shares_the_config(tmp_path):
    plain = tiny_model("llama")
    mxt.quantize_weights(type(plain)(plain.config)).save_pretrained(tmp_path)
    assert not hasattr(plain.config, "quantization_config")
