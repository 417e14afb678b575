import pickle

import numpy as np
import pytest

import mixprec as mxp
from checks import BF16, E4M3, assert_same_bits, assert_values, normal, poison, views_for
from reference import scaling
from reference.rounding import every_code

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
def test_dequantize_saturates_only_finite_values(kernels, fmt, dtype):
    scale = np.float32([0, -0.0, 1e-45, 1e-38, 1, 200, 3e38, -3e38, np.inf, np.nan])[:, None]
    codes = np.tile(every_code(fmt), (len(scale), 1))
    result = mxp.Quantized(kernels.put(codes), kernels.put(scale), (1, -1)).dequantize(dtype)
    assert_same_bits(kernels.get(result), scaling.dequantize(codes, scale, (1, -1), dtype))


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


def test_repr_names_what_it_is(library):
    q = mxp.quantize(library.put(np.ones((2, 3), np.float32)), "e5m2", block=(1, 128)).T
    assert repr(q) == "Quantized(shape=(3, 2), format='e5m2', block=(128, 1))"


def test_pickling(rng):
    q = mxp.quantize(normal(rng, (3, 200)), block=(1, 128))
    assert_same_bits(pickle.loads(pickle.dumps(q)).dequantize(), q.dequantize())
