"""Which model folders `mixprec quantize` takes, and what it writes for each loader."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.cli_tools import BF16, E4M3, error_of, json_of, read_tensors, text_of, through_fp8, write_model

LAYER = "model.layers.0."
DEQUANTISING, IN_FP8, SERVERS = "transformers, dequantising", "transformers, in fp8", "vLLM and SGLang"
COMMON_TYPES = """
    bert deepseek_v2 deepseek_v3 gemma gemma2 gemma3 gemma3_text glm4 glm4_moe gpt_neox gpt_oss granite granitemoe
    idefics3 internvl llama llama4 llava llava_next llava_onevision mistral mistral3 mixtral mllama modernbert olmo2
    paligemma phi phi3 qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_text qwen3_moe qwen3_next
    qwen3_vl qwen3_vl_moe roberta smollm3 smolvlm t5 whisper
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def model_of(tmp_path, rng):
    """A folder with one layer. A number is a weight's rows, beside 128 columns."""

    def make(shapes, name="model", **config):
        shapes = {module: (shape, 128) if isinstance(shape, int) else shape for module, shape in shapes.items()}
        tensors = {f"{LAYER}{each}.weight": rng.standard_normal(shape).astype(BF16) for each, shape in shapes.items()}
        return write_model(tmp_path / name, [tensors], **config)

    return make


def in_fp8(folder):
    names = [name for name, tensor in read_tensors(folder).items() if tensor.dtype == E4M3]
    return {name.removeprefix(LAYER).removesuffix(".weight") for name in names}


def scheme_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_the_common_model_types_are_taken(model_of, tmp_path):
    for model_type in COMMON_TYPES.split():
        model = model_of({"o_proj": 128}, model_type, model_type=model_type)
        facts = json_of("quantize", model, tmp_path / f"{model_type}-fp8")
        assert facts["loaders"] == dict.fromkeys([DEQUANTISING, IN_FP8, SERVERS], "yes"), model_type


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "nomic_bert"}, "the model type 'nomic_bert', which"),
        ({"model_type": "mine"}, "the model type 'mine', which"),
        ({"model_type": ["llama"]}, "the model type ['llama'], which"),
        ({"model_type": "llava", "text_config": {"model_type": "gte"}}, "the model type 'gte' inside 'llava'"),
        ({"model_type": "llava", "vision_config": {"model_type": "dinov2"}}, "the model type 'dinov2' inside 'llava'"),
        ({"_class_name": "UNet2DModel"}, "no model_type in its config.json"),
        (None, "no config.json"),
    ],
)
def test_other_folders_are_converted_only_on_request(model_of, out, config, cause):
    model = model_of({"o_proj": 128})
    (model / "config.json").write_text(json.dumps(config)) if config else (model / "config.json").unlink()
    message = error_of("quantize", model, out)
    assert cause in message
    assert "--allow-unverified" in message
    assert not out.exists()
    assert "yes" not in text_of("quantize", model, out, "--allow-unverified").split()
    assert in_fp8(out) == {"o_proj"}


def test_gemma_4_is_taken_only_without_experts(model_of, out):
    model = model_of({"o_proj": 128}, model_type="gemma4_text")
    text_of("quantize", model, out)
    save_file({**read_tensors(model), f"{LAYER}router.scale": np.ones(128, BF16)}, model / "model.safetensors")
    assert "router.scale', which transformers" in error_of("quantize", model, out.with_name("again"))


