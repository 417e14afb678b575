"""A checkpoint that is read one tensor at a time."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._core.arrays import Array
from .._core.formats import FP8, FP64, WIDE
from .._ops.quantized import Quantized
from .contents import Contents
from .folder import Shards, config_of, config_parts, find_shards, read_json
from .header import DTYPES, Entry
from .reading import Reader
from .tensor_file import TensorFile, open_tensor_files
from .tree import Stored, StoredPair, walk

_TYPES = {type_.dtype: type_ for type_ in (FP64, *WIDE, *FP8)}
# The safetensors types that the kernels read.
FLOAT_TYPES = {code: _TYPES[dtype] for code, dtype in DTYPES.items() if dtype in _TYPES}


class Source:
    """`entries` has every tensor but the scales of those in `pairs`. `config` is None unless a folder has one."""

    def __init__(self, path: Path, shards: Shards, files: list[TensorFile], block: int | None) -> None:
        self.path, self.shards, self.files = path, shards, files
        self.is_folder = path.is_dir()
        config = config_of(path)
        self.config = read_json(config) if self.is_folder and os.path.lexists(config) else None
        contents = Contents(shards, files, pair_all=True)
        self.homes = contents.homes
        self.pairs = {node.name: node for _, node in walk(contents.state) if isinstance(node, StoredPair)}
        scales = {name for pair in self.pairs.values() for name in pair.scale_names()}
        self.entries = {name: file.entries[name] for name, file in self.homes.items() if name not in scales}
        self._reader = Reader(self.homes, (block, block) if block else None, config, None)

    def read(self, name: str) -> Array | Quantized:
        return self._reader.read(self.pairs.get(name) or Stored(name))

    def quantization_method(self) -> str | None:
        for part in config_parts(self.config):
            if scheme := part.get("quantization_config"):
                return str(scheme.get("quant_method", "unnamed") if isinstance(scheme, dict) else scheme)
        return None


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
