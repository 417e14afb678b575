"""`mixprec quantize --format`."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import mixprec as mxp
from support.checks import assert_same_bits
from support.cli_tools import BF16, error_of, json_of, read_tensors, text_of, write_model
from support.layouts import E2M1

LAYER = "model.layers.0."
TRANSFORMERS = "transformers, with compressed-tensors"
# The arguments of `quantize`, and the format's name in compressed-tensors.
FORMATS = {
    "row-fp8": ("e4m3", (1, -1), "float-quantized"),
    "mxfp8": ("mxfp8", (1, 32), "mxfp8-quantized"),
    "mxfp4": ("mxfp4", (1, 32), "mxfp4-pack-quantized"),
    "nvfp4": ("nvfp4", (1, 16), "nvfp4-pack-quantized"),
    "int8": ("int8", (1, -1), "pack-quantized"),
    "int4": ("int4", (1, 128), "pack-quantized"),
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def model_of(tmp_path, rng):
    """Each module's weight is in a shard of its own, and is twice as large as the one before."""

    def make(columns, **config):
        shards = [
            {f"{LAYER}{module}.weight": (2**index * rng.standard_normal((64, length))).astype(BF16)}
            for index, (module, length) in enumerate(columns.items())
        ]
        return write_model(tmp_path / "model", [*shards, {"lm_head.weight": np.ones((8, 128), BF16)}], **config)

    return make


@pytest.mark.parametrize("name", FORMATS)
def test_a_model_goes_there_and_back(model_of, out, tmp_path, name):
    model, (scheme, block, format_name) = model_of({"o_proj": 128, "down_proj": 256}), FORMATS[name]
    facts, original = json_of("quantize", model, out, "--format", name.upper()), read_tensors(model)
    assert (facts["format"], facts["block"], len(facts["converted"])) == (name, list(block), 2)
    assert facts["loaders"] == {TRANSFORMERS: "yes", "vLLM": "yes"}
    assert json.loads((out / "config.json").read_text())["quantization_config"]["format"] == format_name
    index, stored = json.loads((out / "model.safetensors.index.json").read_text()), read_tensors(out)
    assert index["weight_map"].keys() == stored.keys()
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in stored.values())

    text_of("dequantize", out, tmp_path / "back")
    back, loaded = read_tensors(tmp_path / "back"), mxp.load(out)
    assert back.keys() == loaded.keys() == original.keys()
    assert json.loads((tmp_path / "back/config.json").read_text()) == {"model_type": "llama"}
    for key in facts["converted"]:
        expected = mxp.quantize(original[key], scheme, block=block)
        assert_same_bits(loaded[key].dequantize(), expected.dequantize())
        assert_same_bits(back[key], expected.dequantize("bf16"))
    (shard,) = mxp.load(out / "model-00001-of-00003.safetensors").values()
    assert shard.scheme == scheme
    assert "is already quantised" in error_of("quantize", out, tmp_path / "again", "--format", name)


@pytest.mark.parametrize("name", FORMATS)
def test_a_lone_file_records_its_format_and_may_have_short_blocks(tmp_path, out, rng, name):
    w, (scheme, block, _) = rng.standard_normal((5, 77), np.float32), FORMATS[name]
    save_file({"w": w}, tmp_path / "file")
    assert f"Converted 1 weight to {scheme} " in text_of("quantize", tmp_path / "file", out, "--format", name)
    text_of("dequantize", out, tmp_path / "back")
    assert_same_bits(read_tensors(tmp_path / "back")["w"], mxp.quantize(w, scheme, block=block).dequantize())


def test_a_nested_state_beside_a_config(tmp_path, out, rng):
    w, model = rng.standard_normal((8, 128), np.float32), write_model(tmp_path / "model", [{"x": np.ones(1)}])
    mxp.save(model / "model.safetensors", {"layers": [{"proj": {"weight": w}}], "step": 3})
    text_of("quantize", model, out, "--format", "int4")
    state = mxp.load(out)
    assert state["step"] == 3
    assert_same_bits(state["layers.0.proj.weight"].dequantize(), mxp.quantize(w, "int4").dequantize())


