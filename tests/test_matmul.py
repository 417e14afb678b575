"""matmul's rules for shapes and types, on every back end."""

import numpy as np
import pytest

import mixprec as mxp
from checks import BF16, E4M3, assert_same_bits, assert_values, misaligned, normal, poison, views_for
from reference import scaling
from reference.rounding import DTYPES, cast, values


def multiply(backend, a, b, **options):
    """With a tensor core's bits: the GPU's own, or emulated."""
    a, b = (backend.put_quantized(x) if isinstance(x, mxp.Quantized) else backend.put(x) for x in (a, b))
    return backend.get(mxp.matmul(a, b, **options, **tensor_cores(backend)))


def tensor_cores(backend):
    return backend.options if backend.on_gpu else {"emulate": "h100"}


def integers(rng, shape, fmt):
    """Small enough that every sum here is exact, in a tensor core too."""
    return rng.integers(-3, 4, shape).astype(DTYPES[fmt])


def decoded(q):
    return values(q.data) * scaling.spread(q.scale, q.shape, q.block)


def exactly_scaled(rng, shape, block):
    scale = np.float32(2.0 ** rng.integers(-2, 3, scaling.blocks(shape, block)[0]))
    return mxp.Quantized(integers(rng, shape, "e4m3"), scale, block)


SHAPES = [
    ((3, 17), (17, 5)),
    ((1, 1), (1, 1)),
    ((130, 257), (257, 131)),
    ((17,), (17, 5)),
    ((3, 17), (17,)),
    ((17,), (17,)),
    ((2, 3, 5, 140), (140, 7)),
    ((5, 140), (3, 140, 7)),
    ((2, 1, 5, 140), (3, 140, 7)),
    ((140,), (2, 140, 7)),
    ((2, 5, 140), (140,)),
    ((0, 5), (5, 3)),
    ((2, 3, 0), (0, 5)),
    ((0, 2, 5), (5, 3)),
    ((3, 5), (5, 0)),
]


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES, ids=str)
def test_numpy_shape_rules(multiplier, rng, a_shape, b_shape):
    for fmt in ("bf16", "fp16", "e4m3"):
        a, b = integers(rng, a_shape, fmt), integers(rng, b_shape, fmt)
        np.testing.assert_array_equal(
            multiply(multiplier, a, b, out_dtype="fp32"), np.float32(values(a) @ values(b)), strict=True
        )
    for a_block, b_block in [(None, None)] + [((1, 128), (128, 128))] * (len(b_shape) > 1):
        a, b = exactly_scaled(rng, a_shape, a_block), exactly_scaled(rng, b_shape, b_block)
        np.testing.assert_array_equal(
            multiply(multiplier, a, b, out_dtype="fp32"), np.float32(decoded(a) @ decoded(b)), strict=True
        )


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES, ids=str)
def test_blas_follows_the_same_rules(rng, a_shape, b_shape):
    a = exactly_scaled(rng, a_shape, (1, 50))
    b = exactly_scaled(rng, b_shape, (7, 3) if len(b_shape) > 1 else (1, 128))
    expected = decoded(a) @ decoded(b)
    np.testing.assert_array_equal(mxp.matmul(a, b, out_dtype="fp32"), np.float32(expected), strict=True)
    np.testing.assert_array_equal(mxp.matmul(a, b), cast(expected, "bf16"), strict=True)


@pytest.mark.parametrize("block", [(1, 128), (2, 128), (128, 128), (-1, 128), (1, -1)], ids=str)
@pytest.mark.parametrize("rows", [4, 5])
def test_a_stack_keeps_each_matrix_with_its_scales(rng, rows, block):
    a, b = exactly_scaled(rng, (3, 2, rows, 200), block), exactly_scaled(rng, (200,), (1, 128))
    for stack in (a, a[::2]):
        np.testing.assert_array_equal(
            mxp.matmul(stack, b, out_dtype="fp32", emulate="h100"), decoded(stack) @ decoded(b)
        )


