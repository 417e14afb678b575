"""`mixprec check`: that it passes, that it reaches every kernel, and that each defect is reported as what it is."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from mixprec import _native
from mixprec._check import checks_for
from mixprec._check.gemms import kernels_of, named_kernels
from mixprec._core.device import CPU
from mixprec._ops import tensor_core_models as models
from support import TESTS
from support.backends import CuPy, gpu_model
from support.cli_tools import error_of, run

pytest.importorskip("typer")

PLANTED = TESTS / "support/planted.py"
BASELINE, BEST = _native.cpu_isas()[0], _native.cpu_isas()[-1]

needs_two_isas = pytest.mark.skipif(BEST == BASELINE, reason="this CPU has one instruction set")


def report_of(*arguments):
    status, out, _ = run("check", "--json", *arguments)
    facts = json.loads(out, parse_constant=pytest.fail)
    assert (status, facts["passed"]) in ((0, True), (1, False))
    return facts


def planted_command(defects, names, *arguments):
    pairs = ",".join(f"{defect}={name}" for name, defect in defects.items())
    return [sys.executable, PLANTED, pairs, "check", "--quick", "--only", ",".join(names), *arguments]


def planted(defects, names, *arguments):
    """The checks of a run that must fail, by name."""
    result = subprocess.run(planted_command(defects, names, "--json", *arguments), capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    facts = json.loads(result.stdout, parse_constant=pytest.fail)
    assert not facts["passed"]
    return {each["name"]: each for each in facts["checks"]}


def verdicts(checks):
    return [each["verdict"] for each in checks.values()]


def small_kernels(count, accum_mode="promoted"):
    """The last of this GPU's list, as the names of their checks and the names that planted.py knows them by."""
    kernels = [
        (name, f"kernel{each['kernel']}") for name, each in kernels_of(0).items() if each["accum_mode"] == accum_mode
    ]
    return zip(*kernels[-count:], strict=True)


def test_with_no_gpu_each_instruction_set_is_checked(no_gpu_env):
    command = [sys.executable, "-m", "mixprec", "check", "--quick"]
    result = subprocess.run(command, env=no_gpu_env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "No GPU is checked" in result.stdout
    assert re.fullmatch(r"Passed: \d+ quick checks? on the CPU alone, in \d+ s\.", result.stdout.splitlines()[-1])
    assert all(f"] {isa}-matmul\n" in result.stderr for isa in _native.cpu_isas())
    assert all(f"] {isa}-softmax\n" in result.stderr for isa in _native.cpu_isas()[1:])


def test_a_gpu_that_the_kernels_cannot_use_is_not_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr("mixprec._cli.check.cuda_available", lambda: False)
    monkeypatch.setattr("mixprec._cli.machine.gpu_count", lambda: (1, ""))
    monkeypatch.setattr("mixprec._cli.machine.why_unusable", lambda device: "it is too old")
    monkeypatch.setattr(_native, "device_info", lambda device: ("A card", 75, 10), raising=False)
    assert "No GPU is checked: it is too old." in run("check", "--quick", "--only", f"{BASELINE}-matmul")[1]


@pytest.mark.full
def test_the_whole_check_passes_on_the_cpu():
    assert report_of("--device", "cpu")["passed"]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [["--quick"], pytest.param([], marks=pytest.mark.full)], ids=["quick", "whole"])
def test_every_kernel_of_this_gpu_passes(size):
    facts = report_of(*size, "--timeout", 300)
    assert [each for each in facts["checks"] if each["verdict"] != "passed" or not each["cases"]] == []
    family = "sm90" if _native.device_info(0)[1] == 90 else "sm80"
    has_a100_smem = _native.device_info(0)[1] == 80
    count = sum(
        each["family"] == family and (has_a100_smem or "deep" not in each["name"]) for each in _native.gemm_kernels()
    )
    assert len({each["name"] for each in facts["checks"] if each["name"].startswith(family)}) == count
    assert (facts["device"], facts["machine"]["gpus"][0]["name"]) == ("cuda:0", _native.device_info(0)[0])


@needs_two_isas
def test_every_launch_of_the_extension_is_reached():
    before = _native.launch_counts()
    assert {"cast", "adamw", "rowwise"} < before.keys()
    for check in checks_for(CPU, quick=True):
        if check.processor.isa == BEST and "matmul" not in check.name:
            for case in check.cases:
                case.prepare()
    assert [name for name, count in _native.launch_counts().items() if count == before[name]] == []


