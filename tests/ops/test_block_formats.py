"""Quantising to the block and integer formats, and back."""

import numpy as np
import pytest

import mixprec as mxp
from reference import block_formats as reference
from reference import philox
from support.backends import NumPy
from support.checks import ROUNDINGS, assert_same_bits, assert_values, misaligned, normal, poison, uneven, views_for

SCHEMES = list(reference.BLOCKS)
OTHER_BLOCKS = [
    ("nvfp4", (16, 16)),
    *(("int8", block) for block in [(1, 32), (128, 128), (-1, 1), (-1, -1), (3, 5), (1, 1), (200, 48)]),
    *(("int4", block) for block in [(1, -1), (1, 64), (1, 96), (3, 10), (-1, 2)]),
]
SEED = 11


def assert_parts(backend, q, expected):
    assert_same_bits(backend.get(q.scale), expected.scale)
    assert_same_bits(backend.get(q.data), expected.data)
    assert (q.tensor_scale is None) == (expected.tensor_scale is None)
    if q.tensor_scale is not None:
        assert_same_bits(backend.get(q.tensor_scale), expected.tensor_scale)


def check(backend, x, scheme, block=None, rounding="nearest", view=lambda x: x, **rule):
    """Both functions against the reference. Each element draws the same random bits in every result."""
    shown, given = view(x), view(backend.put(x))
    bits = philox.random_bits(shown.shape, SEED)
    expected = reference.quantize(shown, scheme, block, rounding, bits, **rule)

    def call(function):
        rng = mxp.Generator(SEED) if rounding == "stochastic" else None
        return function(given, scheme, block=block, rounding=rounding, rng=rng, **rule, **backend.options)

    q = call(mxp.quantize)
    assert (q.shape, q.scheme, q.block) == (shown.shape, scheme, block or reference.BLOCKS[scheme])
    assert_parts(backend, q, expected)
    if shown.ndim > 1:
        direct, transposed = call(mxp.quantize_with_transpose)
        assert_parts(backend, direct, expected)
        assert_parts(backend, transposed, reference.quantize(shown.mT, scheme, block, rounding, bits.mT, **rule))
        assert transposed.shape == shown.mT.shape
    return q


def put_parts(backend, parts, scheme, shape, block=None):
    data, scale, tensor_scale = (None if part is None else backend.put(part) for part in parts)
    return mxp.Quantized(data, scale, block, scheme=scheme, tensor_scale=tensor_scale, shape=shape)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_e2m1_around_every_code_and_tie(kernels, rounding):
    """The first value of each block fixes its scale at 1, and those from 6 on saturate."""
    marks = np.arange(31, dtype=np.float32) / 4
    rows = [np.insert(near, 0, 7.9) for near in (np.nextafter(marks, -1), marks, np.nextafter(marks, 8))]
    check(kernels, np.float32([*rows, *np.negative(rows)]), "mxfp4", rounding=rounding, scale_rule="floor")


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_types_and_roundings(kernels, rng, scheme, rounding):
    for source, shape in [("fp32", (18, 528)), ("bf16", (130, 160)), ("fp16", (5, 64)), ("bf16", (2, 33, 37))]:
        check(kernels, uneven(rng, shape, source), scheme, rounding=rounding)
    for source in ("fp64", "e4m3"):
        check(kernels, uneven(rng, (3, 48), source), scheme, rounding=rounding)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_shapes(processor, rng, scheme):
    for shape in [(1,), (77,), (1, 1), (1, 129), (129, 1), (3, 16), (2, 3, 1, 32), (3, 2880), (2, 17000), (1, 4099)]:
        check(processor, uneven(rng, shape, "bf16"), scheme, rounding="stochastic")


@pytest.mark.parametrize(("scheme", "block"), OTHER_BLOCKS, ids=str)
def test_other_blocks(kernels, rng, scheme, block):
    check(kernels, uneven(rng, (2, 131, 35)), scheme, block, "stochastic")
    check(kernels, uneven(rng, (17, 576), "bf16"), scheme, block)


@pytest.mark.parametrize(("scheme", "block"), [*((each, None) for each in SCHEMES), *OTHER_BLOCKS], ids=str)
def test_arrays_that_take_many_tiles_and_tasks(cpu_isa, rng, scheme, block):
    check(NumPy(), uneven(rng, (261, 2310)), scheme, block)


