"""What `analyze` found, as numbers and as a table."""

from __future__ import annotations

import html
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.arguments import printable
from .._core.arrays import Array
from .._core.blocks import Block
from .._core.extras import require
from .._core.formats import Format
from .picture import draw_histogram

# The powers of two that are normal in float32.
SCALE_EXPONENTS = np.arange(-126, 128)

_COLUMNS = ("", "values", "least", "largest", "flushed", "subnormal", "overflowed", "non-finite", "safe scales")
_MOST_ROWS = 10
# An array whose amax takes up this much of the range, or more, ranks with one that loses that fraction of its values.
_NEAR_OVERFLOW = 1 / 16


class Counts(NamedTuple):
    size: int
    zeros: int
    flushed: int
    subnormal: int
    overflowed: int
    nonfinite: int
    amin: float
    amax: float
    histogram: Counter[int]
    flushed_by_scale: Array  # For each of SCALE_EXPONENTS.
    overflowed_by_scale: Array
    norm: float = 0.0  # These two are measured only for a quantisation.
    error_norm: float = 0.0

    @staticmethod
    def total(parts: Sequence[Counts]) -> Counts:
        *tallies, amins, amaxes, histograms, flushes, overflows, norms, errors = zip(*parts, strict=True)
        size, zeros, flushed, subnormal, overflowed, nonfinite = map(sum, tallies)
        histogram: Counter[int] = Counter()
        for each in histograms:
            histogram.update(each)
        amin, amax = min(filter(None, amins), default=0.0), max(amaxes)
        by_scale = sum(flushes), sum(overflows)
        both = math.hypot(*norms), math.hypot(*errors)
        return Counts(size, zeros, flushed, subnormal, overflowed, nonfinite, amin, amax, histogram, *by_scale, *both)


