"""bench/gpu_report.sh, on a copy of it beside a few made-up tests, with stand-ins for mixprec and NVIDIA's tools."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from support import ROOT

# pytest is the real one. Every other call is only noted, with its environment.
PYTHON = f"""
case "$1 $2" in
  "-m pytest") exec {sys.executable} "$@" -n 2 $MORE_OPTIONS ;;
  *) echo "$* | $MIXPREC_CUDA_ARCH | $PYTHONPATH" >>calls ;;
esac
"""
CONFTEST = """
def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true")
"""
TESTS = """
import ctypes, pathlib, pytest
pytestmark = pytest.mark.gpu
def test_wrong(): assert False
def test_hung():
    pathlib.Path("hanging").touch()
    ctypes.PyDLL(None).sleep(600)  # It keeps the GIL.
@pytest.mark.parametrize("number", range(6))
def test_right(number): pass
"""


@pytest.fixture
def tree(tmp_path):
    files = {
        "bin/python3": f"#!/bin/sh{PYTHON}",
        **{f"bin/{tool}": "#!/bin/sh\necho Device not supported; exit 1" for tool in ("compute-sanitizer", "ncu")},
        "bin/nvidia-smi": "#!/bin/sh",
        "tests/conftest.py": CONFTEST,
        "tests/gemm/test_gemm_kernels.py": TESTS,
        "pytest.ini": "[pytest]\nmarkers = gpu",
        **{name: (ROOT / name).read_text() for name in ("bench/gpu_report.sh", "tests/support/hang_limit.py")},
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    return tmp_path


def start(tree, *arguments, **variables):
    env = {"PATH": f"{tree}/bin:{os.environ['PATH']}", "PYTEST_PLUGINS": "xdist.plugin", **variables}
    command = [shutil.which("bash"), tree / "bench/gpu_report.sh", tree / "logs", *arguments]
    return subprocess.Popen(command, env={**env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, stdout=subprocess.DEVNULL)


def summary(tree):
    return (tree / "logs/summary.txt").read_text()


def test_it_builds_for_this_gpu_and_then_checks_and_times_before_anything_else(tree):
    assert start(tree, "first", PYTHONPATH="/theirs").wait() == 0
    calls = [line.split(" | ") for line in (tree / "calls").read_text().splitlines()]
    (build, arch, _), (check, *_), (bench, *_) = calls
    assert (build.startswith("-m pip install"), arch) == (True, "native")
    assert (check.startswith("-m mixprec check"), f"--save {tree}/logs/quick.json" in bench) == (True, True)
    assert int(bench.split("--seconds ")[1]) < 300
    assert {path for *_, path in calls} == {f"{tree}/build/gpu_report/site:/theirs"}


def test_a_tool_that_does_not_work_is_skipped_aloud_and_the_rest_runs(tree):
    assert start(tree, "sanitize", "tune", "--no-build").wait() == 0
    skipped = [line.split()[1] for line in summary(tree).splitlines() if "SKIPPED" in line and "not supported" in line]
    assert (skipped, "--tune" in (tree / "calls").read_text()) == (["sanitizer", "ncu"], True)


def test_a_hung_test_is_named_and_the_others_still_run(tree):
    pytest.importorskip("xdist")
    assert start(tree, "tests", "--no-build", MORE_OPTIONS="--hang-seconds 5").wait() == 1
    assert {line.split("::")[1].strip() for line in summary(tree).splitlines() if "::" in line} == {
        "test_wrong",
        "test_hung",
    }
    assert "2 failed, 6 passed" in summary(tree)


def test_a_step_that_is_cut_off_keeps_the_names_of_its_failures(tree):
    pytest.importorskip("xdist")
    script, log = start(tree, "tests", "measure", "--no-build"), tree / "logs/tests.log"
    while script.poll() is None and not ((tree / "hanging").exists() and "] FAILED" in log.read_text()):
        time.sleep(0.1)
    script.send_signal(signal.SIGTERM)
    assert script.wait() == 1
    first, *rest = summary(tree).splitlines()
    assert ("cut off" in first, [line.split() for line in rest]) == (
        True,
        [["FAILED", "tests/gemm/test_gemm_kernels.py::test_wrong"]],
    )
