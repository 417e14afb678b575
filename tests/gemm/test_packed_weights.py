"""The CPU's products from packed weights, against float64 of values that ml_dtypes decodes."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import mixprec as mxp

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
PLAIN = {"bf16": BF16, "fp16": np.float16, "plain e4m3": E4M3, "plain e5m2": E5M2}
CODES = {"e4m3": E4M3, "e5m2": E5M2, "mxfp8": E4M3, "int8": np.int8}
# Each scheme with blocks that the kernels take, and then blocks that go to BLAS.
KERNEL_KINDS = [
    *((name, None) for name in PLAIN),
    *(("e4m3", block) for block in [None, (1, 128), (128, 128), (1, -1), (5, 96)]),
    ("e5m2", (64, 64)),
    ("mxfp8", (1, 32)),
    ("mxfp4", (1, 32)),
    ("nvfp4", (1, 16)),
    ("nvfp4", (16, 16)),
    ("int8", (1, -1)),
    ("int8", (1, 32)),
    ("int4", (1, 128)),
]
BLAS_KINDS = [("e4m3", (128, 1)), ("e4m3", (3000, 7)), ("int8", (-1, 1)), ("int4", (3, 6))]
SCALED_KINDS = [kind for kind in KERNEL_KINDS if kind[0] not in PLAIN]
FEW_AND_MANY = [2, 40]


def each(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: f"{kind[0]} {kind[1] or ''}".strip())


class Weight:
    """Random codes and scales. A test may change them before it takes `packed` and `values`."""

    def __init__(self, rng, kind, shape):
        (self.scheme, self.block), self.shape, self.tensor_scale = kind, shape, np.float32(1)
        dtype = PLAIN.get(self.scheme) or CODES.get(self.scheme)
        if dtype is None:
            self.codes = rng.integers(0, 16, shape, np.uint8)
        elif dtype == np.int8:
            self.codes = rng.integers(-128, 128, shape, np.int8)
        else:
            self.codes = (rng.standard_normal(shape, np.float32) * 2.0 ** rng.integers(-9, 6, shape[-1])).astype(dtype)
        sides = zip(self.block or (-1, -1), shape[-2:], strict=True)
        self.sides = [length if side < 0 else side for side, length in sides]
        grid = (*shape[:-2], -(-shape[-2] // self.sides[0]), -(-shape[-1] // self.sides[1])) if self.block else ()
        if self.scheme.startswith("mx"):
            self.scales = rng.integers(120, 128, grid, np.uint8).view(ml_dtypes.float8_e8m0fnu)
        elif self.scheme == "nvfp4":
            self.scales, self.tensor_scale = rng.integers(0, 80, grid, np.uint8).view(E4M3), np.float32(0.3)
        else:
            self.scales = np.array(1 if self.scheme in PLAIN else rng.uniform(0.01, 0.1, grid), np.float32)

    @property
    def packed(self):
        if self.scheme in PLAIN:
            return self.codes
        if self.scheme in CODES:
            return mxp.Quantized(self.codes, self.scales, self.block, scheme=self.scheme)
        even = np.pad(self.codes, [(0, 0)] * (self.codes.ndim - 1) + [(0, self.shape[-1] % 2)])
        options = {"tensor_scale": self.tensor_scale} if self.scheme == "nvfp4" else {}
        data = even[..., ::2] | even[..., 1::2] << 4
        return mxp.Quantized(data, self.scales, self.block, scheme=self.scheme, shape=self.shape, **options)

    @property
    def values(self):
        codes, scales = self.codes, self.scales.astype(np.float32)
        if self.scheme == "int4":
            codes = (codes ^ 8).astype(np.int8) - 8
        elif self.scheme.endswith("fp4"):
            codes = codes.view(ml_dtypes.float4_e2m1fn)
        if self.block:
            down, across = (np.arange(length) // side for length, side in zip(self.shape[-2:], self.sides, strict=True))
            scales = scales[..., down, :][..., across]
        with np.errstate(all="ignore"):
            return codes.astype(np.float32) * scales * self.tensor_scale


def assert_product(result, x, values, *terms):
    """`result` is x @ values.mT + sum(terms). Beside 16-bit activations, the values may be rounded to their type."""
    assert result.dtype == np.float32
    worst, terms = [], [np.asarray(term, np.float64) for term in terms]
    for weights in [values] if x.itemsize == 4 else [values, values.astype(x.dtype)]:
        left, right = x.astype(np.float64), weights.astype(np.float64).mT
        bound = 2.0**-19 * (abs(left) @ abs(right) + sum(map(abs, terms))) + x.shape[-1] * 2.0**-149
        assert result.shape == bound.shape
        worst.append(abs(result - (left @ right + sum(terms))) / bound)
    assert np.min(worst, axis=0).max() <= 1


def normal(rng, shape, dtype=np.float32):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def activation_types(kind):
    return [np.float32, PLAIN[kind[0]]] if kind[0] in ("bf16", "fp16") else [np.float32, BF16, np.float16]


@each(KERNEL_KINDS)
def test_ragged_products(cpu_isa, rng, kind):
    for n, k, heights in [
        (53, 589, [1, 2, 3, 5, 8, 9, 17, 33, 49]),
        (1, 1, [1, 9]),
        (7, 15, [3, 290]),
        (800, 64, [4, 16]),
    ]:
        weight = Weight(rng, kind, (n, k))
        packed, values = weight.packed, weight.values
        for m in heights:
            for dtype in activation_types(kind):
                x = normal(rng, (m, k), dtype)
                assert_product(mxp.matmul(x, packed.T, out_dtype="fp32"), x, values)


@each(KERNEL_KINDS)
def test_ragged_products_that_sum_down_the_columns(cpu_isa, rng, kind):
    for shape, heights in [((263, 845), [1, 5, 32, 33]), ((2, 32), [2]), ((9, 47), [3])]:
        weight = Weight(rng, kind, shape)
        packed, values = weight.packed, weight.values
        for m in heights:
            for dtype in activation_types(kind)[:2]:
                x = normal(rng, (m, shape[0]), dtype)
                assert_product(mxp.matmul(x, packed, out_dtype="fp32"), x, values.T)


@each(KERNEL_KINDS)
def test_long_sums_on_several_threads(rng, kind):
    weight, before = Weight(rng, kind, (100, 8192 + 1001)), mxp.get_num_threads()
    for m in (1, 7, 20):
        x, results = normal(rng, (m, weight.shape[1])), []
        try:
            for threads in (1, 3):
                mxp.set_num_threads(threads)
                results.append(mxp.matmul(x, weight.packed.T))
        finally:
            mxp.set_num_threads(before)
        assert_product(results[0], x, weight.values)
        np.testing.assert_array_equal(*results)


@each(KERNEL_KINDS)
@pytest.mark.parametrize("m", FEW_AND_MANY)
def test_every_code_has_its_exact_value(cpu_isa, rng, kind, m):
    """Each row of the weight holds one code, in a lane that moves along."""
    weight = Weight(rng, kind, (2**16 if kind[0] in ("bf16", "fp16") else 256, 40))
    rows, bits = np.arange(weight.shape[0]), weight.codes.view(f"u{weight.codes.itemsize}")
    bits[:] = 0
    bits[rows, rows % 37] = rows % 16 if kind[0].endswith("4") else rows
    result = mxp.matmul(np.ones((m, 40), np.float32), weight.packed.T)
    np.testing.assert_array_equal(result, np.tile(weight.values[rows, rows % 37], (m, 1)))


@each([kind for kind in SCALED_KINDS if kind[1] and kind[1][0] == 1])
@pytest.mark.parametrize("m", FEW_AND_MANY)
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_a_scale_that_is_not_finite_reaches_exactly_its_column(cpu_isa, rng, kind, m, dtype):
    weight = Weight(rng, kind, (20, 300))
    weight.scales[3, 0] = weight.scales[19, -1] = np.nan
    weight.scales[7, -1] = np.inf if weight.scales.itemsize == 4 else np.nan
    x = normal(rng, (m, 300), dtype)
    x[0] = 0
    result = mxp.matmul(x, weight.packed.T, out_dtype="fp32")
    assert not np.isfinite(result[:, [3, 7, 19]]).any()
    assert_product(np.delete(result, [3, 7, 19], 1), x, np.delete(weight.values, [3, 7, 19], 0))
    down = mxp.matmul(x[:, :20], weight.packed, out_dtype="fp32")
    np.testing.assert_array_equal(np.isfinite(down), np.tile(np.isfinite(weight.values).all(0), (m, 1)))


@each(SCALED_KINDS)
@pytest.mark.parametrize("m", FEW_AND_MANY)
@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("is_huge", [False, True])
def test_huge_and_tiny_scales(cpu_isa, rng, kind, m, dtype, is_huge):
    """The values reach 2^127, or are subnormal. Huge scales would overflow with codes that this weight lacks."""
    weight = Weight(rng, kind, (20, 300))
    if weight.codes.dtype in (E4M3, E5M2):
        weight.codes = rng.uniform(-2, 2, weight.shape).astype(weight.codes.dtype)
    weight.scales[...] = 1
    exponent = 127 - int(np.ceil(np.log2(abs(weight.values).max()))) if is_huge else -127
    if kind[0] == "nvfp4":
        weight.tensor_scale *= np.float32(2.0 ** (exponent - 8))
        weight.scales[...] = 256 if is_huge else 2.0**-3
    else:
        weight.scales[...] = 2.0**exponent
    x = (normal(rng, (m, 300)) * np.float32(2.0**-30 if is_huge else 2.0**100)).astype(dtype)
    result = np.ones((m, 20), np.float32)
    mxp.matmul(x, weight.packed.T, out=result, accumulate=True)
    assert_product(result, x, weight.values, 1.0)
    assert_product(mxp.matmul(x[:, :20], weight.packed, out_dtype="fp32"), x[:, :20], weight.values.T)


@pytest.mark.parametrize("m", FEW_AND_MANY)
def test_a_weight_of_2_to_the_128_is_narrowed_and_a_larger_one_overflows(m):
    codes = np.zeros((2, 16), np.uint8)
    codes[:, 0] = [6, 7]  # 4 and 6.
    weight = mxp.Quantized(codes, np.full((2, 1), 253, np.uint8), scheme="mxfp4")
    result = mxp.matmul(np.full((m, 32), 0.5, np.float32), weight.T)
    np.testing.assert_array_equal(result, [[np.finfo(np.float32).max / 2, np.inf]] * m)


@pytest.mark.parametrize(("x_exponent", "w_exponent"), [(-130, 60), (60, -130), (-70, -65), (-56, -56)])
def test_bf16_keeps_subnormal_operands_and_sums(cpu_isa, rng, x_exponent, w_exponent):
    """Only the last part of K is not zero, so that it is met after other parts have been summed."""
    x, w = np.zeros((2, 40, 700), BF16)
    x[:, 650:], w[:, 650:] = (rng.integers(-7, 8, (40, 50)) * 2.0**exponent for exponent in (x_exponent, w_exponent))
    expected = x.astype(np.float64) @ w.astype(np.float64).T
    np.testing.assert_array_equal(mxp.matmul(x, w.T, out_dtype="fp32"), expected)


@each([("bf16", None), ("e4m3", (128, 128)), ("nvfp4", (1, 16)), BLAS_KINDS[0]])
@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16])
@pytest.mark.parametrize("sums_rows", [True, False])
def test_groups_with_bias_and_accumulate(cpu_isa, rng, kind, dtype, sums_rows):
    ends = [0, 1, 6, 6, 300, 320]
    weight, x = Weight(rng, kind, (6, 70, 130) if sums_rows else (6, 130, 70)), normal(rng, (325, 130))
    b, values = (weight.packed.mT, weight.values) if sums_rows else (weight.packed, weight.values.mT)
    bias, start = normal(rng, (6, 140), dtype)[:, ::2], normal(rng, (325, 70), dtype)
    results = [start.astype(np.float32), np.asfortranarray(start)]
    for out in results:
        mxp.grouped_matmul(x, b, ends, bias=bias, out=out, accumulate=True)
    np.testing.assert_array_equal(results[1], results[0].astype(dtype))
    np.testing.assert_array_equal(results[1][320:], start[320:])
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        if rows.start < rows.stop:
            assert_product(results[0][rows], x[rows], values[group], start[rows], bias[group])


@each([("fp16", None), ("e4m3", (1, 128)), ("int4", (1, 128))])
@pytest.mark.parametrize(
    ("x_batch", "w_batch"), [((3, 2), ()), ((3,), (1, 1)), ((), (4,)), ((3, 1), (4,)), ((4200,), (4200,))]
)
def test_stacks(rng, kind, x_batch, w_batch):
    k = 140 if x_batch != (4200,) else 52
    weight, x = Weight(rng, kind, (*w_batch, 5, k)), normal(rng, (*x_batch, 6, 2 * k))
    for view in (x[..., :k], x[..., :3, :k], x[..., ::-1, ::2]):
        assert_product(mxp.matmul(view, weight.packed.mT), view, weight.values)


@each([("bf16", None), ("e4m3", (1, 128)), ("mxfp4", (1, 32))])
@pytest.mark.parametrize("m", [1, *FEW_AND_MANY])
def test_the_weight_may_come_first(rng, kind, m):
    weight, x = Weight(rng, kind, (290, 200)), normal(rng, (200, m))
    out = np.ones((290, m), np.float32)
    assert_product(mxp.matmul(weight.packed, x, out=out, accumulate=True).T, x.T, weight.values, 1.0)


@pytest.mark.parametrize("m", FEW_AND_MANY)
def test_quantized_activations(rng, m):
    x, weight = Weight(rng, ("e5m2", (1, 128)), (m, 300)), Weight(rng, ("e4m3", (128, 128)), (50, 300))
    assert_product(mxp.matmul(x.packed, weight.packed.T, out_dtype="fp32"), x.values, weight.values)
    x, weight = Weight(rng, ("int8", (1, -1)), (m, 300)), Weight(rng, ("mxfp4", (1, 32)), (50, 300))
    assert_product(mxp.matmul(x.packed, weight.packed.T, out_dtype="fp32"), x.values.astype(BF16), weight.values)


@pytest.mark.parametrize("m", FEW_AND_MANY)
def test_codes_and_scales_may_be_any_views(rng, m):
    weight, x = Weight(rng, ("e4m3", (1, 32)), (30, 200)), normal(rng, (m, 200))
    unaligned = np.zeros(weight.scales.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(weight.scales.shape)
    unaligned[:] = weight.scales
    for codes in (
        np.asfortranarray(weight.codes),
        np.repeat(weight.codes, 2, 1)[:, ::2],
        weight.codes[::-1].copy()[::-1],
    ):
        for scales in (unaligned, np.asfortranarray(weight.scales), weight.scales[:, ::-1].copy()[:, ::-1]):
            assert_product(mxp.matmul(x, mxp.Quantized(codes, scales, (1, 32)).T), x, weight.values)


def traced(work):
    """The result, and the MiB beyond it. The kernels' own buffers have a fixed size, and are not counted."""
    tracemalloc.start()
    try:
        result = work()
        return result, (tracemalloc.get_traced_memory()[1] - result.nbytes) / 2**20
    finally:
        tracemalloc.stop()


