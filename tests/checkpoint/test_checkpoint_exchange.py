"""Our files in PyTorch, and PyTorch's files and model folders here."""

import json
import re

import numpy as np
import pytest

import mixprec as mxp
from support import backends
from support.checks import assert_same_bits, normal

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")

INDEX = "model.safetensors.index.json"
FIRST, SECOND, THIRD = (f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3))
CONFIG = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def spread(scale, shape, block):
    if block is None:
        return scale.float()
    rows, columns = (length if side == -1 else side for length, side in zip(shape, block, strict=True))
    return scale.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


@pytest.fixture
def tensors(rng):
    """A 200x300 weight in 128x128 blocks, quantised by PyTorch alone."""
    w = torch.from_numpy(normal(rng, (200, 300), spread=3))
    scale = torch.nn.functional.pad(w, (0, 84, 0, 56)).abs().reshape(2, 128, 3, 128).amax((1, 3)) / 448
    codes = (w / spread(scale, w.shape, (128, 128))).to(torch.float8_e4m3fn)
    return {"proj.weight": codes, "proj.weight_scale_inv": scale, "norm.weight": torch.ones(3, dtype=torch.bfloat16)}


@pytest.fixture
def values(tensors):
    return (tensors["proj.weight"].float() * spread(tensors["proj.weight_scale_inv"], (200, 300), (128, 128))).numpy()


@pytest.fixture
def folder(tmp_path, tensors):
    """Each tensor in a shard of its own."""
    folder = tmp_path / "model"
    folder.mkdir()
    weight_map = dict(zip(tensors, (FIRST, SECOND, THIRD), strict=True))
    for name, file in weight_map.items():
        safetensors_torch.save_file({name: tensors[name]}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))
    return folder


