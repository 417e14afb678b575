import math

import numpy as np
import pytest

import mixprec as mxp
from reference.philox import random_bits
from reference.rounding import cast, values
from support.checks import BF16, assert_same_bits, assert_values, normal, views_for

TENSORS = [(20_000, "bf16"), (0, "fp32"), (131, "fp16"), (9001, "fp32"), (1, "bf16"), (8192, "fp16"), (16, "fp32")]


@pytest.mark.parametrize("max_norm", [1, 1e6, math.inf])
def test_clipping_follows_the_formula(kernels, rng, max_norm):
    grads = [normal(rng, size, fmt, spread=3) for size, fmt in TENSORS]
    arrays, norm = [kernels.put(grad) for grad in grads], math.sqrt(sum(np.sum(values(grad) ** 2) for grad in grads))
    assert_same_bits(kernels.get(mxp.clip_grad_norm(arrays, max_norm)), np.array(norm, np.float32))
    factor = np.float32(min(max_norm / (norm + 1e-6), 1))
    for array, grad, (_, fmt) in zip(arrays, grads, TENSORS, strict=True):
        assert_same_bits(kernels.get(array), cast(grad.astype(np.float32) * factor, fmt))


@pytest.mark.parametrize(
    ("grad", "norm", "clipped"),
    [
        (np.float16([45000, 60000]), 74995, [0.6, 0.8]),
        (np.float32([3e25, 4e25]), 5e25, [0.6, 0.8]),
        (np.float32([3e38, 3e38]), np.inf, [0.5**0.5] * 2),
        (np.float32([3e-30, 4e-30]), 5e-30, [3e-30, 4e-30]),
        (np.float32([0, 0]), 0, [0, 0]),
        (np.float32([np.inf, 7]), np.nan, [np.inf, 7]),
    ],
)
def test_clipping_at_the_extremes(library, grad, norm, clipped):
    array = library.put(grad)
    np.testing.assert_allclose(library.get(mxp.clip_grad_norm({"w": array}, 1)), norm, rtol=1e-4)
    np.testing.assert_allclose(library.get(array), clipped, rtol=1e-3)


def test_the_norm_of_more_tiles_than_lanes(processor):
    grads = [processor.put(np.ones(1, BF16)) for _ in range(1100)]
    assert processor.get(mxp.clip_grad_norm(iter(grads), math.inf)) == np.float32(math.sqrt(1100))


def test_accumulate_adds_in_float32(kernels, rng):
    totals, grads = [normal(rng, size) for size, _ in TENSORS], [normal(rng, size, fmt) for size, fmt in TENSORS]
    arrays = [kernels.put(total) for total in totals]
    assert mxp.accumulate(arrays, [kernels.put(grad) for grad in grads], 0.1) is arrays
    for array, total, grad in zip(arrays, totals, grads, strict=True):
        assert_same_bits(kernels.get(array), total + np.float32(0.1) * grad.astype(np.float32))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "toward_zero"])
def test_a_16_bit_total_takes_the_float32_sum_rounded_once_with_a_casts_noise(kernels, rng, rounding):
    pairs = [(size, fmt, other) for size, fmt in TENSORS for other in ("fp32", "bf16", "fp16")]
    totals, grads = ([normal(rng, pair[0], pair[side]) for pair in pairs] for side in (1, 2))
    arrays, generator = [kernels.put(total) for total in totals], mxp.Generator(5) if rounding == "stochastic" else None
    mxp.accumulate(arrays, [kernels.put(grad) for grad in grads], 0.1, rounding=rounding, rng=generator)
    for call, (array, total, grad, (size, fmt, _)) in enumerate(zip(arrays, totals, grads, pairs, strict=True)):
        exact = total.astype(np.float32) + np.float32(0.1) * grad.astype(np.float32)
        assert_same_bits(kernels.get(array), cast(exact, fmt, rounding, random_bits=random_bits((size,), 5, call=call)))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "toward_zero"])
