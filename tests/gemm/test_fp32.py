"""compute="fp32": float32's accuracy from three tf32 products. test_gemm_kernels.py tries each of its kernels."""

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from reference import tf32x3
from support.checks import assert_same_bits, assert_values, misaligned, normal, poison, views_for

BOUNDS = {"h100": 5e-7, "b200": 5e-7, "a100": 1e-6, "ada": 1e-6}
FLOAT32 = np.finfo(np.float32)


def error(result, a, b):
    exact = np.float64(a) @ np.float64(b)
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


def product(processor, a, b, **options):
    operands = map(processor.put_operand, (a, b))
    return processor.get(mxp.matmul(*operands, **options, **processor.tensor_cores))


@pytest.mark.parametrize("gpu", ["h100", "a100"])
@pytest.mark.parametrize(("a_size", "b_size"), [(1, 1), (1e-36, 1e30), (1e-20, 1e-19), (1e37, 1e-2)])
def test_the_emulator_follows_the_definition(rng, gpu, a_size, b_size):
    a, b = np.float32(normal(rng, (2, 139), spread=2) * a_size), np.float32(normal(rng, (139, 2), spread=2) * b_size)
    assert_values(mxp.matmul(a, b, emulate=gpu), tf32x3.matmul(a, b, gpu))


@pytest.mark.parametrize("gpu", BOUNDS)
@pytest.mark.parametrize("draw", ["standard_normal", "random"])
@pytest.mark.parametrize("k", [64, 1000, 16384])
def test_the_error_does_not_drift_or_depend_on_the_scale(rng, gpu, draw, k):
    a, b = (getattr(rng, draw)(shape, np.float32) for shape in ((16, k), (k, 32)))
    for a_size, b_size in [(1, 1), (1e-15, 1e-15), (1e15, 1e15), (1e-15, 1e15)]:
        scaled = a * np.float32(a_size), b * np.float32(b_size)
        assert error(mxp.matmul(*scaled, emulate=gpu), *scaled) <= BOUNDS[gpu]


def test_each_value_keeps_its_bits_whatever_lies_beside_it(processor, rng):
    """The rows mix every exponent, so no scale for a row or for a block could serve."""
    x = rng.integers(0, 0x7F80_0000, (130, 64), np.uint32).view(np.float32) * rng.choice(np.float32([-1, 1]), 64)
    x[0, :4] = FLOAT32.max, -FLOAT32.max, FLOAT32.tiny, -FLOAT32.tiny
    x[1] = np.arange(0x7F7F_C000, 0x7F80_0000, 256, np.uint32).view(np.float32) + 255 * 2.0**104
    x[2] = rng.integers(0, 1 << 24, 64, np.uint32).view(np.float32)
    ulp = 2.0 ** (np.maximum(np.frexp(x)[1], -125) - 24)
    allowed = ulp * np.select([np.abs(x) < 2.0**-123, np.abs(x) > mxp.finfo("tf32").max], [4, 3], 1)
    identity = np.eye(64, dtype=np.float32)
    for result in (product(processor, x, identity), product(processor, identity, x.T).T):
        assert np.all(np.abs(np.float64(result) - x) <= allowed)


@pytest.mark.parametrize(
    ("a_size", "b_size"),
    [(FLOAT32.max, 2.0**-9), (FLOAT32.max, FLOAT32.tiny * 4), (FLOAT32.tiny * 2, 1e30), (1e-19, 1e-18), (1e18, 3e18)],
)
def test_operands_and_sums_near_the_ends_of_the_range(processor, rng, a_size, b_size):
    a, b = np.float32(rng.uniform(0.5, 1, (16, 100)) * a_size), np.float32(rng.uniform(-1, 1, (100, 24)) * b_size)
    for left, right in [(a, b), (b.T, a.T)]:
        assert error(product(processor, left, right), left, right) <= BOUNDS[processor.model]


