"""A histogram of exponents, against a format's range."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .._core.formats import Format
from .limits import FLOAT64, limits_of

_ZONE_COLOURS = ("tab:red", "tab:orange", "tab:purple")
_MARGIN = 4
# A limit this many binades from all the values would squeeze them into a corner, and is left out of view.
_FAR = 40
_ENDLESS = 1300  # Past any scaled float64, so the zones hold if the caller widens the view.


def draw_histogram(
    ax: Any, histogram: Mapping[int, int], size: int, scale: float, format_: Format, labels: Sequence[str]
) -> None:
    """`labels` name the zones: flushed, subnormal and overflowed."""
    starts = [exponent + math.log2(scale) for exponent in histogram]
    kept, normal, overflowing = limits = [math.log2(limit) for limit in limits_of(format_, 1.0, FLOAT64)]
    ends = [starts[0], starts[-1] + 1] if starts else limits
    shown = ends + [limit for limit in limits if ends[0] - _FAR < limit < ends[-1] + _FAR]
    left, right = min(shown) - _MARGIN, max(shown) + _MARGIN

    zones = (-_ENDLESS, kept), (kept, normal), (overflowing, _ENDLESS)
    for zone, colour, label in zip(zones, _ZONE_COLOURS, labels, strict=True):
        ax.axvspan(*zone, color=colour, alpha=0.2, linewidth=0, label=label)
    heights = [100 * count / size for count in histogram.values()]
    ax.bar(starts, heights, width=1, align="edge", color="0.25", edgecolor="white", linewidth=0.3)
    ax.set(xlim=(left, right), xlabel="log2 |x|" if scale == 1 else "log2 |x * scale|", ylabel="% of the values")
    ax.legend()
