"""The example, the benchmarks and the code in the docs, run as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from backends import gpu_model
from checks import normal

ROOT = Path(__file__).resolve().parents[1]


def run(program, *arguments, env=None):
    return subprocess.run([sys.executable, ROOT / program, *arguments], env=env, capture_output=True, text=True)


@pytest.fixture
def weights(tmp_path, rng):
    path = tmp_path / "model.safetensors"
    tensors = {"embed": normal(rng, (40, 600), "bf16"), "proj": normal(rng, (130, 600), "fp16")}
    save_file({**tensors, "other": normal(rng, (600, 8)), "bias": np.ones(3, np.float32)}, path)
    return path


def check_example(result, place, model="h100"):
    assert result.returncode == 0, result.stderr
    assert place in result.stdout
    total, promoted, unpromoted = map(float, re.findall(r"([\d.]+)%", result.stdout))
    assert 2 < total < 5
    # Only these tensor cores sum fp8 in fewer bits.
    assert 0 < promoted < unpromoted / 2 if model in ("ada", "h100") else unpromoted < 0.001


def test_the_example_on_the_cpu(weights, no_gpu_env):
    for arguments in (["--rows", "16"], [weights, "embed", "proj"]):
        check_example(run("examples/fp8_matmul.py", *arguments, env=no_gpu_env), "on the CPU, in arrays of numpy")


@pytest.mark.gpu
@pytest.mark.parametrize("arrays", ["mixprec", "cupy"])
def test_the_example_on_the_gpu(weights, arrays):
    pytest.importorskip(arrays)
    result = run("examples/fp8_matmul.py", weights, "embed", "proj", *["--cupy"] * (arrays == "cupy"))
    check_example(result, f"on the GPU, in arrays of {arrays}", gpu_model())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["embd", "proj"], "nearest names are ['embed'"),
        (["embed", "bias"], "name a matrix"),
        (["embed", "other"], "600 columns"),
    ],
)
def test_the_example_explains_a_wrong_tensor(weights, names, message):
    result = run("examples/fp8_matmul.py", weights, *names)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False)


def test_the_example_explains_a_wrong_file(tmp_path):
    for path in (tmp_path / "missing", tmp_path, ROOT / "README.md"):
        assert "cannot be read as a safetensors file" in run("examples/fp8_matmul.py", path, "x", "w").stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_benchmarks_check_and_time_every_case(tmp_path, device):
    if device == "cuda":
        pytest.importorskip("cupy")
    report = tmp_path / "report.json"
    result = run("bench/run.py", "--device", device, "--tiny", "--no-cublas", "--rounds", "2", "--json", report)
    assert result.returncode == 0, result.stderr
    results = json.loads(report.read_text())["results"]
    assert len(results) >= 16
    for case in results:
        assert case["case"] in result.stdout
        assert len(case["samples"]["mixprec"]) == 2


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page):
    program = "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
    if not program:
        pytest.skip("this page has no Python")
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
