"""The benchmarks: they run, a wrong result cannot be timed, and their arithmetic and rivals are right."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import compare
import cublaslt
import gemms
import harness
import mixprec as mxp
import publish
import records
import tables
import torch_products
from cpu import Cpu
from cpu_memory import peak_mib
from harness import CUBLAS, OURS, TORCH, Case, Contender, Unserved
from isolation import Child, Setting
from mixprec import _native
from targets import TARGETS, judge

BENCH = Path(__file__).resolve().parents[1] / "bench"


def run(program, *arguments, **options):
    command = [sys.executable, BENCH / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def on_gpu(job, *arguments, cublas=False):
    """In a process of its own, since the benchmarks choose CuPy's stream and PyTorch's settings."""
    pytest.importorskip("cupy")
    child = Child(Setting("cuda", True, cublas), 600)
    try:
        answer = child.call(job, *arguments)
    finally:
        child.close()
    assert "failed" not in answer, answer["failed"]
    return answer


@pytest.fixture(autouse=True)
def _same_environment(monkeypatch):
    """Child sets these."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(name, "1")


# Whole runs.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])])
def test_every_case_is_checked_and_timed(tmp_path, device):
    pytest.importorskip("cupy" if device == "cuda" else "gfloat")
    path, levels = tmp_path / "new" / "run.json", _native.cpu_levels()[:2]
    options = ["--rounds", "1"] if device == "cuda" else ["--rounds", "2", "--instructions", *levels]
    result = run("run.py", "--device", device, "--tiny", "--no-cublas", *options, "--json", path)
    assert result.returncode == 0, result.stdout + result.stderr
    report = records.load(path)
    assert {each["case"] for each in report["results"]} == set(report["suite"])
    assert {"commit", "mixprec", "gpu" if device == "cuda" else "cpu"} <= set(report["machine"])
    for each in report["results"]:
        assert each["case"] in result.stdout
        for side in each["sides"].values():
            assert len(side["samples"]) == (1 if "examples/" in each["case"] else report["rounds"])
            assert 0 <= side["error"] < 0.13
    for verdict in judge(report, report["instructions"][0]):
        needs_pytorch = verdict.target.rivals[:1] in ((TORCH,), ("PyTorch to bf16",))
        if not needs_pytorch or (device == "cpu" and "torch" in report["machine"]):
            assert any(map(verdict.target.covers, report["suite"].values())), verdict.target.title


