"""Updates too small to move their weights."""

from typing import Any

import numpy as np

from .. import _native
from .._core.arguments import is_number, number
from .._core.arrays import View
from .._core.formats import Format, FormatLike, format_of
from .counting import by_place, keep_floats, tensors_of


def lost_updates(weights: Any, updates: Any, fmt: FormatLike) -> float:
    """The fraction of the non-zero updates that would leave their weights, stored in `fmt`, as they were.

    An update is lost if ``round(round(weight) + update) == round(weight)``, with an exact sum and rounding to nearest.
    A weight that is not finite in `fmt` loses none. If no update is non-zero, the result is 0. The call waits for the
    GPU.

    Args:
        weights: An array, a dict or list of arrays, or a model, as for `analyze`.
        updates: What is added to them, such as ``-lr * gradient``, in the same form, where None is passed over; or one
            number for all. float64 updates are narrowed to float32.
        fmt: Any `Format`, or a name or a dtype.
    """
    function = "lost_updates"
    stored, format_ = tensors_of(function, "weights", weights), format_of(function, fmt)
    added = stored if is_number(updates) else tensors_of(function, "updates", updates).follow(stored)
    keep_floats(added)
    stored.arrays = {key: stored.arrays[key] for key in added.arrays}
    weight_views = stored.views()
    given: float | dict[str, tuple[str, View]]
    if added is stored:
        given = number(function, "updates", updates)
    else:
        given = dict(zip(weight_views, added.views().items(), strict=True))
    nonzero, lost = np.sum([_count(place, given, format_) for place in by_place(weight_views)], axis=0)
    return float(lost / max(nonzero, 1))


def _count(weights: dict[str, View], given: float | dict[str, tuple[str, View]], format_: Format) -> tuple[int, int]:
    """The updates that are not zero, and those that are lost. `given` has each weight's update with its own label."""
    updates = dict(given[label] for label in weights) if isinstance(given, dict) else given
    return _native.lost_updates(weights, updates, format_)
