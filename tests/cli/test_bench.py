"""The benchmarks: they run, a wrong result cannot be timed, and their arithmetic and baselines are right."""

import ast
import ctypes
import graphlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _bench, _native
from mixprec._bench import harness
from mixprec._bench.baselines import cublaslt, deepgemm, pytorch
from mixprec._bench.cases import gemms, host_time, on_cpu
from mixprec._bench.harness import CUBLAS, DEEPGEMM, OURS, TORCH, Candidate, Case, Unsupported
from mixprec._bench.harness.cpu import Cpu
from mixprec._bench.harness.cpu_memory import peak_mib
from mixprec._bench.harness.host_clock import host_sampler
from mixprec._bench.harness.isolation import Child, Setting
from mixprec._bench.report import compare, publish, records, tables
from mixprec._bench.report.targets import judge
from support import ROOT
from support.cli_tools import error_of, json_of, text_of

COMMAND = [sys.executable, "-m", "mixprec", "bench"]
ON_CPU = ["--device", "cpu", "--tiny", "--without", TORCH]
ON_GPU = ["--device", "cuda", "--tiny", "--timeout", "600"]


def run(*arguments, status=0, **options):
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stdout + result.stderr
    return result


def results_of(*arguments, **options):
    return {each["case"]: each for each in json.loads(run(*arguments, "--json", **options).stdout)["results"]}


def environment_with(folder, source):
    """Python runs the source as it starts, in the command and in its child."""
    (folder / "sitecustomize.py").write_text(source)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def environment_without(folder, *modules):
    return environment_with(folder, f"import sys; sys.modules.update(dict.fromkeys({modules!r}))")


def on_gpu(job, *arguments, without=(TORCH,)):
    """Run a job in a process of its own, since the benchmarks choose CuPy's stream and PyTorch's settings."""
    pytest.importorskip("cupy")
    child = Child(Setting("cuda", True, without), 600)
    try:
        answer = child.call(job, *arguments)
    finally:
        child.close()
    assert "failed" not in answer, answer
    return answer


@pytest.fixture(autouse=True)
def _same_environment(monkeypatch):
    """Restore the variables that `Child` sets."""
    pytest.importorskip("typer")
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(name, "1")


# The package.


def imported_by(path, name):
    """Every module that the file imports, within functions and for annotations too."""
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def test_the_suite_has_no_import_cycle_and_no_entry_point_of_its_own():
    top = Path(_bench.__file__).parent
    files = {
        ".".join([_bench.__name__, *path.relative_to(top).with_suffix("").parts]).removesuffix(".__init__"): path
        for path in top.rglob("*.py")
    }
    imports = {name: set(imported_by(path, name)) for name, path in files.items()}
    order = list(graphlib.TopologicalSorter({name: imports[name] & files.keys() for name in files}).static_order())
    assert (
        order.index("mixprec._bench.harness.gpu")
        < order.index("mixprec._bench.jobs")
        < order.index("mixprec._bench.suite")
    )
    assert [name for name in files if "mixprec._cli" in imports[name] or "__main__" in files[name].read_text()] == []


# Whole runs.


@pytest.mark.gpu
@pytest.mark.full
def test_every_gpu_case_that_needs_no_grouped_kernel_of_pytorchs_has_sound_baselines():
    """Those kernels run only on hardware, and so does the next test."""
    pytest.importorskip("cupy")
    assert " 0 with a failure" in run("--all", *ON_GPU, "--skip", "groups=", "--skip", "experts").stdout


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full, pytest.mark.hardware])]
)
def test_every_case_is_checked_and_timed(tmp_path, device):
    pytest.importorskip("cupy" if device == "cuda" else "matplotlib")
    isas = [word for isa in _native.cpu_isas()[:2] for word in ("--instructions", isa)]
    options = ON_GPU if device == "cuda" else ["--device", "cpu", "--tiny", "--rounds", "2", *isas]
    result = run("--all", *options, "--save", tmp_path / "run.json", cwd=ROOT)
    report = records.load(tmp_path / "run.json")
    assert {each["case"] for each in report["results"]} == set(report["suite"])
    assert {"commit", "mixprec", "gpu" if device == "cuda" else "cpu"} <= set(report["machine"])
    for each in report["results"]:
        assert each["case"] in result.stdout
        for side in each["sides"].values():
            runs_once = each["case"].startswith(("examples/", "the command"))
            assert len(side["samples"]) == (1 if runs_once else report["rounds"])
            has_noisy_4_bits = "4, stochastic" in each["case"] or "Linear nvfp4" in each["case"]
            assert 0 <= side["error"] < (0.2 if has_noisy_4_bits else 0.13)
    for verdict in judge(report, report["instructions"][0]):
        assert verdict.target.title in result.stdout
        needs_pytorch = verdict.target.baselines[:1] in ((TORCH,), ("PyTorch to bf16",))
        if verdict.target.tags.startswith(("generate", "from_pretrained")) and "transformers" not in report["machine"]:
            continue
        if not needs_pytorch or (device == "cpu" and "torch" in report["machine"]):
            assert any(map(verdict.target.covers, report["suite"].values())), verdict.target.title