def test_a_tower_need_not_be_listed(model_of, out):
    parts = {"text_config": {"model_type": "qwen2"}, "vision_config": {"model_type": "mine"}}
    text_of("quantize", model_of({"o_proj": 128}, model_type="llava", **parts), out)
    assert in_fp8(out) == {"o_proj"}


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("options", [[], ["--allow-unverified"]])
def test_an_adapter_is_refused(model_of, out, has_config, options):
    model = model_of({"v_proj.lora_A": 32, "v_proj.lora_B": (128, 32)})
    (model / "model.safetensors").rename(model / "adapter_model.safetensors")
    (model / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    if not has_config:
        (model / "config.json").unlink()
    assert "is a PEFT adapter" in error_of("quantize", model, out, *options)
    assert not out.exists()


def test_a_lone_file_follows_no_loader(tmp_path, out):
    shapes = {"q_proj.weight": (1024, 1024), "k_proj.weight": (32, 1024), "v_proj.weight": (32, 1024)}
    save_file({name: np.ones(shape, BF16) for name, shape in shapes.items()}, tmp_path / "file")
    (tmp_path / "config.json").write_text('{"model_type": "nomic_bert"}')
    facts = json_of("quantize", tmp_path / "file", out, "--skip", "v_proj")
    assert (in_fp8(out), facts["block"], facts["loaders"]) == ({"q_proj", "k_proj"}, [32, 32], None)


@pytest.mark.parametrize(
    "joined",
    [
        ["q_proj", "k_proj", "v_proj"],
        ["up_proj", "gate_proj"],
        ["q_a_proj", "kv_a_proj_with_mqa"],
        ["in_proj_qkv", "in_proj_z"],
    ],
)
def test_weights_that_servers_join_go_together(model_of, out, joined):
    modules = [f"{parent}.{leaf}" for parent in "ab" for leaf in [*joined, "out"]]
    text_of("quantize", model_of(dict.fromkeys(modules, 128)), out, "--skip", f"a.{joined[-1]}")
    kept = {f"a.{leaf}" for leaf in joined}
    assert in_fp8(out) == set(modules) - kept
    assert set(scheme_of(out)["ignored_layers"]) == {"lm_head", *(LAYER + module for module in kept)}


@pytest.mark.parametrize(
    ("shapes", "block", "kept"),
    [
        ({"in_proj_a": 32, "in_proj_b": 32, "o_proj": 128}, 128, {"in_proj_a", "in_proj_b"}),
        ({"q_a_proj": 256, "kv_a_proj_with_mqa": 576, "o_proj": 8192}, 128, {"q_a_proj", "kv_a_proj_with_mqa"}),
        ({"odd": 96, "up_proj": 2048 + 64, "o_proj": 128}, 64, {"odd"}),
        ({"q_proj": 1024, "k_proj": 64, "v_proj": 64, "o_proj": 1024}, 64, set()),
        ({"in_proj_a": 32}, 32, set()),
    ],
)
def test_the_block_shrinks_only_for_many_weights(model_of, out, shapes, block, kept):
    facts = json_of("quantize", model_of(shapes), out)
    assert (scheme_of(out)["weight_block_size"], in_fp8(out)) == ([block, block], shapes.keys() - kept)
    assert [facts["loaders"][each] for each in (DEQUANTISING, IN_FP8)] == ["yes", "yes"]
    assert facts["loaders"][SERVERS].startswith("yes" if block == 128 else "unknown")


def test_a_chosen_block_may_be_short_where_no_loader_misreads_it(model_of, out):
    written = {"q_a_proj": 256, "kv_a_proj_with_mqa": 576, "narrow": 32}
    left = {"misread": 192, "in_proj_b": 32, "in_proj_a": 32, "experts.0.up_proj": 576, "experts.1.down_proj": 128}
    model = model_of(written | left, model_type="deepseek_v3")
    report = [" ".join(line.split()) for line in text_of("quantize", model, out, "--block", "128").splitlines()]
    assert in_fp8(out) == written.keys()
    name, stored = f"{LAYER}kv_a_proj_with_mqa.weight", read_tensors(out)
    values = stored[name].astype(np.float32) * stored[f"{name}_scale_inv"].repeat(128, 0)[:576]
    np.testing.assert_array_equal(values, through_fp8(read_tensors(model)[name], 128))
    assert f"{DEQUANTISING}: no, it raises on short blocks, as in {name}" in report
    assert {f"{IN_FP8}: yes", f"{SERVERS}: yes"} < set(report)


@pytest.mark.parametrize(
    ("shapes", "takers"),
    [
        ({"gate_proj": 576, "up_proj": 576}, [IN_FP8]),
        ({"down_proj": (128, 576)}, []),
        ({"down_proj": (128, 64)}, [DEQUANTISING]),
    ],
)
def test_the_report_says_who_takes_short_blocks(model_of, out, shapes, takers):
    model = model_of(shapes)
    loaders = json_of("quantize", model, out, "--block", "128")["loaders"]
    assert [loader for loader, verdict in loaders.items() if not verdict.startswith("no, ")] == takers
    report = text_of("quantize", model, out.with_name("again"), "--block", "128")
    assert ("leave --block out" in report) == (not takers)


@pytest.mark.parametrize(
    ("stack", "path"),
    [("block_sparse_moe.input_linear", "block_sparse_moe.experts"), ("mlp.experts.fc1", "mlp.experts")],
)
def test_stacked_experts_are_listed_by_their_whole_path(model_of, out, stack, path):
    shapes = {stack: (2, 128, 128), "mixer.conv1d": (128, 1, 4), "shared_experts.down_proj": 128}
    text_of("quantize", model_of(shapes, model_type="granitemoe"), out)
    assert scheme_of(out)["ignored_layers"] == ["lm_head", LAYER + path]
    assert LAYER + path in scheme_of(out)["modules_to_not_convert"]


def test_a_type_without_fp8_layers_is_dequantised_as_it_loads(model_of, out):
    loaders = json_of("quantize", model_of({"attn.c_attn": 128}, model_type="gpt2"), out)["loaders"]
    assert scheme_of(out)["dequantize"] is True
    assert [verdict.split(",")[0] for verdict in loaders.values()] == ["yes", "no", "unknown"]
