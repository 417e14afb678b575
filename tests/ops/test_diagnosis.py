"""What is foretold of updates, sums and memory, against what really happens."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import mixprec as mxp
from reference import rounding
from reference.rounding import DTYPES, FORMATS, values
from reference.sums import Rounder
from support.checks import normal, views_for

METHODS = ["naive", "pairwise", "kahan"]


def really_lost(weights, updates, fmt):
    """The share of nonzero updates that are lost, worked out in exact arithmetic."""
    spec = FORMATS[fmt]
    rounder, lost, nonzero = Rounder(spec.mantissa_bits + 1, spec.min_exponent), 0, 0
    for w, u in zip(values(rounding.cast(weights, fmt)).flat, values(updates).flat, strict=True):
        nonzero += u != 0
        lost += u != 0 and math.isfinite(w) and math.isfinite(u) and rounder(Fraction(w) + Fraction(u), 0, 0) == w
    return lost / nonzero


@pytest.mark.parametrize("fmt", FORMATS)
def test_lost_updates_at_and_around_ties(kernels, rng, fmt):
    spec = FORMATS[fmt]
    chosen = [0, -0.0, 1, -2, 2.0**spec.min_exponent, 2.0 ** (spec.min_exponent - 1), spec.max, np.inf, np.nan]
    weights = np.float32([*chosen, *normal(rng, 12, spread=4)])
    halves = np.float32(rounding.gap(np.nan_to_num(np.abs(values(weights)), posinf=1), spec)[:, None] * [0.25, 0.5, 1])
    sizes = np.hstack([halves, np.nextafter(halves, 0), np.nextafter(halves, np.inf), 0 * halves, halves + np.inf])
    updates = np.hstack([sizes, -sizes])
    weights = np.broadcast_to(weights[:, None], updates.shape)
    for rows in (slice(None), slice(0, 4), slice(4, 9)):
        w, u = weights[rows], updates[rows]
        assert mxp.lost_updates(kernels.put(w), kernels.put(u), fmt) == really_lost(w, u, fmt)


def test_lost_updates_of_every_pair_of_types(processor, rng):
    for weight_type, update_type in itertools.product(["fp64", "fp32", "bf16", "fp16", "e5m2"], repeat=2):
        weights, updates = normal(rng, 203, weight_type, 3), (normal(rng, 203) / 300).astype(DTYPES[update_type])
        expected = really_lost(weights, updates, "bf16")
        assert 0.1 < expected < 0.9
        assert mxp.lost_updates(processor.put(weights), processor.put(updates), "bf16") == expected


def test_lost_updates_of_views_dicts_and_one_number(library, rng):
    weights, updates = normal(rng, (21, 30), "bf16"), normal(rng, (21, 30)) / 300
    w, u = library.put(weights), library.put(updates)
    for view in views_for(library):
        assert mxp.lost_updates(view(w), view(u), "bf16") == really_lost(view(weights), view(updates), "bf16")
    given = {"a": w[:5], "b": w[5:], "frozen": w}, {"b": u[5:], "frozen": None, "a": u[:5]}
    assert mxp.lost_updates(*given, "bf16") == really_lost(weights, updates, "bf16")
    assert mxp.lost_updates([w], -1e-3, "bf16") == really_lost(weights, np.full(w.shape, -1e-3, np.float32), "bf16")
    assert mxp.lost_updates(w, 0, "bf16") == mxp.lost_updates(w[:0], u[:0], "bf16") == 0


def test_lost_updates_of_a_long_array(processor):
    updates = np.float32([1e-4, 0, 1, 1e-4, 1] * 30_001)
    assert mxp.lost_updates(processor.put(np.ones_like(updates)), processor.put(updates), "bf16") == 0.5


def test_a_float64_weight_is_rounded_once():
    """Through float32 it would become 1, which keeps a tie."""
    assert mxp.lost_updates(1 + 2.0**-8 + 2.0**-40, 2.0**-8, "bf16") == 0


@pytest.mark.parametrize(
    ("weight", "update", "fmt", "lost"),
    [
        (0.02, 3e-5, "bf16", 1),
        (0.02, 1e-4, "bf16", 0),
        (0.5, 1e-5, "bf16", 1),
        (1, 1e-7, "fp16", 1),
        (0.5, 1e-5, "fp32", 0),
        (1, 1e-7, "fp32", 0),
        (1, 1e-4, "bf16", 1),
    ],
)
def test_known_updates(weight, update, fmt, lost):
    assert mxp.lost_updates(weight, update, fmt) == lost


@pytest.mark.parametrize(
    ("term", "fmt", "point"),
    [
        (0.1, "bf16", 32),
        (DTYPES["bf16"](0.1), "fp16", 256),
        (1, "bf16", 256),
        (1, "fp16", 2048),
        (1, mxp.Format(8, 2), 8),
        (0.5, "bf16", 128),
        (-1, "fp32", -(2**24)),
        (4e-9, "fp16", 0),
        (100, "fp16", math.inf),
    ],
)
def test_known_stalls(term, fmt, point):
    assert mxp.stagnation_point(term, fmt) == point


def test_a_naive_sum_stops_at_the_stagnation_point(rng):
    formats = [*list(FORMATS)[1:], *(mxp.Format(e, m) for e in (2, 3, 5, 8) for m in (1, 2, 6, 12))]
    for fmt in map(mxp.finfo, formats):
        exponents = rng.uniform(math.log2(fmt.smallest_subnormal) - 2, min(math.log2(fmt.max) + 1, 127), 30)
        for term in np.concatenate([2**exponents, 2 ** exponents.round()]) * rng.choice([-1, 1], 60):
            sums = mxp.cumsum(np.full(4 << fmt.precision, term), accumulator=fmt, method="naive")
            np.testing.assert_equal([mxp.stagnation_point(term, fmt)] * 2, sums[-2:])


def hard_sums(rng, n, u):
    """Lines of terms whose roundings go the same way, or that cancel, or that keep outgrowing the sum."""
    signs, nudges = rng.choice([-1, 1], (40, n)), 1 + u * rng.integers(-3, 4, (40, n))
    yield rng.standard_normal((40, n))
    yield np.broadcast_to(rng.uniform(1, 2, (40, 1)), (40, n))
    yield np.hstack([np.ones((40, 1)), u * nudges[:, 1:]])
    yield signs * nudges * 2.0 ** rng.integers(-6, 3, (40, n))
    yield signs * rng.uniform(1, 2, (40, n)) * 2.0 ** (np.arange(n) % 5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fmt", ["fp32", "bf16", "fp16", "e4m3", mxp.Format(8, 4), mxp.Format(8, 1)], ids=str)
def test_no_sum_errs_by_more_than_the_bound(rng, method, fmt):
    closest = 0
    for n in (1, 2, 3, 5, 17, 300):
        for lines in hard_sums(rng, n, mxp.finfo(fmt).unit_roundoff):
            for terms in (lines[:4], lines[4:8] * mxp.finfo(fmt).smallest_normal, lines[8:12].astype(DTYPES["e5m2"])):
                for line, total in zip(terms, mxp.sum(terms, 1, accumulator=fmt, method=method), strict=True):
                    error = abs(math.fsum([*values(line), -float(total)]))
                    bound = mxp.sum_error_bound(line, fmt, method)
                    assert error <= bound if math.isfinite(total) else bound == math.inf
                    closest = max(closest, error / bound if error and math.isfinite(total) else 0)
    assert closest > 0.5


@pytest.mark.full
@pytest.mark.parametrize("mantissa_bits", [3, 4, 5, 7])
def test_a_search_finds_no_kahan_sum_past_the_bound(rng, mantissa_bits):
    fmt = mxp.Format(8, mantissa_bits)
    for n in (3, 4, 6, 10, 30):
        lines = np.ones((1, n))
        for _ in range(60):  # Mutate the worst lines found so far.
            lines = lines[rng.integers(len(lines), size=20_000)]
            fresh = rng.uniform(-2, 2, lines.shape) * 2.0 ** rng.integers(-mantissa_bits - 2, 4, lines.shape)
            lines = mxp.round_to(np.where(rng.random(lines.shape) < 1.5 / n, fresh, lines), fmt)
            errors = np.abs(mxp.sum(lines, 1, accumulator=fmt, method="kahan") - lines.sum(1))
            worst = np.argsort(-errors / (np.abs(lines).sum(1) + np.abs(lines).max(1)))[:200]
            lines, errors = lines[worst], errors[worst]
        for line, error in zip(lines, errors, strict=True):
            stored = line.astype(DTYPES["bf16" if mantissa_bits == 7 else "fp32"])
            assert error <= mxp.sum_error_bound(stored, fmt, "kahan")


def test_the_bounds_are_the_first_order_ones_where_higher_orders_are_small(library, rng):
    x = normal(rng, (10, 100), "bf16")
    unit = np.abs(values(x)).sum() * 2.0**-24
    for view in (library.put(x), library.put(x).T, library.put(np.repeat(x, 2, 1))[:, ::2]):
        bounds = [mxp.sum_error_bound(view, "fp32", method) / unit for method in METHODS]
        assert bounds == pytest.approx([999, 10, 2], rel=0.01)
    assert mxp.sum_error_bound(library.put(values(x)), "fp64") == pytest.approx(10 * unit * 2.0**-29)


@pytest.mark.parametrize("source", ["fp64", "fp32", "fp16", "e4m3"])
def test_the_bound_takes_magnitudes_of_any_type(kernels, rng, source):
    x = normal(rng, 20_011, source)
    for start in (0, 1):
        expected = (x.size - start - 1) * 2.0**-53 * np.abs(values(x[start:])).sum()
        bound = mxp.sum_error_bound(kernels.put(x)[start:], "fp64", "naive")
        assert bound == pytest.approx(expected, rel=1e-13 if source == "fp64" else 5e-6, abs=0)


def test_the_bound_at_the_edges():
    assert mxp.sum_error_bound(np.float32([3e38, 3e38]), "fp64") == pytest.approx(6e38 * 2.0**-53)
    ones = np.ones(200_000, DTYPES["bf16"])
    assert mxp.sum(ones, accumulator="bf16", method="kahan") == 65_536
    assert 200_000 - 65_536 <= mxp.sum_error_bound(ones, "bf16", "kahan") < math.inf
    for method in METHODS:
        assert mxp.sum_error_bound([], "bf16", method) == mxp.sum_error_bound([0.0] * 9, "e5m2", method) == 0
        assert mxp.sum_error_bound([6e4, 6e4, -6e4], "fp16", method) == math.inf
        assert mxp.sum_error_bound([1, math.inf], "fp16", method) == math.inf
        assert math.isnan(mxp.sum_error_bound([1, math.nan], "fp16", method))


def test_sixteen_bytes_a_parameter():
    parts = {"weights": 14e9, "gradients": 14e9, "moments": 56e9, "master": 28e9, "remainder": 0, "total": 16 * 7e9}
    assert mxp.training_memory(7e9) == parts
    assert mxp.training_memory(10, grads="fp32")["gradients"] == 40


@pytest.mark.parametrize("update", ["master", "stochastic", "kahan", "nearest"])
@pytest.mark.parametrize(("weights", "moments"), [("bf16", "fp32"), ("fp16", "bf16"), ("fp32", "fp32")])
def test_the_memory_is_what_adamw_holds(update, weights, moments):
    def held(state):
        if isinstance(state, dict | list):
            return sum(map(held, state.values() if isinstance(state, dict) else state))
        return state.nbytes if np.size(state) == 1000 else 0

    parameter = np.ones(1000, DTYPES[weights])
    optimizer = mxp.AdamW([parameter], update=update, moments=moments)
    foretold = mxp.training_memory(1000, weights=weights, update=update, moments=moments)
    assert foretold["total"] == held(optimizer.state_dict()) + 2 * parameter.nbytes


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (mxp.lost_updates, (np.ones(3), np.ones(4), "bf16"), ValueError, r"updates has shape \(4,\)"),
        (mxp.lost_updates, ({"a": np.ones(3)}, {"b": np.ones(3)}, "bf16"), ValueError, "lacks the keys"),
        (mxp.lost_updates, (np.arange(3), 1.0, "bf16"), TypeError, "weights has dtype int64"),
        (mxp.lost_updates, (np.ones(3), math.nan, "bf16"), ValueError, "updates is nan"),
        (mxp.lost_updates, ([np.ones(3)], [None], "bf16"), ValueError, "holds no arrays"),
        (mxp.stagnation_point, (math.nan, "bf16"), ValueError, "term is nan"),
        (mxp.stagnation_point, (np.ones(3), "bf16"), TypeError, "term has type ndarray"),
        (mxp.sum_error_bound, ([1.0], "bf16", "exact"), ValueError, "method is 'exact'"),
        (mxp.sum_error_bound, ([1.0], "int8"), ValueError, "fmt is 'int8'"),
        (mxp.training_memory, (1.5,), TypeError, "n_params is 1.5"),
        (mxp.training_memory, (-1,), ValueError, "n_params is -1"),
    ],
)
def test_bad_input(function, arguments, error, message):
    with pytest.raises(error, match=f"^{function.__name__}: .*{message}"):
        function(*arguments)
