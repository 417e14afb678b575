"""The CPU's benchmarks that use files: a checkpoint, the import, the command, and the training example."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

import mixprec as mxp

from ..harness import Backend, Candidate, Case, Shape
from ..harness.accuracy import require_close, rows_of
from ..harness.cpu_memory import peak_mib

EXAMPLE = Path("examples/train_numpy.py")  # It is not installed, so it is timed only from the top of a checkout.
TENSORS = 16
# The program prints its own peak memory, because the peak that wait4 reports starts from the parent's size.
_COMMAND = """
import sys
from mixprec._cli import main
status = main()
print(*(line for line in open("/proc/self/status") if line.startswith("VmHWM")), file=sys.stderr)
sys.exit(status)
"""


def load(backend: Backend, shape: Shape) -> Case:
    """One tensor of many, from a file in the page cache."""
    folder, wanted = tempfile.mkdtemp(), backend.normal(shape, 0)
    mxp.save(Path(folder, "file"), {str(i): wanted if i == 9 else backend.normal(shape, 1) for i in range(TENSORS)})

    def run() -> Any:
        return mxp.load(Path(folder, "file"), names=["9"])["9"]

    weakref.finalize(run, shutil.rmtree, folder)
    ours = Candidate([run], lambda tensor: require_close(tensor, wanted, 0))
    return Case(ours, nbytes=wanted.nbytes, weigh=peak_mib)


def _make_up_model(folder: Path, weight: Any, shards: int, layers: int) -> str:
    """Write a model of random weights, and return the name of a weight in its last shard."""
    homes: dict[str, str] = {}
    folder.mkdir()
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = [f"model.layers.{shard * layers + layer}.mlp.down_proj.weight" for layer in range(layers)]
        mxp.save(folder / file, {name: weight.copy() for name in names})
        homes |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return names[-1]


def command(backend: Backend, name: str) -> Case:
    """A whole process, on a made-up model of ten shards of 256 MiB. Its error is that of block fp8."""
    width, shards, layers = (128, 2, 2) if backend.tiny else (2048, 10, 32)
    folder, weight, peaks = Path(tempfile.mkdtemp()), backend.drawn((width, width), 0, "bf16"), []

    def call(*arguments: str) -> str:
        words = [arguments[0], "--json", *(str(folder / each) for each in arguments[1:])]
        done = subprocess.run([sys.executable, "-c", _COMMAND, *words], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        peaks.append(int(done.stderr.split()[-2]) / 1024)
        return done.stdout

    weakref.finalize(call, shutil.rmtree, folder)
    last = _make_up_model(folder / "model", weight, shards, layers)
    if name == "dequantize":
        call("quantize", "model", "fp8")

    def check(output: str) -> float:
        if name == "inspect":
            error = json.loads(output)["tensors"][0]["losses"]["block-fp8"]["error"]
            exact = rows_of(mxp.quantize(weight, block=(128, 128)), np.arange(width))
            require_close(np.array(error), np.array(require_close(exact, weight, 0.04)), 1e-3)
            return float(error)
        return require_close(rows_of(mxp.load(folder / "out", names=[last])[last], np.arange(width)), weight, 0.04)

    paths = {"quantize": ("model", "out"), "dequantize": ("fp8", "out"), "inspect": ("model",)}[name]
    ours = Candidate([lambda: call(name, *paths)], check)
    return Case(ours, nbytes=shards * layers * weight.nbytes, weigh=lambda _: peaks[-1])


def training(backend: Backend) -> Case:
    """Time the training example. The reported error is the largest distance of a mode's final loss from fp32's."""

    def run() -> str:
        with tempfile.TemporaryDirectory() as folder:
            tiny = ["--steps", "2", "--width", "32", "--batch", "8"] * backend.tiny
            return subprocess.check_output([sys.executable, EXAMPLE, "--out", folder, *tiny], text=True)

    def check(output: str) -> float:
        gaps = [abs(float(gap)) / 100 for gap in re.findall(r"([+-][\d.]+)%", output)]
        if len(gaps) != 4 or max(gaps) > 0.02:
            raise AssertionError(f"the losses lie {gaps} from fp32's, where four within 0.02 are expected")
        return max(gaps)

    return Case(Candidate([run], check))


def importing() -> Case:
    """Time `import mixprec` in a new process that has already imported NumPy and ml_dtypes."""
    program = "import time, numpy, ml_dtypes; t = time.perf_counter(); import mixprec; print(time.perf_counter() - t)"

    def run() -> float:
        return float(subprocess.check_output([sys.executable, "-c", program]))

    return Case(Candidate([run], lambda seconds: 0.0, clock="own"))
