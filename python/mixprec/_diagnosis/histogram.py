"""One pass over an array that counts what a cast would lose."""

from collections import Counter
from typing import Any

import numpy as np

from .. import _native
from .._core.arguments import number
from .._core.arrays import Array, View
from .._core.formats import FP32, FP64, Format, FormatLike, format_of
from .counting import by_place, keep_floats, tensors_of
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
    by_label = {label: part for place in by_place(views) for label, part in _count(place, format_, scale).items()}
    counts = [by_label[label] for label in views]
    if tensors.kind is None:
        return Report(format_, scale, counts[0], {})
    each = {key: Report(format_, scale, part, {}) for key, part in zip(tensors.arrays, counts, strict=True)}
    return Report(format_, scale, Counts.total(counts), each)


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
