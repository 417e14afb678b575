"""Comparisons and data that several test files share."""

import numpy as np

import mixprec as mxp
from reference import scaling
from reference.rounding import DTYPES, values

BF16, E4M3, E5M2 = DTYPES["bf16"], DTYPES["e4m3"], DTYPES["e5m2"]
ROUNDINGS = ["nearest", "stochastic", "toward_zero"]


def bits(x):
    return x.view(f"u{x.itemsize}")


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = np.argwhere(bits(actual) != bits(expected))
    if len(wrong):
        first = tuple(wrong[0])
        raise AssertionError(
            f"{len(wrong)} of {actual.size} differ, first at {first}: {actual[first]} ({bits(actual)[first]:#x}) "
            f"instead of {expected[first]} ({bits(expected)[first]:#x})"
        )


def assert_values(actual, expected):
    """Equal values, with NaN equal to NaN and -0 different from 0."""
    actual, expected = values(actual), np.broadcast_to(values(expected), actual.shape)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


def normal(rng, shape, fmt="fp32", spread=0):
    """Normal values times powers of two up to `spread` either way."""
    with np.errstate(over="ignore"):
        return np.asarray(rng.standard_normal(shape) * 2.0 ** rng.integers(-spread, spread + 1, shape)).astype(
            DTYPES[fmt]
        )


def uneven(rng, shape, fmt="fp32"):
    """Rows and columns of very different sizes, so that a scale in the wrong place shows."""
    sizes = 2.0 ** (rng.integers(-5, 6, (*shape[:-1], 1)) + rng.integers(-5, 6, shape[-1]))
    return (rng.standard_normal(shape) * sizes / (64 if fmt == "e4m3" else 1)).astype(DTYPES[fmt])


def integers(rng, shape, fmt):
    """Integers so small that short sums of their products are exact, in a tensor core too."""
    return np.asarray(rng.integers(-3, 4, shape)).astype(DTYPES[fmt])


def exactly_scaled(rng, shape, block):
    scale = np.float32(2.0 ** rng.integers(-2, 3, scaling.blocks(shape, block)[0]))
    return mxp.Quantized(integers(rng, shape, "e4m3"), scale, block)


def decoded(x):
    """An array's or a Quantized's values in float64."""
    return values(x.data) * scaling.spread(x.scale, x.shape, x.block) if isinstance(x, mxp.Quantized) else values(x)


def poison(shape, dtype):
    """An array of 0xFF bytes."""
    return np.full(shape, -1, f"i{np.dtype(dtype).itemsize}").view(dtype)


def misaligned(x):
    """A copy of x that starts one byte past an element boundary."""
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


# Views of a matrix, spelled so that every library takes them.
VIEWS = {
    "transposed": lambda x: x.T,
    "every-other-row": lambda x: x[::2],
    "every-third-column": lambda x: x[:, ::3],
    "window": lambda x: x[1:-2, 3:-1],
    "reversed": lambda x: x[::-1, ::-1],
    "off-by-one": lambda x: x.reshape(-1)[1 : 1 + (x.shape[0] - 1) * x.shape[1]].reshape(-1, x.shape[1]),
}


def views_for(backend):
    return [view for name, view in VIEWS.items() if backend.negative_strides or name != "reversed"]
