"""The cost model, the order of the tiles and their addresses: host code, which needs no GPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from mixprec import _native
from mixprec._bench.cases import gemms
from mixprec._bench.cases.gemms import Gemm
from mixprec._core import formats
from support.cli_tools import text_of

pytestmark = pytest.mark.skipif(not _native.HAS_CUDA, reason="this build has no CUDA")

H100, A100, ADA = (90, 132), (80, 108), (89, 128)


def best(kind, m, n, k, gpu=H100, **options):
    return gemms.plans(Gemm(kind, m, n, k, **options), *gpu)[0]


def test_every_kernel_is_the_choice_for_some_product():
    kinds = ("bf16", "e4m3 blocks", "e4m3 tiles +=", "e4m3 per tensor", "fp32")
    shapes = itertools.product((8, 64, 128, 1024, 3072, 4096), (1024, 2048, 3072, 4096, 8192), (128, 512, 4096))
    chosen = {best(kind, *shape, gpu)["kernel"] for shape in shapes for kind in kinds for gpu in (H100, A100, ADA)}
    assert [kernel for kernel in _native.gemm_kernels() if kernel["kernel"] not in chosen] == []


@pytest.mark.parametrize(("capability", "kib"), [(80, 163), (86, 99), (87, 163), (89, 99), (90, 227), (120, 99)])
def test_kernels_fit_their_gpus_shared_memory(capability, kib):
    planned = [plan for kind in gemms.KINDS for plan in gemms.plans(Gemm(kind, 4096, 4096, 4096), capability, 84)]
    assert {each["name"] for each in planned} == {each["name"] for each in _native.gemm_kernels(capability)}
    assert max(each["smem_bytes"] for each in planned) <= kib * 1024


def test_only_an_a100_takes_the_deep_stages():
    depths = [best("bf16", 8192, 8192, 8192, gpu)["tile_k_bytes"] for gpu in (A100, (86, 84), ADA)]
    assert depths == [128, 64, 64]


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
def test_every_gpu_gets_its_own_family(capability):
    for gemm in gemms.GEMMS:
        assert {plan["family"] for plan in gemms.plans(gemm, capability, 84)} == {
            "sm90" if capability == 90 else "sm80"
        }


@pytest.mark.parametrize("kind", ["bf16", "tf32", "e4m3 blocks", "e4m3 per tensor", "e4m3 unpromoted"])
def test_large_products_take_the_large_tile_and_multicast(kind):
    plan = best(kind, 4096, 4096, 4096)
    assert (sorted(plan["tile"]), sorted(plan["cluster"])) == ([128, 256], [1, 2])
    assert plan["wave_efficiency"] == pytest.approx(512 / (4 * 132))


@pytest.mark.parametrize("kind", ["bf16", "e4m3 blocks", "e4m3 per row"])
@pytest.mark.parametrize("n", [2048, 4096, 7168, 8192])
@pytest.mark.parametrize("m", [1, 16, 64, 128])
def test_few_rows_stream_b_from_most_sms(kind, m, n):
    plan = best(kind, m, n, 8192)
    assert plan["cluster_tiles"] * plan["cluster"][0] * plan["cluster"][1] >= 0.8 * 132


def test_short_k_hides_its_epilogue():
    assert best("bf16", 4096, 16384, 512)["ping_pong"] is True


@pytest.mark.parametrize(
    ("kind", "m", "k", "stages"),
    [
        ("bf16", 4096, 4096, 4),  # It defers its stores instead.
        ("e4m3 per tensor", 4096, 4096, 3),
        ("e4m3 per tensor", 4096, 16384, 4),  # Stores are rare.
        ("e4m3 per tensor", 512, 4096, 4),  # No tile follows another.
        ("tf32", 4096, 2048, 4),  # One stage is too little room for float32.
    ],
)
def test_the_large_tile_trades_a_stage_for_store_buffers(kind, m, k, stages):
    plans = gemms.plans(Gemm(kind, m, 4096, k), *H100)
    assert {plan["stages"] for plan in plans if sorted(plan["tile"]) == [128, 256]} == {stages}


def test_a_nearly_empty_last_wave_is_avoided():
    plan = best("bf16", 2176, 2048, 4096)
    assert plan["balanced"] or plan["tile"] != (128, 256)  # That is 136 tiles.


@pytest.mark.parametrize(
    "gemm",
    [
        Gemm("bf16", 2048, 2048, 4096),  # One wave at most.
        Gemm("bf16", 2176, 2048, 64),  # One stage.
        Gemm("bf16", 2176, 2048, 4096, groups=2),
        Gemm("bf16", 2176, 2048, 4096, split_k=2),
    ],
    ids=lambda gemm: gemm.name,
)
def test_some_products_have_no_balanced_plan_for_the_large_tile(gemm):
    def has_one(gemm):
        return any(plan["balanced"] and plan["tile"] == (128, 256) for plan in gemms.plans(gemm, *H100))

    assert not has_one(gemm)
    assert has_one(Gemm("bf16", 2176, 2048, 4096))


def test_equal_groups_are_priced_too():
    """Groups of 160 rows need two tiles of 128 each, though ragged ones of that mean would need 1.75."""
    plans = gemms.plans(Gemm("bf16", 160 * 33, 512, 4096, groups=33), *H100)
    (plan,) = (each for each in plans if (each["tile"], each["cluster"]) == ((128, 256), (1, 1)))
    assert plan["wave_efficiency"] == 1


def test_no_large_benchmark_wastes_much_of_an_h100():
    for gemm in gemms.GEMMS:
        assert gemm.m < 1024 or gemms.plans(gemm, *H100)[0]["wave_efficiency"] >= 0.7


def test_split_k_makes_more_and_shorter_tiles():
    whole, split = best("bf16", 128, 128, 32768), best("bf16", 128, 128, 32768, split_k=32)
    assert split["cluster_tiles"] > 4 * whole["cluster_tiles"]
    assert split["clocks"] < whole["clocks"] / 4


def test_the_table_can_be_printed():
    lines = text_of("bench", "--plans", "sm_90x132", "--all").splitlines()
    assert len(lines) == 1 + len(gemms.GEMMS)
    assert lines[1].split() == ["bf16", "4096x4096x4096", "128x256/2x1", "4", "0.97"]


def dense_product(batch, m, n, k, k_per_split=0):
    """e4m3 in 1x128 tiles, with every array at address 0. B is broadcast along the last batch axis."""

    def dense(type_, rows, columns, lengths):
        size = type_.dtype.itemsize
        matrix = rows * columns * size
        strides = [matrix * lengths[1] * lengths[2], matrix * lengths[2], matrix]
        return (
            0,
            type_.code,
            *(s * (count > 1) for s, count in zip(strides, lengths, strict=True)),
            columns * size,
            size,
        )

    a, b = dense(formats.E4M3, m, k, batch), dense(formats.E4M3, n, k, (*batch[:2], 1))
    scales, out = dense(formats.FP32, m, k // 128, batch), dense(formats.FP32, m, n, batch)
    partials = dense(formats.FP32, m, n, (2, *batch[1:]))
    return (
        (a, scales, b, None, out, None, None, partials),
        (1, n),
        (*batch, m, n, k),
        (_native.Accumulation.block_scaled, 128, k_per_split),
        (0, 0, 0),
    )


def tiles(product, gpu, cluster_tiles=None):
    plan = _native.gemm_plans(product, *gpu)[0]
    ranks = range(plan["cluster"][0] * plan["cluster"][1])
    chosen = range(plan["cluster_tiles"]) if cluster_tiles is None else cluster_tiles(plan["cluster_tiles"])
    return plan, [_native.gemm_tile(product, *gpu, cluster_tile, rank) for cluster_tile in chosen for rank in ranks]


@pytest.mark.parametrize("gpu", [H100, ADA, (90, 6)], ids=str)
@pytest.mark.parametrize(
    ("batch", "m", "n"), [((1, 1, 1), 5000, 3000), ((2, 3, 2), 700, 900), ((1, 1, 5), 3, 4100)], ids=str
)
def test_the_order_visits_every_tile_once(gpu, batch, m, n):
    plan, found = tiles(dense_product(batch, m, n, 4096), gpu)
    inside = [
        (*tile["batch_coord"], tile["row"], tile["column"]) for tile in found if tile["row"] < m and tile["column"] < n
    ]
    corners = itertools.product(*map(range, batch), range(0, m, plan["tile"][0]), range(0, n, plan["tile"][1]))
    assert sorted(inside) == list(corners)


@pytest.mark.parametrize("gpu", [H100, ADA], ids=str)
@pytest.mark.parametrize(
    ("batch", "m", "n", "k", "k_per_split"),
    [
        ((1, 1, 1), 2**17 + 5, 2**16 + 9, 2**16, 0),
        ((1, 1, 1), 2**31 - 1024, 8, 256, 0),
        ((1, 1, 1), 8, 2**31 - 1024, 256, 0),
        ((3, 50, 70), 1000, 1000, 1024, 0),
        ((1, 2, 3), 300, 300, 2**31 - 1024, 2**30),
    ],
    ids=str,
)
def test_addresses_past_2_to_the_32(gpu, batch, m, n, k, k_per_split):
    _, found = tiles(
        dense_product(batch, m, n, k, k_per_split), gpu, lambda count: range(count - 1, -1, -(count // 500 + 1))
    )
    for tile in found:
        (first, second, third), row, column = tile["batch_coord"], tile["row"], tile["column"]
        start, outer = (first * k_per_split, second) if k_per_split else (0, first * batch[1] + second)
        assert (tile["k"], tile["k_size"]) == (start, min(k_per_split or k, k - start))
        assert min(row, column) >= 0
        assert tile["a"] == ((outer * batch[2] + third) * m + row) * k + start
        assert tile["a_scale"] == tile["a"] // 128 * 4
        assert tile["b"] == (outer * n + column) * k + start
        assert tile["out"] == ((((first * batch[1] + second) * batch[2] + third) * m + row) * n + column) * 4
    assert max(max(tile["a"], tile["b"], tile["out"]) for tile in found) > 2**32


@pytest.fixture
def force():
    yield _native.force_gemm_plan
    _native.force_gemm_plan(None)


def first_corners(product, count, gpu=H100):
    return [(tile["row"], tile["column"]) for tile in (_native.gemm_tile(product, *gpu, i, 0) for i in range(count))]


@pytest.mark.parametrize("raster_width", [1, 3, 8, 1000])
def test_a_forced_raster_width_holds_on_its_thread_until_cleared(force, raster_width):
    product = dense_product((1, 1, 1), 4096, 1024, 4096)
    free, plan = first_corners(product, 16), _native.gemm_plans(product, *H100)[-1]
    force(plan["kernel"], raster_width=raster_width)
    (tile_m, tile_n), width = plan["tile"], min(raster_width, 1024 // plan["tile"][1])
    assert first_corners(product, 16) == [(i // width * tile_m, i % width * tile_n) for i in range(16)]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(first_corners, product, 16).result() == free
    force(None)
    assert first_corners(product, 16) == free


def test_remembered_plans_are_the_cheapest():
    """More products than are remembered, twice over."""
    for m, k, gpu in 2 * list(itertools.product(range(600, 9000, 11), (128, 4096), (H100, (90, 114), ADA))):
        product = dense_product((1, 1, 1), m, 8192, k)
        plan = _native.gemm_plans(product, *gpu)[0]
        corner = first_corners(product, plan["raster_width"] + 1, gpu)[-1]
        assert corner == (plan["tile"][0] * plan["cluster"][0], 0)


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (-1, {}, "kernel must be from 0"),
        (1000, {}, "kernel must be from 0"),
        ("sm90", {"cluster": (2, 2)}, "cluster must be"),
        ("sm80", {"cluster": (2, 1)}, "cluster must be"),
        ("sm90", {"stages": 1}, "stages must be from 2 to 4, got 1"),
        ("sm90", {"stages": 5}, "stages must be from 2 to 4, got 5"),
        ("sm80", {"stages": 3}, "stages must be from 4 to 4, got 3"),
        ("sm90", {"raster_width": -1}, "raster_width must be from 0"),
    ],
    ids=str,
)
def test_bad_forced_plans_are_refused(force, kernel, options, message):
    index = next((each["kernel"] for each in _native.gemm_kernels() if each["family"] == kernel), kernel)
    with pytest.raises(ValueError, match=message):
        force(index, **options)


def test_a_product_with_too_many_tiles_is_refused():
    with pytest.raises(ValueError, match="too large for one launch"):
        _native.gemm_plans(dense_product((1, 1, 1), 2**30, 2**30, 128), *H100)
