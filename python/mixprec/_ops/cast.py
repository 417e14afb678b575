"""Elementwise rounding."""

import functools
import math

from .. import _native
from .._core.arguments import flag
from .._core.arrays import Array, View, view_of
from .._core.call import Call
from .._core.formats import FP32, FP64, DType, Format, FormatLike, format_of, named_type, stored_type
from .._core.random import NEAREST, NO_NOISE, Generator, Rounding
from .._core.repeats import repeatable


@repeatable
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
        rng: The noise of stochastic rounding; `default_generator` if None.
        out: Where to write. It may be any view that does not overlap `x`.
        device: ``"cuda"`` sends a host array through the GPU.

    Returns:
        An array of `x`'s library, device and shape, in the format's dtype; tf32 is held in float32.
    """
    source = view_of("cast", "x", x)
    source_type, target_type = stored_type("cast", "x", source), named_type("cast", "fmt", fmt)
    mode, saturate = Rounding("cast", rounding, rng), flag("cast", "saturate", saturate)
    call = Call("cast", {"x": source}, device)
    target = call.output(out, source.shape, target_type.dtype)
    source, staged, noise = call.read(source), call.stage(target), mode.draw(call)
    if size := source.layout.size:
        elements = (source.pointer, source_type.code), (staged.pointer, target_type.code)
        _native.cast(call.where, *elements, size, mode.code, saturate, noise)
    return call.finish(staged, target, out)


@repeatable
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
    source = view_of("round_to", "x", x)
    source_type, format_ = stored_type("round_to", "x", source), format_of("round_to", fmt)
    mode, saturate = Rounding("round_to", rounding, rng), flag("round_to", "saturate", saturate)
    call = Call("round_to", {"x": source})
    target = call.output(out, source.shape, source.dtype)
    source, staged, noise = call.read(source), call.stage(target), mode.draw(call)
    if size := source.layout.size:
        rule = value_rule(format_, source_type.format, mode.code, saturate)
        _native.round_to(call.where, (source.pointer, source_type.code), staged.pointer, size, rule, noise)
    return call.finish(staged, target, out)


@functools.lru_cache(maxsize=1024)
def value_rule(format_: Format, storage: Format, rounding: int, saturate: bool) -> "_native.ValueRule":
    limit = min(format_.max, storage.max)
    step = math.ldexp(max(format_.eps, storage.eps), math.frexp(limit)[1] - 1)
    return format_.exponent_bits, format_.mantissa_bits, format_.has_infinity, limit - limit % step, rounding, saturate


def converted(call: Call, source: View, source_type: DType, target_type: DType, target: View | None = None) -> View:
    """`source` rounded to nearest, in a plain `target` or in scratch."""
    source = call.read(source)
    target = target or call.scratch(source.shape, target_type.dtype)
    if size := source.layout.size:
        elements = (source.pointer, source_type.code), (target.pointer, target_type.code)
        _native.cast(call.where, *elements, size, NEAREST, False, NO_NOISE)
    return target


@repeatable
def ulp(x: Array, fmt: FormatLike, *, out: Array | None = None) -> Array:
    """The gap between a format's values in the binade of each element of `x`.

    At zero and among subnormals it is the smallest subnormal; past the format's range it keeps
    doubling; for an infinity or a NaN it is NaN. `fmt` may be any `Format`.

    Returns:
        float64 for float64 input, else float32.
    """
    source = view_of("ulp", "x", x)
    source_type, format_ = stored_type("ulp", "x", source), format_of("ulp", fmt)
    call = Call("ulp", {"x": source})
    target = call.output(out, source.shape, (FP64 if source_type is FP64 else FP32).dtype)
    source, staged = call.read(source), call.stage(target)
    if size := source.layout.size:
        elements = (source.pointer, source_type.code)
        _native.ulp(call.where, elements, staged.pointer, size, format_.exponent_bits, format_.mantissa_bits)
    return call.finish(staged, target, out)