def test_the_default_run_on_a_bare_cpu_is_a_short_table_beside_numpy(tmp_path):
    env = {**environment_without(tmp_path, "torch", "gfloat", "matplotlib", "cupy"), "CUDA_VISIBLE_DEVICES": ""}
    lines = run("--tiny", "--save", tmp_path / "run", env=env).stdout.splitlines()
    results = records.load(tmp_path / "run")["results"]
    assert (len(lines) < 25, lines[2].split()[-4:]) == (True, ["NumPy", "copy", "ml_dtypes", "PyTorch"])
    assert {each["case"].split()[0] for each in results} == {"matmul", "cast", "quantize"}
    assert "PyTorch is missing in 4 of the cases: it is not installed" in lines
    for each in results:
        assert ("NumPy" if each["flops"] else "copy") in each["sides"]
    assert "needs matplotlib" in run("--tiny", "--plot", tmp_path / "run.png", status=1, env=env).stderr


@pytest.mark.gpu
def test_the_default_run_on_a_gpu_needs_no_baseline_but_a_copy(tmp_path):
    pytest.importorskip("cupy")
    no_cublas = "\nimport cuda.pathfinder as p\ndef load(name, real=p.load_nvidia_dynamic_lib):\n"
    no_cublas += "    if name == 'cublasLt': raise p.DynamicLibNotFoundError(name)\n    return real(name)\n"
    no_cublas += "p.load_nvidia_dynamic_lib = load"
    env = environment_with(tmp_path, f"import sys; sys.modules.update(torch=None, deep_gemm=None){no_cublas}")
    text = run(*ON_GPU, "--save", tmp_path / "run", env=env).stdout
    results = records.load(tmp_path / "run")["results"]
    assert {each["case"].split()[0] for each in results} == {"matmul", "cast", "quantize"}
    for each in results:
        assert set(each["sides"]) == ({OURS} if each["flops"] else {OURS, "copy"})
    assert "cuBLASLt is missing in 3 of the cases: it cannot be loaded" in text
    assert "DeepGEMM is missing in 1 of the cases: it is not installed" in text


