"""Scales taken from the values at hand."""

from typing import Any

from .. import _native
from .._core.arguments import flag, number, type_name
from .._core.arrays import Array
from .._core.blocks import Block, checked_block
from .._core.formats import FP8, FormatLike, named_type
from .._core.random import Generator, rounding_of
from .quantized import Quantized, assemble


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
    scaling = scaling_of("quantize", fmt, 0, amax_floor, power_of_two)
    return run_quantize("quantize", x, scaling, checked_block("quantize", block), rounding, rng, None, out, device)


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
    function = "quantize_with_transpose"
    scaling, block = scaling_of(function, fmt, 0, amax_floor, power_of_two), checked_block(function, block)
    return run_quantize_with_transpose(function, x, scaling, block, rounding, rng, None, out, device)


def scaling_of(
    function: str, fmt: FormatLike, margin: int, amax_floor: object, power_of_two: object
) -> "_native.Scaling":
    dtype, floor = named_type(function, "fmt", fmt, FP8), number(function, "amax_floor", amax_floor, 0)
    return dtype.code, margin, floor, power_of_two is not False and flag(function, "power_of_two", power_of_two)


def run_quantize(
    function: str,
    x: Array,
    scaling: "_native.Scaling",
    block: Block,
    rounding: object,
    rng: object,
    history: "_native.History | None",
    out: Any,
    device: object,
) -> Quantized:
    """Serves delayed scaling too, which passes its history."""
    mode, parts = (
        rounding_of(function, rounding, rng),
        None if out is None else _writable_parts(function, "out", out, block),
    )
    data, scale = _native.quantize(function, x, scaling, block, mode, history, parts, device)
    return assemble(data, scale, block) if out is None else out


def run_quantize_with_transpose(
    function: str,
    x: Array,
    scaling: "_native.Scaling",
    block: Block,
    rounding: object,
    rng: object,
    history: "_native.History | None",
    out: Any,
    device: object,
) -> tuple[Quantized, Quantized]:
    if not (out is None or (isinstance(out, tuple | list) and len(out) == 2)):
        raise TypeError(f"{function}: out is {out!r}; pass a pair of Quantized, such as an earlier result")
    first, second = out or (None, None)
    direct, transposed = _native.quantize_with_transpose(
        function,
        x,
        scaling,
        block,
        rounding_of(function, rounding, rng),
        history,
        None if first is None else _writable_parts(function, "out[0]", first, block),
        None if second is None else _writable_parts(function, "out[1]", second, block),
        device,
    )
    return assemble(*direct, block) if first is None else first, assemble(
        *transposed, block
    ) if second is None else second


def _writable_parts(function: str, name: str, out: object, block: Block) -> tuple[Array, Array]:
    if not isinstance(out, Quantized):
        raise TypeError(f"{function}: {name} has type {type_name(out)}; pass a Quantized, such as an earlier result")
    if out.block != block:
        raise ValueError(f"{function}: {name} has block {out.block} but block is {block}; pass the same block")
    if out._is_partial_view:
        raise ValueError(
            f"{function}: {name} is a view that shares a scale with values outside it, which would change "
            "too; write into the whole Quantized, or make it with a scale for each row, as block=(1, -1) does"
        )
    return out.data, out.scale
