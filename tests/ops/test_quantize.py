import numpy as np
import pytest

import mixprec as mxp
from reference import philox, scaling
from reference.rounding import DTYPES, values
from support.checks import (
    BF16,
    E4M3,
    ROUNDINGS,
    assert_same_bits,
    assert_values,
    misaligned,
    normal,
    poison,
    uneven,
    views_for,
)

BLOCKS = [None, (1, 128), (128, 128), (128, 1), (1, -1)]
OTHER_BLOCKS = [
    (-1, 1),
    (-1, -1),
    (1, 1),
    (1, 32),
    (16, 1),
    (32, 32),
    (64, 64),
    (3, 5),
    (64, 256),
    (1, 3000),
    (2**40, 2**40),
]
SEED = 11


def check(backend, x, fmt="e4m3", block=None, rounding="nearest", view=lambda x: x, **rule):
    rng = mxp.Generator(SEED) if rounding == "stochastic" else None
    q = mxp.quantize(view(backend.put(x)), fmt, block=block, rounding=rounding, rng=rng, **rule, **backend.options)
    random_bits = rng and philox.random_bits(view(x).shape, SEED)
    codes, scale = scaling.quantize(view(x), fmt, block, rounding, random_bits, **rule)
    assert (q.block, q.shape, q.format) == (block, codes.shape, mxp.finfo(fmt))
    assert_same_bits(backend.get(q.scale), scale)
    assert_same_bits(backend.get(q.data), codes)
    return q


def round_trip(backend, x, **options):
    q = mxp.quantize(backend.put(x), **options, **backend.options)
    return backend.get(q.dequantize()), backend.get(q.scale)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("source", ["fp64", "fp32", "bf16", "fp16", "e4m3", "e5m2"])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_types_and_roundings(kernels, rng, block, source, rounding):
    check(kernels, uneven(rng, (140, 272), source), "e4m3", block, rounding)
    check(kernels, uneven(rng, (2, 131, 133), source), "e5m2", block, rounding)


@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 129), (129, 1), (3, 17), (128, 128), (257, 384), (2, 3, 5, 136), (5, 4500)]
)
@pytest.mark.parametrize("block", BLOCKS + OTHER_BLOCKS, ids=str)
def test_shapes(kernels, rng, block, shape):
    check(kernels, uneven(rng, shape, "bf16"), block=block, rounding="stochastic")
    check(kernels, uneven(rng, shape), block=block)


@pytest.mark.parametrize("shape", [(3, 70_000), (2, 300_003), (1100, 1024)])
@pytest.mark.parametrize("block", [None, (1, -1), (-1, 128), (-1, 1)], ids=str)
def test_blocks_too_large_to_stay_on_chip(processor, rng, block, shape):
    check(processor, uneven(rng, shape), block=block, rounding="stochastic")
    check(processor, uneven(rng, shape, "bf16"), block=block)


@pytest.mark.parametrize("shape", [(), (0,), (300,)])
def test_scalars_and_vectors(backend, rng, shape):
    for block in [None, (1, 128), (1, -1)] if shape else [None]:
        check(backend, normal(rng, shape), block=block)


@pytest.mark.parametrize("shape", [(0, 128), (5, 0), (0, 3, 130), (2, 0, 0)])
@pytest.mark.parametrize("block", [*BLOCKS, (-1, 1)], ids=str)
def test_empty_arrays(backend, block, shape):
    for floor in (0.0, 2.0):
        q = check(backend, np.empty(shape, BF16), block=block, amax_floor=floor)
        assert backend.get(q.dequantize()).shape == shape


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_scale_rule_options(kernels, rng, block):
    x = uneven(rng, (130, 256))
    check(kernels, x, block=block, power_of_two=True)
    check(kernels, x, block=block, amax_floor=40.0)
    check(kernels, x, "e5m2", block, power_of_two=True, amax_floor=3e4)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_every_magnitude_of_amax(kernels, rng, power_of_two, rounding):
    x = (rng.uniform(-2, 2, (277, 128)) * 2.0 ** np.arange(-149, 128)[:, None]).astype(np.float32)
    x[-1, 0] = np.finfo(np.float32).max
    for fmt in ("e4m3", "e5m2"):
        for view, block in ((lambda x: x, (1, 128)), (lambda x: x.T, (128, 1)), (lambda x: x, (1, 64))):
            q = check(kernels, x, fmt, block, rounding, view, power_of_two=power_of_two)
            assert np.isfinite(kernels.get(q.dequantize())).all()


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_view_gives_the_result_of_its_copy(backend, rng, block):
    for view in views_for(backend):
        check(backend, uneven(rng, (131, 144), "bf16"), block=block, rounding="stochastic", view=view)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_out_may_have_any_strides(backend, rng, block):
    for view in views_for(backend):
        expected = poison((131, 272), E4M3)
        x, whole = uneven(rng, view(expected).shape), backend.put(expected)
        view(expected)[...], scale = scaling.quantize(x, block=block)
        spaced = backend.put(poison((*scale.shape, 2), np.float32))
        out = mxp.Quantized(view(whole), spaced[..., 1], block)
        assert mxp.quantize(backend.put(x), block=block, out=out, **backend.options) is out
        assert_same_bits(backend.get(whole), expected)
        assert_same_bits(backend.get(spaced), np.stack([poison(scale.shape, np.float32), scale], -1))