@pytest.mark.gpu
def test_a_gpu_without_cupy_gets_one_line(tmp_path):
    result = run("--tiny", status=1, env=environment_without(tmp_path, "cupy"))
    assert (result.stdout, result.stderr.count("\n"), "needs CuPy" in result.stderr) == ("", 1, True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_users_shapes_are_the_ones_measured(device):
    pytest.importorskip("cupy" if device == "cuda" else "numpy")
    options = ON_CPU if device == "cpu" else [*ON_GPU, "--without", TORCH]
    results = results_of("33x1x70", "5x3", *options)
    products = {name: each["flops"] for name, each in results.items() if each["flops"]}
    assert products == {f"matmul {kind} 33x1x70": 2 * 33 * 70 for kind in ("bf16", "e4m3 per tensor", "e4m3 blocks")}
    assert results["cast fp32 to bf16, 5x3"]["bytes"] == 15 * (4 + 2)
    assert all(name.endswith(("33x1x70", "5x3")) for name in results)


def test_a_shape_too_large_for_memory_fails_its_cases():
    results = results_of("999999999x999999999", "--only", "cast", *ON_CPU, status=1)
    assert [each["failed"].split(":")[0] for each in results.values()] == ["MemoryError"] * 2


@pytest.mark.gpu
def test_a_short_case_on_the_gpu_can_be_run_again_for_a_profiler(tmp_path):
    pytest.importorskip("cupy")
    name, options = "matmul e4m3 blocks 40x144x256", ["--skip", "groups", "--without", TORCH]
    # So small a product is far from the target in TFLOP/s.
    run(*ON_GPU, *options, "--only", name, "--save", tmp_path / "run")
    assert f"Profiled {name}: mixprec" in run("--profile", "--load", tmp_path / "run", *options).stdout


@pytest.mark.gpu
@pytest.mark.hardware
def test_the_real_baselines_compute_the_products(real_cublaslt):
    pytest.importorskip("cupy")
    results = results_of("256x384x512", "--all", *ON_GPU)
    assert len(results) == len(gemms.KINDS)
    for name, kind in gemms.KINDS.items():
        if not kind.is_fp8 or _native.device_info(0)[1] == 90:
            result = results[f"matmul {name} 256x384x512"]
            assert CUBLAS in result["sides"], result


def test_filters_choose_cases():
    def names(*options):
        return json_of("bench", *ON_CPU, "--list", *options)["cases"]

    assert names("--only", "to e5m2", "--only", "load", "--skip", "stochastic") == [
        "cast fp32 to e5m2, nearest",
        "load one tensor",
    ]
    assert names("--skip", "e4m3", "--skip", "bf16 to", "--skip", "quantize") == [
        "matmul bf16 128x128x128",
        "cast fp32 to bf16, nearest",
        "cast fp32 to bf16, stochastic",
    ]


def test_a_run_out_of_time_keeps_its_most_telling_case(tmp_path):
    env = environment_with(tmp_path, "import time; time.sleep(1)")
    options = ["--only", "to fp16, nearest", "--only", "to e4m3, nearest", "--seconds", "1"]
    assert "with 1 case not run" in run(*ON_CPU, *options, "--save", tmp_path / "run", env=env).stdout
    assert [each["case"] for each in records.load(tmp_path / "run")["results"]] == ["cast fp32 to e4m3, nearest"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_stopped_in_a_hang_prints_and_saves_what_it_has(tmp_path, number):
    env = environment_with(tmp_path, "import time, mixprec; mixprec.quantize = lambda *a, **k: time.sleep(600)")
    # A shell's background job ignores SIGINT, and so would its children.
    command = ["env", "--default-signal=INT", *COMMAND, *ON_CPU, "--json", "--save", tmp_path / "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env) as process:
        assert any(line.startswith("[2/") for line in process.stderr)
        process.send_signal(number)
        out, err = process.communicate()  # It returns only when the child, which shares the pipes, has gone too.
    assert (process.returncode, err) == (128 + number, f"mixprec: stopped by {number.name}\n")
    assert json.loads(out) == records.load(tmp_path / "run")
    assert [each["case"] for each in json.loads(out)["results"]] == ["matmul bf16 128x128x128"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--save old --device cpu --tiny --only nothing", "leave no case"),
        ("--save old --rounds 0", "--rounds"),
        ("--save old --device tpu", "pass one of cpu, cuda"),
        ("--save old --without cuDNN", "pass one of cuBLASLt"),
        ("--save old 4096", "write MxNxK"),
        ("--save old 4x0x4", "write MxNxK"),
        ("--save .", "is a directory"),
        ("--save old/run.json", "not a folder"),
        ("--save old --plot run.gif", "ends in one of"),
        ("--save old --tune --device cpu", "only for a GPU"),
        ("--save old --device cuda --instructions sse2", "needs --device cpu"),
        ("--save old --list", "--save does nothing beside --list"),
        ("--tune --plot run.png", "--plot does nothing beside --tune"),
        ("--load list 8x8", "SHAPE does nothing beside --load"),
        ("--publish old", "takes its run from --load"),
        ("--plans sm_70x80", "sm_80 or later"),
        ("--load old", "cannot be read as JSON"),
        ("--device cuda:0", "CUDA_VISIBLE_DEVICES"),
        ("--load missing", "No such file"),
        ("--save old --against list", "not a saved run"),
    ],
)
def test_bad_arguments_get_one_line_and_lose_nothing(tmp_path, monkeypatch, arguments, message):
    if "--plot" in arguments:
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_text("earlier results")
    (tmp_path / "list").write_text("[]")
    assert message in error_of("bench", *arguments.split())
    assert (tmp_path / "old").read_text() == "earlier results"


def test_a_gpu_that_is_asked_for_must_be_there(no_gpu_env):
    assert "needs a GPU" in run("--device", "cuda", status=1, env=no_gpu_env).stderr


def misbehave(backend, how):
    if how == "raise":
        raise ValueError("wrong\nand more")
    if how == "crash":
        os._exit(1)
    if how == "hang":
        time.sleep(600)
    return {"threads": os.environ["OMP_NUM_THREADS"]}


def test_a_crash_or_a_hang_costs_one_case():
    child = Child(Setting("cpu", True), 2)
    answers = [child.call(misbehave, how) for how in ("raise", "crash", "hang", "behave")]
    child.close()
    assert "in misbehave" in answers[0].pop("tracebacks")[OURS]
    lost = {"failed": "the process crashed, or took over 2 s"}
    assert answers == [{"failed": "ValueError: wrong"}, lost, lost, {"threads": str(mxp.get_num_threads())}]


# Checks.


def spoil(result):
    """Multiply the first array that a case returns by 1.2, or by 2 if it holds only powers of two."""
    while isinstance(result, tuple):
        result = result[0]
    array = result.scale if isinstance(result, mxp.Quantized) else result
    array[...] = array * (2 if str(array.dtype) == "float8_e8m0fnu" else 1.2)


def test_every_check_of_an_array_notices_a_wrong_one():
    skipped = ("examples/", "the command", "import", "analyze", "lost_updates")  # They give no array.
    for entry in on_cpu.entries(Cpu(tiny=True)):
        if not entry.name.startswith(skipped):
            case = entry.make()
            result = case.ours.runs[0]()
            case.ours.check(result)
            spoil(result)
            with pytest.raises(AssertionError, match="is off by"):
                case.ours.check(result)


def normal_numbers(gpu):
    first, second = (gpu.normal((100, 500), seed).get().ravel().astype(np.float64) for seed in (0, 1))
    moments = [np.mean(first**power) for power in (1, 2, 4)]
    return {"moments": moments, "products": [np.mean(first * second), np.mean(first[1:] * first[:-1])]}


@pytest.mark.gpu
def test_the_gpus_data_is_normal_and_independent():
    answer = on_gpu(normal_numbers)
    assert answer["moments"] == pytest.approx([0, 1, 3], abs=0.02, rel=0.05)
    assert answer["products"] == pytest.approx([0, 0], abs=0.02)


def check_wrong_products(gpu, gemm):
    from mixprec._bench.cases.products import Product

    product = Product(gpu, gemm)
    case, y = product.case(), product.sets[0].y
    error = harness.checked(case, case.ours)
    y[-1] = y[-2]
    with pytest.raises(AssertionError, match="is off by"):
        product.check(y)
    harness.checked(case, case.ours)
    with pytest.raises(AssertionError, match="is off by" if product.kind.accumulate else "were not written"):
        harness.checked(case, Candidate([lambda: y], product.check))
    return {"error": error}


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "groups"), [("bf16", 3), ("e4m3 tiles +=", 0)])
def test_a_product_with_one_wrong_row_or_none_written_is_refused(kind, groups):
    assert 0 < on_gpu(check_wrong_products, gemms.Gemm(kind, 40, 144, 256, groups=groups))["error"] < 0.003


