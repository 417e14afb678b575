"""Products of random shapes, strides, offsets, types and options."""

import numpy as np
import pytest

import mixprec as mxp
from reference.rounding import DTYPES, FORMATS, cast, values
from support.checks import assert_same_bits, decoded, normal, poison

BLOCKS = [None, (1, -1), (1, 128), (128, 128), (5, 128), (-1, 128)]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def length(rng, most):
    return int(pick(rng, rng.integers(1, 10), rng.integers(1, most), 16 * rng.integers(1, most // 16)))


class Embedded:
    """A matrix or a stack somewhere in a larger array of 0xFF bytes: padded, offset, strided or transposed."""

    def __init__(self, rng, backend, x):
        self.transposed = x.ndim > 1 and pick(rng, False, True)
        shape = x.mT.shape if self.transposed else x.shape
        step, start = pick(rng, (1, 0), (1, 0), (1, 16), (1, 1), (2, 3), (-1, 0))
        pitch = (start + shape[-1] * abs(step)) // 16 * 16 + pick(rng, 16, 16, 17)
        self.whole = poison((*(side + 1 for side in shape[:-1]), pitch), x.dtype)
        self.window = (*(slice(side) for side in shape[:-1]), slice(start, start + shape[-1] * abs(step)))
        self.step = step
        self.view(self.whole)[...] = x
        self.placed = backend.put(self.whole)

    def view(self, whole):
        window = whole[self.window][..., :: self.step]
        return window.mT if self.transposed else window


def embedded(rng, backend, x):
    if isinstance(x, mxp.Quantized):
        scale = embedded(rng, backend, x.scale) if x.block else backend.put(x.scale)
        return mxp.Quantized(embedded(rng, backend, x.data), scale, x.block)
    place = Embedded(rng, backend, x)
    return place.view(place.placed)


def random_operands(rng, a_shape, w_shape):
    """a, w, their values as they are multiplied, options, and a bound on one product's share of the error."""
    x, w, k = normal(rng, a_shape, spread=2), normal(rng, w_shape, spread=2), a_shape[-1]
    kind = pick(rng, "fp8", "fp8", "fp8", "bf16", "fp16", "tf32", "fp32", "mixed")
    # Each step of the tensor core cuts its terms and their sum. No GPU has shorter steps or keeps fewer bits.
    if kind == "fp8":
        blocks = pick(rng, *BLOCKS), pick(rng, *BLOCKS)
        a, w = (mxp.quantize(v, pick(rng, "e4m3", "e5m2"), block=b) for v, b in zip((x, w), blocks, strict=True))
        every = 128 if any(block and block[1] == 128 for block in blocks) else pick(rng, 128, 256, None)
        return a, w, decoded(a), decoded(w), {"promote_every": every}, (min(every or k, k) * 9 / 8 + 2) * 2.0**-13
    unit = (k * 3 / 2 + 8) * 2.0**-23
    if kind == "fp32":
        return x, w, values(x), values(w), {}, (min(k, 64) * 3 / 4 + k / 128 + 8) * 2.0**-23
    if kind == "tf32":
        return x, w, values(cast(x, kind)), values(cast(w, kind)), {"compute": kind}, unit
    if kind == "mixed":
        a, w = cast(x, "bf16"), mxp.quantize(w, block=pick(rng, *BLOCKS, (3, 7)))
        return a, w, values(a), values(cast(np.float32(decoded(w)), "bf16")), {}, unit
    a, w = cast(x, kind), cast(w, kind)
    return a, w, values(a), values(w), {}, unit


def check_a_random_product(backend, rng):
    m, n, k = length(rng, 300), length(rng, 300), length(rng, 520)
    a_batch, w_batch = pick(rng, *[((), ())] * 4, ((2,), ()), ((), (2,)), ((2, 1), (2,)))
    ends = np.sort(rng.integers(0, m + 1, rng.integers(1, 5))) if pick(rng, False, False, False, True) else None
    if ends is not None:
        a_batch, w_batch = (), ends.shape
    a, w, left, right, options, unit = random_operands(rng, (*a_batch, m, k), (*w_batch, n, k))
    dtype, bias = pick(rng, "fp32", "bf16", "fp16"), pick(rng, None, normal(rng, n, pick(rng, "fp32", "bf16", "fp16")))
    options |= {"split_k": pick(rng, 1, 1, 2, 5), "accumulate": pick(rng, False, True)}

    offset = 0 if bias is None else values(bias)
    exact, size = left @ right.mT + offset, np.abs(left) @ np.abs(right).mT + np.abs(offset)
    if ends is not None:
        group = np.searchsorted(ends, np.arange(m), side="right")
        exact, size = (np.concatenate([x, np.zeros((1, m, n))])[group, np.arange(m)] for x in (exact, size))
    before = normal(rng, exact.shape, dtype) if options["accumulate"] else poison(exact.shape, DTYPES[dtype])
    if options["accumulate"]:
        exact, size = exact + values(before), size + np.abs(values(before))

    function, extra = (mxp.matmul, []) if ends is None else (mxp.grouped_matmul, [ends])
    expected = function(a, w.mT, *extra, bias=bias, out=before.copy(), emulate=backend.model, **options)
    out = Embedded(rng, backend, before)
    left, right, *extra = (embedded(rng, backend, x) for x in (a, w, *extra))
    options |= {"bias": bias if bias is None else embedded(rng, backend, bias), **backend.tensor_cores}
    function(left, right.mT, *extra, out=out.view(out.placed), **options)
    out.view(out.whole)[...] = expected
    assert_same_bits(backend.get(out.placed), out.whole)

    # The parts, the scales, the bias and the addend take under 16 float32 roundings; then comes the output's.
    summing, spec = (unit + 16 * 2.0**-24) * size, FORMATS[dtype]
    rounding = np.maximum(np.abs(exact) + summing, 2.0**spec.min_exponent) * 2.0 ** -(spec.mantissa_bits + 1)
    assert np.all(np.abs(values(expected) - exact) <= summing + rounding)


@pytest.mark.parametrize("trial", [pytest.param(i, marks=[pytest.mark.full] * (i >= 12)) for i in range(60)])
def test_random_products(processor, rng, trial):
    for each in rng.spawn(trial + 1)[trial].spawn(10):
        check_a_random_product(processor, each)