@pytest.mark.gpu
def test_each_kernel_meets_every_main_loop_in_every_cluster_and_fills_the_gpu():
    checks, sms = {each.name: each.cases for each in checks_for(0, quick=False)}, _native.device_info(0)[2]
    for name, kernel in kernels_of(0).items():
        loops = {(pair, (False, False)) for pair in itertools.product(("e4m3", "e5m2"), repeat=2)}
        if kernel["accum_mode"] == "chained":
            loops |= {(("fp32", "fp32"), (False, False))}
            loops |= set(itertools.product([("bf16",) * 2, ("fp16",) * 2], itertools.product((False, True), repeat=2)))
        if kernel["accum_mode"] == "3xtf32":
            loops = {(("fp32", "fp32"), transposed) for transposed in ((False, True), (True, False), (True, True))}
        clusters = [(1, 1), (2, 1), (1, 2)] if kernel["family"] == "sm90" and sms > 1 else [(1, 1)]
        passes = [(exact, list(cases)) for exact, cases in itertools.groupby(checks[name], lambda case: case.integers)]
        assert [exact for exact, _ in passes] == ([True, False] if models.model_of(0) else [True])
        for _, cases in passes:
            assert {case.kernel for case in cases} == {kernel["kernel"]}
            met = {((case.formats, case.transposed), case.cluster) for case in cases}
            assert met == set(itertools.product(loops, clusters))
            assert max(case.shape[2] for case in cases) > 2 * kernel["stages"] * kernel["tile_k_bytes"]
            outputs = max(case.shape[0] * case.shape[1] * (case.batch or [1])[0] for case in cases)
            assert outputs > 2 * sms * kernel["tile"][0] * kernel["tile"][1]


@pytest.mark.skipif(not _native.HAS_CUDA, reason="this build has no CUDA")
def test_each_gemm_kernel_has_a_name_of_its_own():
    names = list(named_kernels(_native.gemm_kernels()))
    assert len(names) == len(_native.gemm_kernels())
    assert {"sm90-chained-128x256", "sm90-chained-128x128-ping-pong", "sm80-promoted-16x32"} <= set(names)


@needs_two_isas
def test_defects_in_an_instruction_set_are_named_and_the_rest_still_run():
    defects = {"ulp": "wrong_element", "amax": "hang", "mean": "crash", "cumsum": "cuda_error"}
    names = [f"{BEST}-{name}" for name in (*defects, "AdamW")]
    checks = planted(dict(zip(names, defects.values(), strict=False)), names, "--device", "cpu", "--timeout", "10")
    assert (list(checks), verdicts(checks)) == (names, ["wrong result", "hang", "fault", "fault", "passed"])
    wrong, hung, crashed, raised, _ = (each["failure"] for each in checks.values())
    assert (wrong["case"]["shape"], wrong["index"], wrong["wrong_elements"]) == ([1, 5], [0, 4], 1)
    assert wrong["actual"] == {"value": "0.30000001192092896", "bits": "0x3e99999a"}
    assert len(wrong["inputs"]["x"]["bits"].split()) == 5
    assert hung["message"] == "no answer came in 10 s"
    assert f"signal {signal.SIGSEGV.value}" in crashed["message"]
    assert "illegal memory access" in raised["message"]


@needs_two_isas
def test_a_crash_of_the_reference_is_not_blamed_on_the_kernel():
    checks = planted({f"{BASELINE}-ulp": "crash"}, [f"{BEST}-ulp"], "--device", "cpu")
    assert verdicts(checks) == ["error"]


@needs_two_isas
def test_the_table_names_a_failure():
    command = planted_command({f"{BEST}-ulp": "wrong_element"}, [f"{BEST}-ulp", f"{BEST}-amax"], "--device", "cpu")
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search(r"^casts .* wrong result in 1\nquantisation .* passed$", result.stdout, re.MULTILINE)
    assert f"{BEST}-ulp  1x5  result[0, 4] is 0.3" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("FAILED: 1 of 2 quick checks on the CPU alone")


