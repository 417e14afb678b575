"""The stored format: a state dict as named tensors, and a JSON tree that puts them back.

docs/guide/checkpoints.md defines it. Files of every version must keep loading.
"""

import json
import math
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .._core.arguments import is_integer, type_name
from .._core.arrays import Shape, View, view_of
from .._core.blocks import Block
from .._core.schemes import SCHEMES
from .._native import parts_of
from .._ops.quantized import Quantized
from .header import DTYPES, METADATA_KEY
from .tensor_file import TensorFile

VERSION = 2  # The newest. A file has the oldest version that can describe it.
SCALE_SUFFIX, TENSOR_SCALE_SUFFIX = "_scale_inv", "_tensor_scale"

_VERSION_KEY, _TREE_KEY = "mixprec_version", "mixprec_tree"
_MAX_DEPTH = 64
# Larger integers do not survive every JSON reader.
_EXACT_INTEGERS = 2**53
_SURROGATE = re.compile(r"[\ud800-\udfff]")

Keys: TypeAlias = tuple[str | int, ...]


@dataclass(frozen=True)
class Stored:
    """Stands for a tensor in a state dict that has not been read yet."""

    name: str


class StoredScalar(Stored):
    """A NumPy scalar."""


class StoredPair(Stored):
    """Codes with their scales, whose block the file does not record."""

    def scale_names(self) -> list[str]:
        return [self.name + SCALE_SUFFIX]


@dataclass(frozen=True)
class StoredQuantized(StoredPair):
    block: Block


@dataclass(frozen=True)
class StoredCoded(StoredQuantized):
    """A block or integer format. With `is_transposed`, the rest describes the transpose, which is what is stored."""

    scheme: str
    shape: Shape
    is_transposed: bool

    def scale_names(self) -> list[str]:
        return [*super().scale_names(), *[self.name + TENSOR_SCALE_SUFFIX] * SCHEMES[self.scheme].has_tensor_scale]


def is_block(value: object) -> bool:
    """Whether a piece of JSON gives the two sides of a block."""
    return (
        isinstance(value, list)
        and len(value) == 2
        and all(is_integer(side) and (side > 0 or side == -1) for side in value)
    )


def flatten(mapping: Mapping[Any, Any]) -> tuple[dict[str, View], dict[str, str]]:
    """The tensors to store and the file's metadata. Nothing is read from a GPU yet."""
    encoder = _Encoder()
    tree = json.dumps(encoder.node((), mapping), separators=(",", ":"))
    # Some versions of transformers refuse a file whose metadata has no format.
    return encoder.tensors, {"format": "pt", _VERSION_KEY: str(encoder.version), _TREE_KEY: tree}