def test_a_wrong_baseline_is_not_timed_and_a_wrong_result_of_ours_stops_the_case():
    def check(result):
        assert result == 1, "not one"
        return 0.25

    def absent():
        raise Unsupported("not here")

    right, wrong = Candidate([lambda: 1], check), Candidate([lambda: 2], check)
    case = Case(right, {"right": lambda: right, "wrong": lambda: wrong, "absent": absent})
    result = harness.measure(case, {OURS: right}, Cpu(tiny=True), 3)
    assert {name: side["error"] for name, side in result["sides"].items()} == {OURS: 0.25, "right": 0.25}
    assert (result["unserved"], result["broken"]) == ({"absent": "not here"}, {"wrong": "AssertionError: not one"})
    with pytest.raises(AssertionError, match="not one"):
        harness.measure(case, {OURS: wrong}, Cpu(tiny=True), 3)


def test_memory_that_a_call_takes_is_seen():
    assert 31 < peak_mib(lambda: np.ones(2**22)) < 40


# Host times.


def test_the_host_clock_uses_every_run_before_it_repeats_one():
    calls, count = [], 5000
    sample = host_sampler([partial(calls.append, index) for index in range(count)], tiny=False)
    while len(calls) < count:
        assert sample() > 0
    assert calls[:count] == [*range(1, count), 0]


def distinct_shapes(backend, name):
    backend.tiny = False
    entries = host_time.on_cpu(backend) if isinstance(backend, Cpu) else host_time.on_gpu(backend)
    runs = next(entry for entry in entries if name in entry.name).make().ours.runs
    return {"runs": len(runs), "shapes": len({tuple(each.shape for each in run.args) for run in runs})}


@pytest.mark.parametrize("name", ["matmul", "quantize"])
@pytest.mark.parametrize(("device", "count"), [("cpu", 2048), pytest.param("cuda", 8448, marks=pytest.mark.gpu)])
def test_every_timed_call_has_a_shape_of_its_own(name, device, count):
    answer = on_gpu(distinct_shapes, name) if device == "cuda" else distinct_shapes(Cpu(tiny=True), name)
    assert answer == {"runs": count, "shapes": count}


@pytest.mark.gpu
def test_launches_are_dropped_only_while_the_host_is_timed():
    pytest.importorskip("cupy")
    if b"libcudart.so" not in Path(_native.__file__).read_bytes() or not shutil.which("cc"):
        pytest.skip("needs a C compiler and the shared CUDA runtime")
    options = [*ON_GPU, "--without", TORCH, "--only", "host time", "--json"]
    # The command fails if a checked call launches nothing, or if a timed call has no launch dropped.
    report = json.loads(subprocess.check_output([ROOT / "bench/drop_launches.sh", *COMMAND, *options]))
    assert [each["case"].endswith(", launch dropped") for each in report["results"]] == [True] * 7


# Arithmetic.


def test_candidates_take_turns_and_each_starts_a_round():
    clock = iter(range(9))
    samples = harness.interleave(dict.fromkeys("abc", lambda: next(clock)), 3)
    assert samples == {"a": [0, 5, 7], "b": [1, 3, 8], "c": [2, 4, 6]}


def choose_among_ways(gpu):
    def sampler(way, brief):
        if way.runs == "refused":
            raise Unsupported("no")
        return iter(way.runs).__next__

    # One way is lucky in its first sample. Those that are slowest in it have no second one to give.
    times = [[7], "refused", [1, 9, 9, 9], [6], [3, 2, 2, 2], [4, 4, 4, 4], [5, 1, 5, 5]]
    gpu.tiny, gpu.sampler = False, sampler
    return {"chosen": gpu.fastest([Candidate(each, None) for each in times]).runs}


@pytest.mark.gpu
def test_a_baseline_runs_in_its_fastest_way():
    assert on_gpu(choose_among_ways) == {"chosen": [3, 2, 2, 2]}


def test_the_median_and_its_spread_ignore_an_outlier():
    summary = harness.summarise([4, 100, 5, 3, 2])
    assert (summary["seconds"], summary["spread"]) == (4, 0.5)


