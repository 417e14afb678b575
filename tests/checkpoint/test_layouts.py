"""Published layouts, made by their descriptions: what `load`, `inspect` and `dequantize` make of them, or refuse."""

import copy
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import mixprec as mxp
from support.cli_tools import BF16, E4M3, error_of, json_of, read_tensors, text_of, write_model
from support.layouts import COLUMNS, MODULE, ROWS, WEIGHT, compressed, examples, method

EXAMPLES = examples()
DESCRIBED = [name for name, example in EXAMPLES.items() if example.config]
OTHERS = {"model.norm.weight": np.ones(4, BF16), "model.layers.0.layer_scale": np.ones(4, BF16)}


@pytest.fixture
def folder_of(tmp_path):
    """With `is_sharded`, each tensor has a shard of its own."""

    def make(config, tensors, is_sharded=False):
        shards = [*({name: x} for name, x in tensors.items()), OTHERS] if is_sharded else [tensors | OTHERS]
        return write_model(tmp_path / "model", shards, **config)

    return make


def assert_values(actual, expected):
    """Each value is at most three roundings in float32 from the exact one."""
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(actual, expected, rtol=2**-22, atol=0)


def assert_refused(folder, *parts):
    """`load` and the command each give one line, with a file of the folder and each of the parts."""
    with pytest.raises(ValueError, match=r"\A[^\n]*\Z") as caught:
        mxp.load(folder)
    for message in (str(caught.value), error_of("dequantize", folder, folder.with_name("out"))):
        for part in (f"{folder}/", *parts):
            assert part in message
    assert not folder.with_name("out").exists()


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("layout", EXAMPLES)
def test_each_layout(folder_of, tmp_path, layout, is_sharded):
    config, tensors, values, scheme, name = EXAMPLES[layout]
    folder = folder_of(config, tensors, is_sharded)
    state = mxp.load(folder)
    for weight in (state[name], mxp.load(folder, names=[name])[name]):
        assert weight.scheme == scheme
        assert_values(weight.dequantize(), values)
    activation_scales = {key for key in tensors if "input_" in key or "act" in key}
    assert state.keys() == {name, *OTHERS, *activation_scales}

    (row,) = (row for row in json_of("inspect", folder)["tensors"] if row["quantized"])
    assert (row["name"], row["dtype"], tuple(row["shape"])) == (name, scheme, values.shape)
    assert row["amax"] == pytest.approx(np.abs(values).max())

    text_of("dequantize", folder, tmp_path / "plain", "--dtype", "fp32")
    plain = read_tensors(tmp_path / "plain")
    assert plain.keys() == {name, *OTHERS}
    assert_values(plain[name], values)
    assert json.loads((tmp_path / "plain/config.json").read_text()) == {"model_type": "llama"}
    if is_sharded:
        index = json.loads((tmp_path / "plain/model.safetensors.index.json").read_text())
        assert index["weight_map"].keys() == plain.keys()


@pytest.mark.parametrize("layout", ["CT int4", "CT nvfp4", "gpt-oss", "DeepSeek V4"])
def test_a_layout_loads_into_any_library(folder_of, library, layout):
    config, tensors, values, _, name = EXAMPLES[layout]
    weight = mxp.load(folder_of(config, tensors), like=library.put(np.ones(1, np.float32)))[name]
    assert_values(library.get(weight.dequantize()), values)


def renamed(tensors, module):
    return {name.replace(MODULE, module): x for name, x in tensors.items()}


def test_compressed_tensors_gives_each_module_its_group(folder_of):
    # A whole name comes before a pattern, and a pattern before a class.
    targets = {"CT fp8 blocks": "Linear", "CT int4": r"re:.*\.[bc]$", "CT nvfp4": "layer.c"}
    groups, tensors = {}, {}
    for (layout, target), module in zip(targets.items(), "abc", strict=True):
        config = EXAMPLES[layout].config["quantization_config"]
        groups[layout] = config["config_groups"]["group_0"] | {"targets": [target], "format": config["format"]}
        tensors |= renamed(EXAMPLES[layout].tensors, f"layer.{module}")
    state = mxp.load(folder_of(method("compressed-tensors", format="mixed-precision", config_groups=groups), tensors))
    for layout, module in zip(targets, "abc", strict=True):
        assert_values(state[f"layer.{module}.weight"].dequantize(), EXAMPLES[layout].values)