def test_scales_that_no_kernel_can_address_are_staged(rng):
    x = uneven(rng, (2, 3, 4, 200))
    codes, scale = scaling.quantize(x, block=(1, 128))
    for layout in (np.asfortranarray, misaligned):
        out = mxp.Quantized(np.empty_like(codes), layout(np.zeros_like(scale)), (1, 128))
        assert_same_bits(mxp.quantize(x, block=(1, 128), out=out).scale, scale)
        assert_same_bits(out.dequantize(), scaling.dequantize(codes, scale, (1, 128)))


def test_scales_are_laid_out_for_the_gemm():
    x = np.ones((2, 5, 700), np.float32)
    assert mxp.quantize(x, block=(1, 128)).scale.strides == (20, 4, 48)
    assert mxp.quantize(x[0], block=(128, 128)).scale.strides[-1] == 4
    assert mxp.quantize(x[0].T, block=(128, 1)).T.scale.strides == (4, 32)


def test_a_block_of_zeros_has_scale_one(backend):
    x = np.repeat(np.float32([[0, 1]]), 128, axis=1)
    back, scale = round_trip(backend, x, block=(1, 128))
    assert_values(back, x)
    assert scale[0, 0] == 1


@pytest.mark.parametrize(("x", "block"), [([[2**-125, -(2**-126)]], None), ([[1e-10, -5e-11]], (1, 128))])
def test_tiny_values_come_back(backend, x, block):
    back, scale = round_trip(backend, np.float32(x), block=block)
    assert np.all((scale > 0) & np.isfinite(scale))
    np.testing.assert_allclose(back, x, rtol=2**-4)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("source", ["fp32", "bf16", "fp16"])
def test_a_non_finite_value_marks_its_block_from_any_position(kernels, source, special):
    x = np.ones((128, 256), DTYPES[source])
    np.fill_diagonal(x[:, :128], special)
    expected = np.tile(np.repeat([np.nan, 1], 128), (128, 1))
    for view, block in ((lambda x: x, (1, 128)), (lambda x: x.T, (128, 1)), (lambda x: x, (128, 128))):
        for rounding in ("nearest", "stochastic"):
            q = check(kernels, x, "e5m2", block, rounding, view, power_of_two=True)
            assert_values(kernels.get(q.dequantize()), view(expected))
    for block in (None, (1, -1)):
        assert np.isnan(kernels.get(check(kernels, x, block=block).dequantize())).all()


def test_a_power_of_two_scale_never_clips(backend):
    x = np.nextafter(np.float32([1.75 * 2**-12]), np.float32(1))
    assert round_trip(backend, x, power_of_two=True)[1] == 2.0**-19


def test_the_multiplier_is_applied_not_the_scale(backend):
    assert_values(backend.get(mxp.quantize(backend.put(np.float32([52, 39])), **backend.options).data), [448, 352])


def test_a_short_edge_block_has_its_own_scale(backend):
    x = np.float32([[1] * 128 + [1000]])
    back, scale = round_trip(backend, x, block=(1, 128))
    assert scale.shape == (1, 2)
    np.testing.assert_allclose(back, x, rtol=2**-22)


def test_blocks_stay_within_their_matrix(backend):
    x = np.stack([np.ones((130, 128)), np.full((130, 128), 1e6)]).astype(np.float32)
    back, scale = round_trip(backend, x, block=(128, 128))
    assert scale.shape == (2, 2, 1)
    assert_values(back[0], 1)


@pytest.mark.parametrize("count", [1, 5, 64, 1000, 200_003])
@pytest.mark.parametrize("source", ["fp64", "fp32", "bf16", "fp16", "e4m3", "e5m2"])
def test_amax(kernels, rng, source, count):
    for position in (1, 1 + count // 2, count):
        for special in (-96, np.nan, -np.inf):
            x = normal(rng, count + 1, source)
            x[0], x[position] = 192, special
            result = kernels.get(mxp.amax(kernels.put(x)[1:]))
            assert (result.dtype, result.shape) == (np.float32, ())
            assert_values(result, abs(values(x[position])))


def test_amax_of_views_and_empty_arrays(library, rng):
    x = normal(rng, (37, 70))
    for view in views_for(library):
        assert library.get(mxp.amax(view(library.put(x)))) == np.abs(view(x)).max()
    out = library.put(np.float32([5, 5]))
    mxp.amax(library.put(x[:0]), out=out[1, ...])
    assert_values(library.get(out), [5, 0])
