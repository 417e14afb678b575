"""What a checkpoint holds, from the headers of its files: one state dict whose tensors are not read yet."""

import difflib
import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._core.arguments import listing
from .._core.arrays import Array
from .folder import SINGLE_FILE, Shards, config_of
from .header import Entry
from .layouts.finding import codes_names, find_weights, may_be_quantized
from .layouts.layout import FLOAT_SCALES, Method, Weight
from .layouts.methods import read_method
from .tensor_file import TensorFile
from .tree import SCALE_SUFFIX, Stored, StoredPair, recorded_state, tensor_names, walk

FP8_CODES = ("F8_E4M3", "F8_E5M2")


@dataclass(frozen=True)
class StoredWeight(Stored):
    """A quantised weight in a layout that a config describes. `name` is the weight's name in the plain model."""

    weight: Weight


@dataclass(frozen=True)
class StoredFault(Stored):
    """A quantised weight that cannot be read. It raises only when it is wanted."""

    message: str
    codes: str
    scales: tuple[str, ...]
    is_undescribed: bool  # Whether no config names a method for it.


class Contents:
    """`state` has a Stored for each tensor, and `homes` has the file of each.

    Args:
        path: The file or folder that the caller named.
        files: All of the shards' files, or only those that are needed.
        pair_all: Also join codes and scales that one `save` was given as two arrays.
        has_block: The caller gives the block of fp8 weights, so their config is not asked for it.
    """

    def __init__(
        self, path: Path, shards: Shards, files: list[TensorFile], pair_all: bool = False, has_block: bool = False
    ) -> None:
        self._path, self._pair_all = path, pair_all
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
        self.dropped: set[str] = set()  # Tensors that the plain model lacks, such as the scales of activations.
        self.state: dict[Any, Any] = self._with_weights(self._paired(state), shards, has_block)

    def _with_weights(self, state: dict[Any, Any], shards: Shards, has_block: bool) -> dict[Any, Any]:
        """Puts a StoredWeight or a StoredFault in place of the tensors of each weight in a published layout."""
        if not may_be_quantized(self._entries(self.homes)):
            return state
        method, is_model = read_method(config_of(self._path)), self._path.is_dir() or self._path.name == SINGLE_FILE
        # What `save` wrote comes back as it was given, unless it stands for a model's file beside a config.
        exempt = set() if method.name and is_model else self._recorded
        names = []
        for key, node in state.items():
            if type(node) is Stored and key == node.name and key not in exempt:
                names.append(key)
            elif type(node) is StoredPair and key == node.name and not self._has_own_block(node, method, has_block):
                names += [key, *node.scale_names()]
        entries = self._entries(names)
        found = find_weights(method, entries, self._read, shards.homes.keys() - self.homes.keys(), is_model)
        self.dropped = found.dropped

        nodes: dict[str, Stored | None] = {}
        for name, weight in found.weights.items():
            nodes |= dict.fromkeys(weight.parts) | {weight.parts[0]: StoredWeight(name, weight)}
        for name, (tensor, cause, _, scales) in found.faults.items():
            first = next((each for each in codes_names(name) if each in state), tensor)
            message = method.damage or str(self.homes[tensor].error(cause))
            is_undescribed = not (method.name or method.damage)
            nodes[first] = StoredFault(name, message, first, scales, is_undescribed)
        result = {}
        for key, value in state.items():
            if key not in nodes:
                result[key] = value
            elif node := nodes[key]:
                result[node.name] = node
        return result

    def _has_own_block(self, pair: StoredPair, method: Method, has_block: bool) -> bool:
        """Whether the reader, and not a layout, finds the block of fp8 codes with their `_scale_inv`."""
        (scales,) = self._entries(pair.scale_names()).values()
        return not method.name or (has_block and method.name == "fp8" and scales.dtype_code in FLOAT_SCALES)

    def _entries(self, names: Iterable[str]) -> dict[str, Entry]:
        return {name: self.homes[name].entries[name] for name in names}

    def _read(self, name: str) -> Array:
        return self.homes[name].read(name)

    def select(self, names: list[str | int]) -> dict[Any, Any]:
        """A name is a top-level key, or else a dotted path, or else the name of a scale."""
        known = {**{name: Stored(name) for name in self.homes}, **dict(walk(self.state)), **self.state}
        for name in names:
            if name not in known:
                nearest = _nearest(str(name), {*map(str, known)})
                hint = f"the nearest names are {listing(nearest)}" if nearest else "it is empty"
                raise ValueError(f"load: {self._path} holds nothing named {name!r}; {hint}")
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
