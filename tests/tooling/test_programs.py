"""The examples and the code in the docs, run as a user runs them."""

import json
import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import mixprec as mxp
from mixprec._ops import tensor_core_models as models
from support import ROOT
from support.backends import CuPy, Device, TorchCuda, gpu_model
from support.checks import normal

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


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
    result = run("examples/fp8_matmul.py", "--rows", "16", "--emulate", "a100", env=no_gpu_env)
    check_example(result, "on an emulated A100", "a100")


@pytest.mark.gpu
@pytest.mark.parametrize("arrays", ["mixprec", "numpy", "cupy", "torch"])
def test_the_example_on_the_gpu(weights, arrays):
    {"cupy": CuPy, "torch": TorchCuda}.get(arrays, Device)()  # It skips if its library is missing.
    result = run("examples/fp8_matmul.py", weights, "embed", "proj", *[f"--{arrays}"] * (arrays != "mixprec"))
    check_example(result, f"on the GPU, in arrays of {arrays}", gpu_model())
    assert result.stdout.endswith("The GPU's results equal emulate='auto' bit for bit\n")


@pytest.mark.gpu
def test_the_example_fails_where_the_bits_differ(weights):
    other = "h100" if gpu_model() == "ada" else "ada"
    result = run("examples/fp8_matmul.py", weights, "embed", "proj", "--emulate", other)
    assert (result.returncode, "bit for bit" in result.stdout) == (1, False)
    assert f"differs from emulate='{other}' in " in result.stderr


@pytest.mark.gpu
def test_the_example_says_so_on_a_gpu_with_no_model(weights, monkeypatch, capsys):
    monkeypatch.setattr(models, "_BY_CAPABILITY", {})
    monkeypatch.setattr(sys, "argv", ["fp8_matmul.py", str(weights), "embed", "proj"])
    runpy.run_path(ROOT / "examples/fp8_matmul.py", run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1].startswith("The GPU's bits are not compared")


@pytest.mark.parametrize("option", ["--numpy", "--cupy", "--torch"])
def test_the_example_does_not_pass_the_cpu_off_as_a_gpu(option, no_gpu_env):
    result = run("examples/fp8_matmul.py", option, env=no_gpu_env)
    assert (result.returncode, f"{option} needs a GPU" in result.stderr) == (2, True)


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


def train(folder, *arguments):
    pytest.importorskip("matplotlib")
    return run(
        "examples/train_numpy.py", "--out", folder, "--width", "32", "--batch", "32", "--blocks", "1", *arguments
    )


def final_losses(result):
    assert result.returncode == 0, result.stderr
    return {name: float(loss) for name, loss in re.findall(r"^([\w-]+) +([\d.]+) +[+-]", result.stdout, re.MULTILINE)}


def test_training_learns_in_every_mode_and_resumes_bit_for_bit(tmp_path):
    arguments = ["--steps", "300", "--lr", "0.01", "--modes", "fp32", "bf16", "fp16", "fp8", "bf16-no-master"]
    result = train(tmp_path / "unbroken", *arguments)
    losses, entropy = final_losses(result), float(re.search(r"entropy of ([\d.]+)", result.stdout)[1])
    assert len(losses) == 5
    assert max(losses.values()) < 0.9 * entropy
    assert (tmp_path / "unbroken" / "losses.png").read_bytes().startswith(b"\x89PNG")

    final_losses(train(tmp_path / "broken", *arguments, "--stop-after", "131"))
    assert "fp8: resuming after step 131" in train(tmp_path / "broken", *arguments).stdout
    for name in losses:
        np.testing.assert_equal(*(mxp.load(tmp_path / each / f"{name}.safetensors") for each in ("broken", "unbroken")))
    assert "with other settings or text; delete it" in train(tmp_path / "broken").stderr


