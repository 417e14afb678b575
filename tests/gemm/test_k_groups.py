"""grouped_matmul with groups that cut the summed axis, and the quantiser whose blocks restart at each group."""

import dataclasses
import itertools
import pickle

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from reference import scaling
from support.checks import (
    BF16,
    assert_same_bits,
    assert_values,
    bits,
    decoded,
    integers,
    normal,
    poison,
    uneven,
    views_for,
)

# Rows, and each group's end.
GROUPS = {
    "ragged": (430, [0, 1, 1, 130, 137, 420, 420]),
    "full": (256, [128, 256]),
    "many": (70, sorted(list(range(0, 70, 2)) * 2)),
    "all-empty": (5, [0, 0]),
    "none": (5, []),
    "one-row": (1, [0, 1]),
    "no-rows": (0, [0, 0]),
}
TILES, ROWS = (1, 128), (1, -1)


def runs(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def by_groups(a, b, ends):
    """a.T @ b for each group of rows, in float64."""
    products = [decoded(a[rows]).T @ decoded(b[rows]) for rows in runs(ends)]
    return np.array(products).reshape(len(ends), a.shape[1], b.shape[1])


def transposed(x, offsets, block=TILES, fmt="e4m3", **options):
    return mxp.quantize_with_transpose(x, fmt, block=block, offsets=offsets, **options)[1]


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("blas", [False, True])
def test_each_group_is_summed_by_itself(processor, rng, groups, blas):
    (m, ends), options = GROUPS[groups], {} if blas else processor.tensor_cores
    if blas and processor.on_gpu:
        options = {"compute": "tf32"}
    dy, x = integers(rng, (m, 24), "bf16"), integers(rng, (m, 40), "bf16")
    left, right, offsets = processor.put(dy), processor.put(x), processor.put(np.int32(ends))
    blocks = [transposed(each, offsets, power_of_two=True) for each in (left, right)]
    for a, b in [(left.T, right), (blocks[0], right), *[(blocks[0], blocks[1].T)] * ("compute" not in options)]:
        out = processor.put(poison((len(ends), 24, 40), np.float32))
        assert mxp.grouped_matmul(a, b, offsets, out=out, **options) is out
        np.testing.assert_array_equal(processor.get(out), by_groups(dy, x, ends))


def test_every_library_takes_listed_offsets(backend, rng):
    dy, x, ends = integers(rng, (150, 9), "fp16"), integers(rng, (150, 17), "fp16"), [3, 140]
    a, b = (transposed(backend.put(each), ends, power_of_two=True, **backend.options) for each in (dy, x))
    assert (a.shape, a.block, b.T.shape, b.T.block) == ((9, 150), TILES, (150, 17), (128, 1))
    assert backend.get(a.offsets).tolist() == ends
    for pair in [(a, b.T), (backend.put(dy).T, backend.put(x))]:
        result = mxp.grouped_matmul(*pair, ends, out_dtype="fp32", **backend.options)
        np.testing.assert_array_equal(backend.get(result), by_groups(dy, x, ends))


# Each operand's format, and its block along the summed axis.
KINDS = {
    "bf16": [("bf16", None)] * 2,
    "fp32": [("fp32", None)] * 2,
    "tiles by fp32": [("e4m3", TILES), ("fp32", None)],
    "blockwise": [("e4m3", TILES)] * 2,
    "rowwise": [("e4m3", ROWS)] * 2,
    "tiles by rows": [("e5m2", TILES), ("e4m3", ROWS)],
    "rows by bf16": [("e4m3", ROWS), ("bf16", None)],
    "narrow blocks": [("e4m3", (1, 32))] * 2,
    "mxfp8 by mxfp4": [("mxfp8", (1, 32)), ("mxfp4", (1, 32))],
    "fp16 by int4": [("fp16", None), ("int4", TILES)],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_group_has_the_bits_of_its_slices_quantised_by_themselves(processor, rng, kind):
    ends, (first, second) = [1, 8, 8, 281, 290], KINDS[kind]
    dy, x = (uneven(rng, (300, n), "fp32" if block else fmt) for n, (fmt, block) in ((24, first), (72, second)))

    def whole(values, fmt, block):
        return transposed(processor.put(values), ends, block, fmt) if block else processor.put(values).T

    def part(values, fmt, block):
        quantized = mxp.quantize(values.T, fmt, block=block) if block else values.T
        # By itself, a slice that fits in one narrow block would go to the fp8 tensor cores.
        return quantized.dequantize("bf16") if kind == "narrow blocks" else quantized

    a, b = whole(dy, *first), whole(x, *second).T
    result = processor.get(mxp.grouped_matmul(a, b, ends, out_dtype="fp32", **processor.tensor_cores))
    plain = processor.get(mxp.grouped_matmul(a, b, ends, out_dtype="fp32"))
    for group, rows in enumerate(runs(ends)):
        slices = part(dy[rows], *first), part(x[rows], *second).T
        assert_same_bits(result[group], mxp.matmul(*slices, out_dtype="fp32", emulate=processor.model))
    assert_values(result[2], 0)
    assert np.linalg.norm(plain - result) < 0.01 * np.linalg.norm(result)


@pytest.mark.parametrize(("fmt", "block"), [("e4m3", None), ("e5m2", ROWS), ("int4", TILES), ("nvfp4", None)], ids=str)
@pytest.mark.parametrize("blas", [False, True])
def test_a_plain_quantized_keeps_its_scales_in_every_group(processor, rng, fmt, block, blas):
    ends, options = [5, 5, 171, 200], {} if blas else processor.tensor_cores
    a, b = (mxp.quantize(normal(rng, (n, 203)), fmt, block=block) for n in (24, 17))
    result = mxp.grouped_matmul(*map(processor.put_operand, (a, b.T)), ends, out_dtype="fp32", **options)
    values = (each.dequantize("fp32" if fmt.startswith("e") else "bf16").T for each in (a, b))
    np.testing.assert_allclose(processor.get(result), by_groups(*values, ends), atol=0.15)


@pytest.mark.parametrize("fmt", ["bf16", "e4m3"])
def test_any_views_multiply_and_add_to_any_view(processor, rng, fmt):
    dy, x = integers(rng, (41, 41), fmt), integers(rng, (41, 41), fmt)
    thin = [lambda x: x[:, :1], lambda x: x[:, 8:16]]
    for index, view in enumerate(views_for(processor) + thin):
        (m, n), is_turned = view(x).shape, index % 2
        ends, before = [3, 3, m - 2], integers(rng, (3, n, n), "fp32")
        total = processor.put(before)
        operands = view(processor.put(dy)).T, view(processor.put(x)), processor.put(np.int64(ends).repeat(2))[::2]
        mxp.grouped_matmul(*operands, out=total.mT if is_turned else total, accumulate=True, **processor.tensor_cores)
        expected = by_groups(view(dy), view(x), ends)
        np.testing.assert_array_equal(processor.get(total), before + (expected.mT if is_turned else expected))


@pytest.mark.gpu
def test_fp8_groups_may_start_at_any_byte(rng):
    x, ends = integers(rng, (17 * 49, 16), "e4m3"), list(range(49, 18 * 49, 49))
    a = mxp.to_device(np.ascontiguousarray(x.T))
    result = mxp.grouped_matmul(a, a.T, ends, out_dtype="fp32")
    np.testing.assert_array_equal(mxp.to_host(result), by_groups(x, x, ends))


@pytest.mark.parametrize("block", [None, TILES, ROWS], ids=str)
def test_a_non_finite_neighbour_stays_in_its_group(processor, block):
    x, ends = np.ones((9, 16), BF16), [2, 3, 3, 7]
    x[2], x[7:] = np.nan, np.inf
    a = transposed(processor.put(x), ends, block, power_of_two=True) if block else processor.put(x).T
    result = mxp.grouped_matmul(a, a.T, ends, **processor.tensor_cores)
    assert_values(processor.get(result), np.array([2, np.nan, 0, 4])[:, None, None])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("given", "clamped"),
    [([-5, 70, 20, 2**31 - 1], [0, 70, 70, 150]), ([9, 2**32 + 1, *[0] * 33], [9] + [150] * 34)],
)
def test_offsets_on_a_gpu_are_clamped(rng, given, clamped):
    x = integers(rng, (150, 16), "bf16")
    offsets, on_gpu = mxp.to_device(np.array(given, np.int32 if max(given) < 2**31 else np.int64)), mxp.to_device(x)
    for a in (on_gpu.T, transposed(on_gpu, offsets, power_of_two=True), mxp.cast(on_gpu, "e4m3").T):
        result = mxp.grouped_matmul(a, a.T, offsets, out_dtype="fp32")
        np.testing.assert_array_equal(mxp.to_host(result), by_groups(x, x, clamped))


@pytest.mark.parametrize("block", [TILES, (1, 16), ROWS], ids=str)
@pytest.mark.parametrize(("source", "columns"), [("bf16", 136), ("fp32", 37)])
def test_blocks_restart_at_each_offset(kernels, rng, block, source, columns):
    (m, ends), x = GROUPS["ragged"], uneven(rng, (430, columns), source)
    x[133, 3] = np.inf
    direct, grouped = mxp.quantize_with_transpose(kernels.put(x), block=block, offsets=kernels.put(np.int64(ends)))
    for actual, expected in zip((direct.data, direct.scale), scaling.quantize(x, "e4m3", block), strict=True):
        assert_values(kernels.get(actual), expected)

    codes, values = kernels.get(grouped.padded.data).copy(), kernels.get(grouped.dequantize())
    assert codes.shape == (columns, 128 * (m // 128 + len(ends) + 1))
    for group, rows in enumerate(runs([*ends, m])):
        if length := rows.stop - rows.start:
            expected, scales = scaling.quantize(x[rows].T, "e4m3", block)
            place = codes[:, 128 * (rows.start // 128 + group) :][:, :length]
            assert_values(place, expected)
            assert_values(values[:, rows], np.float32(decoded(expected) * scaling.spread(scales, place.shape, block)))
            place[...] = 0
    assert not bits(codes).any()
    assert_values(kernels.get(grouped.T.dequantize()), values.T)


def test_an_element_has_the_same_noise_in_both_results(processor, rng):
    x = np.float32(rng.uniform(-400, 400, (140, 48)))
    options = {"block": TILES, "amax_floor": 448, "rounding": "stochastic"}
    direct, grouped = mxp.quantize_with_transpose(processor.put(x), offsets=[3, 135], rng=mxp.Generator(1), **options)
    expected = mxp.cast(x, "e4m3", rounding="stochastic", rng=mxp.Generator(1))
    assert_same_bits(processor.get(direct.data), expected)
    assert_values(processor.get(grouped.dequantize()).T, expected)


@pytest.mark.parametrize(("fmt", "block"), [("e4m3", TILES), ("e4m3", ROWS), ("mxfp4", None)], ids=str)
def test_an_earlier_result_takes_other_values_and_offsets(processor, rng, fmt, block):
    first, second = (processor.put(normal(rng, (150, 20))) for _ in range(2))
    ends = processor.put(np.int32([40, 141]))
    out = mxp.quantize_with_transpose(first, fmt, block=block, offsets=processor.put(np.int32([130, 131])))
    results = mxp.quantize_with_transpose(second, fmt, block=block, offsets=ends, out=out)
    fresh = mxp.quantize_with_transpose(second, fmt, block=block, offsets=ends)
    for result, target, expected in zip(results, out, fresh, strict=True):
        assert result is target
        assert_same_bits(processor.get(result.dequantize()), processor.get(expected.dequantize()))


def test_a_result_keeps_its_own_offsets_and_pickles(rng):
    x, ends = integers(rng, (150, 8), "fp32"), np.int32([40, 141])
    grouped = transposed(x, ends, power_of_two=True)
    ends[:] = 0
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(grouped)).dequantize(), x.T)


def test_the_quantiser_is_one_launch_for_all_groups(processor, rng):
    x, before = processor.put(normal(rng, (150, 8))), _native.launch_counts()
    transposed(x, [3, 70, 149])
    added = {name: count - before[name] for name, count in _native.launch_counts().items() if count > before[name]}
    assert added == {"quantize_with_transpose": 1}


X, ENDS = np.ones((200, 8), np.float32), [3, 150]
G, Q = transposed(X, ENDS), mxp.quantize(X.T, block=TILES)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mxp.grouped_matmul(Q, G.T, ENDS), ValueError, r"blocks of a .* do not restart .*\(offsets=\)"),
        (lambda: mxp.grouped_matmul(G, G.T, [3, 151]), ValueError, "a was quantized with other offsets"),
        (lambda: mxp.grouped_matmul(X.T, G.T, [3]), ValueError, "b was quantized with other offsets"),
        (lambda: mxp.grouped_matmul(G, G, ENDS), ValueError, r"pass \(P, M\) and \(M, N\)"),
        (lambda: mxp.grouped_matmul(G.T, X.T, [3, 5]), ValueError, "groups of a do not cut the summed axis; pass a.T"),
        (lambda: mxp.grouped_matmul(X.T, X, [3, 201]), ValueError, r"offsets\[1\] is 201, outside 3 to 200"),
        (lambda: mxp.grouped_matmul(X.T, X, [[3]]), ValueError, r"offsets has shape \(1, 1\)"),
        (lambda: mxp.grouped_matmul(X.T, X, ENDS, bias=X[0]), ValueError, "bias is given"),
        (lambda: mxp.grouped_matmul(X.T, X, ENDS, split_k=2), ValueError, "split_k is 2"),
        (lambda: mxp.grouped_matmul(G, X[None], [8]), TypeError, "a is a GroupedQuantized"),
        (lambda: mxp.matmul(X.T, G.T), TypeError, "b is a GroupedQuantized"),
        (lambda: mxp.to_host(G), TypeError, "dequantize"),
        (lambda: dataclasses.replace(G, shape=(8, 300)).dequantize(), ValueError, "parts of self do not fit"),
        (lambda: dataclasses.replace(G, block=None).dequantize(), ValueError, "parts of self do not fit"),
        (lambda: dataclasses.replace(G, padded=X).dequantize(), TypeError, "self.padded"),
        (lambda: transposed(X, [150, 3]), ValueError, r"offsets\[1\] is 3, outside 150 to 200"),
        (lambda: transposed(X, X[0]), TypeError, "offsets has dtype float32"),
        (lambda: transposed(X[None], ENDS), ValueError, "reshape x to two axes"),
        (lambda: transposed(X, ENDS, None), ValueError, "block is None"),
        (lambda: transposed(X, ENDS, (128, 128)), ValueError, r"block is \(128, 128\); pass a block of one row"),
        (lambda: transposed(X, ENDS, None, "int8"), ValueError, "64 or 128 columns"),
        (lambda: transposed(X, ENDS, None, "nvfp4"), ValueError, "scale for the whole tensor"),
        (lambda: transposed(X, ENDS, None, "mxfp8", rounding="stochastic"), ValueError, "round to nearest"),
        (lambda: transposed(X, ENDS, out=(Q, Q)), TypeError, r"out\[1\] .*GroupedQuantized"),
        (lambda: transposed(X, ENDS, ROWS, out=(Q, G)), ValueError, r"out\[1\] is GroupedQuantized"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
