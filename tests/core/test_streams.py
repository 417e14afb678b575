"""Streams and graphs."""

import contextlib
import gc
import os
import threading
import time
import warnings
import weakref

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from reference import philox
from reference import rounding as reference
from support import backends
from support.checks import BF16, E4M3, assert_same_bits, assert_values, normal
from support.streams import CuPyStreams, TorchStreams

pytestmark = pytest.mark.gpu


@pytest.fixture(params=backends.cases(CuPyStreams, TorchStreams))
def gpu(request):
    return request.param()


def test_work_is_ordered_on_the_current_stream(gpu):
    with gpu.side_stream():
        x = gpu.put(np.zeros((130, 140), np.float32))
        for value in (3, 6, 12):
            gpu.keep_busy()
            gpu.fill(x, value)
            results = [mxp.quantize(x.T, block=block).dequantize("bf16") for block in (None, (1, 128), (1, -1))]
            results += [mxp.amax(x), mxp.cast(x[::2], "e5m2"), mxp.ulp(x, "e5m2")]
            for result, expected in zip(results, [value] * 5 + [value / 6], strict=True):
                assert_values(gpu.get(result), expected)
            gpu.keep_busy()
            gpu.fill(x, -value)
            assert_values(mxp.to_host(x.T[::2]), -value)


def test_products_are_ordered_on_the_current_stream(gpu):
    with gpu.side_stream():
        x = gpu.put(np.zeros((130, 136), np.float32))
        for value in (1, 2):
            gpu.keep_busy()
            gpu.fill(x, value)
            square = mxp.matmul(mxp.quantize(x, block=(1, 128)), mxp.quantize(x, block=(128, 128)).T)
            chained = mxp.matmul(square, square, out_dtype="fp32")
            assert_values(gpu.get(chained), 130 * (136 * value**2) ** 2)


def test_handing_over_orders_the_two_libraries_streams(gpu):
    with gpu.side_stream():
        x = gpu.put(np.zeros(1000, np.float32))
        gpu.keep_busy()
        gpu.fill(x, 3)
        doubled = mxp.ulp(mxp.to_device(x), mxp.Format(5, 1))
        assert_values(gpu.get(mxp.asarray(doubled, like=x)), 1)


def test_lent_memory_is_kept_until_the_borrowers_stream_is_done(gpu):
    like = gpu.put(np.zeros(1))
    with gpu.side_stream():
        gpu.keep_busy()
        result = mxp.cast(mxp.asarray(mxp.to_device(np.ones(1 << 16, np.float32)), like=like), "fp16")
        mxp.to_host(mxp.to_device(np.zeros(1 << 16, np.float32)))  # It could take the same memory.
        assert_values(gpu.get(result), 1)


@pytest.mark.hardware
def test_arrays_may_be_dropped_while_a_blocking_stream_is_captured():
    gpu = CuPyStreams()
    gpu.side_stream = gpu.cupy.cuda.Stream
    x, doomed = gpu.put(np.ones(8, np.float32)), [mxp.to_device([1.0])]
    with gpu.side_stream():
        doomed.append(mxp.to_device(x))
    result, replay = gpu.capture(lambda: doomed.clear() or mxp.cast(x, "fp16"))
    replay()
    assert_values(gpu.get(result), 1)


def test_a_graph_follows_its_input(gpu):
    x = gpu.put(np.ones((130, 140), np.float32))
    results, replay = gpu.capture(
        lambda: [(q := mxp.quantize(x.T, block=b), q.dequantize("bf16")) for b in (None, (1, 128))]
    )
    for value in (5, 1):
        gpu.fill(x, value)
        replay()
        for _, result in results:
            assert_values(gpu.get(result), value)


def test_a_graph_keeps_a_products_scratch(gpu):
    x = gpu.put(np.ones((9, 17), np.float32))
    result, replay = gpu.capture(lambda: mxp.matmul(x.T, x, compute="bf16"))
    for value in (2, 3):
        gpu.fill(x, value)
        replay()
        assert_values(gpu.get(result), 9 * value**2)


