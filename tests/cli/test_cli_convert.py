"""`mixprec quantize` and `mixprec dequantize`: what they write, and how they fail."""

import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import mixprec as mxp
from support.cli_tools import BF16, E4M3, error_of, json_of, read_tensors, snapshot, text_of, through_fp8, write_model

Q, UP = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.up_proj.weight"
EMBED = "model.embed_tokens.weight"
FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [32, 32]}


@pytest.fixture
def shards(rng):
    def normal(*shape, dtype=BF16):
        return rng.standard_normal(shape).astype(dtype)

    return [
        {EMBED: normal(256, 128), Q: normal(128, 128), "model.layers.0.input_layernorm.weight": normal(128)},
        {UP: normal(192, 128, dtype=np.float16), "lm_head.weight": normal(256, 128), "ids": np.arange(4)},
    ]


@pytest.fixture
def model(tmp_path, shards):
    return write_model(tmp_path / "model", shards, torch_dtype="bfloat16", note="naïve")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def fails(tmp_path):
    """The message of a command that must fail and change nothing."""

    def message(*arguments):
        before = snapshot(tmp_path)
        error = error_of(*arguments)
        assert snapshot(tmp_path) == before
        return error

    return message


def read_json(path):
    return json.loads(path.read_text())


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def test_a_sharded_model_goes_there_and_back(model, out, tmp_path):
    before, original, back = snapshot(model), read_tensors(model), tmp_path / "back"
    facts = json_of("quantize", model, out)
    assert (facts["converted"], facts["block"], facts["block_limited_by"]) == ([Q, UP], [64, 64], UP)
    stored = read_tensors(out)
    assert stored.keys() == {*original, f"{Q}_scale_inv", f"{UP}_scale_inv"}
    for name in (Q, UP):
        scales = stored[f"{name}_scale_inv"].repeat(64, 0).repeat(64, 1)
        assert stored[name].dtype == E4M3
        assert_same(stored[name].astype(np.float32) * scales, through_fp8(original[name], 64))
    scheme = read_json(out / "config.json")["quantization_config"]
    assert (scheme["quant_method"], scheme["weight_block_size"]) == ("fp8", [64, 64])

    assert "Converted 1 weight to bf16 and 1 weight to fp16." in text_of("dequantize", out, back)
    restored = read_tensors(back)
    assert restored.keys() == original.keys()
    for name, tensor in original.items():
        assert_same(restored[name], through_fp8(tensor, 64).astype(tensor.dtype) if name in (Q, UP) else tensor)
    assert read_json(back / "config.json") == read_json(model / "config.json")
    for folder, tensors in [(out, stored), (back, restored)]:
        index = read_json(folder / "model.safetensors.index.json")
        assert index["metadata"] == {"total_size": sum(each.nbytes for each in tensors.values()), "total_parameters": 7}
        homes = {name: file.name for file in folder.glob("*.safetensors") for name in read_tensors(file)}
        assert index["weight_map"] == homes
        assert folder.stat().st_mode == model.stat().st_mode
    assert snapshot(model) == before


def test_a_lone_file_keeps_its_metadata_and_records_its_block(tmp_path, out, rng):
    w = rng.standard_normal((130, 50))
    save_file({"w": w, "mask": np.float32([-np.inf])}, tmp_path / "file", {"author": "me"})
    assert "pass a --block" in error_of("quantize", tmp_path / "file", out)
    assert "blocks of 48x48" in text_of("quantize", tmp_path / "file", out, "--block", "48")
    assert_same(mxp.load(out)["w"].dequantize(), through_fp8(w, 48))
    text_of("dequantize", out, tmp_path / "back")
    assert_same(read_tensors(tmp_path / "back")["w"], through_fp8(w, 48).astype(np.float64))
    assert safe_open(tmp_path / "back", "numpy").metadata()["author"] == "me"


def test_a_training_checkpoint_keeps_its_nesting_and_its_optimiser(tmp_path, out, rng):
    w = rng.standard_normal((32, 32), np.float32)
    mxp.save(tmp_path / "run", {"model": [w], "optimizer": {0: w}, "step": 5, "loss": np.float32(2)})
    text_of("quantize", tmp_path / "run", out)
    text_of("dequantize", out, tmp_path / "back")
    state = mxp.load(tmp_path / "back")
    np.testing.assert_equal(state, {"model": [through_fp8(w, 32)], "optimizer": {0: w}, "step": 5, "loss": 2})
    assert type(state["loss"]) is np.float32


