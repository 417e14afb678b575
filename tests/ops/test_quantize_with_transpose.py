import numpy as np
import pytest

import mixprec as mxp
from reference import philox, scaling
from support.checks import BF16, E4M3, ROUNDINGS, assert_same_bits, assert_values, poison, uneven, views_for

BLOCKS = [None, (1, 128), (128, 128), (128, 1), (1, -1)]
OTHER_BLOCKS = [(-1, 1), (1, 16), (1, 32), (64, 1), (16, 16), (32, 32), (64, 64), (-1, -1), (3, 5), (64, 256), (1, 200)]
SEED = 11


def expected_pair(x, fmt="e4m3", block=None, rounding="nearest", **rule):
    random_bits = philox.random_bits(x.shape, SEED)
    return [
        scaling.quantize(y, fmt, block, rounding, bits, **rule)
        for y, bits in ((x, random_bits), (x.mT, random_bits.mT))
    ]


def check(backend, x, fmt="e4m3", block=None, rounding="nearest", view=lambda x: x, **rule):
    rng = mxp.Generator(SEED) if rounding == "stochastic" else None
    options = {"block": block, "rounding": rounding, "rng": rng, **rule, **backend.options}
    pair = mxp.quantize_with_transpose(view(backend.put(x)), fmt, **options)
    for q, (codes, scale) in zip(pair, expected_pair(view(x), fmt, block, rounding, **rule), strict=True):
        assert q.block == block
        assert_same_bits(backend.get(q.scale), scale)
        assert_same_bits(backend.get(q.data), codes)
    assert rng is None or rng.state_dict()["call"] == 1
    return pair


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("source", ["fp64", "fp32", "bf16", "fp16", "e4m3"])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_types_and_roundings(kernels, rng, block, source, rounding):
    check(kernels, uneven(rng, (144, 272), source), "e4m3", block, rounding)
    check(kernels, uneven(rng, (2, 131, 37), source), "e5m2", block, rounding)


@pytest.mark.parametrize("shape", [(1, 1), (1, 129), (129, 1), (3, 17), (128, 128), (2, 3, 40, 136), (133, 530)])
@pytest.mark.parametrize("block", BLOCKS + OTHER_BLOCKS, ids=str)
def test_shapes(processor, rng, block, shape):
    check(processor, uneven(rng, shape, "bf16"), block=block, rounding="stochastic")
    check(processor, uneven(rng, shape), block=block)


@pytest.mark.parametrize("block", [*BLOCKS, (64, 64), (1, 32), (3, 5)], ids=str)
def test_scale_rule_options(kernels, rng, block):
    x = uneven(rng, (130, 136))
    check(kernels, x, block=block, power_of_two=True, rounding="stochastic")
    check(kernels, x, "e5m2", block, amax_floor=3e3)


@pytest.mark.parametrize("shape", [(0, 128), (5, 0), (0, 3, 130)])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_empty_arrays(backend, block, shape):
    check(backend, np.empty(shape, BF16), block=block)


@pytest.mark.parametrize("block", [*BLOCKS, (32, 32), (1, 32)], ids=str)
def test_a_non_finite_value_marks_only_its_blocks(kernels, block):
    x = np.ones((200, 200), BF16)
    x[3, 150], x[190, 7] = np.inf, np.nan
    direct, turned = (kernels.get(q.dequantize()) for q in check(kernels, x, block=block, power_of_two=True))
    assert np.isnan([direct[3, 150], direct[190, 7], turned[150, 3], turned[7, 190]]).all()
    if block:
        assert_values(np.array([direct[0, 0], turned[0, 0]]), 1)


@pytest.mark.parametrize("block", [*BLOCKS, (3, 5)], ids=str)
def test_views_in_and_out(backend, rng, block):
    for view in views_for(backend):
        check(backend, uneven(rng, (37, 144), "bf16"), block=block, rounding="stochastic", view=view)
        wholes = [poison((41, 136), E4M3) for _ in range(2)]
        x, on_device = uneven(rng, view(wholes[0]).shape), [backend.put(whole) for whole in wholes]
        (codes, scale), (turned_codes, turned_scale) = expected_pair(x, block=block)
        view(wholes[0])[...], view(wholes[1])[...] = codes, turned_codes.T
        spaced = [backend.put(poison((*each.shape, 2), np.float32))[..., 1] for each in (scale, turned_scale)]
        out = mxp.Quantized(view(on_device[0]), spaced[0], block), mxp.Quantized(view(on_device[1]).T, spaced[1], block)
        assert mxp.quantize_with_transpose(backend.put(x), block=block, out=out, **backend.options) == out
        for actual, expected in zip([*on_device, *spaced], [*wholes, scale, turned_scale], strict=True):
            assert_same_bits(backend.get(actual), expected)


@pytest.mark.parametrize("block", [*BLOCKS, (3, 5)], ids=str)
def test_both_results_are_laid_out_as_quantize_lays_them_out(block):
    x = np.ones((2, 130, 700), np.float32)
    for q, y in zip(mxp.quantize_with_transpose(x, block=block), (x, x.mT), strict=True):
        assert q.data.flags.c_contiguous
        assert q.scale.strides == mxp.quantize(y, block=block).scale.strides
