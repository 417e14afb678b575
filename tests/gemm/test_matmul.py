"""matmul's rules for shapes and types, on every back end."""

import tracemalloc

import numpy as np
import pytest

import mixprec as mxp
from reference import scaling
from reference.rounding import DTYPES, cast, values
from support.checks import (
    BF16,
    E4M3,
    assert_same_bits,
    assert_values,
    decoded,
    exactly_scaled,
    integers,
    misaligned,
    normal,
    poison,
    views_for,
)


def multiply(backend, a, b, **options):
    return backend.get(mxp.matmul(backend.put_operand(a), backend.put_operand(b), **options, **backend.tensor_cores))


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
    ((2, 1, 2, 1, 3, 3, 16), (3, 1, 2, 1, 16, 8)),
    ((140,), (2, 140, 7)),
    ((2, 5, 140), (140,)),
    ((0, 5), (5, 3)),
    ((2, 3, 0), (0, 5)),
    ((0, 2, 5), (5, 3)),
    ((3, 5), (5, 0)),
]


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES, ids=str)
def test_numpy_shape_rules(backend, rng, a_shape, b_shape):
    for fmt in ("bf16", "fp16", "e4m3"):
        a, b = integers(rng, a_shape, fmt), integers(rng, b_shape, fmt)
        np.testing.assert_array_equal(
            multiply(backend, a, b, out_dtype="fp32"), np.float32(values(a) @ values(b)), strict=True
        )
    for a_block, b_block in [(None, None)] + [((1, 128), (128, 128))] * (len(b_shape) > 1):
        a, b = exactly_scaled(rng, a_shape, a_block), exactly_scaled(rng, b_shape, b_block)
        np.testing.assert_array_equal(
            multiply(backend, a, b, out_dtype="fp32"), np.float32(decoded(a) @ decoded(b)), strict=True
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
def test_operands_may_be_any_view(backend, rng, fmt):
    a, b = integers(rng, (48, 48), fmt), integers(rng, (48, 48), fmt)
    left, right = backend.put(a), backend.put(b)
    for view in views_for(backend):
        for product in (lambda x, y, v=view: (v(x), v(y).T), lambda x, y, v=view: (v(x).T, v(y))):
            result = mxp.matmul(*product(left, right), out_dtype="fp32", **backend.tensor_cores)
            np.testing.assert_array_equal(backend.get(result), np.matmul(*product(values(a), values(b))))


@pytest.mark.parametrize("emulate", [None, "h100"])
def test_broadcast_and_misaligned_operands(rng, emulate):
    a, b = np.broadcast_to(integers(rng, 40, "bf16"), (3, 40)), misaligned(integers(rng, (40, 5), "bf16"))
    out = misaligned(np.zeros((3, 5), np.float32))
    np.testing.assert_array_equal(mxp.matmul(a, b, out=out, emulate=emulate), values(a) @ values(b))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("blas", [False, True])
def test_out_may_be_any_view(backend, rng, dtype, blas):
    options = backend.options if blas else backend.tensor_cores
    for view in [
        *views_for(backend),
        lambda x: x[:, :64],
        lambda x: x[:, :61],
        lambda x: x.reshape(2, 35, 72)[:, :9],
    ]:
        expected = poison((70, 72), DTYPES[dtype])
        *rows, columns = view(expected).shape
        a, b, whole = integers(rng, (*rows, 20), "bf16"), integers(rng, (20, columns), "bf16"), backend.put(expected)
        out = view(whole)
        assert mxp.matmul(backend.put(a), backend.put(b), out=out, **options) is out
        view(expected)[...] = values(a) @ values(b) + 0.0
        assert_same_bits(backend.get(whole), expected)


def test_an_empty_sum_overwrites_out(backend):
    whole, empty = backend.put(np.ones((3, 6), np.float32)), backend.put(np.ones((3, 0), BF16))
    mxp.matmul(empty, empty.T, out=whole[:, ::2], **backend.options)
    assert_values(backend.get(whole), [0, 1] * 3)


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
def test_the_default_output_type(backend, a, b, compute, result):
    product = multiply(backend, np.ones((3, 17), DTYPES[a]), np.ones((17, 5), DTYPES[b]), compute=compute)
    assert_same_bits(product, np.full((3, 5), 17, DTYPES[result]))


@pytest.mark.parametrize("compute", ["bf16", "fp16", "tf32"])
def test_compute_rounds_to_nearest_first(backend, rng, compute):
    a, b = normal(rng, (5, 70), "fp64"), normal(rng, (70, 9))
    expected = mxp.matmul(cast(a, compute), cast(b, compute), compute=compute, out_dtype="fp32", emulate=backend.model)
    assert_same_bits(multiply(backend, a, b, compute=compute), expected)


@pytest.mark.parametrize("size", [2, 100])
def test_an_overflow_on_the_cpu_is_quiet_and_keeps_numpys_error_state(size):
    a = np.full((size, size), 1e30, np.float32)
    with np.errstate(all="raise"):
        assert np.isposinf(mxp.matmul(a, a)).all()
        assert np.isposinf(mxp.matmul(a / 1e30, a / size * 3e8, out=a * 3e8, accumulate=True)).all()
        assert np.geterr()["over"] == "raise"


@pytest.mark.parametrize("blas", [False, True])
def test_tf32_is_rounded_to_nearest_even(backend, blas):
    x, one = (
        backend.put(np.float32([[1 + 3 * 2**-11], [1 + 2**-11], [1 + 2**-11 + 2**-23]])),
        backend.put(np.float32([1])),
    )
    options = {"compute": "tf32", **(backend.options if blas else backend.tensor_cores)}
    for product in (mxp.matmul(x, one, **options), mxp.matmul(one, x.T, **options)):
        assert_values(backend.get(product), [1 + 2**-9, 1, 1 + 2**-10])


def test_fp8_beside_16_bits_is_dequantised_to_that_type(backend, rng):
    a, w = normal(rng, (5, 200), "bf16"), mxp.quantize(normal(rng, (140, 200)), "e5m2", block=(128, 128))
    decoded_weight = scaling.dequantize(w.data, w.scale, w.block, "bf16")
    expected = mxp.matmul(a, decoded_weight.T, emulate=backend.model)
    assert_same_bits(multiply(backend, a, w.T), expected)


@pytest.mark.parametrize(
    ("a", "b"), [("fp32", "fp32"), ("fp64", "fp64"), ("fp32", "fp64"), ("bf16", "fp32"), ("e4m3", "fp64")]
)
def test_wide_operands_keep_their_precision_on_the_cpu(rng, a, b):
    x, y = normal(rng, (4, 50), a), normal(rng, (50, 3), b)
    assert_same_bits(mxp.matmul(x, y), x.astype(y.dtype) @ y)
    assert_same_bits(mxp.matmul(x, y, out_dtype="bf16"), cast(x.astype(y.dtype) @ y, "bf16"))


@pytest.mark.parametrize("blas", [False, True])
def test_block_scaled_error_is_bounded_in_every_element(backend, rng, blas):
    a = mxp.quantize(backend.put(normal(rng, (70, 600), spread=3)), block=(1, 128))
    w = mxp.quantize(backend.put(normal(rng, (200, 600), spread=3)), block=(128, 128))
    result = mxp.matmul(a, w.T, out_dtype="fp32", **(backend.options if blas else backend.tensor_cores))
    left, right = decoded(mxp.to_host(a)), decoded(mxp.to_host(w)).T
    # A tensor-core step cuts 33 terms and their sum to 13 bits, and a partial sum takes four steps.
    unit = 600 * 2.0**-24 if blas and not backend.on_gpu else 4 * 34 * 2.0**-13
    assert np.all(np.abs(backend.get(result) - left @ right) <= unit * (np.abs(left) @ np.abs(right)))
    assert np.linalg.norm(backend.get(result) - left @ right) < 1e-3 * np.linalg.norm(left @ right)


@pytest.mark.parametrize(("promote_every", "expected"), [(None, 16384), (128, 20352), ("auto", 20352), (256, 20224)])
def test_promotion_rescues_small_terms(backend, promote_every, expected):
    v = np.array([128] + [1] * 4095, E4M3)
    expected = expected if backend.model in ("ada", "h100") else 20479  # The others keep every bit of this sum.
    assert multiply(backend, v, v, promote_every=promote_every, out_dtype="fp32") == expected
    assert mxp.matmul(v, v, out_dtype="fp32") == 20479


@pytest.mark.parametrize("halves", [[1e-39, 1], [1, 1e-39]])
def test_a_tiny_block_does_not_disturb_its_neighbour(backend, halves):
    a = mxp.quantize(np.repeat(np.float32([halves]), 128, axis=1), block=(1, 128))
    b = mxp.quantize(np.ones((256, 1)), block=(128, 128))
    np.testing.assert_allclose(multiply(backend, a, b, out_dtype="fp32"), 128, rtol=2**-21)
    np.testing.assert_allclose(mxp.matmul(a, b, out_dtype="fp32"), 128, rtol=2**-21)


@pytest.mark.parametrize("blas", [False, True])
def test_a_non_finite_block_reaches_exactly_its_row(backend, blas):
    x = np.ones((3, 200), np.float32)
    x[1, 150] = np.inf
    a = mxp.quantize(backend.put(x), block=(1, 128))
    b = mxp.quantize(backend.put(np.ones((200, 2), np.float32)), block=(128, 128))
    result = mxp.matmul(a, b, **(backend.options if blas else backend.tensor_cores))
    assert_values(backend.get(result), [[200], [np.nan], [200]])


def test_padding_is_never_read_as_data(backend, rng):
    a, b = exactly_scaled(rng, (5, 200), (1, 128)), exactly_scaled(rng, (7, 200), (128, 128))

    def padded(x):
        whole = poison((x.shape[0] + 3, 256), x.dtype)
        whole[: x.shape[0], : x.shape[1]] = x
        return backend.put(whole)[: x.shape[0], : x.shape[1]]

    left = mxp.Quantized(padded(a.data), padded(a.scale.T).T, a.block)
    right = mxp.Quantized(padded(b.data), padded(b.scale), b.block)
    result = mxp.matmul(left, right.T, out=backend.put(poison((5, 7), np.float32)), **backend.tensor_cores)
    np.testing.assert_array_equal(backend.get(result), decoded(a) @ decoded(b).T)


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES, ids=str)
@pytest.mark.parametrize("blas", [False, True])
def test_bias_accumulate_and_split_k_in_every_shape(backend, rng, a_shape, b_shape, blas):
    a, b = integers(rng, a_shape, "bf16"), integers(rng, b_shape, "bf16")
    product, bias = values(a) @ values(b), integers(rng, b_shape[-1] if len(b_shape) > 1 else 1, "fp16")
    before = integers(rng, product.shape, "fp32")
    options = {"bias": backend.put(bias), "accumulate": True, **(backend.options if blas else backend.tensor_cores)}
    for split_k in (1, 2):
        out = mxp.matmul(backend.put(a), backend.put(b), out=backend.put(before), split_k=split_k, **options)
        np.testing.assert_array_equal(backend.get(out), product + values(bias).squeeze() + before)


