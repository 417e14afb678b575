"""Updates too small to move their weights."""

from typing import Any

import numpy as np

from .. import _native
from .._core.arguments import is_number, number
from .._core.arrays import Array, View, view_of
from .._core.arrays.memory import moved
from .._core.call import Call, converted, value_rule
from .._core.formats import FP32, FP64, WIDE, Format, FormatLike, format_of, stored_type
from .._core.random import NEAREST
from .._core.tensors import check_shapes
from .._ops.cast import round_to
from .counting import by_place, keep_floats, on_host, tensors_of, zeroed_counts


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
    check_shapes(function, weight_views, weight_views)
    given: float | dict[str, tuple[str, View]]
    if added is stored:
        given = number(function, "updates", updates)
    else:
        check_shapes(function, update_views := added.views(), weight_views)
        given = dict(zip(weight_views, update_views.items(), strict=True))
    nonzero, lost = np.sum([_count(place, given, format_) for place in by_place(weight_views)], axis=0)
    return float(lost / max(nonzero, 1))


def _count(weight_views: dict[str, View], given: float | dict[str, tuple[str, View]], format_: Format) -> Array:
    """The updates that are not zero, and those that are lost. `given` has each weight's update with its own label."""
    function = "lost_updates"
    if isinstance(given, dict):
        update_views = dict(given[label] for label in weight_views)
        call = Call(function, weight_views | update_views)
    else:
        call = Call(function, weight_views)
        one = view_of(function, "updates", np.array(given))
        one = converted(call, moved(one, call.library, call.device), FP64, FP32)
        update_views = {label: one.restrided(w.shape, (0,) * len(w.shape)) for label, w in weight_views.items()}

    counts, rule = zeroed_counts(call, 1, 2), value_rule(format_, format_, NEAREST, False)
    for weight, update in zip(weight_views.values(), update_views.values(), strict=True):
        if size := weight.size:
            wide = _wide(call, _rounded_once(weight, format_)), _wide(call, update)
            first, second = ((view.pointer, stored_type(function, "x", view).code) for view in wide)
            _native.lost_updates(call.stream, first, second, size, rule, counts.pointer)
    return on_host(counts)[0]


def _rounded_once(weight: View, format_: Format) -> View:
    """Narrowing float64 to float32 first would round it twice."""
    if weight.dtype != FP64.dtype:
        return weight
    return view_of("lost_updates", "weights", round_to(weight.as_array(), format_))


def _wide(call: Call, view: View) -> View:
    type_ = stored_type(call.function, "x", view)
    return call.read(view) if type_ in WIDE else converted(call, view, type_, FP32)
