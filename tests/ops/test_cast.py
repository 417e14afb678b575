import numpy as np
import pytest

import mixprec as mxp
from reference import philox
from reference import rounding as reference
from reference.rounding import DTYPES, FORMATS
from support.checks import BF16, ROUNDINGS, assert_same_bits, assert_values, bits, misaligned, normal, poison, views_for

SEED = 0x0123456789ABCDEF
NARROW = ["tf32", "bf16", "fp16", "e4m3", "e5m2"]


def rounding_options(rounding):
    return {"rounding": rounding, "rng": mxp.Generator(SEED) if rounding == "stochastic" else None}


def check(backend, x, fmt, rounding="nearest", saturate=False, view=lambda x: x):
    result = mxp.cast(view(backend.put(x)), fmt, saturate=saturate, **rounding_options(rounding), **backend.options)
    random_bits = philox.random_bits(view(x).shape, SEED) if rounding == "stochastic" else None
    assert_same_bits(backend.get(result), reference.cast(view(x), fmt, rounding, saturate, random_bits))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("source", ["bf16", "fp16", "e4m3", "e5m2"])
def test_every_code(kernels, source, fmt, rounding):
    for saturate in (False, True):
        check(kernels, reference.every_code(source), fmt, rounding, saturate)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("fmt", [pytest.param("tf32", marks=pytest.mark.full), *NARROW[1:]])
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_every_boundary_and_its_neighbours(kernels, source, fmt, rounding):
    for saturate in (False, True):
        check(kernels, reference.boundaries(fmt, source), fmt, rounding, saturate)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("fmt", FORMATS)
def test_random_bit_patterns(kernels, rng, fmt, rounding):
    singles = rng.integers(0, 1 << 32, 30_001, np.uint32)
    singles[::3] &= 0xFFFFF000  # Ties of tf32.
    singles[:6] = [0x7F7FFFFF, 0xFF7FF000, 0x7F800000, 0xFF800001, 0x7FFFFFFF, 1]
    singles = singles.view(np.float32)
    # Doubles of any size, doubles near float32's range, and float32's ties with their neighbours.
    ties = bits(reference.values(singles)) + np.uint64((1 << 28) - 1) + rng.integers(0, 3, singles.size, np.uint64)
    doubles = np.concatenate([rng.integers(0, 1 << 64, 5000, np.uint64), bits(normal(rng, 20_000, "fp64", 160)), ties])
    for saturate in (False, True):
        check(kernels, singles, fmt, rounding, saturate)
        check(kernels, doubles.view(np.float64), fmt, rounding, saturate)


@pytest.mark.parametrize(
    ("x", "fmt", "options", "expected"),
    [
        (np.float64([2 + 2**-7 + 2**-35]), "bf16", {}, [2.015625]),
        (np.float64([17 + 2**-30]), "e4m3", {}, [18]),
        (np.float32([2**-10, 1.5 * 2**-10, -(2**-11)]), "e4m3", {}, [0, 2**-9, -0.0]),
        (np.float32([464, 464.5, 1e6]), "e4m3", {"saturate": True}, [448, 448, 448]),
        (np.float32([464, 464.5, 1e6]), "e4m3", {}, [448, np.nan, np.nan]),
        (np.float32([np.inf, -np.inf, np.nan]), "e4m3", {"saturate": True}, [448, -448, np.nan]),
        (np.float32([np.inf, -np.inf, np.nan]), "e4m3", {}, [np.nan, np.nan, np.nan]),
        (np.float32([1e6, -np.inf]), "fp16", {"rounding": "toward_zero"}, [65504, -np.inf]),
    ],
)
def test_known_values(backend, x, fmt, options, expected):
    assert_values(backend.get(mxp.cast(backend.put(x), fmt, **options, **backend.options)), expected)


def test_python_numbers_count_as_float64():
    assert_values(mxp.cast(2 + 2**-7 + 2**-35, "bf16"), 2.015625)
    assert_values(mxp.cast([[2**30 + 2**22 + 1, 10**30]], "bf16"), [[2**30 + 2**23, float(BF16(1e30))]])
    assert_values(mxp.cast(np.float32(17), "e4m3"), 16)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (7,), (2, 3, 5, 7), (65_537,)])
