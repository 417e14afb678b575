"""The work of `load`."""

import functools
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .._core.arguments import is_integer
from .._core.arrays import NUMPY, Array, Shape, View, view_of
from .._core.arrays.memory import moved
from .._core.blocks import Block
from .._core.device import CPU
from .._native import MOVABLE_DTYPES, checked_block, tiling
from .._ops.quantized import Quantized, assemble
from .contents import FP8_CODES, Contents
from .folder import Shards, config_of, configured_block, find_shards
from .tensor_file import TensorFile, open_tensor_files
from .tree import SCALE_SUFFIX, Stored, StoredCoded, StoredPair, StoredQuantized, StoredScalar

_SCALE_CODES = ("F32", "BF16", "F16", "F64", "F8_E8M0")


def read_checkpoint(location: str, names: Iterable[str | int] | None, block: Block, like: Any) -> dict[Any, Any]:
    path, wanted = Path(location), _checked_names(names)
    # Each weight's own shape is checked later.
    block = checked_block("load", block)
    model = None if like is None else view_of("load", "like", like.data if isinstance(like, Quantized) else like)
    shards = find_shards(path)
    needed = _needed_files(shards, wanted)
    shards.require(needed)
    with open_tensor_files(needed) as files:
        contents = Contents(shards, files, pair_all=block is not None)
        if block and not any(name.endswith(SCALE_SUFFIX) for name in (*shards.homes, *contents.homes)):
            raise ValueError(f"load: block is {block}, but {path} holds no scales named *{SCALE_SUFFIX}; leave it out")
        reader = Reader(contents.homes, block, config_of(path), model)
        state: dict[Any, Any] = reader.read(contents.state if wanted is None else contents.select(path, wanted))
    return state


def _checked_names(names: Iterable[str | int] | None) -> list[str | int] | None:
    if names is None:
        return None
    cure = "pass a list of names, such as ['w']"
    if isinstance(names, str | bytes) or not np.iterable(names):
        raise TypeError(f"load: names is {names!r}; {cure}")
    wanted = list(names)
    for name in wanted:
        if not (isinstance(name, str) or is_integer(name)):
            raise TypeError(f"load: names holds {name!r}; {cure}")
    return wanted


def _needed_files(shards: Shards, wanted: list[str | int] | None) -> list[Path]:
    """A name that the index lacks may be that of a dict or a number, in any shard."""
    if not wanted or any(name not in shards.homes for name in wanted):
        return shards.files
    names = {f"{name}{suffix}" for name in wanted for suffix in ("", SCALE_SUFFIX)}
    return sorted({shards.homes[name] for name in names & shards.homes.keys()})


