"""Folders that each layout's own library wrote or reads come out of `mixprec dequantize` with that library's values."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.cli_tools import error_of, read_tensors, text_of, ulps_apart, write_model
from support.compressed import in_numpy, torch, transformers, widened
from support.layouts import examples

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`", "ignore::DeprecationWarning")

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
PRESETS = "FP8 FP8_DYNAMIC FP8_BLOCK W8A8 W8A16 W4A16 W4A8 W4AFP8 NVFP4 NVFP4A16 MXFP4 MXFP4A16 MXFP8 MXFP8A16"
MODELOPT = """
    FP8_DEFAULT FP8_PER_CHANNEL_PER_TOKEN FP8_2D_BLOCKWISE_WEIGHT_ONLY NVFP4_DEFAULT W4A16_NVFP4 MXFP8_DEFAULT
    MXFP4_DEFAULT W4A8_MXFP4_FP8 INT8_WEIGHT_ONLY MIXED
"""


def llama(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS)).to(dtype)


def dequantized(folder):
    text_of("dequantize", folder, folder.with_name("plain"))
    return read_tensors(folder.with_name("plain"))


def write_compressed(model, folder, presets):
    """As llm-compressor does it, with each scale from the least and the largest weight."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = {name: quantization.preset_name_to_scheme(name, [target]) for name, target in presets.items()}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in filter(lambda module: hasattr(module, "quantization_scheme"), model.modules()):
        w, arguments = module.weight.data, module.quantization_scheme.weights
        for name, parameter in module.named_parameters():
            if name.startswith("input") and name.endswith("scale"):
                parameter.data.fill_(1)
        factor = None
        if hasattr(module, "weight_global_scale"):
            factor = module.weight_global_scale.data = generate_gparam(w.min(), w.max())
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        blocks = w.reshape(rows, len(w) // rows, columns, -1)
        scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, factor)
        module.weight_scale.data.copy_(scale.reshape_as(module.weight_scale))
        module.weight_zero_point.data.copy_(zero_point.reshape_as(module.weight_scale))
    compressor = ModelCompressor.from_pretrained_model(model)
    with torch.compiler.set_stance("force_eager"):
        compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="40KB")
    compressor.update_config(folder)


@pytest.mark.parametrize(
    ("presets", "dtype"),
    [
        *(({name: "Linear"}, "bfloat16") for name in PRESETS.split()),
        *(({name: "Linear"}, "float16") for name in ("FP8_DYNAMIC", "W4A16")),
        (
            {"FP8_DYNAMIC": "Linear", "NVFP4A16": "re:.*(gate|up)_proj", "W4A16": "model.layers.0.mlp.down_proj"},
            "bfloat16",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_compressed_tensors(tmp_path, presets, dtype):
    model, folder = llama(getattr(torch, dtype)), tmp_path / "model"
    original = {name: x.clone() for name, x in model.state_dict().items()}
    write_compressed(model, folder, presets)
    ours, theirs = dequantized(folder), widened(type(model), folder, at_load=False).state_dict()
    assert ours.keys() == original.keys()
    for name, weight in original.items():
        assert ulps_apart(ours[name], in_numpy(theirs[name])) <= ("NVFP4" in "".join(presets))
        assert (0 < (theirs[name] - weight).norm() < 0.15 * weight.norm()) == ("_proj" in name)


@pytest.mark.parametrize(
    ("preset", "cause"), [("W4A16_ASYM", "zero points"), ("MXFP6A16", "6-bit"), ("W3A16", "3-bit")]
)
def test_what_compressed_tensors_writes_and_we_cannot_represent(tmp_path, preset, cause):
    write_compressed(llama(), tmp_path / "model", {preset: "Linear"})
    assert cause in error_of("dequantize", tmp_path / "model", tmp_path / "plain")


@pytest.mark.parametrize(("block", "scale_fmt"), [((128, 128), "float"), ((64, 64), "ue8m0"), (None, "float")], ids=str)
def test_transformers_fp8(tmp_path, monkeypatch, block, scale_fmt):
    """Its quantiser needs a GPU only to run the result, so the operation that it applies to each weight is called."""
    from safetensors.torch import save_file
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, folder = llama(), tmp_path / "model"
    model.config.quantization_config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    tensors = model.state_dict()
    tensors |= Fp8Quantize(model.config).convert({name: x for name, x in tensors.items() if ".mlp." in name})
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    ours, theirs = dequantized(folder), type(model).from_pretrained(folder).state_dict()
    assert ours.keys() == theirs.keys() < tensors.keys()
    assert [ulps_apart(ours[name], in_numpy(theirs[name])) for name in ours] == [0] * len(ours)


@pytest.mark.parametrize("layout", ["DeepSeek V4", "DeepSeek V4 expert", "mxfp8", "fp8 tensor", "fp8 experts"])
def test_transformers_reads_the_other_fp8_layouts_alike(tmp_path, layout):
    from safetensors.torch import load_file
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    config, tensors, _, _, name = examples()[layout]
    folder = write_model(tmp_path / "model", [tensors], **config)
    codes, scales = map(load_file(folder / "model.safetensors").get, list(tensors)[:2])
    ours = dequantized(folder)[name]
    if layout == "DeepSeek V4":  # transformers takes no short blocks.
        codes, scales, ours = codes[:128, :128], scales[:1, :1], ours[:128, :128]
    theirs = Fp8Dequantize(SimpleNamespace())._dequantize_one(codes, scales, torch.bfloat16)
    assert ulps_apart(ours, in_numpy(theirs)) == 0


def test_gpt_oss_in_transformers(tmp_path):
    from safetensors.torch import save_file

    torch.manual_seed(0)
    sizes = SIZES | {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}
    config = transformers.GptOssConfig(**sizes, **HEADS, num_local_experts=4, dtype="bfloat16")
    tensors, folder = transformers.GptOssForCausalLM(config).bfloat16().state_dict(), tmp_path / "model"
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(115, 130, (experts, outputs, inputs // 32), dtype=torch.uint8)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    options = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.GptOssForCausalLM.from_pretrained(folder, quantization_config=options).state_dict()
    ours = dequantized(folder)
    assert ours.keys() == theirs.keys()
    assert [ulps_apart(ours[name], in_numpy(theirs[name])) for name in ours] == [0] * len(ours)


@pytest.mark.full
@pytest.mark.skipif(not importlib.util.find_spec("modelopt"), reason="needs nvidia-modelopt")
def test_modelopt(tmp_path):
    program = Path(__file__).parents[1] / "support/modelopt_folders.py"
    subprocess.run([sys.executable, program, tmp_path, *MODELOPT.split()], check=True)
    for name in MODELOPT.split():
        text_of("dequantize", tmp_path / name, tmp_path / f"{name}-plain")
        ours, theirs = read_tensors(tmp_path / f"{name}-plain"), read_tensors(tmp_path / f"{name}.safetensors")
        assert ours.keys() == theirs.keys()
        assert max(ulps_apart(ours[key], theirs[key]) for key in ours) <= 1, name
