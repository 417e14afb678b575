"""What a run of the tests says about those that it left out."""

import os
import subprocess
import sys

import pytest

ON_A_GPU = """
import pytest

@pytest.mark.gpu
def test_that_runs(): pass

@pytest.mark.gpu
def test_that_skips(): pytest.importorskip("absent_library.part")

def test_on_the_cpu(): pass
"""


def summary(folder, *arguments):
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (folder / "test_some.py").write_text(ON_A_GPU)
    (folder / "test_lost.py").write_text("import pytest\npytest.importorskip('absent_library')")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "support.run_summary", "--gpu-log=log", *arguments]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    lines = subprocess.check_output(command, cwd=folder, env=environment, text=True).splitlines()
    return lines[-3:-1], (folder / "log").read_text()


def test_a_run_counts_its_gpu_tests_and_names_a_missing_library(tmp_path):
    missing = "Skipped because absent_library is missing: all of test_lost.py, 1 single test(s)"
    assert summary(tmp_path) == ([missing, "1 GPU test(s) ran"], "test_some.py::test_that_runs\n")


def test_a_gpu_test_that_skips_has_not_run(tmp_path):
    lines, log = summary(tmp_path, "-k", "skips or cpu")
    assert (lines[-1], log) == ("No GPU test ran", "")


def test_parallel_workers_log_each_test_once(tmp_path):
    pytest.importorskip("xdist")
    assert summary(tmp_path, "-n", "2")[1] == "test_some.py::test_that_runs\n"