@pytest.mark.parametrize("update", ["master", "kahan"])
def test_our_optimiser_is_kept_under_any_key(tmp_path, out, rng, update):
    params = [rng.standard_normal((32, 32)).astype(BF16)]
    saved = mxp.AdamW(params, update=update).state_dict()
    mxp.save(tmp_path / "run", {"params": params, "adam": saved})
    assert json_of("quantize", tmp_path / "run", out)["converted"] == ["params.0"]
    np.testing.assert_equal(mxp.load(out)["adam"], saved)


def test_converting_twice_gives_the_same_files(model, tmp_path):
    for name in ("a", "b"):
        text_of("quantize", model, tmp_path / name)
    assert [
        file.name
        for file in (tmp_path / "a").iterdir()
        if file.read_bytes() != (tmp_path / "b" / file.name).read_bytes()
    ] == []


@pytest.mark.parametrize(("rows", "block", "converted"), [(256, 128, [Q, UP]), (96, 32, [Q, UP]), (100, 128, [Q])])
def test_the_default_block_divides_every_converted_weight(tmp_path, out, rows, block, converted):
    shapes = {Q: (128, 128), UP: (rows, 128), EMBED: (160, 128)}
    model = write_model(tmp_path / "model", [{name: np.ones(shape, BF16) for name, shape in shapes.items()}])
    facts = json_of("quantize", model, out)
    assert (facts["block"], sorted(facts["converted"])) == ([block, block], converted)


@pytest.mark.parametrize("pattern", [UP, "up_proj", "layers.1", "*.mlp.*", "up_*", "*up*", "layers.[1-9]", "mlp, ids"])
def test_skip(model, out, pattern):
    facts = json_of("quantize", model, out, "--skip", pattern)
    assert (facts["converted"], facts["block"]) == ([Q], [128, 128])
    assert UP.removesuffix(".weight") in facts["quantization_config"]["modules_to_not_convert"]


def test_a_numbered_projector_is_not_taken_for_a_layer(tmp_path, out):
    model = write_model(tmp_path / "model", [dict.fromkeys([Q, "projector.0.weight"], np.ones((32, 32), BF16))])
    assert json_of("quantize", model, out)["converted"] == [Q]


def test_other_files_are_copied_but_not_other_copies_of_the_weights(model, out, tmp_path):
    wanted = ["2_Dense/model.safetensors", "README.md", "sparse_linear.pt", "tokenizer.model", "training_args.bin"]
    unwanted = ["consolidated.safetensors", "model.onnx", "onnx/a", "original/a.pth", "pytorch_model.bin.index.json"]
    for name in [*wanted, *unwanted, "pytorch_model-00001-of-00002.bin", ".git/HEAD"]:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    cached = tmp_path / "cached"
    shutil.copytree(model, cached, copy_function=os.symlink)
    facts = json_of("quantize", cached, out)
    assert (facts["copied"], len(facts["left_out"])) == (wanted, 6)
    assert [(out / name).read_text() for name in wanted] == wanted
    assert len([path for path in out.rglob("*") if path.is_file() and not path.is_symlink()]) == len(wanted) + 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_as_windows_saves_them(model, out, encoding):
    for path in model.glob("*.json"):
        path.write_text(json.dumps(read_json(path), indent=1, ensure_ascii=False), encoding, newline="\r\n")
    text_of("quantize", model, out)
    assert read_json(out / "config.json")["note"] == "naïve"


