"""The tensor-core model, against recordings from real GPUs and against the reference."""

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from mixprec._core import formats
from mixprec._ops import tensor_core_models as models
from mixprec._ops.tensor_core_models import GPUS
from reference import scaling, tensor_core
from reference.rounding import DTYPES, FORMATS, cast, every_code, values
from support import ROOT
from support.backends import gpu_model
from support.checks import BF16, E4M3, assert_same_bits, assert_values, normal

RECORDINGS = ROOT.parent / "shared" / "tensor-core"
CASES = [(gpu, fmt) for gpu in GPUS for fmt in ("tf32", "bf16", "fp16", "e4m3", "e5m2")]
CASES = [(gpu, fmt) for gpu, fmt in CASES if gpu != "v100" or fmt not in ("tf32", "bf16")]
RECORDED = [(gpu, fmt) for gpu, fmt in CASES if not (gpu in ("v100", "a100") and fmt in tensor_core.FP8)]


def recording(gpu, fmt):
    if not RECORDINGS.is_dir():
        pytest.skip("the recorded dot products are not beside this checkout")
    with np.load(RECORDINGS / f"{gpu}_{fmt}.npz") as file:
        return file["a"], file["b"], file["c"], file["d"]


def diagonal_with_addend(a, b, c, gpu, fmt):
    """c[i] + a[i] . b[i]. matmul always starts from zero, so this goes to the extension."""
    count, k = a.shape
    addend, out = np.diag(c), np.empty((count, count), np.float32)
    code = formats.named_type("", "", fmt).code
    left, right, output = (
        (_native.address(x), type_, 0, 0, 0, *x.strides)
        for x, type_ in ((a, code), (b, code), (out, formats.FP32.code))
    )
    arrays = (left, None, right, None, output, None, None, None)
    product = (arrays, (1, 1), (1, 1, 1, count, count, k), (_native.Accumulation.chained, 0, 0), (0, 0, 0))
    _native.emulate_matmul(product, GPUS[gpu], _native.address(addend))
    return out.diagonal()


@pytest.mark.parametrize(("gpu", "fmt"), RECORDED)
def test_recorded_dot_products(cpu_isa, gpu, fmt):
    a, b, c, d = recording(gpu, fmt)
    assert (len(RECORDED), len(d)) == (19, 4000)
    parts = zip(*(np.split(x, 100) for x in (a.astype(DTYPES[fmt]), b.astype(DTYPES[fmt]), c)), strict=True)
    assert_same_bits(np.concatenate([diagonal_with_addend(*part, gpu, fmt) for part in parts]), d)


@pytest.mark.parametrize(("gpu", "fmt"), RECORDED)
def test_the_reference_matches_the_recordings(gpu, fmt):
    a, b, c, d = (x[:200] for x in recording(gpu, fmt))
    rows = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
    assert_same_bits(np.float32([tensor_core.chain(x, y, gpu, (fmt, fmt), z) for x, y, z in rows]), d)


