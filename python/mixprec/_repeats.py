"""A short cut for GPU calls that differ from an earlier one only in their arrays' addresses.

Checking and describing a call takes Python longer than a small kernel takes the GPU. So the extension records a call's
launches, under a key that holds all that the checks can look at, and runs them again for the next call with that key.
A call that touches memory other than its arguments and what `Call` allocated is never repeated.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

from . import _holds, _native
from ._arrays import ALIGNMENT, GLANCES, PLAIN_KINDS, Allocator, Array, View, view_of
from ._autocast import regions
from ._call import Notes, noting
from ._formats import FP64, NAMED, Format
from ._random import NO_NOISE, Generator, default_generator

_P = ParamSpec("_P")
_R = TypeVar("_R")
# Makes a result from a repeat's new arrays and its `out`.
_Builder: TypeAlias = Callable[[list[Array], Any], Any]

_MOST_KNOWN = 1024

# For each kind of container: how to split one into a tag followed by its parts, and how to join those again.
CONTAINERS: dict[type, tuple[Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {
    tuple: (lambda parts: (len(parts), *parts), lambda _, *parts: parts),
    Generator: (lambda _: (None,), Generator),  # Any will do, since a repeat draws afresh.
}
PLAIN_KINDS.update({type(None), bool, int, str, type, Format}, (type(each.dtype) for each in (FP64, *NAMED)))
# A call's key, its arrays and their addresses; or None if no key can stand for some value, such as a host array.
_key_of = _native.key_maker(GLANCES, CONTAINERS, PLAIN_KINDS, ALIGNMENT)


class _Known(NamedTuple):
    recording: "_native.Recording"
    device: int
    stream: Callable[[int], int]
    allocators: list[Allocator]
    draws: bool
    written: Sequence[tuple[Callable[[Array], None], int]]  # How to mark which of the arguments' arrays.
    build: _Builder


_known: OrderedDict[Hashable, _Known] = OrderedDict()


class _Unrepeatable(Exception):
    pass


def repeatable(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a function that keeps no state, warns of nothing, writes only to `out` and draws at most once from `rng`."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if (described := _key_of(function, regions.types[-1], args, kwargs)) is None:
            return function(*args, **kwargs)
        key, arrays, pointers = described
        known = _known.get(key)
        if known is None or not known.recording.fits(pointers):
            return _record(key, arrays, functools.partial(function, *args, **kwargs), kwargs.get("out"))

        recording, device, stream, allocators, draws, written, build = known
        where = device, stream(device)
        generator: Any = draws and (kwargs.get("rng") or default_generator())
        if (where[1] and _native.is_capturing(where)) or (draws and generator._counter):
            return function(*args, **kwargs)
        if _holds.held:
            _holds.release_finished()
        made = []
        for allocate in allocators:
            array, pointer = allocate()
            made.append(array)
            pointers.append(pointer)
        recording.repeat(where, pointers, generator._draw_on_host(function.__name__) if draws else NO_NOISE)
        for mark, index in written:
            mark(arrays[index])
        result: _R = build(made, kwargs.get("out"))
        return result

    return run


def _record(key: Hashable, arrays: list[Array], call: Callable[[], _R], out: object) -> _R:
    recording, notes = _native.Recording(), Notes()
    outer = noting.notes
    try:
        noting.notes = notes
        result = recording.run(call)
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
    _, outs, _ = _key_of(None, None, (out,), {}) or ((), [], [])
    written = [(library.mark_written, index) for index, array in enumerate(arrays) if id(array) in map(id, outs)]
    if len(_known) >= _MOST_KNOWN:
        _known.popitem(last=False)
    _known[key] = _Known(recording, device, library.stream, allocators, notes.has_drawn, written, build)
    return result


def _memory(view: View) -> "_native.Memory":
    return view.pointer, view.layout.low, view.layout.high


def _builder(result: Any, out: object, allocations: list[View], shown: dict[int, View]) -> _Builder:
    """`shown` gets the view that the result has of each allocation."""
    if result is out:
        return lambda _, out: out
    if isinstance(out, tuple) and (places := [place for place, part in enumerate(out) if part is result]):
        return lambda _, out: out[places[0]]
    if type(result) in CONTAINERS:
        split, join = CONTAINERS[type(result)]
        tag, *parts = split(result)
        builders = [_builder(part, out, allocations, shown) for part in parts]
        return lambda made, out: join(tag, *[build(made, out) for build in builders])
    view = view_of("", "", result)
    index = next((index for index, new in enumerate(allocations) if new.pointer == view.pointer), None)
    if index is None or index in shown or not view.layout.size:
        raise _Unrepeatable
    shown[index] = view
    return lambda made, _: made[index]
