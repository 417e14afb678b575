import copy
import pickle

import numpy as np
import pytest

import mixprec as mxp
from reference import philox
from reference.rounding import FORMATS, cast, values
from support import backends
from support.checks import BF16, ROUNDINGS, assert_same_bits, assert_values, normal, views_for


def multiplier(backend, scaling, amax, update=True):
    q = scaling.quantize(backend.put(np.float32([amax / 2, -amax])), **backend.options)
    if update:
        scaling.update()
    return pytest.approx(1 / backend.get(q.scale), rel=1e-6, nan_ok=True)


def history_of(scaling):
    return scaling.state_dict()["amax_history"].tolist()


def test_the_multipliers_follow_the_history(backend):
    scaling = mxp.DelayedScaling(history=2)
    assert [multiplier(backend, scaling, amax) for amax in (1, 4, 2, 1, 9)] == [448, 448, 112, 112, 224]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("source", ["fp64", "fp32", "bf16", "fp16"])
@pytest.mark.parametrize("transposes", [False, True])
def test_steps_give_the_bits_of_the_formula(kernels, rng, transposes, source, rounding):
    for fmt, margin, shape in (("e4m3", 0, (136, 520)), ("e5m2", 2, (2, 33, 131))):
        scaling, amaxes = mxp.DelayedScaling(fmt, history=2, margin=margin), []
        options = {"rounding": rounding, "rng": mxp.Generator(1) if rounding == "stochastic" else None}
        for step, size in enumerate([1, 64, 0.25, 1]):
            x = (normal(rng, shape) * size).astype(normal(rng, 1, source).dtype)
            amaxes.append(np.abs(x.astype(np.float32)).max())
            m = np.float32(FORMATS[fmt].max / 2**margin) / max(amaxes[:-1][-2:] or amaxes)
            codes = cast(x.astype(np.float32) * m, fmt, rounding, True, philox.random_bits(shape, 1, call=step))
            x = kernels.put(x)
            results = scaling.quantize_with_transpose(x, **options) if transposes else [scaling.quantize(x, **options)]
            scaling.update()
            for q, expected in zip(results, (codes, codes.mT), strict=False):
                assert_same_bits(kernels.get(q.data), expected)
                assert kernels.get(q.scale) == 1 / m
        assert history_of(scaling) == amaxes[-2:]


def test_a_tensor_is_measured_until_the_history_holds_a_positive_amax(backend):
    scaling = mxp.DelayedScaling(history=2)
    assert [multiplier(backend, scaling, amax, update=False) for amax in (8, 2)] == [56, 224]
    scaling.update()
    assert [multiplier(backend, scaling, amax) for amax in (0, 0, 0, 4, 1)] == [56, 56, 1, 112, 112]


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_finite_values_saturate_and_others_stay_visible(kernels, rounding, fmt, special):
    scaling, x = mxp.DelayedScaling(fmt, history=3, power_of_two=True), np.float32([[0.5, 3e38, -9, special, -0.0]])
    assert np.isnan(kernels.get(scaling.quantize(kernels.put(x)).dequantize())).all()
    scaling.update()
    assert history_of(scaling) == [0, 0, 0]

    multiplier(kernels, scaling, 1.75)
    for dtype in (np.float32, BF16):
        y = kernels.put(x.astype(dtype))
        for q in [scaling.quantize(y, rounding=rounding), *scaling.quantize_with_transpose(y, rounding=rounding)]:
            assert_values(kernels.get(q.dequantize()).ravel(), [0.5, 1.75, -1.75, np.nan, -0.0])
    assert not np.isfinite(scaling.state_dict()["amax"])
    scaling.update()
    assert history_of(scaling) == [0, 0, 1.75]


def test_a_step_with_no_cast_leaves_the_history(backend):
    scaling = mxp.DelayedScaling(history=1)
    scaling.update()
    multiplier(backend, scaling, 4)
    scaling.update()
    assert history_of(scaling) == [4]


def test_a_long_history_forgets_at_its_end(processor):
    scaling = mxp.DelayedScaling(history=700)
    ring = np.ones(700, np.float32)
    ring[[1, 600]] = 8, 4
    scaling.load_state_dict({**scaling.state_dict(), "amax_history": ring})
    assert [multiplier(processor, scaling, 2) for _ in range(3)] == [56, 56, 112]