def test_a_graph_reads_offsets_and_adds_parts_at_each_replay(gpu):
    a, b = gpu.put(np.ones((5, 256), BF16)), gpu.put(np.ones((1, 256, 8), BF16))
    offsets = gpu.put(np.int32([0]))
    result, replay = gpu.capture(lambda: mxp.grouped_matmul(a, b, offsets, split_k=2))
    for end in (2, 4):
        gpu.fill(offsets, end)
        replay()
        assert_values(gpu.get(result), 256.0 * (np.arange(5) < end)[:, None])


def test_a_graph_refuses_host_data(gpu):
    """It would read that memory again at each replay, long after it was freed."""
    a, b, codes = (gpu.put(np.ones(shape, E4M3)) for shape in ((5, 16), (1, 16, 16), 4))

    def work():
        for call in (lambda: mxp.grouped_matmul(a, b, [3]), lambda: mxp.Quantized(codes, 2.0), lambda: mxp.to_host(a)):
            with pytest.raises(ValueError, match=r"graph is being captured.* made on the GPU"):
                call()
        return mxp.cast(codes, "fp32")

    result, replay = gpu.capture(work)
    replay()
    assert_values(gpu.get(result), 1)


def test_every_replay_draws_the_next_noise(gpu, rng):
    x, generator = normal(rng, 1000), mxp.Generator(5)
    on_device = gpu.put(x)
    calls = iter(range(100))

    def draw(source=on_device):
        return mxp.cast(source, "bf16", rounding="stochastic", rng=generator)

    def check(result):
        random_bits = philox.random_bits(x.shape, 5, call=next(calls))
        assert_same_bits(result, reference.cast(x, "bf16", "stochastic", random_bits=random_bits))

    check(gpu.get(draw()))
    results, replay = gpu.capture(lambda: [draw(), draw()])
    for _ in range(3):
        replay()
        for result in results:
            check(gpu.get(result))
        check(gpu.get(draw()))
        check(draw(x))
    assert generator.state_dict()["call"] == 13

    generator.load_state_dict({"seed": 5, "subsequence": 0, "call": 2})
    calls = iter([2])
    replay()
    check(gpu.get(results[0]))


def test_a_captured_quantize_draws_fresh_noise(gpu, rng):
    x, generator, twin = normal(rng, (3, 200)), mxp.Generator(5), mxp.Generator(5)
    on_device = gpu.put(x)
    for block in (None, (1, 128), (1, -1)):
        options = {"block": block, "rounding": "stochastic"}
        result, replay = gpu.capture(lambda options=options: mxp.quantize(on_device, rng=generator, **options))
        for _ in range(2):
            replay()
            assert_same_bits(gpu.get(result.data), mxp.quantize(x, rng=twin, **options).data)


@pytest.mark.parametrize("transposes", [False, True])
def test_delayed_scaling_goes_on_from_replay_to_replay(gpu, transposes):
    """Its first use is inside the capture, and the graph outlives it."""
    x, owner = gpu.put(np.ones((130, 136), np.float32)), [mxp.DelayedScaling(history=2)]

    def step():
        results = owner[0].quantize_with_transpose(x) if transposes else [owner[0].quantize(x)]
        owner[0].update()
        with pytest.raises(ValueError, match="call it after the capture"):
            owner[0].state_dict()
        return results

    def multipliers(amaxes):
        for amax in amaxes:
            gpu.fill(x, amax)
            replay()
            yield round(1 / float(gpu.get(results[-1].scale)))

    results, replay = gpu.capture(step)
    fresh = owner[0].state_dict()
    assert list(multipliers([1, 4, 2, 1, 1])) == [448, 448, 112, 112, 224]
    assert round(1 / float(owner[0].quantize([8.0]).scale)) == 448  # A call on the CPU shares the graph's history.
    owner[0].update()
    assert list(multipliers([1, 1, 1])) == [56, 56, 448]
    owner.pop().load_state_dict(fresh)
    gc.collect()
    mxp.to_host(mxp.cast(mxp.to_device(np.ones(6)), "fp32"))  # It could take the history's memory.
    assert list(multipliers([7, 1, 1, 1])) == [64, 64, 64, 448]


