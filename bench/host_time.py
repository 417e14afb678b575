"""The time that a small call on CuPy arrays takes the caller: when it repeats an earlier one, and when it does not."""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cupy
import numpy as np

import mixprec as mxp
from mixprec import _repeats

NO_LAUNCH = "int launches; int cudaLaunchKernelExC(void* c, void* k, void** a) { ++launches; return 0; }"
CALLS = 200  # Few enough for the GPU's queue to hold.


def calls() -> dict[str, Callable[[], object]]:
    wide = cupy.asarray(np.random.default_rng(0).standard_normal((128, 256), np.float32))
    x, labels = mxp.cast(wide, "bf16"), cupy.asarray(np.arange(128))
    w = x.T
    qx, qw, y = mxp.quantize(x, block=(1, 128)), mxp.quantize(x, block=(128, 128)).T, mxp.matmul(x, w)
    optimizer = mxp.AdamW([x.copy() for _ in range(10)])
    return {
        "matmul bf16": partial(mxp.matmul, x, w),
        "matmul bf16, out=": partial(mxp.matmul, x, w, out=y),
        "matmul e4m3 blocks": partial(mxp.matmul, qx, qw),
        "matmul e4m3 blocks, out=": partial(mxp.matmul, qx, qw, out=y),
        "cast": partial(mxp.cast, wide, "bf16"),
        "cast, out=": partial(mxp.cast, wide, "bf16", out=mxp.cast(wide, "bf16")),
        "cast, stochastic": partial(mxp.cast, wide, "bf16", rounding="stochastic"),
        "quantize 1x128": partial(mxp.quantize, x, block=(1, 128)),
        "quantize_with_transpose 1x128": partial(mxp.quantize_with_transpose, x, block=(1, 128)),
        "sum": partial(mxp.sum, x),
        "softmax": partial(mxp.softmax, x),
        "layer_norm": partial(mxp.layer_norm, x),
        "cross_entropy": partial(mxp.cross_entropy, x, labels),
        "AdamW.step, 10 arrays": partial(optimizer.step, [x] * 10),
        "cupy.empty, for comparison": partial(cupy.empty, (128, 128), np.float16),
    }


def microseconds(call: Callable[[], object], rounds: int, forget: bool) -> float:
    def first() -> None:
        _repeats._known.clear()
        call()

    call()
    samples = timeit.repeat(first if forget else call, cupy.cuda.runtime.deviceSynchronize, repeat=rounds, number=CALLS)
    return round(float(np.median(samples)) / CALLS * 1e6, 1)


def run_without_launches() -> int:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/no_launch.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=NO_LAUNCH.encode(), check=True)
        preload = f"{library} {os.environ.get('LD_PRELOAD', '')}"
        return subprocess.call([sys.executable, *sys.argv, "--preloaded"], env={**os.environ, "LD_PRELOAD": preload})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-launch", action="store_true", help="drop each launch; it needs a shared CUDA runtime")
    parser.add_argument("--preloaded", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if options.no_launch and not options.preloaded:
        return run_without_launches()
    cases, results = calls(), {}
    if options.no_launch and not ctypes.c_int.in_dll(ctypes.CDLL(None), "launches").value:
        parser.error("--no-launch needs a build with -Ccmake.define.CMAKE_CUDA_RUNTIME_LIBRARY=Shared")
    print(f"{'µs':<32}{'repeated':>9}{'first':>9}")
    for name, call in cases.items():
        repeated, first = (microseconds(call, options.rounds, forget) for forget in (False, True))
        results[name] = {"repeated": repeated, "first": first}
        print(f"{name:<32}{repeated:>9}{first:>9}")
    if options.json:
        options.json.write_text(json.dumps({"launches": not options.no_launch, "microseconds": results}, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