def test_modelopt_with_only_its_own_file_and_two_formats(folder_of, tmp_path):
    fp8, nvfp4 = EXAMPLES["ModelOpt fp8"], EXAMPLES["ModelOpt nvfp4"]
    cache = {"attention.k_proj.k_scale": np.ones((), np.float32)}
    folder = folder_of({}, renamed(fp8.tensors, "a") | renamed(nvfp4.tensors, "b") | cache)
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    text_of("dequantize", folder, tmp_path / "plain", "--dtype", "fp32")
    plain = read_tensors(tmp_path / "plain")
    assert plain.keys() == {"a.weight", "b.weight", *OTHERS}
    assert_values(plain["a.weight"], fp8.values)
    assert_values(plain["b.weight"], nvfp4.values)
    assert not (tmp_path / "plain/hf_quant_config.json").exists()


def test_one_weights_name_may_start_with_anothers(folder_of):
    config, tensors, values, _, name = EXAMPLES["fp8 experts"]
    both = {key.replace(name, each): x for key, x in tensors.items() for each in ("experts.gate", "experts.gate_up")}
    state = mxp.load(folder_of(config, both))
    assert_values(state["experts.gate"].dequantize(), values)
    assert_values(state["experts.gate_up"].dequantize(), values)


@pytest.mark.parametrize(
    ("layout", "index"),
    [
        (layout, index)
        for layout in DESCRIBED
        for index, name in enumerate(EXAMPLES[layout].tensors)
        if index and not ("input_" in name or "act" in name)
    ],
)
def test_a_missing_scale(folder_of, layout, index):
    config, tensors, *_ = EXAMPLES[layout]
    codes, lost = next(iter(tensors)), list(tensors)[index]
    folder = folder_of(config, {name: x for name, x in tensors.items() if name != lost})
    assert_refused(folder, repr(codes), "is missing")
    assert repr(codes) in error_of("inspect", folder)
    assert mxp.load(folder, names=list(OTHERS)).keys() == OTHERS.keys()


@pytest.mark.parametrize("layout", ["CT int4", "CT nvfp4", "gpt-oss", "DeepSeek V3", "ModelOpt fp8"])
def test_missing_codes(folder_of, layout):
    config, tensors, _, _, name = EXAMPLES[layout]
    assert_refused(folder_of(config, dict(list(tensors.items())[1:])), repr(name), "codes are missing")


@pytest.mark.parametrize("layout", EXAMPLES)
def test_a_scale_of_the_wrong_shape(folder_of, layout):
    config, tensors, *_ = EXAMPLES[layout]
    scale = list(tensors)[1]
    folder = folder_of(config, tensors | {scale: np.resize(tensors[scale], (5, 7))}, is_sharded=True)
    assert_refused(folder, "model-00002-of", repr(scale), "has shape (5, 7)", "needs")


@pytest.mark.parametrize(
    ("tensors_of", "config", "cause"),
    [
        ("CT int4", compressed("pack-quantized", 4, "int", "group", group_size=32), "needs (136, 6)"),
        ("CT int4", compressed("pack-quantized", 8, "int", "group", group_size=64), "words, of int8"),
        ("CT int8", EXAMPLES["CT fp8 tensor"].config, "is I8, but"),
        ("CT mxfp4", EXAMPLES["CT nvfp4"].config, "with its tensor scale, is missing"),
        ("CT nvfp4", EXAMPLES["CT mxfp4"].config, "with U8 scales"),
        ("CT nvfp4", EXAMPLES["ModelOpt nvfp4"].config, "gives it nvfp4, as"),
        ("ModelOpt nvfp4", EXAMPLES["CT nvfp4"].config, "gives it nvfp4, as"),
        ("ModelOpt nvfp4", method("modelopt", quant_algo="NVFP4", ignore=["*.mlp*"]), "excludes its module"),
        ("DeepSeek V3", EXAMPLES["CT fp8 blocks"].config, "weight_scale_inv' is not understood"),
        ("DeepSeek V4 expert", EXAMPLES["DeepSeek V3"].config, "is I8, but"),
        ("mxfp8", EXAMPLES["DeepSeek V3"].config, "with floating-point scales"),
        (
            "CT int8",
            {"quantization_config": EXAMPLES["CT int8"].config["quantization_config"] | {"ignore": [MODULE]}},
            "under ignore",
        ),
    ],
)
def test_a_config_that_contradicts_the_tensors(folder_of, tensors_of, config, cause):
    assert_refused(folder_of(config, EXAMPLES[tensors_of].tensors), f"'{WEIGHT}", cause)


