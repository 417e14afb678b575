"""Scales taken from the values at hand."""

from typing import Any

from .. import _native
from .._core.arrays import Array
from .._core.blocks import Block
from .._core.formats import FormatLike
from .._core.random import Generator
from .quantized import GroupedQuantized, Quantized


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
    scale_rule: str | None = None,
    rounding: str = "nearest",
    rng: Generator | None = None,
    power_of_two: bool = False,
    amax_floor: float = 0.0,
    out: Quantized | None = None,
    device: str | None = None,
) -> Quantized:
    """Scale each block so that its largest magnitude becomes the format's, and cast it to that format.

    For fp8 and the integers, in float32, with F the format's largest value (127.5 for int8 and 7.5 for int4)::

        m = min(F / max(amax, amax_floor), 2^126), or 1 where that maximum is 0
        data = saturating cast(x * m)        scale = 1 / m

    ``"mxfp8"`` and ``"mxfp4"`` have a power of two for each 32 values. ``"nvfp4"`` has an e4m3 scale for each 16, and
    a float32 scale for the tensor.

    A block that holds an infinity or a NaN gets a NaN scale and NaN codes, or zeros where codes have no NaN. Under
    ``"nvfp4"`` every block then does.

    Args:
        x: An array of float64, float32, bf16, fp16 or fp8, with any strides.
        fmt: ``"e4m3"``, ``"e5m2"``, ``"mxfp8"``, ``"mxfp4"``, ``"nvfp4"``, ``"int8"`` or ``"int4"``.
        block: Rows and columns over the last two axes: ``(1, 128)`` for activations, ``(128, 128)`` for
            weights, ``(128, 1)`` for column tiles, ``(1, -1)`` for whole rows, None for one scale. Blocks
            at the edge are short. For the other formats None is their own: ``(1, 32)`` for MX, ``(1, 16)`` for nvfp4,
            which also takes ``(16, 16)``, ``(1, -1)`` for int8, and ``(1, 128)`` for int4, which takes any even width.
        scale_rule: For MX: ``"up"`` (the default, which never clips), ``"floor"`` (the OCP rule) or ``"even"``.
        rounding: ``"nearest"``, ``"stochastic"`` or ``"toward_zero"``.
        rng: The random bits of stochastic rounding; `default_generator` if None.
        power_of_two: Round m down to a power of two, which makes the scaling exact. For float32 scales only.
        amax_floor: The least amax that a block is taken to have. For float32 scales only.
        out: A Quantized of the same shape, format and block to write into.
        device: ``"cuda"`` sends a host array through the GPU.
    """
    return _native.quantize(
        "quantize", x, fmt, block, rounding, rng, power_of_two, amax_floor, out, device, None, scale_rule
    )


def quantize_with_transpose(
    x: Array,
    fmt: FormatLike = "e4m3",
    *,
    block: Block = None,
    scale_rule: str | None = None,
    rounding: str = "nearest",
    rng: Generator | None = None,
    power_of_two: bool = False,
    amax_floor: float = 0.0,
    out: tuple[Quantized, Quantized | GroupedQuantized] | None = None,
    device: str | None = None,
    offsets: Array | None = None,
) -> tuple[Quantized, Any]:
    """``quantize(x)`` and ``quantize(x.mT)``, both contiguous, from one read of `x`.

    Training needs both, because fp8 tensor cores take each operand with K contiguous. The arguments are those of
    `quantize`, and `block` cuts each result in its own orientation. Stochastic rounding draws once, so an element has
    the same random bits in both.

    Args:
        offsets: The end row of each group of a matrix `x`, as for `grouped_matmul`. The second result is then a
            `GroupedQuantized`, in which each group is quantised by itself. `block` must have one row and 16, 32, 64 or
            128 columns, or for fp8 also -1. nvfp4 is refused, and only fp8 may round stochastically.
    """
    options = fmt, block, rounding, rng, power_of_two, amax_floor, out, device
    if offsets is not None:
        return _native.quantize_groups("quantize_with_transpose", x, *options, offsets, scale_rule, True)
    return _native.quantize_with_transpose("quantize_with_transpose", x, *options, None, scale_rule)
