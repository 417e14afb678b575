"""exp, log and pow against NumPy in float64."""

import numpy as np
import pytest

import mixprec as mxp
from reference.rounding import FORMATS, every_code, gap, values
from support.checks import assert_values

SPECIALS = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 2.0**-149, 2.0**-126, 3.4e38]


def inputs(rng, fmt):
    if fmt != "fp32":
        return every_code(fmt)
    anywhere = rng.integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    others = [SPECIALS, rng.uniform(-105, 90, 10_000), rng.uniform(0.5, 2, 10_000), rng.normal(1, 1e-3, 2000)]
    return np.concatenate([anywhere, *map(np.float32, others)])


def assert_within(actual, exact, fmt, ulps):
    """An infinity counts as the first value past the largest."""
    spec, actual, numbers = FORMATS[fmt], values(actual), ~np.isnan(exact)
    np.testing.assert_array_equal(np.isnan(actual), ~numbers)
    np.testing.assert_array_equal(actual[np.isinf(exact)], exact[np.isinf(exact)])
    limit = spec.max + gap(spec.max, spec)
    actual, exact = (np.clip(each[numbers], -limit, limit) for each in (actual, exact))
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(exact))
    assert np.max(np.abs(actual - exact) / gap(exact, spec)) <= ulps


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("name", ["exp", "log"])
def test_exp_and_log(kernels, rng, name, fmt):
    x = inputs(rng, fmt)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(values(x))
    assert_within(kernels.get(getattr(mxp, name)(kernels.put(x))), exact, fmt, 3 if fmt == "fp32" else 1)


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("p", [0, 1, 2, 3, 4, -1, -3, 0.5, -0.5, 5, -6, 1 / 3, -2.2, 1e-3, 255, 1000.5, -1e30])
def test_pow(processor, rng, p, fmt):
    x = inputs(rng, fmt)
    with np.errstate(all="ignore"):
        wide = values(x)
        exact = np.power(wide, np.full_like(wide, p))
    exact[np.isnan(wide) | ((wide < 0) & (p % 1 != 0))] = np.nan
    actual = processor.get(mxp.pow(processor.put(x), p))
    assert_within(actual, exact, fmt, min(4 + 2 * abs(p), 600) if fmt == "fp32" else 1)


def test_exact_results_are_exact(kernels):
    x = kernels.put(np.float32([0, 1, 4, 16, 1024]))
    assert_values(kernels.get(mxp.exp(x[:1])), 1)
    assert_values(kernels.get(mxp.log(x[:2])), [-np.inf, 0])
    assert_values(kernels.get(mxp.pow(x, 0.5)), [0, 1, 2, 4, 32])
    assert_values(kernels.get(mxp.pow(x, 2.5)), [0, 1, 2**5, 2**10, 2**25])
    assert_values(kernels.get(mxp.pow(kernels.put(np.float32([-3, 7])), 3)), [-27, 343])


def test_exp_of_fp16_need_not_overflow(processor):
    x = processor.put(np.float16([11, 12]))
    assert_values(processor.get(mxp.exp(x)), [59872, np.inf])
    with mxp.autocast("fp16"):
        np.testing.assert_allclose(processor.get(mxp.exp(x)), np.exp([11, 12]), rtol=4e-7)