def test_shapes(backend, rng, shape):
    for fmt in ("bf16", "e4m3"):
        check(backend, normal(rng, shape), fmt, "stochastic")


@pytest.mark.parametrize(("source", "fmt"), [("fp32", "bf16"), ("bf16", "e4m3"), ("e5m2", "fp32"), ("fp64", "fp16")])
def test_a_view_gives_the_result_of_its_copy(backend, rng, source, fmt):
    for view in views_for(backend):
        check(backend, normal(rng, (37, 70), source, 4), fmt, "stochastic", view=view)


def test_broadcast_misaligned_and_byte_swapped_input(rng):
    x = normal(rng, (5, 33))
    assert_same_bits(mxp.cast(np.broadcast_to(x[0], x.shape), "bf16"), np.tile(x[0].astype(BF16), (5, 1)))
    assert_same_bits(mxp.cast(misaligned(x), "bf16", out=misaligned(np.zeros(x.shape, BF16))), x.astype(BF16))
    assert_same_bits(mxp.cast(x.astype(">f4"), "bf16"), x.astype(BF16))


@pytest.mark.parametrize("fmt", ["fp32", "bf16", "e4m3"])
def test_any_view_can_be_written(backend, rng, fmt):
    for view in views_for(backend):
        expected = poison((37, 70), DTYPES[fmt])
        whole, x = backend.put(expected), normal(rng, view(expected).shape)
        out = view(whole)
        assert mxp.cast(backend.put(x), fmt, out=out, **backend.options) is out
        view(expected)[...] = reference.cast(x, fmt)
        assert_same_bits(backend.get(whole), expected)


@pytest.mark.parametrize("count", [1, 100, 258, 4099])
@pytest.mark.parametrize(("source", "fmt"), [("fp32", "e4m3"), ("bf16", "e5m2"), ("e4m3", "fp32"), ("fp32", "fp16")])
def test_every_alignment_of_input_and_output(kernels, rng, source, fmt, count):
    x = normal(rng, count + 20, source)
    on_device = kernels.put(x)
    for first, start in [(0, 3), (1, 0), (1, 1), (4, 8), (7, 16), (16, 5)]:
        expected = poison(count + 20, DTYPES[fmt])
        whole = kernels.put(expected)
        mxp.cast(
            on_device[first : first + count], fmt, out=whole[start : start + count], **rounding_options("stochastic")
        )
        random_bits = philox.random_bits((count,), SEED)
        expected[start : start + count] = reference.cast(
            x[first : first + count], fmt, "stochastic", random_bits=random_bits
        )
        assert_same_bits(kernels.get(whole), expected)


def test_interleaved_input_and_output_do_not_overlap(library):
    x = library.put(np.float32([1.0001, 0, 3.0001, 0]))
    mxp.cast(x[::2], "tf32", out=x[1::2])
    assert_values(library.get(x), np.float32([1.0001, 1, 3.0001, 3]))


@pytest.mark.parametrize("start", [0, 1, 16])
def test_outputs_large_enough_to_stream(cpu_isa, rng, start):
    x = rng.integers(0, 0x7F80, 9_000_001, np.uint16).view(BF16)
    wide = mxp.cast(x, "fp32", out=np.empty(x.size + start, np.float32)[start:])
    assert_same_bits(wide, x.astype(np.float32))
    assert_same_bits(mxp.cast(wide, "bf16", out=np.empty(x.size + start, BF16)[start:]), x)


@pytest.mark.full
@pytest.mark.parametrize("fmt", NARROW)
def test_every_float32(fmt):
    step = 1 << 16 if fmt == "tf32" else 1 << 22
    offsets = np.arange(step, dtype=np.uint32)
    for first in range(0, 1 << 32, step):
        x = (offsets + np.uint32(first)).view(np.float32)
        with np.errstate(all="ignore"):
            expected = reference.cast(x, fmt) if fmt == "tf32" else x.astype(DTYPES[fmt])
            result = mxp.cast(x, fmt)
            differ = bits(result) != bits(expected)
            assert np.all(np.isnan(result[differ]) & np.isnan(expected[differ])), hex(first)