class Reader:
    """Each tensor goes to its device before the next is read, so the host never holds a GPU's whole model."""

    def __init__(self, homes: dict[str, TensorFile], block: Block, config: Path, model: View | None) -> None:
        self._homes, self._block, self._config = homes, block, config
        self._read_block = functools.cache(configured_block)  # Before 3.12, cached_property has a lock that forks keep.
        self._library, self._device = (NUMPY, CPU) if model is None else (model.library, model.device)

    def read(self, node: Any) -> Any:
        match node:
            case dict():
                return {key: self.read(value) for key, value in node.items()}
            case list() | tuple():
                return type(node)(map(self.read, node))
            case StoredCoded():
                return self._coded(node)
            case StoredPair():
                return self._quantized(node)
            case StoredScalar(name):
                return self._homes[name].read(name)[()]
            case Stored(name):
                return self._placed(name, self._homes[name].read(name))
        return node

    def _placed(self, name: str, array: Array) -> Array:
        if self._library is NUMPY:
            return array
        if array.dtype not in MOVABLE_DTYPES:
            raise self._homes[name].error(f"{name!r} is {array.dtype}, which loads only into NumPy; leave like= out")
        return moved(NUMPY.describe(array), self._library, self._device).as_array()

    def _coded(self, node: StoredCoded) -> Quantized:
        file = self._homes[node.name]
        data, scale, *rest = (self._placed(name, file.read(name)) for name in (node.name, *node.scale_names()))
        try:
            tensor_scale = rest[0] if rest else None
            stored = Quantized(data, scale, node.block, scheme=node.scheme, tensor_scale=tensor_scale, shape=node.shape)
        except (TypeError, ValueError) as error:
            raise file.error(f"{node.name!r} does not fit its metadata ({error}); save it again") from None
        result = stored.mT if node.is_transposed else stored
        if self._block and self._block != result.block:
            raise file.error(
                f"block is {self._block}, but the file's metadata gives {result.block} for {node.name!r}; "
                "leave block= out"
            )
        return result

    def _quantized(self, pair: StoredPair) -> Quantized:
        name, scale_name = pair.name, pair.name + SCALE_SUFFIX
        file, scale_file = self._homes[name], self._homes[scale_name]
        codes, scales = file.entries[name], scale_file.entries[scale_name]
        if codes.dtype_code not in FP8_CODES or scales.dtype_code not in _SCALE_CODES:
            raise scale_file.error(
                f"{name!r} is {codes.dtype_code} and {scale_name!r} is {scales.dtype_code}, but a Quantized "
                "needs fp8 codes and floating-point scales; leave it out with names="
            )
        block, source = self._block_of(pair, codes.shape, scales.shape)
        if block and len(codes.shape) < (1 if block[0] == 1 else 2):
            raise file.error(f"{name!r} has shape {codes.shape}, too few axes for block={block} (from {source})")
        shape, _ = tiling("load", name, codes.shape, block)
        if scales.shape != shape and not (block is None and math.prod(scales.shape) == 1):
            raise scale_file.error(
                f"{scale_name!r} has shape {scales.shape}, but {name!r} of shape {codes.shape} with block={block} "
                f"(from {source}) needs {shape}; pass the block that the scales were made for"
            )
        if self._block:
            self._check_against_record(pair, codes.shape, scales.shape)
        scale = scale_file.read(scale_name).astype(np.float32, copy=False).reshape(shape)
        return assemble(self._placed(name, file.read(name)), self._placed(scale_name, scale), block)

    def _check_against_record(self, pair: StoredPair, shape: Shape, scale_shape: Shape) -> None:
        """Several blocks give scales of one shape, so a wrong argument would give wrong values."""
        recorded, source = None, str(self._config)
        if isinstance(pair, StoredQuantized):
            recorded, source = pair.block, "the file's metadata"
        else:
            with suppress(ValueError):  # The argument is the way round a malformed config.json.
                recorded = self._configured_block
        if recorded and len(shape) < (1 if recorded[0] == 1 else 2):
            return
        (_, given_sides), (made_shape, made_sides) = (
            tiling("load", pair.name, shape, each) for each in (self._block, recorded)
        )
        if made_shape == scale_shape and given_sides != made_sides:
            raise self._homes[pair.name].error(
                f"block is {self._block}, but {source} gives {recorded} for {pair.name!r}; leave block= out"
            )

    def _block_of(self, pair: StoredPair, shape: Shape, scale_shape: Shape) -> tuple[Block, str]:
        """The block, and where it comes from."""
        if self._block:
            return self._block, "the argument"
        if isinstance(pair, StoredQuantized):
            return pair.block, "the file's metadata"
        # Block scales have as many axes as their codes, so one number with fewer is no grid of any block.
        if scale_shape and self._configured_block:
            return self._configured_block, str(self._config)
        if not scale_shape or (math.prod(scale_shape) == 1 and len(scale_shape) < len(shape)):
            return None, "its single scale"
        lack = "gives no quantization_config.weight_block_size" if self._config.exists() else "does not exist"
        raise self._homes[pair.name].error(
            f"the block size of {pair.name!r} (shape {shape}, scales {scale_shape}) is unknown, since {self._config} "
            f"{lack}; pass block=, such as (128, 128), (1, -1) for a scale a row, or (-1, -1) for one a matrix"
        )

    @property
    def _configured_block(self) -> Block:
        return self._read_block(self._config)
