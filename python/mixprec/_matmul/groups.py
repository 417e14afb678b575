"""The offsets of a grouped product."""

import numpy as np

from .._arguments import is_integer
from .._arrays import Array, View, view_of
from .._cuda import CPU

_START = "grouped_matmul: offsets"
_DTYPES = (np.dtype(np.int32), np.dtype(np.int64))


def offsets_of(offsets: Array, inputs: dict[str, View], groups: int, rows: int) -> View:
    """Checked, as far as that needs no wait for a GPU. An array is added to `inputs`; a list goes with any."""
    if isinstance(offsets, list | tuple | range):
        if not all(map(is_integer, offsets)):
            raise TypeError(f"{_START} holds something other than integers; pass each group's end row")
        _check_values(np.array(offsets, object), rows)
        view = view_of("grouped_matmul", "offsets", np.array(offsets, np.int64))
    else:
        view = inputs["offsets"] = view_of("grouped_matmul", "offsets", offsets)
        if view.dtype not in _DTYPES:
            raise TypeError(f"{_START} has dtype {view.dtype}; pass int32 or int64")
        if view.device == CPU and len(view.shape) == 1:
            _check_values(view.as_numpy(), rows)
    if view.shape != (groups,):
        raise ValueError(
            f"{_START} has shape {view.shape} but b has {groups} matrices; pass each group's end row, with no leading 0"
        )
    return view


def _check_values(ends: Array, rows: int) -> None:
    starts = np.concatenate([[0], ends])[:-1]
    if len(wrong := np.flatnonzero((ends < starts) | (ends > rows))):
        group = wrong[0]
        raise ValueError(
            f"{_START}[{group}] is {ends[group]}, outside {starts[group]} to {rows}; pass each group's end row, "
            "which is the cumulative sum of the groups' lengths"
        )