def test_a_row_longer_than_a_tile(rng):
    check(NumPy(), uneven(rng, (2, 300_001)), "int4", (1, -1))


@pytest.mark.parametrize("rule", ["up", "floor", "even"])
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4"])
def test_scale_rules_in_every_binade(kernels, rng, scheme, rule):
    mantissas = np.int32([0, 1, 0x400000, 0x400001, 0x5FFFFF, 0x600000, 0x600001, 0x77FFFF, 0x780000, 0x7FFFFF])
    amaxes = (np.arange(255, dtype=np.int32)[:, None] << 23 | mantissas).view(np.float32).reshape(-1, 1)
    x = np.float32(rng.uniform(-1, 1, (len(amaxes), 32))) * amaxes
    x[:, 5:6] = amaxes
    q = mxp.quantize(kernels.put(x), scheme, scale_rule=rule)
    assert_parts(kernels, q, reference.quantize(x, scheme, scale_rule=rule))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zero_tiny_huge_and_non_finite_blocks(kernels, rng, scheme):
    sizes = np.float32([0, -0.0, 1e-45, 1e-41, 1e-38, 1e-30, 1, 1e30, np.finfo(np.float32).max])[:, None]
    x = np.float32(rng.uniform(-1, 1, (len(sizes), 144))) * sizes
    x[:, 3:4] = -sizes
    for part in (x, x[:2], x[:3], x[:5], x[-1:]):
        check(kernels, part, scheme, rounding="stochastic")
        values = kernels.get(check(kernels, part, scheme).dequantize())
        assert np.isfinite(values[:-1]).all()
    for bad in (np.nan, np.inf, -np.inf):
        x[6, 140] = bad
        is_nan = np.isnan(kernels.get(check(kernels, x, scheme).dequantize()))
        expected = np.full(x.shape, scheme == "nvfp4")
        expected[6, 0 if scheme == "int8" else 128 :] = True
        np.testing.assert_array_equal(is_nan, expected)
    if scheme.startswith("int"):
        check(kernels, x, scheme, (2, 6))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_empty_arrays(processor, scheme):
    for shape in [(0, 32), (3, 0), (0, 2, 5)]:
        x = processor.put(np.zeros(shape, np.float32))
        for q in (mxp.quantize(x, scheme), *mxp.quantize_with_transpose(x, scheme)):
            assert processor.get(q.dequantize()).shape == q.shape
            assert q.shape in (shape, (*shape[:-2], shape[-1], shape[-2]))
            assert_values(processor.get(q.scale).astype(np.float32), 1)
            assert scheme != "nvfp4" or processor.get(q.tensor_scale) == 1


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "int8"])
def test_views_in_every_library(backend, rng, scheme):
    for view in views_for(backend):
        check(backend, uneven(rng, (12, 70), "bf16"), scheme, view=view)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_out_may_have_any_strides(library, rng, scheme):
    x = uneven(rng, (9, 131))
    expected = [reference.quantize(each, scheme) for each in (x, x.T)]
    outs = []
    for (data, scale, tensor_scale), shape in zip(expected, (x.shape, x.T.shape), strict=True):
        data, scale = (library.put(poison(part.T.shape, part.dtype)).T for part in (data, scale))
        tensor_scale = None if tensor_scale is None else library.put(np.float32(7))
        outs.append(mxp.Quantized(data, scale, scheme=scheme, tensor_scale=tensor_scale, shape=shape))
    assert mxp.quantize(library.put(-x), scheme, out=outs[0]) is outs[0]
    assert_parts(library, outs[0], reference.quantize(-x, scheme))
    mxp.quantize_with_transpose(library.put(x), scheme, out=outs)
    for out, parts in zip(outs, expected, strict=True):
        assert_parts(library, out, parts)


def test_the_options_of_float32_scales_apply_to_integers(processor):
    x = processor.put(np.float32([[3, -1]]))
    assert processor.get(mxp.quantize(x, "int8", power_of_two=True).scale) == 1 / 32
    assert processor.get(mxp.quantize(x, "int4", amax_floor=15.0).scale) == 2


