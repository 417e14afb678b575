"""Every function on random shapes, views, dtypes, byte orders and special values, against the references.

Products have their own such test, in test_matmul_properties.py.
"""

import math

import numpy as np
import pytest

import mixprec as mxp
from reference import adamw, philox, rounding, scaling, sums
from reference.rounding import DTYPES, FORMATS, values
from support.checks import ROUNDINGS, assert_same_bits, assert_values
from support.rough import STORED, WIDE, Trial

F32 = np.dtype(np.float32)
BLOCKS = [None, (1, 128), (128, 128), (128, 1), (1, -1), (-1, 1), (1, 32), (5, 7)]


def rounding_options(trial, shape):
    """Random rounding options, as mixprec takes them and as the reference does."""
    mode = trial.pick(*ROUNDINGS)
    ours = {"rounding": mode, "rng": mxp.Generator(5) if mode == "stochastic" else None}
    return ours, {"rounding": mode, "random_bits": philox.random_bits(shape, 5)}


def cast(trial):
    x, fmt, saturate = trial.values(trial.shape()), trial.pick(*FORMATS), trial.pick(False, True)
    ours, theirs = rounding_options(trial, x.shape)
    y = trial.call(mxp.cast, trial.put(x), fmt, saturate=saturate, **ours, result=(x.shape, np.dtype(DTYPES[fmt])))
    assert_same_bits(trial.get(y), rounding.cast(x, fmt, saturate=saturate, **theirs))


def round_to(trial):
    x, fmt = trial.values(trial.shape(), STORED[:2]), trial.pick(*FORMATS)
    ours, theirs = rounding_options(trial, x.shape)
    y = trial.call(mxp.round_to, trial.put(x), fmt, **ours, result=(x.shape, x.dtype))
    assert_values(trial.get(y), rounding.cast(x, fmt, **theirs))


def ulp(trial):
    x, fmt = trial.values(trial.shape()), trial.pick(*FORMATS)
    y = trial.call(mxp.ulp, trial.put(x), fmt, result=(x.shape, x.dtype if x.itemsize == 8 else F32))
    assert_values(trial.get(y), np.where(np.isfinite(values(x)), rounding.gap(values(x), FORMATS[fmt]), np.nan))


def amax(trial):
    x = trial.values(trial.shape())
    y = trial.call(mxp.amax, trial.put(x), result=((), F32))
    assert_values(trial.get(y), np.float32(np.abs(values(x)).max(initial=0)))


def check_quantized(trial, q, expected):
    assert_same_bits(trial.get(q.data), expected[0])
    assert_same_bits(trial.get(q.scale), expected[1])


def quantize(trial):
    x, fmt, block = trial.values(trial.shape(2)), trial.pick("e4m3", "e5m2"), trial.pick(*BLOCKS)
    ours, theirs = rounding_options(trial, x.shape)
    expected = scaling.quantize(x, fmt, block, **theirs)
    out = trial.pick(None, mxp.Quantized(*(trial.put(np.zeros_like(part), written=True) for part in expected), block))
    q = trial.call(mxp.quantize, trial.put(x), fmt, block=block, out=out, **ours)
    check_quantized(trial, q, expected)

    wide, q = trial.pick(*WIDE), mxp.Quantized(*map(trial.put, expected), block)
    y = trial.call(q.dequantize, wide, result=(x.shape, np.dtype(DTYPES[wide])))
    assert_same_bits(trial.get(y), scaling.dequantize(*expected, block, wide))


def quantize_with_transpose(trial):
    x, block = trial.values(trial.shape(2)), trial.pick(*BLOCKS)
    for q, each in zip(trial.call(mxp.quantize_with_transpose, trial.put(x), block=block), (x, x.mT), strict=True):
        check_quantized(trial, q, scaling.quantize(each, block=block))


def delayed_scaling(trial):
    x = trial.values(trial.shape(), special=False)
    check_quantized(trial, trial.call(mxp.DelayedScaling().quantize, trial.put(x)), scaling.quantize(x))


@np.errstate(all="ignore")
def long_sums(trial):
    x, name = trial.values(trial.shape()), trial.pick("sum", "mean", "norm")
    axes = tuple(axis for axis in range(x.ndim) if trial.pick(False, True))
    wide = values(x).astype(x.dtype if x.itemsize == 8 else F32)
    shape = tuple(length for axis, length in enumerate(x.shape) if axis not in axes)
    lines = np.moveaxis(wide, axes, range(len(axes))).reshape(math.prod(x.shape[axis] for axis in axes), *shape)
    y = trial.get(trial.call(getattr(mxp, name), trial.put(x), axes, result=(shape, wide.dtype)))
    if name == "norm":
        np.testing.assert_allclose(y, np.sqrt(np.square(values(lines)).sum(0)).astype(y.dtype), rtol=1e-6, atol=2e-45)
    else:
        total = sums.pairwise(lines) if len(lines) else np.zeros(shape, wide.dtype)
        np.testing.assert_array_equal(y, total / wide.dtype.type(len(lines)) if name == "mean" else total)