@pytest.mark.gpu
def test_a_hang_and_a_fault_in_a_gemm_kernel_are_named_and_the_rest_still_run():
    names, kernels = small_kernels(3)
    checks = planted(dict(zip(kernels, ("hang", "cuda_error"), strict=False)), names, "--timeout", "20")
    assert verdicts(checks) == ["hang", "fault", "passed"]


@pytest.mark.gpu
@pytest.mark.hardware
def test_a_kernel_that_really_spins_or_traps_costs_only_its_own_check():
    CuPy()
    names, kernels = small_kernels(3)
    checks = planted(dict(zip(kernels, ("spin", "trap"), strict=False)), names, "--timeout", "15")
    assert verdicts(checks) == ["hang", "fault", "passed"]


@pytest.mark.gpu
def test_wrong_kernels_are_found_on_integers():
    names, kernels = small_kernels(4)
    checks = planted(dict(zip(kernels, ("wrong_element", "no_store", "stray_store"), strict=False)), names)
    assert verdicts(checks) == ["wrong result"] * 3 + ["passed"]
    wrong, unwritten, stray, _ = (each["failure"] for each in checks.values())
    m, n, k = wrong["case"]["shape"]
    assert (m, 5 <= n <= 8, k, wrong["index"], wrong["case"]["integers"]) == (1, True, 1, [0, 4], True)
    assert (unwritten["case"]["shape"], unwritten["actual"]["value"]) == ([1, 1, 1], "nan")
    assert stray["result"] == "padding after the rows"


@pytest.mark.gpu
def test_a_kernel_that_rounds_unlike_the_others_is_not_blamed_on_the_model():
    gpu_model()
    names, kernels = small_kernels(2, "chained")
    checks = planted({kernels[0]: "other_order"}, names)
    assert verdicts(checks) == ["wrong result", "passed"]
    assert not checks[names[0]]["failure"]["case"]["integers"]


@pytest.mark.gpu
def test_an_fp32_op_just_outside_its_bound_is_wrong():
    checks = planted({"softmax": "slightly_off"}, ["softmax"])
    assert verdicts(checks) == ["wrong result", "passed", "passed", "passed"]
    assert checks["softmax"]["failure"]["case"]["format"] == "fp32"


@pytest.mark.gpu
def test_a_wrong_model_is_not_blamed_on_the_kernels(monkeypatch):
    other = "h100" if gpu_model() == "ada" else "ada"
    monkeypatch.setitem(models._BY_CAPABILITY, _native.device_info(0)[1], other)
    names, _ = small_kernels(2)
    facts = report_of("--quick", "--only", ",".join([*names, "matmul", "ulp"]))
    assert (facts["model"], facts["passed"]) == (other, False)
    assert [each["verdict"] for each in facts["checks"]] == ["wrong model"] * 3 + ["passed"]


@pytest.mark.gpu
def test_a_gpu_with_no_model_is_checked_on_integers(monkeypatch):
    monkeypatch.setattr(models, "_BY_CAPABILITY", {})
    (name,), _ = small_kernels(1)
    status, out, _ = run("check", "--quick", "--only", name)
    assert (status, "emulate has no model of it" in out) == (0, True)
    assert re.search(r"^GEMM kernels, promoted +1 +[1-9]\d* .* passed$", out, re.MULTILINE)


@needs_two_isas
def test_stopping_the_command_during_a_hang_leaves_no_process():
    command = planted_command({f"{BEST}-ulp": "hang"}, [f"{BEST}-ulp"], "--device", "cpu", "--timeout", "3600")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            assert process.stderr.readline() == f"[1/1] {BEST}-ulp\n"
            assert process.stderr.readline() == "hanging\n"
            process.terminate()
            # The pipe ends only when the child process, which shares it, has gone too.
            assert process.communicate(timeout=300)[1] == "mixprec: stopped by SIGTERM\n"
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise


def test_wrong_options_are_refused():
    assert "device is 'tpu'; pass 'cpu', 'cuda' or 'cuda:N'" in error_of("check", "--device", "tpu")
    assert "device is ''" in error_of("check", "--device", "")
    assert "GPU" in error_of("check", "--device", "cuda:99")
    assert "--only is 'sofmax'" in error_of("check", "--device", "cpu", "--only", "matmul,sofmax")
    assert "--timeout" in error_of("check", "--timeout", "0")
