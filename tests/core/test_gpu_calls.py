"""GPU calls in a row: none depends on what an earlier one was given, and none leaks."""

import gc
import sys
import threading

import ml_dtypes
import numpy as np
import pytest

import mixprec as mxp
from support import backends

BF16 = ml_dtypes.bfloat16
ROWS = (1, 128)


@pytest.fixture(params=backends.cases(backends.Device, backends.CuPy, backends.TorchCuda))
def gpu(request):
    return request.param()


def fetched(gpu, result):
    if isinstance(result, tuple):
        return [fetched(gpu, part) for part in result]
    if isinstance(result, mxp.Quantized):
        return result.block, fetched(gpu, result.data), fetched(gpu, result.scale)
    array = gpu.get(result)
    return array.shape, array.dtype, array.tobytes()


def arrays(gpu, rng):
    x, y = (gpu.put(rng.standard_normal((24, 256)).astype(BF16)) for _ in range(2))
    return {
        "x": x,
        "y": y,
        "row": gpu.put(rng.standard_normal(256).astype(np.float32)),
        "labels": gpu.put(rng.integers(0, 256, 24)),
        "ends": gpu.put(np.sort(rng.integers(0, 25, 2))),
        "q": mxp.quantize(x, block=ROWS),
        "one": mxp.quantize(y),
    }


