"""The CPU's benchmarks that use files: a checkpoint, the import, and the training example."""

import re
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import mixprec as mxp
from accuracy import require_close
from cpu_memory import peak_mib
from harness import Case, Contender, Place, Shape

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/train_numpy.py"
TENSORS = 16


def load(place: Place, shape: Shape) -> Case:
    """One tensor of many, from a file in the page cache."""
    folder, wanted = tempfile.mkdtemp(), place.normal(shape, 0)
    mxp.save(Path(folder, "file"), {str(i): wanted if i == 9 else place.normal(shape, 1) for i in range(TENSORS)})

    def run() -> Any:
        return mxp.load(Path(folder, "file"), names=["9"])["9"]

    weakref.finalize(run, shutil.rmtree, folder)
    ours = Contender([run], lambda tensor: require_close(tensor, wanted, 0))
    return Case(ours, nbytes=wanted.nbytes, weigh=peak_mib)


def training(place: Place) -> Case:
    """Its error is the largest distance of a mode's final loss from fp32's."""

    def run() -> str:
        with tempfile.TemporaryDirectory() as folder:
            tiny = ["--steps", "2", "--width", "32", "--batch", "8"] * place.tiny
            return subprocess.check_output([sys.executable, EXAMPLE, "--out", folder, *tiny], text=True)

    def check(output: str) -> float:
        gaps = [abs(float(gap)) / 100 for gap in re.findall(r"([+-][\d.]+)%", output)]
        if len(gaps) != 4 or max(gaps) > 0.02:
            raise AssertionError(f"the losses lie {gaps} from fp32's, where four within 0.02 are expected")
        return max(gaps)

    return Case(Contender([run], check))


def importing() -> Case:
    """In a new process, after NumPy and ml_dtypes."""
    program = "import time, numpy, ml_dtypes; t = time.perf_counter(); import mixprec; print(time.perf_counter() - t)"

    def run() -> float:
        return float(subprocess.check_output([sys.executable, "-c", program]))

    return Case(Contender([run], lambda seconds: 0.0, clock="own"))
