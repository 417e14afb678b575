"""The offsets of a grouped product."""

import numpy as np

from ..._core.arguments import is_integer
from ..._core.arrays import Array, View, view_of
from ..._core.device import CPU

_START = "grouped_matmul: offsets"
_DTYPES = (np.dtype(np.int32), np.dtype(np.int64))


def offsets_of(offsets: Array, inputs: dict[str, View]) -> View:
    """An array is added to `inputs`. A list goes with arrays of any library."""
    if isinstance(offsets, list | tuple | range):
        if not all(is_integer(end) and abs(int(end)) < 2**63 for end in offsets):
            raise TypeError(f"{_START} holds something other than 64-bit integers; pass each group's end row")
        return view_of("grouped_matmul", "offsets", np.array(offsets, np.int64))
    view = inputs["offsets"] = view_of("grouped_matmul", "offsets", offsets)
    if view.dtype not in _DTYPES:
        raise TypeError(f"{_START} has dtype {view.dtype}; pass int32 or int64")
    return view


def check_offsets(view: View, groups: int, rows: int) -> None:
    """As far as that needs no wait for a GPU."""
    if view.shape != (groups,):
        raise ValueError(
            f"{_START} has shape {view.shape} but b has {groups} matrices; pass each group's end row, with no leading 0"
        )
    if view.device != CPU:
        return
    ends = view.as_numpy()
    starts = np.concatenate([[0], ends])[:-1]
    if len(wrong := np.flatnonzero((ends < starts) | (ends > rows))):
        group = wrong[0]
        raise ValueError(
            f"{_START}[{group}] is {ends[group]}, outside {starts[group]} to {rows}; pass each group's end row, "
            "which is the cumulative sum of the groups' lengths"
        )