@np.errstate(all="ignore")
def cumsum(trial):
    x = trial.values(trial.shape(1), STORED[1:])
    axis, method = int(trial.rng.integers(x.ndim)), trial.pick("naive", "pairwise")
    y = trial.get(trial.call(mxp.cumsum, trial.put(x), axis, method=method, result=(x.shape, F32)))
    lines, y = np.moveaxis(x.astype(F32), axis, 0), np.moveaxis(y, axis, 0)
    for count, running in enumerate(y, 1):
        expected = sums.pairwise(lines[:count]) if method == "pairwise" else np.cumsum(lines[:count], 0)[-1]
        np.testing.assert_array_equal(running, expected)


def check_fp32_op(trial, function, expected, inputs, *arguments, **options):
    """With special values, what is NaN by the reference must not look finite."""
    expected = expected if isinstance(expected, list) else [expected]
    shape = tuple(expected[0].exact.shape)
    arrays = [x if x is None or np.isscalar(x) else trial.put(x) for x in inputs]
    results = trial.call(function, *arrays, *arguments, **options, out_dtype="fp32", result=(shape, F32))
    is_ordinary = all((np.abs(values(x)) < 400).all() for x in inputs if x is not None)
    for result, each in zip(results if isinstance(results, tuple) else [results], expected, strict=False):
        exact = each.exact.detach().numpy()
        if is_ordinary and np.isfinite(exact).all():
            each.check(trial.get(result))
        else:
            assert not np.isfinite(trial.get(result)[np.isnan(exact)]).any()


def softmaxes(trial):
    from reference import rowwise

    x, name = trial.values(trial.shape(1, least=1), STORED[1:]), trial.pick("softmax", "log_softmax")
    axis, dy = int(trial.rng.integers(-x.ndim, x.ndim)), trial.values(x.shape, STORED[1:], special=False)
    forward = getattr(rowwise, name)(x, axis)
    check_fp32_op(trial, getattr(mxp, name), forward, [x], axis)
    y, name = np.float32(forward.exact.detach().numpy()), f"{name}_backward"
    check_fp32_op(trial, getattr(mxp, name), getattr(rowwise, name)(dy, y, axis), [dy, y], axis)


def norms(trial):
    from reference import rowwise

    kind, x = trial.pick("layer", "rms", "group"), trial.values(trial.shape(2, least=2), STORED[1:])
    channels, dy = x.shape[1 if kind == "group" else -1], trial.values(x.shape, STORED[1:], special=False)
    weight = trial.pick(None, trial.values((channels,), STORED[1:], special=False))
    groups = [trial.pick(*(n for n in range(1, channels) if channels % n == 0))] * (kind == "group")
    y, *gradients = rowwise.norm(kind, dy, x, weight, None, 1e-3, *groups)
    check_fp32_op(trial, getattr(mxp, f"{kind}_norm"), y, [x, *groups, weight], eps=1e-3)
    check_fp32_op(trial, getattr(mxp, f"{kind}_norm_backward"), gradients, [dy, x, *groups, weight], eps=1e-3)


def losses(trial):
    from reference import rowwise

    x, reduction = trial.values(trial.shape(1, least=1), STORED[1:]), trial.pick("mean", "sum", "none")
    targets = np.asarray(trial.rng.integers(0, x.shape[-1], x.shape[:-1]), trial.pick(np.int32, np.int64))
    for name, other in [("cross_entropy", targets), ("mse_loss", trial.values(x.shape, STORED[1:], special=False))]:
        loss, gradient = getattr(rowwise, name)(0.5, x, other, reduction=reduction)
        check_fp32_op(trial, getattr(mxp, name), loss, [x, other], reduction=reduction)
        check_fp32_op(trial, getattr(mxp, f"{name}_backward"), gradient, [0.5, x, other], reduction=reduction)


@np.errstate(all="ignore")
def elementwise(trial):
    x = trial.values(trial.shape(), STORED[1:])
    for function, exact, arguments in [(mxp.exp, np.exp, []), (mxp.log, np.log, []), (mxp.pow, np.power, [3.0])]:
        y = trial.call(function, trial.put(x), *arguments, out_dtype="fp32", result=(x.shape, F32))
        expected = exact(values(x), *arguments).astype(F32)
        np.testing.assert_allclose(trial.get(y), expected, rtol=2e-5, atol=2.0**-125)


