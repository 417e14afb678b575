"""The command as a whole, `info` and `explain`."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from mixprec._core import device as _device
from support.cli_tools import error_of, json_of, text_of

DTYPES = {
    "fp32": np.float32,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def test_help_version_and_usage():
    assert all(command in text_of() for command in ("info", "check", "explain", "inspect", "quantize", "dequantize"))
    assert "--skip PATTERN" in text_of("quantize", "-h")
    assert text_of("--version") == f"mixprec {mxp.__version__}\n"
    assert "quantise" in error_of("quantise")
    assert "DEST" in error_of("quantize", "model")
    assert "--block" in error_of("quantize", "a", "b", "--block", "0")


def test_the_extras_are_not_imported_and_are_named_when_missing():
    pytest.importorskip("typer")
    program = """
import runpy, sys
import mixprec
assert not {"typer", "rich", "matplotlib"} & set(sys.modules)
for missing, sys.argv[1:] in [("typer", ["info"]), ("matplotlib", ["inspect", "model", "--plot", "a.png"])]:
    sys.modules[missing] = None
    try:
        runpy.run_module("mixprec", run_name="__main__")
    except SystemExit as end:
        print(end.code)
    del sys.modules[missing]
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["1", "1"], result.stderr
    first, second = result.stderr.splitlines()
    assert "mixprec[cli]" in first
    assert "mixprec[plot]" in second


def test_info_describes_the_cpu(cpu_isa):
    facts = json_of("info")
    assert (facts["version"], facts["cpu"]["level"]) == (mxp.__version__, cpu_isa)
    assert bool(facts["gpus"]) == (facts["why_no_gpu"] is None) == mxp.cuda_available()
    assert f"{cpu_isa} kernels" in text_of("info")


@pytest.mark.gpu
def test_info_names_the_gpu():
    name, capability, sms = _native.device_info(0)
    assert f"{name}, compute capability {capability / 10}, {sms} SMs" in text_of("info")


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        (75, "no kernels run on it: the kernels need Ampere"),
        (80, "mma.sync kernels, fp8 widened to fp16"),
        (86, "mma.sync kernels, fp8 widened to fp16"),
        (89, "mma.sync kernels, fp8 native"),
        (90, "wgmma kernels, fp8 native"),
        (120, "mma.sync kernels, fp8 native"),
        (None, "none, so everything runs on the CPU: the driver is too old"),
    ],
)
def test_info_says_which_kernels_would_run(monkeypatch, capability, expected):
    pretend_gpu(monkeypatch, capability)
    assert expected in text_of("info")


@pytest.mark.parametrize(
    ("capability", "model"),
    [(70, "v100"), (80, "a100"), (86, "a100"), (89, "ada"), (90, "h100"), (100, "b200"), (120, None)],
)
def test_info_names_the_model_of_each_gpu(monkeypatch, capability, model):
    pretend_gpu(monkeypatch, capability)
    assert json_of("info")["gpus"][0]["model"] == model
    assert (f"emulate='{model}'" if model else "emulate has no model") in text_of("info")


def pretend_gpu(monkeypatch, capability):
    machine = pytest.importorskip("mixprec._cli.machine")
    monkeypatch.setattr(machine, "gpu_count", lambda: (int(bool(capability)), "the driver is too old"))
    monkeypatch.setattr(_native, "device_info", lambda device: ("A card", capability, 10), raising=False)
    monkeypatch.setattr(machine, "why_unusable", _device.why_unusable.__wrapped__)
    monkeypatch.setitem(_native.BUILD, "architectures", "sm_80, sm_89, sm_90a")


@pytest.mark.parametrize(
    ("value", "spellings"),
    [
        (-0.1, ["-0.1", "-.1", " -0.1 ", "-1E-1", "-0.1f", "-1/10", "\N{MINUS SIGN}0.1", "-10^-1", "- 0.1"]),
        (1e-8, ["1e-8", "1e-08", "+1.e-8", "1 x 10^-8", "1\N{MULTIPLICATION SIGN}10⁻⁸", "1e-8\r\n"]),
        (2**-25, ["2^-25", "2**-25", "2^(-25)", "2 ^ -25", "2⁻²⁵", "0x1p-25", "0.5*2^-24"]),
        (-4, ["-2^2", "-0x1p+2"]),
        (12, ["0x1.8p3", "0X1.8P3", "0xc.0", "1.5*2^3", "1_2", "\N{FULLWIDTH DIGIT ONE}2"]),
        (-1 + 2**-8, ["-1+2^-8", "-1 + 2**-8"]),
        (2**-3 - 2**-8, ["2^-3-2^-8"]),
        (2**24 + 1, ["2^24+1", "1 + 2 ^ +24", "0x1p+24+1", "1.6777216e+7 + 1"]),
        (0.99999999, ["1-1e-8", "1 - 10^(-8)", "-1e-8+1", "1-1/100000000"]),
        (5e-324, ["4.9e-324", "2^-1074"]),
        (sys.float_info.max, ["1.7976931348623157e308", "1.7976931348623158e+308"]),
        ("inf", ["inf", "Infinity", "+INF", "∞"]),
        ("-inf", ["-inf", "-Infinity"]),
        ("nan", ["nan", "NaN", "-nan"]),
    ],
)
def test_explain_takes_what_people_type(value, spellings):
    for text in spellings:
        assert json_of("explain", text, "--format", "fp16")["value"] == value, text