@pytest.mark.parametrize("fmt", ["bf16", "e4m3"])
def test_operands_may_be_any_view(multiplier, rng, fmt):
    a, b = integers(rng, (48, 48), fmt), integers(rng, (48, 48), fmt)
    left, right = multiplier.put(a), multiplier.put(b)
    for view in views_for(multiplier):
        for product in (lambda x, y, v=view: (v(x), v(y).T), lambda x, y, v=view: (v(x).T, v(y))):
            result = mxp.matmul(*product(left, right), out_dtype="fp32", **tensor_cores(multiplier))
            np.testing.assert_array_equal(multiplier.get(result), np.matmul(*product(values(a), values(b))))


@pytest.mark.parametrize("emulate", [None, "h100"])
def test_broadcast_and_misaligned_operands(rng, emulate):
    a, b = np.broadcast_to(integers(rng, 40, "bf16"), (3, 40)), misaligned(integers(rng, (40, 5), "bf16"))
    out = misaligned(np.zeros((3, 5), np.float32))
    np.testing.assert_array_equal(mxp.matmul(a, b, out=out, emulate=emulate), values(a) @ values(b))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("blas", [False, True])
def test_out_may_be_any_view(multiplier, rng, dtype, blas):
    options = multiplier.options if blas else tensor_cores(multiplier)
    for view in [
        *views_for(multiplier),
        lambda x: x[:, :64],
        lambda x: x[:, :61],
        lambda x: x.reshape(2, 35, 72)[:, :9],
    ]:
        expected = poison((70, 72), DTYPES[dtype])
        *rows, columns = view(expected).shape
        a, b, whole = integers(rng, (*rows, 20), "bf16"), integers(rng, (20, columns), "bf16"), multiplier.put(expected)
        out = view(whole)
        assert mxp.matmul(multiplier.put(a), multiplier.put(b), out=out, **options) is out
        view(expected)[...] = values(a) @ values(b) + 0.0
        assert_same_bits(multiplier.get(whole), expected)


def test_an_empty_sum_overwrites_out(multiplier):
    whole, empty = multiplier.put(np.ones((3, 6), np.float32)), multiplier.put(np.ones((3, 0), BF16))
    mxp.matmul(empty, empty.T, out=whole[:, ::2], **multiplier.options)
    assert_values(multiplier.get(whole), [0, 1] * 3)


@pytest.mark.parametrize(
    ("a", "b", "compute", "result"),
    [
        ("bf16", "bf16", None, "bf16"),
        ("fp16", "fp16", None, "fp16"),
        ("e4m3", "e4m3", None, "bf16"),
        ("fp16", "e5m2", None, "fp16"),
        ("e4m3", "bf16", None, "bf16"),
        ("bf16", "fp16", "fp16", "fp32"),
        ("fp32", "fp32", "bf16", "fp32"),
        ("fp64", "e4m3", "bf16", "fp32"),
    ],
)
def test_the_default_output_type(multiplier, a, b, compute, result):
    product = multiply(multiplier, np.ones((3, 17), DTYPES[a]), np.ones((17, 5), DTYPES[b]), compute=compute)
    assert_same_bits(product, np.full((3, 5), 17, DTYPES[result]))


@pytest.mark.parametrize("compute", ["bf16", "fp16"])
def test_compute_rounds_to_nearest_first(multiplier, rng, compute):
    a, b = normal(rng, (5, 70), "fp64"), normal(rng, (70, 9))
    expected = mxp.matmul(cast(a, compute), cast(b, compute), out_dtype="fp32", emulate="h100")
    assert_same_bits(multiply(multiplier, a, b, compute=compute), expected)


@pytest.mark.parametrize("emulate", [None, "a100"])
def test_tf32_is_rounded_not_truncated(emulate):
    assert_values(mxp.matmul(np.float32([1 + 3 * 2**-11]), np.float32([1]), compute="tf32", emulate=emulate), 1 + 2**-9)


def test_fp8_beside_16_bits_is_dequantised_to_that_type(multiplier, rng):
    a, w = normal(rng, (5, 200), "bf16"), mxp.quantize(normal(rng, (140, 200)), "e5m2", block=(128, 128))
    decoded_weight = scaling.dequantize(w.data, w.scale, w.block, "bf16")
    expected = mxp.matmul(a, decoded_weight.T, emulate="h100")
    assert_same_bits(multiply(multiplier, a, w.T), expected)


