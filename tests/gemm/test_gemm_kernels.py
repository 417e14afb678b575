"""Every GEMM kernel in the list, with each of its main loops and clusters, against the CPU.

The first test has small integers, which any tensor core sums exactly: if it passes and the rest fail, suspect the
model. The rest compare with `emulate`, or use those integers too on a GPU that it has no model of.

A forced kernel runs or raises, so a kernel that these tests do not reach fails them.
"""

import contextlib
import itertools
import math
import subprocess
import sys

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from mixprec._check.gemms import clusters_of, kernels_of, named_kernels
from mixprec._ops.tensor_core_models import model_of
from reference import scaling
from reference.rounding import DTYPES, FORMATS, cast
from support.backends import gpu_model
from support.checks import assert_same_bits, integers, normal, poison

pytestmark = pytest.mark.gpu

OUTPUTS = ("fp32", "bf16", "fp16")
FP8_PAIRS = list(itertools.product(("e4m3", "e5m2"), repeat=2))
# For each accumulation mode: the blocks of a and w, and promote_every.
SCALES = {
    "chained": [((1, -1), (1, -1), None), (None, None, None)],
    "promoted": [(None, None, 128), ((1, -1), (1, -1), 128), ((3, -1), None, 128)],
    "block-scaled-1d2d": [((1, 128), (128, 128), 128), ((128, 128), None, 128), (None, (256, 128), 128)],
    "block-scaled-1d1d": [((1, 128), (1, 128), 128), ((1, -1), (24, 128), 128), ((1, 128), (128, 128), 128)],
}


KERNELS = named_kernels(_native.gemm_kernels() if _native.HAS_CUDA else [])


class Exact:
    """Small integers and scales that are powers of two, against BLAS."""

    def __init__(self, rng):
        self.rng = rng

    def draw(self, shape, fmt="fp32", spread=0):
        return integers(self.rng, shape, fmt)

    def quantize(self, x, fmt, block):
        scale = np.float32(2.0 ** self.rng.integers(-2, 3, scaling.blocks(x.shape, block)[0]))
        return mxp.Quantized(cast(x, fmt), scale, block)

    def on_cpu(self, function, *operands, promote_every=None, **options):
        return function(*operands, **options)

    def compare(self, result, expected):
        """BLAS may give a zero either sign."""
        assert_same_bits(*(np.where(x == 0, np.zeros_like(x), x) for x in (mxp.to_host(result), expected)))


class Modelled:
    """Real numbers, against the model of this GPU."""

    def __init__(self, rng):
        self.rng = rng

    def draw(self, shape, fmt="fp32", spread=0):
        return normal(self.rng, shape, fmt, spread)

    def quantize(self, x, fmt, block):
        return mxp.quantize(x, fmt, block=block)

    def on_cpu(self, function, *operands, **options):
        return function(*operands, emulate="auto", **options)

    def compare(self, result, expected):
        assert_same_bits(mxp.to_host(result), expected)


@pytest.fixture
def numbers(rng):
    return Modelled(rng) if model_of(0) else Exact(rng)


@contextlib.contextmanager
def forced(kernel, cluster, stages=0, raster_width=0, balanced=False):
    _native.force_gemm_plan(kernel["kernel"], cluster, stages, raster_width, balanced)
    try:
        yield
    finally:
        _native.force_gemm_plan(None)


@pytest.fixture(params=KERNELS.values(), ids=list(KERNELS))
def kernel(request):
    if request.param not in kernels_of(0).values():
        pytest.skip("a kernel for another GPU")
    return request.param


def clusters(kernel):
    return clusters_of(kernel, _native.device_info(0)[2])


