"""What every fp32 op promises of a call: libraries, types, views, repeatability, streams and refusals."""

import mmap
import tracemalloc

import numpy as np
import pytest

import mixprec as mxp
from reference.rounding import values
from support import backends
from support.checks import BF16, E4M3, assert_same_bits, assert_values, misaligned, normal, poison, views_for
from support.streams import CuPyStreams, TorchStreams

# Each takes two matrices of one shape, and class numbers for their rows.
CALLS = {
    "softmax": lambda x, other, t, **options: mxp.softmax(x, 0, **options),
    "softmax_backward": lambda x, other, t, **options: mxp.softmax_backward(other, x, **options),
    "log_softmax": lambda x, other, t, **options: mxp.log_softmax(x, **options),
    "log_softmax_backward": lambda x, other, t, **options: mxp.log_softmax_backward(other, x, **options),
    "layer_norm": lambda x, other, t, **options: mxp.layer_norm(x, other[0], other[-1], **options),
    "layer_norm_backward": lambda x, other, t, **options: mxp.layer_norm_backward(other, x, other[0], **options),
    "rms_norm": lambda x, other, t, **options: mxp.rms_norm(x, other[0], **options),
    "rms_norm_backward": lambda x, other, t, **options: mxp.rms_norm_backward(other, x, other[0], **options),
    "group_norm": lambda x, other, t, **options: mxp.group_norm(x[None], 1, other[:, 0], other[:, 1], **options),
    "group_norm_backward": lambda x, other, t, **options: mxp.group_norm_backward(other[None], x[None], 1, **options),
    "cross_entropy": lambda x, other, t, **options: mxp.cross_entropy(x, t, **options),
    "cross_entropy_backward": lambda x, other, t, **options: mxp.cross_entropy_backward(other[0, :1], x, t, **options),
    "mse_loss": lambda x, other, t, **options: mxp.mse_loss(x, other, **options),
    "mse_loss_backward": lambda x, other, t, **options: mxp.mse_loss_backward(x, x, other, reduction="none", **options),
    "exp": lambda x, other, t, **options: mxp.exp(x, **options),
    "log": lambda x, other, t, **options: mxp.log(x, **options),
    "pow": lambda x, other, t, **options: mxp.pow(x, 1.7, **options),
}
LOSSES = ("cross_entropy", "mse_loss")
every_call = pytest.mark.parametrize("name", CALLS)


def inputs(rng, shape=(14, 40), fmt="bf16"):
    return normal(rng, shape, fmt), normal(rng, shape, fmt), rng.integers(0, 3, shape[0])


def results(name, *arrays, **options):
    result = CALLS[name](*arrays, **options)
    return result if isinstance(result, tuple) else (result,)


def assert_all_same(backend, actual, expected):
    for each, wanted in zip(actual, expected, strict=True):
        assert_same_bits(backend.get(each), backend.get(wanted))


@every_call
def test_every_library_gets_its_own_arrays(library, rng, name):
    arrays, plain = inputs(rng), backends.Device() if library.on_gpu else backends.NumPy()
    actual, expected = results(name, *map(library.put, arrays)), results(name, *map(plain.put, arrays))
    for each, wanted in zip(actual, expected, strict=True):
        assert_same_bits(library.get(each), plain.get(wanted))


@every_call
def test_a_view_gives_the_result_of_its_copy(processor, rng, name):
    x, other, _ = map(processor.put, inputs(rng))
    for view in views_for(processor):
        views = view(x), view(other), processor.put(rng.integers(0, 3, 100))[::2][: view(x).shape[0]]
        copies = [processor.put(processor.get(each)) for each in views]
        assert_all_same(processor, results(name, *views), results(name, *copies))


@every_call
def test_broadcast_and_misaligned_inputs(rng, name):
    x, other, targets = inputs(rng)
    arrays = misaligned(x), np.broadcast_to(other[0], x.shape), misaligned(targets)
    assert_all_same(backends.NumPy(), results(name, *arrays), results(name, *map(np.array, arrays)))


@every_call
@pytest.mark.parametrize(("start", "step"), [(8, 1), (3, 1), (3, 2)])
def test_out_may_be_any_view_and_nothing_else_is_written(processor, rng, name, start, step):
    arrays = [processor.put(each) for each in inputs(rng, (5, 13))]
    expected = processor.get(results(name, *arrays, out_dtype="fp16")[0])
    wanted, place = poison(200, np.float16), slice(start, start + step * expected.size, step)
    buffer = processor.put(wanted)
    out = buffer[place].reshape(expected.shape)
    assert results(name, *arrays, out=out)[0] is out
    wanted[place] = expected.reshape(-1)
    assert_same_bits(processor.get(buffer), wanted)