@pytest.fixture
def file(tmp_path, tensors):
    safetensors_torch.save_file(tensors, tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


def refused(error, file, cause):
    return pytest.raises(error, match=f"^load: {re.escape(str(file))}.*{cause}")


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
@pytest.mark.parametrize("block", [None, (1, 128), (128, 128), (1, -1)], ids=str)
def test_pytorch_dequantises_our_file_to_our_values(tmp_path, rng, fmt, block):
    q, bias = mxp.quantize(normal(rng, (200, 300), spread=3), fmt, block=block), normal(rng, 5, "bf16")
    mxp.save(tmp_path / "w", {"w": q, "t": q.T, "bias": bias})
    theirs = safetensors_torch.load_file(tmp_path / "w")
    assert sorted(theirs) == ["bias", "t", "t_scale_inv", "w", "w_scale_inv"]
    assert_same_bits(backends.Torch().get(theirs["bias"]), bias)
    for name, ours in {"w": q, "t": q.T}.items():
        values = theirs[name].float() * spread(theirs[f"{name}_scale_inv"], ours.shape, ours.block)
        assert_same_bits(values.numpy(), ours.dequantize())


def test_a_pytorch_folder_goes_into_matmul(library, folder, values, rng):
    x = mxp.quantize(library.put(normal(rng, (5, 300))), block=(1, 128))
    state = mxp.load(folder, like=x)
    assert list(state) == ["proj.weight", "norm.weight"]
    assert_same_bits(library.get(state["proj.weight"].dequantize()), values)
    product = library.get(mxp.matmul(x, state["proj.weight"].T, out_dtype="fp32"))
    a = library.get(x.dequantize()).astype(np.float64)
    assert (abs(product - a @ values.T) <= 2**-10 * (abs(a) @ abs(values.T))).all()


def test_pytorch_training_resumes_bit_for_bit(tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return model, torch.optim.AdamW(model.parameters())

    def train(model, optimiser):
        for _ in range(2):
            optimiser.zero_grad()
            model(torch.randn(8, 4)).square().sum().backward()
            optimiser.step()

    model, optimiser = start(0)
    train(model, optimiser)
    state = {"model": model.state_dict(keep_vars=True), "adam": optimiser.state_dict(), "rng": torch.get_rng_state()}
    mxp.save(tmp_path / "run", state)
    train(model, optimiser)

    resumed, resumed_optimiser = start(1)
    state = mxp.load(tmp_path / "run", like=torch.empty(0))
    resumed.load_state_dict(state["model"])
    resumed_optimiser.load_state_dict(state["adam"])
    torch.set_rng_state(state["rng"])
    train(resumed, resumed_optimiser)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert resumed_optimiser.state_dict()["param_groups"] == optimiser.state_dict()["param_groups"]


def test_the_block_comes_from_the_metadata_then_the_config_and_no_argument_contradicts_them(file):
    # All three blocks give these 2x3 scales.
    config = {"quantization_config": {"weight_block_size": [100, 100]}}
    for content in (config, {"text_config": config}):
        (file.parent / "config.json").write_text(json.dumps(content))
        assert [mxp.load(path)["proj.weight"].block for path in (file, file.parent)] == [(100, 100)] * 2
    with refused(ValueError, file, r"block is \(128, 128\), but .*config.json gives \(100, 100\)"):
        mxp.load(file, block=(128, 128))
    (file.parent / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": [32, 32]}}))
    mxp.save(file, mxp.load(file, block=(128, 128)))  # Blocks of 32 cannot have given these scales.
    (file.parent / "config.json").write_text(json.dumps(config))
    assert [mxp.load(file, block=block)["proj.weight"].block for block in (None, [128, 128])] == [(128, 128)] * 2
    with refused(ValueError, file, r"block is \(110, 120\), but the file's metadata gives \(128, 128\)"):
        mxp.load(file, block=[110, 120])


@pytest.mark.parametrize("config", [None, {}, {"quantization_config": {"weight_block_size": None}}])
def test_the_block_is_never_guessed(file, config):
    if config is not None:
        (file.parent / "config.json").write_text(json.dumps(config))
    with refused(ValueError, file, r"block size of 'proj.weight' .* is unknown, since .*config.json .*pass block="):
        mxp.load(file)
    assert list(mxp.load(file, names=["norm.weight"])) == ["norm.weight"]


@pytest.mark.parametrize("block", [128, [128], [0, 128], ["128", "128"], [True, 128]], ids=str)
def test_a_malformed_block_size_matters_only_when_it_is_needed(folder, block):
    (folder / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": block}}))
    with refused(ValueError, folder / "config.json", "unknown block size"):
        mxp.load(folder)
    assert mxp.load(folder, block=(128, 128))["proj.weight"].block == (128, 128)


def test_a_block_with_nothing_to_apply_to_is_refused(folder):
    with pytest.raises(ValueError, match=f"block is .*{THIRD} holds no scales"):
        mxp.load(folder / THIRD, block=(128, 128))
    assert list(mxp.load(folder, names=["norm.weight"], block=(128, 128))) == ["norm.weight"]


@pytest.mark.parametrize("shape", [(3, 2), (2, 2), (6,), (1,), (1, 1)], ids=str)
def test_a_scale_of_the_wrong_shape(folder, shape):
    safetensors_torch.save_file({"proj.weight_scale_inv": torch.ones(shape)}, folder / SECOND)
    with refused(ValueError, folder / SECOND, rf"has shape {re.escape(str(shape))}.*config.json\) needs \(2, 3\)"):
        mxp.load(folder)


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_a_single_scale_needs_no_block(file, tensors, shape):
    safetensors_torch.save_file({**tensors, "proj.weight_scale_inv": torch.full(shape, 0.5)}, file)
    q = mxp.load(file)["proj.weight"]
    assert (q.block, q.scale.shape) == (None, ())
    assert_same_bits(q.dequantize(), (tensors["proj.weight"].float() / 2).numpy())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "float8_e8m0fnu"])
def test_scales_of_other_float_types_become_float32(folder, tensors, dtype):
    scale = tensors["proj.weight_scale_inv"].to(getattr(torch, dtype, None) or pytest.skip(f"no {dtype} in PyTorch"))
    safetensors_torch.save_file({"proj.weight_scale_inv": scale}, folder / SECOND)
    assert_same_bits(mxp.load(folder)["proj.weight"].scale, scale.float().numpy())


def test_integer_scales_are_refused(folder):
    safetensors_torch.save_file({"proj.weight_scale_inv": torch.ones(2, 3, dtype=torch.uint8)}, folder / SECOND)
    with refused(ValueError, folder / SECOND, "is U8, but .* floating-point scales"):
        mxp.load(folder)


def test_only_fp8_with_a_scale_is_paired(file, tensors):
    codes, scale, _ = tensors.values()
    safetensors_torch.save_file({"a": codes, "b": codes.float(), "b_scale_inv": scale}, file)
    assert {name: type(x) for name, x in mxp.load(file).items()} == dict.fromkeys(["a", "b", "b_scale_inv"], np.ndarray)


def test_a_cached_folder_of_links(folder, tmp_path, tensors, values):
    for number, link in enumerate(list(folder.iterdir())):
        link.rename(tmp_path / f"blob{number}")
        link.symlink_to(f"../blob{number}")
    assert_same_bits(mxp.load(folder)["proj.weight"].dequantize(), values)
    safetensors_torch.save_file(tensors, (folder / FIRST).resolve())
    assert_same_bits(mxp.load(folder / FIRST)["proj.weight"].dequantize(), values)


def test_shards_that_we_saved_are_merged(folder, tensors, values):
    for (name, x), file in zip(tensors.items(), (FIRST, SECOND, THIRD), strict=True):
        mxp.save(folder / file, {name: x, "step": 5})
    assert_same_bits(mxp.load(folder)["proj.weight"].dequantize(), values)
    assert mxp.load(folder, names=["step"]) == {"step": 5}
    mxp.save(folder / THIRD, {"norm.weight": np.ones(1), "step": 6})
    with refused(ValueError, folder / THIRD, "two values for the key 'step'"):
        mxp.load(folder)


def test_the_index_decides_between_two_shards(folder, tensors, values):
    safetensors_torch.save_file({**tensors, "proj.weight_scale_inv": torch.zeros(2, 3)}, folder / THIRD)
    assert_same_bits(mxp.load(folder)["proj.weight"].dequantize(), values)


def test_a_missing_shard_matters_only_when_it_is_needed(folder, values):
    (folder / THIRD).unlink()
    with refused(FileNotFoundError, folder / THIRD, f"is a shard that {INDEX} lists, but it is missing"):
        mxp.load(folder)
    assert_same_bits(mxp.load(folder, names=["proj.weight"])["proj.weight"].dequantize(), values)


def test_an_unknown_name_gets_the_nearest_from_any_shard(folder):
    with refused(ValueError, folder, "nothing named 'norm.wieght'; the nearest names are 'norm.weight'"):
        mxp.load(folder, names=["norm.wieght"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"weight_map": {"w": "../weights.safetensors"}}', "outside its folder"),
        ('{"weight_map": {"w": "FILE"}}', "outside its folder"),
        ('{"weight_map": {"w": 3}}', "no file name"),
        ('{"weight_map": []}', "has no weight_map"),
        ('{"weight_map": {"w"', "is not valid JSON"),
        ("[]", "does not hold a JSON object"),
    ],
)
def test_a_bad_index(folder, file, content, cause):
    (folder / INDEX).write_text(content.replace("FILE", str(file)))
    with refused(ValueError, folder / INDEX, cause):
        mxp.load(folder)


def test_a_shard_that_lacks_what_the_index_says(folder):
    (folder / SECOND).write_bytes((folder / THIRD).read_bytes())
    with refused(ValueError, folder / SECOND, "lacks 'proj.weight_scale_inv'"):
        mxp.load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(folder, values, encoding):
    for path in (folder / INDEX, folder / "config.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_same_bits(mxp.load(folder)["proj.weight"].dequantize(), values)


def test_folders_without_one_checkpoint(folder):
    (folder / INDEX).rename(folder / "diffusion_pytorch_model.safetensors.index.json")
    assert list(mxp.load(folder)) == ["proj.weight", "norm.weight"]
    for path in (folder / SECOND, folder / THIRD, *folder.glob("*.json")):
        path.unlink()
    with refused(FileNotFoundError, folder, f"{INDEX} is missing"):
        mxp.load(folder)
    (folder / FIRST).unlink()
    with refused(FileNotFoundError, folder, "holds no safetensors file"):
        mxp.load(folder)
    for name in ("a", "b"):
        mxp.save(folder / f"{name}.safetensors", {name: 1})
    with refused(ValueError, folder, "several checkpoints, such as a.safetensors and b.safetensors"):
        mxp.load(folder)
    mxp.save(folder / "model.safetensors", {"model": 1})
    assert mxp.load(folder) == {"model": 1}
