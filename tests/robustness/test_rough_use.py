"""Threads, forks, changed floating-point modes, lack of memory, and very many calls."""

import ctypes
import gc
import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from support import backends, child_environment
from support.checks import BF16, normal


def every_kernel(x, put=np.array):
    """Calls that take each family of kernels through `x`, a float32 matrix. Each gives arrays or numbers."""
    x, narrow, labels = put(x), put(mxp.cast(x, "bf16")), put(np.arange(len(x)) % x.shape[1])
    emulate = "h100" if isinstance(x, np.ndarray) else None

    def stochastic():
        return {"rounding": "stochastic", "rng": mxp.Generator(4)}

    def step():
        weights = mxp.cast(x, "bf16")
        return weights, mxp.AdamW([weights], update="stochastic", max_grad_norm=1.0).step(
            [x], mxp.LossScaler(2.0)
        ).grad_norm

    return [
        lambda: [
            mxp.cast(x.T, "bf16", **stochastic()),
            mxp.round_to(x, mxp.Format(8, 3)),
            mxp.ulp(x, "bf16"),
            mxp.amax(x),
        ],
        lambda: [
            mxp.quantize(x, block=block, **stochastic()).dequantize() for block in (None, (1, 128), (128, 128), (1, -1))
        ],
        lambda: [q.data for q in mxp.DelayedScaling().quantize_with_transpose(x)],
        lambda: [mxp.matmul(narrow[:40], narrow[:40].T, out_dtype="fp32", emulate=emulate)],
        lambda: [mxp.sum(x, 0), mxp.mean(x), mxp.norm(x, 1), mxp.cumsum(x, 1)],
        lambda: [mxp.softmax(x), *mxp.layer_norm_backward(x, x), mxp.cross_entropy(x, labels), mxp.log(x)],
        lambda: [mxp.analyze(x, "bf16", scale=0.5).subnormal, mxp.lost_updates(x, narrow, "bf16")],
        step,
    ]


def digest(x, put=np.array):
    results = [result for call in every_kernel(x, put) for result in call()]
    return [each if isinstance(each, float) else mxp.to_host(each).tobytes() for each in results]


@pytest.fixture
def x(rng):
    """Large enough for the pool, and with rows of subnormals."""
    x = normal(rng, (300, 700), spread=3)
    x[::7] *= np.float32(2.0**-133)
    return x


@pytest.fixture
def four_threads():
    before = mxp.get_num_threads()
    mxp.set_num_threads(4)
    yield
    mxp.set_num_threads(before)


def test_many_threads_give_the_same_bits(processor, x, four_threads):
    inputs = [x[:40, :130] * scale if processor.on_gpu else x * scale for scale in (1, 3)]
    expected = [digest(each, processor.put) for each in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda each: digest(each, processor.put), inputs * 4)) == expected * 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_amid_calls_gives_the_same_bits(x, four_threads):
    expected = digest(x)
    with ThreadPoolExecutor(1) as busy:
        others = [busy.submit(digest, x) for _ in range(4)]
        with multiprocessing.get_context("fork").Pool(2) as children:
            assert children.map_async(digest, [x, x]).get(120) == [expected] * 2
    assert all(each.result() == expected for each in others)


def test_flush_to_zero_changes_no_bit(x, four_threads):
    torch = pytest.importorskip("torch")
    expected = digest(x)
    assert torch.set_flush_denormal(True)
    try:
        assert not (x[0] * np.float32(1)).any()
        found = digest(x)
    finally:
        torch.set_flush_denormal(False)
    assert found == expected


