"""Scales taken from the values at hand."""

from .. import _native
from .._core.arrays import Array
from .._core.blocks import Block
from .._core.formats import FormatLike
from .._core.random import Generator
from .quantized import Quantized


def amax(x: Array, *, out: Array | None = None) -> Array:
    """The largest magnitude in `x`: NaN if it holds a NaN, and 0 if it is empty.

    Returns:
        A float32 array with no axes, on `x`'s device. float64 input is rounded to float32.
    """
    return _native.amax(x, out)


def quantize(
    x: Array,
    fmt: FormatLike = "e4m3",
    *,
    block: Block = None,
    rounding: str = "nearest",
    rng: Generator | None = None,
    power_of_two: bool = False,
    amax_floor: float = 0.0,
    out: Quantized | None = None,
    device: str | None = None,
) -> Quantized:
    """Scale each block so that its largest magnitude becomes the format's, and cast it to fp8.

    In float32, with F the format's largest value::

        m = min(F / max(amax, amax_floor), 2^126), or 1 where that maximum is 0
        data = saturating cast(x * m)        scale = 1 / m

    A block that holds an infinity or a NaN gets a NaN scale and NaN codes.

    Args:
        x: An array of float64, float32, bf16, fp16 or fp8, with any strides.
        fmt: ``"e4m3"`` or ``"e5m2"``.
        block: Rows and columns over the last two axes: ``(1, 128)`` for activations, ``(128, 128)`` for
            weights, ``(128, 1)`` for column tiles, ``(1, -1)`` for whole rows, None for one scale. Blocks
            at the edge are short.
        rounding: ``"nearest"``, ``"stochastic"`` or ``"toward_zero"``.
        rng: The random bits of stochastic rounding; `default_generator` if None.
        power_of_two: Round m down to a power of two, which makes the scaling exact.
        amax_floor: The least amax that a block is taken to have.
        out: A Quantized of the same shape, format and block to write into.
        device: ``"cuda"`` sends a host array through the GPU.
    """
    return _native.quantize("quantize", x, fmt, block, rounding, rng, power_of_two, amax_floor, out, device, None)


def quantize_with_transpose(
    x: Array,
    fmt: FormatLike = "e4m3",
    *,
    block: Block = None,
    rounding: str = "nearest",
    rng: Generator | None = None,
    power_of_two: bool = False,
    amax_floor: float = 0.0,
    out: tuple[Quantized, Quantized] | None = None,
    device: str | None = None,
) -> tuple[Quantized, Quantized]:
    """``quantize(x)`` and ``quantize(x.mT)``, both contiguous, from one read of `x`.

    Training needs both, because fp8 tensor cores take each operand with K contiguous. The arguments are those of
    `quantize`, and `block` cuts each result in its own orientation. Stochastic rounding draws once, so an element has
    the same random bits in both.
    """
    options = fmt, block, rounding, rng, power_of_two, amax_floor, out, device
    return _native.quantize_with_transpose("quantize_with_transpose", x, *options, None)