@every_call
def test_the_type_of_a_result(processor, rng, name):
    x, _, targets = inputs(rng, (3, 8), "fp16")
    arrays = [processor.put(each) for each in (x, normal(rng, x.shape, "bf16"), targets)]
    first, *sums = results(name, *arrays)
    assert [each.dtype for each in (first, *sums)] == [np.float32 if name in LOSSES else x.dtype] + [np.float32] * len(
        sums
    )
    with mxp.autocast("bf16"):
        assert results(name, *arrays)[0].dtype == (x.dtype if name.endswith("backward") else np.float32)
        assert results(name, *arrays, out_dtype="bf16")[0].dtype == BF16


@every_call
@pytest.mark.parametrize("fmt", ["fp64", "e4m3", "e5m2"])
def test_float64_and_fp8_go_through_float32(processor, rng, name, fmt):
    x, other, targets = inputs(rng, (5, 13), fmt)
    actual = processor.get(results(name, *map(processor.put, (x, other, targets)))[0])
    wide = processor.get(results(name, *map(processor.put, (np.float32(x), np.float32(other), targets)))[0])
    assert actual.dtype == (np.float32 if name in LOSSES else x.dtype)
    if name in LOSSES:  # A GPU sums 16-bit and float32 arrays in different orders.
        np.testing.assert_allclose(actual, wide, rtol=2.0**-21)
    else:
        assert_values(actual, wide.astype(actual.dtype))


def test_lists_and_numbers():
    assert mxp.softmax([1, 1]).tolist() == [0.5, 0.5]
    assert mxp.layer_norm([[1, 3]], [2, 2], [0, 1], 0).tolist() == [[-2, 3]]
    assert mxp.mse_loss([1, 2], [3, 2]) == 2
    assert mxp.pow(3, np.float32(2)) == 9
    assert mxp.cross_entropy_backward([2, 4], [[0, 0]] * 2, (0, 1), reduction="none").tolist() == [[-1, 1], [2, -2]]


@pytest.mark.parametrize("shape", [(4000, 37), (70, 2051), (9, 9001), (2, 300_001)])
def test_cpu_results_depend_on_neither_threads_nor_instruction_set(cpu_isa, rng, shape):
    arrays, before = inputs(rng, shape, "fp32"), mxp.get_num_threads()
    try:
        mxp.set_num_threads(5)
        threaded = [results(name, *arrays) for name in CALLS]
        mxp.set_num_threads(1)
        mxp._native.set_cpu_isa(mxp._native.cpu_isas()[0])
        for name, actual in zip(CALLS, threaded, strict=True):
            assert_all_same(backends.NumPy(), actual, results(name, *arrays))
    finally:
        mxp.set_num_threads(before)


@pytest.mark.parametrize("offset", [0, 100])
def test_rescaled_norms_do_not_depend_on_the_instruction_set(cpu_isa, rng, offset):
    """Only some sets fuse the scaling, which takes the small values of a huge row below the normal range."""
    x, dy = normal(rng, (2, 3, 300), "fp32")
    x = np.ldexp(x + offset, np.int32([[110], [0], [-135]]))
    x[0, ::3] = np.ldexp(dy[0, ::3], np.arange(-130, -30, dtype=np.int32))

    def norms():
        return [mxp.layer_norm(x, eps=0), mxp.rms_norm(x, eps=0), *mxp.layer_norm_backward(dy, x)]

    actual = norms()
    assert all(np.isfinite(each).all() for each in actual)
    mxp._native.set_cpu_isa(mxp._native.cpu_isas()[0])
    assert_all_same(backends.NumPy(), actual, norms())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["layer_norm_backward", "group_norm_backward", "cross_entropy", "mse_loss"])
def test_gpu_sums_repeat(rng, name):
    gpu = backends.Device()
    arrays = [gpu.put(each) for each in inputs(rng, (200, 600))]
    assert_all_same(gpu, results(name, *arrays), results(name, *arrays))


