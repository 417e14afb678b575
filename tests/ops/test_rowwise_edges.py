"""Known answers, non-finite values and empty arrays."""

import numpy as np
import pytest

import mixprec as mxp
from reference.rounding import values
from support.checks import BF16, assert_values, normal

INF, NAN, LN4 = np.inf, np.nan, np.log(4)


def assert_close(actual, expected):
    np.testing.assert_allclose(values(actual), expected, rtol=4e-7)


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16])
def test_minus_infinity_has_probability_zero(kernels, dtype):
    x = kernels.put(np.array([-INF] * 4095 + [2], dtype))
    assert_values(kernels.get(mxp.softmax(x)), [0] * 4095 + [1])
    assert_values(kernels.get(mxp.log_softmax(x)), [-INF] * 4095 + [0])
    assert_values(kernels.get(mxp.cross_entropy(x, 4095)), 0)
    assert_values(kernels.get(mxp.cross_entropy(x, 7)), INF)
    assert_values(kernels.get(mxp.cross_entropy_backward(1, x, 7)), [0] * 7 + [-1] + [0] * 4087 + [1])


def test_a_row_of_minus_infinity_is_nan_and_leaves_its_neighbour_alone(kernels):
    x = kernels.put(np.float32([[-INF] * 3, [5, 5, -INF]]))
    assert_values(kernels.get(mxp.softmax(x)), [[NAN] * 3, [0.5, 0.5, 0]])


def test_logits_may_be_of_any_size(kernels):
    x = kernels.put(np.float32([[3e38, -3e38, 3e38], [-3e38, -3e38, -INF], [1e-40, 1e-40, -200]]))
    assert_values(kernels.get(mxp.softmax(x)), [[0.5, 0, 0.5], [0.5, 0.5, 0], [0.5, 0.5, 0]])


@pytest.mark.parametrize("bad", [NAN, INF])
@pytest.mark.parametrize("columns", [5, 43, 4099])
def test_a_non_finite_value_spoils_its_row_and_no_other(kernels, rng, bad, columns):
    places = [0, 1, columns // 2, columns - 1]
    spoiled, clean = normal(rng, (2, 8, columns), "bf16")
    spoiled[range(0, 8, 2), places] = bad
    x, other, targets = kernels.put(spoiled), kernels.put(clean), [3] * 8
    results = [
        *(function(x) for function in (mxp.softmax, mxp.log_softmax, mxp.layer_norm, mxp.rms_norm)),
        *(function(x, other) for function in (mxp.softmax_backward, mxp.log_softmax_backward)),
        *(function(x, other)[0] for function in (mxp.layer_norm_backward, mxp.rms_norm_backward)),
        *(function(other, x)[0] for function in (mxp.layer_norm_backward, mxp.rms_norm_backward)),
        mxp.group_norm(x[:, None], 1),
        mxp.cross_entropy(x, targets, reduction="none"),
        mxp.cross_entropy_backward(1, x, targets),
    ]
    for result in results:
        finite = np.isfinite(values(kernels.get(result)))
        assert finite[1::2].all() and not finite[::2].any()
    for result in (mxp.cross_entropy(x, targets), mxp.mse_loss(x, other), mxp.layer_norm_backward(other, x)[1]):
        assert not np.isfinite(kernels.get(result)).any()


def test_every_target_ignored(kernels):
    x, targets = kernels.put(np.zeros((3, 4), np.float32)), kernels.put(np.full(3, -100))
    assert_values(kernels.get(mxp.cross_entropy(x, targets)), NAN)
    assert_values(kernels.get(mxp.cross_entropy(x, targets, reduction="sum")), 0)
    np.testing.assert_array_equal(kernels.get(mxp.cross_entropy_backward(1, x, targets)), 0)


def test_an_ignore_index_past_the_classes(kernels):
    x, targets = kernels.put(np.zeros((3, 4), BF16)), [1, 255, 2]
    assert_close(kernels.get(mxp.cross_entropy(x, targets, ignore_index=255, reduction="none")), [LN4, 0, LN4])
    assert_close(kernels.get(mxp.cross_entropy(x, targets, ignore_index=255)), LN4)


def test_a_nan_in_an_ignored_row_shows_in_the_gradient(kernels):
    x = kernels.put(np.float32([[NAN, 0], [0, 0]]))
    assert_close(kernels.get(mxp.cross_entropy(x, [-100, 1])), np.log(2))
    assert_values(kernels.get(mxp.cross_entropy_backward(1, x, [-100, 1])), [[NAN, NAN], [0.5, -0.5]])


@pytest.mark.parametrize("bad", [-7, 4, 2**32 + 1, -(2**63)])
def test_a_bad_target_is_refused_on_the_host_and_nan_on_a_gpu(processor, bad):
    x, targets = processor.put(np.zeros((3, 4), np.float32)), processor.put(np.array([1, bad, 2]))
    with pytest.raises(ValueError, match=rf"targets holds {bad} at index \(1,\); pass classes from 0 to 3"):
        mxp.cross_entropy(x, [1, bad, 2] if processor.on_gpu else targets)
    if processor.on_gpu:
        assert_close(processor.get(mxp.cross_entropy(x, targets, reduction="none")), [LN4, NAN, LN4])
        assert_values(processor.get(mxp.cross_entropy(x, targets)), NAN)
        gradient = processor.get(mxp.cross_entropy_backward(4, x, targets, reduction="sum"))
        assert_values(gradient, [[1, -3, 1, 1], [NAN] * 4, [1, 1, -3, 1]])


def test_layer_norm_far_from_zero(kernels):
    assert_close(kernels.get(mxp.layer_norm(kernels.put(np.float32([999999, 1000001])))), [-0.999995, 0.999995])


def test_norms_of_huge_values(kernels):
    x = kernels.put(np.array([[1e25, -1e25], [3e38, -3e38]], BF16))
    for result in (mxp.layer_norm(x), mxp.rms_norm(x), mxp.group_norm(x, 1)):
        assert_values(kernels.get(result), [1, -1])


@pytest.mark.parametrize("row", [np.full(8, 7, np.float16), np.full(1001, 0.1, np.float32), np.full(77, 3e38, BF16)])
def test_layer_norm_of_a_constant_is_zero(kernels, row):
    np.testing.assert_array_equal(values(kernels.get(mxp.layer_norm(kernels.put(row), eps=1e-12))), 0)


def test_long_sums_do_not_stall(processor):
    ones, zeros = (processor.put(np.full((5000, 8), value, BF16)) for value in (1, 0))
    assert_values(processor.get(mxp.layer_norm_backward(ones, zeros)[2]), 5000)
    assert_values(processor.get(mxp.mse_loss(ones, zeros, reduction="sum")), 40_000)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (0, 0), (2, 4, 0)])