@pytest.mark.parametrize("block", [None, (1, 128), (1, -1), (3, 5)], ids=str)
def test_a_graph_makes_both_orientations(gpu, block):
    x = gpu.put(np.ones((130, 140), np.float32))
    pair, replay = gpu.capture(lambda: mxp.quantize_with_transpose(x, block=block))
    for value in (7, 1):
        gpu.fill(x, value)
        replay()
        for q in pair:
            assert_values(gpu.get(q.dequantize("bf16")), value)


def test_a_graph_sums(gpu):
    x = gpu.put(np.ones((130, 140), np.float32))
    results, replay = gpu.capture(lambda: [mxp.sum(x), mxp.mean(x, 0), mxp.norm(x[:4].T, 1), mxp.cumsum(x)])
    for value in (2, 3):
        gpu.fill(x, value)
        replay()
        for result, expected in zip(results, [130 * 140, 1, 2, np.arange(1, 130 * 140 + 1)], strict=True):
            assert_values(gpu.get(result), value * expected)


def test_a_whole_step_replays_like_ordinary_steps(gpu, rng):
    start = {"w": normal(rng, 9000, "bf16"), "b": normal(rng, (3, 5), "fp16")}
    ours, theirs = ({key: put(w) for key, w in start.items()} for put in (gpu.put, np.copy))
    captured, ordinary = (
        (mxp.AdamW(weights, update="stochastic", moments="bf16", max_grad_norm=1), mxp.LossScaler(growth_interval=2))
        for weights in (ours, theirs)
    )
    grads = {"w": gpu.put(np.zeros(9000, np.float16)), "b": gpu.put(np.zeros((5, 3), np.float16)).T}

    def step():
        with pytest.raises(ValueError, match="make it before the capture"):
            mxp.AdamW(ours)
        return captured[0].step(grads, captured[1])

    result, replay = gpu.capture(step)
    for value, lr in [(3e3, 0.1), (np.inf, 0.1), (-5, 0.1), (6e4, 0.01), (6e4, 0.01)]:
        captured[0].lr = ordinary[0].lr = lr
        for grad in grads.values():
            gpu.fill(grad, value)
        replay()
        expected = ordinary[0].step({key: np.full(w.shape, value, np.float16) for key, w in start.items()}, ordinary[1])
        assert repr(result) == repr(expected)
        np.testing.assert_equal([mxp.to_host(ours), captured[0].state_dict()], [theirs, ordinary[0].state_dict()])
        assert (captured[1].state_dict(), captured[1].history) == (ordinary[1].state_dict(), ordinary[1].history)


def test_a_step_waits_for_nothing_and_a_warning_comes_later(gpu):
    with gpu.side_stream():
        weight, grad = gpu.put(np.ones(8, BF16)), gpu.put(np.ones(8, np.float32))
        optimizer, scaler = mxp.AdamW([weight], 0.5, weight_decay=0), mxp.LossScaler(1)
        gpu.keep_busy()
        gpu.fill(grad, -1)
        optimizer.step([grad], scaler)
        assert_values(gpu.get(weight), 1.5)
        gpu.fill(grad, np.inf)
        with pytest.warns(RuntimeWarning, match="step 1 was skipped"):
            optimizer.step([grad], scaler)
            gpu.get(weight)
            optimizer.step([grad], scaler)


def test_a_dropped_result_keeps_its_memory_for_the_graph():
    gpu = CuPyStreams()
    cupy, scaler, grad = gpu.cupy, mxp.LossScaler(), gpu.put(np.ones(4, np.float32))
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc), gpu.side_stream() as stream:
        stream.begin_capture()
        mxp.clip_grad_norm([grad], 100), scaler.scale_loss(grad), scaler.unscale([grad])
        graph = stream.end_capture()
        bystanders = [cupy.zeros(4, np.float32) for _ in range(8)]
        graph.launch(stream)
        assert_values(np.stack([gpu.get(each) for each in bystanders]), 0)