def hard_operand(rng, fmt, rows, k):
    """Rows that are ordinary, widely spread, near overflow, subnormal, sparse, all largest, and not finite."""
    spec = FORMATS[fmt]
    x = rng.standard_normal((rows, k))
    x[1] *= 2.0 ** rng.integers(spec.min_exponent // 2, int(np.log2(spec.max)) // 2, k)
    x[2] *= spec.max / 4
    x[3] *= 2.0 ** (spec.min_exponent - 1)
    x[4] *= (rng.random(k) < 0.1) * 2.0 ** (spec.min_exponent // 2 - 4)
    x[5] = 2 - 2.0**-spec.mantissa_bits
    x[6] = -0.0
    x = cast(x, fmt, saturate=True)
    x[7, rng.integers(k)] = np.inf if rng.random() < 0.7 else np.nan
    return x


@pytest.mark.parametrize(("gpu", "fmt"), CASES)
def test_chains_against_the_reference(cpu_isa, rng, gpu, fmt):
    a, b = hard_operand(rng, fmt, 9, 75), hard_operand(rng, fmt, 10, 75).T
    options = {"promote_every": None} if fmt in tensor_core.FP8 else {"compute": fmt}
    result = mxp.matmul(a, b, emulate=gpu, out_dtype="fp32", **options)
    assert_same_bits(result, tensor_core.matmul(a, b, gpu, (fmt, fmt)))


@pytest.mark.parametrize("promote_every", [32, 96, 128, 256, 1024])
@pytest.mark.parametrize("gpu", GPUS)
def test_promotion_against_the_reference(rng, gpu, promote_every):
    a, b = mxp.quantize(normal(rng, (3, 300)), "e5m2", block=(1, -1)), mxp.quantize(normal(rng, (300, 4)))
    scales = [scaling.spread(q.scale, q.shape, q.block) for q in (a, b)]
    expected = tensor_core.matmul(a.data, b.data, gpu, ("e5m2", "e4m3"), promote_every, scales)
    assert_same_bits(mxp.matmul(a, b, emulate=gpu, promote_every=promote_every, out_dtype="fp32"), expected)


@pytest.mark.parametrize(
    "blocks", [((1, 128), (128, 128)), ((1, 128), (128, 1)), (None, (128, 2)), ((2, 128), (-1, 1))]
)
@pytest.mark.parametrize("gpu", ["ada", "h100"])
def test_block_scales_against_the_reference(cpu_isa, rng, gpu, blocks):
    a = mxp.quantize(normal(rng, (3, 300), spread=3), block=blocks[0])
    b = mxp.quantize(normal(rng, (300, 131 if blocks[1] == (128, 128) else 5), spread=3), block=blocks[1])
    scales = [scaling.spread(q.scale, q.shape, q.block) for q in (a, b)]
    columns = slice(-5, None)
    scales[1] = scales[1][:, columns]
    expected = tensor_core.matmul(a.data, b.data[:, columns], gpu, ("e4m3", "e4m3"), 128, scales, along_k=True)
    for dtype in ("fp32", "bf16", "fp16"):
        assert_same_bits(mxp.matmul(a, b, emulate=gpu, out_dtype=dtype)[:, columns], cast(expected, dtype))


@pytest.mark.parametrize(
    ("block", "promote_every"), [(None, None), (None, 96), (None, 256), ((1, -1), 128), ((1, 128), 128)], ids=str
)
@pytest.mark.parametrize(("split_k", "depth"), [(1, 700), (2, 384), (4, 256), (100, 128)])
def test_parts_then_scale_then_bias_then_addend(cpu_isa, rng, block, promote_every, split_k, depth):
    a, b = mxp.quantize(normal(rng, (2, 700)), block=block), mxp.quantize(normal(rng, (3, 700)), block=block).T
    bias, out, along_k = normal(rng, 3, "fp16"), normal(rng, (2, 3), spread=4), block == (1, 128)
    sa, sb = (np.float32(scaling.spread(q.scale, q.shape, q.block)) for q in (a, b))
    total = np.float32(0)
    for part in (slice(k, k + depth) for k in range(0, 700, depth)):
        scales = (sa[:, part], sb[part]) if along_k else None
        total += tensor_core.matmul(
            a.data[:, part], b.data[part], "h100", ("e4m3", "e4m3"), promote_every, scales, along_k
        )
    expected = (total if along_k else total * (sa[:, :1] * sb[:1])) + bias + out
    options = {"promote_every": promote_every, "split_k": split_k, "emulate": "h100"}
    assert_same_bits(mxp.matmul(a, b, bias=bias, out=out, accumulate=True, **options), expected)


def test_every_pair_of_fp8_codes_multiplies_exactly(cpu_isa):
    a, b = every_code("e4m3")[:, None], every_code("e5m2")[None]
    with np.errstate(invalid="ignore"):
        assert_values(mxp.matmul(a, b, emulate="h100", out_dtype="fp32"), values(a) * values(b) + 0.0)


def test_an_output_does_not_depend_on_its_tile(cpu_isa, rng):
    a, b = normal(rng, (200, 100), "bf16"), normal(rng, (100, 150), "bf16")
    whole = mxp.matmul(a, b, emulate="a100", out_dtype="fp32")
    rows, columns = [0, 95, 96, 199], [0, 63, 64, 149]
    assert_same_bits(whole[np.ix_(rows, columns)], tensor_core.matmul(a[rows], b[:, columns], "a100", ("bf16", "bf16")))


def test_a_huge_promote_every_is_still_checked():
    a = mxp.quantize(np.ones((1, 256)))
    assert_values(mxp.matmul(a, a.T, emulate="h100", promote_every=2**70), 256)
    with pytest.raises(ValueError, match="pass 'auto', None or a multiple of 32"):
        mxp.matmul(a, a.T, emulate="h100", promote_every=2**70 + 1)


def test_v100_takes_what_compute_rounds_to_fp16():
    assert_values(mxp.matmul(np.ones((1, 5), BF16), np.ones((5, 1), BF16), compute="fp16", emulate="v100"), 5)


# Float32 words, and what each becomes in tf32. The first two are NaNs whose payloads lie in the bits that tf32 drops.
TF32_EDGES = {
    0x7F80_0001: np.nan,
    0xFF80_1FFF: np.nan,
    0x7F80_2000: np.nan,
    0x7FC0_0000: np.nan,
    0x7FFF_FFFF: np.nan,
    0xFFFF_F000: np.nan,
    0xFF80_0000: -np.inf,
    0x7F7F_FFFF: np.inf,
    0x3F80_1000: 1,
    0x3F80_3000: 1 + 2**-9,
}


def tf32_edge_products(**options):
    """Each word times 1: as either operand, contiguous or not, and broadcast."""
    words = np.zeros((len(TF32_EDGES), 8), np.uint32)
    words[:, 2] = list(TF32_EDGES)
    x, ones = words.view(np.float32), np.ones(8, np.float32)
    for view in (x, np.asfortranarray(x), x[:, ::2], np.broadcast_to(x, (2, *x.shape))):
        yield mxp.matmul(view, ones[: view.shape[-1]], compute="tf32", **options)
        yield mxp.matmul(ones[: view.shape[-1]], view.mT, compute="tf32", **options)


@pytest.mark.parametrize("gpu", ["a100", "ada", "h100", "b200"])
def test_tf32_keeps_every_nan(gpu):
    for product in tf32_edge_products(emulate=gpu):
        assert_values(product, np.array(list(TF32_EDGES.values())))


@pytest.mark.gpu
@pytest.mark.hardware  # A simulated TMA turns the first two into infinities. An H100 does not.
def test_the_gpu_rounds_the_edges_of_tf32_as_its_model_does():
    products = list(tf32_edge_products(device="cuda"))
    assert not any(np.isfinite(product[..., :8]).any() for product in products)
    for product, expected in zip(products, tf32_edge_products(emulate=gpu_model()), strict=True):
        assert_same_bits(product, expected)


def pretend_gpus(monkeypatch, *capabilities):
    """Pretend that these GPUs are present, and that the last of them is current."""
    monkeypatch.setattr(models, "gpu_count", lambda: (len(capabilities), "there is no driver"))
    monkeypatch.setattr(_native, "current_device", lambda: len(capabilities) - 1, raising=False)
    monkeypatch.setattr(_native, "device_info", lambda device: ("A card", capabilities[device], 10), raising=False)


@pytest.mark.parametrize(("capability", "gpu"), [(70, "v100"), (80, "a100"), (89, "ada"), (90, "h100"), (100, "b200")])
def test_auto_is_the_model_of_the_current_gpu(monkeypatch, rng, capability, gpu):
    pretend_gpus(monkeypatch, 120, capability)
    a, b = normal(rng, (6, 300), "e5m2", spread=5), normal(rng, (300, 5), "e5m2", spread=5)
    expected, options = tensor_core.matmul(a, b, gpu, ("e5m2", "e5m2")), {"out_dtype": "fp32", "promote_every": None}
    assert_same_bits(mxp.matmul(a, b, emulate="auto", **options), expected)
    assert_same_bits(mxp.grouped_matmul(a, b[None], [6], emulate="AUTO", **options), expected)


@pytest.mark.parametrize(
    ("capabilities", "message"),
    [((), "needs a GPU, but there is no driver"), ((90, 120), "no model of A card"), ((70,), "has no bf16")],
)
def test_auto_never_guesses(monkeypatch, capabilities, message):
    pretend_gpus(monkeypatch, *capabilities)
    with pytest.raises(ValueError, match=message):
        mxp.matmul(np.ones(3, BF16), np.ones(3, BF16), emulate="auto")


@pytest.mark.gpu
def test_auto_gives_the_bits_of_this_gpu(rng):
    gpu_model()
    a, b = normal(rng, (20, 300), "e4m3", spread=3), normal(rng, (300, 30), "e5m2", spread=3)
    assert_same_bits(*(mxp.matmul(a, b, out_dtype="fp32", **how) for how in ({"emulate": "auto"}, {"device": "cuda"})))


# Frobenius and largest error without promotion, and promoting every 512, 128 and 32 products.
ERRORS = """
uniform 128 5.16e-04 8.21e-04 5.16e-04 8.21e-04 5.16e-04 8.21e-04 4.33e-05 7.48e-05
uniform 1024 1.34e-02 1.56e-02 5.17e-03 6.73e-03 4.99e-04 6.18e-04 4.03e-05 5.63e-05
uniform 4096 6.60e-02 6.77e-02 5.18e-03 5.57e-03 4.96e-04 5.78e-04 4.01e-05 4.79e-05
uniform 16384 2.49e-01 2.51e-01 5.18e-03 5.31e-03 4.96e-04 5.23e-04 4.01e-05 4.36e-05
normal 128 1.26e-04 4.06e-04 1.26e-04 4.06e-04 1.26e-04 4.06e-04 4.33e-05 5.57e-05
normal 1024 5.34e-04 1.16e-03 3.38e-04 5.25e-04 1.29e-04 2.01e-04 4.50e-05 5.52e-05
normal 4096 1.29e-03 2.89e-03 3.30e-04 4.38e-04 1.27e-04 1.26e-04 4.42e-05 5.31e-05
normal 16384 3.08e-03 7.79e-03 3.45e-04 3.55e-04 1.27e-04 1.38e-04 4.52e-05 4.57e-05
"""


def accumulation_errors(inputs, k, gpu, promote_every):
    rng = np.random.default_rng(0)
    draw = rng.random if inputs == "uniform" else rng.standard_normal
    a, b = (draw(shape).astype(np.float32).astype(E4M3) for shape in ((64, k), (k, 64)))
    exact = values(a) @ values(b)
    error = mxp.matmul(a, b, emulate=gpu, promote_every=promote_every, out_dtype="fp32") - exact
    return [f"{np.linalg.norm(error) / np.linalg.norm(exact):.2e}", f"{np.abs(error).max() / np.abs(exact).max():.2e}"]


@pytest.mark.parametrize("row", ERRORS.strip().splitlines(), ids=lambda row: "-".join(row.split()[:2]))
def test_the_table_of_fp8_accumulation_errors(row):
    inputs, k, *expected = row.split()
    found = [accumulation_errors(inputs, int(k), "h100", every) for every in (None, 512, 128, 32)]
    assert np.ravel(found).tolist() == expected


@pytest.mark.parametrize(("gpu", "expected"), [("ada", "6.62e-02"), ("b200", "9.82e-08")])
def test_unpromoted_error_on_other_gpus(gpu, expected):
    assert accumulation_errors("uniform", 4096, gpu, None)[0] == expected