def placed(x, transposed=False):
    """On the GPU, with lines that need no repacking, and NaN all around them."""
    if isinstance(x, mxp.Quantized):
        return mxp.Quantized(placed(x.data), mxp.to_device(x.scale), x.block)
    if transposed:
        return placed(x.mT).mT
    *batch, rows, columns = x.shape
    whole = np.full((*batch, rows + 1, columns // 16 * 16 + 32), np.nan, x.dtype)
    whole[..., :rows, 16 : 16 + columns] = x
    return mxp.to_device(whole)[..., :rows, 16 : 16 + columns]


class Case:
    """Operands that one main loop of a kernel takes. w has N rows."""

    def __init__(self, numbers, a, w, transposed=(False, False), **options):
        self.numbers, self.host, self.options = numbers, (a, w.mT), options
        self.device = placed(a, transposed[0]), placed(w, transposed[1]).mT

    def check(self, kernel, cluster, dtype, ends=None, bias=None, before=None, **options):
        plan = {key: options.pop(key) for key in ("stages", "raster_width", "balanced") if key in options}
        options = {**self.options, **options, "out_dtype": dtype, "accumulate": before is not None}
        function, extra = (mxp.matmul, ()) if ends is None else (mxp.grouped_matmul, (ends,))
        out = None if before is None else cast(before, dtype)
        on_device = {name: x if x is None else mxp.to_device(x) for name, x in (("out", out), ("bias", bias))}
        with forced(kernel, cluster, **plan):
            result = function(*self.device, *extra, **on_device, **options)
        self.numbers.compare(result, self.numbers.on_cpu(function, *self.host, *extra, out=out, bias=bias, **options))


def cases(kernel, numbers, a, w):
    """One for each main loop, the commonest first."""
    if kernel["accum_mode"] == "chained":
        for fmt, *transposed in itertools.product(("bf16", "fp16"), (False, True), (False, True)):
            yield Case(numbers, cast(a, fmt), cast(w, fmt), transposed)
        yield Case(numbers, a, w, compute="tf32")
    if kernel["accum_mode"] == "3xtf32":
        yield from (Case(numbers, a, w, transposed) for transposed in ((False, True), (True, False)))
        return
    for formats, (*blocks, every) in zip(FP8_PAIRS, itertools.cycle(SCALES[kernel["accum_mode"]])):
        yield Case(numbers, *map(numbers.quantize, (a, w), formats, blocks), promote_every=every)


def random_cases(kernel, numbers, a_shape, w_shape):
    return cases(kernel, numbers, numbers.draw(a_shape, spread=2), numbers.draw(w_shape, spread=2))


def in_turn(kernel):
    """Clusters and output types, in all their pairs."""
    shapes = clusters(kernel)
    return ((shapes[i % len(shapes)], OUTPUTS[(i + i // 3) % 3]) for i in itertools.count())


def check_main_loops(kernel, numbers, size):
    tile_m, tile_n = kernel["tile"]
    m, n, k = {"tiny": (3, 2, 5), "ragged": (tile_m + 5, tile_n + 3, 257), "aligned": (tile_m + 8, tile_n + 8, 256)}[
        size
    ]
    for case, (cluster, dtype) in zip(random_cases(kernel, numbers, (m, k), (n, k)), in_turn(kernel), strict=False):
        case.check(kernel, cluster, dtype)


def test_every_main_loop_is_exact_on_integers(kernel, rng):
    check_main_loops(kernel, Exact(rng), "ragged")


@pytest.mark.parametrize("size", ["tiny", "ragged", "aligned"])
def test_every_main_loop(kernel, numbers, size):
    check_main_loops(kernel, numbers, size)


def test_transposes_in_every_cluster(kernel, numbers):
    if kernel["accum_mode"] != "chained":
        pytest.skip("takes no transposes")
    a, w = (numbers.draw((2 * side - 8, 100), "bf16") for side in kernel["tile"])
    for cluster in clusters(kernel):
        Case(numbers, a, w, (True, True)).check(kernel, cluster, "fp32")


def test_the_pipeline_of_stages_wraps(kernel, numbers):
    k = 128 * (2 * kernel["stages"] + 1) + 16
    *_, case = random_cases(kernel, numbers, (9, k), (kernel["tile"][1] + 8, k))
    case.check(kernel, clusters(kernel)[-1], "fp32")
    case.check(kernel, (1, 1), "bf16", split_k=3, bias=numbers.draw(kernel["tile"][1] + 8))
    if kernel["accum_mode"] == "promoted" and kernel["long_partials"]:
        case.check(kernel, (1, 1), "fp32", promote_every=384)


def test_several_stages_in_flight_and_every_remainder(kernel, numbers):
    if (kernel["family"], kernel["tile"][0]) != ("sm90", 64) or kernel["accum_mode"] in ("chained", "3xtf32"):
        pytest.skip("promotes one stage at a time")
    for k in range(512, 1025, 128):
        next(random_cases(kernel, numbers, (20, k), (24, k))).check(kernel, (1, 1), "fp32")


@pytest.mark.parametrize("rows", [64, 128, 192])
def test_a_tile_spans_several_blocks_of_scales(kernel, numbers, rows):
    if (kernel["accum_mode"], kernel["tile"][1]) != ("block-scaled-1d2d", 192):
        pytest.skip("has one scale of B in a tile, or one in each column")
    a = numbers.quantize(numbers.draw((9, 300), spread=2), "e4m3", (1, 128))
    w = numbers.quantize(numbers.draw((600, 300), spread=2), "e4m3", (rows, 128))
    Case(numbers, a, w).check(kernel, clusters(kernel)[-1], "fp32")


@pytest.mark.parametrize("dtype", OUTPUTS)
@pytest.mark.parametrize("spare", [24, 21], ids=["aligned", "masked"])
def test_each_output_type_with_bias_and_c(kernel, numbers, dtype, spare):
    m, n = kernel["tile"][0] + 70, kernel["tile"][1] + spare
    *_, first, second = random_cases(kernel, numbers, (m, 32), (n, 32))
    first.check(kernel, (1, 1), dtype, bias=numbers.draw(n, dtype))
    second.check(kernel, clusters(kernel)[-1], dtype, bias=numbers.draw(n), before=numbers.draw((m, n)))


def test_padding_after_aligned_rows_is_untouched(kernel, numbers):
    m, n = 70, kernel["tile"][1] + 3
    case, expected = next(random_cases(kernel, numbers, (m, 32), (n, 32))), poison((m + 1, n + 13), DTYPES["bf16"])
    whole = mxp.to_device(expected)
    with forced(kernel, (1, 1)):
        mxp.matmul(*case.device, out=whole[:m, :n], **case.options)
    numbers.on_cpu(mxp.matmul, *case.host, out=expected[:m, :n], **case.options)
    numbers.compare(whole, expected)


def test_several_tiles_for_each_sm(kernel, numbers):
    (tile_m, tile_n), sms = kernel["tile"], _native.device_info(0)[2]
    a_shape, w_shape = (2, tile_m * (sms + 1) - 7, 144), (2, 3 * tile_n - 8, 144)
    case, before = next(random_cases(kernel, numbers, a_shape, w_shape)), numbers.draw((2, a_shape[1], w_shape[1]))
    for cluster, accumulate in zip(clusters(kernel), (False, True, False), strict=False):
        case.check(kernel, cluster, "bf16", bias=numbers.draw(w_shape[1]), before=before if accumulate else None)


def uneven_waves(kernel, cluster, waves):
    """The m and n of a product that fills that many waves, and has one more cluster tile. Its edges are ragged."""
    tiles = waves * (_native.device_info(0)[2] // (cluster[0] * cluster[1])) + 1
    return kernel["tile"][0] * cluster[0] * tiles - 7, kernel["tile"][1] * cluster[1] - 8


def test_a_balanced_last_wave_keeps_the_order_of_each_sum(kernel, numbers):
    if not kernel["can_balance"] or _native.device_info(0)[2] < 2:
        pytest.skip("has no balanced plans")
    usable = [cluster for cluster in clusters(kernel) if _native.device_info(0)[2] >= 2 * cluster[0] * cluster[1]]
    for turn, (cluster, dtype) in enumerate(zip(usable, itertools.cycle(OUTPUTS))):
        (m, n), k = uneven_waves(kernel, cluster, 1 + turn % 2), 400
        every = random_cases(kernel, numbers, (m, k), (n, k))
        before = numbers.draw((m, n)) if turn != 1 else None
        next(itertools.islice(every, (0, 3, 1)[turn], None)).check(
            kernel, cluster, dtype, bias=numbers.draw(n), before=before, balanced=True
        )


@pytest.mark.parametrize("allocator", ["pool", "malloc_async"])
def test_a_graph_replays_balanced_products(rng, allocator):
    """Each replay has the same tokens and other operands, so a flag left set would resume from stale accumulators."""
    cupy = pytest.importorskip("cupy")
    kernel = next((each for each in kernels_of(0).values() if each["can_balance"]), None)
    if not kernel or _native.device_info(0)[2] < 2:
        pytest.skip("this GPU has no balanced plans")
    (m, n), k = uneven_waves(kernel, (1, 1), 1), 1024
    a, w = cupy.zeros((m, k), np.float16), cupy.asarray(integers(rng, (n, k), "fp16"))
    outs, pool = cupy.zeros((3, m, n), np.float32), cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream, forced(kernel, (1, 1), balanced=True):
        cupy.cuda.runtime.deviceSynchronize()
        stream.begin_capture()
        kept = _native.count_deferred_frees()
        with cupy.cuda.using_allocator(pool.malloc if allocator == "pool" else cupy.cuda.malloc_async):
            for out in outs:
                mxp.matmul(a, w.T, out=out)
        graph = stream.end_capture()
        assert _native.count_deferred_frees() - kept == 1  # The workspace is kept once for all three.
        assert pool.used_bytes() < 1.1 * _native.device_info(0)[2] * math.prod(kernel["tile"]) * 4
        for _ in range(2):
            a.set(values := integers(rng, (m, k), "fp16"), stream)
            graph.launch(stream)
            np.testing.assert_array_equal(outs.get(stream), [np.float32(values) @ np.float32(w.get()).T] * 3)


@pytest.mark.parametrize("first_row", [0, 4, 1], ids="row{}".format)
def test_contiguous_scales_at_any_alignment(kernel, numbers, first_row):
    """Aligned ones come by bulk copy, except in a ragged tile. Both kinds of tile pass through the same stages."""
    if (kernel["family"], kernel["accum_mode"][:5]) != ("sm90", "block"):
        pytest.skip("takes no scales by bulk copy")
    (tile_m, tile_n), sms = kernel["tile"], _native.device_info(0)[2]
    blocks = (1, 128), (1, 128) if kernel["accum_mode"].endswith("1d1d") else (128, 128)
    shapes = (tile_m * (sms // 2 + 1) + 8, 400), (tile_n + 8, 400)
    case = Case(
        numbers, *(numbers.quantize(numbers.draw(x, spread=2), "e4m3", y) for x, y in zip(shapes, blocks, strict=True))
    )

    def with_contiguous_scales(x):
        rows, columns = x.scale.shape
        whole = np.full((columns, rows // 4 * 4 + 8), np.nan, np.float32)
        whole[:, first_row : first_row + rows] = x.scale.T
        return mxp.Quantized(placed(x.data), mxp.to_device(whole)[:, first_row : first_row + rows].T, x.block)

    case.device = with_contiguous_scales(case.host[0]), with_contiguous_scales(case.host[1].mT).mT
    case.check(kernel, (1, 1), "fp32")


@pytest.mark.parametrize("k", [64, 200, 330, 600])
def test_deferred_stores_end_whatever_the_next_tile_is(kernel, numbers, k):
    """Its mainloop may be shorter than the stores, and it may take masked stores itself or lie outside the output."""
    if not kernel["defers_stores"]:
        pytest.skip("stores each tile at once")
    m, n = kernel["tile"][0] * (_native.device_info(0)[2] + 1) - 70, 2 * kernel["tile"][1] + 3
    case, expected = next(random_cases(kernel, numbers, (m, k), (n, k))), poison((m, n + 13), DTYPES["fp16"])
    whole = mxp.to_device(expected)
    with forced(kernel, clusters(kernel)[k % 3 % len(clusters(kernel))]):
        mxp.matmul(*case.device, out=whole[:, :n])
    numbers.on_cpu(mxp.matmul, *case.host, out=expected[:, :n])
    numbers.compare(whole, expected)


def test_fewer_stages_and_other_raster_widths(kernel, numbers):
    (tile_m, tile_n), sms = kernel["tile"], _native.device_info(0)[2]
    m, n = tile_m + 8, 2 * tile_n + 8
    *_, case = random_cases(kernel, numbers, (sms // 4 + 1, m, 400), (n, 400))
    stage_counts = (2, 3) if kernel["family"] == "sm90" else (0, kernel["stages"])
    case.check(
        kernel,
        clusters(kernel)[-1],
        "bf16",
        stages=stage_counts[0],
        raster_width=1,
        before=numbers.draw((sms // 4 + 1, m, n)),
    )
    case.check(kernel, (1, 1), "fp16", stages=stage_counts[1], raster_width=2)


@pytest.mark.full
def test_every_number_of_stages(kernel, numbers):
    if kernel["family"] != "sm90":
        pytest.skip("has one number of stages")
    k = 128 * (kernel["stages"] + 2)
    *_, case = random_cases(kernel, numbers, (9, k), (kernel["tile"][1] * (_native.device_info(0)[2] + 1), k))
    for stages, (cluster, dtype) in zip(range(2, kernel["stages"] + 1), in_turn(kernel), strict=False):
        case.check(kernel, cluster, dtype, stages=stages, raster_width=stages)


def test_views_of_one_address_do_not_share_a_tensor_map(numbers):
    host = numbers.draw((2, 48, 64), "bf16"), numbers.draw((2, 48, 64), "bf16")
    device, out = tuple(map(mxp.to_device, host)), mxp.to_device(np.zeros((2, 64, 64), np.float32))
    views = [
        lambda x: x[:, :24, :32],
        lambda x: x[:, :24, :40],
        lambda x: x[:, :32, :32],
        lambda x: x[:, ::2, :32],
        lambda x: x[:, :32, :24].mT,
        lambda x: x[:1, :24, :32],
        lambda x: x[:, 8:32, :32],
    ]
    for view in views * 2:
        a, w = map(view, device)
        expected = numbers.on_cpu(mxp.matmul, view(host[0]), view(host[1]).mT, out_dtype="fp32")
        numbers.compare(mxp.matmul(a, w.mT, out=out[tuple(map(slice, expected.shape))]), expected)


def test_groups(kernel, numbers):
    tile_m, tile_n = kernel["tile"]
    ends, m, n = [0, 3, 3, 2 * tile_m + 5, 2 * tile_m + 70], 3 * tile_m + 80, tile_n + 8
    *_, case = random_cases(kernel, numbers, (m, 144), (len(ends), n, 144))
    for cluster, dtype in itertools.islice(in_turn(kernel), 2):
        case.check(kernel, cluster, dtype, ends, bias=numbers.draw((len(ends), n)))
    case.check(kernel, clusters(kernel)[-1], "fp16", ends, before=numbers.draw((m, n)))


@pytest.mark.full
@pytest.mark.parametrize("trial", range(2))
def test_random_sizes(kernel, numbers, trial):
    m, n, k = numbers.rng.integers(1, 600, (_native.gemm_kernels().index(kernel) * 2 + 2, 3))[-1 - trial]
    for case, (cluster, dtype) in zip(random_cases(kernel, numbers, (m, k), (n, k)), in_turn(kernel), strict=False):
        case.check(kernel, cluster, dtype)


KINDS = {
    "bf16": ("bf16", None, {}),
    "fp16": ("fp16", None, {}),
    "tf32": ("fp32", None, {"compute": "tf32"}),
    "fp32": ("fp32", None, {}),
    "e4m3-unpromoted": ("e4m3", (None, None), {"promote_every": None}),
    "e5m2-rows": ("e5m2", ((1, -1), (1, -1)), {}),
    "e4m3-blocks": ("e4m3", ((1, 128), (128, 128)), {}),
    "e4m3-tiles-split": ("e4m3", ((1, 128), (1, 128)), {"split_k": 2}),
}


def operands(kind, a, w):
    fmt, blocks, options = KINDS[kind]
    pair = [mxp.quantize(x, fmt, block=blocks[i]) if blocks else cast(x, fmt) for i, x in enumerate((a, w))]
    return *pair, {**options, "out_dtype": "fp32"}


@pytest.mark.parametrize("kind", KINDS)
def test_extreme_and_non_finite_values(rng, kind):
    fmt, blocks, _ = KINDS[kind]
    spread = 4 if blocks else -FORMATS[fmt].min_exponent // 2
    a, w = normal(rng, (40, 300), spread=spread), normal(rng, (136, 300), spread=spread)
    a[0], w[0], a[1], w[1] = 0, -0.0, a[1] * 2.0**-spread, w[1] * 2.0**-spread
    if blocks != (None, None):
        a[2, 5], a[3, 299], w[130, 7] = np.nan, np.inf, -np.inf
    a, w, options = operands(kind, a, w)
    for dtype in OUTPUTS:
        options["out_dtype"] = dtype
        assert_same_bits(
            mxp.matmul(a, w.T, device="cuda", **options), mxp.matmul(a, w.T, emulate=gpu_model(), **options)
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_does_not_depend_on_its_batch(rng, kind):
    a, w, options = operands(kind, normal(rng, (1000, 272)), normal(rng, (136, 272)))
    a, w = mxp.to_device(a), mxp.to_device(w)
    whole = mxp.to_host(mxp.matmul(a, w.T, **options))
    for rows in (slice(257, 258), slice(3, 10), slice(100, 300), 5):
        assert_same_bits(mxp.to_host(mxp.matmul(a[rows], w.T, **options)), whole[rows])


@pytest.mark.parametrize("transposed", list(itertools.product((False, True), repeat=2)), ids=str)
def test_16_bit_transposes_are_not_copied(monkeypatch, numbers, transposed):
    case = Case(numbers, numbers.draw((2, 19, 33), "fp16"), numbers.draw((2, 21, 33), "fp16"), transposed)
    expected = numbers.on_cpu(mxp.matmul, *case.host)
    monkeypatch.delattr(_native, "copy")
    numbers.compare(mxp.matmul(*case.device), expected)


@pytest.mark.parametrize("fmt", ["bf16", "fp16"])
def test_hopper_runs_the_mma_sync_kernels_from_ptx(request, numbers, fmt):
    """As GPUs after it do."""
    if _native.device_info(0)[1] != 90:
        pytest.skip("needs a Hopper GPU")
    if "sm_8" not in _native.BUILD["architectures"]:
        pytest.skip("this build has only Hopper's kernels")
    _native.force_capability(89)
    request.addfinalizer(lambda: _native.force_capability(0))
    a, w = (numbers.draw(shape, fmt) for shape in ((150, 200), (264, 200)))
    for kernel in _native.gemm_kernels(89):
        if kernel["accum_mode"] == "chained":
            for transposed in (False, True):
                Case(numbers, a, w, (transposed, transposed)).check(kernel, (1, 1), fmt)


def test_no_kernel_is_skipped_on_a_gpu_with_no_model():
    name = list(kernels_of(0))[-1]
    tests = [f"{__file__}::{test}[{name}]" for test in ("test_every_main_loop_is_exact_on_integers", "test_groups")]
    program = (
        "import sys, pytest, mixprec; mixprec._ops.tensor_core_models._BY_CAPABILITY.clear(); pytest.main(sys.argv[1:])"
    )
    result = subprocess.run([sys.executable, "-c", program, *tests], capture_output=True, text=True)
    assert " 2 passed in " in result.stdout, result.stdout + result.stderr