def _spelled(keys: Keys) -> str:
    return "mapping" + "".join(f"[{key!r}]" for key in keys)


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, View] = {}
        self.version = 1
        self._owners = {METADATA_KEY: "the metadata of safetensors"}

    def node(self, keys: Keys, value: Any) -> Any:
        if len(keys) > _MAX_DEPTH:
            raise ValueError(f"save: {_spelled(keys[:1])} holds itself, or is over {_MAX_DEPTH} deep; flatten it")
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, int):
            return value if abs(value) < _EXACT_INTEGERS else {"int": hex(value)}
        if isinstance(value, float) and not isinstance(value, np.generic):
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if isinstance(value, Mapping):
            return {"dict": [self._item(keys, key, item) for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [self.node((*keys, index), item) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        return self._tensor_node(".".join(map(str, keys)), _spelled(keys), value)

    def _item(self, keys: Keys, key: Any, value: Any) -> list[Any]:
        if not (isinstance(key, str) or is_integer(key)):
            raise TypeError(f"save: {_spelled(keys)} has the key {key!r}; use str or int keys")
        # str() would give an enum member's name in place of its value.
        key = str.__str__(key) if isinstance(key, str) else int(key)
        return [self.node(keys, key), self.node((*keys, key), value)]

    def _tensor_node(self, name: str, owner: str, value: Any) -> dict[str, Any]:
        if isinstance(value, Quantized):
            is_transposed = bool(value._encoding and value._encoding[1] == -2)
            stored = value.mT if is_transposed else value
            codes, *scales = parts_of("save", owner, stored)
            self._add(name, owner, codes)
            for suffix, scale in zip((SCALE_SUFFIX, TENSOR_SCALE_SUFFIX), scales, strict=False):
                self._add(name + suffix, f"the scale of {owner}", scale)
            if not stored._encoding:
                return {"quantized": name, "block": stored.block}
            self.version = 2
            facts = {"scheme": stored.scheme, "block": stored.block, "shape": stored.shape, "transposed": is_transposed}
            return {"coded": name, **facts}
        if not (isinstance(value, np.generic) or hasattr(type(value), "__dlpack__")):
            cure = "its state_dict()" if hasattr(value, "state_dict") else "arrays, numbers, strings, dicts and lists"
            raise TypeError(f"save: {owner} has type {type_name(value)}, and nothing is pickled; pass {cure}")
        self._add(name, owner, view_of("save", owner, value))
        return {"scalar" if isinstance(value, np.generic) else "array": name}

    def _add(self, name: str, owner: str, view: View) -> None:
        if view.dtype not in DTYPES.values():
            raise TypeError(f"save: {owner} has dtype {view.dtype}, which safetensors cannot store; convert it")
        if _SURROGATE.search(name):
            raise ValueError(f"save: {owner} has a key that UTF-8 cannot hold, so it cannot name a tensor; change it")
        if name in self._owners:
            raise ValueError(f"save: {owner} and {self._owners[name]} would both be stored as {name!r}; change a key")
        self.tensors[name], self._owners[name] = view, owner


def recorded_state(file: TensorFile) -> dict[Any, Any]:
    """The state dict that `save` recorded, with a Stored for each tensor. Empty for another program's file."""
    if not file.metadata.keys() & {_VERSION_KEY, _TREE_KEY}:
        return {}
    version = file.metadata.get(_VERSION_KEY, "")
    if version.isdecimal() and int(version) > VERSION:
        raise file.error(
            f"it has format version {version}, newer than the {VERSION} that this mixprec reads; upgrade mixprec"
        )
    try:
        if version not in map(str, range(1, VERSION + 1)):
            raise ValueError(f"{_VERSION_KEY} is {version!r}")
        state = _decoded(json.loads(file.metadata.get(_TREE_KEY, "null")))
        if not isinstance(state, dict):
            raise ValueError(f"{_TREE_KEY} holds no dict")
        for name in tensor_names(state):
            if name not in file.entries:
                raise ValueError(f"it names the tensor {name!r}, which the file does not hold")
    except (ValueError, RecursionError) as error:
        raise file.error(
            f"its mixprec metadata is damaged ({error}); save it again, or read the tensors with safetensors itself"
        ) from None
    return state


def _decoded(node: Any) -> Any:
    match node:
        case None | bool() | int() | float() | str():
            return node
        case list():
            return [_decoded(item) for item in node]
        case {"tuple": list(items)}:
            return tuple(_decoded(items))
        case {"dict": list(items)}:
            return dict(map(_decoded_item, items))
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"float": str(digits)} if len(raw := bytes.fromhex(digits)) == 8:
            return struct.unpack(">d", raw)[0]
        case {"bytes": str(digits)}:
            return bytes.fromhex(digits)
        case {"array": str(name)}:
            return Stored(name)
        case {"scalar": str(name)}:
            return StoredScalar(name)
        case {"quantized": str(name), "block": block} if block is None or is_block(block):
            return StoredQuantized(name, block and tuple(block))
        case {"coded": str(name), "scheme": str(scheme), "block": block, "shape": [*shape], "transposed": bool(turned)}:
            if scheme in SCHEMES and is_block(block) and all(map(is_integer, shape)) and len(shape) > turned:
                return StoredCoded(name, (block[0], block[1]), scheme, tuple(shape), turned)
    raise ValueError(f"{node!r:.100} stands for no value")


def _decoded_item(item: Any) -> tuple[str | int, Any]:
    match _decoded(item):
        case [str() | int() as key, value]:
            return key, value
    raise ValueError(f"{item!r:.100} is no key with a value")


def walk(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Everything inside a dict, list or tuple, at any depth, with its dotted path."""
    if isinstance(node, dict | list | tuple):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield f"{prefix}{key}", value
            yield from walk(value, f"{prefix}{key}.")


def tensor_names(state: dict[Any, Any]) -> Iterator[str]:
    for _, value in walk(state):
        if isinstance(value, Stored):
            yield value.name
        if isinstance(value, StoredPair):
            yield from value.scale_names()
