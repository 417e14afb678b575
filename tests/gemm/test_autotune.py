"""`autotune` around real calls. test_autotune_search.py has the tuner's decisions and its tables."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native, _tuning
from support import TESTS, backends, child_environment
from support.checks import assert_same_bits, assert_values, decoded, exactly_scaled, integers, normal
from support.streams import CuPyStreams, TorchStreams

M, N, K = 24, 72, 160


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    """A function that gives the phases that have been saved for each problem."""
    monkeypatch.setenv("MIXPREC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_tuning, "SAMPLES", 1)  # A simulated launch is slow.

    def phases():
        tables = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
        return [plan["phases"] for table in tables for plan in table["plans"].values()]

    yield phases
    if _native.HAS_CUDA:
        _native.clear_tuned_plans()


def test_on_the_cpu_it_changes_nothing_and_writes_nothing(rng, tmp_path):
    a, b = integers(rng, (M, K), "bf16"), integers(rng, (K, N), "bf16")
    product = mxp.autotune()(mxp.matmul)(a, b, out_dtype="fp32", emulate="h100")
    np.testing.assert_array_equal(product, decoded(a) @ decoded(b))
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", backends.cases(backends.ThroughGpu, backends.Device, backends.CuPy, backends.TorchCuda))
def test_each_call_accumulates_once_with_the_emulated_bits(rng, gpu, saved):
    gpu, a, b, total = gpu(), normal(rng, (M, K), "bf16"), normal(rng, (K, N), "bf16"), normal(rng, (M, N))
    out = gpu.put(total)

    def step():
        mxp.matmul(gpu.put(a), gpu.put(b), out=out, accumulate=True, **gpu.options)
        assert_same_bits(gpu.get(out), mxp.matmul(a, b, out=total, accumulate=True, emulate=gpu.model))

    with mxp.autotune():
        step(), step(), step()
    step()
    assert saved() == [2]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "view",
    [lambda x: x[1 : M + 1, 3 : N + 3], lambda x: x[:M, :N][::-1], lambda x: x[::2, ::2]],
    ids=["window", "reversed", "strided"],
)
def test_the_trials_touch_nothing_around_a_strided_output(rng, view, saved):
    gpu, a, b = backends.CuPy(), exactly_scaled(rng, (M, K), (1, 128)), exactly_scaled(rng, (N, K), (128, 128))
    expected = normal(rng, (2 * M, 2 * N))
    whole = gpu.put(expected)
    with mxp.autotune():
        mxp.matmul(gpu.put_quantized(a), gpu.put_quantized(b).T, out=view(whole))
    view(expected)[...] = decoded(a) @ decoded(b).T + 0.0
    assert_values(gpu.get(whole), expected)
    assert saved() == [1]


@pytest.mark.gpu
def test_groups_batches_and_split_k(rng, saved):
    a, b, bias = integers(rng, (M, K), "bf16"), integers(rng, (3, K, N), "bf16"), integers(rng, N, "fp32")
    stack = decoded(a) @ decoded(b) + bias
    x, w, options = mxp.to_device(a), mxp.to_device(b), {"bias": mxp.to_device(bias), "out_dtype": "fp32"}
    with mxp.autotune():
        grouped = mxp.grouped_matmul(x, w, [5, 5, M], **options)
        batches = [mxp.matmul(x, w, split_k=split_k, **options) for split_k in (1, 2)]
        along_k = mxp.grouped_matmul(x.T, x, [5, M], out_dtype="fp32")
    np.testing.assert_array_equal(mxp.to_host(along_k), [each.T @ each for each in np.split(decoded(a), [5])])
    np.testing.assert_array_equal(mxp.to_host(grouped), np.concatenate([stack[0, :5], stack[2, 5:]]))
    np.testing.assert_array_equal(list(map(mxp.to_host, batches)), [stack, stack])
    assert saved() == [1, 1, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", backends.cases(CuPyStreams, TorchStreams))
def test_a_capture_starts_no_trials_and_is_not_spoiled_by_earlier_ones(rng, gpu, saved):
    gpu, a = gpu(), integers(rng, (N, K), "bf16")
    x = gpu.put(a)
    with mxp.autotune():
        mxp.matmul(x[:M], x.T, out_dtype="fp32")
        results, replay = gpu.capture(lambda: [mxp.matmul(rows, x.T, out_dtype="fp32") for rows in (x[:M], x)])
    replay()
    for result in results:
        np.testing.assert_array_equal(gpu.get(result), decoded(a)[: len(result)] @ decoded(a).T)
    assert saved() == [1]


@pytest.mark.gpu
def test_threads_tune_the_same_product_together_and_an_error_still_saves(rng, saved):
    a = integers(rng, (M, K), "bf16")
    x = mxp.to_device(a)
    with pytest.raises(KeyError), mxp.autotune(), ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda _: mxp.to_host(mxp.matmul(x, x.T, out_dtype="fp32")), range(9)))
        mxp.matmul(x, x.T, out_dtype="fp32")  # The others may all have come while the first was queueing its trials.
        raise KeyError
    np.testing.assert_array_equal(results, [decoded(a) @ decoded(a).T] * 9)
    mxp.matmul(x[:3], x.T)  # The region has ended.
    with mxp.autotune():
        pass
    assert saved() == [2]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16", "blockwise"])
def test_a_models_training_steps_keep_their_bits_and_both_passes_are_tuned(recipe, saved):
    from support.torch_tools import assert_same, batch, mxt, network, results

    backends.TorchCuda()

    def train():
        model = network(recipe).cuda()
        optimizer = mxt.AdamW(model.parameters())
        steps = []
        for step in range(2):
            steps.append([each.cpu() for each in results(model, batch(step).cuda())])
            optimizer.step()
        return steps

    expected = train()
    with mxp.autotune():
        assert_same(train(), expected)
    assert_same(train(), expected)
    # Each of the two layers has three products. In fp8 a layer's dgrad is the same problem as the other's forward.
    assert saved() == [2] * {"bf16": 6, "blockwise": 4}[recipe]


# What is launched, as a preloaded shim sees it.

PRELUDE = f"""
import ctypes, json, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np, mixprec as mxp
from mixprec import _native, _tuning
from mixprec._bench.cases import gemms