def test_a_16_bit_total_overflows_as_a_cast_does(kernels, rounding):
    total, grad = np.float16([6e4, -6e4, np.inf, 1, 0, 6e-8]), np.float16([6e4, -6e4, 1, np.nan, -0.0, -6e-8])
    array = mxp.accumulate(kernels.put(total), kernels.put(grad), rounding=rounding)
    largest = 65504 if rounding == "toward_zero" else np.inf
    np.testing.assert_array_equal(kernels.get(array), [largest, -largest, np.inf, np.nan, 0, 0])


def test_the_noise_of_a_view_follows_its_own_order(library, rng):
    for view in views_for(library):
        expected, grad = normal(rng, (37, 72), "bf16"), normal(rng, (37, 72))
        whole, exact = library.put(expected), view(expected).astype(np.float32) + view(grad)
        mxp.accumulate(view(whole), view(library.put(grad)), rounding="stochastic", rng=mxp.Generator(2))
        view(expected)[...] = cast(exact, "bf16", "stochastic", random_bits=random_bits(exact.shape, 2))
        assert_same_bits(library.get(whole), expected)


def test_small_terms_stall_a_16_bit_total_unless_it_rounds_stochastically():
    totals, term = {rounding: np.ones(10_000, BF16) for rounding in ("nearest", "stochastic")}, np.ones(10_000, BF16)
    for _ in range(500):
        for rounding, total in totals.items():
            mxp.accumulate(total, term, 1e-3, rounding=rounding)
    assert_values(totals["nearest"], 1)
    assert abs(values(totals["stochastic"]).mean() - 1.5) < 0.005


def test_micro_batches_do_not_stall(library):
    total, grad = {"w": library.put(np.zeros(3, np.float32))}, {"w": library.put(np.ones(3, BF16))}
    for _ in range(300):
        mxp.accumulate(total, grad)
    assert_values(library.get(total["w"]), 300)


def test_views(library, rng):
    for view in views_for(library):
        expected, grad = normal(rng, (37, 72)), normal(rng, (37, 72), "bf16")
        whole = library.put(expected)
        mxp.accumulate(view(whole), view(library.put(grad)), -2)
        view(expected)[...] -= 2 * view(grad).astype(np.float32)
        assert_same_bits(library.get(whole), expected)
        mxp.clip_grad_norm(view(whole), 1)
        view(expected)[...] *= np.float32(1 / (np.linalg.norm(values(view(expected))) + 1e-6))
        assert_same_bits(library.get(whole), expected)


def test_nothing_to_do():
    assert (mxp.clip_grad_norm([], 1), mxp.accumulate({}, {})) == (0, {})


def test_bad_lists_change_nothing():
    a, b = np.full(3, 5, np.float32), np.full(3, 5, np.float32)
    for call, error, message in [
        (lambda: mxp.clip_grad_norm([a, a], 1), ValueError, r"grads\[1\] overlaps grads\[0\]"),
        (lambda: mxp.clip_grad_norm([a, np.ones(3)], 1), TypeError, r"grads\[1\] has dtype float64"),
        (lambda: mxp.clip_grad_norm([a], -1), ValueError, "max_norm is -1"),
        (lambda: mxp.accumulate([a, b.astype(BF16)], [b, b]), TypeError, r"total\[1\] has dtype bfloat16.* float32"),
        (lambda: mxp.accumulate(a, b, rng=mxp.Generator(0)), ValueError, "rng is given but rounding is None"),
        (lambda: mxp.accumulate([], [], rounding="up"), ValueError, "rounding is 'up'"),
        (lambda: mxp.accumulate([a], [b, b]), ValueError, "grad has 2 items but total has 1"),
        (lambda: mxp.accumulate(a, b[:2]), ValueError, r"grad has shape \(2,\) but total has \(3,\)"),
        (lambda: mxp.accumulate(a, a[::-1]), ValueError, "overlaps"),
        (lambda: mxp.accumulate(a, b, math.inf), ValueError, "weight is inf"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_values(a, 5)