@pytest.mark.parametrize("blas", [False, True])
def test_the_epilogue_rounds_once(backend, blas):
    """256 + 1 is a tie in bf16, so rounding after the product or after the bias would lose both halves."""
    a, b, bias, out = (backend.put(np.array(x, BF16)) for x in ([[256, 1]], [[1], [1]], [-0.5], [[0.75]]))
    mxp.matmul(a, b, bias=bias, out=out, accumulate=True, **(backend.options if blas else backend.tensor_cores))
    assert_values(backend.get(out), 258)


@pytest.mark.parametrize("biased", [False, True])
def test_accumulating_into_any_view(backend, rng, biased):
    for view in views_for(backend):
        expected = integers(rng, (40, 48), "bf16")
        rows, columns = view(expected).shape
        a, b, whole = integers(rng, (rows, 9), "bf16"), integers(rng, (9, columns), "bf16"), backend.put(expected)
        bias = integers(rng, 2 * columns, "fp32") * biased
        options = {"bias": backend.put(bias)[::2] if biased else None, **backend.tensor_cores}
        mxp.matmul(backend.put(a), backend.put(b), out=view(whole), accumulate=True, **options)
        view(expected)[...] = values(a) @ values(b) + bias[::2] + values(view(expected))
        np.testing.assert_array_equal(values(backend.get(whole)), values(expected))


