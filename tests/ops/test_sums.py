import math

import numpy as np
import pytest

import mixprec as mxp
from reference import sums
from reference.rounding import DTYPES, values
from support.checks import BF16, ROUNDINGS, assert_same_bits, assert_values, normal, poison, views_for

METHODS = ["pairwise", "naive", "kahan"]
# Around the sizes of a chunk, a warp's share and a segment.
LENGTHS = [1, 2, 3, 7, 8, 20, 64, 100, 256, 520, 1024, 2047, 2056, 4096, 8200, 20_001]
TENTHS = np.full(10_000, 0.1, BF16)


def run(backend, function, x, *arguments, **options):
    return backend.get(function(backend.put(x), *arguments, **options))


def wide(x):
    return x if x.dtype == np.float64 else x.astype(np.float32)


@pytest.mark.parametrize("source", ["fp64", "fp32", "bf16", "fp16", "e4m3"])
def test_rows_add_in_pairs(kernels, rng, source):
    for length in LENGTHS:
        for rows in (1, 3 + 3000 // length):
            x = normal(rng, (rows, length), source, spread=3)
            assert_same_bits(run(kernels, mxp.sum, x, 1), sums.pairwise(wide(x).T) + 0)


@pytest.mark.parametrize("source", ["fp64", "fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 16), (3, 2, 17), (2, 9, 40), (1, 33, 1100), (2, 300, 24), (1, 4200, 19), (1, 700, 3)]
)
def test_columns_add_in_pairs(kernels, rng, shape, source):
    x = normal(rng, shape, source, spread=3)
    expected = sums.pairwise(np.moveaxis(wide(x), 1, 0)) + 0
    assert_same_bits(run(kernels, mxp.sum, x, 1), expected)
    assert_same_bits(run(kernels, mxp.mean, x, 1), expected / shape[1])


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_long_sum_does_not_depend_on_the_threads(processor, rng, threads):
    x, before = normal(rng, 1_000_003, "bf16", spread=4), mxp.get_num_threads()
    mxp.set_num_threads(threads)
    try:
        assert run(processor, mxp.sum, x) == sums.pairwise(wide(x))
    finally:
        mxp.set_num_threads(before)


@pytest.mark.parametrize("source", ["fp64", "fp32", "bf16"])
@pytest.mark.parametrize(
    "shape",
    [
        (5, 1, 1),
        (70, 3, 1),
        (9, 40, 1),
        (3, 600, 1),
        (2, 9001, 1),
        (1, 160_000, 1),
        (2, 37, 20),
        (1, 4700, 17),
        (2, 600, 32),
    ],
)
def test_a_running_sum_is_the_sum_so_far(kernels, rng, shape, source):
    x = normal(rng, shape, source, spread=3)
    result = run(kernels, mxp.cumsum, x, 1)
    np.testing.assert_allclose(result, np.cumsum(values(x), 1), atol=1e-5 * math.sqrt(shape[1]) * 8)
    for end in {1, shape[1], 2 ** int(math.log2(shape[1])), *rng.integers(1, shape[1] + 1, 40)}:
        assert_same_bits(result[:, end - 1], sums.pairwise(np.moveaxis(wide(x)[:, :end], 1, 0)) + 0)


@pytest.mark.parametrize("source", ["fp64", "fp32", "bf16"])
def test_a_running_sum_crosses_runs_of_zeros_and_carries_nan(kernels, source):
    x = np.zeros((3, 70_000), DTYPES[source])
    x[1, [5, 20_000, 50_000]], x[2, 9000] = (3, -3, 1), np.nan
    assert_values(run(kernels, mxp.cumsum, x, 1), np.cumsum(values(x), 1))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("bits", [(8, 7), (5, 10), (8, 23), (6, 2)], ids=str)
def test_any_accumulator_rounds_each_exact_sum(kernels, rng, bits, method, rounding):
    fmt, x = mxp.Format(*bits), normal(rng, (17, 21), "fp64" if bits == (5, 10) else "fp32", spread=4)
    x[0, 1], x[0, 2:] = -(2.0**-100), 0  # Too small for float64 to hold beside its neighbour.

    def compute(function, array, axis):
        generator = mxp.Generator(9) if rounding == "stochastic" else None
        return run(kernels, function, array, axis, accumulator=fmt, method=method, rounding=rounding, rng=generator)

    def expected(row, end=21, squares=False):
        rounder = sums.Rounder(fmt.precision, int(math.log2(fmt.smallest_normal)), rounding, 9, 21 * row)
        return sums.total(x[row, :end], method, rounder, squares)

    rows = [0, 1, 16]
    for array, axis in ((x, 1), (x.T, 0)):
        assert_values(compute(mxp.sum, array, axis)[rows], [expected(row) for row in rows])
        running = np.moveaxis(compute(mxp.cumsum, array, axis), axis, 1)
        assert_values(running[16, [0, 6, 15, 20]], [expected(16, end) for end in (1, 7, 16, 21)])
        if x.dtype == np.float32:
            assert compute(mxp.norm, array, axis)[1] == np.float32(math.sqrt(expected(1, squares=True)))


@pytest.mark.parametrize("shape", [(2, 9000), (300, 18)], ids=str)
def test_random_bits_follow_the_terms_through_every_level(kernels, rng, shape):
    x = normal(rng, shape) if shape[1] > 100 else normal(rng, shape[::-1])
    rounder = sums.Rounder(8, -126, "stochastic", 4, x.shape[1])
    expected = sums.total(x[1], "pairwise", rounder)
    array, axis = (x, 1) if shape[1] > 100 else (x.T, 0)
    for function, index in ((mxp.sum, 1), (mxp.cumsum, (1, -1)[:: 1 if axis else -1])):
        options = {"accumulator": "bf16", "rounding": "stochastic", "rng": mxp.Generator(4)}
        assert run(kernels, function, array, axis, **options)[index] == expected


def test_a_stochastic_running_sum_is_the_sum_so_far_over_many_segments(processor, rng):
    x = normal(rng, 20_000, "fp64")

    def compute(function, array):
        return run(processor, function, array, accumulator="bf16", rounding="stochastic", rng=mxp.Generator(4))

    running = compute(mxp.cumsum, x)
    for end in (4097, 8200, 13_000, 16_385, 20_000):
        assert running[end - 1] == compute(mxp.sum, x[:end])


@pytest.mark.parametrize(
    ("accumulator", "method", "total"),
    [
        ("bf16", "naive", 32),
        ("fp16", "naive", 256),
        ("fp32", "naive", 1000.9765625),
        ("bf16", "pairwise", 1000),
        ("bf16", "kahan", 1004),
    ],
)
def test_ten_thousand_tenths(processor, accumulator, method, total):
    assert run(processor, mxp.sum, TENTHS, accumulator=accumulator, method=method) == total


def test_where_a_naive_sum_stalls(processor):
    options = {"accumulator": "bf16", "method": "naive"}
    assert np.argmax(run(processor, mxp.cumsum, TENTHS, **options) == 32) + 1 == 276
    assert run(processor, mxp.mean, TENTHS, **options) == np.float32(0.0032)
    for term, fmt, stall in [(1, "bf16", 256), (1, "fp16", 2048), (1, mxp.Format(5, 2), 8), (0.5, "bf16", 128)]:
        assert run(processor, mxp.sum, np.full(3000, term, BF16), accumulator=fmt, method="naive") == stall
    assert run(processor, mxp.sum, np.ones(200_000, BF16), accumulator="bf16", method="kahan") == 65536


def test_stochastic_rounding_cures_the_stall(processor):
    options = {"accumulator": "bf16", "method": "naive", "rounding": "stochastic", "rng": mxp.Generator(1)}
    totals = run(processor, mxp.sum, np.ones((64, 1000), BF16), 1, **options)
    assert abs(totals.mean() - 1000) < 5 * totals.std() / 8


@pytest.mark.parametrize(("fmt", "count"), [("bf16", 25), ("fp16", 200), ("fp32", 50_000)])
@pytest.mark.parametrize("method", METHODS)
def test_errors_stay_within_the_bounds(processor, rng, fmt, count, method):
    u = mxp.finfo(fmt).unit_roundoff
    factor = {"naive": count - 1, "pairwise": math.ceil(math.log2(count)), "kahan": 2}[method]
    for x in (normal(rng, (8, count), fmt, spread=2), abs(normal(rng, (8, count), fmt))):
        error = run(processor, mxp.sum, x, 1, accumulator=fmt, method=method) - [math.fsum(row) for row in values(x)]
        assert (abs(error) <= factor * u * abs(values(x)).sum(1)).all()


def test_sums_decode_and_return_float32(library):
    ones = np.ones(5000, BF16)
    assert_same_bits(run(library, mxp.sum, ones), np.array(5000, np.float32))
    assert run(library, mxp.mean, ones) == 1
    assert_values(run(library, mxp.sum, np.ones((3000, 2), np.float16), 0), [3000, 3000])
    assert_same_bits(run(library, mxp.sum, np.float32([1, 2**-40]), accumulator="fp64"), np.array(1 + 2**-40))


def test_the_norm_of_many_tenths(processor):
    assert run(processor, mxp.norm, np.full(2**24, 0.1, np.float32)) == pytest.approx(409.6, rel=1e-6)


@pytest.mark.parametrize("source", ["fp32", "bf16"])
@pytest.mark.parametrize("exponent", [-130, -100, -64, 0, 55, 70, 118])
def test_a_norm_neither_overflows_nor_underflows(kernels, rng, source, exponent):
    for shape, axis in [((9000, 3), 0), ((3, 9000), 1), ((300, 20), 0), ((40, 5), 1)]:
        x = np.ldexp(rng.integers(-7, 8, shape) * 1.125, exponent).astype(DTYPES[source])
        x[0, 0] = x[0, 0] * 2**-4
        terms = np.ldexp(values(x), -exponent).astype(np.float32)
        expected = np.ldexp(np.sqrt(values(sums.pairwise(np.moveaxis(terms * terms, axis, 0)))), exponent)
        assert_same_bits(run(kernels, mxp.norm, x, axis), expected.astype(np.float32))
        np.testing.assert_allclose(run(kernels, mxp.norm, x, axis, method="kahan"), expected, rtol=1e-5)


@pytest.mark.parametrize("accumulator", [None, "fp16"])
@pytest.mark.parametrize("function", [mxp.sum, mxp.mean, mxp.norm])
def test_what_is_not_finite_shows(kernels, function, accumulator):
    x = np.ones((20, 300), BF16)
    x[0, 7], x[1, 290], x[2, [0, 100]] = np.nan, np.inf, (np.inf, -np.inf)
    for array, axis in ((x, 1), (x.T, 0)):
        result = run(kernels, function, array, axis, accumulator=accumulator)
        assert_values(result[:3], [np.nan, np.inf, np.inf if function is mxp.norm else np.nan])
        assert result[0].view(np.uint32) == 0x7FFFFFFF
        assert np.isfinite(result[3:]).all()


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 1), (2, 0), (1, 2), [1], ()], ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
def test_axes_are_taken_in_c_order(library, rng, axis, keepdims):
    x = normal(rng, (5, 18, 20), spread=5)
    named = tuple(axis) if isinstance(axis, list) else axis
    axes = sorted(np.arange(3) if axis is None else np.atleast_1d(axis).astype(int) % 3)
    lines = np.moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[i] for i in axes), -1)
    expected = sums.pairwise(lines).reshape(x.sum(named, keepdims=keepdims).shape)
    for array in (library.put(x), library.put(x.mT).mT):
        assert_same_bits(library.get(mxp.sum(array, axis, keepdims=keepdims)), expected)


