"""`mixprec inspect`."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import mixprec as mxp
from support.cli_tools import BF16, E4M3, error_of, json_of, text_of, through_fp8, write_model

HOSTILE = "[bold red]a[/] $\\x{$ :smile: \x1b[2J\n\u202e名"


def by_name(facts):
    return {tensor["name"]: tensor for tensor in facts["tensors"]}


@pytest.mark.parametrize(
    ("shape", "matrices"),
    [
        ((300, 1100), (1, 300, 1100)),
        ((140_000,), (1, 1, 140_000)),
        ((30, 130, 40), (30, 130, 40)),
        ((130, 20, 3, 3), (1, 130, 180)),
        ((130, 50, 4), (1, 130, 200)),
    ],
)
def test_the_losses_are_those_of_really_converting(tmp_path, rng, shape, matrices):
    x = (rng.standard_normal(matrices) * 2.0 ** rng.integers(-30, 1, matrices)).astype(np.float32)
    x[0, 0, :3] = 900, 0, 0
    save_file({"x": x.reshape(shape)}, tmp_path / "file")
    (facts,) = json_of("inspect", tmp_path / "file")["tensors"]
    assert (facts["amin"], facts["amax"], facts["nonfinite"]) == (np.abs(x[x != 0]).min(), 900, 0)
    for scheme, back in {
        "bf16": x.astype(BF16),
        "fp16": x.astype(np.float16),
        "fp8": through_fp8(x.reshape(1, -1), x.size).reshape(matrices),
        "block-fp8": np.stack([through_fp8(matrix, 128) for matrix in x]),
    }.items():
        back = back.astype(np.float64)
        error = np.linalg.norm(back - x) / np.linalg.norm(x.astype(np.float64))
        flushed = np.mean((back == 0) & (x != 0))
        assert facts["losses"][scheme] == {"error": pytest.approx(error, 1e-3), "flushed": flushed, "overflowed": 0}


@pytest.mark.parametrize("shape", [(), (300,), (40, 50), (3, 20, 40), (6, 5, 3, 3)])
@pytest.mark.parametrize("dtype", [np.float64, BF16])
def test_a_tensor_has_the_same_facts_among_others_as_alone(tmp_path, rng, shape, dtype):
    tensors = {str(e): np.array(rng.standard_normal(shape) * 2.0**e, dtype) for e in (-130, -20, 0, 15, 100)}
    tensors |= {"zeros": np.zeros(shape, dtype), "nan": np.full(shape, np.nan, dtype), "inf": tensors["0"].copy()}
    tensors["inf"].flat[0] = -np.inf
    save_file(tensors, tmp_path / "all")
    together = by_name(json_of("inspect", tmp_path / "all", "--block", "16"))
    for name, x in tensors.items():
        save_file({name: x}, tmp_path / "one")
        assert json_of("inspect", tmp_path / "one", "--block", "16")["tensors"] == [together[name]]


def test_many_small_tensors_take_few_calls(tmp_path, monkeypatch):
    pytest.importorskip("rich")
    from mixprec._cli import inspection

    save_file({str(i): np.full((2, 2), i, np.float32) for i in range(50_000)}, tmp_path / "file")
    calls, quantize = [], mxp._native.quantize
    monkeypatch.setattr(mxp._native, "quantize", lambda *arguments: calls.append(1) or quantize(*arguments))
    facts, _ = inspection.inspect(tmp_path / "file", 128, None, with_report=False)
    assert 0 < len(calls) <= 4
    x = np.arange(1, 50_000, dtype=np.float32)
    found = by_name(facts)
    assert [found[str(i)]["amax"] for i in range(1, 50_000)] == x.tolist()
    errors = [found[str(i)]["losses"]["bf16"]["error"] for i in range(1, 50_000)]
    np.testing.assert_allclose(errors, abs(x.astype(BF16).astype(np.float32) - x) / x, rtol=1e-5)


@pytest.fixture
def mixed(tmp_path, rng):
    plain = rng.standard_normal((64, 64)).astype(np.float32)
    tensors = {
        "plain": plain.astype(BF16),
        "tiny": plain * np.float32(1e-9),
        "huge": np.float32([1e30, 1, 2, 3]),
        "wider": np.float64([1e300, 1e300, 1e300, 1]),
        "broken": np.float16([np.nan, -np.inf, 2, 4]),
        "all_nan": np.float32([np.nan]),
        "zeros": np.zeros(5, np.float32),
        "scalar": np.array(1e-42, np.float32),
        "empty": np.zeros((0, 3), np.float32),
        "steps": np.arange(3),
        "mask": np.ones(3, bool),
        "codes": np.float32([0.5, 448]).astype(E4M3),
        HOSTILE: plain,
    }
    save_file(tensors, tmp_path / "mixed.safetensors")
    return tmp_path / "mixed.safetensors"


def test_every_kind_of_tensor_worst_first(mixed):
    facts = json_of("inspect", mixed)
    tensors = by_name(facts)
    assert list(tensors)[:4] == ["all_nan", "broken", "wider", "huge"]
    assert set(list(tensors)[4:6]) == {"tiny", "scalar"}
    assert set(list(tensors)[-3:]) == {name for name in tensors if tensors[name]["not_measured"]}
    assert set(list(tensors)[-3:]) == {"empty", "steps", "mask"}
    assert [tensors["broken"][key] for key in ("nonfinite", "amin", "amax")] == [0.5, 2, 4]
    assert tensors["huge"]["losses"]["fp16"] == {"error": None, "flushed": 0, "overflowed": 0.25}
    assert tensors["huge"]["losses"]["fp8"]["flushed"] == 0.75
    assert tensors["wider"]["losses"]["bf16"]["overflowed"] == 0.75
    assert tensors["tiny"]["losses"]["fp16"] == {"error": 1, "flushed": 1, "overflowed": 0}
    assert tensors["plain"]["losses"]["bf16"]["error"] == tensors["zeros"]["losses"]["fp8"]["error"] == 0
    assert (facts["with_nonfinite"], facts["schemes"]["fp16"]["overflowing"]) == (2, 2)
    ranked = [each["losses"]["bf16"]["error"] for each in json_of("inspect", mixed, "--by", "BF16")["tensors"][3:-3]]
    assert ranked == sorted(ranked, reverse=True)


def test_the_table(mixed):
    text = text_of("inspect", mixed)
    rows = {line.split()[0]: line for line in text.splitlines() if line}
    assert "fp16 overflows 25.0%, fp8 flushes 75.0%" in rows["huge"]
    assert "50.0% NaN or infinite" in rows["broken"]
    assert r"[bold red]a[/] $\x{$ :smile: \x1b[2J\n\u202e名" in text
    assert r"\u202e\u540d" in text_of("inspect", mixed, encoding="ascii")
    assert "... and 11 more" in text_of("inspect", mixed, "--top", "2")


def test_quantised_weights_are_measured_with_their_scales(tmp_path):
    codes, scales = np.full((64, 64), 2, E4M3), np.float32([[1, 2], [3, 0.25]])
    shards = [{"w": codes}, {"w_scale_inv": scales}]
    model = write_model(tmp_path / "model", shards, quantization_config={"weight_block_size": [32, 32]})
    (facts,) = json_of("inspect", model)["tensors"]
    assert (facts["quantized"], facts["amin"], facts["amax"]) == (True, 0.5, 6)
    (model / "config.json").unlink()
    assert "its block is unknown" in text_of("inspect", model)


def test_a_nested_checkpoint_and_an_empty_one(tmp_path):
    mxp.save(tmp_path / "run", {"model": [{"w": np.ones(3)}], "step": 3, "loss": np.float32(2)})
    assert by_name(json_of("inspect", tmp_path / "run")).keys() == {"model.0.w", "loss"}
    save_file({}, tmp_path / "none")
    assert "0 tensors" in text_of("inspect", tmp_path / "none")


def test_the_picture(mixed, tmp_path):
    pytest.importorskip("matplotlib")
    assert json_of("inspect", mixed, "--plot", tmp_path / "a.SVG")["count"] == 13
    picture = (tmp_path / "a.SVG").read_text()
    assert all(text in picture for text in ("<svg", "[bold red]a[/] $", "overflows fp16", "broken (not finite)"))
    assert "ends in one of .png" in error_of("inspect", mixed, "--plot", mixed)
    assert "does not exist" in error_of("inspect", mixed, "--plot", tmp_path / "no" / "a.png")
    save_file({"steps": np.arange(3)}, tmp_path / "integers")
    assert "no floating-point values" in error_of("inspect", tmp_path / "integers", "--plot", tmp_path / "b.png")


def test_the_commands_take_a_file_of_4_bit_weights(tmp_path, rng):
    q = mxp.quantize(rng.standard_normal((6, 33)), "nvfp4").T
    mxp.save(tmp_path / "file", {"w": q})
    (facts,) = json_of("inspect", tmp_path / "file")["tensors"]
    assert (facts["dtype"], facts["shape"], facts["amax"]) == ("nvfp4", [33, 6], np.abs(q.dequantize()).max())
    assert "already quantised" in error_of("quantize", tmp_path / "file", tmp_path / "again")
    text_of("dequantize", tmp_path / "file", tmp_path / "back", "--dtype", "fp32")
    back = mxp.load(tmp_path / "back")
    assert list(back) == ["w"]
    np.testing.assert_array_equal(back["w"], q.dequantize())
