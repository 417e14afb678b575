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
from .._core.blocks import Block
from .._core.device import CPU
from .._core.schemes import SCHEMES
from .._native import MOVABLE_DTYPES, checked_block, moved, tiling
from .._ops.quantized import Quantized
from .contents import FP8_CODES, Contents, StoredFault, StoredWeight
from .folder import Shards, config_of, configured_block, find_shards
from .layouts.finding import codes_names, method_parts
from .layouts.layout import FLOAT_SCALES, Layout, Weight
from .layouts.methods import read_method
from .tensor_file import TensorFile, open_tensor_files
from .tree import SCALE_SUFFIX, TENSOR_SCALE_SUFFIX, Stored, StoredCoded, StoredPair, StoredQuantized, StoredScalar

_SCALE = "{weight}" + SCALE_SUFFIX


def read_checkpoint(location: str, names: Iterable[str | int] | None, block: Block, like: Any) -> dict[Any, Any]:
    path, wanted = Path(location), _checked_names(names)
    # Each weight's own shape is checked later.
    block = checked_block("load", block)
    model = None if like is None else view_of("load", "like", like.data if isinstance(like, Quantized) else like)
    shards = find_shards(path)
    needed = _needed_files(path, shards, wanted)
    shards.require(needed)
    with open_tensor_files(needed) as files:
        contents = Contents(path, shards, files, pair_all=block is not None, has_block=block is not None)
        has_blocks = any(isinstance(node, StoredWeight | StoredFault) for node in contents.state.values())
        if block and not (has_blocks or any(name.endswith(SCALE_SUFFIX) for name in (*shards.homes, *contents.homes))):
            raise ValueError(f"load: block is {block}, but {path} holds no scales named *{SCALE_SUFFIX}; leave it out")
        reader = Reader(contents.homes, block, config_of(path), model)
        chosen = contents.state if wanted is None else contents.select(wanted)
        state: dict[Any, Any] = reader.read(_without_faults(chosen, is_named=wanted is not None))
    return state


def _without_faults(state: dict[Any, Any], is_named: bool) -> dict[Any, Any]:
    """Raises for a weight that cannot be read, before any is.

    Codes that no config describes are for the caller to pair, if it names their scales too.
    """
    result = dict(state)
    for key, node in state.items():
        if not isinstance(node, StoredFault):
            continue
        if not node.is_undescribed:
            raise ValueError(node.message)
        if not (is_named and any(name in state for name in node.scales)):
            raise ValueError(f"{node.message}, or ask for the bare codes by listing them and their scales in names=")
        result[key] = Stored(node.codes)
    return result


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


def _needed_files(path: Path, shards: Shards, wanted: list[str | int] | None) -> list[Path]:
    """A name that the index lacks may be that of a dict or a number, in any shard."""
    if not wanted or not all(any(each in shards.homes for each in codes_names(str(name))) for name in wanted):
        return shards.files
    method, names = read_method(config_of(path)), set[str]()
    for name in map(str, wanted):
        names.update(codes_names(name), method_parts(method, name), [name + SCALE_SUFFIX, f"{name}_zero_point"])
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
            case StoredWeight() | StoredPair() | StoredFault():
                return self._quantized(self.weight_of(node))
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

    def weight_of(self, node: StoredWeight | StoredPair | StoredFault) -> Weight:
        """Only headers and the config are read."""
        match node:
            case StoredFault():
                raise ValueError(node.message)
            case StoredWeight():
                weight, source = node.weight, str(self._config)
            case StoredCoded():
                factor = "{weight}" + TENSOR_SCALE_SUFFIX if SCHEMES[node.scheme].has_tensor_scale else None
                layout = Layout(node.scheme, node.block, (), _SCALE, tensor_scale=factor)
                weight = Weight(node.name, layout._replace(is_transposed=node.is_transposed), node.shape)
                source = "the file's metadata"
            case _:
                return self._paired(node)
        block = weight.layout.block
        block = (block[1], block[0]) if block and weight.layout.is_transposed else block
        if self._block and self._block != block:
            raise self._homes[weight.parts[0]].error(
                f"block is {self._block}, but {source} gives {block} for {weight.name!r}; leave block= out"
            )
        return weight

    def _quantized(self, weight: Weight) -> Quantized:
        codes = weight.parts[0]
        arrays = {name: self._homes[name].read(name) for name in weight.parts}
        try:
            return weight.assemble(arrays, functools.partial(self._placed, codes), overwrite=True)
        except (TypeError, ValueError) as error:
            raise self._homes[codes].error(f"{codes!r} does not fit its metadata ({error}); save it again") from None

    def _paired(self, pair: StoredPair) -> Weight:
        name, scale_name = pair.name, pair.name + SCALE_SUFFIX
        file, scale_file = self._homes[name], self._homes[scale_name]
        codes, scales = file.entries[name], scale_file.entries[scale_name]
        if codes.dtype_code not in FP8_CODES or scales.dtype_code not in FLOAT_SCALES:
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
        scheme = codes.dtype_code.removeprefix("F8_").lower()
        return Weight(name, Layout(scheme, block, (codes.dtype_code,), _SCALE), codes.shape)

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