@pytest.mark.parametrize(
    ("message", "texts"),
    [
        ("is not a number", ["", "abc", "1e", "2^", "1.2.3", "--jsn", "2^0.5", "2024-01-02", "[red]1\x1b[0m", "1 2"]),
        ("comma", ["0,1", "1,000", "-1,5e-3", "1.000,5"]),
        ("bits or an integer", ["0x3f80", "0x3f80+1"]),
        ("pass at most 4,000", ["0." + "1" * 5000]),
        ("outside the range", ["1e400", "1e-400", "1e99999999999", "2^99999999999", "0x1p99999999999"]),
        ("divides by zero", ["1/0"]),
    ],
)
def test_explain_refuses_the_rest(message, texts):
    for text in texts:
        assert message in error_of("explain", text), text


def test_explain_takes_format_names_in_any_spelling():
    facts = json_of("explain", "--format", "BF16, Half", "-1", "--format=torch.float32", "--format", "FP8")
    assert list(facts["formats"]) == ["bf16", "fp16", "fp32", "e4m3", "e5m2"]
    assert "--format is 'fp7'; pass 'fp32', " in error_of("explain", "1", "--format", "fp7")


def test_explain_agrees_with_ml_dtypes(rng):
    for value in [0.0, -0.0, 1.0, -2.0, 448.0, *(rng.standard_normal(15) * 2.0 ** rng.integers(-26, 6, 15))]:
        value = np.float32(value)
        formats = json_of("explain", float(value).hex())["formats"]
        for name, dtype in DTYPES.items():
            facts, stored = formats[name], np.array(value).astype(dtype)
            code = int(stored.view(f"u{stored.itemsize}"))
            assert (int(facts["bits"].replace(" ", ""), 2), int(facts["hex"], 16)) == (code, code)
            assert (facts["stored"], facts["error"]) == (float(stored), float(stored) - float(value))
            largest = ml_dtypes.finfo(dtype).max
            assert facts["below"] == float(np.nextafter(stored, -largest))
            assert facts["above"] == (None if stored == largest else float(np.nextafter(stored, largest)))
            if stored != largest:
                assert facts["ulp"] == max(facts["above"] - float(stored), float(stored) - facts["below"])


@pytest.mark.parametrize(
    ("text", "fmt", "expected"),
    [
        ("1+2^-8", "bf16", {"stored": 1, "relative_error": 1 / 257}),
        ("1.00390625000000000000000001", "bf16", {"stored": 1 + 2**-7}),  # float64 would make it a tie.
        ("1.01171874999999999999999999", "bf16", {"stored": 1 + 2**-7}),
        ("0.1", "tf32", {"bits": "0 01111011 1001100110", "above": 1639 * 2**-14, "ulp": 2**-14}),
        ("-1+2^0", "fp16", {"hex": "0x0000", "kind": "zero"}),
        ("-0", "fp16", {"hex": "0x8000", "kind": "zero"}),
        ("2^24+1", "fp32", {"stored": 2**24, "error": -1}),
        ("2^-25", "fp16", {"stored": 0, "kind": "flushed", "above": 2**-24, "relative_error": 1}),
        ("3e-8", "fp16", {"stored": 2**-24, "kind": "subnormal", "below": 0}),
        ("65519.99", "fp16", {"stored": 65504, "above": None, "kind": "normal"}),
        ("65520", "fp16", {"stored": "inf", "kind": "overflowed", "below": 65504, "above": None, "error": None}),
        ("-465", "e4m3", {"stored": "nan", "kind": "overflowed", "below": None, "above": -448}),
        ("-inf", "e5m2", {"bits": "1 11111 00", "kind": "infinite", "above": -57344}),
        ("nan", "bf16", {"kind": "nan", "below": None, "above": None, "ulp": None}),
    ],
)
def test_explain_at_the_edges(text, fmt, expected):
    facts = json_of("explain", text)["formats"][fmt]
    assert {key: facts[key] for key in expected} == expected


def test_explain_as_text():
    lines = [" ".join(line.split()) for line in text_of("explain", "1000").splitlines()]
    assert "bf16 0 10001000 1111010 0x447a 1000.0 exact" in lines
    assert "e4m3 0 1111 111 0x7f nan overflowed" in lines
    assert "e5m2 24 0.024 2^8 896.0 1280.0" in lines