@pytest.mark.parametrize(
    ("a", "b"), [("fp32", "fp32"), ("fp64", "fp64"), ("fp32", "fp64"), ("bf16", "fp32"), ("e4m3", "fp64")]
)
def test_wide_operands_keep_their_precision_on_the_cpu(rng, a, b):
    x, y = normal(rng, (4, 50), a), normal(rng, (50, 3), b)
    assert_same_bits(mxp.matmul(x, y), x.astype(y.dtype) @ y)
    assert_same_bits(mxp.matmul(x, y, out_dtype="bf16"), cast(x.astype(y.dtype) @ y, "bf16"))


@pytest.mark.parametrize("blas", [False, True])
def test_block_scaled_error_is_bounded_in_every_element(multiplier, rng, blas):
    a = mxp.quantize(multiplier.put(normal(rng, (70, 600), spread=3)), block=(1, 128))
    w = mxp.quantize(multiplier.put(normal(rng, (200, 600), spread=3)), block=(128, 128))
    result = mxp.matmul(a, w.T, out_dtype="fp32", **(multiplier.options if blas else tensor_cores(multiplier)))
    left, right = decoded(mxp.to_host(a)), decoded(mxp.to_host(w)).T
    # A tensor-core step cuts 33 terms and their sum to 13 bits, and a partial sum takes four steps.
    unit = 600 * 2.0**-24 if blas and not multiplier.on_gpu else 4 * 34 * 2.0**-13
    assert np.all(np.abs(multiplier.get(result) - left @ right) <= unit * (np.abs(left) @ np.abs(right)))
    assert np.linalg.norm(multiplier.get(result) - left @ right) < 1e-3 * np.linalg.norm(left @ right)


@pytest.mark.parametrize(("promote_every", "expected"), [(None, 16384), (128, 20352), ("auto", 20352)])
def test_promotion_rescues_small_terms(multiplier, promote_every, expected):
    v = np.array([128] + [1] * 4095, E4M3)
    assert multiply(multiplier, v, v, promote_every=promote_every, out_dtype="fp32") == expected
    assert mxp.matmul(v, v, out_dtype="fp32") == 20479


@pytest.mark.parametrize("halves", [[1e-39, 1], [1, 1e-39]])
def test_a_tiny_block_does_not_disturb_its_neighbour(multiplier, halves):
    a = mxp.quantize(np.repeat(np.float32([halves]), 128, axis=1), block=(1, 128))
    b = mxp.quantize(np.ones((256, 1)), block=(128, 128))
    np.testing.assert_allclose(multiply(multiplier, a, b, out_dtype="fp32"), 128, rtol=2**-21)
    np.testing.assert_allclose(mxp.matmul(a, b, out_dtype="fp32"), 128, rtol=2**-21)


@pytest.mark.parametrize("blas", [False, True])
def test_a_non_finite_block_reaches_exactly_its_row(multiplier, blas):
    x = np.ones((3, 200), np.float32)
    x[1, 150] = np.inf
    a = mxp.quantize(multiplier.put(x), block=(1, 128))
    b = mxp.quantize(multiplier.put(np.ones((200, 2), np.float32)), block=(128, 128))
    result = mxp.matmul(a, b, **(multiplier.options if blas else tensor_cores(multiplier)))
    assert_values(multiplier.get(result), [[200], [np.nan], [200]])


def test_padding_is_never_read_as_data(multiplier, rng):
    a, b = exactly_scaled(rng, (5, 200), (1, 128)), exactly_scaled(rng, (7, 200), (128, 128))

    def padded(x):
        whole = poison((x.shape[0] + 3, 256), x.dtype)
        whole[: x.shape[0], : x.shape[1]] = x
        return multiplier.put(whole)[: x.shape[0], : x.shape[1]]

    left = mxp.Quantized(padded(a.data), padded(a.scale.T).T, a.block)
    right = mxp.Quantized(padded(b.data), padded(b.scale), b.block)
    result = mxp.matmul(left, right.T, out=multiplier.put(poison((5, 7), np.float32)), **tensor_cores(multiplier))
    np.testing.assert_array_equal(multiplier.get(result), decoded(a) @ decoded(b).T)