def test_kernels_release_the_gil(rng):
    """With no forced switches, the ticker runs only while some call has let go."""
    kernels = {
        "cast",
        "quantize",
        "dequantize",
        "matmul",
        "sum",
        "softmax",
        "normalize_backward",
        "cross_entropy",
        "elementwise",
        "exponent_histograms",
        "lost_updates",
        "unscale_check_norm",
        "adamw",
        "copy",
    }
    calls, ticks, started, done = every_kernel(normal(rng, (600, 4000))), 0, 0, threading.Event()
    source, target = (_native.view_of("test", "x", np.ones((600, 4000))) for _ in range(2))
    calls.append(lambda: _native.copy(source, target))

    def tick():
        nonlocal ticks
        while not done.is_set():
            ticks += 1
            time.sleep(0.0001)

    def watch(frame, event, function):
        nonlocal started
        if event == "c_call":
            started = ticks
        elif event == "c_return" and ticks > started and getattr(_native, function.__name__, None) is function:
            kernels.discard(function.__name__)

    interval, ticker = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(1000)
    ticker.start()
    sys.setprofile(watch)
    try:
        for call in calls * 100:
            if kernels:
                call()
    finally:
        sys.setprofile(None)
        done.set()
        sys.setswitchinterval(interval)
        ticker.join()
    assert not kernels


@pytest.mark.counts_memory
def test_running_out_of_host_memory_leaves_the_library_usable():
    """The limit rises in steps, so that outputs, scratch and threads' stacks each fail in turn."""
    program = """
import resource, numpy as np, mixprec as mxp
from test_rough_use import digest
x = np.random.default_rng(0).standard_normal((16, 100_000), np.float32)
mxp.set_num_threads(1)
expected, failures, (_, hard) = digest(x), 0, resource.getrlimit(resource.RLIMIT_AS)
mxp.set_num_threads(8)
for spare in range(0, 120 << 20, 4 << 20):
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare, hard))
    try:
        assert digest(x) == expected
    except MemoryError:
        failures += 1
    resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
print(failures > 3, digest(x) == expected)
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=child_environment(Path(__file__).parent))
    assert output == b"True True\n"


@pytest.mark.parametrize("gpu", backends.cases(backends.Device, backends.CuPy))
def test_running_out_of_device_memory_leaves_the_library_usable(gpu, rng):
    gpu = gpu()
    tall, wide = (gpu.put(np.ones(shape, BF16)) for shape in ((2**20, 1), (1, 2**20)))
    with pytest.raises((RuntimeError, MemoryError), match=r"(?i)memory"):
        mxp.matmul(tall, wide)
    assert gpu.get(mxp.matmul(wide[:, :64], tall[:64])) == 64


def malloc_bytes():
    class Counts(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Counts
    _, _, _, _, mapped, _, _, in_heap, *_ = mallinfo2().fields
    return mapped + in_heap


@pytest.mark.counts_memory
@pytest.mark.parametrize(
    "processor",
    [backends.NumPy, pytest.param(backends.Device, marks=[pytest.mark.gpu, pytest.mark.hardware])],
    indirect=True,
)
def test_a_hundred_thousand_calls_leak_nothing(processor, rng):
    def refused():
        with pytest.raises(ValueError, match="fmt"):
            mxp.cast(1.0, "fp7")

    calls = [*every_kernel(normal(rng, (4, 16)), processor.put), refused]  # 32 public calls.

    def held_after(rounds):
        for call in calls * rounds:
            call()
        gc.collect()
        getattr(sys, "_clear_internal_caches", getattr(sys, "_clear_type_cache", None))()
        return np.array([sys.getallocatedblocks(), malloc_bytes()])

    before = held_after(1100)  # Python 3.10 gives a function its caches at the 1024th call.
    blocks, nbytes = held_after(3200) - before
    assert blocks < 3200 / 10 and nbytes < 3200 * 8  # The least leak in any one call would show.


def test_the_import_touches_no_gpu_and_no_optional_library():
    program = """
import sys, mixprec
print({"torch", "cupy", "matplotlib", "typer", "rich", "safetensors"} & set(sys.modules))
print(mixprec._core.device.gpu_count.cache_info().misses, "libcuda.so" in open("/proc/self/maps").read())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["set()", "0", "False"]