@pytest.mark.gpu
def test_a_short_case_on_the_gpu_can_be_run_again_for_a_profiler(tmp_path):
    pytest.importorskip("cupy")
    options = ["--quick", "--only", "e4m3 blocks", "cast", "--rounds", "2", "--json", tmp_path / "run"]
    result = run("run.py", "--device", "cuda", "--tiny", "--no-cublas", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    # So small a product is far from the target in TFLOP/s.
    assert "Short: matmul e4m3 blocks 36x144x256: " in result.stdout
    result = run("worst.py", tmp_path / "run")
    assert (result.returncode, "== matmul e4m3 blocks 36x144x256\n" in result.stdout) == (0, True), result.stderr


@pytest.mark.gpu
@pytest.mark.hardware
def test_the_real_cublaslt_computes_the_16_bit_products(tmp_path, real_cublaslt):
    pytest.importorskip("cupy")
    result = run("run.py", "--device", "cuda", "--tiny", "--only", "matmul bf16", "fp16", "--json", tmp_path / "run")
    assert result.returncode == 0, result.stdout + result.stderr
    products = [each for each in records.load(tmp_path / "run")["results"] if each["flops"]]
    assert products
    assert all(CUBLAS in each["sides"] for each in products)


def test_filters_choose_cases():
    def names(*options):
        return run("run.py", "--device", "cpu", "--tiny", "--list", *options).stdout.splitlines()

    assert names("--only", "to e5m2", "load", "--skip", "stochastic") == [
        "cast fp32 to e5m2, nearest",
        "load one tensor",
    ]
    assert names("--only", "cast fp32", "--quick") == ["cast fp32 to bf16, nearest", "cast fp32 to bf16, stochastic"]


def test_a_run_out_of_time_keeps_its_most_telling_case(tmp_path):
    options = ["--only", "dequantize", "matmul", "--seconds", "1e-9", "--json", tmp_path / "run"]
    result = run("run.py", "--device", "cpu", "--tiny", *options)
    assert (result.returncode, "with 2 cases not run" in result.stdout) == (0, True)
    assert [each["case"] for each in records.load(tmp_path / "run")["results"]] == [
        "matmul e4m3 blocks 128^3, emulate=None"
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run.py --json old --only nothing", "leave no case"),
        ("run.py --json old --rounds 0", "--rounds must be"),
        ("run.py --json old --device cuda", "finds no GPU"),
        ("run.py --json .", "is a folder"),
        ("run.py --json old/run.json", "not a folder"),
        ("sweep.py --json old --bands 0", "--bands must be"),
        ("compare.py old old", "cannot be read as JSON"),
        ("compare.py missing old", "No such file"),
        ("compare.py list list", "not written by bench/run.py"),
    ],
)
def test_bad_arguments_get_one_line_and_lose_nothing(tmp_path, no_gpu_env, arguments, message):
    (tmp_path / "old").write_text("earlier results")
    (tmp_path / "list").write_text("[]")
    env = {**no_gpu_env, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    result = run(*arguments.split(), cwd=tmp_path, env=env)
    assert (result.returncode > 0, message in result.stderr, "Traceback" in result.stderr) == (True, True, False)
    assert (tmp_path / "old").read_text() == "earlier results"


def misbehave(place, how):
    if how == "raise":
        raise ValueError("wrong\nand more")
    if how == "crash":
        os._exit(1)
    if how == "hang":
        time.sleep(600)
    return {"threads": os.environ["OMP_NUM_THREADS"]}


def test_a_crash_or_a_hang_costs_one_case():
    child = Child(Setting("cpu", True, False), 2)
    answers = [child.call(misbehave, how) for how in ("raise", "crash", "hang", "behave")]
    child.close()
    lost = {"failed": "the process crashed, or took over 2 s"}
    assert answers == [{"failed": "ValueError: wrong"}, lost, lost, {"threads": str(mxp.get_num_threads())}]


# Checks.


def spoil(result):
    """A fifth more in the first array that a case returns."""
    while isinstance(result, tuple):
        result = result[0]
    array = result.scale if isinstance(result, mxp.Quantized) else result
    array[...] = array * 1.2


def test_every_check_of_an_array_notices_a_wrong_one():
    skipped = ("examples/", "import", "analyze", "lost_updates")  # They give no array.
    for entry in Cpu(tiny=True).entries():
        if not entry.name.startswith(skipped):
            case = entry.make()
            result = case.ours.runs[0]()
            case.ours.check(result)
            spoil(result)
            with pytest.raises(AssertionError, match="is off by"):
                case.ours.check(result)


def check_wrong_products(gpu, gemm):
    from gpu_products import Product

    product = Product(gpu, gemm)
    case, y = product.case(), product.sets[0].y
    error = harness.checked(case, case.ours)
    y[-1] = y[-2]
    with pytest.raises(AssertionError, match="is off by"):
        product.check(y)
    harness.checked(case, case.ours)
    with pytest.raises(AssertionError, match="is off by" if product.kind.accumulate else "were not written"):
        harness.checked(case, Contender([lambda: y], product.check))
    return {"error": error}


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "groups"), [("bf16", 3), ("e4m3 tiles +=", 0)])
def test_a_product_with_one_wrong_row_or_none_written_is_refused(kind, groups):
    assert 0 < on_gpu(check_wrong_products, gemms.Gemm(kind, 36, 144, 256, groups=groups))["error"] < 0.003


def test_a_wrong_rival_is_not_timed_and_a_wrong_result_of_ours_stops_the_case():
    def check(result):
        assert result == 1, "not one"
        return 0.25

    def absent():
        raise Unserved("not here")

    right, wrong = Contender([lambda: 1], check), Contender([lambda: 2], check)
    case = Case(right, {"right": lambda: right, "wrong": lambda: wrong, "absent": absent})
    result = harness.measure(case, {OURS: right}, Cpu(tiny=True), 3)
    assert {name: side["error"] for name, side in result["sides"].items()} == {OURS: 0.25, "right": 0.25}
    assert (result["unserved"], result["broken"]) == ({"absent": "not here"}, {"wrong": "AssertionError: not one"})
    with pytest.raises(AssertionError, match="not one"):
        harness.measure(case, {OURS: wrong}, Cpu(tiny=True), 3)


def test_memory_that_a_call_takes_is_seen():
    assert 31 < peak_mib(lambda: np.ones(2**22)) < 40


# Arithmetic.


def test_contenders_take_turns_and_each_starts_a_round():
    clock = iter(range(9))
    samples = harness.interleave(dict.fromkeys("abc", lambda: next(clock)), 3)
    assert samples == {"a": [0, 5, 7], "b": [1, 3, 8], "c": [2, 4, 6]}


def test_the_median_and_its_spread_ignore_an_outlier():
    summary = harness.summarise([4, 100, 5, 3, 2])
    assert (summary["seconds"], summary["spread"]) == (4, 0.5)


