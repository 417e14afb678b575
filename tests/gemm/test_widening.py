"""Products of 16-bit activations by quantised weights on a GPU: the kernels that widen in registers, and the panels.

Each result must have the bits of the GPU's plain product on weights that the CPU dequantised and, where `emulate` has a
model of this GPU, the bits of that model.
"""

import contextlib
import itertools
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from mixprec._ops.tensor_core_models import model_of
from reference.rounding import DTYPES
from support.backends import Device
from support.checks import assert_same_bits, normal

pytestmark = pytest.mark.gpu

SCHEMES = ("e4m3", "e5m2", "mxfp8", "mxfp4", "nvfp4", "int8", "int4")
HALVES = ("bf16", "fp16")
TILES = (8, 16, 32, 64)
GPU = Device()


@contextlib.contextmanager
def forced(**choice):
    _native.force_widening(**choice)
    try:
        yield
    finally:
        _native.force_widening()


def weights(rng, shape, scheme, block=None):
    """Rows and runs of K differ in size, so that a scale from the wrong block shows."""
    sizes = (
        2.0 ** rng.uniform(-3, 0, (*shape[:-1], 1)) * 2.0 ** np.repeat(rng.uniform(-3, 0, shape[-1]), 16)[: shape[-1]]
    )
    return mxp.quantize(np.float32(rng.standard_normal(shape) * sizes), scheme, block=block)


def with_parts(q, data=None, scale=None, tensor_scale=None):
    parts = [own if given is None else given for own, given in ((q.data, data), (q.scale, scale))]
    tensor_scale = q.tensor_scale if tensor_scale is None else tensor_scale
    return mxp.Quantized(*parts, q.block, scheme=q.scheme, tensor_scale=tensor_scale, shape=q.shape)