def result_of(name, ours, unsupported=(), broken=(), **baselines):
    sides = {
        side: {"seconds": seconds, "spread": 0.02, "error": 0} for side, seconds in {OURS: ours, **baselines}.items()
    }
    notes = {"unserved": dict.fromkeys(unsupported, "no"), "broken": dict.fromkeys(broken, "no")}
    return {"case": name, "instructions": None, "flops": 1400e12, "bytes": 0, "sides": sides, **notes}


def report_of(tag, results, planned=(), **machine):
    suite = {name: [tag] for name in [*planned, *(each["case"] for each in results)]}
    heading = {"device": "cuda", "tiny": False, "rounds": 9, "instructions": [None], "suite": suite}
    return {**heading, "machine": {"commit": "abc", "date": "2001-02-03", **machine}, "results": results}


@pytest.mark.parametrize(
    ("tag", "results", "planned", "mean", "word"),
    [
        ("bf16", [result_of("a", 1, cuBLASLt=2), result_of("b", 1, cuBLASLt=0.72)], [], 1.2, "met"),
        ("bf16", [result_of("a", 1, cuBLASLt=2), result_of("b", 1, cuBLASLt=0.32)], [], 0.8, "short"),
        ("ragged", [result_of("a", 1, cuBLASLt=2), result_of("b", 1, cuBLASLt=0.72)], [], 1.2, "short in 1"),
        ("ragged", [result_of("a", 2, cuBLASLt=4, PyTorch=1)], [], 0.5, "short"),
        ("ragged", [result_of("a", 1, cuBLASLt=1)], ["b"], 1, "met so far"),
        ("ragged", [result_of("a", 1, broken=[TORCH], cuBLASLt=1)], [], 1, "PyTorch missing in 1"),
        ("ragged", [result_of("a", 1, cuBLASLt=1), result_of("b", 1, [CUBLAS])], [], 1, "cuBLASLt missing in 1"),
        ("ragged", [result_of("a", 1, [CUBLAS], PyTorch=2)], [], 2, "cuBLASLt missing in 1"),
        ("ragged", [result_of("a", 2, [CUBLAS], PyTorch=1)], [], 0.5, "short, cuBLASLt missing in 1"),
        ("ragged", [result_of("a", 1, [CUBLAS, TORCH])], [], None, "cuBLASLt missing in 1, PyTorch missing in 1"),
        ("ragged", [result_of("a", 1, [DEEPGEMM], cuBLASLt=1)], [], 1, "met"),
        ("ragged", [], ["a"], None, "not measured"),
        ("ragged", [{"case": "a", "instructions": None, "failed": "why"}], [], None, "1 FAILED"),
        ("headline", [result_of("a", 1)], [], 1400, "met"),
        ("headline", [result_of("a", 2)], [], 700, "short"),
        ("new shapes", [result_of("a", 12e-6)], [], 12, "short"),
    ],
)
def test_verdicts(tag, results, planned, mean, word):
    report = report_of(tag, results, planned)
    (verdict,) = (each for each in judge(report, None) if each.target.tags == tag)
    assert (verdict.mean if verdict.values else None, verdict.word) == (mean and pytest.approx(mean), word)
    assert f"| {word} |" in next(row for row in tables.target_table(report).splitlines() if verdict.target.title in row)
    under_the_floor = tag == "bf16"  # Both bf16 cases have a shape under 0.95, which is a target of its own.
    assert len(list(tables.shortfalls(report))) == word.startswith("short") + under_the_floor


def test_the_table_gives_our_speed_over_each_baselines_or_says_that_it_is_missing():
    results = [result_of("a", 2, [DEEPGEMM], cuBLASLt=3), result_of("b", 1, broken=[CUBLAS], DeepGEMM=0.5)]
    report = report_of("block scales", [*results, {"case": "c", "instructions": None, "failed": "why"}])
    assert tables.case_rows(report) == [
        ["Case", "Time", "Spread", "Rate", "Error", "cuBLASLt", "DeepGEMM"],
        ["a", "2.00 s", "2%", "700 TFLOP/s", "0e+00", "1.50", "missing"],
        ["b", "1.00 s", "2%", "1400 TFLOP/s", "0e+00", "BROKEN", "0.50"],
        ["c", "FAILED", "", "", "", "", ""],
    ]
    assert list(tables.problems(report)) == [
        "DeepGEMM is missing in 1 of the cases: no",
        "BROKEN: cuBLASLt in b: no",
        "FAILED: c: why",
    ]


def test_a_time_on_the_cpu_must_lie_under_its_target():
    results = [result_of("a", 1.9, copy=1), result_of("b", 2.1, copy=1)]
    report = {**report_of("analyze", results), "device": "cpu"}
    assert "| `analyze` | copy | 2.00 | 1.90-2.10, short in 1 |" in tables.target_table(report)
    assert list(tables.shortfalls(report)) == ["Short: b: 2.10 against copy; target 2.00"]


