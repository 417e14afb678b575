"""Runs checks in a CUDA context other than the primary one, or on a GPU that a shim has altered.

    PYTHONPATH=tests python -m support.contexts PLACE CHECK...

test_contexts.py starts this, since a context or a hung kernel could spoil the rest of a session. Each check prints one
line of JSON. The first failure ends the process, because a kernel's fault would fail every later check too.
"""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import json
import os
import sys
import traceback
import types

import numpy as np

import mixprec as mxp
from mixprec import _native
from support import backends
from support.checks import BF16, assert_same_bits, integers, normal

SM_RESOURCE, RESOURCE_BYTES, SM_COUNT_AT = 1, 144, 96
DEFAULT_STREAM = NON_BLOCKING = 1


def driver(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"the test's own call of {name} failed with error {status}"


def made_by(name, *arguments):
    """The handle that a driver function writes to its first argument."""
    handle = ctypes.c_void_p()
    driver(name, ctypes.byref(handle), *arguments)
    return handle


def device_sms():
    return _native.device_info(0)[2]


def green_context(sms):
    mxp.to_device([0])  # The primary context must be running.
    whole, part = (ctypes.create_string_buffer(RESOURCE_BYTES) for _ in range(2))
    driver("cuDeviceGetDevResource", 0, whole, SM_RESOURCE)
    driver("cuDevSmResourceSplitByCount", part, ctypes.byref(ctypes.c_uint(1)), whole, None, 0, sms)
    given = ctypes.c_uint.from_buffer(part, SM_COUNT_AT).value
    assert sms <= given < device_sms(), f"the test asked for {sms} SMs, and the driver gave {given}"
    return made_by("cuGreenCtxCreate", made_by("cuDevResourceGenerateDesc", part, 1), 0, DEFAULT_STREAM)


def own_context():
    driver("cuInit", 0)
    context = made_by("cuCtxCreate_v2", 0, 0)
    made_by("cuCtxPopCurrent_v2")
    return context


@contextlib.contextmanager
def made_current(context):
    """DeviceArray's work goes to the current context's default stream."""
    driver("cuCtxPushCurrent_v2", context)
    yield backends.Device()
    gc.collect()
    assert made_by("cuCtxGetCurrent").value == context.value, "mixprec left another context current"
    driver("cuCtxSynchronize")
    made_by("cuCtxPopCurrent_v2")


@contextlib.contextmanager
def on_stream(handle=None):
    """CuPy's work goes to its current stream, while the primary context stays current."""
    gpu = backends.CuPy()
    cuda = gpu.cupy.cuda
    cuda.set_allocator(gpu.cupy.get_default_memory_pool().malloc)
    external = handle and types.SimpleNamespace(__cuda_stream__=lambda: (0, handle.value))
    with cuda.Stream.from_external(external) if handle else cuda.Stream(non_blocking=True) as stream:
        yield gpu
        stream.synchronize()


@contextlib.contextmanager
def in_primary():
    yield backends.Device()
    gc.collect()
    mxp.to_host(mxp.to_device([0]))  # No other context's default stream waits for this one's.


@contextlib.contextmanager
def in_short_lived_context():
    context = own_context()
    with made_current(context) as gpu:
        yield gpu
    driver("cuCtxDestroy_v2", context)


def shim_variable(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(None), name)


@contextlib.contextmanager
def in_shimmed_context():
    shim_variable("is_current").value = 1
    yield backends.Device()
    assert shim_variable("is_current").value, "mixprec left another context current"
    shim_variable("is_current").value = 0


def visits(place):
    """The contexts that each check runs in, in turn. Whatever one leaves in a cache must not mislead the next."""
    kind, _, sms = place.rpartition("-")
    if kind == "green-context":
        other = functools.partial(made_current, made_by("cuCtxFromGreenCtx", green_context(int(sms))))
    elif kind == "green-stream":
        handle = made_by("cuGreenCtxStreamCreate", green_context(int(sms)), NON_BLOCKING, 0)
        other = functools.partial(on_stream, handle)
    elif place == "own-context":
        other = functools.partial(made_current, own_context())
    elif kind == "shimmed":
        shim_variable("partition_sms").value = min(8, (device_sms() + 1) // 2)
        other = on_stream if place == "shimmed-stream" else in_shimmed_context
    else:
        return {"destroyed-contexts": [in_short_lived_context, in_short_lived_context], "no-pools": [in_primary]}[place]
    return [in_primary, other, in_primary]


# A check compares with the CPU. What it returns must also have the same bits in every context.
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def assert_close(gpu, results, expected, what):
    """For float32 results whose order of summation is free."""
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        tolerance = 1e-4 * np.abs(wanted).max()
        np.testing.assert_allclose(gpu.get(result), wanted, rtol=0, atol=tolerance, err_msg=f"{what}, result {index}")


def check_products(gpu, rng, cluster):
    """Small integers, which every tensor core sums exactly. There are more tiles than a partition has SMs."""
    a, b = integers(rng, (1100, 256), "bf16"), integers(rng, (1200, 256), "bf16")
    family = "sm90" if _native.device_info(0)[1] == 90 else "sm80"
    kernels = [each for each in _native.gemm_kernels(_native.device_info(0)[1]) if each["accum_mode"] == "chained"]
    exact, on_gpu = a.astype(np.float32) @ b.astype(np.float32).T, (gpu.put(a), gpu.put(b).T)
    for kernel in kernels if cluster else [{"kernel": None}]:
        _native.force_gemm_plan(kernel["kernel"], cluster if cluster and family == "sm90" else (1, 1))
        try:
            result = mxp.matmul(*on_gpu, out_dtype="fp32")
        finally:
            _native.force_gemm_plan(None)
        np.testing.assert_array_equal(gpu.get(result), exact, f"kernel {kernel}")


for name, cluster in {"planned": None, "1x1": (1, 1), "2x1": (2, 1), "1x2": (1, 2)}.items():
    CHECKS[f"matmul_{name}"] = functools.partial(check_products, cluster=cluster)


@check
def matmul_fp8(gpu, rng):
    a, b = (mxp.quantize(normal(rng, (300, 512)), block=block) for block in ((1, 128), (128, 128)))
    result = gpu.get(mxp.matmul(gpu.put_quantized(a), gpu.put_quantized(b).T, out_dtype="fp32", split_k=2))
    np.testing.assert_allclose(result, a.dequantize() @ b.dequantize().T, rtol=0, atol=0.1)
    return [result]


def fills_the_gpu(rng):
    """Three of the per-tensor kernel's tiles for each SM."""
    return normal(rng, (3 * device_sms(), 8192))


@check
def quantize_per_tensor(gpu, rng):
    x = fills_the_gpu(rng)
    result, expected = mxp.quantize(gpu.put(x)), mxp.quantize(x)
    assert_same_bits(gpu.get(result.data), expected.data)
    assert_same_bits(gpu.get(result.scale), expected.scale)


@check
def quantize_delayed(gpu, rng):
    x, ours, theirs = fills_the_gpu(rng), mxp.DelayedScaling(), mxp.DelayedScaling()
    for factor in (1, 3):
        assert_same_bits(gpu.get(ours.quantize(gpu.put(x * factor)).data), theirs.quantize(x * factor).data)
        ours.update(), theirs.update()
    np.testing.assert_equal(ours.state_dict(), theirs.state_dict())


def check_rows(gpu, rng, shape):
    x, dy, weight = normal(rng, shape), normal(rng, shape), normal(rng, shape[1])

    def run(x, dy, weight):
        return [mxp.softmax(x), mxp.layer_norm(x, weight), *mxp.layer_norm_backward(dy, x, weight)]

    on_gpu = [gpu.put(each) for each in (x, dy, weight)]
    results = run(*on_gpu)
    assert_close(gpu, results, run(x, dy, weight), "softmax, layer_norm and its three gradients")
    for first, repeated in zip(results, run(*on_gpu), strict=True):
        assert_same_bits(gpu.get(repeated), gpu.get(first))
    return [gpu.get(each) for each in results]


@check
def rows_in_one_block(gpu, rng):
    return check_rows(gpu, rng, (10 * device_sms(), 1000))


@check
def rows_in_small_clusters(gpu, rng):
    check_rows(gpu, rng, (device_sms(), 12_290))


@check
def rows_in_large_clusters(gpu, rng):
    check_rows(gpu, rng, (device_sms() // 8 + 1, 200_001))


@check
def rows_in_a_cooperative_grid(gpu, rng):
    check_rows(gpu, rng, (1, 70_001 + 8192 * device_sms()))


@check
def rows_in_turn_with_the_primary_context(gpu, rng):
    """A call recorded in one context has that context's workspace, which must not be reused in another."""
    shape = (1, 70_001)
    x, dy = normal(rng, shape), normal(rng, shape)
    expected = mxp.layer_norm_backward(dy, x)
    on_gpu = gpu.put(dy), gpu.put(x)
    assert_close(gpu, mxp.layer_norm_backward(*on_gpu), expected, "first")
    if isinstance(gpu, backends.CuPy):
        gpu.cupy.cuda.set_allocator(None)  # A pool would hide an overrun.
        with gpu.cupy.cuda.Stream.null:
            assert_close(gpu, mxp.layer_norm_backward(*on_gpu), expected, "on the default stream")
    assert_close(gpu, mxp.layer_norm_backward(*on_gpu), expected, "again")


@check
def losses(gpu, rng):
    logits, targets = normal(rng, (3, 50_257)), rng.integers(0, 50_257, 3)
    results = mxp.cross_entropy(gpu.put(logits), gpu.put(targets)), mxp.mse_loss(gpu.put(logits), gpu.put(-logits))
    assert_close(gpu, results, [mxp.cross_entropy(logits, targets), mxp.mse_loss(logits, -logits)], "the losses")


@check
def sums(gpu, rng):
    """A scan's blocks wait for earlier ones, and there are more of them than are resident."""
    x = fills_the_gpu(rng)
    for function, axis in ((mxp.sum, None), (mxp.sum, 0), (mxp.cumsum, None), (mxp.cumsum, 0), (mxp.norm, 1)):
        assert_same_bits(gpu.get(function(gpu.put(x), axis)), function(x, axis))


@check
def adamw(gpu, rng):
    start = normal(rng, 100_000, "bf16")
    weights = gpu.put(start), start.copy()
    ours, theirs = ((mxp.AdamW([each], update="stochastic", max_grad_norm=1), mxp.LossScaler()) for each in weights)
    for _ in range(3):
        grad = normal(rng, 100_000)
        ours[0].step([gpu.put(grad)], ours[1]), theirs[0].step([grad], theirs[1])
    assert_same_bits(gpu.get(weights[0]), weights[1])
    np.testing.assert_equal([each.state_dict() for each in ours], [each.state_dict() for each in theirs])


@check
def handing_over(gpu, rng):
    """An event orders the two libraries' streams, which may belong to different contexts."""
    x = fills_the_gpu(rng)
    like = gpu.put(x)
    there = mxp.cast(mxp.to_device(mxp.cast(like, "bf16")), "fp32")
    assert_same_bits(gpu.get(mxp.asarray(there, like=like)), x.astype(BF16).astype(np.float32))


@check
def last_gpu(gpu, rng):
    """With several GPUs this call leaves the context, which must be put back."""
    x = normal(rng, 1000)
    result = mxp.cast(mxp.to_device(x, device=_native.device_count()[0] - 1), "bf16")
    assert_same_bits(mxp.to_host(result), x.astype(BF16))


@check
def graph(gpu, rng):
    """The state is first used during the capture."""
    x, ours = fills_the_gpu(rng), mxp.DelayedScaling()
    with contextlib.nullcontext(gpu) if isinstance(gpu, backends.CuPy) else on_stream() as gpu:
        source, stream = gpu.put(np.zeros_like(x)), gpu.cupy.cuda.get_current_stream()
        stream.begin_capture()
        q, y = ours.quantize(source), mxp.softmax(source.reshape(-1))
        captured = stream.end_capture()
        source.set(x)
        captured.launch(stream)
        assert_same_bits(gpu.get(q.data), mxp.quantize(x).data)
        assert_close(gpu, [y], [mxp.softmax(x.reshape(-1))], "softmax")


def check_reuse(gpu, rng):
    """cudaFree waits for the GPU, so a steady loop must not call it."""
    mallocs, frees = shim_variable("mallocs"), shim_variable("frees")
    x, counts = gpu.put(np.ones(1234, np.float32)), []
    for _ in range(4):
        x = mxp.ulp(mxp.cast(x, "bf16"), mxp.Format(8, 1))
        x = mxp.cast(x, "fp32")
        counts.append((mallocs.value, frees.value))
    np.testing.assert_array_equal(gpu.get(x), 2.0**-4)
    assert counts[0][0] > 0 and counts[-1] == counts[1], f"cudaMalloc and cudaFree were called {counts} times"


def check_full_gpu(gpu, rng):
    frees, full_until_frees = shim_variable("frees"), shim_variable("full_until_frees")
    gpu.put(np.ones(4321, np.float32))  # It is dropped, and kept for reuse.
    full_until_frees.value = frees.value + 1
    np.testing.assert_array_equal(gpu.get(gpu.put(np.ones(777, np.float32))), 1)
    full_until_frees.value = 1 << 30
    with np.testing.assert_raises_regex(RuntimeError, "allocating device memory"):
        gpu.put(np.ones(778, np.float32))
    full_until_frees.value = 0


ALLOCATOR_CHECKS = {"memory_is_reused": check_reuse, "kept_memory_is_given_up": check_full_gpu}


def run(function, contexts):
    first = None
    for number, context in enumerate(contexts, 1):
        try:
            with context() as gpu:
                results = function(gpu, np.random.default_rng(0)) or []
            first = first or results
            for result, expected in zip(results, first, strict=True):
                assert_same_bits(result, expected)
        except Exception:
            return f"In context {number} of {len(contexts)}:\n{traceback.format_exc()}"
    return None


def main(place, *names):
    contexts = visits(place)
    for name in names:
        faulthandler.dump_traceback_later(int(os.environ.get("CHECK_SECONDS", 600)), exit=True)
        failure = run({**CHECKS, **ALLOCATOR_CHECKS}[name], contexts)
        print(json.dumps({"check": name, "failure": failure}), flush=True)
        if failure:
            os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
