"""grouped_matmul, on every back end."""

import itertools

import numpy as np
import pytest

import mixprec as mxp
from support.checks import BF16, assert_same_bits, assert_values, decoded, exactly_scaled, integers, normal, poison

# Rows, and each group's end.
GROUPS = {
    "ragged": (300, [0, 1, 1, 130, 137, 290, 290]),
    "full": (256, [128, 256]),
    "many": (100, sorted(list(range(0, 100, 3)) * 2)),
    "all-empty": (5, [0, 0]),
    "none": (5, []),
    "no-rows": (0, [0, 0]),
}


def by_groups(a, b, ends, bias=None):
    a, b, result = decoded(a), decoded(b), np.zeros((a.shape[0], b.shape[2]))
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        result[start:end] = a[start:end] @ b[group]
        result[start:end] += 0 if bias is None else np.broadcast_to(decoded(bias), b.shape[::2])[group]
    return result


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("blas", [False, True])
def test_each_group_meets_its_own_matrix(backend, rng, groups, blas):
    (m, ends), n, k = GROUPS[groups], 24, 136
    options = backend.options if blas else backend.tensor_cores
    halves = integers(rng, (m, k), "bf16"), integers(rng, (len(ends), k, n), "bf16")
    blocks = exactly_scaled(rng, (m, k), (1, 128)), exactly_scaled(rng, (len(ends), k, n), (128, 128))
    for (a, b), offsets in (
        (halves, backend.put(np.int32(ends))),
        (blocks, backend.put(np.int64(ends))),
        (halves, ends),
    ):
        out = backend.put(poison((m, n), np.float32))
        assert mxp.grouped_matmul(backend.put_operand(a), backend.put_operand(b), offsets, out=out, **options) is out
        np.testing.assert_array_equal(backend.get(out), by_groups(a, b, ends))


@pytest.mark.parametrize("bias_shape", [(13,), (3, 13)], ids=str)
@pytest.mark.parametrize(("k", "split_k"), [(0, 1), (40, 1), (300, 2)])
@pytest.mark.parametrize("blas", [False, True])
def test_rows_past_the_last_group_get_no_bias_and_keep_their_addend(backend, rng, bias_shape, k, split_k, blas):
    a, b, ends = exactly_scaled(rng, (20, k), (1, -1)), exactly_scaled(rng, (3, k, 13), (-1, 1)), [3, 3, 11]
    a.scale[11:] = np.nan
    bias, before = integers(rng, bias_shape, "bf16"), integers(rng, (20, 13), "fp32")
    options = {"accumulate": True, "split_k": split_k, **(backend.options if blas else backend.tensor_cores)}
    operands = backend.put_operand(a), backend.put_operand(b), backend.put(np.int64(ends).repeat(2))[::2]
    out = mxp.grouped_matmul(*operands, bias=backend.put(bias), out=backend.put(before), **options)
    np.testing.assert_array_equal(backend.get(out), by_groups(a, b, ends, bias) + before)


@pytest.mark.parametrize("blocks", [None, ((1, 128), (128, 128))], ids=str)
def test_a_group_has_the_bits_of_its_own_product(processor, rng, blocks):
    ends, a, w = [1, 8, 8, 208, 280], normal(rng, (290, 272), "bf16"), normal(rng, (5, 136, 272), "bf16")
    if blocks:
        a, w = mxp.quantize(a, block=blocks[0]), mxp.quantize(w, block=blocks[1])
    options = {"out_dtype": "fp32", **processor.tensor_cores}
    result = processor.get(mxp.grouped_matmul(processor.put_operand(a), processor.put_operand(w).mT, ends, **options))
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        assert_same_bits(
            result[start:end], mxp.matmul(a[start:end], w[group].T, out_dtype="fp32", emulate=processor.model)
        )
    assert_values(result[280:], 0)


def test_a_non_finite_neighbour_stays_in_its_group(processor):
    a, b = np.ones((9, 16), BF16), np.ones((3, 16, 8), BF16)
    a[7:], b[1] = np.nan, np.inf
    result = mxp.grouped_matmul(processor.put(a), processor.put(b), [2, 3, 7], **processor.tensor_cores)
    assert_values(processor.get(result), np.array([16, 16, np.inf, 16, 16, 16, 16, 0, 0])[:, None])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("given", "clamped"),
    [
        ([-5, 70, 20, 2**31 - 1], [0, 70, 70, 150]),
        ([2**40, 3, -(2**40), 7], [150] * 4),
        ([9, 2**32 + 1, 0, 0], [9] + [150] * 3),
    ],
)
def test_offsets_on_a_gpu_are_clamped(rng, given, clamped):
    a, b = integers(rng, (150, 16), "bf16"), integers(rng, (4, 16, 8), "bf16")
    offsets = np.array(given, np.int32 if max(given) < 2**31 else np.int64)
    result = mxp.grouped_matmul(*map(mxp.to_device, (a, b, offsets)), out_dtype="fp32")
    np.testing.assert_array_equal(mxp.to_host(result), by_groups(a, b, clamped))