def test_a_comparison_marks_only_changes_beyond_the_spread():
    old = report_of("bf16", [result_of(name, 1, cuBLASLt=1) for name in "abcd"], driver="1")
    news = [result_of("a", 0.5, cuBLASLt=1), result_of("b", 2, cuBLASLt=2), result_of("c", 1.03, cuBLASLt=1)]
    first, _, *rows, mean, rest = compare.comparison(old, report_of("bf16", news, driver="2"))
    assert first == "driver: 1 -> 2"
    assert [row.split()[3:] for row in rows] == [
        ["2.000", "1.000", "faster"],
        ["0.500", "0.500", "SLOWER"],
        ["0.971", "1.000"],
    ]
    assert (mean.split()[-1], rest) == ("0.990", "Cases in only the old run: 1; only the new: 0")


def test_a_new_run_is_compared_with_a_saved_one(tmp_path):
    slow = {**result_of("cast fp32 to bf16, 8x8", 1e6), "instructions": _native.get_cpu_isa()}
    records.save(tmp_path / "old", {**report_of("narrow", [slow]), "device": "cpu", "tiny": True})
    assert "  faster\n" in run("8x8", *ON_CPU, "--against", tmp_path / "old").stdout
    assert "no case in common" in error_of("bench", "8x8", "--device", "cpu", "--against", tmp_path / "old")
    assert "no case in common" in error_of("bench", "9x8", *ON_CPU, "--against", tmp_path / "old")


@pytest.mark.parametrize(
    "damage", [{"sides": {}}, {"flops": None}, {"case": 3}, {"sides": {"mixprec": {"seconds": "1"}}}]
)
def test_a_damaged_run_is_named(tmp_path, damage):
    records.save(tmp_path / "run", report_of("bf16", [result_of("a", 1), {**result_of("b", 1), **damage}]))
    assert "is damaged: result 2" in error_of("bench", "--load", tmp_path / "run")


@pytest.mark.parametrize("brief", [False, True])
def test_the_chart_is_drawn_from_a_saved_run(tmp_path, brief):
    image = pytest.importorskip("matplotlib.image")
    results = [{**result_of(str(size), 1, cuBLASLt=size / 2000), "curve": ["bf16", size]} for size in (1024, 4096)]
    records.save(tmp_path / "run", {**report_of("bf16", results), "brief": brief})
    text_of("bench", "--load", tmp_path / "run", "--plot", tmp_path / "run.png")
    colours = set(map(bytes, (image.imread(tmp_path / "run.png")[..., :3] * 255).round().astype("u1").reshape(-1, 3)))
    assert {bytes.fromhex("0072b2"), bytes.fromhex("009e73")} <= colours  # A line or a bar for each side.


# The docs.


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_tables_in_the_docs_are_those_of_the_saved_runs(device):
    text, path = (ROOT / "docs/reference/performance.md").read_text("utf-8"), ROOT / f"bench/results/{device}.json"
    if path.exists():
        assert publish.updated(text, records.load(path)) == text, f"run: mixprec bench --load {path} --publish PAGE"
    else:
        assert tables.target_table({"device": device, "instructions": [None], "suite": {}, "results": []}) in text


def test_only_a_real_run_reaches_the_docs(tmp_path):
    page, saved = tmp_path / "page.md", tmp_path / "run"
    before = "a\n<!-- published: cpu -->\nkept\n<!-- end -->\nb\n<!-- published: cuda -->\n"
    page.write_text(f"{before}stale\n<!-- end -->\nc")
    report = report_of("ragged", [result_of("a", 1, cuBLASLt=1.25)], gpu="A card")
    records.save(saved, report)
    text_of("bench", "--load", saved, "--publish", page)
    filled = page.read_text("utf-8")
    assert "| ragged sizes | cuBLASLt or PyTorch | 0.95 | 1.25 | 1.25 | 1 of 1 | met |" in filled
    assert ("A card" in filled, "stale" in filled, filled.startswith(before), filled[-2:]) == (True, False, True, "\nc")
    for key in ("tiny", "brief"):
        records.save(saved, {**report, key: True})
        assert "a run of --all, without --tiny" in error_of("bench", "--load", saved, "--publish", page)
    assert page.read_text("utf-8") == filled
    with pytest.raises(ValueError, match="needs a line"):
        publish.updated(before, report)


# Tuning.


