"""analyze, against counts of what the reference cast really gives."""

import math
import sys
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

import mixprec as mxp
from reference import any_format, block_formats, rounding, scaling
from reference.rounding import DTYPES, FORMATS, values
from support.checks import misaligned, normal, views_for

SOURCES = ["fp64", "fp32", "bf16", "fp16", "e4m3", "e5m2"]
FRACTIONS = ("zeros", "flushed", "subnormal", "overflowed", "nonfinite")


@np.errstate(all="ignore")
def scaled(x, scale):
    return x * scale if x.dtype == np.float64 else x.astype(np.float32) * np.float32(scale)


def counted(x, fmt, scale=1.0):
    if isinstance(fmt, str):
        cast, least_normal = values(rounding.cast(scaled(x, scale), fmt)), 2.0 ** FORMATS[fmt].min_exponent
    else:
        info = any_format.describe(fmt.exponent_bits, fmt.mantissa_bits, fmt.has_infinity)
        cast, least_normal = any_format.round_to(scaled(x, scale), info), info.smallest_normal
    x, cast = values(x), np.abs(cast)
    finite = np.isfinite(x)
    found = x == 0, (x != 0) & (cast == 0), (cast > 0) & (cast < least_normal), finite & ~np.isfinite(cast), ~finite
    return {name: int(each.sum()) for name, each in zip(FRACTIONS, found, strict=True)}


def check(report, x, fmt, scale=1.0):
    assert {name: getattr(report, name) for name in FRACTIONS} == {
        name: count / x.size for name, count in counted(x, fmt, scale).items()
    }
    sizes = np.abs(values(x)).ravel()
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    assert (report.size, report.amin, report.amax) == (x.size, sizes.min(), sizes.max())
    assert list(report.histogram.items()) == sorted(Counter((np.frexp(sizes)[1] - 1).tolist()).items())


@np.errstate(all="ignore")
def around_the_limits(rng, source, fmt, scale=1.0):
    """Random bit patterns, the special values, and the neighbours of each value where a cast's outcome changes."""
    dtype, info = np.dtype(DTYPES[source]), mxp.finfo(fmt)
    word, step = f"u{dtype.itemsize}", info.smallest_subnormal
    top = info.max + 2.0 ** (math.floor(math.log2(info.max)) - info.precision)
    limits = np.array([step / 2, info.smallest_normal - step / 2, top]) / scale
    # A float32 product that is subnormal is rounded first, which moves the limits by half of its step.
    limits = np.concatenate([limits + nudge / scale for nudge in (0, -(2.0**-150), 2.0**-150)])
    near = (limits.astype(dtype).view(word)[:, None] + np.arange(-3, 4).astype(word)).view(dtype)
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan]).astype(dtype)
    random = np.frombuffer(rng.bytes(500 * dtype.itemsize), dtype)
    least = np.array([1, 2, 3], word).view(dtype)
    return rng.permutation(np.concatenate([near.ravel(), -near.ravel(), special, random, least]))


@pytest.mark.parametrize("source", SOURCES)
def test_the_fractions_are_those_of_a_real_cast(kernels, rng, source):
    for fmt in [*FORMATS, mxp.Format(2, 1), mxp.Format(4, 3), mxp.Format(7, 23, has_infinity=False)]:
        for scale in (1.0, 2.0**16, 0.3, 2.0**-149, 3e38, float(2 ** rng.uniform(-30, 30))):
            x = around_the_limits(rng, source, fmt, scale)
            check(mxp.analyze(kernels.put(x), fmt, scale=scale), x, fmt, scale)


@pytest.mark.parametrize("source", SOURCES)
def test_long_arrays(kernels, rng, source):
    """On the CPU, long arrays of narrow values are counted another way."""
    size = 70_001 if kernels.on_gpu else 600_011
    x = np.frombuffer(rng.bytes(size * np.dtype(DTYPES[source]).itemsize), DTYPES[source])
    check(mxp.analyze(kernels.put(x)[1:], "e4m3", scale=1.7), x[1:], "e4m3", 1.7)
    check(mxp.analyze(kernels.put(x), "fp16"), x, "fp16")


