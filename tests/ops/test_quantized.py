import copy
import pickle

import numpy as np
import pytest

import mixprec as mxp
from reference import scaling
from reference.rounding import every_code
from support.checks import BF16, E4M3, assert_same_bits, assert_values, normal, poison, views_for

BLOCKS = [None, (1, 128), (128, 128), (128, 1), (1, -1), (3, 5)]


def random_parts(rng, shape, block, fmt="e4m3"):
    return rng.choice(every_code(fmt), shape), normal(rng, scaling.blocks(shape, block)[0], spread=12)


def make(library, rng, shape, block):
    codes, scale = random_parts(rng, shape, block)
    return mxp.Quantized(library.put(codes), library.put(scale), block), scaling.dequantize(codes, scale, block)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("shape", [(2, 130, 272), (131, 133), (3, 2500)])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_dequantize(kernels, rng, block, shape, dtype):
    for fmt in ("e4m3", "e5m2"):
        codes, scale = random_parts(rng, shape, block, fmt)
        result = mxp.Quantized(kernels.put(codes), kernels.put(scale), block).dequantize(dtype)
        assert_same_bits(kernels.get(result), scaling.dequantize(codes, scale, block, dtype))


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
def test_dequantize_with_extreme_scales(kernels, fmt, dtype):
    scale = np.float32([0, -0.0, 1e-45, 1e-38, 1, 200, 3e38, -3e38, np.inf, np.nan])[:, None]
    codes = np.tile(every_code(fmt), (len(scale), 1))
    result = mxp.Quantized(kernels.put(codes), kernels.put(scale), (1, -1)).dequantize(dtype)
    assert_same_bits(kernels.get(result), scaling.dequantize(codes, scale, (1, -1), dtype))


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
def test_overflow_starts_exactly_past_the_next_power_of_two(kernels, fmt, dtype):
    codes = every_code(fmt)
    codes = codes[np.isfinite(codes.astype(np.float32)) & (np.abs(codes.astype(np.float32)) > 1)]
    limit, values = 2.0**16 if dtype == "fp16" else 2.0**128, codes.astype(np.float64)[:, None]
    scale = (np.float32(limit / np.abs(values)).view(np.int32) + np.int32([-1, 0, 1])).view(np.float32)
    q = mxp.Quantized(kernels.put(np.repeat(codes, 3).reshape(-1, 3)), kernels.put(scale), (1, 1))
    result, exact = kernels.get(q.dequantize(dtype)).astype(np.float64), values * scale
    np.testing.assert_array_equal(np.isinf(result), np.abs(exact) > limit)
    np.testing.assert_allclose(np.clip(result, -limit, limit), exact, rtol=mxp.finfo(dtype).eps + 2.0**-22)


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("dtype", ["fp32", "tf32", "bf16", "fp16"])
def test_the_largest_value_of_a_type_comes_back_finite(processor, dtype, power_of_two):
    largest = mxp.finfo(dtype).max
    q = mxp.quantize(processor.put(np.float32([[largest]])), power_of_two=power_of_two)
    one = processor.put(np.float32([[1]]))
    result = mxp.matmul(q, one, compute="tf32") if dtype == "tf32" else q.dequantize(dtype)
    np.testing.assert_allclose(processor.get(result).astype(np.float64), largest, rtol=2.0**-22)


def test_a_million_is_infinite_in_fp16(processor):
    q = mxp.quantize(processor.put(np.full((1, 128), 1e6, np.float32)), block=(1, 128))
    w = np.full((128, 8), 2.0**-12, np.float32)
    assert_values(processor.get(q.dequantize("fp16")), np.inf)
    for options in ({}, processor.tensor_cores):
        assert_values(processor.get(mxp.matmul(q, processor.put(np.float16(w)), out_dtype="fp32", **options)), np.inf)
        with mxp.autocast("fp16"):
            assert_values(processor.get(mxp.matmul(q, processor.put(w), **options)), np.inf)


def test_dequantize_into_a_view(library, rng):
    for view in views_for(library):
        expected = poison((37, 140), np.float32)
        whole = library.put(expected)
        q, view(expected)[...] = make(library, rng, view(expected).shape, (1, 128))
        q.dequantize(out=view(whole))
        assert_same_bits(library.get(whole), expected)


def test_edge_blocks_take_their_own_scales(library):
    q = mxp.Quantized(library.put(np.ones((130, 130), E4M3)), [[1, 2], [3, 4]], (128, 128))
    x = library.get(q.dequantize())
    assert [x[127, 127], x[0, 128], x[128, 0], x[129, 129]] == [1, 2, 3, 4]


