"""Every Hopper kernel, in every cluster shape, against emulate="h100"."""

import numpy as np
import pytest

import mixprec as mxp
from checks import assert_same_bits, normal
from mixprec import _formats, _native
from mixprec._matmul.tensor_cores import BLOCK_SCALED, CHAINED, PROMOTED
from reference.rounding import FORMATS, cast

# Operand format, promote_every, blocks, and the accumulation that follows.
KINDS = {
    "bf16": ("bf16", "auto", None, CHAINED),
    "fp16": ("fp16", "auto", None, CHAINED),
    "e4m3-unpromoted": ("e4m3", None, (None, None), CHAINED),
    "e4m3-promoted": ("e4m3", 128, (None, None), PROMOTED),
    "e4m3-blocks": ("e4m3", "auto", ((1, 128), (128, 128)), BLOCK_SCALED),
}
needs_cuda_build = pytest.mark.skipif(not _native.HAS_CUDA, reason="this build has no CUDA")


def plans(kind, m, n, k, sms):
    fmt, _, _, accumulation = KINDS[kind]
    operand = (0, _formats.named_type("", "", fmt).code, 0, 0, 1, 0, 0)
    return _native.gemm_plans((operand, operand, (0, _formats.BF16.code, 2 * n, 2), m, n, k, accumulation, 128), sms)


def operands(kind, a, w):
    fmt, _, blocks, _ = KINDS[kind]
    if blocks is None:
        return cast(a, fmt), cast(w, fmt)
    return mxp.quantize(a, block=blocks[0]), mxp.quantize(w, block=blocks[1])


def check_every_plan(kind, a, w, dtypes=("fp32", "bf16", "fp16")):
    """Each plan takes the next of `dtypes`."""
    options = {"promote_every": KINDS[kind][1]}
    exact = mxp.matmul(a, w.T, out_dtype="fp32", emulate="h100", **options)
    left, right = mxp.to_device(a), mxp.to_device(w).T
    try:
        for rank in range(len(plans(kind, *exact.shape, a.shape[1], _native.device_info(0)[2]))):
            _native.force_gemm_plan(rank)
            dtype = dtypes[rank % len(dtypes)]
            assert_same_bits(mxp.to_host(mxp.matmul(left, right, out_dtype=dtype, **options)), cast(exact, dtype))
    finally:
        _native.force_gemm_plan(0)


@needs_cuda_build
def test_the_kinds_here_reach_every_kernel():
    reached = {plan["kernel"] for kind in KINDS for plan in plans(kind, 500, 500, 500, 4)}
    assert reached == set(range(_native.GEMM_KERNEL_COUNT))


@needs_cuda_build
@pytest.mark.parametrize("kind", KINDS)
def test_large_products_take_the_large_tile_and_multicast(kind):
    best = plans(kind, 4096, 4096, 4096, 132)[0]
    assert (np.prod(best["tile"]), np.prod(best["cluster"])) == (128 * 256, 2)
    assert plans(kind, 1024, 1024, 4096, 132)[0]["tile"] == (128, 128)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("kind", KINDS)
class TestOnHopper:
    @pytest.mark.parametrize(
        ("m", "n", "k"), [(1, 1, 1), (5, 8, 200), (129, 136, 127), (257, 131, 129), (70, 264, 1300)]
    )
    def test_ragged_sizes(self, rng, kind, m, n, k):
        check_every_plan(kind, *operands(kind, normal(rng, (m, k), spread=3), normal(rng, (n, k), spread=3)))

    @pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
    @pytest.mark.parametrize("n", [392, 389])
    def test_each_output_type_by_tma_and_by_masked_stores(self, rng, kind, dtype, n):
        check_every_plan(kind, *operands(kind, normal(rng, (300, 48)), normal(rng, (n, 48))), [dtype])

    def test_several_tiles_for_each_sm(self, rng, kind):
        tiles_down = _native.device_info(0)[2] + 1
        a, w = normal(rng, (256 * tiles_down - 77, 400), spread=2), normal(rng, (600, 400), spread=2)
        check_every_plan(kind, *operands(kind, a, w), ["fp32", "bf16"])

    def test_extreme_and_non_finite_values(self, rng, kind):
        spread = 4 if kind.startswith("e4m3") else -FORMATS[kind].min_exponent // 2
        a, w = normal(rng, (40, 300), spread=spread), normal(rng, (136, 300), spread=spread)
        a[0], w[0], a[1], w[1] = 0, -0.0, a[1] * 2.0**-spread, w[1] * 2.0**-spread
        if KINDS[kind][2] != (None, None):
            a[2, 5], a[3, 299], w[130, 7] = np.nan, np.inf, -np.inf
        check_every_plan(kind, *operands(kind, a, w))

    def test_a_row_does_not_depend_on_its_batch(self, rng, kind):
        a, w = mxp.to_device(dict(enumerate(operands(kind, normal(rng, (300, 260)), normal(rng, (136, 260)))))).values()
        options = {"promote_every": KINDS[kind][1], "out_dtype": "fp32"}
        whole = mxp.to_host(mxp.matmul(a, w.T, **options))
        for rows in (slice(257, 258), slice(3, 10), slice(100, 300), 5):
            assert_same_bits(mxp.to_host(mxp.matmul(a[rows], w.T, **options)), whole[rows])

    @pytest.mark.full
    @pytest.mark.parametrize("trial", range(8))
    def test_random_sizes(self, rng, kind, trial):
        m, n, k = rng.integers(1, 900, (8, 3))[trial]
        check_every_plan(kind, *operands(kind, normal(rng, (m, k), spread=2), normal(rng, (n, k), spread=2)))
