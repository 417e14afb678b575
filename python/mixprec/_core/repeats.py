"""A short cut for GPU calls that differ from an earlier one only in their arrays' addresses.

Checking and describing a call takes Python longer than a small kernel takes the GPU. So the extension records a call's
launches, under a key that holds all that the checks can look at, and runs them again for the next call with that key.
A call that touches memory other than its arguments and what `Call` allocated is never repeated.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeAlias, TypeVar

from .. import _native
from . import keepalive
from .arrays import ALIGNMENT, GLANCES, PLAIN_KINDS, Array, View, view_of
from .autocast import regions
from .autograd import call_without_gradient
from .call import Notes, noting
from .formats import FP64, NAMED, Format
from .random import Generator, default_generator

_P = ParamSpec("_P")
_R = TypeVar("_R")
# Makes a result from a repeat's new arrays and its keyword arguments.
_Builder: TypeAlias = Callable[[tuple[Array, ...], dict[str, Any]], Any]

_MOST_KNOWN = 1024

# For each kind of container: how to split one into a tag followed by its parts, and how to join those again.
CONTAINERS: dict[type, tuple[Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {
    tuple: (lambda parts: (len(parts), *parts), lambda _, *parts: parts),
    Generator: (lambda _: (None,), Generator),  # Any will do, since a repeat draws afresh.
}
PLAIN_KINDS.update({type(None), bool, int, str, type, Format}, (type(each.dtype) for each in (FP64, *NAMED)))

_repeater = _native.Repeater(GLANCES, CONTAINERS, PLAIN_KINDS, ALIGNMENT, keepalive.held, keepalive.release_finished)
_repeat = _repeater.repeat
_known: OrderedDict[Hashable, _native.Known] = OrderedDict()


class _Unrepeatable(Exception):
    pass


def repeatable(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a function that keeps no state, warns of nothing, writes only to `out` and draws at most once from `rng`."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R = _repeat(_known, function, regions.types[-1], args, kwargs)
        if result is None:
            # A call that autograd records has no key. It comes back here with the recording switched off.
            guarded = call_without_gradient(run, args, kwargs)
            return function(*args, **kwargs) if guarded is None else guarded
        return _record(function, args, kwargs) if result is NotImplemented else result

    return run


def _draw(function: str, device: int, kwargs: dict[str, Any]) -> "_native.Noise | None":
    generator: Generator = kwargs.get("rng") or default_generator()
    return generator._draw_for_repeat(function, device)


def _record(function: Callable[..., _R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _R:
    key, arrays = _repeater.key_of(function, regions.types[-1], args, kwargs) or ((), [])
    out = kwargs.get("out")
    recording, notes = _native.Recording(), Notes()
    outer = noting.notes
    try:
        noting.notes = notes
        result = recording.run(functools.partial(function, *args, **kwargs))
    finally:
        noting.notes = outer

    views, allocations = [view_of("", "", array) for array in arrays], notes.allocations
    library, device, shown = views[0].library, views[0].device, dict[int, View]()
    if not recording.close(views[0].where, list(map(_memory, views)), list(map(_memory, allocations))):
        return result
    try:
        build = _builder(result, out, allocations, shown)
    except _Unrepeatable:
        return result
    allocators = [library.allocator(view, shown.get(index)) for index, view in enumerate(allocations)]
    _, outs = _repeater.key_of(None, None, (out,), {}) or ((), [])
    written = [(library.mark_written, index) for index, array in enumerate(arrays) if id(array) in map(id, outs)]
    draw = functools.partial(_draw, function.__name__, device) if notes.has_drawn else None
    if len(_known) >= _MOST_KNOWN:
        _known.popitem(last=False)
    _known[key] = _native.Known(
        recording, device, library.stream, _native.is_capturing, allocators, draw, written, build
    )
    return result


def _memory(view: View) -> "_native.Memory":
    return view.pointer, view.layout.low, view.layout.high


def _builder(result: Any, out: object, allocations: list[View], shown: dict[int, View]) -> _Builder:
    """`shown` gets the view that the result has of each allocation."""
    if result is out:
        return lambda _, kwargs: kwargs["out"]
    if isinstance(out, tuple) and (places := [place for place, part in enumerate(out) if part is result]):
        return lambda _, kwargs: kwargs["out"][places[0]]
    if type(result) in CONTAINERS:
        split, join = CONTAINERS[type(result)]
        tag, *parts = split(result)
        builders = [_builder(part, out, allocations, shown) for part in parts]
        return lambda made, kwargs: join(tag, *[build(made, kwargs) for build in builders])
    view = view_of("", "", result)
    index = next((index for index, new in enumerate(allocations) if new.pointer == view.pointer), None)
    if index is None or index in shown or not view.layout.size:
        raise _Unrepeatable
    shown[index] = view
    return lambda made, _: made[index]