def test_cross_entropy_stores_no_probabilities(rng):
    x, _, targets = inputs(rng, (64, 50_257))
    tracemalloc.start()
    try:
        mxp.cross_entropy(x, targets)
        mxp.cross_entropy_backward(1, x, targets, out=x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 200


@pytest.fixture(params=backends.cases(CuPyStreams, TorchStreams))
def gpu(request):
    return request.param()


def test_work_is_ordered_on_the_current_stream(gpu):
    with gpu.side_stream():
        x, zeros = (gpu.put(np.zeros((4, 64), np.float32)) for _ in range(2))
        for value in (3, 6):
            gpu.keep_busy()
            gpu.fill(x, value)
            assert_values(gpu.get(mxp.mse_loss(x, zeros)), value**2)
            assert_values(gpu.get(mxp.layer_norm_backward(x, zeros)[2]), 4 * value)


# The second shape has blocks that wait for each other.
@pytest.mark.parametrize("shape", [(14, 40), (1, 20_000)])
def test_a_graph_replays_on_new_values(gpu, rng, shape):
    x, other, targets = arrays = [gpu.put(each) for each in inputs(rng, shape, "fp32")]
    captured, replay = gpu.capture(lambda: [results(name, *arrays) for name in CALLS])
    for target in (1, 2):
        x += other
        other *= 0.5
        gpu.fill(targets, target)
        replay()
        for name, actual in zip(CALLS, captured, strict=True):
            assert_all_same(gpu, actual, results(name, *arrays))


X, ROW, T = np.ones((3, 4), np.float32), np.ones(4, np.float32), np.array([0, 1, 2])
BAD = [
    (lambda out: mxp.softmax(X.astype(int), out=out), TypeError, "softmax: x has dtype int64; convert it"),
    (lambda out: mxp.softmax(X, 2, out=out), ValueError, "axis is 2; pass an integer from -2 to 1"),
    (lambda out: mxp.softmax(X, None, out=out), TypeError, "axis is None"),
    (lambda out: mxp.softmax(1.0), ValueError, r"x has shape \(\); pass an array of shape \(..., n\)"),
    (lambda out: mxp.softmax(out, out=out), ValueError, "out overlaps x"),
    (lambda out: mxp.softmax(X, out=out, out_dtype="bf16"), TypeError, "out has dtype float32; pass an array of"),
    (lambda out: mxp.softmax(X, out=out.view(np.int32)), TypeError, "out has dtype int32"),
    (lambda out: mxp.softmax(X, out_dtype="tf32"), ValueError, "out_dtype is 'tf32'; pass 'fp32'"),
    (lambda out: mxp.log_softmax(X.T, out=out), ValueError, r"out has shape \(3, 4\)"),
    (lambda out: mxp.softmax_backward(ROW, X, out=out), ValueError, r"dy has shape \(4,\); pass .* like y"),
    (lambda out: mxp.layer_norm(X, X, out=out), ValueError, r"weight has shape \(3, 4\); pass .* \(4,\)"),
    (lambda out: mxp.layer_norm(X, ROW, ROW[1:], out=out), ValueError, r"bias has shape \(3,\)"),
    (lambda out: mxp.layer_norm(X, out[0], out=out), ValueError, "out overlaps weight"),
    (lambda out: mxp.layer_norm(X, eps=-1, out=out), ValueError, "eps is -1; pass a finite number in .0, "),
    (lambda out: mxp.rms_norm(X, eps=np.nan, out=out), ValueError, "rms_norm: eps is nan"),
    (lambda out: mxp.layer_norm_backward(X, X, ROW, ROW, out=out), TypeError, "eps has type ndarray"),
    (lambda out: mxp.rms_norm_backward(X.T, X, out=out), ValueError, "rms_norm_backward: dy has shape"),
    (lambda out: mxp.group_norm(X, 3, out=out), ValueError, "groups is 3; pass a divisor of x's 4 channels"),
    (lambda out: mxp.group_norm(X, 0, out=out), ValueError, "groups is 0"),
    (lambda out: mxp.group_norm(ROW, 1), ValueError, r"pass an array of shape \(batch, channels, ...\)"),
    (lambda out: mxp.group_norm_backward(X, X, 2, ROW[:2], out=out), ValueError, "one for each of x's channels"),
    (lambda out: mxp.cross_entropy(X, X[:, 0]), TypeError, "targets has dtype float32; pass int32 or int64"),
    (lambda out: mxp.cross_entropy(X, [0, 1.5, 2]), TypeError, "targets has dtype float64"),
    (lambda out: mxp.cross_entropy(X, [[0], [1, 2]]), TypeError, "targets is not made of integers"),
    (lambda out: mxp.cross_entropy(X, T[1:]), ValueError, r"targets has shape \(2,\); pass .* \(3,\)"),
    (lambda out: mxp.cross_entropy(X[:, :0], T), ValueError, "pass at least one class"),
    (lambda out: mxp.cross_entropy(X, T, reduction="max"), ValueError, "reduction is 'max'; pass 'mean'"),
    (lambda out: mxp.cross_entropy(X, T, ignore_index=None), TypeError, "ignore_index is None"),
    (lambda out: mxp.cross_entropy_backward(1, X, T + 2, out=out), ValueError, "targets holds 4"),
    (lambda out: mxp.cross_entropy_backward(X[:, 0], X, T, out=out), ValueError, "only with reduction='none'"),
    (lambda out: mxp.cross_entropy_backward(ROW, X, T, reduction="none", out=out), ValueError, "like the losses"),
    (lambda out: mxp.cross_entropy_backward(None, X, T, out=out), TypeError, "dloss has type NoneType"),
    (lambda out: mxp.cross_entropy_backward(10**400, X, T, out=out), ValueError, "dloss is 1000"),
    (lambda out: mxp.cross_entropy_backward(1, out[::-1], T, out=out), ValueError, "out overlaps logits"),
    (lambda out: mxp.cross_entropy_backward(out[0, :1], out, T, out=out), ValueError, "out overlaps dloss"),
    (lambda out: mxp.mse_loss(X, ROW), ValueError, r"mse_loss: target has shape \(4,\)"),
    (lambda out: mxp.mse_loss(X, X, out=out), ValueError, r"out has shape \(3, 4\); pass an array of shape \(\)"),
    (lambda out: mxp.pow(X, X, out=out), TypeError, "pow: p has type ndarray; pass a finite number"),
    (lambda out: mxp.pow(X, np.inf, out=out), ValueError, "p is inf"),
    (lambda out: mxp.exp(mxp.quantize(X.astype(E4M3)), out=out), TypeError, "exp: x is a Quantized"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_input_is_refused_before_anything_is_written(call, error, message):
    out = np.full((3, 4), 7, np.float32)
    with pytest.raises(error, match=message):
        call(out)
    assert (values(out) == 7).all()


@pytest.mark.gpu
def test_arrays_on_different_devices_are_refused():
    with pytest.raises(ValueError, match="weight is a NumPy array on the CPU but x is"):
        mxp.layer_norm(mxp.to_device(X), ROW)
    with pytest.raises(ValueError, match="targets is a NumPy array on the CPU but logits is"):
        mxp.cross_entropy(mxp.to_device(X), T)


@pytest.mark.parametrize("name", ["log_softmax", "exp"])
def test_large_cpu_outputs_in_fresh_and_used_memory(rng, name):
    x = normal(rng, (3, 1001), "bf16")
    expected, tall = getattr(mxp, name)(x, out_dtype="fp32"), np.tile(x, (1400, 1))
    memory = np.frombuffer(mmap.mmap(-1, 4 * tall.size + 8), np.float32)
    for _ in range(2):
        out = getattr(mxp, name)(tall, out=memory[1:-1].reshape(tall.shape))
        assert (out.reshape(-1, *x.shape) == expected).all()
        assert memory[0] == memory[-1] == 0
        out[...] = 0


@pytest.mark.parametrize(("columns", "start"), [(8192, 32), (8192, 8), (8208, 32)])
@pytest.mark.parametrize("name", ["softmax_backward", "log_softmax", "layer_norm"])
def test_long_bf16_rows_round_alike_wherever_they_are_written(cpu_isa, rng, name, columns, start):
    x, other, targets = inputs(rng, (3, columns))
    x[1, 77] = np.nan
    expected = CALLS[name](x, other, targets, out_dtype="fp32").astype(BF16)
    x, other = np.tile(x, (350, 1)), np.tile(other, (350, 1))
    memory = np.frombuffer(mmap.mmap(-1, 2 * (start + x.size + 64)), BF16)
    out = memory[start:-64].reshape(x.shape)
    for _ in ("fresh", "used"):
        CALLS[name](x, other, targets, out=out)
        tiles = out.reshape(-1, 3, columns)
        assert_same_bits(tiles[:, ::2], np.broadcast_to(expected[::2], (350, 2, columns)))
        assert np.isnan(tiles[:, 1]).all()
        assert not memory[:start].any() and not memory[-64:].any()
        out[...] = 0