@pytest.mark.parametrize("source", ["fp64", "fp32", "bf16"])
@pytest.mark.parametrize("fmt", ["fp32", "bf16", "fp16", "e4m3", "e5m2"])
def test_the_safe_scales_never_overflow_and_flush_least(processor, rng, source, fmt):
    powers = 2.0 ** np.arange(-126, 128)
    edges = around_the_limits(rng, source, fmt)
    with np.errstate(all="ignore"):
        finite = edges[np.isfinite(edges)]
    pairs = [finite[i : i + 2] for i in range(0, 12, 2)]
    for x in (edges, finite, *pairs, normal(rng, 50, source, spread=2)):
        counts = [counted(x, fmt, scale) for scale in powers.tolist()]
        safe = {
            p: each["flushed"]
            for p, each in zip(powers, counts, strict=True)
            if not each["overflowed"] + each["nonfinite"]
        }
        expected = tuple(power for power, flushed in safe.items() if flushed == min(safe.values()))
        assert mxp.analyze(processor.put(x), fmt, scale=3.0).safe_scales == expected


def test_many_small_values_do_not_outvote_a_large_one(processor):
    x = np.float32([1e-13] * 10_000 + [3])
    for given in (processor.put(x), {"small": processor.put(x[:-1]), "large": processor.put(x[-1:])}):
        report = mxp.analyze(given, "fp16")
        assert report.safe_scales[-1] == 2.0**14
        assert "none; 2^14 loses 100%" in str(report)


@pytest.mark.parametrize("x", [[1, math.nan], [1, -math.inf], [math.nan], [1e300]])
def test_no_scale_is_offered_where_none_gives_finite_values(processor, x):
    report = mxp.analyze({"fine": processor.put(np.ones(2)), "bad": processor.put(np.float64(x))}, "fp16")
    assert report.safe_scales == report.tensors["bad"].safe_scales == ()
    assert [line.split()[-1] for line in str(report).splitlines()[2:]] == ["none", "none", "2^15"]


def test_known_answers():
    report = mxp.analyze([4e-9, 2.0**-25, 65520, 70000, 1, 0, 2.0**-20, math.nan], "fp16")
    assert [getattr(report, name) * 8 for name in FRACTIONS] == [1, 2, 1, 2, 1]
    gradient = mxp.analyze(np.float32([4e-9, 2]), "fp16", scale=2.0**16)
    assert (gradient.flushed, gradient.overflowed) == (0, 0.5)
    assert (gradient.safe_scales[0], gradient.safe_scales[-1]) == (2.0**3, 2.0**14)
    assert (gradient.format, gradient.scale, gradient.tensors) == (mxp.finfo("fp16"), 2.0**16, {})


def test_any_view(library, rng):
    x = normal(rng, (37, 50), "bf16", spread=20)
    for view in views_for(library):
        check(mxp.analyze(view(library.put(x)), "e5m2"), view(x), "e5m2")


def test_host_oddities(rng):
    x = normal(rng, (9, 31), spread=30)
    for each in (misaligned(x), x.astype(">f4"), np.broadcast_to(x[0], x.shape), x[0, 0]):
        check(mxp.analyze(each, "fp16"), np.asarray(each), "fp16")


def test_a_dict_is_reported_whole_and_in_parts(library, rng):
    parts = {"a": normal(rng, (20, 9), "bf16", 30), ("b", 1): normal(rng, 700, "fp32", 9), "c": normal(rng, 5, "fp16")}
    given = {**{key: library.put(x) for key, x in parts.items()}, "frozen": None, "empty": library.put(np.zeros(0))}
    whole = np.concatenate([x.astype(np.float32).ravel() for x in parts.values()])
    report = mxp.analyze(given, "fp16", scale=8)
    check(report, whole, "fp16", 8)
    assert report.safe_scales == mxp.analyze(whole, "fp16").safe_scales
    assert list(report.tensors) == [*parts, "empty"]
    for key, x in parts.items():
        check(report.tensors[key], x, "fp16", 8)
    for many in (list(given.values()), given.values(), iter(given.values())):
        assert list(mxp.analyze(many, "fp16").tensors) == [0, 1, 2, 4]


@pytest.mark.parametrize("x", [np.zeros((0, 3)), np.zeros(5, np.float32), np.full(2, np.nan)])
def test_nothing_to_lose(processor, x):
    report = mxp.analyze(processor.put(x), "e4m3")
    assert (report.flushed, report.overflowed, report.amin, report.amax, report.histogram) == (0, 0, 0, 0, {})
    assert (len(report.safe_scales), str(report).split()[-1]) == ((0, "none") if report.nonfinite else (254, "any"))