@pytest.mark.parametrize("scheme", SCHEMES)
def test_stochastic_rounding_has_no_bias(scheme):
    x = np.tile(np.float32([6, 0.1, -0.3, 1.3, 2.7, -4.4, *[0] * 10]), (40_000, 1))
    values = mxp.quantize(x, scheme, rounding="stochastic", rng=mxp.Generator(0)).dequantize()
    np.testing.assert_allclose(values.mean(axis=0, dtype=np.float64)[1:], x[0, 1:], atol=0.02)


@pytest.mark.parametrize(("scheme", "block"), [*((each, None) for each in SCHEMES), *OTHER_BLOCKS], ids=str)
def test_dequantize(kernels, rng, scheme, block):
    for shape, dtype in [((2, 19, 160), "fp16"), ((33, 37), "bf16"), ((3, 2501), "fp32"), ((2, 2304), "bf16")]:
        parts = reference.random_parts(rng, scheme, shape, block)
        q, expected = (
            put_parts(kernels, parts, scheme, shape, block),
            reference.dequantize(parts, scheme, shape, block, dtype),
        )
        assert_same_bits(kernels.get(q.dequantize(dtype)), expected)
        assert_same_bits(kernels.get(q.mT.dequantize(dtype)), expected.mT)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_code_under_extreme_scales(kernels, rng, scheme, dtype):
    codes = np.arange(256 if scheme[-1] == "8" else 16, dtype=np.uint8)
    example, limit = reference.random_parts(rng, scheme, (1, 2)), 2.0**16 if dtype == "fp16" else 2.0**128
    if scheme.startswith("int"):  # These are the scales at which some code begins to overflow, and their neighbours.
        top = len(codes) // 2
        edges = np.float32(limit * top / (top - 0.5) / np.arange(2, top + 1)).view(np.int32)
        scale = np.append(
            (edges[:, None] + np.int32([-1, 0, 1])).view(np.float32), np.float32([0, 1e-45, np.inf, np.nan])
        )
    else:
        scale = np.arange(256, dtype=np.uint8).view(example.scale.dtype)
    shape, block = (len(scale), len(codes)), (1, -1) if scheme.startswith("int") else None
    data = np.tile(reference.pack(codes) if len(codes) == 16 else codes.view(example.data.dtype), (len(scale), 1))
    scale = np.repeat(scale[:, None], 8 if scheme == "mxfp8" else 1, 1)
    for tensor_scale in np.float32([1e-40, limit / 1024, limit / 2688, np.inf]) if scheme == "nvfp4" else [None]:
        parts = reference.Parts(data, scale, tensor_scale and np.array(tensor_scale))
        result = put_parts(kernels, parts, scheme, shape, block).dequantize(dtype)
        assert_same_bits(kernels.get(result), reference.dequantize(parts, scheme, shape, block, dtype))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_largest_value_of_a_type_comes_back_finite(processor, scheme, dtype):
    x = mxp.cast(np.float32([1, -1]) * np.float32(mxp.finfo(dtype).max), dtype)
    values = processor.get(mxp.quantize(processor.put(x), scheme).dequantize(dtype))
    np.testing.assert_allclose(values.astype(np.float64), x.astype(np.float64), rtol=0.07)


def test_parts_may_be_misaligned(rng):
    x = normal(rng, (4, 64))
    for scheme in ("int4", "nvfp4"):
        q = mxp.quantize(x, scheme)
        tensor_scale = q.tensor_scale and misaligned(q.tensor_scale.reshape(1))
        other = mxp.Quantized(q.data.copy(), misaligned(q.scale), scheme=scheme, tensor_scale=tensor_scale)
        assert_same_bits(other.dequantize(), q.dequantize())
        assert_same_bits(mxp.quantize(-x, scheme, out=other).dequantize(), mxp.quantize(-x, scheme).dequantize())


def after(value):
    return np.nextafter(np.float32(value), np.float32(np.inf))


