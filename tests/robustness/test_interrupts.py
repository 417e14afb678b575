"""Ctrl-C and other signals during CPU calls."""

import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from support.checks import BF16, E4M3, assert_same_bits, normal

COUNT = 2**24


@contextmanager
def signalled(handler, kernel, threads=1):
    """Calls the handler again and again while `kernel` of the extension runs. Gives the ways that the kernel ended."""
    endings, is_running, in_handler = [], False, False

    def watch(frame, event, function):
        nonlocal is_running
        if event.startswith("c_") and function is getattr(_native, kernel) and not in_handler:
            is_running = event == "c_call"
            endings.extend([] if is_running else [event])

    def on_signal(number, frame):
        nonlocal in_handler, is_running
        if is_running and not in_handler and frame.f_code is not watch.__code__:
            in_handler = True
            try:
                handler()
            except BaseException:
                is_running = False
                raise
            finally:
                in_handler = False

    before = signal.signal(signal.SIGALRM, on_signal), mxp.get_num_threads()
    interval = _native.exchange_interrupt_interval(0)
    mxp.set_num_threads(threads)
    signal.setitimer(signal.ITIMER_REAL, 5e-4, 5e-4)
    sys.setprofile(watch)
    try:
        yield endings
    finally:
        sys.setprofile(None)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before[0])
        mxp.set_num_threads(before[1])
        _native.exchange_interrupt_interval(interval)


