"""A checkpoint that is read one tensor at a time."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .._core.arrays import Array
from .._core.formats import FP8, FP64, WIDE
from .._ops.quantized import Quantized
from .contents import Contents, StoredFault, StoredWeight
from .folder import Shards, config_of, find_shards, read_json
from .header import DTYPES, Entry
from .layouts.layout import Method, Weight
from .layouts.methods import is_known, read_method
from .reading import Reader
from .tensor_file import TensorFile, open_tensor_files
from .tree import Stored, StoredPair, walk

_TYPES = {type_.dtype: type_ for type_ in (FP64, *WIDE, *FP8)}
# The safetensors types that the kernels read.
FLOAT_TYPES = {code: _TYPES[dtype] for code, dtype in DTYPES.items() if dtype in _TYPES}


class Source:
    """Everything goes by its name in the plain model.

    `entries` has every tensor, and for a quantised weight its codes. `quantized` has those weights, and `dropped` has
    the tensors that the plain model lacks. `config` is None unless a folder has one.
    """

    def __init__(self, path: Path, shards: Shards, files: list[TensorFile], block: int | None) -> None:
        self.path, self.shards, self.files = path, shards, files
        self.is_folder = path.is_dir()
        config = config_of(path)
        self.config = read_json(config) if self.is_folder and os.path.lexists(config) else None
        contents = Contents(path, shards, files, pair_all=True, has_block=block is not None)
        self._reader = Reader(contents.homes, (block, block) if block else None, config, None)
        self.dropped = contents.dropped
        self.quantized: dict[str, StoredWeight | StoredPair | StoredFault] = {}
        self.plain_names: dict[str, str] = {}  # Of the stored tensors in `entries`.
        companions: set[str] = set()
        for _, node in walk(contents.state):
            if isinstance(node, StoredWeight | StoredPair | StoredFault):
                codes, *others = _parts(node)
                self.quantized[node.name], self.plain_names[codes] = node, node.name
                companions.update(others)
        stored = {self.plain_names.get(name, name): name for name in contents.homes if name not in companions}
        self.homes = {plain: contents.homes[name] for plain, name in stored.items()}
        self.entries = {plain: self.homes[plain].entries[name] for plain, name in stored.items()}

    def read(self, name: str) -> Array | Quantized:
        return self._reader.read(self.quantized.get(name) or Stored(name))

    def weight(self, name: str) -> Weight:
        return self._reader.weight_of(self.quantized[name])

    def weights(self) -> dict[str, Weight]:
        """The quantised weights, none of which is read. It raises unless all can be, and the method is known."""
        weights = {name: self.weight(name) for name in self.quantized}
        if not is_known(method := self.method()):
            raise ValueError(f"load: {method.config} {method.layouts_for('')[0]}")
        return weights

    def method(self) -> Method:
        """A lone file may lie beside a config that is another's, so only its weights can show that one to be wrong."""
        method = read_method(config_of(self.path))
        return method if self.is_folder else method._replace(name=None)


def _parts(node: StoredWeight | StoredPair | StoredFault) -> Sequence[str]:
    if isinstance(node, StoredPair):
        return [node.name, *node.scale_names()]
    return node.weight.parts if isinstance(node, StoredWeight) else [node.codes]


def stored_bytes(entry: Entry) -> int:
    """For progress. The types that NumPy lacks take a byte or less."""
    return math.prod(entry.shape) * (DTYPES[entry.dtype_code].itemsize if entry.dtype_code in DTYPES else 1)


@contextmanager
def open_source(path: Path, block: int | None = None) -> Iterator[Source]:
    """Every shard's header is checked here, so a damaged download fails before any work is done."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; pass a safetensors file or a model folder on this machine")
    shards = find_shards(path)
    shards.require(shards.files)
    with open_tensor_files(shards.files) as files:
        yield Source(path, shards, files, block)