FLT_MAX, NAN = float(np.finfo(np.float32).max), float("nan")
# The scheme, the rules, the first inputs of a block, its scale byte, and the codes and values of those inputs.
MX_ANSWERS = [
    ("mxfp4", "floor", [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], 127, "7 0 2 2 4 4 6 6", [6, 0, 1, 1, 2, 2, 4, 4]),
    ("mxfp4", "floor", [-6, -0.25, -0.0, after(0.25), after(5)], 127, "f 8 8 1 7", [-6, -0.0, -0.0, 0.5, 6]),
    ("mxfp4", "floor", [7, 1, 0.5], 127, "7 2 1", [6, 1, 0.5]),
    ("mxfp4", "up even", [7, 1, 0.5], 128, "6 1 0", [8, 1, 0]),
    ("mxfp4", "even", [6.5, 1, 0.5], 127, "7 2 1", [6, 1, 0.5]),
    ("mxfp4", "up", [6.5, 1, 0.5], 128, "5 1 0", [6, 1, 0]),
    ("mxfp4", "up", [0.1, -0.02, 0.05], 122, "5 9 3", [0.09375, -0.015625, 0.046875]),
    ("mxfp8", "floor", [500, 1, 17, 2.0**-10], 127, "7e 38 58 00", [448, 1, 16, 0]),
    ("mxfp8", "up", [500, 1, 17, 2.0**-10], 128, "78 30 50 00", [512, 1, 16, 0]),
    ("mxfp8", "up", [after(458752), 1024], 138, "76 30", [458752, 1024]),
    ("mxfp8", "floor up", [0, -0.0], 0, "00 80", [0, -0.0]),
    ("mxfp8", "floor up", [2.0**-127, 2.0**-136], 0, "38 01", [2.0**-127, 2.0**-136]),
    ("mxfp4", "floor", [FLT_MAX, 2.0**126], 252, "7 4", [6 * 2.0**125, 2.0**126]),
    ("mxfp4", "up", [FLT_MAX, 2.0**126], 253, "6 2", [FLT_MAX, 2.0**126]),  # 2^128 is narrowed to the largest value.
    ("mxfp8", "floor up", [NAN, 1], 255, "7f 7f", [NAN, NAN]),
    ("mxfp8", "floor up", [np.inf, 1], 255, "7f 7f", [NAN, NAN]),
]


def first_codes(backend, q, count):
    data = backend.get(q.data).view(np.uint8)
    codes = reference.unpack(data, count) if q.scheme[-1] == "4" else data[..., :count]
    return " ".join(f"{code:0{int(q.scheme[-1]) // 4}x}" for code in codes.ravel())


@pytest.mark.parametrize(("scheme", "rules", "inputs", "scale", "codes", "values"), MX_ANSWERS)
def test_known_mx_answers(processor, scheme, rules, inputs, scale, codes, values):
    x = processor.put(np.pad(np.float32(inputs), (0, 32 - len(inputs))))
    for rule in rules.split():
        q = mxp.quantize(x, scheme, scale_rule=rule)
        assert processor.get(q.scale).view(np.uint8).tolist() == [scale]
        assert first_codes(processor, q, len(inputs)) == codes
        assert_values(processor.get(q.dequantize())[: len(inputs)], values)


@pytest.mark.parametrize(
    ("amax", "inputs", "scale", "codes", "values"),
    [
        (2688, [[2688, 1120, -112, 336]], 0x7E, "7 4 8 2", [[2688, 896, -0.0, 448]]),
        (2688, [[6.375, 1]], 0x38, "7 2", [[6, 1]]),
        (2688, [[7, 1]], 0x39, "7 2", [[6.75, 1.125]]),
        (1, [[0.3, -0.1, 0.05]], 0x70, "7 c 2", [[0.2857143, -0.0952381, 0.04761905]]),
        (2688, [[0]], 0, "0", [[0]]),
        (2688, [[0.005, 0.001]], 0, "0 0", [[0, 0]]),  # Transformer Engine has these values, with codes of 7.
        (2688, [[12, 1, 0], [3, 1, -0.5]], 0x40, "7 1 0 3 1 8", [[12, 1, 0], [3, 1, -0.0]]),
    ],
)
def test_known_nvfp4_answers(processor, amax, inputs, scale, codes, values):
    rows, count = np.shape(inputs)
    x = np.zeros((rows, 32), np.float32)
    x[:, :count], x[0, 16] = inputs, amax
    q = mxp.quantize(processor.put(x), "nvfp4", block=(16, 16) if rows > 1 else None)
    assert (processor.get(q.scale).view(np.uint8)[0, 0], first_codes(processor, q, count)) == (scale, codes)
    assert_values(processor.get(q.dequantize())[:, :count], np.float32(values))