@pytest.mark.gpu
def test_tuning_keeps_each_candidates_time_and_saves_the_winner_even_of_a_tuned_product(tmp_path, monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setenv("MIXPREC_CACHE_DIR", str(tmp_path / "cache"))
    plans = gemms.plans(gemms.Gemm("e4m3 tiles +=", 40, 144, 256), *_native.device_info(0)[1:])
    for _ in range(2):
        assert "Speedup" in run("--tune", *ON_GPU, "--only", "e4m3 tiles", "--save", tmp_path / "run").stdout
        (tuned,) = json.loads((tmp_path / "run").read_text())["results"]
        tiles, variants = tuned["phases"]
        cheapest = [(plan["name"], list(plan["cluster"]), round(plan["clocks"])) for plan in plans[:3]]
        cheapest = [each for each in cheapest if each[2] <= 2 * cheapest[0][2]]
        tried = [
            (each["plan"]["kernel"], each["plan"]["cluster"], each["model_clocks"]) for each in tiles["candidates"]
        ]
        assert len(cheapest) > 1
        assert tried[: len(cheapest)] == cheapest
        assert all(
            each["seconds"] > 0 and each["has_same_bits"] for each in tiles["candidates"] + variants["candidates"]
        )
        (table,) = (tmp_path / "cache").glob("*.json")
        winner = variants["candidates"][variants["winner"]]["plan"]
        assert json.loads(table.read_text())["plans"] == {variants["problem"]: {**winner, "phases": 2}}


@pytest.mark.skipif(not _native.HAS_CUDA, reason="needs the cost model")
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_the_plans_of_a_product_have_different_names(capability):
    for kind in gemms.KINDS:
        names = list(map(gemms.plan_name, gemms.plans(gemms.Gemm(kind, 4096, 4096, 4096), capability, 132)))
        assert len(set(names)) == len(names)


# The baselines' calls.


def test_block_scaled_cases_have_rows_that_cublaslt_takes():
    for gemm in [*gemms.GEMMS, *(gemm for gemm, _, _ in gemms.suite(tiny=True))]:
        if gemms.KINDS[gemm.kind].has_block_scales:
            assert [end % 8 for end in gemm.ends] == [0] * (gemm.groups or 1), gemm
            assert (gemm.n % 16, gemm.k % 16, min(np.diff([0, *gemm.ends])) > 0) == (0, 0, True), gemm


@pytest.fixture
def real_cublaslt():
    try:
        cublaslt.library()
    except Unsupported:
        pytest.skip("needs cuBLASLt")


def test_the_ctypes_agree_with_the_header(tmp_path):
    pathfinder = pytest.importorskip("cuda.pathfinder")
    include = pathfinder.find_nvidia_header_directory("cublas")
    if not (include and shutil.which("nvcc")):
        pytest.skip("needs nvcc and cublasLt.h")
    claims = [f"sizeof(cublasLtMatmulHeuristicResult_t) == {ctypes.sizeof(cublaslt.Heuristic)}"]
    for field, _ in cublaslt.Heuristic._fields_:
        claims.append(
            f"offsetof(cublasLtMatmulHeuristicResult_t, {field}) == {getattr(cublaslt.Heuristic, field).offset}"
        )
    for name, value in cublaslt.CONSTANTS.items():
        prefix = {"CUDA": "", "COMPUTE": "CUBLAS_", "OP": "CUBLAS_", "STATUS": "CUBLAS_"}.get(
            name.split("_")[0], "CUBLASLT_"
        )
        claims.append(f"{prefix}{name} == {value}")
    for name, types in cublaslt.SIGNATURES.items():
        # 0 stands for a pointer, and any other number for an integer of that size.
        sizes = [0 if each is ctypes.c_void_p or hasattr(each, "contents") else ctypes.sizeof(each) for each in types]
        claims.append(f"std::is_same_v<decltype(sizes(cublasLt{name})), Sizes<{', '.join(map(str, sizes))}>>")
    source = """
        #include <cublasLt.h>
        #include <cstddef>
        #include <type_traits>
        template <int...> struct Sizes {};
        template <class... T> Sizes<(std::is_pointer_v<T> ? 0 : sizeof(T))...> sizes(cublasStatus_t (*)(T...));
    """
    (tmp_path / "claims.cpp").write_text(source + "".join(f"static_assert({claim});\n" for claim in claims))
    command = ["nvcc", "-std=c++17", "-Xcompiler", f"-idirafter,{include}", "-c", "claims.cpp"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def products_by_the_fake_cublaslt(gpu):
    from mixprec._bench.cases.products import Product
    from support.fake_cublaslt import FakeLibrary

    fake = FakeLibrary(cublaslt.library())
    cublaslt.library = lambda: fake
    seen = {}
    for gemm, _, _ in gemms.suite(tiny=True):
        product = Product(gpu, gemm, rotates=False)
        harness.checked(product.case(), product.cublas())
        seen[gemm.kind] = fake.seen[-1]
    with pytest.raises(Unsupported, match="no algorithm"):
        Product(gpu, gemms.Gemm("e4m3 per tensor", 40, 145, 256)).cublas()
    return seen


@pytest.mark.gpu
def test_what_cublaslt_is_told_describes_our_product(real_cublaslt):
    seen = on_gpu(products_by_the_fake_cublaslt)
    assert set(seen) == set(gemms.KINDS)
    assert {kind for kind in seen if seen[kind]["fast"]} == {"e4m3 unpromoted"}
    assert {kind: seen[kind]["compute"] for kind in seen if seen[kind]["compute"] != 68} == {"tf32": 77}
    assert {kind: seen[kind]["modes"] for kind in seen if any(seen[kind]["modes"])} == {
        "e4m3 per row": (3, 3),
        "e4m3 blocks": (5, 4),
        "e4m3 tiles +=": (4, 4),
    }


def fp8_gemm_nt(a, b, d, c=None, recipe=None):
    """DeepGEMM's function on Hopper: what it requires of its arguments, and then the product in float64."""
    values = []
    for (codes, scales), height in zip((a, b), recipe[:2], strict=True):
        rows, depth = codes.shape
        assert (str(codes.dtype), codes.is_contiguous(), recipe[2]) == ("torch.float8_e4m3fn", True, 128)
        assert scales.shape == (-(-rows // height), -(-depth // 128))
        # Scales in any other layout are refused or, for 1x128, copied by a kernel that would be timed too.
        assert scales.is_contiguous() if height > 1 else scales.stride() == (1, -(-rows // 4) * 4)
        steps = scales.repeat_interleave(height, 0).repeat_interleave(128, 1)[:rows, :depth]
        values.append(codes.double() * steps)
    assert (c is d and str(d.dtype) == "torch.float32") if recipe[1] == 1 else c is None
    d.copy_(values[0] @ values[1].T + (0 if c is None else c))


@pytest.mark.parametrize("kind", ["e4m3 blocks", "e4m3 tiles +="])
def test_deepgemm_is_asked_for_our_product(monkeypatch, rng, kind):
    torch, gemm = pytest.importorskip("torch"), gemms.Gemm(kind, 40, 144, 336)
    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(fp8_gemm_nt=fp8_gemm_nt))
    deepgemm.require_supported(gemm, 90)
    arrays, exact = pytorchs_arrays(torch, gemm, rng)
    result = deepgemm.call(gemms.KINDS[kind], arrays)()
    assert np.linalg.norm(result.double().numpy() - exact) < 0.005 * np.linalg.norm(exact)
    with pytest.raises(Unsupported, match="only on Hopper"):
        deepgemm.require_supported(gemm, 100)


def test_a_baseline_that_is_installed_but_cannot_load_is_missing(tmp_path, monkeypatch):
    (tmp_path / "needy.py").write_text("raise OSError('no libcuda')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Unsupported, match="cannot be imported: OSError: no libcuda"):
        harness.baseline_module("needy")


def pytorchs_arrays(torch, gemm, rng):
    """The product's arrays as CPU tensors, and its exact result."""
    kind, batch = gemms.KINDS[gemm.kind], (gemm.batch,) * (gemm.batch > 1)
    shapes = (*batch, gemm.m, gemm.k), (*((gemm.groups,) if gemm.groups else batch), gemm.n, gemm.k)
    x, w = (kind.operand(rng.standard_normal(shape, np.float32), side) for side, shape in enumerate(shapes))
    left, right = ((each.dequantize() if kind.is_fp8 else each).astype(np.float64) for each in (x, w))
    exact, bias, offsets = left @ right.mT, None, None
    if gemm.groups:
        offsets = np.array([8, 24, gemm.m], np.int32)
        exact = exact[np.searchsorted(offsets, np.arange(gemm.m), "right"), np.arange(gemm.m)]
    if kind.bias:
        bias = mxp.cast(16 * rng.standard_normal(gemm.n), kind.out)
        exact += bias.astype(np.float64)
    arrays = {"x": x, "w": w, "y": mxp.cast(0 * exact, kind.out), "bias": bias, "offsets": offsets}
    return gemms.Arrays(**mxp.asarray(arrays, like=torch.empty(0))), exact


ONLY_ON_A_GPU = ("e4m3 blocks", "e4m3 tiles +=", "bf16 x.T@w +=")


@pytest.mark.parametrize(
    "gemm", [gemm for gemm, _, _ in gemms.suite(True) if gemm.kind not in ONLY_ON_A_GPU], ids=lambda gemm: gemm.name
)
def test_pytorch_is_asked_for_our_product(monkeypatch, rng, gemm):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda name: None)
    arrays, exact = pytorchs_arrays(torch, gemm, rng)
    for way in pytorch.ways(gemms.KINDS[gemm.kind], arrays):
        assert np.linalg.norm(way().double().numpy() - exact) < 0.005 * np.linalg.norm(exact)


@pytest.mark.parametrize("k", [256, 512])
def test_pytorch_accepts_our_block_scales(rng, k):
    """Fake tensors go through the checks of its CUDA operator, with no GPU."""
    torch = pytest.importorskip("torch")
    from torch._subclasses import FakeTensorMode

    (x, w, y, *_), _ = pytorchs_arrays(torch, gemms.Gemm("e4m3 blocks", 40, 384, k), rng)

    def fake(real):
        return torch.empty(2**20, dtype=real.dtype, device="cuda").as_strided(real.shape, real.stride())

    with FakeTensorMode():
        x, w = (SimpleNamespace(data=fake(q.data), scale=fake(q.scale), block=q.block, ndim=2) for q in (x, w))
        (way,) = pytorch.ways(gemms.KINDS["e4m3 blocks"], gemms.Arrays(x, w, y, None, None))
        assert (way().shape, way().dtype) == (y.shape, y.dtype)