def test_wide_weights_beside_scales(folder_of):
    config, tensors, *_ = EXAMPLES["CT int8"]
    assert_refused(folder_of(config, tensors | {WEIGHT: np.ones((ROWS, COLUMNS), BF16)}), repr(WEIGHT), "BF16 beside")


@pytest.mark.parametrize("name", ["gptq", "awq", "auto-round", "mine"])
def test_other_methods_are_refused_by_name(folder_of, name):
    words = np.ones((8, 8), np.int32)
    tensors = {f"{MODULE}.qweight": words, f"{MODULE}.qzeros": words, f"{MODULE}.scales": np.ones((1, 8), np.float16)}
    folder = folder_of(method(name, bits=4), tensors)
    assert_refused(folder, f"'{MODULE}.qweight'", "config.json", repr(name))
    assert repr(name) in error_of("inspect", folder)


@pytest.mark.parametrize("layout", ["DeepSeek V3", "CT nvfp4", "gpt-oss", "ModelOpt nvfp4"])
def test_an_unknown_method_on_familiar_tensors(folder_of, layout):
    tensors = EXAMPLES[layout].tensors
    assert_refused(
        folder_of(method("mine", weight_block_size=[128, 128]), tensors), repr(next(iter(tensors))), "'mine'"
    )


def test_modelopts_stacked_experts_are_refused(folder_of):
    _, tensors, _, _, name = EXAMPLES["fp8 experts"]
    stacked = {name: tensors[name], f"{name}_weight_scale": np.ones((), np.float32)}
    assert_refused(folder_of(EXAMPLES["ModelOpt fp8"].config, stacked), repr(name), "_weight_scale' is not understood")


def test_bitsandbytes_is_refused(folder_of):
    tensors = {WEIGHT: np.ones((64, 1), np.uint8), f"{WEIGHT}.absmax": np.ones(2, np.float32)}
    assert_refused(folder_of(method("bitsandbytes"), tensors), repr(WEIGHT), "'bitsandbytes'")


@pytest.mark.parametrize(
    ("leaf", "cause"),
    [
        ("weight_zero_point", "zero points"),
        ("weight_g_idx", "GPTQ's actorder"),
        ("pre_quant_scale", "AWQ"),
        ("weight_scale_3", "a further scale"),
    ],
)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_further_tensor_that_would_change_the_values(folder_of, leaf, cause, is_sharded):
    config, tensors, *_ = EXAMPLES["CT int4"]
    folder = folder_of(config, tensors | {f"{MODULE}.{leaf}": np.ones(COLUMNS, np.int32)}, is_sharded)
    assert_refused(folder, f"'{MODULE}.{leaf}'", cause)
    with pytest.raises(ValueError, match=cause):
        mxp.load(folder, names=[WEIGHT])