def optimizer(trial):
    weights = [trial.values(trial.shape(), WIDE, special=False) for _ in range(2)]
    options = {"update": trial.pick("master", "stochastic", "kahan", "nearest"), "moments": trial.pick("fp32", "bf16")}
    options |= {"seed": 3, "lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
    params, grads = [trial.put(w, written=True) for w in weights], [trial.values(w.shape, WIDE) for w in weights]
    result = trial.call(mxp.AdamW(params, **options).step, list(map(trial.put, grads)))
    assert result.skipped == (not all(np.isfinite(values(g)).all() for g in grads))
    for place, (param, w, g) in enumerate(zip(params, weights, grads, strict=True)):
        reference = adamw.AdamW(w, place, **options)
        if not result.skipped:
            with np.errstate(all="ignore"):
                reference.step(g.astype(F32))
        assert_same_bits(trial.get(param), reference.weights)


@np.errstate(all="ignore")
def gradients(trial):
    g = trial.values(trial.shape(), WIDE)
    total = trial.values(g.shape, ["fp32"], special=False)
    trial.call(mxp.accumulate, placed := trial.put(total, written=True), trial.put(g), 0.25)
    np.testing.assert_array_equal(trial.get(placed), total + np.float32(0.25) * g.astype(F32))

    is_finite = np.isfinite(values(g)).all()
    (unscaled,), found = trial.call(mxp.LossScaler(4.0).unscale, [trial.put(g)])
    np.testing.assert_array_equal(trial.get(unscaled), g.astype(F32) / 4)
    assert bool(mxp.to_host(found)) != is_finite

    scaled = trial.call(mxp.LossScaler(4.0).scale_loss, trial.put(g), result=(g.shape, F32))
    np.testing.assert_array_equal(trial.get(scaled), g.astype(F32) * 4)

    norm = trial.get(trial.call(mxp.clip_grad_norm, [trial.put(g, written=True)], 1.0))
    np.testing.assert_allclose(norm, np.float32(np.linalg.norm(values(g).ravel())) if is_finite else np.nan, rtol=1e-6)


def diagnosis(trial):
    x, fmt = trial.values(trial.shape(least=1)), trial.pick("bf16", "fp16", "e4m3", "e5m2")
    before, after = values(x), values(rounding.cast(x, fmt))
    report = trial.call(mxp.analyze, trial.put(x), fmt)
    assert report.flushed == np.mean((before != 0) & (after == 0))
    assert report.overflowed == np.mean(np.isfinite(before) & ~np.isfinite(after))

    x, step = (trial.values(x.shape, STORED[2:], special=False) for _ in range(2))
    stored, moves = values(rounding.cast(x, fmt)), values(step) != 0
    lost = moves & (values(rounding.cast(stored + values(step), fmt)) == stored)
    assert trial.call(mxp.lost_updates, trial.put(x), trial.put(step), fmt) == lost.sum() / max(moves.sum(), 1)
    error = abs(float(mxp.sum(x, accumulator=fmt)) - math.fsum(values(x).flat))
    assert not error > trial.call(mxp.sum_error_bound, trial.put(x), fmt)


def transfers(trial):
    x = trial.values(trial.shape())
    assert_same_bits(trial.call(mxp.to_host, trial.put(x)), x)
    assert_same_bits(trial.get(trial.call(mxp.asarray, x, like=trial.put(x))), x)


PROPERTIES = [cast, round_to, ulp, amax, quantize, quantize_with_transpose, delayed_scaling, long_sums, cumsum]
PROPERTIES += [softmaxes, norms, losses, elementwise, optimizer, gradients, diagnosis, transfers]


@pytest.mark.parametrize("batch", [pytest.param(i, marks=[pytest.mark.full] * (i > 0)) for i in range(4)])
@pytest.mark.parametrize("check", PROPERTIES, ids=lambda check: check.__name__)
def test_results_match_the_reference_and_stay_in_bounds(processor, rng, check, batch):
    for each in rng.spawn(batch + 1)[batch].spawn(8 if processor.on_gpu else 100):
        check(Trial(each, processor))


def test_checkpoints_keep_any_view(processor, rng, tmp_path):
    for each in rng.spawn(20):
        trial = Trial(each, processor)
        x = trial.values(trial.shape())
        trial.call(mxp.save, tmp_path / "x", {"x": trial.put(x)})
        assert_same_bits(mxp.load(tmp_path / "x")["x"], x)
