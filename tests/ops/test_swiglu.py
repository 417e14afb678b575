"""SwiGLU and its gradients against NumPy in float64, and the quantiser that computes them as it loads."""

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from reference.rounding import FORMATS, every_code, gap, values
from support.checks import BF16, assert_same_bits, assert_values, misaligned, normal, poison, views_for


def exact(dy, gate, up):
    """The output, dgate and dup, each with the magnitude that docs/guide/fp32-ops.md bounds its error by."""
    dy, gate, up = map(values, (dy, gate, up))
    sigmoid = 1 / (1 + np.exp(-gate))
    y, dup = gate * sigmoid * up, gate * sigmoid * dy
    dgate = dy * up * sigmoid * (1 + gate * (1 - sigmoid))
    return [(y, abs(y)), (dgate, abs(dy * up) * sigmoid * (1 + abs(gate))), (dup, abs(dup))]


def results(dy, gate, up, **options):
    return [mxp.swiglu(gate, up, **options), *mxp.swiglu_backward(dy, gate, up, **options)]


def inputs(rng, shape, fmt="bf16"):
    return [normal(rng, shape, fmt) for _ in range(3)]


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "fp32"])
def test_every_gate_is_within_the_bound(kernels, rng, fmt):
    gate = np.float32(rng.uniform(-87, 100, 30_001)) if fmt == "fp32" else every_code(fmt)
    gate = gate[(values(gate) >= -87) & (values(gate) < 2000)]
    dy, up = inputs(rng, gate.shape, fmt)[:2]
    for actual, (wanted, size) in zip(results(*map(kernels.put, (dy, gate, up))), exact(dy, gate, up), strict=True):
        allowed = np.maximum(np.maximum(gap(wanted, FORMATS[fmt]), 2.0**-19 * size), 2.0**-125)
        assert (abs(values(kernels.get(actual)) - wanted) <= allowed).all()


@pytest.mark.parametrize("fmt", ["bf16", "fp32"])
def test_extreme_gates(kernels, fmt):
    gate = mxp.cast([-3e38, -200, 0, 2.0**100, np.inf, -np.inf, np.nan], fmt)
    y, dgate, dup = map(kernels.get, results(*map(kernels.put, (np.ones_like(gate), gate, np.full_like(gate, 2)))))
    assert_values(y, [-0.0, -0.0, 0, 2.0**101, np.inf, np.nan, np.nan])
    assert_values(abs(dgate), [0, 0, 1, 2, np.nan, np.nan, np.nan])
    assert_values(dup, [-0.0, -0.0, 0, 2.0**100, np.inf, np.nan, np.nan])


def test_each_array_has_its_own_dtype(library, rng):
    dy, gate, up = (normal(rng, (5, 13), fmt) for fmt in ("e4m3", "bf16", "fp16"))
    wide = [library.get(each) for each in results(*(library.put(np.float32(x)) for x in (dy, gate, up)))]
    with mxp.autocast("fp16"):
        for options, dtypes in [({}, (BF16, BF16, np.float16)), ({"out_dtype": "fp64"}, [np.float64] * 3)]:
            actual = results(*map(library.put, (dy, gate, up)), **options)
            for each, wanted, dtype in zip(actual, wide, dtypes, strict=True):
                assert_same_bits(library.get(each), wanted.astype(dtype))


def test_a_view_gives_the_result_of_its_copy(processor, rng):
    arrays = [processor.put(each) for each in inputs(rng, (14, 40))]
    for view in views_for(processor):
        copies = [processor.put(processor.get(view(each))) for each in arrays]
        for pair in zip(results(*map(view, arrays)), results(*copies), strict=True):
            assert_same_bits(*map(processor.get, pair))


@pytest.mark.parametrize(("start", "step"), [(8, 1), (3, 2)])
def test_out_may_be_any_view_and_nothing_else_is_written(processor, rng, start, step):
    dy, gate, up = map(processor.put, inputs(rng, (65,)))
    wanted, place = poison((3, 200), BF16), slice(start, start + step * 65, step)
    buffer = processor.put(wanted)
    y, dgate, dup = (buffer[i, place] for i in range(3))
    assert mxp.swiglu(gate, up, out=y) is y
    assert list(map(id, mxp.swiglu_backward(dy, gate, up, out=(dgate, dup)))) == [id(dgate), id(dup)]
    wanted[:, place] = [processor.get(each) for each in results(dy, gate, up)]
    assert_same_bits(processor.get(buffer), wanted)


@pytest.mark.parametrize("fmt", ["bf16", "fp32"])
def test_cpu_results_depend_on_neither_threads_nor_instruction_set(cpu_isa, rng, fmt):
    arrays, before = inputs(rng, (200_003,), fmt), mxp.get_num_threads()
    try:
        mxp.set_num_threads(3)
        threaded = results(*map(misaligned, arrays))
        mxp.set_num_threads(1)
        _native.set_cpu_isa(_native.cpu_isas()[0])
        for pair in zip(threaded, results(*arrays), strict=True):
            assert_same_bits(*pair)
    finally:
        mxp.set_num_threads(before)


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("shape", [(256, 128), (131, 525), (130, 136), (1, 3), (0, 8), (8, 0)])
def test_the_fused_quantiser_has_the_bits_of_the_separate_calls(kernels, rng, shape, fmt):
    arrays = inputs(rng, shape, fmt)
    if shape[0] > 100:
        arrays[1][5, 7], arrays[2][129, 100] = np.nan, np.inf
    dy, gate, up = map(kernels.put, arrays)
    actual = _native.quantize_swiglu(gate, up, None) + _native.quantize_swiglu(gate, up, dy)
    operands = [q for each in results(dy, gate, up) for q in mxp.quantize_with_transpose(each, block=(1, 128))]
    for codes, scales, wanted in zip(actual[::2], actual[1::2], operands, strict=True):
        np.testing.assert_array_equal(kernels.get(codes), kernels.get(wanted.data).view(np.uint8))
        assert_same_bits(kernels.get(scales), kernels.get(wanted.scale))


X = np.ones((3, 4), np.float32)
BAD = [
    (lambda out: mxp.swiglu(X, X[0], out=out), ValueError, r"swiglu: up has shape \(4,\); pass .* like gate"),
    (lambda out: mxp.swiglu(X, X.astype(int), out=out), TypeError, "up has dtype int64"),
    (lambda out: mxp.swiglu(X, out, out=out), ValueError, "out overlaps up"),
    (lambda out: mxp.swiglu_backward(X.T, X, X, out=(out, X + 1)), ValueError, "dy has shape"),
    (lambda out: mxp.swiglu_backward(X, X, X, out=out), (TypeError, ValueError), "pass a pair of arrays"),
    (lambda out: mxp.swiglu_backward(X, X, X, out=(out, out)), ValueError, r"out\[1\] overlaps out\[0\]"),
    (lambda out: mxp.swiglu_backward(X, X, X, out=(out, X[0] + 1)), ValueError, r"out\[1\] has shape \(4,\)"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_input_is_refused_before_anything_is_written(call, error, message):
    out = np.full((3, 4), 7, np.float32)
    with pytest.raises(error, match=message):
        call(out)
    assert (out == 7).all()
