"""Elementwise rounding."""

from .. import _native
from .._core.arrays import Array
from .._core.formats import FormatLike
from .._core.random import Generator


def cast(
    x: Array,
    fmt: FormatLike,
    *,
    rounding: str = "nearest",
    saturate: bool = False,
    rng: Generator | None = None,
    out: Array | None = None,
    device: str | None = None,
) -> Array:
    """Round each element once to a format.

    Subnormals and the sign of zero are kept, and NaN stays NaN. Overflow is judged after rounding:
    it gives infinity (NaN in e4m3), or the largest finite value under ``"toward_zero"``.

    Args:
        x: An array of float64, float32, bf16, fp16 or fp8, with any strides.
        fmt: ``"fp32"``, ``"tf32"``, ``"bf16"``, ``"fp16"``, ``"e4m3"`` or ``"e5m2"``, or a dtype.
        rounding: ``"nearest"`` (ties to even), ``"stochastic"`` or ``"toward_zero"``.
        saturate: Clamp overflow and infinities to the largest finite value.
        rng: The random bits of stochastic rounding; `default_generator` if None.
        out: Where to write. It may be any view that does not overlap `x`.
        device: ``"cuda"`` sends a host array through the GPU.

    Returns:
        An array of `x`'s library, device and shape, in the format's dtype; tf32 is held in float32.
    """
    return _native.cast(x, fmt, rounding, saturate, rng, out, device)


def round_to(
    x: Array,
    fmt: FormatLike,
    *,
    rounding: str = "nearest",
    saturate: bool = False,
    rng: Generator | None = None,
    out: Array | None = None,
) -> Array:
    """The values that `cast` gives, for any `Format`, in `x`'s dtype.

    Where that dtype cannot hold the format's largest value, the format ends at the largest value that both hold.
    The other arguments are those of `cast`.
    """
    return _native.round_to(x, fmt, rounding, saturate, rng, out)


def ulp(x: Array, fmt: FormatLike, *, out: Array | None = None) -> Array:
    """The gap between a format's values in the binade of each element of `x`.

    At zero and among subnormals it is the smallest subnormal; past the format's range it keeps
    doubling; for an infinity or a NaN it is NaN. `fmt` may be any `Format`.

    Returns:
        float64 for float64 input, else float32.
    """
    return _native.ulp(x, fmt, out)