def test_zero_points_of_zero_are_dropped(folder_of, tmp_path):
    config, tensors, values, *_ = EXAMPLES["CT int8"]
    folder = folder_of(config, tensors | {f"{WEIGHT}_zero_point": np.zeros((ROWS, 1), np.int8)})
    text_of("dequantize", folder, tmp_path / "plain", "--dtype", "fp32")
    assert read_tensors(tmp_path / "plain").keys() == {WEIGHT, *OTHERS}
    assert_values(read_tensors(tmp_path / "plain")[WEIGHT], values)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"symmetric": False}, "zero points"),
        ({"num_bits": 3}, "3-bit int codes"),
        ({"strategy": "attn_head"}, "'attn_head'"),
        ({"group_size": 64.5}, "make it a positive integer"),
        ({"symmetric": "yes"}, "make it true or false"),
        ({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotations"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        ({"format": "marlin-24"}, "'marlin-24'"),
        ({"ignore": ["re:("]}, "invalid pattern"),
        ({"ignore": "lm_head"}, "make it a list"),
    ],
)
def test_settings_that_cannot_be_read(folder_of, change, cause):
    config = copy.deepcopy(EXAMPLES["CT int4"].config["quantization_config"])
    weights = config["config_groups"]["group_0"]["weights"]
    (weights if change.keys() <= weights.keys() else config).update(change)
    folder = folder_of({"quantization_config": config}, EXAMPLES["CT int4"].tensors)
    assert_refused(folder, f"'{WEIGHT}_packed'", "config.json", cause)


@pytest.mark.parametrize("layout", ["CT int4", "CT nvfp4", "CT fp8 tensor", "gpt-oss", "DeepSeek V4"])
@pytest.mark.parametrize("has_config", [False, True])
def test_codes_that_no_config_describes_come_back_only_on_request(tmp_path, layout, has_config):
    tensors, file = EXAMPLES[layout].tensors, tmp_path / "model.safetensors"
    save_file(tensors, file)
    if has_config:
        (tmp_path / "config.json").write_text("{}")
    codes = next(iter(tensors))
    for path in (file, tmp_path):
        with pytest.raises(ValueError, match=f"{codes}.*config.json.*listing them and their scales in names="):
            mxp.load(path)
        with pytest.raises(ValueError, match=codes):
            mxp.load(path, names=[EXAMPLES[layout].name])
        bare = mxp.load(path, names=tensors)
        assert {name: x.tobytes() for name, x in bare.items()} == {name: x.tobytes() for name, x in tensors.items()}


def test_what_save_was_given_as_arrays_comes_back_so(tmp_path):
    state = {"w": np.ones((2, 2), E4M3), "w_scale": np.ones(1, np.float32), "x": np.ones((2, 2), np.int8)}
    mxp.save(tmp_path / "state", state)
    (tmp_path / "config.json").write_text(json.dumps(EXAMPLES["CT int8"].config))
    np.testing.assert_equal(mxp.load(tmp_path / "state"), state)


@pytest.mark.parametrize(
    "variant",
    [
        "utf-8-sig",
        "utf-16",
        "text_config",
        "compression_config",
        "capitals",
        "nulls",
        "numbers",
        "no method",
        "no strategy",
    ],
)
def test_a_config_as_people_save_it(folder_of, variant):
    config, tensors, values, *_ = copy.deepcopy(EXAMPLES["CT int4"])
    settings = config["quantization_config"]
    weights = settings["config_groups"]["group_0"]["weights"]
    match variant:
        case "text_config":
            config = {"quantization_config": None, "text_config": config}
        case "compression_config":
            config = {variant: settings}
        case "capitals":
            settings["quant_method"] = "COMPRESSED_TENSORS"
            weights.update(type="INT", strategy="GROUP")
        case "nulls":
            settings.update(ignore=None, sparsity_config={}, transform_config={}, kv_cache_scheme=None)
            weights.update(actorder=None, block_structure=None)
        case "numbers":
            weights.update(num_bits="4", group_size=64.0)
        case "no method":
            del settings["quant_method"]
        case "no strategy":
            del weights["strategy"]
    folder = folder_of({}, tensors)
    text = json.dumps(
        {**config, "_name_or_path": "C:\\modèles", "limit": float("inf")}, indent="\t", ensure_ascii=False
    )
    (folder / "config.json").write_text(text, variant if "utf" in variant else "utf-8", newline="\r\n")
    assert_values(mxp.load(folder)[WEIGHT].dequantize(), values)


def test_a_damaged_config_matters_only_to_quantised_weights(folder_of):
    folder = folder_of({}, EXAMPLES["CT int4"].tensors)
    (folder / "config.json").write_text('{\n"quantization_config": {},\n}')
    assert_refused(folder, "config.json is not valid JSON", "line ")
    assert mxp.load(folder, names=list(OTHERS)).keys() == OTHERS.keys()
