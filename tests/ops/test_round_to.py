import itertools

import numpy as np
import pytest

import mixprec as mxp
from reference import any_format, philox
from reference.rounding import DTYPES, every_code, values
from support.checks import BF16, E4M3, ROUNDINGS, assert_same_bits, assert_values, normal, poison, views_for

SEED = 3


def rounded(backend, x, fmt, rounding="nearest", **options):
    rng = mxp.Generator(SEED) if rounding == "stochastic" else None
    result = backend.get(mxp.round_to(backend.put(x), fmt, rounding=rounding, rng=rng, **options))
    assert result.dtype == x.dtype
    return result


@np.errstate(all="ignore")
def boundaries(info, dtype, rng):
    """Values, midpoints and their neighbours, in the binades at both ends of the range, at 1, and beyond."""
    least, most, steps = 1 - info.bias, int(np.frexp(info.max)[1]) - 1, 2 ** (info.precision - 1)
    counts = np.concatenate([np.arange(8), 2 * steps - np.arange(8), rng.integers(0, 2 * steps, 4)]) / 2
    binades = 2.0 ** np.unique([least, least + 1, 0, most - 1, most, most + 1])[:, None]
    tiny = info.smallest_subnormal * 2.0 ** -np.array([1, 2, 15, 16, 17, 24, 40])
    points = [(1 + counts / steps) * binades, counts * info.smallest_subnormal, tiny, rng.uniform(1, 2, 4) * binades]
    points = np.concatenate([np.ravel(part) for part in points]).astype(dtype)
    limits = np.finfo(dtype)
    points = [points, np.nextafter(points, dtype(np.inf)), np.nextafter(points, dtype(0))]
    points = np.concatenate([*points, np.array([limits.max, limits.smallest_subnormal, np.inf, np.nan], dtype)])
    return np.concatenate([points, -points])


