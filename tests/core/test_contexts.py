"""Green contexts, contexts of the program's own, and GPUs with no memory pools. The checks are in contexts.py."""

import ctypes
import functools
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mixprec import _native
from support import TESTS, child_environment, contexts

pytestmark = pytest.mark.gpu

EVERY = tuple(contexts.CHECKS)
WITHOUT_CUPY = tuple(name for name in EVERY if name != "graph")
WITHOUT_PRODUCTS = tuple(name for name in EVERY if not name.startswith("matmul"))
WITH_STATE = ("matmul_planned", "quantize_delayed", "rows_in_large_clusters", "adamw")
WHILE_CURRENT = ("quantize_per_tensor", "rows_in_a_cooperative_grid", "adamw", "last_gpu")
ALLOCATING = (*contexts.ALLOCATOR_CHECKS, "quantize_delayed", "adamw", "graph")


@functools.cache
def failures(place, names, shim=None):
    """What went wrong in each check, or None. After a failure a new process takes up the rest, but not after a hang."""
    # A shim may be running on a simulator, which is slow.
    env = child_environment(CHECK_SECONDS="600" if shim else "30")
    if shim:
        env["LD_PRELOAD"] = f"{shim}:{env.get('LD_PRELOAD', '')}"
    found = {}
    while left := [name for name in names if name not in found]:
        command = [sys.executable, "-m", "support.contexts", place, *left]
        timeout = 60 + len(left) * int(env["CHECK_SECONDS"])
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
        reports = [json.loads(line) for line in result.stdout.splitlines()]
        found |= {report["check"]: report["failure"] for report in reports}
        if result.returncode and not (reports and reports[-1]["failure"]):
            culprit, *rest = left[len(reports) :] or left[-1:]
            found[culprit] = f"The process hung or died, with status {result.returncode}:\n{result.stderr[-3000:]}"
            found |= dict.fromkeys(rest, f"It did not run, because the process hung or died in {culprit}.")
    return found


def require(name, *arguments):
    if failure := failures(*arguments)[name]:
        pytest.fail(f"{name} in {arguments[0]}. {failure}", pytrace=False)


def with_cupy():
    if not importlib.util.find_spec("cupy"):
        pytest.skip("needs CuPy")


def with_green_contexts(sms):
    if not hasattr(ctypes.CDLL("libcuda.so.1"), "cuGreenCtxStreamCreate") or contexts.device_sms() <= sms:
        pytest.skip(f"this GPU or driver has no green context of {sms} SMs")


@pytest.fixture(scope="session")
def shims(tmp_path_factory):
    if b"libcudart.so.13" not in Path(_native.__file__).read_bytes() or not shutil.which("cc"):
        pytest.skip("a shim needs a C compiler, and a build with CUDA 13's shared runtime")
    with_cupy()
    folder = tmp_path_factory.mktemp("shims")
    for source in (TESTS / "support/shims").glob("*.c"):
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / f"{source.stem}.so", "-ldl"], check=True)
    return folder


@pytest.mark.hardware
@pytest.mark.parametrize("name", WITHOUT_CUPY)
@pytest.mark.parametrize("sms", [8, 16, 24])
def test_a_green_context_made_current(sms, name):
    with_green_contexts(sms)
    require(name, f"green-context-{sms}", WITHOUT_CUPY)


@pytest.mark.hardware
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("sms", [8, 16, 24])
def test_a_green_contexts_stream_alone(sms, name):
    with_green_contexts(sms)
    with_cupy()
    require(name, f"green-stream-{sms}", EVERY)


@pytest.mark.hardware
@pytest.mark.parametrize("name", WITHOUT_CUPY)
def test_a_context_of_the_programs_own(name):
    require(name, "own-context", WITHOUT_CUPY)


@pytest.mark.hardware
@pytest.mark.parametrize("name", WITH_STATE)
def test_nothing_is_kept_from_a_destroyed_context(name):
    require(name, "destroyed-contexts", WITH_STATE)


@pytest.mark.parametrize("name", WITHOUT_PRODUCTS)
def test_a_stream_that_a_shim_gives_few_sms(shims, name):
    require(name, "shimmed-stream", WITHOUT_PRODUCTS, shims / "partition.so")


@pytest.mark.parametrize("name", WHILE_CURRENT)
def test_a_context_that_a_shim_gives_few_sms(shims, name):
    require(name, "shimmed-context", WHILE_CURRENT, shims / "partition.so")


@pytest.mark.parametrize("name", ALLOCATING)
def test_a_gpu_with_no_memory_pools(shims, name):
    require(name, "no-pools", ALLOCATING, shims / "no_pools.so")
