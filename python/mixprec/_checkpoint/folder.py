"""Model folders as Hugging Face lays them out: which files hold the tensors, and what config.json says.

No path is resolved, because the files of a cached model are links into another folder.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .._core.blocks import Block
from .tree import is_block

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"


class Shards(NamedTuple):
    """The files of a checkpoint. A lone file has no index, and so no homes."""

    files: list[Path]
    index_file: Path | None
    homes: dict[str, Path]  # The file that the index gives for each tensor.

    def require(self, files: Iterable[Path]) -> None:
        missing = [file for file in files if not file.exists()]
        if missing and self.index_file:
            others = f", like {len(missing) - 1} more" if missing[1:] else ""
            raise FileNotFoundError(
                f"load: {missing[0]} is a shard that {self.index_file.name} lists, but it is missing{others}; "
                "finish downloading or copying the folder"
            )


def find_shards(path: Path) -> Shards:
    """The checkpoint at `path`, a file or a folder. No shard is opened."""
    if not path.is_dir():
        return Shards([path], None, {})
    # The first two are in the order in which transformers tries them.
    for pattern in (SINGLE_FILE, INDEX, "[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        if found := sorted(file for file in path.iterdir() if file.match(pattern)):
            break
    else:
        raise FileNotFoundError(f"load: {path} holds no safetensors file and no {INDEX}; pass a model's folder")
    first = found[0]
    if re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$", first.name):
        raise FileNotFoundError(
            f"load: {path} holds the shard {first.name}, but {INDEX} is missing; fetch it, or pass one file"
        )
    if found[1:]:
        raise ValueError(
            f"load: {path} holds several checkpoints, such as {first.name} and {found[1].name}; pass one file"
        )
    return _read_index(first) if first.suffix == ".json" else Shards([first], None, {})


def _read_index(index: Path) -> Shards:
    weight_map = read_json(index).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map):
        raise ValueError(f"load: {index} has no weight_map from tensor names to shards; fetch it again")
    files: dict[str, Path] = {}
    for name, file in weight_map.items():
        if not (isinstance(file, str) and file):
            raise ValueError(f"load: {index} puts {name!r} in {file!r}, which is no file name; fetch it again")
        if file not in files:
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise ValueError(
                    f"load: {index} puts {name!r} in {file!r}, outside its folder; keep the shards beside it"
                )
            files[file] = index.parent / file
    return Shards(sorted(set(files.values())), index, {name: files[file] for name, file in weight_map.items()})


def config_of(path: Path) -> Path:
    """Where the config.json of a folder or a file would be."""
    return (path if path.is_dir() else path.parent) / CONFIG


def config_parts(config: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The parts of a config.json in which transformers looks for a quantization_config."""
    return [part for part in (config, (config or {}).get("text_config")) if isinstance(part, dict)]


def configured_block(config: Path) -> Block:
    """The block that a config.json gives, or None if there is no such file or it gives none."""
    if not config.exists():
        return None
    for part in config_parts(read_json(config)):
        scheme = part.get("quantization_config")
        if isinstance(scheme, dict) and (block := scheme.get("weight_block_size")) is not None:
            if not is_block(block):
                raise ValueError(
                    f"load: {config} gives the unknown block size {block!r} as weight_block_size; "
                    "make it two positive integers, such as [128, 128], or pass block="
                )
            return block[0], block[1]
    return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"load: {path} is not valid JSON ({error}); mend it or fetch it again") from None
    if not isinstance(content, dict):
        raise ValueError(f"load: {path} does not hold a JSON object; mend it or fetch it again")
    return content