@np.errstate(all="ignore")
@pytest.mark.parametrize("exponent_bits", range(2, 9))
def test_the_reference_agrees_with_gfloat(rng, exponent_bits):
    gfloat = pytest.importorskip("gfloat")
    modes = {"nearest": "TiesToEven", "stochastic": "StochasticFastest", "toward_zero": "TowardZero"}
    for mantissa_bits, has_infinity in itertools.product(range(1, 24), (True, False)):
        ours = any_format.describe(exponent_bits, mantissa_bits, has_infinity)
        theirs = gfloat.FormatInfo(
            "any",
            k=1 + exponent_bits + mantissa_bits,
            precision=mantissa_bits + 1,
            bias=2 ** (exponent_bits - 1) - 1,
            is_signed=True,
            domain=gfloat.Domain.Extended if has_infinity else gfloat.Domain.Finite,
            has_nz=True,
            num_high_nans=2**mantissa_bits - 1 if has_infinity else 1,
            has_subnormals=True,
            is_twos_complement=False,
        )
        for name in ("max", "smallest_normal", "smallest_subnormal"):
            assert getattr(ours, name) == getattr(theirs, name)
        x = np.concatenate([boundaries(ours, dtype, rng) for dtype in (np.float32, np.float64)])
        random_bits = philox.random_bits(x.shape, SEED).astype(np.int64)
        for (rounding, mode), saturate in itertools.product(modes.items(), (False, True)):
            expected = gfloat.round_ndarray(theirs, x, gfloat.RoundMode[mode], saturate, random_bits, 16)
            assert_values(any_format.round_to(x, ours, rounding, saturate, random_bits), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent_bits", range(2, 9))
def test_every_format_agrees_with_the_reference(kernels, rng, exponent_bits, dtype):
    for mantissa_bits in range(1, 24):
        for has_infinity in [True, False] if exponent_bits < 8 and mantissa_bits in (1, 3, 23) else [True]:
            info = any_format.describe(exponent_bits, mantissa_bits, has_infinity)
            fmt, x = mxp.Format(exponent_bits, mantissa_bits, has_infinity=has_infinity), boundaries(info, dtype, rng)
            assert (fmt.max, fmt.smallest_subnormal) == (info.max, info.smallest_subnormal)
            random_bits = philox.random_bits(x.shape, SEED)
            for rounding in ROUNDINGS:
                for saturate in (False, True):
                    expected = any_format.round_to(x, info, rounding, saturate, random_bits)
                    assert_values(rounded(kernels, x, fmt, rounding, saturate=saturate), expected)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("bits", [(2, 1), (5, 2), (7, 22), (8, 7)])
def test_lone_outliers_among_values_in_range(kernels, rng, bits, rounding):
    info = any_format.describe(*bits)
    x = boundaries(info, np.float32, rng)
    x = rng.choice(x[abs(x) <= info.max], (3, 64, 129))  # An odd length moves the outlier through every lane.
    outliers = [info.max * (1 + 2.0 ** -(bits[1] + 1)), -np.inf, np.nan]
    x[:, :, 0] = np.float32(outliers)[:, None]
    for saturate in (False, True):
        expected = any_format.round_to(x, info, rounding, saturate, philox.random_bits(x.shape, SEED))
        assert_values(rounded(kernels, x, mxp.Format(*bits), rounding, saturate=saturate), expected)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("source", ["bf16", "fp16", "e4m3", "e5m2"])
def test_every_value_of_a_narrow_dtype(kernels, source, rounding):
    x = every_code(source)
    random_bits = philox.random_bits(x.shape, SEED)
    for bits in [(2, 1), (4, 2), (4, 1)]:
        for saturate in (False, True):
            expected = any_format.round_to(x, any_format.describe(*bits), rounding, saturate, random_bits)
            result = rounded(kernels, x, mxp.Format(*bits), rounding, saturate=saturate)
            assert_values(result, expected.astype(x.dtype))
            assert (result[np.isnan(values(result))].view(f"u{x.itemsize}") == 2 ** (8 * x.itemsize - 1) - 1).all()


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("fmt", ["fp32", "tf32", "bf16", "fp16", "e4m3", "e5m2"])
def test_the_values_are_those_of_cast(processor, rng, fmt, rounding):
    for source in ("fp64", "fp32"):
        x = normal(rng, 5001, source, spread=20)
        generator = mxp.Generator(SEED) if rounding == "stochastic" else None
        assert_values(rounded(processor, x, fmt, rounding), mxp.cast(x, fmt, rounding=rounding, rng=generator))


def test_a_format_ends_where_the_dtype_cannot_follow(kernels):
    large, top = np.float32([1e6, -np.inf]).astype(BF16), np.float16([65504, -65504])
    assert_values(rounded(kernels, large, "fp16", saturate=True), [65280, -65280])
    assert_values(rounded(kernels, large, "fp16", "toward_zero"), [65280, -np.inf])
    assert_values(rounded(kernels, top, "bf16"), [np.inf, -np.inf])
    assert_values(rounded(kernels, top, "bf16", saturate=True), [65280, -65280])
    assert_values(rounded(kernels, np.float32([448]).astype(E4M3), mxp.Format(5, 1)), [np.nan])


@pytest.mark.parametrize("bits", [(2, 1), (3, 4), (5, 17), (7, 22), (8, 3), (8, 20)])
@pytest.mark.parametrize("source", ["fp32", "fp64"])
def test_stochastic_frequencies(kernels, bits, source):
    fmt, draws = mxp.Format(*bits), 20_000
    for below, step in [(0, fmt.smallest_subnormal), (1, fmt.eps), (-2 + fmt.eps, -fmt.eps)]:
        for fraction in (1 / 2, 1 / 8, 7 / 8):
            x = np.full(draws, below + fraction * step, DTYPES[source])
            share, result = (float(x[0]) - below) / step, values(rounded(kernels, x, fmt, "stochastic"))
            assert np.isin(result, [below, below + step]).all()
            assert abs(np.sum(result != below) - share * draws) <= 5 * np.sqrt(draws * share * (1 - share))


def test_views_in_and_out(library, rng):
    x, info = normal(rng, (37, 72)), any_format.describe(3, 2)
    for view in views_for(library):
        expected = poison(x.shape, x.dtype)
        whole, random_bits = library.put(expected), philox.random_bits(view(x).shape, SEED)
        view(expected)[...] = any_format.round_to(view(x), info, "stochastic", random_bits=random_bits)
        options = {"rounding": "stochastic", "rng": mxp.Generator(SEED), "out": view(whole)}
        assert mxp.round_to(view(library.put(x)), mxp.Format(3, 2), **options) is options["out"]
        assert_same_bits(library.get(whole), expected)


def test_numbers_and_empty_arrays(library):
    assert mxp.round_to(0.1, "bf16") == 0.10009765625
    assert rounded(library, np.empty((0, 3), BF16), "e5m2").shape == (0, 3)
