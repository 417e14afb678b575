"""What is written for a model's quantised weights comes back with the same values."""

import json

import pytest
from safetensors.numpy import save_file

import mixprec as mxp
from mixprec._checkpoint.layouts.storing import Storage, kind_of
from mixprec._checkpoint.source import open_source
from support.checks import assert_same_bits

KINDS = [
    *(("e4m3", block) for block in (None, (1, -1), (1, 32), (32, 32), (16, 32))),
    ("e5m2", (1, -1)),
    *((scheme, None) for scheme in ("mxfp8", "mxfp4", "nvfp4", "int8", "int4")),
    ("nvfp4", (16, 16)),
    ("int8", (1, 32)),
    ("int4", (1, -1)),
]


def stored(folder, weights):
    storage = Storage({name: kind_of(weight) for name, weight in weights.items()}, ["lm_head"])
    tensors = {key: part for name, weight in weights.items() for key, part in storage.tensors(name, weight).items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": storage.config}))
    loaded = mxp.load(folder)
    assert loaded.keys() == weights.keys()
    with open_source(folder) as source:
        described = source.weights()
    for name, weight in weights.items():
        assert (loaded[name].scheme, described[name].shape) == (weight.scheme, weight.shape)
        assert_same_bits(loaded[name].dequantize(), weight.dequantize())
        assert_same_bits(described[name].assemble(tensors).dequantize(), weight.dequantize())
    return storage.config


@pytest.mark.parametrize("shape", [(40, 96), (3, 24, 70)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("scheme", "block"), KINDS, ids=str)
def test_each_format(tmp_path, rng, scheme, block, shape, is_transposed):
    weight = mxp.quantize(rng.standard_normal(shape), scheme, block=block)
    stored(tmp_path, {"layers.0.proj.weight": weight.mT if is_transposed else weight})


def test_every_format_in_one_folder(tmp_path, rng):
    x = rng.standard_normal((64, 128))
    weights = {f"{i}.proj.weight": mxp.quantize(x, scheme, block=block) for i, (scheme, block) in enumerate(KINDS)}
    assert stored(tmp_path, weights)["format"] == "mixed-precision"


def test_an_odd_row_of_int4_keeps_its_length_and_one_of_fp4_is_refused(tmp_path, rng):
    stored(tmp_path, {"a.weight": mxp.quantize(rng.standard_normal((4, 13)), "int4")})
    with pytest.raises(ValueError, match="weight' has 13 inputs"):
        stored(tmp_path, {"a.weight": mxp.quantize(rng.standard_normal((4, 13)), "mxfp4")})


def test_gpt_oss_keeps_its_layout(tmp_path, rng):
    weight = mxp.quantize(rng.standard_normal((2, 8, 96)), "mxfp4").mT
    assert stored(tmp_path, {"model.layers.0.mlp.experts.down_proj": weight})["quant_method"] == "mxfp4"