def test_one_scale_may_come_in_any_form(library):
    codes = library.put(np.ones(3, E4M3))
    for scale in (2.5, np.float32(2.5), library.put(np.float32([2.5])), library.put(np.full((1, 1), 2.5, BF16))):
        q = mxp.Quantized(codes, scale)
        assert q.data is codes
        assert_same_bits(library.get(q.scale), np.array(2.5, np.float32))
        assert_values(library.get(q.dequantize()), 2.5)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_transposes_are_views(library, rng, block):
    q, expected = make(library, rng, (2, 130, 200), block)
    turned, matrix = q.mT, q[1].T
    assert turned.block == (block and block[::-1])
    assert_same_bits(library.get(turned.dequantize()), expected.mT)
    assert_same_bits(library.get(matrix.dequantize()), expected[1].T)
    mxp.quantize(library.put(np.zeros(q.shape, np.float32)), block=block, out=q)
    assert_values(library.get(matrix.dequantize()), 0)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_leading_axes_can_be_indexed_and_reshaped(library, rng, block):
    q, expected = make(library, rng, (2, 3, 5, 130), block)
    keys = [1, -1, (0, 2), slice(1, None), (slice(None), slice(None, None, -2)), (None, 1, ...), slice(0)]
    shapes = [(6, 5, 130), (-1, 1, 5, 130)]
    if block is None or block[0] == 1:
        keys, shapes = [*keys, (1, 2, 4), (0, 0, slice(1, 4)), (..., slice(1, 3), slice(None))], [*shapes, (-1, 130)]
    for key in keys:
        assert_same_bits(library.get(q[key].dequantize()), expected[key])
    for shape in shapes:
        assert_same_bits(library.get(q.reshape(shape).dequantize()), expected.reshape(shape))
    assert_same_bits(library.get(q[:, :2].reshape(4, 5, 130).dequantize()), expected[:, :2].reshape(4, 5, 130))
    assert [len(q), len(list(q)), q.ndim] == [2, 2, 4]


def test_iteration_gives_every_row_or_is_refused(library, rng):
    for shape, block in [((3, 130), (1, 128)), ((3,), None), ((3, 4, 5), (128, 128))]:
        q, expected = make(library, rng, shape, block)
        assert_same_bits(np.stack([library.get(row.dequantize()) for row in q]), expected)
        assert_same_bits(np.stack([library.get(row.dequantize()) for row in reversed(q)]), expected[::-1])
    for shape, block in [((3, 130), (128, 128)), ((3, 130), (128, 1)), ((130,), (1, 128))]:
        for iterate in (iter, reversed):
            with pytest.raises(TypeError, match="cannot be iterated over"):
                iterate(make(library, rng, shape, block)[0])


def test_a_part_that_shares_its_scale_is_refused_as_out(library):
    cache = mxp.quantize(library.put(np.ones((4, 2, 16), np.float32)))
    matrix, hundreds = mxp.quantize(library.put(np.ones((2, 16), np.float32))), np.full((2, 16), 100, np.float32)
    mxp.quantize(library.put(hundreds), out=matrix)  # A GPU records this call, and the next ones look like it.
    parts = [cache[1], cache[1].T.T, cache[:1].reshape(2, 16), cache[1][:], mxp.asarray(cache[1], like=cache)]
    for part in [*parts, next(iter(cache)), copy.copy(cache[1])]:
        for call in (mxp.quantize, mxp.DelayedScaling().quantize):
            with pytest.raises(ValueError, match="out is a view that shares a scale"):
                call(library.put(hundreds), out=part)
    with pytest.raises(ValueError, match=r"out\[0\] is a view that shares a scale"):
        mxp.quantize_with_transpose(library.put(hundreds), out=(cache[1], None))
    assert_values(library.get(cache.dequantize("bf16")), 1)


def test_a_view_with_scales_of_its_own_can_be_written(library):
    expected = np.ones((4, 16), np.float32)
    rows, whole = (mxp.quantize(library.put(expected), block=block) for block in ((1, -1), None))
    expected[1] = 64
    mxp.quantize(library.put(expected[1]), block=(1, -1), out=rows[1])
    mxp.quantize(library.put(expected.ravel()), out=whole[:].reshape(-1))
    mxp.quantize(library.put(np.zeros(64, np.float32)), out=whole.T.reshape(-1))  # This one is a copy.
    for q in (rows, whole):
        assert_same_bits(library.get(q.dequantize("bf16")), expected.astype(BF16))


def test_repr_names_what_it_is(library):
    q = mxp.quantize(library.put(np.ones((2, 3), np.float32)), "e5m2", block=(1, 128)).T
    assert repr(q) == "Quantized(shape=(3, 2), format='e5m2', block=(128, 1))"


def test_pickling(rng):
    q = mxp.quantize(normal(rng, (3, 200)), block=(1, 128))
    assert_same_bits(pickle.loads(pickle.dumps(q)).dequantize(), q.dequantize())


def test_a_pickle_that_holds_slots_opens(rng):
    q = mxp.quantize(normal(rng, (3, 200)))

    class Saved:
        def __reduce__(self):
            return object.__new__, (mxp.Quantized,), (None, {"_block": None, "_data": q.data, "_scale": q.scale})

    opened = pickle.loads(pickle.dumps(Saved()))
    assert_same_bits(opened.dequantize(), q.dequantize())
    assert mxp.quantize(np.ones((3, 200)), out=opened) is opened