def test_a_model_its_named_parameters_and_its_state_dict(library):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model[0].weight.data[0, 0] = 1e5
    named = {name: parameter.detach().numpy() for name, parameter in model.named_parameters()}
    whole = np.concatenate([x.ravel() for x in named.values()])
    spread = {**model.state_dict(), "0.weight": library.put(named["0.weight"]), "step": 3, "mask": np.ones(2, bool)}
    for given in (model, model.named_parameters(), list(model.named_parameters()), named.items()):
        report = mxp.analyze(given, "fp16")
        assert list(report.tensors) == list(named)
        check(report, whole, "fp16")
    for given in (model.state_dict(), spread):
        report = mxp.analyze(given, "fp16")
        assert list(report.tensors) == [*named, "1.running_mean", "1.running_var"]
        check(report, np.concatenate([whole, np.float32([0] * 4 + [1] * 4)]), "fp16")
    # In bf16, 1e-4 is lost on a magnitude of 2^-5 or more.
    lost = (np.abs(whole.astype(ml_dtypes.bfloat16).astype(np.float32)) >= 2.0**-5).sum()
    assert mxp.lost_updates(model, 1e-4, "bf16") == lost / 28
    assert mxp.lost_updates(spread, 1e-4, "bf16") == (lost + 4) / 36


def test_an_array_near_overflow_ranks_above_harmless_losses():
    tensors = {
        "healthy": [1.0],
        "subnormal": [2.0**-15],
        "rarely flushed": [1e-9] + [1.0] * 999,
        "near": [1.0, 60_000.0],
        "flushed": [1e-9],
        "overflowed": [1e5] + [1.0] * 999,
    }
    for scale in (1, 2.0**10):
        report = mxp.analyze({name: np.array(x) / scale for name, x in tensors.items()}, "fp16", scale=scale)
        assert [line.split("  ")[0] for line in str(report).splitlines()[3:]] == list(tensors)[::-1]


def test_the_table():
    report = mxp.analyze({"<b>\x1b[2J": [1e-9, 1e9], **{f"layer{i}": [1.0, 2.0**-15] for i in range(12)}}, "fp16")
    title, head, whole, worst, second, *_, last = lines = str(report).splitlines()
    assert (title, len(lines), last) == ("Cast to fp16 at scale 1", 14, "and 3 more, none worse, in .tensors")
    assert head.split()[3:6] == ["flushed", "subnormal", "overflowed"]
    assert whole.split()[:8] == ["all", "26", "1e-09", "1e+09", "3.85%", "46.2%", "3.85%", "0"]
    assert worst.startswith(r"<b>\x1b[2J") and worst.endswith("loses 50%")
    assert second.endswith("2^-9 to 2^15")
    assert r"<td>&lt;b&gt;\x1b[2J</td>" in report._repr_html_()


def test_the_plot_shades_what_is_lost():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes = mxp.analyze([2.0**-30, 1.5, 1.75, 1e6], "fp16", scale=4).plot(figure.subplots())
    (flushed, subnormal, overflowed), (bars,) = axes.patches[:3], axes.containers
    assert [(bar.get_x(), bar.get_height()) for bar in bars] == [(-28, 25), (2, 50), (21, 25)]
    edges = [flushed.get_x() + flushed.get_width(), subnormal.get_x() + subnormal.get_width(), overflowed.get_x()]
    assert edges == pytest.approx([-25, -14, 16], abs=0.01)
    assert [text.get_text() for text in axes.get_legend().texts] == ["flushed 25%", "subnormal 0", "overflowed 25%"]