def test_float64_keeps_its_bias_and_addend(rng):
    a, b, bias, out = (normal(rng, shape, "fp64") for shape in ((3, 9), (9, 4), 4, (3, 4)))
    expected = a @ b + bias + out
    assert_same_bits(mxp.matmul(a, b, bias=bias, out=out, accumulate=True), expected)


@pytest.mark.parametrize(
    "view", [lambda x: x[:, :32], lambda x: x[:, 1:33], lambda x: x[:, :32].T], ids=["rows", "odd", "T"]
)
def test_a_repeated_product_follows_its_arrays(backend, rng, view):
    """The first time, a and b are one array."""
    for repeat in range(3):
        x, w, before = (integers(rng, (32, 48), "bf16") for _ in range(3))
        left, whole, bias = backend.put(x), backend.put(before), integers(rng, 32, "fp32")
        w, right = (w, backend.put(w)) if repeat else (x, left)
        product = values(view(x)) @ values(w[:, :32]).T
        result = mxp.matmul(view(left), right[:, :32].T, bias=backend.put(bias), **backend.tensor_cores)
        np.testing.assert_array_equal(values(backend.get(result)), product + bias)
        mxp.matmul(view(left), right[:, :32].T, out=view(whole), accumulate=True, **backend.tensor_cores)
        np.testing.assert_array_equal(values(view(backend.get(whole))), product + values(view(before)))


def test_a_repeated_product_is_still_checked(backend):
    x, y = (backend.put(np.ones((16, 16), BF16)) for _ in range(2))
    options = {"out": y, "split_k": 1, "accumulate": False, **backend.tensor_cores}
    mxp.matmul(x, x, **options)
    for change in ({"out": x}, {"split_k": 1.0}, {"split_k": True}, {"accumulate": 0}, {"compute": ["bf16"]}):
        with pytest.raises((TypeError, ValueError), match=next(iter(change))):
            mxp.matmul(x, x, **options | change)


@pytest.mark.parametrize("emulate", [None, "h100"])
def test_a_broadcast_operand_is_converted_once(rng, emulate):
    x, w = integers(rng, (64, 1, 256), "fp32"), integers(rng, (256, 256), "fp32")
    tracemalloc.start()
    result = mxp.matmul(x, np.broadcast_to(w, (64, 256, 256)), compute="bf16", emulate=emulate)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(result, x @ w)
    assert w.nbytes / 2 < peak < 4 * w.nbytes
