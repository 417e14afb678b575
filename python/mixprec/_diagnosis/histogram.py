"""Counts what a cast or a quantisation would lose."""

from collections import Counter
from typing import Any

import numpy as np

from .. import _native
from .._core.arguments import number
from .._core.arrays import Array, View, view_of
from .._core.blocks import Block
from .._core.formats import FP8, FP32, FP64, Format, FormatLike, format_of, named_type
from .._core.schemes import SCHEMES, Scheme
from .._ops.cast import cast
from .._ops.quantize import quantize
from .._ops.reduce import norm
from .._ops.transfer import asarray, to_host
from .._training.gradients import accumulate
from .counting import by_place, keep_floats, tensors_of
from .limits import FLOAT32, FLOAT64, Encoding, limits_of
from .report import SCALE_EXPONENTS, Counts, Report


def analyze(x: Any, fmt: FormatLike, *, scale: float = 1.0, block: Block = None) -> Report:
    """Count what ``cast(x * scale, fmt)`` would lose, exactly, in one pass and without making it.

    The product is rounded to float32, or to float64 for float64 input. The call waits for the GPU.

    With a `block`, or a block or integer format, it judges ``quantize(x, fmt, block=block)`` instead, and also gives
    the relative error. That takes room for a few float32 copies of the largest array.

    Args:
        x: An array; a dict or list of arrays, such as gradients or a state dict; or a model, or its
            ``named_parameters()``. Nones and integers in it are passed over, and it may lie on several devices.
        fmt: Any `Format`, or a name or a dtype; or any format that `quantize` takes.
        scale: A positive number, such as the loss scale. It is for casts.
        block: As for `quantize`. A vector counts as one row. For fp8, ``(-1, -1)`` is one scale for each matrix.
    """
    tensors, scheme = tensors_of("analyze", "x", x), _scheme_of(fmt, block)
    format_ = scheme.format if scheme else format_of("analyze", fmt)
    scale = number("analyze", "scale", scale, FP32.format.smallest_subnormal)
    if scheme and scale != 1:
        raise ValueError(f"analyze: scale is {scale}, but a quantisation chooses its own scales; leave it out")
    keep_floats(tensors)
    views = tensors.views()
    counted = format_ if format_ and not scheme else FP32.format
    by_label = {label: part for place in by_place(views) for label, part in _count(place, counted, scale).items()}
    counts, quantization = [by_label[label] for label in views], None
    if scheme:
        sides = _native.scheme_block("analyze", scheme.name, block)
        counts = [_with_losses(*each, scheme, sides) for each in zip(counts, views.values(), strict=True)]
        quantization = scheme.name, sides
    if tensors.kind is None:
        return Report(format_, scale, counts[0], {}, quantization)
    each = {
        key: Report(format_, scale, part, {}, quantization) for key, part in zip(tensors.arrays, counts, strict=True)
    }
    return Report(format_, scale, Counts.total(counts), each, quantization)


def _scheme_of(fmt: FormatLike, block: Block) -> Scheme | None:
    """None for a cast."""
    scheme = SCHEMES.get(fmt.lower()) if isinstance(fmt, str) else None
    if scheme and not scheme.is_plain_fp8:
        return scheme
    return None if block is None else SCHEMES[named_type("analyze", "fmt", fmt, FP8).name]


def _with_losses(counts: Counts, view: View, scheme: Scheme, block: Block) -> Counts:
    """The counts of an array, with what quantising it and dequantising it loses."""

    def count(array: Array, format_: Format = FP32.format) -> Counts:
        return _count({"x": view_of("analyze", "x", array)}, format_, 1.0)["x"]

    # A new view is out of autograd's sight.
    x = cast(_native.reshaped("analyze", view, (view.shape if len(view.shape) > 1 else (1, view.size),)), "fp32")
    q = quantize(x, scheme.name, block=block)
    values = q.dequantize()
    after, kept_zeros, subnormal = count(values), counts.zeros, 0
    if scheme.format:
        ones = (asarray(np.ones(part.shape, part.dtype), like=x) for part in _native.parts_of("analyze", "x", q)[1:])
        subnormal = count(q._with([q.data, *ones]).dequantize("bf16"), scheme.format).subnormal
    size = float(to_host(norm(x)))
    if after.nonfinite:  # This carries the NaN of a block over to its zeros.
        kept_zeros = count(accumulate(x, values, 0.0)).zeros
    return counts._replace(
        flushed=after.zeros - kept_zeros,
        subnormal=subnormal,
        overflowed=after.nonfinite - counts.nonfinite,
        norm=size,
        error_norm=float(to_host(norm(accumulate(values, x, -1.0)))),
    )


def _count(views: dict[str, View], format_: Format, scale: float) -> dict[str, Counts]:
    encodings = {label: FLOAT64 if view.dtype == FP64.dtype else FLOAT32 for label, view in views.items()}
    inputs = [
        (label, views[label], [*map(encoding.bits, limits_of(format_, scale, encoding))], _cuts(format_, encoding))
        for label, encoding in encodings.items()
    ]
    return {
        label: _counts(histogram, views[label].size, format_, encodings[label])
        for label, histogram in zip(views, _native.exponent_histograms(inputs), strict=True)
    }


def _cuts(format_: Format, encoding: Encoding) -> list[int]:
    """A power-of-two scale moves a limit's exponent and leaves its mantissa, so bins that end there serve them all."""
    limits = limits_of(format_, 1.0, encoding)
    return [encoding.split(limit)[1] for limit in (limits.kept, limits.overflowing)]


def _counts(histogram: "_native.Histogram", size: int, format_: Format, encoding: Encoding) -> Counts:
    kept, normal, overflowing = histogram["reaching"]
    bins, nonfinite, cuts = histogram["bins"], histogram["nonfinite"], _cuts(format_, encoding)
    from_bin = np.append(bins.ravel()[::-1].cumsum()[::-1], 0)
    nonzero = int(from_bin[0])

    def reaching(limit: float) -> Array:
        """How many finite values each power of two takes to the limit or past it."""
        exponent, mantissa = encoding.split(limit)
        binades = exponent - SCALE_EXPONENTS - encoding.least_exponent
        return from_bin.take(binades * bins.shape[1] + sum(cut <= mantissa for cut in cuts), mode="clip")

    limits, by_binade = limits_of(format_, 1.0, encoding), bins.sum(axis=1)
    (occupied,) = by_binade.nonzero()
    return Counts(
        size=size,
        zeros=size - nonzero - nonfinite,
        flushed=nonzero + nonfinite - kept,
        subnormal=kept - normal,
        overflowed=overflowing - nonfinite,
        nonfinite=nonfinite,
        amin=encoding.value(histogram["smallest"]) if nonzero else 0.0,
        amax=encoding.value(histogram["largest"]),
        histogram=Counter(
            dict(zip((occupied + encoding.least_exponent).tolist(), by_binade[occupied].tolist(), strict=True))
        ),
        flushed_by_scale=nonzero - reaching(limits.kept),
        overflowed_by_scale=reaching(limits.overflowing),
    )