def test_a_product_just_under_the_largest_float_is_finite(processor, rng):
    a = np.float32(2.0 ** rng.uniform(0, 127.9, (200, 1, 1)))
    b = np.float32(0.999 * np.float64(FLOAT32.max) / a)
    np.testing.assert_allclose(product(processor, a[:, 0], b[:, 0].T).diagonal(), np.float64(a * b).ravel(), rtol=6e-7)


def test_infinities_and_nans_spread_as_in_float32(processor, rng):
    a, b = normal(rng, (8, 150)), normal(rng, (150, 9))
    a[0, 3], a[1, 149], a[2, 70], a[3, (5, 100)], b[64, 8] = np.inf, -np.inf, np.nan, np.inf, -np.inf
    a[4, 0] = np.uint32(0x7F80_0001).view(np.float32)  # Its payload lies in the bits that tf32 drops.
    a[5, 9], b[9, :4], b[3, :2] = 3e38, 1e3, (0, 1)
    with np.errstate(all="ignore"):
        expected = np.float32((np.float64(a)[:, :, None] * b).sum(1))
    result, is_finite = product(processor, a, b), np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(result), is_finite)
    assert_values(result[~is_finite], expected[~is_finite])


def test_other_types_take_it_by_name(backend, rng):
    a, b, half = rng.standard_normal((5, 70)), rng.standard_normal((70, 6)), normal(rng, (70, 6), "fp16")
    for pair in [(a, b), (mxp.cast(a, "bf16"), half)]:
        singles = [np.float32(each) for each in pair]
        result = mxp.matmul(*map(backend.put, pair), compute="fp32", **backend.tensor_cores)
        assert_same_bits(backend.get(result), mxp.matmul(*singles, emulate=backend.model))
        assert error(mxp.matmul(*pair, compute="fp32"), *singles) < 5e-7


def test_it_overrides_autocast(processor, rng):
    a, b = normal(rng, (5, 70)), normal(rng, (70, 6))
    with mxp.autocast("bf16"):
        assert error(product(processor, a, b, compute="fp32", out_dtype="fp32"), a, b) < 5e-7


def test_the_bits_do_not_depend_on_any_layout(processor, rng):
    x = normal(rng, (76, 76))
    for view in [lambda x: x, *views_for(processor)]:
        a, on_host = view(processor.put(x)), np.ascontiguousarray(view(x))
        expected = mxp.matmul(on_host, on_host[::-1].T.copy(), emulate=processor.model)
        b, out = processor.put(on_host[::-1].T), processor.put(poison(expected.shape, np.float32))
        mxp.matmul(a, b, out=out.T, **processor.tensor_cores)
        assert_same_bits(processor.get(out).T, expected)
    options = {"device": "cuda"} if processor.on_gpu else processor.tensor_cores
    assert_same_bits(mxp.matmul(misaligned(x), x, **options), mxp.matmul(x, x, emulate=processor.model))


def test_stacks_that_are_broadcast_or_do_not_merge(backend, rng):
    a, b = normal(rng, (3, 3, 5, 21)), normal(rng, (3, 21, 6))
    left, right = backend.put(a)[:, 1:], backend.put(b)[:, None]
    result = backend.get(mxp.matmul(left, right, **backend.tensor_cores))
    for i, j in np.ndindex(3, 2):
        assert_same_bits(result[i, j], mxp.matmul(a[i, j + 1], b[i], emulate=backend.model))


@pytest.mark.gpu
@pytest.mark.parametrize(("fmt", "block"), [("int4", None), ("e4m3", (32, 128))], ids=str)
def test_quantised_weights_are_split_in_panels(request, rng, fmt, block):
    x, bias, q = normal(rng, (9, 200)), normal(rng, 100), mxp.quantize(normal(rng, (2, 100, 200)), fmt, block=block)
    options = {"bias": bias, "split_k": 2, "device": "cuda"}
    whole = mxp.grouped_matmul(x, q.dequantize().mT, [4, 9], **options)
    request.addfinalizer(_native.force_widening)
    _native.force_widening(panel_bytes=32 * 2 * 200 * 12)
    assert_same_bits(mxp.grouped_matmul(x, q.mT, [4, 9], **options), whole)
