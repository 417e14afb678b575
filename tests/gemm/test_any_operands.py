"""Any two operands multiply: what fp8 tensor cores cannot take is dequantised first."""

import numpy as np
import pytest

import mixprec as mxp
from support.checks import E4M3, assert_same_bits, integers, normal, uneven

FORMATS = [
    ("mxfp8", None),
    ("mxfp4", None),
    ("nvfp4", None),
    ("int8", None),
    ("int4", None),
    ("e4m3", (64, 64)),
    ("e5m2", (128, 1)),
]


def product(backend, a, b, **options):
    return backend.get(mxp.matmul(backend.put_operand(a), backend.put_operand(b), **options, **backend.tensor_cores))


def emulated(backend, a, b, **options):
    return mxp.matmul(a, b, emulate=backend.model, **options)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize(("fmt", "block"), FORMATS, ids=str)
def test_a_quantized_takes_the_other_operands_type(processor, rng, fmt, block, dtype):
    x, q = normal(rng, (5, 161), dtype), mxp.quantize(uneven(rng, (19, 161)), fmt, block=block)
    w, dy = q.dequantize(dtype), normal(rng, (5, 19), dtype)
    for a, b, plain in [(x, q.T, (x, w.T)), (q, x.T, (w, x.T)), (dy, q, (dy, w)), (q.T, dy.T, (w.T, dy.T))]:
        assert_same_bits(product(processor, a, b), emulated(processor, *plain))


@pytest.mark.parametrize(("fmt", "block"), FORMATS, ids=str)
def test_two_narrow_operands_become_bf16_or_the_named_type(processor, rng, fmt, block):
    b = mxp.quantize(uneven(rng, (9, 200)), fmt, block=block).T
    for a in (mxp.quantize(normal(rng, (4, 200)), "int4"), mxp.quantize(normal(rng, (4, 200)), block=(1, 128))):
        assert_same_bits(product(processor, a, b), emulated(processor, a.dequantize("bf16"), b.dequantize("bf16")))
        in_fp16 = emulated(processor, a.dequantize("fp16"), b.dequantize("fp16"))
        assert_same_bits(product(processor, a, b, compute="fp16", out_dtype="fp16"), in_fp16)
        with mxp.autocast("fp16"):
            assert_same_bits(product(processor, a, b), in_fp16)
    codes = normal(rng, (4, 200)).astype(E4M3)
    assert_same_bits(product(processor, codes, b), emulated(processor, mxp.cast(codes, "bf16"), b.dequantize("bf16")))


@pytest.mark.parametrize(("fmt", "block"), FORMATS, ids=str)
def test_float32_products_on_the_cpu(rng, fmt, block):
    x, q = normal(rng, (2, 3, 77)), mxp.quantize(normal(rng, (2, 11, 77)), fmt, block=block)
    exact = np.float64(x) @ np.float64(q.dequantize()).mT
    np.testing.assert_allclose(mxp.matmul(x, q.mT), exact, atol=1e-4)
    np.testing.assert_allclose(mxp.matmul(q[0], x[0, 0]), exact[0, 0], atol=1e-4)
    np.testing.assert_allclose(
        mxp.grouped_matmul(x[0], q.mT, [0, 3]), np.float64(x[0]) @ q.dequantize()[1].T, atol=1e-4
    )


def test_vectors_and_empty_sums(processor, rng):
    x, q = normal(rng, (3, 33), "bf16"), mxp.quantize(normal(rng, 33), "nvfp4")
    assert_same_bits(product(processor, x, q), emulated(processor, x, q.dequantize("bf16")))
    assert_same_bits(product(processor, q, x.T), emulated(processor, q.dequantize("bf16"), x.T))
    assert not product(processor, x[:, :0], mxp.quantize(np.zeros((4, 0)), "mxfp4").T).astype(np.float32).any()
    with pytest.raises(ValueError, match=r"a has shape \(3, 32\) and b has shape \(33,\)"):
        product(processor, x[:, :32], q)


def test_the_matmul_operator(library, rng):
    x, w = integers(rng, (3, 64), "bf16"), integers(rng, (5, 64), "fp32")
    left, q = library.put(x), mxp.quantize(library.put(w), "mxfp4")
    np.testing.assert_array_equal(np.float32(library.get(left @ q.T)), np.float32(x) @ w.T)
    np.testing.assert_array_equal(np.float32(library.get(q @ left.T)), w @ np.float32(x).T)
    np.testing.assert_array_equal(library.get(q @ q.T), (w @ w.T).astype(x.dtype))