def result_of(name, ours, unserved=(), broken=(), **rivals):
    sides = {side: {"seconds": seconds, "spread": 0.02, "error": 0} for side, seconds in {OURS: ours, **rivals}.items()}
    notes = {"unserved": dict.fromkeys(unserved, "no"), "broken": dict.fromkeys(broken, "no")}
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
        ("ragged", [result_of("a", 1, broken=[TORCH], cuBLASLt=1)], [], 1, "met so far"),
        ("ragged", [result_of("a", 1, cuBLASLt=1), result_of("b", 1, [CUBLAS, TORCH])], [], 1, "met"),
        ("ragged", [result_of("a", 1, [CUBLAS, TORCH])], [], None, "not measured"),
        ("ragged", [{"case": "a", "instructions": None, "failed": "why"}], [], None, "1 FAILED"),
        ("headline", [result_of("a", 1)], [], 1400, "met"),
        ("headline", [result_of("a", 2)], [], 700, "short"),
        ("host", [result_of("a", 12e-6)], [], 12, "short"),
    ],
)
def test_verdicts(tag, results, planned, mean, word):
    report = report_of(tag, results, planned)
    (verdict,) = (each for each in judge(report, None) if each.target.tags == tag)
    assert (verdict.mean if verdict.values else None, verdict.word) == (mean and pytest.approx(mean), word)
    assert f"| {word} |" in next(row for row in tables.target_table(report).splitlines() if verdict.target.title in row)
    assert len(list(tables.shortfalls(report))) == word.startswith("short")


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