CALLS = {
    "cast": lambda x, **_: mxp.cast(x, ml_dtypes.float8_e4m3fn),
    "cast of a view": lambda x, **_: mxp.cast(x[::2, 3:].T, np.dtype(np.float32)),
    "round_to": lambda x, **_: mxp.round_to(x, mxp.Format(3, 2)),
    "ulp": lambda x, **_: mxp.ulp(x, "fp16"),
    "amax": lambda x, **_: mxp.amax(x),
    "quantize": lambda x, **_: mxp.quantize(x, amax_floor=0.5),
    "quantize blocks": lambda x, **_: mxp.quantize(x, block=ROWS),
    "quantize_with_transpose": lambda x, **_: mxp.quantize_with_transpose(x, block=ROWS),
    "half of a pair as out": lambda x, q, **_: mxp.quantize_with_transpose(x, block=ROWS, out=(q, None)),
    "dequantize": lambda q, **_: q.dequantize("bf16"),
    "matmul": lambda x, y, row, **_: mxp.matmul(x, y.T, bias=row[:24]),
    "matmul with copies": lambda x, y, **_: mxp.matmul(x[:, 1:], y[:, 1:].T, split_k=2, compute="fp16"),
    "matmul fp8": lambda q, one, **_: mxp.matmul(q, one.T),
    "matmul of no depth": lambda x, y, **_: mxp.matmul(x[:, :0], y[:, :0].T),
    "grouped_matmul": lambda x, y, ends, **_: mxp.grouped_matmul(x, y.reshape(2, 12, 256).mT, ends),
    "conv2d": lambda x, y, **_: mxp.conv2d(x.reshape(2, 32, 8, 12), y[:8].reshape(16, 32, 2, 2)),
    "conv2d_backward": lambda x, y, **_: mxp.conv2d_backward(
        y.reshape(24, 16, 16), x.reshape(24, 16, 16), y[:9].reshape(24, 24, 2, 2), padding="same"
    ),
    "sum": lambda x, **_: mxp.sum(x, (0,), keepdims=True),
    "mean": lambda x, **_: mxp.mean(x),
    "norm": lambda x, **_: mxp.norm(x, 1),
    "cumsum": lambda x, **_: mxp.cumsum(x, 0),
    "pow": lambda x, **_: mxp.pow(x, 2.0),
    "softmax": lambda x, **_: mxp.softmax(x, 0),
    "log_softmax_backward": lambda x, y, **_: mxp.log_softmax_backward(x, y),
    "layer_norm": lambda x, row, **_: mxp.layer_norm(x, row, row),
    "layer_norm_backward": lambda x, y, row, **_: mxp.layer_norm_backward(y, x, row),
    "rms_norm_backward into out": lambda x, y, **_: mxp.rms_norm_backward(x, x, out=y),
    "cross_entropy": lambda x, labels, **_: mxp.cross_entropy(x, labels),
    "cross_entropy_backward in place": lambda x, labels, **_: mxp.cross_entropy_backward(1.0, x, labels, out=x),
    "mse_loss": lambda x, y, **_: mxp.mse_loss(x, y),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_not_changed_by_one_on_other_arrays(gpu, name):
    first, second, again = (arrays(gpu, np.random.default_rng(seed)) for seed in (1, 2, 1))
    expected = CALLS[name](**first)
    results = CALLS[name](**second), CALLS[name](**again)
    assert fetched(gpu, results[1]) == fetched(gpu, expected)
    assert (fetched(gpu, results[0]) == fetched(gpu, expected)) == ("no depth" in name)


def test_out_is_returned_and_written(gpu, rng):
    for _ in range(3):
        x, out = rng.standard_normal(100, np.float32), gpu.put(np.zeros(100, np.float16))
        assert mxp.cast(gpu.put(x), "fp16", out=out) is out
        np.testing.assert_array_equal(gpu.get(out), x.astype(np.float16))


def test_an_overlap_is_refused_after_a_call_without_one(gpu):
    memory = gpu.put(np.ones(512, np.float32))
    mxp.exp(memory[:128], out=memory[256:384])
    for start in (0, 4, 124):
        with pytest.raises(ValueError, match="overlaps"):
            mxp.exp(memory[:128], out=memory[start : start + 128])
    np.testing.assert_array_equal(gpu.get(memory)[:256], 1)


def test_arguments_may_stop_and_start_sharing_memory(gpu):
    ones, threes = (gpu.put(np.full(64, value, np.float32)) for value in (1, 3))
    for x, y, loss in [(ones, ones, 0), (ones, threes, 4), (threes, threes, 0), (threes, ones, 4)] * 2:
        assert gpu.get(mxp.mse_loss(x, y)) == loss


def test_operands_may_start_anywhere(gpu, rng):
    x = rng.integers(-4, 5, 16 * 32 + 8).astype(BF16)
    memory = gpu.put(x)
    for start in (0, 8, 1, 4, 0):
        a, values = memory[start : start + 512].reshape(16, 32), x[start : start + 512].reshape(16, 32).astype(float)
        np.testing.assert_array_equal(gpu.get(mxp.matmul(a, a.T, out_dtype="fp32")), values @ values.T)


def test_numbers_count_with_their_types_and_signs(gpu):
    x, y = gpu.put(np.ones(4, np.float32)), gpu.put(np.zeros(4, np.float32))
    for dloss in (0.0, -0.0, 0.0):
        assert np.signbit(gpu.get(mxp.mse_loss_backward(dloss, x, y))[0]) == np.signbit(dloss)
    mxp.sum(x, (0,))
    for axis in ((0.0,), (False,)):
        with pytest.raises(TypeError, match="axis"):
            mxp.sum(x, axis)


def test_values_on_the_host_are_read_each_time(gpu):
    logits = gpu.put(np.log(np.array([[0.5, 0.25, 0.25]], np.float32)))
    for label, probability in [(0, 0.5), (0, 0.5), (1, 0.25)]:
        for labels in ((label,), [label]):
            assert gpu.get(mxp.cross_entropy(logits, labels)) == pytest.approx(-np.log(probability), rel=1e-5)


@pytest.mark.parametrize("size", [0, 300])
def test_each_call_draws_from_the_generator_that_it_is_given(gpu, rng, size):
    x = rng.standard_normal(size, np.float32)
    for seed in (1, 2):
        ours, hosts = mxp.Generator(seed), mxp.Generator(seed)
        for _ in range(3):
            result = mxp.cast(gpu.put(x), "bf16", rounding="stochastic", rng=ours)
            assert gpu.get(result).tobytes() == mxp.cast(x, "bf16", rounding="stochastic", rng=hosts).tobytes()
        assert ours.state_dict()["call"] == 3


def test_each_call_follows_autocast(gpu):
    x = gpu.put(np.ones(8, BF16))
    for enabled in (False, True, False, True):
        with mxp.autocast(enabled=enabled):
            assert gpu.get(mxp.exp(x)).dtype == (np.float32 if enabled else BF16)


def test_threads_do_not_disturb_each_other(gpu):
    sums = {}

    def work(size):
        x = gpu.put(np.ones(size, np.float32))
        sums[size] = [float(gpu.get(mxp.sum(x))) for _ in range(4)]

    threads = [threading.Thread(target=work, args=(size,)) for size in range(100, 108)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert sums == {size: [size] * 4 for size in range(100, 108)}


@pytest.mark.gpu
def test_a_call_follows_the_current_stream_and_can_be_captured():
    library = backends.CuPy()
    cupy, values = library.cupy, np.arange(64, dtype=np.float32)
    x, out = library.put(values), library.put(np.zeros(64, np.float16))
    for _ in range(2):
        mxp.cast(x, "fp16", out=out)
    with cupy.cuda.Stream() as stream:
        x.set(values + 1)
        mxp.cast(x, "fp16", out=out)
        np.testing.assert_array_equal(library.get(out), values + 1)
        stream.begin_capture()
        mxp.cast(x, "fp16", out=out)
        graph = stream.end_capture()
        x.set(values + 2)
        graph.launch()
        np.testing.assert_array_equal(library.get(out), values + 2)


@pytest.mark.counts_memory
def test_calls_leak_no_python_objects(gpu, rng):
    x, generator = gpu.put(rng.standard_normal((2, 128), np.float32)), mxp.Generator(1)
    q = mxp.quantize(x, block=ROWS)

    def held_after(rounds):
        for _ in range(rounds):
            mxp.quantize(x, block=ROWS, amax_floor=0.5, out=q)
            mxp.cast(x, "bf16", rounding="stochastic", rng=generator)
        gc.collect()
        return sys.getallocatedblocks(), [sys.getrefcount(each) for each in (x, q, q.data, generator, ROWS)]

    (blocks, references), (later_blocks, later_references) = held_after(100), held_after(500)
    assert later_references == references and later_blocks - blocks < 500 / 2


@pytest.mark.gpu
def test_a_subclass_of_cupys_array_is_read_with_its_offset_and_strides():
    gpu, x = backends.CuPy(), np.arange(24, dtype=np.float32).reshape(4, 6)
    subclassed = gpu.put(x).view(type=type("Subclass", (gpu.cupy.ndarray,), {}))[1:, ::-2]
    assert type(subclassed).__name__ == "Subclass"
    np.testing.assert_array_equal(gpu.get(mxp.cast(subclassed, "fp16")), x[1:, ::-2].astype(np.float16), strict=True)