@pytest.mark.full
def test_training_reaches_its_targets_at_full_size(tmp_path):
    pytest.importorskip("matplotlib")
    result = run("examples/train_numpy.py", "--out", tmp_path)
    losses, entropy = final_losses(result), float(re.search(r"entropy of ([\d.]+)", result.stdout)[1])
    assert losses["fp32"] < 0.8 * entropy
    assert [losses[name] for name in ("bf16", "fp16", "fp8")] == pytest.approx([losses["fp32"]] * 3, rel=0.02)


@pytest.mark.gpu
def test_training_on_cupy_follows_numpy(tmp_path):
    pytest.importorskip("cupy")
    arguments = ["--steps", "3", "--batch", "8"]
    on_gpu, on_cpu = train(tmp_path / "gpu", *arguments, "--cupy"), train(tmp_path / "cpu", *arguments)
    assert len(final_losses(on_gpu)) == 4
    assert final_losses(on_gpu) == pytest.approx(final_losses(on_cpu), rel=0.005)


def test_a_text_reads_the_same_however_it_was_saved(tmp_path):
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]:
        (tmp_path / "text").write_text("café\nthé\n", encoding, newline=newline)
        assert runpy.run_path(ROOT / "examples/curves.py")["read_text"](tmp_path / "text") == "café\nthé\n"


def test_training_explains_a_wrong_text(tmp_path):
    (tmp_path / "short").write_text("too short")
    for name, message in [
        ("short", "has 9 bytes; name a text of"),
        ("missing", "No such file"),
        ("", "Is a directory"),
    ]:
        result = train(tmp_path, tmp_path / name)
        assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False)


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    folder, letters = tmp_path_factory.mktemp("llama"), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(sorted(letters))}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 48, "intermediate_size": 130, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(vocab_size=256, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def finetune(model, folder, *arguments, ranks=0):
    pytest.importorskip("matplotlib")
    options = ["--model", model, "--out", folder, "--steps", "20", "--length", "32", "--lr", "0.005", *arguments]
    command = [sys.executable, *TORCHRUN * (ranks > 0), ROOT / "examples/finetune.py", *options]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(("ranks", "options"), [(0, []), (2, []), (2, ["--fsdp"])], ids=["alone", "ddp", "fsdp"])
def test_finetuning_learns(tiny_llama, tmp_path, ranks, options):
    result = finetune(tiny_llama, tmp_path, "--recipes", "delayed", "blockwise", *options, ranks=ranks)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("converted 14 of 15 weight matrices") == 3
    last = {name: curve[-1][1] for name, curve in json.loads((tmp_path / "finetune.json").read_text()).items()}
    assert last["bf16"] < 0.7 * np.log(256)
    assert [last["delayed"], last["blockwise"]] == pytest.approx([last["bf16"]] * 2, rel=0.02)
    assert (tmp_path / "finetune.png").read_bytes().startswith(b"\x89PNG")


def test_finetuning_explains_a_wrong_text(tiny_llama, tmp_path):
    for text, message in [
        ("café".encode("latin-1"), "is not UTF-8 text"),
        ("too\r\nshort".encode("utf-16"), "has 10 tokens"),
    ]:
        (tmp_path / "text").write_bytes(text)
        result = finetune(tiny_llama, tmp_path, tmp_path / "text")
        assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False)