def test_dequantizing_a_model_from_elsewhere(tmp_path, out, rng):
    codes, scales = rng.standard_normal((40, 64)).astype(E4M3), np.float32([[1, 2], [3, 0.3]])
    activation_scale = {Q.replace("weight", "activation_scale"): np.ones((), np.float32)}
    shards = [{Q: codes, **activation_scale}, {f"{Q}_scale_inv": scales}]
    model = write_model(tmp_path / "model", shards, dtype="float16", text_config={"quantization_config": FP8_CONFIG})
    values = codes.astype(np.float32) * scales.repeat(32, 0).repeat(32, 1)[:40]
    for folder, options, dtype in [(out, [], "float16"), (tmp_path / "wide", ["--dtype", "FP32"], "float32")]:
        text_of("dequantize", model, folder, *options)
        assert_same(read_tensors(folder)[Q], values.astype(dtype))
        assert list(read_json(folder / "model.safetensors.index.json")["weight_map"]) == [Q]
        assert read_json(folder / "config.json") == {"model_type": "llama", "dtype": dtype, "text_config": {}}

    save_file({Q: codes, f"{Q}_scale_inv": scales}, tmp_path / "file")
    assert error_of("dequantize", tmp_path / "file", tmp_path / "back").endswith("pass --block, such as 128\n")
    text_of("dequantize", tmp_path / "file", tmp_path / "back", "--block", "32")
    assert_same(read_tensors(tmp_path / "back")[Q], values.astype(BF16))


def test_a_block_that_contradicts_the_recorded_one(tmp_path, out, fails):
    x = np.ones((192, 192), np.float32)
    x[:96] = 128
    mxp.save(tmp_path / "file", {"w": mxp.quantize(x, block=(96, 96))})
    scheme = {"quant_method": "fp8", "weight_block_size": [96, 96]}
    model = write_model(tmp_path / "model", [read_tensors(tmp_path / "file")], quantization_config=scheme)
    for source in (tmp_path / "file", model):
        message = fails("dequantize", source, out, "--block", "128")
        assert re.search(r"--block is 128, but .* gives \(96, 96\) for 'w'; leave it out$", message)
    text_of("dequantize", model, out, "--block", "96")
    assert_same(read_tensors(out)["w"], x.astype(BF16))


def test_memory_follows_one_shard(tmp_path, out):
    weight = np.ones((1024, 1024), BF16)  # Large beside the interpreter's own buffers.
    shards = [{f"layers.{i}.{name}.weight": weight for name in "abcd"} for i in range(8)]
    model, shard_bytes = write_model(tmp_path / "model", shards), 4 * weight.nbytes
    text_of("--version")
    for arguments in [("quantize", model, out), ("dequantize", out, tmp_path / "back")]:
        tracemalloc.start()
        text_of(*arguments)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert weight.nbytes < peak < 1.6 * shard_bytes


@pytest.mark.parametrize("command", ["inspect", "quantize", "dequantize"])
def test_bad_sources(command, model, out, tmp_path, fails):
    def message(source):
        return fails(command, source, *[out] * (command != "inspect"))

    assert r"[red]no\x1b[0m does not exist" in message(tmp_path / "[red]no\x1b[0m")
    assert "holds no safetensors file" in message(tmp_path)
    assert "is not a safetensors file" in message(model / "config.json")
    shard = model / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} is truncated" in message(model)
    shard.unlink()
    assert "but it is missing" in message(model)


def test_bad_destinations_and_options(model, out, tmp_path, fails):
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    for taken in (model, tmp_path / "link", model / "config.json"):
        assert "already exists" in fails("quantize", model, taken)
    assert "make it first" in fails("quantize", model, out / "deeper")
    assert "is inside" in fails("quantize", model, model / "fp8")
    assert "'up_prj' matches no tensor" in fails("quantize", model, out, "--skip", "up_prj")
    assert "--skip is empty" in fails("quantize", model, out, "--skip", "")
    assert "no weight to convert" in fails("quantize", model, out, "--skip", "*")
    assert "would misread blocks of 100" in fails("quantize", model, out, "--block", "100")
    assert "--dtype is 'e4m3'" in fails("dequantize", model, out, "--dtype", "e4m3")
    (model / "vocab.json").symlink_to("gone")
    assert "vocab.json is a broken link" in fails("quantize", model, out)
    (model / "config.json").write_text('{"a": 1,}')
    assert "config.json is not valid JSON" in fails("quantize", model, out)
    (model / "config.json").unlink()
    (model / "config.json").symlink_to("gone")
    assert "config.json: No such file" in fails("quantize", model, out)