def test_known_integer_answers(processor):
    for scheme, top, codes in [("int8", 127.5, "7f 80 00 02 fe"), ("int4", 7.5, "7 8 0 2 e")]:
        q = mxp.quantize(processor.put(np.float32([top, -top, 0.5, 1.5, -2.5, 0, 0, 0])), scheme)
        assert (processor.get(q.scale).tolist(), first_codes(processor, q, 5)) == ([1], codes)
        assert_values(processor.get(q.dequantize())[:5], [top - 0.5, -top - 0.5, 0, 2, -2])
    assert processor.get(q.data).view("<u4")[0] ^ 0x88888888 == 0x8886A80F  # compressed-tensors adds 8 to each code.


def test_known_bytes(processor):
    q = mxp.quantize(processor.put(np.float32([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])), "mxfp4", scale_rule="floor")
    assert processor.get(q.data).tobytes().hex() == "07224466"
    loaded = mxp.Quantized(processor.put(np.uint8([0x21, 0xF7])), processor.put(np.uint8([126])), scheme="mxfp4")
    assert_values(processor.get(loaded.dequantize()), [0.25, 0.5, 3, -3])


@pytest.mark.parametrize(
    ("fmt", "inputs", "values"),
    [
        ("e2m3", [7.9, 0.0625, 0.1875, -1.0625], [7.5, 0, 0.25, -1]),
        ("e3m2", [31, 0.03125, 0.09375, -4.5], [28, 0, 0.125, -4]),
        ("e5m2", [65000, 9, -(2.0**-17)], [57344, 8, -0.0]),
    ],
)
def test_known_answers_of_elements_that_no_scheme_stores(processor, fmt, inputs, values):
    assert_values(processor.get(mxp.round_to(processor.put(np.float32(inputs)), fmt, saturate=True)), values)


@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4"])
def test_finite_mx_blocks_agree_with_gfloat(rng, scheme):
    gfloat = pytest.importorskip("gfloat")
    from gfloat import formats

    info = formats.format_info_mxfp8_e4m3 if scheme == "mxfp8" else formats.format_info_mxfp4_e2m1
    x = normal(rng, (100, 32), spread=2) * np.float32(2.0 ** rng.integers(-135, 120, (100, 1)))
    for rule in ("floor", "up", "even"):
        q = mxp.quantize(x, scheme, scale_rule=rule)
        codes = q.data.view(np.uint8) if scheme == "mxfp8" else reference.unpack(q.data, 32)
        for row, ours, scale, values in zip(np.float64(x), codes, q.scale, q.dequantize(), strict=True):
            # gfloat has only the floor rule, and is given the other rules' scales.
            factor = gfloat.compute_scale_amax(info.etype.emax, row) if rule == "floor" else float(scale[0])
            encoded = list(gfloat.encode_block(info, factor, row / factor))
            assert encoded == [scale.view(np.uint8)[0], *ours]
            assert_values(values, list(gfloat.decode_block(info, encoded)))


@pytest.mark.parametrize(("rule", "mode"), [("floor", "FLOOR"), ("up", "RCEIL"), ("even", "EVEN")])
@pytest.mark.parametrize(("scheme", "element"), [("mxfp8", "float8_e4m3fn"), ("mxfp4", "float4_e2m1fn_x2")])
def test_finite_mx_blocks_agree_with_torchao(rng, scheme, element, rule, mode):
    """torchao 0.18 is wrong where the scale's byte is 0, and under its rule up just above a power of two."""
    mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    import torch

    x = normal(rng, (4096, 32), "bf16", spread=2).astype(np.float32) * np.float32(
        2.0 ** rng.integers(-100, 100, (4096, 1))
    )
    scale, data = mx_tensor.to_mx(
        torch.from_numpy(x), getattr(torch, element), 32, mx_tensor.ScaleCalculationMode[mode]
    )
    q = mxp.quantize(x, scheme, scale_rule=rule)
    assert_same_bits(q.scale.view(np.uint8), scale.view(torch.uint8).numpy())
    assert_same_bits(q.data.view(np.uint8), data.view(torch.uint8).numpy())