@pytest.mark.parametrize("method", METHODS)
def test_views_in_and_out(library, rng, method):
    x = normal(rng, (37, 72), "bf16")
    for view in views_for(library):
        for axis in (0, 1):
            options, copy = {"axis": axis, "method": method}, view(x).copy()
            assert_same_bits(library.get(mxp.norm(view(library.put(x)), **options)), mxp.norm(copy, **options))
            expected = poison(x.shape, np.float32)
            whole = library.put(expected)
            view(expected)[...] = mxp.cumsum(copy, **options)
            mxp.cumsum(view(library.put(x)), out=view(whole), **options)
            assert_same_bits(library.get(whole), expected)
        assert_same_bits(
            library.get(mxp.cumsum(view(library.put(x)), method=method)), mxp.cumsum(copy.ravel(), method=method)
        )


@pytest.mark.parametrize("method", METHODS)
def test_empty_arrays_scalars_and_zeros(library, method):
    empty = np.empty((0, 20), BF16)
    for function, value in ((mxp.sum, 0), (mxp.norm, 0), (mxp.mean, np.nan)):
        assert_values(run(library, function, empty, 0, method=method), np.full(20, value))
        assert run(library, function, empty, 1, method=method).shape == (0,)
    assert run(library, mxp.cumsum, empty, 0, method=method).shape == (0, 20)
    assert_values(run(library, mxp.cumsum, np.float32(3), method=method), [3])
    assert_values(run(library, mxp.sum, np.float32([-0.0] * 8), method=method), 0)
    assert_same_bits(mxp.sum([0.1, 0.2], method=method), np.array(0.1 + 0.2))