def test_the_plot_makes_its_own_figure(tmp_path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    for x, fmt in (([0.0], "e4m3"), ([1.0], "fp32"), ([1e300], "e5m2")):
        axes = mxp.analyze(x, fmt).plot()
        axes.figure.savefig(tmp_path / "plot.png")
        assert pyplot.gcf() is axes.figure
        pyplot.close(axes.figure)


def test_the_plot_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"pip install 'mixprec\[plot\]'"):
        mxp.analyze([1.0], "fp16").plot()


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ({}, {}, ValueError, "holds no arrays"),
        ([None], {}, ValueError, "holds no arrays"),
        (None, {}, TypeError, "x has type NoneType"),
        ({"steps": np.arange(3)}, {}, ValueError, "holds no arrays of floats"),
        (np.arange(3), {}, TypeError, "x has dtype int64"),
        ([("w", np.ones(1)), ("w", np.ones(1))], {}, ValueError, "has the name 'w' twice"),
        ("text", {}, TypeError, "x has type str"),
        (1.0, {"scale": 0}, ValueError, "scale is 0"),
        (1.0, {"scale": -1}, ValueError, "scale is -1"),
        (1.0, {"scale": math.inf}, ValueError, "scale is inf"),
        (1.0, {"scale": "2"}, TypeError, "scale is '2'"),
        (1.0, {"fmt": "fp4"}, ValueError, "fmt is 'fp4'"),
    ],
)
def test_bad_input(x, options, error, message):
    with pytest.raises(error, match=f"^analyze: .*{message}"):
        mxp.analyze(x, **{"fmt": "fp16", **options})


def test_flush_to_zero_changes_nothing():
    torch = pytest.importorskip("torch")
    x = np.float32([1e-45, 3e-41, 1e-39, 1e-38, 1])
    expected = counted(x, "bf16", 1.25), float(x[0])
    torch.set_flush_denormal(True)
    try:
        report = mxp.analyze(x, "bf16", scale=1.25)
    finally:
        torch.set_flush_denormal(False)
    assert ({name: getattr(report, name) * 5 for name in FRACTIONS}, report.amin) == expected


@pytest.mark.parametrize(
    ("fmt", "block"), [("mxfp8", None), ("mxfp4", None), ("nvfp4", (16, 16)), ("int4", None), ("e4m3", (1, 128))]
)
def test_a_quantisation_is_judged_by_its_round_trip(library, rng, fmt, block):
    arrays = {"w": normal(rng, (20, 150), "bf16", spread=9), "b": normal(rng, 70, spread=9)}
    arrays["w"][0, :9] = 0
    report = mxp.analyze({name: library.put(x) for name, x in arrays.items()}, fmt, block=block)
    misses = sizes = 0
    for name, x in arrays.items():
        x, each = np.atleast_2d(x).astype(np.float64), report.tensors[name]
        if fmt == "e4m3":
            data, scale = scaling.quantize(x, fmt, block)
            back = scaling.dequantize(data, scale, block)
        else:
            parts = block_formats.quantize(x, fmt, block)
            data, back = parts.data, block_formats.dequantize(parts, fmt, x.shape, block)
        if fmt.endswith("fp4"):
            is_subnormal = block_formats.unpack(data, x.shape[1]) % 8 == 1
        else:
            is_subnormal = np.isin(data.view(np.uint8) % 128, range(1, 8)) & (fmt != "int4")
        assert (each.flushed, each.subnormal) == (np.mean((back == 0) & (x != 0)), is_subnormal.mean())
        assert each.relative_error == pytest.approx(np.linalg.norm(back - x) / np.linalg.norm(x), rel=1e-5)
        misses, sizes = misses + np.sum((back - x) ** 2), sizes + np.sum(x**2)
    assert report.relative_error == pytest.approx(np.sqrt(misses / sizes), rel=1e-5)
    assert (report.scheme, report.safe_scales) == (fmt, ())
    assert repr(report).startswith(f"Quantised to {fmt} in blocks of {report.block}")
    assert repr(report).splitlines()[1].endswith("error")


def test_a_nan_spoils_its_block_in_a_quantisation():
    x = np.ones(64, np.float32)
    x[:3], x[40] = (np.nan, 0, 0), 1e-9
    report = mxp.analyze(x, "mxfp4")
    assert [64 * each for each in (report.nonfinite, report.overflowed, report.flushed)] == [1, 31, 1]
    assert np.isnan(report.relative_error)
    assert mxp.analyze(x, "fp16").relative_error is None
    for fmt, options, message in [
        ("int8", {"scale": 2}, "chooses its own scales"),
        ("bf16", {"block": (1, 32)}, "fmt is 'bf16'"),
        ("mxfp4", {"block": (1, 8)}, "analyze: block is"),
    ]:
        with pytest.raises(ValueError, match=message):
            mxp.analyze(x, fmt, **options)


def test_a_quantisation_of_parameters_that_need_gradients():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(64, 8)
    assert 0 < mxp.analyze(layer, "int8").relative_error < 0.01