_tuning.SAMPLES = 1
launches, waits, kernel, smem, dropped = (
    ctypes.c_size_t.in_dll(ctypes.CDLL(None), name)
    for name in ("launches", "waits", "last_kernel", "last_smem_bytes", "dropped_kernel")
)
x, w = (mxp.to_device(mxp.cast(np.ones((rows, {K})), "bf16")) for rows in ({M}, {N}))
plans = gemms.plans(gemms.Gemm("bf16", {M}, {N}, {K}), *_native.device_info(0)[1:])

def launched(plan=None):
    _native.force_gemm_plan(*([plan["kernel"], plan["cluster"], plan["stages"]] if plan else [None]))
    before = launches.value
    mxp.matmul(x, w.T)
    _native.force_gemm_plan(None)
    return launches.value - before, kernel.value, smem.value
"""


@pytest.fixture
def run_shimmed(tmp_path):
    if b"libcudart.so.13" not in Path(_native.__file__).read_bytes() or not shutil.which("cc"):
        pytest.skip("a shim needs a C compiler, and a build with CUDA 13's shared runtime")
    shim, env = tmp_path / "launches.so", child_environment()
    subprocess.run(["cc", "-shared", "-fPIC", TESTS / "support/shims/launches.c", "-o", shim, "-ldl"], check=True)
    env["LD_PRELOAD"] = f"{shim}:{env.get('LD_PRELOAD', '')}"
    return lambda code: json.loads(subprocess.check_output([sys.executable, "-c", PRELUDE + code], env=env))


@pytest.mark.gpu
def test_a_call_never_waits_and_a_forced_one_tries_nothing(run_shimmed):
    forced, first, waits = run_shimmed("""
with mxp.autotune():
    before = waits.value
    counts = [launched(plan)[0] for plan in (plans[-1], None, None, None)]
    print([*counts[:2], waits.value - before])
""")
    assert (forced, first > 6, waits) == (1, True, 0)


@pytest.mark.gpu
def test_every_thread_of_a_later_process_launches_the_saved_plan(run_shimmed, tmp_path):
    name = run_shimmed("""
with mxp.autotune():
    launched()
print(json.dumps(plans[-1]["name"]))
""")
    (path,) = tmp_path.glob("*.json")
    table = json.loads(path.read_text())
    for plan in table["plans"].values():
        plan.update(kernel=name, cluster=[1, 1], stages=0, balanced=False, phases=2)
    path.write_text(json.dumps(table))
    first, other_thread, in_region, wanted, model = run_shimmed("""
calls = [launched(), ThreadPoolExecutor().submit(launched).result(), mxp.autotune()(launched)()]
print(json.dumps([*calls, launched(plans[-1] | {"cluster": (1, 1), "stages": 0}), launched(plans[0])]))
""")
    assert first == other_thread == in_region == wanted != model


@pytest.mark.gpu
def test_a_kernel_that_writes_nothing_is_reported_and_never_used(run_shimmed):
    name, messages, results, is_used = run_shimmed("""
bad = next(plan for plan in plans if plan["kernel"] != plans[0]["kernel"])
dropped.value = launched(bad)[1]
with warnings.catch_warnings(record=True) as caught, mxp.autotune():
    results = [mxp.to_host(mxp.matmul(x, w.T)) for _ in range(3)]
messages, values = [str(each.message) for each in caught], np.unique(np.float32(results)).tolist()
print(json.dumps([bad["name"], messages, values, launched()[1] == dropped.value]))
""")
    assert [f"the plan {{'kernel': '{name}'" in each and "other bits" in each for each in messages] == [True]
    assert (results, is_used) == ([K], False)