def test_a_graph_refuses_what_its_replays_would_get_wrong(gpu):
    x = gpu.put(np.ones(4, np.float32))
    optimizer, scaling = mxp.AdamW([x], 0.1), mxp.DelayedScaling()

    def work():
        scaling.update()
        for call, message in [
            (lambda: setattr(optimizer, "lr", 0.5), "set it between replays"),
            (lambda: scaling.quantize(x), "capture the update after this call"),
            (lambda: mxp.mse_loss_backward(mxp.LossScaler().scale_array, x, x), "take scaler.scale_array afresh"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
        return mxp.cast(x, "bf16")

    gpu.capture(work)
    assert optimizer.lr == 0.1


def test_state_takes_its_uses_in_order_on_any_streams(gpu):
    scaling, scaler, results = mxp.DelayedScaling(history=1), mxp.LossScaler(1, growth_interval=1), []
    inputs = [gpu.put(np.float32([amax])) for amax in (1, 4, 2, 8)]
    streams = [gpu.side_stream(), contextlib.nullcontext(), gpu.side_stream(), gpu.side_stream()]
    gpu.synchronize()
    for x, stream in zip(inputs, streams, strict=True):
        with stream:
            if len(results) < 2:
                gpu.keep_busy()
            results.append((scaling.quantize(x).scale, scaler.scale_loss(x)))
        scaling.update(), scaler.update(False)
    with streams[-1]:
        assert gpu.get(results[-1][1]) == 64
    gpu.synchronize()
    assert [round(1 / float(gpu.get(scale))) for scale, _ in results] == [448, 448, 112, 224]
    assert [gpu.get(loss).item() for _, loss in results] == [1, 8, 8, 64]


def test_dropped_state_is_kept_until_its_stream_is_done(gpu):
    x = gpu.put(np.float32([3]))
    gpu.synchronize()
    with gpu.side_stream():
        gpu.keep_busy()
        result = mxp.LossScaler(8).scale_loss(x)
        for _ in range(3):  # These could take the state's memory.
            mxp.to_host(mxp.LossScaler(2).scale_loss(mxp.to_device(np.float32(1))))
        assert_values(gpu.get(result), 24)


def test_state_outlives_the_stream_that_last_used_it(gpu):
    x, scalings, scaler = gpu.put(np.float32([2])), [mxp.DelayedScaling() for _ in range(2)], mxp.LossScaler(4)
    grad = gpu.put(np.float32([4]))
    optimizer = mxp.AdamW([x], 0.5, weight_decay=0)
    with gpu.short_lived_stream():
        for scaling in scalings:
            scaling.quantize(x)
        optimizer.step([grad], scaler)
    del scaling, scalings[1]
    gc.collect()
    scalings[0].update()
    optimizer.step([grad], scaler)
    assert gpu.get(x).item() == pytest.approx(1)
    assert round(1 / float(gpu.get(scalings[0].quantize(x).scale))) == 224


def test_lent_memory_outlives_the_stream_that_borrowed_it(gpu):
    other = TorchStreams() if isinstance(gpu, CuPyStreams) else CuPyStreams()
    like, sources = gpu.put(np.zeros(1)), []
    for value in range(40):
        source = other.put(np.float32([value]))
        sources.append(weakref.ref(source))
        with gpu.short_lived_stream():
            lent = mxp.asarray(source, like=like)
            assert_values(gpu.get(lent), value)
        del source, lent
    assert sources[-1]() is not None
    # A real driver reuses some streams' handles, so which arrays are still held varies. Those of 16 streams may be.
    assert eventually(lambda: mxp.amax(like) is not None and sum(each() is not None for each in sources) <= 16)


def eventually(condition):
    """CUDA reports a graph's end from a thread of its own."""
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def test_state_leaves_the_gpu_once_its_graph_is_gone(gpu):
    x, scaler = gpu.put(np.float32([3])), mxp.LossScaler(2, growth_interval=1)
    replay = gpu.capture(lambda: (scaler.scale_loss(x), scaler.update(False)))[1]
    replay()
    assert scaler.scale_loss(np.float32(1)) == 4
    assert isinstance(scaler.scale_array, gpu.kind)
    replay()
    del replay
    gc.collect()
    gpu.synchronize()

    def is_on_the_host():
        assert scaler.scale_loss(np.float32(1)) == 8
        return isinstance(scaler.scale_array, np.ndarray)

    assert eventually(is_on_the_host)


def test_a_seed_that_a_graph_would_not_follow_is_refused(gpu, rng):
    x, generator, state = normal(rng, 100), mxp.Generator(5), {"seed": 6, "subsequence": 0, "call": 3}
    on_device = gpu.put(x)

    def draw():
        return mxp.cast(on_device, "bf16", rounding="stochastic", rng=generator)

    def loads():
        with contextlib.suppress(ValueError):
            generator.load_state_dict(state)
        return generator.state_dict() == state

    replay = gpu.capture(draw)[1]
    with pytest.raises(ValueError, match="load the state before the capture"):
        generator.load_state_dict(state)
    assert generator.state_dict() == {"seed": 5, "subsequence": 0, "call": 0}
    del replay
    gc.collect()
    assert eventually(loads)
    assert_same_bits(
        gpu.get(draw()), reference.cast(x, "bf16", "stochastic", random_bits=philox.random_bits(x.shape, 6, call=3))
    )


def test_a_forked_child_draws_from_a_generator_that_a_graph_holds(gpu, rng):
    x, generator = normal(rng, 100), mxp.Generator(5)
    on_device = gpu.put(x)
    _, replay = gpu.capture(lambda: mxp.cast(on_device, "bf16", rounding="stochastic", rng=generator))
    replay()
    assert generator.state_dict()["call"] == 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any fork in a process with threads.
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writer, mxp.cast(x, "bf16", rounding="stochastic", rng=generator).tobytes())
            finally:
                os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        drawn = np.frombuffer(pipe.read(), BF16)
    os.waitpid(child, 0)
    assert_same_bits(drawn, reference.cast(x, "bf16", "stochastic", random_bits=philox.random_bits(x.shape, 5, call=1)))


def test_an_old_graphs_memory_is_freed_but_not_during_a_capture():
    gpu = CuPyStreams()
    x = gpu.put(np.ones(8, np.float32))
    old = weakref.ref(gpu.capture(lambda: mxp.cast(x, "fp16"))[0])

    def work():
        for _ in range(50):
            mxp.cast(x, "bf16", out=out), mxp.cast([1.0], "bf16")
        assert old() is not None

    out = gpu.put(np.ones(8, BF16))
    gpu.capture(work)
    assert eventually(lambda: mxp.cast(x, "bf16", out=out) is out and old() is None)


def test_state_leaves_the_legacy_stream_while_a_blocking_stream_is_captured():
    gpu, scaler = CuPyStreams(), mxp.LossScaler(2)
    x, out = gpu.put(np.float32([3])), gpu.put(np.float32([0]))
    scaler.scale_loss(x)
    gpu.synchronize()
    captured, other = gpu.cupy.cuda.Stream(), gpu.cupy.cuda.Stream(non_blocking=True)
    captured.begin_capture()
    try:
        with other:
            scaler.scale_loss(x, out=out)
    finally:
        captured.end_capture()
    other.synchronize()
    assert_values(gpu.get(out), 6)


def test_state_survives_a_failed_move(monkeypatch):
    scaler, loss, allocate = mxp.LossScaler(8), mxp.to_device(np.float32(1)), _native.Allocation
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="allocating device memory"):
        patch.setattr(_native, "Allocation", lambda device, nbytes, *contents: allocate(device, 1 << 60))
        scaler.scale_loss(loss)
    assert mxp.to_host(scaler.scale_loss(loss)) == 8


def test_a_new_thread_can_multiply_at_once():
    x, results = mxp.to_device(np.ones((8, 8), BF16)), []
    out = mxp.to_device(np.zeros((8, 8), BF16))
    thread = threading.Thread(target=lambda: results.append(mxp.matmul(x, x.T, out=out)))
    thread.start()
    thread.join()
    assert_values(mxp.to_host(results[0]), 8)