def test_the_wrong_direction(model, out, tmp_path, shards, fails):
    new = tmp_path / "new"
    assert "is not quantised" in fails("dequantize", model, new)
    text_of("quantize", model, out)
    gptq = write_model(tmp_path / "gptq", shards, quantization_config={"quant_method": "gptq"})
    for source in (out, out / "model-00001-of-00002.safetensors", gptq):
        assert "is already quantised" in fails("quantize", source, new)
    assert "by the method 'gptq'" in fails("dequantize", gptq, new)
    save_file({"w": np.ones((2, 2), E4M3), "w_scale": np.ones(1, np.float32)}, tmp_path / "other")
    assert "'w_scale_inv', are not there" in fails("dequantize", tmp_path / "other", new)


@pytest.mark.parametrize(("name", "value"), [(UP, np.nan), (UP, np.inf), ("lm_head.weight", np.nan)])
def test_a_weight_that_is_not_finite(tmp_path, shards, out, fails, name, value):
    shards[1][name][-1, -1] = value
    model = write_model(tmp_path / "model", shards)
    assert f"{name!r} holds NaN" in fails("quantize", model, out)
    text_of("quantize", model, out, "--skip", name)
    assert_same(read_tensors(out)[name], shards[1][name])


def test_a_scale_that_is_not_finite(tmp_path, out, fails):
    save_file({"w": np.ones((2, 2), E4M3), "w_scale_inv": np.array(np.nan, np.float32)}, tmp_path / "file")
    assert "'w' or its scales hold NaN" in fails("dequantize", tmp_path / "file", out)


def test_values_that_fp16_cannot_hold_are_not_clamped(tmp_path, out, fails):
    for name, value in [("largest", 65504), ("beyond", 65520)]:
        save_file({"w": np.ones((2, 2), E4M3), "w_scale_inv": np.array(value, np.float32)}, tmp_path / name)
    assert "too large for fp16" in fails("dequantize", tmp_path / "beyond", out, "--dtype", "fp16")
    text_of("dequantize", tmp_path / "largest", out, "--dtype", "fp16")
    assert_same(read_tensors(out)["w"], np.full((2, 2), 65504, np.float16))


@pytest.mark.parametrize("limit", [50_000, 200_000], ids=["in a shard", "in a copied file"])
def test_a_full_disk(model, out, fails, limit):
    (model / "tokenizer.json").write_bytes(bytes(300_000))
    text_of("--version")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        message = fails("quantize", model, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert message == f"mixprec: cannot write {out}: File too large; nothing was kept\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_after_the_shards_are_written(model, out, fails, monkeypatch, number):
    (model / "README.md").touch()
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: signal.raise_signal(number))
    before = signal.signal(number, signal.default_int_handler)  # A shell's background job ignores SIGINT.
    try:
        assert fails("quantize", model, out) == f"mixprec: stopped by {number.name}\n"
    finally:
        signal.signal(number, before)


def test_a_signal_as_the_hidden_folder_is_made_or_removed(model, out, fails, monkeypatch):
    mkdir, rmtree = Path.mkdir, shutil.rmtree
    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", lambda *arguments: (mkdir(*arguments), signal.raise_signal(signal.SIGTERM)))
        assert "stopped" in fails("quantize", model, out)
    monkeypatch.setattr(
        shutil, "rmtree", lambda path, **how: (signal.raise_signal(signal.SIGTERM), rmtree(path, **how))
    )
    assert "stopped" in fails("quantize", model, out)


def test_a_destination_that_appears_meanwhile_is_left_alone(model, out, monkeypatch):
    (model / "README.md").touch()
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: out.write_text("mine"))
    assert "made it meanwhile" in error_of("quantize", model, out)
    assert out.read_text() == "mine"


def test_a_terminal_gets_a_progress_bar(model, out):
    pytest.importorskip("typer")
    screen, terminal = pty.openpty()
    command, env = [sys.executable, "-m", "mixprec", "quantize", model, out, "--json"], {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=env) as process:
        os.close(terminal)
        assert json.load(process.stdout)["converted"] == [Q, UP]
    assert b"Quantising" in os.read(screen, 4096)
    os.close(screen)
