"""Writing a converted copy of a checkpoint: its shards one at a time, its index, its config and its other files."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._checkpoint.atomic import creating
from .._checkpoint.folder import CONFIG, read_json
from .._checkpoint.layouts.methods import MODELOPT_CONFIG
from .._checkpoint.layouts.storing import Storage
from .._checkpoint.source import Source, stored_bytes
from .._checkpoint.tensor_file import TensorFile
from .._checkpoint.tree import Stored, StoredScalar, flatten, recorded_state, tensor_names
from .._checkpoint.writing import write_checkpoint
from .._core.arrays import Array
from .._ops.quantized import Quantized
from .output import Advance, Facts, byte_count, progress

# Metadata with the type that each converted weight had.
DTYPES_KEY = "mixprec_dtypes"

# At the top of a folder, these hold the same weights again. A loader that took them would find no scales.
_DUPLICATES = re.compile(
    r"original|onnx|openvino|coreml|metal|checkpoint-\d+|.*\.(onnx(.data)?|gguf|tflite|mlmodel|mlpackage|nemo)"
    r"|((diffusion_)?pytorch_model|(tf_|flax_|rust_|openvino_)?model|consolidated)([.-].*)?"
    r"\.(bin|pth?|ckpt|h5|msgpack|ot|safetensors)(\.index(\.\w+)?\.json)?"
)
_BOOKKEEPING = re.compile(r"\.git|\.cache|\.mixprec-.*\.tmp")


class Conversion(NamedTuple):
    verb: str
    convert: Callable[[str], Array | Quantized]  # Gives the tensor of this name, changed or not.
    dropped: Collection[str]
    dtypes: Mapping[str, str]  # What to record under DTYPES_KEY.
    config: dict[str, Any] | None
    storage: Storage | None = None  # It lays out the weights of `dtypes`. Without it, they are stored as `save` does.


def check_destination(source: Path, destination: Path) -> None:
    if os.path.lexists(destination):
        raise FileExistsError(f"{destination} already exists; remove it, or name a new file or folder")
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"the folder {destination.parent} does not exist; make it first")
    if Path(os.path.realpath(destination)).is_relative_to(os.path.realpath(source)):
        raise ValueError(f"{destination} is inside {source}, which is never changed; name a place outside it")


def rewrite(source: Source, destination: Path, conversion: Conversion) -> Facts:
    """`destination` appears whole or not at all."""
    copied, left_out = _other_files(source) if source.is_folder else ([], [])
    total_bytes = sum(map(stored_bytes, source.entries.values())) + sum(file.stat().st_size for file in copied)
    try:
        with creating(destination) as draft, progress(conversion.verb, total_bytes) as advance:

            def place(file: Path) -> Path:
                if not source.is_folder:
                    return draft
                target = draft / file.relative_to(source.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                return target

            sizes = {file: _write_shard(source, file, place(file.path), conversion, advance) for file in source.files}
            written_bytes = sum(place(file.path).stat().st_size for file in source.files if sizes[file])
            if index := source.shards.index_file:
                _write_json(place(index), _index(index, sizes))
            if conversion.config is not None:
                _write_json(place(source.path / CONFIG), conversion.config)
            for file in copied:
                shutil.copyfile(file, place(file))
                advance(file.stat().st_size)
    except OSError as error:
        if error.filename and not error.filename2 and ".mixprec-" not in str(error.filename):
            raise  # A file of the source.
        raise OSError(f"cannot write {destination}: {error.strerror}; nothing was kept") from None
    return {
        "source": str(source.path),
        "destination": str(destination),
        "source_bytes": sum(file.path.stat().st_size for file in source.files),
        "destination_bytes": written_bytes,
        "copied": [str(file.relative_to(source.path)) for file in copied],
        "left_out": [file.name for file in left_out],
    }


def describe_files(facts: Facts) -> Iterator[str]:
    if facts["left_out"]:
        yield f"Left out, as other copies of the weights: {', '.join(facts['left_out'])}"
    sizes = f"{byte_count(facts['destination_bytes'])} of tensors, from {byte_count(facts['source_bytes'])}"
    yield f"Wrote {facts['destination']}: {sizes}."


def _other_files(source: Source) -> tuple[list[Path], list[Path]]:
    """Those to copy, and those to leave out. Links are followed, since a cached model is nothing but links."""
    rewritten = {*source.shards.files, source.shards.index_file, source.path / CONFIG, source.path / MODELOPT_CONFIG}

    def files_in(path: Path) -> Iterator[Path]:
        if path in rewritten or _BOOKKEEPING.fullmatch(path.name):
            return
        if path.is_dir():
            for child in sorted(path.iterdir()):
                yield from files_in(child)
        elif path.is_file():
            yield path
        else:
            raise ValueError(f"{path} is a broken link or a special file, and cannot be copied; fetch or remove it")

    top = [path for path in sorted(source.path.iterdir()) if path not in rewritten]
    left_out = [path for path in top if _DUPLICATES.fullmatch(path.name)]
    return [file for path in top if path not in left_out for file in files_in(path)], left_out


def _write_shard(
    source: Source, file: TensorFile, target: Path, conversion: Conversion, advance: Advance
) -> dict[str, int]:
    """The bytes of each tensor written. Only this shard's results are in memory, and they go when it returns."""
    dtypes = {name: conversion.dtypes[name] for name in file.entries if name in conversion.dtypes}
    laid_out: dict[str, Array] = {}
    for name in dtypes:
        if conversion.storage and source.homes[name] is file:
            laid_out |= conversion.storage.tensors(name, conversion.convert(name))
            advance(stored_bytes(file.entries[name]))

    def is_wanted(node: Any) -> bool:
        if not isinstance(node, Stored):
            return True
        name = source.plain_names.get(node.name, node.name)
        if conversion.storage and name in dtypes:
            return False
        return name in source.entries and source.homes[name] is file and name not in conversion.dropped

    def converted(node: Any) -> Any:
        match node:
            case dict():
                wanted = {key: value for key, value in node.items() if is_wanted(value)}
                return {source.plain_names.get(key, key): converted(value) for key, value in wanted.items()}
            case list() | tuple():
                return type(node)(map(converted, node))
            case Stored(name):
                tensor = conversion.convert(source.plain_names.get(name, name))
                advance(stored_bytes(file.entries[name]))
                return tensor[()] if isinstance(node, StoredScalar) else tensor
        return node

    # What `save` wrote keeps its nesting, and its values that are not tensors.
    recorded = recorded_state(file)
    nested = set(tensor_names(recorded))
    state = converted({**recorded, **{name: Stored(name) for name in file.entries if name not in nested}})
    if not (state or laid_out):  # It held only scales.
        return {}
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith("mixprec_")}
    if dtypes:
        metadata[DTYPES_KEY] = json.dumps(dtypes, separators=(",", ":"))
    write_checkpoint(str(target), state, metadata, laid_out)
    return {name: each.size * each.dtype.itemsize for name, each in (flatten(state)[0] | laid_out).items()}


def _index(path: Path, sizes: dict[TensorFile, dict[str, int]]) -> dict[str, Any]:
    index = read_json(path)
    metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    homes = {name: file.path.relative_to(path.parent).as_posix() for file, names in sizes.items() for name in names}
    total_size = sum(sum(shard.values()) for shard in sizes.values())
    return {**index, "metadata": {**metadata, "total_size": total_size}, "weight_map": dict(sorted(homes.items()))}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
