"""Running the command, and making and reading checkpoints for it without mixprec."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save_file

from mixprec._cli import main

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
DTYPES = {"BF16": BF16, "F8_E4M3": E4M3, "F16": np.float16, "F32": np.float32, "F64": np.float64, "I64": np.int64}
DTYPES |= {"I32": np.int32, "I8": np.int8, "U8": np.uint8, "F8_E8M0": ml_dtypes.float8_e8m0fnu}


def run(*arguments, encoding="utf-8"):
    pytest.importorskip("typer")
    out, err = io.TextIOWrapper(io.BytesIO(), encoding), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main(list(map(str, arguments)))
    out.seek(0)
    return status, out.read(), err.getvalue()


def text_of(*arguments, **options):
    status, out, err = run(*arguments, **options)
    assert (status, err) == (0, "")
    return out


def json_of(*arguments):
    return json.loads(text_of(*arguments, "--json"), parse_constant=pytest.fail)


def error_of(*arguments):
    status, out, err = run(*arguments)
    assert status != 0
    assert out == ""
    assert err.startswith("mixprec: ")
    assert err[:-1].isprintable()
    return err


def read_tensors(path):
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {
        name: np.frombuffer(each["data"], DTYPES[each["dtype"]]).reshape(each["shape"])
        for file in files
        for name, each in deserialize(file.read_bytes())
    }


def write_model(folder, shards, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    if len(shards) == 1:
        save_file(shards[0], folder / "model.safetensors", {"format": "pt"})
        return folder
    homes = {}
    for number, tensors in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        homes |= dict.fromkeys(tensors, file)
    index = {"metadata": {"total_size": 1, "total_parameters": 7}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def ulps_apart(actual, expected):
    """The most values of their 16-bit type by which two arrays differ anywhere."""
    assert (actual.dtype, actual.shape, actual.itemsize) == (expected.dtype, expected.shape, 2)
    codes = (x.view(np.uint16).astype(np.int32) for x in (actual, expected))
    first, second = (np.where(code < 0x8000, code, 0x8000 - code) for code in codes)
    return np.abs(first - second).max()


def through_fp8(x, block):
    """The float32 values that a matrix has after e4m3 with a scale for each square block."""
    x = x.astype(np.float32)
    result = np.empty_like(x)
    for i in range(0, x.shape[0], block):
        for j in range(0, x.shape[1], block):
            tile = x[i : i + block, j : j + block]
            multiplier = np.float32(448) / np.abs(tile).max() if tile.any() else np.float32(1)
            codes = np.clip(tile * multiplier, -448, 448).astype(E4M3)
            result[i : i + block, j : j + block] = codes.astype(np.float32) * (1 / multiplier)
    return result
