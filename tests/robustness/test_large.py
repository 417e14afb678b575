"""Offsets past 2^31 and 2^32."""

import itertools

import numpy as np
import pytest

import mixprec as mxp
from reference import philox
from reference import rounding as reference
from support import backends
from support.checks import BF16, E4M3, assert_same_bits, assert_values, integers, normal

pytestmark = [pytest.mark.full, pytest.mark.large]
ON_HARDWARE = pytest.param(backends.Device, marks=[pytest.mark.gpu, pytest.mark.hardware])


def place(processor, x):
    """Put x on the back end, without the extra copy that `put` makes."""
    if not processor.on_gpu:
        return x
    placed = mxp.to_device(x)
    mxp.to_host(placed[(0,) * x.ndim])  # Waits, so that the upload's staging memory is given back.
    return placed


def test_rows_past_2_to_the_31(processor):
    x = np.zeros((2**24 + 1, 128), BF16)
    x[-1, -1] = 3
    q = mxp.quantize(place(processor, x), block=(1, -1))
    assert_values(processor.get(q.scale[-2:]), [[1], [np.float32(1) / (np.float32(448) / np.float32(3))]])
    assert_values(processor.get(q.dequantize("bf16")[-2:]), x[-2:])


def test_bytes_past_2_to_the_32(processor):
    x = np.zeros(2**30 + 5, np.float32)
    x[-1] = -7
    x = place(processor, x)
    assert processor.get(mxp.amax(x)) == 7
    assert_values(processor.get(mxp.quantize(x).data[-2:]), [0, -448])


def test_noise_and_strided_copies_past_2_to_the_31(processor, rng):
    x, tail = np.zeros(2**31 + 70, np.float16), normal(rng, 100, "fp16")
    x[-100:] = tail
    result = mxp.cast(place(processor, x), "e4m3", rounding="stochastic", rng=mxp.Generator(1))
    expected = reference.cast(tail, "e4m3", "stochastic", random_bits=philox.random_bits((100,), 1, first=x.size - 100))
    assert_same_bits(processor.get(result[-100:]), expected)
    assert_values(processor.get(mxp.cast(result[:: -(2**31 + 69)], "fp32")), [expected[-1], 0])


@pytest.mark.parametrize("processor", [backends.NumPy, ON_HARDWARE], indirect=True)
def test_sums_and_transposes_past_2_to_the_31(processor):
    x = np.zeros((2**24 + 8, 128), BF16)
    x[-1, -2:] = 3, 4
    x = place(processor, x)
    assert_values(processor.get(mxp.sum(x, 1)[-2:]), [0, 7])
    assert_values(processor.get(mxp.sum(x, 0)[-3:]), [0, 3, 4])
    assert processor.get(mxp.clip_grad_norm([x], 10)) == 5
    direct, turned = mxp.DelayedScaling().quantize_with_transpose(x)
    assert_values(np.stack([processor.get(direct.data[-1, -2:]), processor.get(turned.data[-2:, -1])]), [320, 448])


def test_operand_and_output_rows_4_gib_apart(processor):
    a, out = np.zeros((17, 2**28), E4M3), np.zeros((17, 2**26), np.float32)
    a[::8, :16] = [[1], [2], [3]]
    a, out = place(processor, a)[::8, :16], place(processor, out)[::8]
    for columns in (slice(4, 7), slice(-4, None)):
        b = processor.put(np.ones((16, out[:, columns].shape[1]), E4M3))
        mxp.matmul(a, b, out=out[:, columns], **processor.tensor_cores)
        assert_values(processor.get(out[:, columns]), [[16], [32], [48]])


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize(("m", "n", "k"), [(2**16 + 3, 2**15 + 8, 16), (2**17 + 3, 16, 2**14), (16, 2**17 + 3, 2**14)])
def test_operands_and_outputs_of_2_to_the_31_elements(rng, m, n, k):
    a, w = np.zeros((m, k), BF16), np.zeros((n, k), BF16)
    for x in (a, w):
        x[:5], x[-5:] = integers(rng, (2, 5, k), "bf16")
    result = mxp.matmul(mxp.to_device(a), mxp.to_device(w).T)
    for rows, columns in itertools.product((slice(8), slice(-8, None)), repeat=2):
        expected = reference.cast(reference.values(a[rows]) @ reference.values(w[columns]).T + 0.0, "bf16")
        assert_same_bits(mxp.to_host(result[rows, columns]), expected)