class Report:
    """What a cast or a quantisation would lose. `analyze` makes it, and it prints as a table.

    Every fraction is of all the values, and 0 if there are none.

    Attributes:
        format: The `Format` of the cast or of the codes, or None for integers.
        scale: The factor before it.
        size: How many values there are.
        zeros: The fraction that is zero already.
        flushed: The fraction that is not, and would become zero.
        subnormal: The fraction that would become a subnormal, and so keep fewer bits.
        overflowed: The fraction that is finite, and would not stay so.
        nonfinite: The fraction that is infinite or NaN already.
        amin: The least finite magnitude above zero, before scaling, or 0 if there is none.
        amax: The largest finite magnitude, before scaling.
        histogram: For each exponent e that occurs, in rising order, how many magnitudes lie in [2^e, 2^(e+1)) before
            scaling.
        safe_scales: In rising order, the powers of two under which nothing overflows and the fewest values flush: none
            at all, if the format is wide enough. It is empty if a value is not finite, or overflows at every scale.
            They stand in place of `scale`, and do not depend on it. A quantisation chooses its own, and has none.
        tensors: For a dict or a list, each array's own Report, by key or position.
        scheme: For a quantisation, the name that `quantize` takes. None for a cast, as the next two are.
        block: Its block.
        relative_error: The norm of the error over the norm of the values, or NaN if one is not finite.
    """

    scheme: str | None = None
    block: Block = None
    relative_error: float | None = None

    def __init__(
        self,
        format_: Format | None,
        scale: float,
        counts: Counts,
        tensors: dict[Hashable, Report],
        quantization: tuple[str, Block] | None = None,
    ) -> None:
        self.format, self.scale, self.tensors = format_, scale, tensors
        self.size, self.amin, self.amax = counts.size, counts.amin, counts.amax
        size = max(counts.size, 1)
        self.zeros, self.nonfinite = counts.zeros / size, counts.nonfinite / size
        self.flushed, self.subnormal = counts.flushed / size, counts.subnormal / size
        self.overflowed = counts.overflowed / size
        self.histogram = dict(sorted(counts.histogram.items()))
        stays_finite = counts.overflowed_by_scale + counts.nonfinite == 0
        fewest = int(counts.flushed_by_scale[stays_finite].min(initial=size))
        self.safe_scales = tuple((2.0 ** SCALE_EXPONENTS[stays_finite & (counts.flushed_by_scale == fewest)]).tolist())
        self._least_loss = fewest / size
        if quantization:
            (self.scheme, self.block), self.safe_scales = quantization, ()
            self.relative_error = math.nan if counts.nonfinite else counts.error_norm / (counts.norm or 1)

    def plot(self, ax: Any = None) -> Any:
        """Draw the histogram of the scaled values on a log2 axis, with the zones that the format loses shaded.

        Args:
            ax: The matplotlib Axes to draw on; by default, those of a new pyplot figure.

        Returns:
            The Axes.
        """
        if self.scheme or not self.format:
            raise ValueError("Report.plot: each block of a quantisation has its own zones; plot the report of a cast")
        ax = ax or require("matplotlib.pyplot", "plot", "Report.plot").subplots(layout="constrained")[1]
        zones = {"flushed": self.flushed, "subnormal": self.subnormal, "overflowed": self.overflowed}
        labels = [f"{name} {percent(fraction)}" for name, fraction in zones.items()]
        draw_histogram(ax, self.histogram, self.size, self.scale, self.format, labels)
        ax.set_title(self._title() + f"; {percent(self.nonfinite)} not finite" * bool(self.nonfinite))
        return ax

    def __repr__(self) -> str:
        rows, rest = self._table()
        return "\n".join([self._title(), *aligned_lines(rows), *rest])

    def _repr_html_(self) -> str:
        (head, *rows), rest = self._table()
        body = [("th", head), *(("td", row) for row in rows)]
        lines = ("".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for tag, row in body)
        table = "".join(f"<tr>{line}</tr>" for line in lines)
        return f"<table><caption>{self._title()}</caption>{table}</table>{''.join(rest)}"

    def _title(self) -> str:
        if self.scheme or not self.format:
            return f"Quantised to {self.scheme}" + f" in blocks of {self.block}" * bool(self.block)
        name = self.format.name or f"Format({self.format.exponent_bits}, {self.format.mantissa_bits})"
        return f"Cast to {name} at scale {_scale(self.scale)}"

    def _table(self) -> tuple[list[Sequence[str]], list[str]]:
        """The rows, worst first, and a line on those left out."""

        def harm(key: Hashable) -> tuple[float, ...]:
            each = self.tensors[key]
            if each.relative_error is not None or not self.format:
                return each.nonfinite, each.relative_error or 0.0
            used = each.amax * self.scale / self.format.max
            risk = used if used >= _NEAR_OVERFLOW else 0
            return each.nonfinite + each.overflowed, max(each.flushed, risk), each.subnormal

        worst = sorted(self.tensors, key=harm, reverse=True)[:_MOST_ROWS]
        columns = (*_COLUMNS[:-1], "error") if self.scheme else _COLUMNS
        rows = [columns, self._row("all"), *(self.tensors[key]._row(printable(str(key))) for key in worst)]
        left_out = len(self.tensors) - len(worst)
        return rows, [f"and {left_out} more, none worse, in .tensors"] * bool(left_out)

    def _row(self, name: str) -> list[str]:
        fractions = self.flushed, self.subnormal, self.overflowed, self.nonfinite
        ends = f"{self.amin:.3g}", f"{self.amax:.3g}"
        last = self._safe_range() if self.relative_error is None else percent(self.relative_error)
        return [name, f"{self.size:,}", *ends, *map(percent, fractions), last]

    def _safe_range(self) -> str:
        if not self.safe_scales:
            return "none"
        if not self.histogram:
            return "any"
        low, high = self.safe_scales[0], self.safe_scales[-1]
        if self._least_loss:
            return f"none; {_scale(high)} loses {percent(self._least_loss)}"
        return f"{_scale(low)} to {_scale(high)}" if low < high else _scale(low)


def aligned_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table whose first and last columns are text, and whose others are numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = [str.ljust, *[str.rjust] * (len(widths) - 2), str.ljust]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(aligned, row, widths, strict=True)).rstrip()
        for row in rows
    ]


def percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%" if fraction else "0"


def _scale(scale: float) -> str:
    fraction, exponent = math.frexp(scale)
    return f"2^{exponent - 1}" if fraction == 0.5 and scale != 1 else f"{scale:.6g}"