def press_ctrl_c():
    raise KeyboardInterrupt


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def one_row():
    return mxp.Quantized(ones(2, COUNT // 2, dtype=E4M3), ones(2, 1), (1, -1))


# The first few are one task, or one for each thread, so the pool cannot stop between tasks.
LONG_CALLS = {
    "one tile": ("matmul", lambda: mxp.matmul(a := ones(8, 2**18, dtype=BF16), a.T, emulate="h100")),
    "naive": ("sum", lambda: mxp.sum(ones(COUNT), method="naive")),
    "kahan": ("sum", lambda: mxp.cumsum(ones(COUNT // 4), 0, method="kahan", accumulator="bf16")),
    "wide blocks": ("quantize", lambda: mxp.quantize(ones(2, COUNT // 2), block=(1, -1))),
    "tall blocks": ("quantize", lambda: mxp.quantize(ones(COUNT // 64, 64), block=(-1, 1))),
    "wide codes": ("dequantize", lambda: one_row().dequantize()),
    "long rows": ("softmax", lambda: mxp.softmax(ones(2, COUNT // 2))),
    "many groups": ("normalize_backward", lambda: mxp.group_norm_backward(x := ones(32, 2**15, 16), x, 2**14)),
    "cast": ("cast", lambda: mxp.cast(ones(COUNT), "e4m3", rounding="stochastic")),
    "copy": ("cast", lambda: mxp.cast(ones(4096, 4096)[:, ::-1], "bf16")),
    "round_to": ("round_to", lambda: mxp.round_to(ones(COUNT), "e4m3")),
    "both ways": ("quantize_with_transpose", lambda: mxp.quantize_with_transpose(ones(4096, 4096), block=(1, 128))),
    "pairwise": ("sum", lambda: mxp.cumsum(ones(4096, 4096), 0)),
    "pow": ("elementwise", lambda: mxp.pow(ones(COUNT), 0.3)),
    "analyze": ("exponent_histograms", lambda: mxp.analyze(ones(COUNT), "fp16")),
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_ends_a_kernel_before_it_returns(name):
    kernel, call = LONG_CALLS[name]
    with signalled(press_ctrl_c, kernel) as endings, pytest.raises(KeyboardInterrupt):
        call()
    assert endings == ["c_exception"]


def test_a_real_ctrl_c_stops_every_thread_and_leaves_the_pool_usable():
    """The product would take hours. The threads' first tiles alone would outlast the time allowed."""
    program = """
import os, signal, threading, numpy as np, ml_dtypes, mixprec as mxp
signal.signal(signal.SIGINT, signal.default_int_handler)
mxp.set_num_threads(3)
a = np.broadcast_to(np.zeros(2**27, ml_dtypes.bfloat16), (960, 2**27))
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    mxp.matmul(a, a.T, emulate="h100")
except KeyboardInterrupt:
    print(int(mxp.sum(np.ones(2**22, np.float32))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=100) == "4194304\n"


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kernel", ["softmax", "matmul", "sum", "quantize_with_transpose"])
def test_a_handler_that_calls_the_same_kernel_disturbs_nothing(rng, kernel, threads):
    call, shape = {
        "softmax": (mxp.softmax, (1, 2**18)),  # Threads share the row, whose exponentials wait in the caller's buffer.
        "matmul": (lambda x: mxp.matmul(x, x.T, compute="bf16", emulate="a100"), (100, 4096)),
        "sum": (lambda x: mxp.sum(x, 1, method="kahan"), (3, 2**18 + 5)),
        "quantize_with_transpose": (lambda x: mxp.quantize_with_transpose(x, block=(1, 128))[1].data, (1024, 1024)),
    }[kernel]
    x, other = normal(rng, shape), normal(rng, shape)
    expected, expected_inside, inside = call(x), call(other), []
    with signalled(lambda: len(inside) < 10 and inside.append(call(other)), kernel, threads):
        while len(inside) < 10:
            assert_same_bits(call(x), expected)
    for result in inside:
        assert_same_bits(result, expected_inside)


@pytest.mark.parametrize("method", ["naive", "kahan"])
def test_a_serial_sum_carries_on_across_its_pauses(rng, method):
    x = normal(rng, 2**17 + 3)
    total = error = np.float32(0)
    for term in x:
        corrected = term - error
        before, total = total, total + corrected
        error = (total - before) - corrected if method == "kahan" else error
    assert mxp.sum(x, method=method) == mxp.cumsum(x, 0, method=method)[-1] == total


def stepping(x):
    optimizer = mxp.AdamW([x], lr=0.5, weight_decay=0)
    return lambda: optimizer.step([ones(*x.shape)])


def adding(emulate):
    column = ones(2048, 1, dtype=BF16)
    return lambda x: lambda: mxp.matmul(column, column.T, out=x, accumulate=True, emulate=emulate)


@pytest.mark.parametrize(
    ("kernel", "prepare", "dtype", "outcome"),
    [
        ("adamw", stepping, np.float32, 0.5),
        ("accumulate", lambda x: lambda: mxp.accumulate(x, ones(*x.shape)), np.float32, 2),
        ("clip_grad_norm", lambda x: lambda: mxp.clip_grad_norm([x], 1024), np.float32, 0.5),
        ("accumulate", lambda x: lambda: mxp.accumulate(x.T, ones(*x.shape)), np.float32, 2),
        ("matmul", adding("h100"), np.float32, 1),
        ("matmul", adding("h100"), np.float32, 2),
        ("matmul", adding(None), BF16, 2),
    ],
)
def test_an_update_in_place_is_whole_or_untouched(kernel, prepare, dtype, outcome):
    """For an outcome of 1, Ctrl-C comes at once. For the others it comes as soon as the first element has changed."""
    x = ones(2048, 2048, dtype=dtype)
    update = prepare(x)
    with (
        signalled(lambda: (outcome == 1 or x[0, 0] != 1) and press_ctrl_c(), kernel) as endings,
        suppress(KeyboardInterrupt),
    ):
        update()
    assert endings == ["c_exception" if outcome == 1 else "c_return"]
    np.testing.assert_allclose(x.astype(np.float32), outcome, rtol=1e-5)


def test_a_history_takes_the_amax_of_a_whole_tensor():
    scaling, x = mxp.DelayedScaling(), ones(COUNT)
    x[-1] = 7
    with signalled(press_ctrl_c, "quantize") as endings:
        scaling.quantize(x)
    assert (endings, scaling.state_dict()["amax"]) == (["c_return"], 7)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((70, 300), (300, 45)), ((3, 1, 20, 300), (5, 300, 9)), ((20, 300), (2, 300, 33)), ((1, 300), (300, 999))],
)
@pytest.mark.parametrize("split_k", [1, 2])
def test_blas_gets_a_long_product_in_pieces(request, monkeypatch, rng, a_shape, b_shape, split_k):
    a, b = (rng.integers(-8, 8, shape) for shape in (a_shape, b_shape))
    expected, work, matmul = a @ b, [], np.matmul

    def counted(left, right, out):
        work.append(out.size * left.shape[-1] * out.itemsize)
        return matmul(left, right, out)

    request.addfinalizer(lambda: _native.force_blas_work(0))
    _native.force_blas_work(20_000)
    monkeypatch.setattr(np, "matmul", counted)
    np.testing.assert_array_equal(mxp.matmul(np.float32(a), np.float32(b), split_k=split_k), expected)
    assert max(work) <= 20_000
    assert sum(work) == expected.size * 300 * 4