def test_empty_arrays(processor, shape):
    x = processor.put(np.zeros(shape, BF16))
    forward = [mxp.softmax, mxp.log_softmax, mxp.layer_norm, mxp.rms_norm, mxp.exp, mxp.log]
    for result in (*(f(x) for f in forward), mxp.softmax_backward(x, x, 0), mxp.mse_loss_backward(1, x, x)):
        assert (processor.get(result).shape, result.dtype) == (shape, BF16)
    for (dx, *sums), axis in ((mxp.layer_norm_backward(x, x), -1), (mxp.group_norm_backward(x, x, 1), 1)):
        assert dx.shape == shape
        for each in sums:
            np.testing.assert_array_equal(processor.get(each), np.zeros(shape[axis], np.float32), strict=True)
    assert_values(processor.get(mxp.mse_loss(x, x)), NAN)
    assert_values(processor.get(mxp.mse_loss(x, x, reduction="sum")), 0)


def test_cross_entropy_of_no_rows(processor):
    x = processor.put(np.zeros((0, 4), BF16))
    assert_values(processor.get(mxp.cross_entropy(x, [])), NAN)
    assert_values(processor.get(mxp.cross_entropy(x, [], reduction="sum")), 0)
    assert mxp.cross_entropy(x, [], reduction="none").shape == (0,)
    assert mxp.cross_entropy_backward(1, x, []).shape == (0, 4)


@pytest.mark.full
@pytest.mark.large
def test_rows_past_2_to_the_31(processor):
    x = np.zeros((2**24 + 1, 128), BF16)
    x[-1, ::2], x[-1, 1::2] = 100, -100
    x = mxp.to_device(x) if processor.on_gpu else x
    assert_values(processor.get(mxp.softmax(x)[-2:]), [[1 / 128] * 128, [1 / 64, 0] * 64])
    assert_values(processor.get(mxp.layer_norm(x)[-2:]), [[0] * 128, [1, -1] * 64])
    assert_values(processor.get(mxp.layer_norm_backward(x, x)[2]), [100, -100] * 64)
    assert_values(processor.get(mxp.pow(x, 2)[-2:]), [[0], [9984]])


@pytest.mark.full
@pytest.mark.large
def test_one_row_past_2_to_the_31(processor):
    x = np.full(2**31 + 5, -INF, BF16)
    x[[0, -1]] = 3
    x = mxp.to_device(x) if processor.on_gpu else x
    assert_close(processor.get(mxp.cross_entropy(x, 2**31 + 4)), np.log(2))
    assert_values(processor.get(mxp.cross_entropy_backward(1, x, 2**31 + 4, out=x)[-2:]), [0, -0.5])
