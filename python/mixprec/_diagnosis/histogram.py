"""One pass over an array that counts what a cast would lose."""

from collections import Counter
from typing import Any

import numpy as np

from .. import _native
from .._core.arguments import number
from .._core.arrays import Array, View
from .._core.call import Call
from .._core.formats import FP32, FP64, Format, FormatLike, format_of, stored_type
from .counting import by_place, keep_floats, on_host, tensors_of, zeroed_counts
from .limits import FLOAT32, FLOAT64, Encoding, limits_of
from .report import SCALE_EXPONENTS, Counts, Report


def analyze(x: Any, fmt: FormatLike, *, scale: float = 1.0) -> Report:
    """Count what ``cast(x * scale, fmt)`` would lose, exactly, in one pass and without making it.

    The product is rounded to float32, or to float64 for float64 input. The call waits for the GPU.

    Args:
        x: An array; a dict or list of arrays, such as gradients or a state dict; or a model, or its
            ``named_parameters()``. Nones and integers in it are passed over, and it may lie on several devices.
        fmt: Any `Format`, or a name or a dtype.
        scale: A positive number, such as the loss scale.
    """
    tensors, format_ = tensors_of("analyze", "x", x), format_of("analyze", fmt)
    scale = number("analyze", "scale", scale, FP32.format.smallest_subnormal)
    keep_floats(tensors)
    views = tensors.views()
    by_label = {label: part for place in by_place(views) for label, part in _take_census(place, format_, scale).items()}
    counts = [by_label[label] for label in views]
    if tensors.kind is None:
        return Report(format_, scale, counts[0], {})
    each = {key: Report(format_, scale, part, {}) for key, part in zip(tensors.arrays, counts, strict=True)}
    return Report(format_, scale, Counts.total(counts), each)


def _take_census(views: dict[str, View], format_: Format, scale: float) -> dict[str, Counts]:
    types = [stored_type("analyze", label, view) for label, view in views.items()]
    encodings = [FLOAT64 if type_ is FP64 else FLOAT32 for type_ in types]
    call = Call("analyze", views)
    results = zeroed_counts(call, len(views), max(_native.HISTOGRAM_WORDS[each.name] for each in encodings))
    for row, (view, type_, encoding) in enumerate(zip(views.values(), types, encodings, strict=True)):
        if size := view.size:
            source = call.read(view.in_any_order())
            limits = [*map(encoding.bits, limits_of(format_, scale, encoding)), *_cuts(format_, encoding)]
            result = results.pointer + row * results.strides[0]
            _native.exponent_histogram(call.stream, (source.pointer, type_.code), size, limits, result)

    return {
        label: _counts(words[: _native.HISTOGRAM_WORDS[encoding.name]], view.size, format_, encoding)
        for words, (label, view), encoding in zip(on_host(results), views.items(), encodings, strict=True)
    }


def _cuts(format_: Format, encoding: Encoding) -> list[int]:
    """A power-of-two scale moves a limit's exponent and leaves its mantissa, so bins that end there serve them all."""
    limits = limits_of(format_, 1.0, encoding)
    return [encoding.split(limit)[1] for limit in (limits.kept, limits.overflowing)]


def _counts(words: Array, size: int, format_: Format, encoding: Encoding) -> Counts:
    """From a Census of csrc/numerics/stats.hpp."""
    kept, normal, overflowing, largest, least_negated = words[:5].tolist()
    cuts = _cuts(format_, encoding)
    bins = words[5:].reshape(-1, len(cuts) + 1)
    nonfinite, bins = int(bins[-1].sum()), bins[1:-1]
    from_bin = np.append(bins.ravel()[::-1].cumsum()[::-1], 0)
    nonzero = int(from_bin[0])

    def reaching(limit: float) -> Array:
        """How many finite values each power of two takes to the limit or past it."""
        exponent, mantissa = encoding.split(limit)
        binades = exponent - SCALE_EXPONENTS - encoding.least_exponent
        return from_bin.take(binades * bins.shape[1] + sum(cut <= mantissa for cut in cuts), mode="clip")

    limits, by_binade = limits_of(format_, 1.0, encoding), bins.sum(axis=1)
    (occupied,) = by_binade.nonzero()
    sign_bit = 2 * (encoding.bias + 1) << encoding.mantissa_bits
    return Counts(
        size=size,
        zeros=size - nonzero - nonfinite,
        flushed=nonzero + nonfinite - kept,
        subnormal=kept - normal,
        overflowed=overflowing - nonfinite,
        nonfinite=nonfinite,
        amin=encoding.value(sign_bit - least_negated) if nonzero else 0.0,
        amax=encoding.value(largest),
        histogram=Counter(
            dict(zip((occupied + encoding.least_exponent).tolist(), by_binade[occupied].tolist(), strict=True))
        ),
        flushed_by_scale=nonzero - reaching(limits.kept),
        overflowed_by_scale=reaching(limits.overflowing),
    )