def test_each_result_has_its_own_scale(library):
    scaling = mxp.DelayedScaling(history=1)
    first = scaling.quantize(library.put(np.float32([1])))
    for amax in (2, 4):
        multiplier(library, scaling, amax)
    assert_values(library.get(first.dequantize()), 1)


@pytest.mark.parametrize("amax", [2.0**-149, 3e38])
def test_finite_input_gives_a_finite_scale(kernels, amax):
    for power_of_two in (False, True):
        q = mxp.DelayedScaling(margin=20, power_of_two=power_of_two).quantize(kernels.put(np.float32([amax])))
        assert 0 < kernels.get(q.scale) < np.inf
        assert np.isfinite(kernels.get(q.dequantize())).all()


def test_views_and_empty_arrays(backend, rng):
    x = normal(rng, (37, 70))
    for view in [*views_for(backend), lambda x: x[:0]]:
        scaling = mxp.DelayedScaling(history=1)
        q, turned = scaling.quantize_with_transpose(view(backend.put(x)), **backend.options)
        assert_same_bits(backend.get(turned.data), mxp.quantize(view(x).T).data)
        assert scaling.quantize(view(backend.put(x)), out=q, **backend.options) is q
        assert_same_bits(backend.get(q.data), mxp.quantize(view(x)).data)
        assert scaling.state_dict()["amax"] == np.abs(view(x)).max(initial=0)


@pytest.mark.parametrize("mid_step", [False, True])
@pytest.mark.parametrize("later", backends.PROCESSORS)
def test_a_resumed_run_equals_an_unbroken_one(backend, later, mid_step):
    scaling, later = mxp.DelayedScaling(history=2), later()
    multiplier(backend, scaling, 1)
    multiplier(backend, scaling, 4, update=not mid_step)
    loaded = mxp.DelayedScaling(history=2)
    loaded.load_state_dict(scaling.state_dict())
    for resumed in (loaded, copy.deepcopy(scaling), pickle.loads(pickle.dumps(scaling)), scaling):
        resumed.update()
        for amax, m in [(2, 112), (1, 112), (1, 224)]:
            q = resumed.quantize(later.put(np.float32([amax, 0.3])))
            resumed.update()
            assert_same_bits(later.get(q.data), cast(np.float32([amax, 0.3]) * np.float32(m), "e4m3"))
            assert values(later.get(q.scale)) == np.float32(1) / np.float32(m)


@pytest.mark.parametrize("amax", [None, 5.0, np.nan])
def test_the_state_goes_through_a_file(library, tmp_path, amax):
    pytest.importorskip("safetensors")
    scaling, resumed = mxp.DelayedScaling("e5m2", history=3), mxp.DelayedScaling("e5m2", history=3)
    multiplier(library, scaling, 3.3)
    if amax is not None:
        multiplier(library, scaling, amax, update=False)
    mxp.save(tmp_path / "state", {"x": scaling.state_dict()})
    resumed.load_state_dict(mxp.load(tmp_path / "state", like=library.put(np.zeros(1)))["x"])
    np.testing.assert_equal(resumed.state_dict(), scaling.state_dict())
    np.testing.assert_equal(resumed.state_dict()["amax"], amax)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fmt": "e5m2"}, "state has fmt='e5m2' but this object has 'e4m3'"),
        ({"margin": 1}, "state has margin=1"),
        ({"amax_history": np.zeros(3, np.float32)}, r"is float32 of shape \(3,\), not float32 of shape \(2,\)"),
        ({"amax_history": np.zeros(2, BF16)}, "is bfloat16"),
        ({"amax_history": np.float32([1, np.inf])}, "negative or non-finite"),
        ({"amax": -1.0}, r"state\['amax'\] is -1.0"),
        ({"scale": 1}, "state has the keys"),
    ],
)
def test_a_wrong_state_changes_nothing(change, message):
    scaling = mxp.DelayedScaling(history=2)
    state = scaling.state_dict()
    multiplier(backends.NumPy(), scaling, 3)
    with pytest.raises(ValueError, match=message):
        scaling.load_state_dict({**state, **change})
    assert history_of(scaling) == [0, 3]