@each([("bf16", None), ("e4m3", (128, 128)), ("mxfp4", (1, 32)), ("nvfp4", (16, 16)), *BLAS_KINDS])
def test_a_large_weight_goes_by_panels(rng, kind):
    """Its values would take 34 MiB as float32. Summing down its columns is the layout that needs panels most."""
    weight = Weight(rng, kind, (3101, 2881))
    packed, values = weight.packed, weight.values
    for m in (1, 70):
        for b, rows in [(packed.T, values), (packed, values.T)]:
            x, bias = normal(rng, (m, b.shape[0])), normal(rng, b.shape[1])
            out = np.ones((m, b.shape[1]), np.float32)
            result, mib = traced(lambda: mxp.matmul(x, b, bias=bias, out=out, accumulate=True))  # noqa: B023
            assert_product(result, x, rows, bias, 1.0)
            assert mib <= 30


@each([("bf16", None), BLAS_KINDS[0]])
@pytest.mark.parametrize("shape", [(2, 2100, 2100), (300, 130, 230)])
def test_a_large_stack_goes_by_panels(rng, kind, shape):
    weight = Weight(rng, kind, shape)
    packed, values = weight.packed, weight.values
    for b, rows in [(packed.mT, values), (packed, values.mT)]:
        x = normal(rng, (shape[0], 2, b.shape[1]))
        result, mib = traced(lambda: mxp.matmul(x, b))  # noqa: B023
        assert_product(result, x, rows)
        assert mib <= 30
        grouped = mxp.grouped_matmul(x.reshape(-1, x.shape[-1]), b, range(2, 2 * shape[0] + 1, 2))
        assert_product(grouped.reshape(result.shape), x, rows)


@pytest.mark.parametrize("options", [{}, {"split_k": 3}])
def test_a_large_float32_weight_is_rounded_by_panels(rng, options):
    x, w = normal(rng, (80, 3000), BF16), normal(rng, (3000, 3000))
    result, mib = traced(lambda: mxp.matmul(x, w.T, compute="bf16", out_dtype="fp32", **options))
    assert_product(result, x, w.astype(BF16).astype(np.float32))
    assert mib <= 30
    rounded = mxp.matmul(x, w.T, compute="bf16", out_dtype="bf16", **options)
    np.testing.assert_array_equal(rounded, result.astype(BF16))