def test_the_chart_is_drawn_from_a_saved_run(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    results = [{**result_of(str(size), 1, cuBLASLt=size / 2000), "curve": ["bf16", size]} for size in (1024, 4096)]
    records.save(tmp_path / "run", report_of("bf16", results))
    assert run("chart.py", tmp_path / "run", tmp_path / "run.png").returncode == 0
    colours = set(map(bytes, (image.imread(tmp_path / "run.png")[..., :3] * 255).round().astype("u1").reshape(-1, 3)))
    assert {bytes.fromhex("0072b2"), bytes.fromhex("009e73")} <= colours  # A line for each side.


# The docs.


def test_the_tables_in_the_docs_are_those_of_the_saved_runs():
    text = publish.PAGE.read_text("utf-8")
    assert publish.updated(text, publish.RESULTS) == text, "run bench/publish.py"


def test_only_a_real_run_reaches_the_docs(tmp_path):
    page = "a\n<!-- bench/publish.py: cpu -->\nstale\n<!-- end -->\nb\n<!-- bench/publish.py: cuda -->\n<!-- end -->\nc"
    empty = publish.updated(page, tmp_path)
    assert (empty.count("not measured"), "stale" in empty) == (sum(map(len, TARGETS.values())), False)
    report = report_of("ragged", [result_of("a", 1, cuBLASLt=1.25)], gpu="A card")
    records.save(tmp_path / "cuda.json", report)
    filled = publish.updated(empty, tmp_path)
    assert "| ragged sizes | cuBLASLt or PyTorch | 0.90 | 1.25 | 1.25 | 1 of 1 | met |" in filled
    assert ("A card" in filled, "\nb\n" in filled, filled.endswith("\nc")) == (True, True, True)
    with pytest.raises(SystemExit, match="needs a line"):
        publish.updated(page.replace("<!-- end -->", "", 1), tmp_path)
    records.save(tmp_path / "cuda.json", {**report, "tiny": True})
    with pytest.raises(SystemExit, match="without --tiny"):
        publish.updated(page, tmp_path)


# The sweep.


@pytest.mark.gpu
def test_the_sweep_times_every_plan(tmp_path):
    pytest.importorskip("cupy")
    options = ["--only", "e4m3 tiles", "--bands", "1", "2", "--rounds", "1", "--json", tmp_path / "sweep"]
    result = run("sweep.py", "--tiny", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    (swept,) = json.loads((tmp_path / "sweep").read_text())["results"]
    plans = gemms.plans(gemms.Gemm("e4m3 tiles +=", 36, 144, 256), *_native.device_info(0)[1:])
    assert [(each["kernel"], tuple(each["cluster"])) for each in swept["tiles"]] == [
        (plan["kernel"], plan["cluster"]) for plan in plans
    ]
    best = min(swept["tiles"], key=lambda each: each["seconds"])
    stages = set(range(2, best["stages"] + 1)) if plans[0]["family"] == "sm90" else {best["stages"]}
    assert {each["stages"] for each in swept["settings"]} == stages
    assert swept["choice"]["plan"] == swept["tiles"][0]["plan"]
    assert swept["loss"] == pytest.approx(
        max(0, 1 - swept["fastest"]["seconds"] / swept["choice"]["seconds"]), abs=1e-3
    )


def sweep_with_a_kernel_that_is_one_bit_off(gpu):
    import sweep

    gemm = gemms.Gemm("bf16", 36, 144, 256)
    trials, plan = sweep.Trials(gpu, gemm), gemms.plans(gemm, gpu.capability, gpu.sms)[-1]
    runs = trials._case.ours.runs
    real = runs[0]

    def flipped():
        real().view(np.uint16)[7, 7] ^= 1

    runs[0] = flipped
    with pytest.raises(RuntimeError) as error:
        trials.timed([plan], 1)
    return {"message": str(error.value)}


@pytest.mark.gpu
def test_the_sweep_refuses_a_plan_that_changes_a_bit():
    assert "bits differ" in on_gpu(sweep_with_a_kernel_that_is_one_bit_off)["message"]


@pytest.mark.skipif(not _native.HAS_CUDA, reason="needs the cost model")
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_the_plans_of_a_product_have_different_names(capability):
    for kind in gemms.KINDS:
        names = list(map(gemms.plan_name, gemms.plans(gemms.Gemm(kind, 4096, 4096, 4096), capability, 132)))
        assert len(set(names)) == len(names)


# The rivals' calls.


@pytest.fixture
def real_cublaslt():
    pathfinder = pytest.importorskip("cuda.pathfinder")
    try:
        cublaslt.library()
    except pathfinder.DynamicLibNotFoundError:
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
    from fake_cublaslt import FakeLibrary
    from gpu_products import Product

    fake = FakeLibrary(cublaslt.library())
    cublaslt.library = lambda: fake
    seen = {}
    for gemm, _, _ in gemms.suite(tiny=True):
        product = Product(gpu, gemm, rotates=False)
        harness.checked(product.case(), product.cublas())
        seen[gemm.kind] = fake.seen[-1]
    with pytest.raises(Unserved, match="no algorithm"):
        Product(gpu, gemms.Gemm("e4m3 per tensor", 36, 145, 256)).cublas()
    return seen


@pytest.mark.gpu
def test_what_cublaslt_is_told_describes_our_product(real_cublaslt):
    seen = on_gpu(products_by_the_fake_cublaslt, cublas=True)
    assert set(seen) == set(gemms.KINDS)
    assert {kind for kind in seen if seen[kind]["fast"]} == {"e4m3 unpromoted"}
    assert {kind: seen[kind]["compute"] for kind in seen if seen[kind]["compute"] != 68} == {"tf32": 77}
    assert {kind: seen[kind]["modes"] for kind in seen if any(seen[kind]["modes"])} == {
        "e4m3 per row": (3, 3),
        "e4m3 blocks": (5, 4),
        "e4m3 tiles +=": (4, 4),
    }


def pytorchs_arrays(torch, gemm, rng):
    """On the CPU, with the exact result."""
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
    return torch_products.Arrays(**mxp.asarray(arrays, like=torch.empty(0))), exact


ONLY_ON_A_GPU = ("e4m3 blocks", "e4m3 tiles +=", "bf16 x.T@w +=")


@pytest.mark.parametrize(
    "gemm", [gemm for gemm, _, _ in gemms.suite(True) if gemm.kind not in ONLY_ON_A_GPU], ids=lambda gemm: gemm.name
)
def test_pytorch_is_asked_for_our_product(monkeypatch, rng, gemm):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda name: None)
    arrays, exact = pytorchs_arrays(torch, gemm, rng)
    for way in torch_products.ways(gemms.KINDS[gemm.kind], arrays):
        assert np.linalg.norm(way().double().numpy() - exact) < 0.005 * np.linalg.norm(exact)


@pytest.mark.parametrize("k", [256, 512])
def test_pytorch_accepts_our_block_scales(rng, k):
    """Fake tensors go through the checks of its CUDA operator, with no GPU."""
    torch = pytest.importorskip("torch")
    from torch._subclasses import FakeTensorMode

    (x, w, y, *_), _ = pytorchs_arrays(torch, gemms.Gemm("e4m3 blocks", 36, 384, k), rng)

    def fake(real):
        return torch.empty(2**20, dtype=real.dtype, device="cuda").as_strided(real.shape, real.stride())

    with FakeTensorMode():
        x, w = (SimpleNamespace(data=fake(q.data), scale=fake(q.scale), block=q.block, ndim=2) for q in (x, w))
        (way,) = torch_products.ways(gemms.KINDS["e4m3 blocks"], torch_products.Arrays(x, w, y, None, None))
        assert (way().shape, way().dtype) == (y.shape, y.dtype)
