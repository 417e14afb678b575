"""transformers, with compressed-tensors, loads what `mixprec quantize --format` writes."""

import pytest

from support.cli_tools import json_of, text_of, ulps_apart
from support.compressed import in_numpy, torch, transformers, widened

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`", "ignore::DeprecationWarning")

FORMATS = ["row-fp8", "mxfp8", "mxfp4", "nvfp4", "int8", "int4"]
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 128, "num_key_value_heads": 1}
VISION = {**SMALL, "model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
MIXTRAL = "MixtralForCausalLM", {**TEXT, "num_local_experts": 2}
MODELS = {
    "tied": ("LlamaForCausalLM", {**TEXT, "tie_word_embeddings": True}, []),
    "skipped": ("LlamaForCausalLM", TEXT, ["--skip", "down_proj,k_proj"]),
    "experts": (*MIXTRAL, []),
    "kept experts": (*MIXTRAL, ["--skip", "experts"]),
    "conv1d": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 128}, []),
    "encoder": ("BertForMaskedLM", {**SMALL, "vocab_size": 128}, []),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1, "vocab_size": 128},
        [],
    ),
    "tower": ("LlavaForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}, ["--skip", "up_proj"]),
}


@pytest.fixture
def converted(tmp_path):
    """The class, the command's verdict on transformers, and the values that mixprec gives the result."""

    def convert(case, name, dtype=torch.bfloat16):
        class_name, settings, options = MODELS[case]
        kind = getattr(transformers, class_name)
        torch.manual_seed(0)
        kind(kind.config_class(**settings)).to(dtype).save_pretrained(tmp_path / "model", max_shard_size="40KB")
        facts = json_of(
            "quantize", tmp_path / "model", tmp_path / "out", "--format", name, "--allow-unverified", *options
        )
        text_of("dequantize", tmp_path / "out", tmp_path / "back")
        verdict = facts["loaders"]["transformers, with compressed-tensors"]
        return kind, verdict, kind.from_pretrained(tmp_path / "back").state_dict()

    return convert


def distance(model, ours, dtype=torch.bfloat16):
    theirs = model.state_dict()
    return max(ulps_apart(in_numpy(theirs[key].to(dtype)), in_numpy(x.to(dtype))) for key, x in ours.items())


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *(("tied", name) for name in FORMATS),
        *(
            (case, name)
            for case in ("skipped", "conv1d", "encoder", "t5", "tower")
            for name in ("row-fp8", "nvfp4", "int4")
        ),
        *(("experts", name) for name in ("row-fp8", "mxfp4", "int8", "int4")),
        *(("kept experts", name) for name in ("row-fp8", "mxfp8")),
    ],
)
def test_transformers_gives_our_values(tmp_path, converted, case, name):
    kind, verdict, ours = converted(case, name)
    assert verdict == "yes"
    for at_load in (False, True):
        assert distance(widened(kind, tmp_path / "out", at_load), ours) <= 1


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_model_that_is_not_bf16(tmp_path, converted, name, dtype):
    kind, _, ours = converted("tied", name, getattr(torch, dtype))
    # compressed-tensors takes the MX formats and nvfp4 through bf16.
    compared = torch.float16 if dtype == "float16" and name in ("row-fp8", "int8", "int4") else torch.bfloat16
    assert distance(widened(kind, tmp_path / "out", at_load=False), ours, compared) <= 1


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *(("tied", name) for name in FORMATS),
        *((case, "nvfp4") for case in ("experts", "kept experts", "conv1d", "tower")),
        ("experts", "mxfp8"),
    ],
)
def test_from_pretrained_runs_it_packed(tmp_path, converted, case, name):
    import mixprec.torch as mxt

    kind, *_ = converted(case, name, torch.float32)
    plain, packed = kind.from_pretrained(tmp_path / "back"), mxt.from_pretrained(tmp_path / "out")
    assert sum(x.nbytes for x in packed.state_dict().values()) < sum(x.nbytes for x in plain.state_dict().values())
    with torch.no_grad():
        tokens = torch.arange(4)[None]
        torch.testing.assert_close(packed(tokens).logits, plain(tokens).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("case", "name"), [("experts", "mxfp8"), ("kept experts", "int4"), ("kept experts", "nvfp4")])
def test_the_report_says_where_transformers_raises(tmp_path, converted, case, name):
    kind, verdict, _ = converted(case, name)
    assert verdict.startswith("no, it raises")
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        kind.from_pretrained(tmp_path / "out")


def test_transformers_misreads_nvfp4_experts(tmp_path, converted):
    """When this fails, the command can stop refusing them."""
    kind, verdict, ours = converted("experts", "nvfp4")
    assert verdict.startswith("no, it drops")
    assert distance(widened(kind, tmp_path / "out", at_load=False), ours) > 128