def padded(q):
    """On the GPU, with rows of codes that start on 16 bytes, and 0xFF, which is NaN in fp8, after each."""
    width = q.data.shape[-1]
    whole = np.full((*q.data.shape[:-1], width // 16 * 16 + 16), 0xFF, np.uint8).view(q.data.dtype)
    whole[..., :width] = q.data
    on_gpu = GPU.put_quantized(q)
    return with_parts(on_gpu, data=GPU.put(whole)[..., :width])


def dequantize_launches():
    return sum(count for name, count in dict(_native.launch_counts()).items() if "dequantize" in name)


def check(x, q, *, placed=None, ends=None, bias=None, start=None, panels=0, **options):
    """x @ q.T, which must take this many panels. With none, it must be widened in registers."""

    def multiply(put, w, **more):
        function, offsets = (mxp.matmul, ()) if ends is None else (mxp.grouped_matmul, (list(ends),))
        arrays = {name: put(value) for name, value in (("bias", bias), ("out", start)) if value is not None}
        return function(put(x), w.mT, *offsets, accumulate=start is not None, **arrays, **options, **more)

    before = dequantize_launches()
    result = GPU.get(multiply(GPU.put, padded(q) if placed is None else placed))
    assert dequantize_launches() - before == panels
    assert_same_bits(result, GPU.get(multiply(GPU.put, GPU.put(q.dequantize(options.get("compute", x.dtype))))))
    if model_of(0):
        assert_same_bits(result, multiply(np.copy, q, emulate="auto"))
    return result


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_tile_at_ragged_sizes(rng, scheme, half):
    q = weights(rng, (69, 555), scheme, (1, 128) if scheme in ("e4m3", "e5m2") else None)
    for tile_m, teams in [*((tile_m, 1) for tile_m in TILES), (8, 2), (16, 2)]:
        with forced(tile_m=tile_m, teams=teams):
            check(normal(rng, (tile_m + 3, 555), half), q, out_dtype="fp32")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_ring_of_stages_wraps(rng, scheme):
    """At this K, rows of byte scales do not start on 4 bytes."""
    x, q = normal(rng, (3, 2880), "bf16"), weights(rng, (20, 2880), scheme)
    for stages, teams in itertools.product((0, 2, 5), (1, 2)):
        with forced(stages=stages, teams=teams):
            check(x, q, placed=GPU.put_quantized(q), out_dtype="fp32")


@pytest.mark.parametrize(
    ("scheme", "block"),
    [
        *(("e4m3", block) for block in (None, (1, -1), (-1, 128), (128, 128), (64, 64), (1, 32), (3, 96), (24, 256))),
        ("int8", (1, 64)),
        ("int4", (1, 32)),
        ("int4", (5, 192)),
        ("int4", (1, -1)),
        ("nvfp4", (16, 16)),
        *((scheme, None) for scheme in ("mxfp8", "mxfp4", "nvfp4")),
    ],
)
def test_blocks(rng, scheme, block):
    x, q = normal(rng, (2, 768), "bf16"), weights(rng, (144, 768), scheme, block)
    check(x, q, out_dtype="fp32")
    by_columns = GPU.put(q.scale.T).T if q.scale.ndim else None
    check(x, q, placed=with_parts(GPU.put_quantized(q), scale=by_columns), split_k=2, out_dtype="fp32")


def every_code(q):
    codes = np.resize(np.arange(256, dtype=np.uint8), q.data.shape)
    return codes.view(q.data.dtype)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4", "nvfp4"])
def test_every_byte_scale(rng, scheme, half):
    """Each row has one scale, and the identity reads each weight back, so that no error can hide in a sum."""
    q = weights(rng, (256, 32), scheme)
    scale = np.repeat(np.arange(256, dtype=np.uint8)[:, None], q.scale.shape[1], 1)
    codes = rng.integers(0, 127, q.data.shape, np.uint8) | rng.integers(0, 2, q.data.shape, np.uint8) << 7
    if scheme != "mxfp8":
        codes[:, :8] = np.arange(8) * 0x22 + 0x10
    # Dividing by 2688 puts many products next to a tie.
    for amax in (1.0, 1.3671875, 0.0218505859375, 3e4, 3e38, 1e-36) if scheme == "nvfp4" else (None,):
        tensor_scale = amax and np.array(1 / (np.float32(2688 / max(amax, 1e-30))), np.float32)
        loaded = with_parts(q, codes.view(q.data.dtype), scale, tensor_scale)
        check(np.eye(32, dtype=DTYPES[half]), loaded, out_dtype="fp32")


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("scheme", ["e4m3", "e5m2", "int8", "int4"])
def test_every_code_narrows_as_dequantize_does(rng, scheme, half):
    """Each row has one code. The scales take the largest codes to the type's limit, past it, and to subnormals."""
    q = weights(rng, (256, 32), scheme, (1, -1))
    codes = np.zeros(q.data.shape, np.uint8)
    codes[:, 1] = np.arange(256)
    top = {"e4m3": 448, "e5m2": 57344, "int8": 128, "int4": 8}[scheme]
    limit = 2.0 ** (128 if half == "bf16" else 16) / top
    x = np.eye(4, 32, 1, DTYPES[half])
    for scale in (
        0.3,
        -0.0,
        limit * 0.9999,
        limit * 1.003,
        limit * 1.2,
        mxp.finfo(half).smallest_normal / 9,
        np.inf,
        np.nan,
    ):
        check(x, with_parts(q, codes.view(q.data.dtype), np.full(q.scale.shape, scale, np.float32)), out_dtype="fp32")


@pytest.mark.parametrize("scheme", ["e4m3", "nvfp4"])
def test_non_finite_activations_stay_in_their_rows(rng, scheme):
    x = normal(rng, (11, 300), "fp16")
    x[1, 299], x[9, 7] = np.inf, np.nan
    result = check(x, weights(rng, (20, 300), scheme), split_k=2)
    assert np.isfinite(result).all(1).tolist() == [row not in (1, 9) for row in range(11)]


@pytest.mark.parametrize("choice", [{"teams": 1}, {"teams": 2}, {"panel_bytes": 1}], ids=["alone", "relay", "panels"])
class TestOptions:
    @pytest.mark.parametrize(("scheme", "out"), [("e4m3", "fp32"), ("mxfp4", "bf16"), ("int4", "fp16")])
    def test_the_epilogue(self, rng, choice, scheme, out):
        x, q = normal(rng, (9, 288), "bf16"), weights(rng, (39, 288), scheme)
        terms = {"bias": normal(rng, (39,), out), "start": normal(rng, (9, 39), out)}
        with forced(**choice):
            check(x, q, **terms, panels=3 * ("panel_bytes" in choice))
            check(np.float32(x), q, **terms, compute="fp16", split_k=3, panels=3 * ("panel_bytes" in choice))

    @pytest.mark.parametrize("scheme", SCHEMES)
    def test_groups(self, rng, choice, scheme):
        x, q = normal(rng, (45, 160), "bf16"), weights(rng, (4, 24, 160), scheme)
        with forced(**choice):
            check(x, q, ends=(0, 3, 3, 40), bias=normal(rng, (4, 24), "fp32"), panels=2 * ("panel_bytes" in choice))

    @pytest.mark.parametrize("scheme", ["e4m3", "nvfp4"])
    def test_stacks(self, rng, choice, scheme):
        with forced(**choice):
            for x_stack, w_stack in [((2, 3), ()), ((2, 1), (3,)), ((), (2,))]:
                x, q = normal(rng, (*x_stack, 5, 96), "bf16"), weights(rng, (*w_stack, 24, 96), scheme)
                check(x, q, panels=2 * ("panel_bytes" in choice))

    @pytest.mark.parametrize("scheme", ["e4m3", "mxfp4"])
    def test_weights_on_the_left_and_outputs_by_columns(self, rng, choice, scheme):
        x, q = normal(rng, (5, 96), "bf16"), weights(rng, (24, 96), scheme)
        expected = check(x, q)
        x, q, out = GPU.put(x), GPU.put_quantized(q), GPU.put(np.zeros_like(expected.T))
        with forced(**choice):
            assert_same_bits(GPU.get(mxp.matmul(q, x.T)), expected.T)
            mxp.matmul(GPU.put(GPU.get(x).T).T, q.T, out=out.T)
        assert_same_bits(GPU.get(out), expected.T)


def test_plain_fp8_weights_are_widened_in_registers(rng):
    x, w = normal(rng, (3, 160), "bf16"), normal(rng, (20, 160), "e4m3")
    before = dict(_native.launch_counts())
    result = mxp.matmul(GPU.put(x), GPU.put(w).T)
    assert dict(_native.launch_counts()) == before
    assert_same_bits(GPU.get(result), GPU.get(mxp.matmul(GPU.put(x), GPU.put(w.astype(x.dtype)).T)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_other_layouts_go_by_panels(rng, scheme):
    x, q = normal(rng, (3, 37), "bf16"), weights(rng, (37, 37), scheme)
    for limit, panels in ((0, 1), (1, 3)):
        with forced(panel_bytes=limit):
            check(x, q, placed=GPU.put_quantized(q), panels=panels)
    # The blocks and the pairs of codes now run across K.
    x, q = normal(rng, (3, 16), "bf16"), weights(rng, (16, 255), scheme, (1, 128) if scheme[0] in "ei" else None)
    with forced(panel_bytes=2 * 16 * 128):
        check(x, q.T, placed=GPU.put_quantized(q).T, panels=2)


def test_short_blocks_and_many_rows_go_by_panels(rng):
    check(normal(rng, (3, 64), "bf16"), weights(rng, (8, 64), "e4m3", (1, 8)), panels=1)
    check(normal(rng, (1024, 32), "bf16"), weights(rng, (8, 32), "e4m3"), panels=1)


ONE_PRODUCT = """
import sys
import numpy as np, mixprec as mxp
q = mxp.to_device(mxp.quantize(np.random.default_rng(0).normal(0, 0.02, (128, 4096)), sys.argv[1]))
mxp.to_host(mxp.matmul(mxp.to_device(mxp.cast(np.ones((1, 4096)), sys.argv[2])), q.T))
print(q.data.size, q.scale.size * q.scale.dtype.itemsize)
"""


@pytest.mark.skipif("PTXSIM_STATS" not in os.environ, reason="only the simulator counts a launch's bytes")
@pytest.mark.parametrize(("scheme", "half"), [*((scheme, "bf16") for scheme in SCHEMES), ("nvfp4", "fp16")])
def test_one_launch_reads_the_packed_bytes_once(scheme, half):
    """A second sum by the exact rule would read them again, so this also shows that ordinary weights need none."""
    command = [sys.executable, "-c", ONE_PRODUCT, scheme, half]
    run = subprocess.run(command, env={**os.environ, "PTXSIM_STATS": "1"}, capture_output=True, text=True, check=True)
    codes, scales = map(int, run.stdout.split()[-2:])
    (kernel,) = re.findall(r"stats: .*?(\w+_kernel)", run.stderr)
    stats = {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+)\s", run.stderr)}
    assert kernel == "widening_kernel"
    # Each of the two tiles reads the activations. A single scale is read once for each row and stage.
    activations, most_scales = 2 * 2 * 4096, max(scales, 4 * codes // 128) + 1024
    assert codes + activations <= stats["global_read"] <= codes + activations + most_scales
    assert stats["global_written"] == 2 * 128
    assert stats["local_bytes"] == 0
    assert stats["bank_conflict_ratio"] < 1.02  # The scales choose their entries of the table.


@pytest.mark.parametrize("allocator", ["pool", "malloc_async"])
def test_a_cupy_graph_holds_one_panel_and_replays_its_own_results(rng, allocator):
    cupy = pytest.importorskip("cupy")
    q, pool = weights(rng, (1024, 256), "int4"), cupy.cuda.MemoryPool()
    x = cupy.zeros((3, 256), np.float16)
    w, panel_bytes = mxp.asarray(q, like=x), 256 * 256 * 2
    with cupy.cuda.Stream(non_blocking=True) as stream, forced(panel_bytes=panel_bytes):
        cupy.cuda.runtime.deviceSynchronize()
        stream.begin_capture()
        with cupy.cuda.using_allocator(pool.malloc if allocator == "pool" else cupy.cuda.malloc_async):
            results = [mxp.matmul(x, w.T) for _ in range(3)]
        graph = stream.end_capture()
        assert pool.used_bytes() < 2 * panel_bytes  # The three calls make twelve panels.
        for _ in range(2):
            x.set(values := normal(rng, (3, 256), "fp16"), stream)
            graph.launch(stream)
            expected = GPU.get(mxp.matmul(GPU.put(values), GPU.put(q.dequantize("fp16")).T))
            for result in results:
                assert_same_bits(result.get(stream), expected)
