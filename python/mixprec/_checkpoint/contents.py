"""What a checkpoint holds, from the headers of its files: one state dict whose tensors are not read yet."""

import difflib
import heapq
from pathlib import Path
from typing import Any

from .._core.arguments import listing
from .folder import Shards
from .tensor_file import TensorFile
from .tree import SCALE_SUFFIX, Stored, StoredPair, recorded_state, tensor_names, walk

FP8_CODES = ("F8_E4M3", "F8_E5M2")


class Contents:
    """`state` has a Stored for each tensor, and `homes` has the file of each.

    Args:
        files: All of the shards' files, or only those that are needed.
        pair_all: Also join codes and scales that one `save` was given as two arrays.
    """

    def __init__(self, shards: Shards, files: list[TensorFile], pair_all: bool = False) -> None:
        self._pair_all = pair_all
        self.homes = _homes(shards, files)
        self._recorded: set[str] = set()
        state: dict[Any, Any] = {}
        for file in files:
            recorded = recorded_state(file)
            self._recorded.update(tensor_names(recorded))
            others = [(name, Stored(name)) for name in file.entries if name not in self._recorded]
            for key, value in [*recorded.items(), *others]:
                if key in state and state[key] != value:
                    raise file.error(f"the checkpoint has two values for the key {key!r}; save it once")
                state[key] = value
        self.state: dict[Any, Any] = self._paired(state)

    def select(self, path: Path, names: list[str | int]) -> dict[Any, Any]:
        """A name is a top-level key, or else a dotted path, or else the name of a scale."""
        known = {**{name: Stored(name) for name in self.homes}, **dict(walk(self.state)), **self.state}
        for name in names:
            if name not in known:
                nearest = _nearest(str(name), {*map(str, known)})
                hint = f"the nearest names are {listing(nearest)}" if nearest else "it is empty"
                raise ValueError(f"load: {path} holds nothing named {name!r}; {hint}")
        return {name: known[name] for name in names}

    def _paired(self, node: Any) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(map(self._paired, node))
        if not isinstance(node, dict):
            return node
        result = {key: self._paired(value) for key, value in node.items()}
        for key, value in node.items():
            if self._is_pair(value, node.get(f"{key}{SCALE_SUFFIX}")):
                result[key] = StoredPair(value.name)
                del result[f"{key}{SCALE_SUFFIX}"]
        return result

    def _is_pair(self, codes: Any, scales: Any) -> bool:
        if type(codes) is not Stored or scales != Stored(codes.name + SCALE_SUFFIX):
            return False
        file = self.homes[codes.name]
        saved_apart = codes.name in self._recorded and self.homes[scales.name] is file
        return file.entries[codes.name].dtype_code in FP8_CODES and (self._pair_all or not saved_apart)


def _homes(shards: Shards, files: list[TensorFile]) -> dict[str, TensorFile]:
    """Where two shards hold one name, the index decides."""
    by_path = {file.path: file for file in files}
    homes = {name: file for file in files for name in file.entries}
    for name, path in shards.homes.items():
        if file := by_path.get(path):
            if name not in file.entries:
                raise file.error(f"this shard lacks {name!r}, which {shards.index_file} puts in it; fetch both again")
            homes[name] = file
    return homes


def _nearest(name: str, known: set[str]) -> list[str]:
    """A mixture of experts has 100,000 names, so shared letters pick the few that are compared in full."""
    matcher = difflib.SequenceMatcher(b=name)

    def shared_letters(candidate: str) -> float:
        matcher.set_seq1(candidate)
        return matcher.quick_ratio()

    return difflib.get_close_matches(name, heapq.nlargest(1000, sorted(known), shared_letters), cutoff=0)
