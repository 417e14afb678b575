"""Threads, processes and memory on the CPU."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mixprec as mxp
from support.checks import assert_same_bits, assert_values, normal


def everything(x):
    options = {"rounding": "stochastic", "rng": mxp.Generator(4)}
    quantized = [mxp.quantize(x, block=block, **options) for block in (None, (1, 128), (128, 128), (128, 1), (1, -1))]
    product = mxp.matmul(quantized[1][:200], quantized[2].T, emulate="h100")
    return [mxp.cast(x.T, "e5m2", **options), mxp.amax(x), product, *(q.dequantize() for q in quantized)]


def test_results_depend_on_neither_threads_nor_instruction_set(cpu_isa, rng):
    x, before = normal(rng, (700, 531), spread=4), mxp.get_num_threads()
    try:
        mxp.set_num_threads(7)
        assert mxp.get_num_threads() == 7
        threaded = everything(x)
        mxp.set_num_threads(1)
        mxp._native.set_cpu_isa(mxp._native.cpu_isas()[0])
        for actual, expected in zip(threaded, everything(x), strict=True):
            assert_same_bits(actual, expected)
    finally:
        mxp.set_num_threads(before)


def test_python_threads_share_the_pool(rng):
    inputs = [normal(rng, (300, 700)) for _ in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for x, results in zip(inputs, pool.map(everything, inputs), strict=True):
            for actual, expected in zip(results, everything(x), strict=True):
                assert_same_bits(actual, expected)


def test_a_forked_child_starts_its_own_threads():
    program = """
import os, signal, numpy as np, mixprec as mxp
mxp.set_num_threads(4)
x = np.arange(1e6)
mxp.amax(x)
if os.fork() == 0:
    signal.alarm(60)
    print(mxp.amax(x), flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", program], text=True) == "999999.0\n"


def test_another_librarys_flush_to_zero_changes_nothing():
    torch = pytest.importorskip("torch")
    x = np.float32([2.0**-130, -(2.0**-133)])
    assert torch.set_flush_denormal(True)
    try:
        results = [mxp.cast(x, "bf16"), mxp.quantize(x).dequantize(), mxp.quantize(x[None], block=(1, 1)).dequantize()]
        floored = mxp.quantize(x * 0, amax_floor=2.0**-130).scale
    finally:
        torch.set_flush_denormal(False)
    for result in results:
        assert_values(result, x)
    assert floored == 2.0**-126


def test_contiguous_arrays_take_no_memory_beyond_their_outputs():
    x = np.ones((1024, 1024), np.float32)
    outputs = [mxp.cast(x, "bf16"), *(mxp.quantize(x, block=block) for block in (None, (1, 128), (128, 128)))]
    tracemalloc.start()
    try:
        mxp.cast(x, "bf16", rounding="stochastic", out=outputs[0])
        for q in outputs[1:]:
            mxp.quantize(x, block=q.block, out=q).dequantize("bf16", out=outputs[0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 200