def test_generating_compares_the_formats(tiny_llama, tmp_path, no_gpu_env):
    options = ["--model", tiny_llama, "--formats", "int8", "int4", "--tokens", "2", "--passages", "2", "--length", "32"]
    result = run("examples/generate.py", *options, env={**no_gpu_env, "HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr
    rows = {name: figures for name, *figures in map(str.split, result.stdout.splitlines()[-4:])}
    assert list(rows) == ["float32", "bf16", "int8", "int4"]
    assert 200 < float(rows["float32"][3]) < 300  # A random model guesses among its 256 tokens.
    assert float(rows["int8"][3]) == pytest.approx(float(rows["float32"][3]), rel=0.01)
    assert float(rows["int4"][0]) < float(rows["float32"][0]) / 2


@pytest.mark.full
def test_lora_learns_on_a_packed_base(tiny_llama, no_gpu_env):
    pytest.importorskip("peft"), pytest.importorskip("matplotlib")
    options = ["--model", tiny_llama, "--steps", "20", "--length", "32", "--lr", "0.02"]
    result = run("examples/lora.py", *options, env={**no_gpu_env, "HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr
    falls = {row[0]: float(row[-1]) for row in map(str.split, result.stdout.splitlines()[-2:])}
    assert falls["nvfp4"] > 0.8 * falls["bf16"]
    assert falls["bf16"] > 0.1  # Behind a frozen random head, it levels off near 0.2.


def test_the_guides_pictures_are_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    result = run("examples/pictures.py", tmp_path)
    assert result.returncode == 0, result.stderr
    shown = re.findall(r"\(pictures/(.*?)\)", (ROOT / "docs/guide/precision.md").read_text())
    assert sorted(shown) == sorted(path.name for path in tmp_path.iterdir())
    assert all(
        (folder / name).read_bytes().startswith(b"\x89PNG")
        for name in shown
        for folder in (tmp_path, ROOT / "docs/guide/pictures")
    )


@pytest.mark.parametrize("library", [None, pytest.param(CuPy, marks=pytest.mark.gpu)], ids=["numpy", "cupy"])
def test_the_science_example_stalls_and_refines(library, tmp_path):
    pytest.importorskip("matplotlib")
    side, steps, picture = 48, 100, tmp_path / "new" / "science.png"
    flags = ["--cupy"] if library and library() else []
    result = run("examples/science.py", f"--side={side}", f"--steps={steps}", "--size=64", "--out", picture, *flags)
    assert result.returncode == 0, result.stderr
    exact, nearest, stochastic = map(float, re.findall(r"warmest ([\d.]+)", result.stdout))
    # A Gaussian's variance grows by twice the diffusion number at each step, and its peak falls in proportion.
    variance = (side / 2) ** 2 / 16
    assert exact == pytest.approx(1 + 0.9 * variance / (variance + 2 * 0.2 * steps), abs=0.003)
    assert abs(stochastic - exact) < 0.02 < nearest - exact
    errors = {name: float(error) for name, error in re.findall(r"(\w+) residuals +(\S+)", result.stdout)}
    assert errors["fp32"] < 1e-6 < 1e-4 < errors["tf32"] < errors["bf16"]
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_science_example_does_not_pass_the_cpu_off_as_a_gpu(no_gpu_env):
    pytest.importorskip("matplotlib")
    result = run("examples/science.py", "--cupy", env=no_gpu_env)
    assert (result.returncode, "--cupy needs a GPU" in result.stderr) == (2, True)


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


TASKS = ROOT / "docs/guide/pytorch.md"  # Each of its programs stands alone.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*/*.md")) - {TASKS})]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page):
    program = "\n".join(code_of(page))
    if not program:
        pytest.skip("this page has no Python")
    for module in re.findall(r"^import (torch|transformers|peft)$", program, re.MULTILINE):
        pytest.importorskip(module)
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=[pytest.mark.gpu, pytest.mark.full])])
@pytest.mark.parametrize("program", code_of(TASKS), ids=["trainer", "lora", "loop", "logits", "many-gpus", "split"])
def test_each_pytorch_task_runs(program, on_gpu, tmp_path, no_gpu_env):
    for module in re.findall(r"^import (\w+)", program, re.MULTILINE):
        pytest.importorskip(module)
    launcher = TORCHRUN if "LOCAL_RANK" in program else []
    if on_gpu:
        TorchCuda()  # It skips if PyTorch has no GPU.
        if launcher:
            pytest.skip("this would need NCCL and two GPUs")
    (tmp_path / "train.py").write_text(program)
    env = {**(os.environ if on_gpu else no_gpu_env), "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    assert subprocess.run([sys.executable, *launcher, "train.py"], cwd=tmp_path, env=env, timeout=900).returncode == 0
