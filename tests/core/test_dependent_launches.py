"""Kernels that may start before the one in front has ended, captured behind a cooperative kernel or a memset.

In a graph such a launch becomes a programmatic edge, which CUDA allows only from one kernel to another. Each replay has
new data, so a kernel that starts too soon finds the last replay's.
"""

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from mixprec._core.arrays import view_of
from support import backends
from support.checks import assert_same_bits, integers, normal
from support.streams import CuPyStreams, TorchStreams

pytestmark = pytest.mark.gpu

# Only a real GPU overlaps kernels, and the larger size keeps the first one running for longer.
SIZES = [pytest.param(136, id="small"), pytest.param(1536, id="large", marks=pytest.mark.hardware)]


@pytest.fixture(params=backends.cases(CuPyStreams, TorchStreams))
def gpu(request):
    return request.param()


def check_replays(gpu, work, expected, inputs):
    source = gpu.put(np.zeros_like(inputs[0]))
    result, replay = gpu.capture(lambda: work(source))
    for x in inputs:
        source[...] = gpu.put(x)
        replay()
        assert_same_bits(gpu.get(result), expected(x))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("block", [None, (1, -1), (-1, 1)], ids=["cooperative", "rows", "memset"])
def test_quantize_then_matmul(gpu, rng, block, split_k, size):
    """The codes and scales are exact, and so are the sums on any tensor core."""
    weight = integers(rng, (size, size), "e4m3")
    on_gpu = mxp.Quantized(gpu.put(weight), gpu.put(np.float32([1])).reshape(()))

    def work(x):
        q = mxp.quantize(x, block=block, power_of_two=True)
        return mxp.matmul(q.T if block == (-1, 1) else q, on_gpu.T, out_dtype="fp32", split_k=split_k)

    def expected(x):
        return (x.T if block == (-1, 1) else x) @ weight.astype(np.float32).T + np.float32(0)

    check_replays(gpu, work, expected, [integers(rng, (size, size), "fp32") * 2**i for i in (0, 5, -3, 1)])


@pytest.mark.parametrize("size", SIZES)
def test_a_memset_then_a_scan(gpu, rng, size):
    check_replays(gpu, mxp.cumsum, mxp.cumsum, [normal(rng, size * size) for _ in range(4)])


@pytest.mark.parametrize("size", SIZES)
def test_a_memset_then_matmul(gpu, rng, size):
    """A memset clears what the product then adds to."""
    out = gpu.put(np.zeros((size, size), np.float32))
    view = view_of("", "", out)

    def work(x):
        _native.fill_zero(view.stream, view.pointer, 4 * size * size)
        return mxp.matmul(x, x.T, out=out, out_dtype="fp32", accumulate=True)

    def expected(x):
        return x.astype(np.float32) @ x.astype(np.float32).T + np.float32(0)

    check_replays(gpu, work, expected, [integers(rng, (size, size), "bf16") for _ in range(4)])
