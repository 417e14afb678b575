"""Measuring, scaling and casting to fp8."""

from numbers import Real

from . import _native
from ._arguments import flag, type_name
from ._arrays import Array, View, view_of
from ._blocks import Block, Tiling, checked_block, tiling
from ._call import Call
from ._cast import converted
from ._cuda import CPU
from ._formats import FP8, FP32, WIDE, FormatLike, Type, named_type, stored_type
from ._quantized import Quantized, assemble
from ._random import Generator, Rounding

_LARGEST_FLOOR = FP32.format.max


def amax(x: Array, *, out: Array | None = None) -> Array:
    """The largest magnitude in `x`: NaN if it holds a NaN, and 0 if it is empty.

    Returns:
        A float32 array with no axes, on `x`'s device. float64 input is rounded to float32.
    """
    source = view_of("amax", "x", x)
    source_type = stored_type("amax", "x", source)
    call = Call("amax", {"x": source})
    target = call.output(out, (), FP32.dtype)
    size, _, low, high, disjoint = source.layout
    item_bytes = source.dtype.itemsize
    if disjoint and high - low == size * item_bytes:  # The order does not matter, so a transpose needs no copy.
        source = source.restrided((size,), (item_bytes,), low)
    source, staged = call.read(source), call.stage(target)
    _native.amax(call.where, (source.pointer, source_type.code), size, staged.pointer)
    return call.finish(staged, target, out)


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
        rng: The noise of stochastic rounding; `default_generator` if None.
        power_of_two: Round m down to a power of two, which makes the scaling exact.
        amax_floor: The least amax that a block is taken to have.
        out: A Quantized of the same shape, format and block to write into.
        device: ``"cuda"`` sends a host array through the GPU.
    """
    source = view_of("quantize", "x", x)
    source_type, code_type = stored_type("quantize", "x", source), named_type("quantize", "fmt", fmt, FP8)
    block = checked_block("quantize", block, "x", source.shape)
    mode = Rounding("quantize", rounding, rng)
    rule = _checked_floor(amax_floor), flag("quantize", "power_of_two", power_of_two)
    call = Call("quantize", {"x": source}, device)
    tiles = tiling(source.shape, block)
    codes, scales = _outputs(call, out, source, code_type, block, tiles)

    if not source.layout.size:  # A block with no elements has the scale of a block of zeros.
        source, tiles = call.zeros((*scales.shape, 1), source.dtype), tiling((*scales.shape, 1), (1, 1))
        staged_codes, staged_scales = call.scratch(source.shape, codes.dtype), call.stage(scales)
        grid = tiles.grid(staged_scales.restrided(source.shape, (*staged_scales.strides, 0)))
    else:
        staged_codes, staged_scales = call.stage(codes), scales
        grid = tiles.grid(scales) if scales.device == call.device else None
        if grid is None:
            grid = tiles.grid(staged_scales := call.stage(scales, usable=False))
    assert grid is not None

    source = call.read(source)
    if call.device != CPU and source_type not in WIDE:
        source, source_type = converted(call, source, source_type, FP32), FP32
    is_one_block = call.device != CPU and staged_scales.layout.size == 1
    workspace = call.scratch((_native.QUANTIZE_WORKSPACE_BYTES,)) if is_one_block else None
    noise = mode.draw(call)
    if source.layout.size:
        elements = (source.pointer, source_type.code), (staged_codes.pointer, code_type.code)
        _native.quantize(call.where, *elements, grid, *rule, mode.code, noise, workspace.pointer if workspace else 0)

    if out is not None:
        call.finish(staged_codes, codes, out.data)
        call.finish(staged_scales, scales, out.scale)
        return out
    scale = call.finish(staged_scales, scales, None) if block is None else _padded_scale(call, staged_scales, scales)
    return assemble(call.finish(staged_codes, codes, None), scale, block)


def _padded_scale(call: Call, staged: View, scales: View) -> Array:
    call.deliver(staged, scales)
    return scales.as_array()


def _checked_floor(amax_floor: object) -> float:
    cure = "pass a finite float32 number, 0 or more"
    if isinstance(amax_floor, bool) or not isinstance(amax_floor, float | Real):
        raise TypeError(f"quantize: amax_floor is {amax_floor!r}; {cure}")
    if not 0 <= float(amax_floor) <= _LARGEST_FLOOR:
        raise ValueError(f"quantize: amax_floor is {amax_floor!r}; {cure}")
    return float(amax_floor)


def _outputs(call: Call, out: object, source: View, code_type: Type, block: Block, tiles: Tiling) -> tuple[View, View]:
    if out is None:
        codes = call.output(None, source.shape, code_type.dtype)
        if block is None:
            return codes, call.output(None, (), FP32.dtype)
        padded = call.output(None, (tiles.scale_count,), FP32.dtype)
        return codes, padded.restrided(tiles.scale_shape, tiles.scale_strides)
    if not isinstance(out, Quantized):
        raise TypeError(f"quantize: out has type {type_name(out)}; pass a Quantized, such as an earlier result")
    if out.block != block:
        raise ValueError(f"quantize: out has block {out.block} but block is {block}; pass the same block")
    codes = call.output(out.data, source.shape, code_type.dtype, "out.data")
    return codes, call.output(out.scale, tiles.scale_shape, FP32.dtype, "out.scale")
