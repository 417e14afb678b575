"""Checkpoints as safetensors files.

The modules here are imported at the first call, which keeps safetensors, json and tempfile out of `import mixprec`.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from .._core.blocks import Block
from .._core.locks import importing


def save(path: str | os.PathLike[str], mapping: Mapping[Any, Any]) -> None:
    """Write a state dict as one safetensors file, without pickle, after waiting for the GPU.

    A tensor is named by its keys joined with dots, and a Quantized ``w`` is stored as ``w`` and
    ``w_scale_inv``, with ``w_tensor_scale`` for nvfp4. If the save fails or is killed, the old file stays whole.

    Args:
        path: The file. Its folder must exist. A symbolic link is followed.
        mapping: Has str or int keys. Its values are arrays of any library, device and strides, Quantized,
            NumPy scalars, None, bool, int, float, str and bytes, or dicts, lists and tuples of these.

    Raises:
        TypeError: If a key or a value cannot be stored.
        ValueError: If two tensors would get one name, or `path` is a folder or in the Hugging Face cache.
        PermissionError: If the file or its folder is write-protected.
        OSError: If the file cannot be written for another reason.
    """
    with importing:
        from .writing import write_checkpoint

    write_checkpoint(_checked_path("save", path), mapping)


def load(
    path: str | os.PathLike[str],
    *,
    names: Iterable[str | int] | None = None,
    block: Block = None,
    like: Any = None,
) -> dict[Any, Any]:
    """Read a safetensors file or a model folder into writable arrays that do not depend on it.

    What `save` wrote comes back with its nesting, order and types. In other files, a quantised weight
    comes back as one Quantized, under its name in the plain model. The config.json beside the file
    gives its layout: DeepSeek's and other fp8 ones, compressed-tensors', ModelOpt's or gpt-oss's.

    Args:
        path: A file, or a folder with one such file or with shards and their index.
        names: Read only these, which become the keys of the result: top-level keys, or dotted paths
            such as ``"model.embed.weight"``.
        block: The block of every Quantized, if neither `save` recorded it nor the folder's config.json
            gives it as ``quantization_config.weight_block_size``. It is never guessed.
        like: An array or a Quantized, whose library and device the arrays get. By default, NumPy.

    Raises:
        FileNotFoundError: If the file, or a shard that is needed, is missing.
        ValueError: If a file is damaged, foreign or too new, a name is not in it, a block is
            unknown or contradicts the recorded one, or a weight's tensors are missing, do not fit
            its config or are in a layout that mixprec cannot represent.
    """
    with importing:
        from .reading import read_checkpoint

    return read_checkpoint(_checked_path("load", path), names, block, like)


def _checked_path(function: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{function}: path has type {type(path).__name__}; pass a str or a Path as the first argument")
    if not os.fspath(path):
        raise ValueError(f"{function}: path is empty; pass the name of a file")
    if "\0" in os.fsdecode(path):
        raise ValueError(f"{function}: path is {path!r}; pass a name with no null character")
    return os.fsdecode(path)
