"""A Quantized of a block or integer format: its attributes, its views and its refusals."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import mixprec as mxp
from support.backends import NumPy
from support.checks import assert_same_bits, assert_values, normal, uneven

SCHEMES = ["mxfp8", "mxfp4", "nvfp4", "int8", "int4"]
ALL = [*((scheme, None) for scheme in SCHEMES), ("nvfp4", (16, 16)), ("e4m3", (16, 64)), ("e5m2", (1, 128))]


def make(library, rng, shape, scheme, block=None):
    q = mxp.quantize(uneven(rng, shape), scheme, block=block)
    return library.put_quantized(q), q.dequantize()


@pytest.mark.parametrize(
    ("scheme", "fmt", "data", "scale", "nbytes"),
    [
        ("mxfp8", "e4m3", "float8_e4m3fn", "float8_e8m0fnu", 4 * (255 + 8)),
        ("mxfp4", "e2m1", "uint8", "float8_e8m0fnu", 4 * (128 + 8)),
        ("nvfp4", "e2m1", "uint8", "float8_e4m3fn", 4 * (128 + 16) + 4),
        ("int8", None, "int8", "float32", 4 * (255 + 4)),
        ("int4", None, "uint8", "float32", 4 * (128 + 8)),
        ("e5m2", "e5m2", "float8_e5m2", "float32", 4 * 255 + 4),
    ],
)
def test_attributes(library, scheme, fmt, data, scale, nbytes):
    q = mxp.quantize(library.put(np.ones((4, 255), np.float32)), scheme.upper())
    assert (q.scheme, q.format, q.nbytes) == (scheme, fmt and mxp.finfo(fmt), nbytes)
    assert (library.get(q.data).dtype.name, library.get(q.scale).dtype.name) == (data, scale)
    assert (q.shape, q.T.shape, len(q.T), q.T.T.shape, q.T.nbytes) == ((4, 255), (255, 4), 255, (4, 255), nbytes)
    assert q.tensor_scale is None if scheme != "nvfp4" else library.get(q.tensor_scale).shape == ()
    assert repr(scheme) in repr(q)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_scales_may_come_as_bytes(library, rng, scheme):
    q = mxp.quantize(normal(rng, (3, 64)), scheme)
    tensor_scale = q.tensor_scale and float(q.tensor_scale)
    built = mxp.Quantized(
        library.put(q.data), library.put(q.scale.view(np.uint8)), scheme=scheme, tensor_scale=tensor_scale
    )
    assert_same_bits(library.get(built.scale), q.scale)
    assert_same_bits(library.get(built.dequantize()), q.dequantize())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_moving_and_pickling(library, rng, scheme):
    q, expected = make(NumPy(), rng, (5, 131), scheme)
    moved = mxp.asarray(q.T, like=library.put(expected))
    assert_same_bits(library.get(moved.dequantize()), expected.T)
    stored = pickle.dumps(mxp.to_host(moved))
    assert b"mixprec._" not in stored
    assert_same_bits(pickle.loads(stored).dequantize(), expected.T)


@pytest.mark.parametrize(("scheme", "block"), ALL, ids=str)
def test_slices_on_block_edges(library, rng, scheme, block):
    q, expected = make(library, rng, (2, 40, 301), scheme, block)
    keys = [1, np.s_[:, 16:32], np.s_[0, 32:], np.s_[None, ..., :16, :], np.s_[:, 40:], np.s_[..., 301:]]
    if scheme != "int8":
        keys += [np.s_[..., 128:256], np.s_[1, 16:, 256:], np.s_[..., -45:999], np.s_[..., 256:128]]
    for key in keys:
        assert_same_bits(library.get(q[key].dequantize()), expected[key])
    assert_same_bits(library.get(q[0].T[:, 16:].dequantize()), expected[0].T[:, 16:])
    if scheme != "int8":
        assert_same_bits(library.get(q[0].T[128:].dequantize()), expected[0].T[128:])
    assert_same_bits(library.get(q[:, :32].reshape(2, 1, 32, 301).dequantize()), expected[:, None, :32])
    if q.block[0] == 1:
        assert_same_bits(library.get(q[:, :3].reshape(6, -1).dequantize()), expected[:, :3].reshape(6, -1))
    for key in [np.s_[..., 1:], np.s_[..., :3], np.s_[..., ::2], np.s_[..., 0], np.s_[..., None]]:
        with pytest.raises(IndexError, match="reaches into blocks"):
            q[key]


@pytest.mark.parametrize(("scheme", "block"), [*ALL, ("e4m3", None), ("int8", (-1, 1))], ids=str)
def test_gathering_rows(library, rng, scheme, block):
    q, expected = make(library, rng, (40, 160), scheme, block)
    for rows in (np.int32([39, 0, 17, 17, -1]), np.int64([[1, 2], [33, -40]]), np.int64([])):
        assert_same_bits(library.get(q[library.put(rows)].dequantize()), expected[rows])
    assert_same_bits(library.get(q[[3, 20]].dequantize()), expected[[3, 20]])
    stack, expected = make(library, rng, (3, 17, 35), scheme, block)
    assert_same_bits(library.get(stack.mT[[2, 0]].dequantize()), expected.mT[[2, 0]])

    with pytest.raises(IndexError, match="the index holds 40; pass row numbers from -40 to 39"):
        q[[0, 40]]
    with pytest.raises(TypeError, match="the index has dtype bool"):
        q[[True, False]]
    if library.on_gpu:
        assert_values(library.get(q[library.put(np.int32([40, -41]))].dequantize()), np.nan)


def test_a_part_that_shares_its_tensor_scale_is_refused_as_out():
    ones = np.ones((4, 32), np.float32)
    q = mxp.quantize(ones, "nvfp4")
    with pytest.raises(ValueError, match="shares a scale"):
        mxp.quantize(9 * ones[:2], "nvfp4", out=q[:2])
    mxp.quantize(9 * ones[:2], "nvfp4", out=q[[0, 1]])  # This one is a copy.
    np.testing.assert_allclose(q.dequantize(), 1, rtol=1e-6)
    with pytest.raises(ValueError, match="shares a scale"):
        mxp.quantize(ones[:, 32:], "int8", out=mxp.quantize(ones, "int8")[:, 32:])
    q = mxp.quantize(ones, "mxfp4")
    mxp.quantize(4 * ones[:2], "mxfp4", out=q[2:])
    assert_values(q.dequantize(), [[1], [1], [4], [4]])


X, BYTES, E8M0 = np.ones((4, 32), np.float32), np.zeros((4, 16), np.uint8), np.ones((4, 1), ml_dtypes.float8_e8m0fnu)
NV_SCALE = np.zeros((4, 2), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mxp.quantize(X, "fp4"), ValueError, "fmt is 'fp4'; pass .*'nvfp4'"),
        (lambda: mxp.quantize(X, "mxfp4", block=(1, 16)), ValueError, r"mxfp4 does not have; pass None or \(1, 32\)"),
        (lambda: mxp.quantize(X, "mxfp8", block=(32, 1)), ValueError, "mxfp8 does not have"),
        (lambda: mxp.quantize(X, "int4", block=(1, 3)), ValueError, "pass an even width"),
        (lambda: mxp.quantize(X[0], "nvfp4", block=(16, 16)), ValueError, "covers two axes"),
        (lambda: mxp.quantize(1.0, "int8"), ValueError, r"x has shape \(\)"),
        (lambda: mxp.quantize(X, "mxfp4", scale_rule="down"), ValueError, "scale_rule is 'down'"),
        (lambda: mxp.quantize(X, "nvfp4", scale_rule="up"), ValueError, "scale_rule is for"),
        (lambda: mxp.quantize(X, scale_rule="up"), ValueError, "scale_rule is for"),
        (lambda: mxp.quantize(X, "mxfp8", power_of_two=True), ValueError, "power_of_two is for float32 scales"),
        (lambda: mxp.quantize(X, "nvfp4", amax_floor=1), ValueError, "amax_floor is for float32 scales"),
        (lambda: mxp.quantize(X, "int8", out=mxp.quantize(X, "int4")), TypeError, "out has the scheme 'int4'"),
        (lambda: mxp.quantize(X, block=(1, 32), out=mxp.quantize(X, "mxfp8")), TypeError, "the scheme 'mxfp8'"),
        (lambda: mxp.quantize(X[:, :31], "int4", out=mxp.quantize(X, "int4")), ValueError, r"out has shape \(4, 32\)"),
        (lambda: mxp.Quantized(BYTES, E8M0, scheme="fp4"), ValueError, "scheme is 'fp4'"),
        (lambda: mxp.Quantized(BYTES, E8M0, scheme="mxfp8"), TypeError, "pass mxfp8 codes as float8_e4m3fn"),
        (lambda: mxp.Quantized(BYTES, X[:, :1], scheme="mxfp4"), TypeError, "pass mxfp4 scales as float8_e8m0fnu"),
        (lambda: mxp.Quantized(BYTES, E8M0[:2], scheme="mxfp4"), ValueError, r"needs \(4, 1\)"),
        (lambda: mxp.Quantized(BYTES, E8M0, scheme="mxfp4", shape=(4, 30)), ValueError, r"shape is \(4, 30\)"),
        (lambda: mxp.Quantized(BYTES, E8M0, scheme="mxfp4", shape=32), TypeError, "shape is 32"),
        (lambda: mxp.Quantized(BYTES, E8M0, scheme="mxfp4", tensor_scale=1.0), ValueError, "tensor_scale is given"),
        (lambda: mxp.Quantized(BYTES, NV_SCALE, scheme="nvfp4"), ValueError, "tensor_scale is None"),
        (lambda: mxp.Quantized(BYTES, NV_SCALE, scheme="nvfp4", tensor_scale=[1, 2]), ValueError, "pass one number"),
        (lambda: mxp.Quantized(BYTES[0, 0], E8M0, scheme="mxfp4"), ValueError, r"data has shape \(\)"),
        (lambda: mxp.quantize(X, "int4").T[[0]], IndexError, "shares its bytes"),
        (lambda: mxp.quantize(X[0], "int8")[[0]], IndexError, "no rows to gather"),
        (lambda: mxp.Format(2, 1, has_nan=False), ValueError, "pass has_infinity=False too"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_resized_parts_are_refused():
    q = mxp.quantize(X, "nvfp4")
    q.tensor_scale.resize(1, refcheck=False)
    with pytest.raises(ValueError, match="was changed in shape or dtype"):
        q.dequantize()


@pytest.mark.parametrize(
    ("name", "dtype"), [("e2m1", "float4_e2m1fn"), ("e2m3", "float6_e2m3fn"), ("e3m2", "float6_e3m2fn")]
)
def test_formats_without_nan(processor, name, dtype):
    ours, theirs = mxp.finfo(name), ml_dtypes.finfo(dtype)
    assert ours == mxp.Format(theirs.nexp, theirs.nmant, has_infinity=False, has_nan=False)
    assert (ours.name, ours.max, ours.smallest_subnormal) == (name, theirs.max, theirs.smallest_subnormal)
    x = np.arange(-40, 40, 1 / 64, dtype=np.float32)
    saturated = x.astype(dtype).astype(np.float32)
    assert_values(processor.get(mxp.round_to(processor.put(x), name, saturate=True)), saturated)
    overflows = np.abs(x) >= ours.max + mxp.ulp(ours.max, name) / 2
    assert_values(processor.get(mxp.round_to(processor.put(x), ours)), np.where(overflows, np.nan, saturated))
    assert np.isnan(processor.get(mxp.round_to(processor.put(np.float32([np.nan])), name, saturate=True)))
    halves = processor.put(np.float32([ours.max / 2] * 2))
    assert processor.get(mxp.sum(halves, accumulator=name)) == ours.max