@pytest.mark.parametrize(
    ("lengths", "group", "count"), [([256, 384], 128, 2), ([576, 1536], 64, 2), ([128, 96], 32, 2), ([128, 40], 128, 1)]
)
def test_int4_takes_the_largest_group_that_divides_the_rows(model_of, out, lengths, group, count):
    facts = json_of("quantize", model_of(dict(zip("ab", lengths, strict=True))), out, "--format", "int4")
    assert (facts["block"], len(facts["converted"])) == ([1, group], count)
    assert (facts["block_limited_by"] is None) == facts["loaders"]["vLLM"].startswith("yes") == (group == 128)
    assert read_tensors(out)[f"{LAYER}a.weight_scale"].shape == (64, lengths[0] // group)


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_a_chosen_group(model_of, out, name):
    facts = json_of("quantize", model_of({"a": 96, "b": 128}), out, "--format", name, "--block", "48")
    assert facts["kept"][f"{LAYER}b.weight"] == "rows not divisible by 48"
    assert mxp.load(out)[f"{LAYER}a.weight"].block == (1, 48)
    assert "no groups of 48" in facts["loaders"]["vLLM"]


def test_weights_that_servers_join_share_their_tensor_scale(model_of, out):
    joins = [["a.q_proj", "a.k_proj", "a.v_proj"], ["a.o_proj"], ["b.up_proj", "b.gate_proj"], ["c.q_proj"]]
    model = model_of({module: 128 for join in joins for module in join})
    text_of("quantize", model, out, "--format", "nvfp4")
    original, stored = read_tensors(model), read_tensors(out)
    for join in joins:
        names = [f"{LAYER}{module}.weight" for module in join]
        whole = np.concatenate([original[name] for name in names])
        (factor,) = {stored[f"{name}_global_scale"].item() for name in names}
        assert factor == pytest.approx(2688 / float(np.abs(whole).max()), rel=1e-6)
        pairs, scales = (np.concatenate([stored[name + end] for name in names]) for end in ("_packed", "_scale"))
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(whole.shape)
        values = E2M1[codes] * scales.astype(np.float64).repeat(16, 1) / factor
        np.testing.assert_allclose(values, mxp.quantize(whole, "nvfp4").dequantize(), rtol=1e-6)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_weight_that_is_not_finite_is_named(tmp_path, out, name, value):
    tensors = {f"{LAYER}{leaf}_proj.weight": np.ones((4, 128), BF16) for leaf in "qkv"}
    tensors[f"{LAYER}v_proj.weight"][3, 5] = value
    assert "v_proj.weight' holds NaN" in error_of(
        "quantize", write_model(tmp_path / "model", [tensors]), out, "--format", name
    )
    assert not out.exists()


def test_bad_options(model_of, out):
    model = model_of({"a": 40})
    assert "--format is 'fp4'; pass" in error_of("quantize", model, out, "--format", "fp4")
    assert "blocks of its own" in error_of("quantize", model, out, "--format", "nvfp4", "--block", "32")
    assert "blocks of its own" in error_of("quantize", model, out, "--format", "row-fp8", "--block", "32")
    assert "an even number" in error_of("quantize", model, out, "--format", "int4", "--block", "5")
    assert "rows not divisible by 32, so pass a --format" in error_of("quantize", model, out, "--format", "mxfp4")
    assert json_of("quantize", model, out, "--format", "e4m3", "--block", "8")["format"] == "block-fp8"


def test_experts_that_transformers_would_misread_are_written_only_on_request(model_of, out):
    model = model_of({"o_proj": 128, "mlp.experts.0.down_proj": 128}, model_type="qwen3_moe")
    assert "experts.0.down_proj.weight', which transformers" in error_of("quantize", model, out, "--format", "nvfp4")
    loaders = json_of("quantize", model, out, "--format", "nvfp4", "--allow-unverified")["loaders"]
    assert [verdict.split(",")[0] for verdict in loaders.values()] == ["no", "yes"]


def test_a_type_may_be_verified_in_block_fp8_alone(model_of, out):
    model = model_of({"o_proj": 128}, model_type="llama4")
    assert "in int4, so the result might" in error_of("quantize", model, out, "--format", "int4")
    text_of("quantize", model, out)
