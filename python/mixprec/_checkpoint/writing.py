"""The work of `save`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import save_file

from .._core.arguments import type_name
from .._core.arrays import NUMPY, Array, View
from .._core.device import CPU
from .._native import clone, moved
from .atomic import replacing
from .header import sort_metadata
from .tree import flatten

# The cache names each file by its checksum, and a model's folder there holds only links to those.
_CACHED_FILE = re.compile(r"/blobs/([0-9a-f]{40}|[0-9a-f]{64})$")


def write_checkpoint(
    path: str,
    mapping: Mapping[Any, Any],
    other_metadata: Mapping[str, str] | None = None,
    other_tensors: Mapping[str, Array] | None = None,
) -> None:
    """`other_tensors` are row-major NumPy arrays. They stay out of the tree, and so load as another program's do."""
    if not isinstance(mapping, Mapping):
        cure = "its state_dict()" if hasattr(mapping, "state_dict") else "a dict, such as {'w': w}"
        raise TypeError(f"save: mapping has type {type_name(mapping)}; pass {cure}")
    if os.path.basename(path) in ("", ".", "..") or (os.path.exists(path) and not os.path.isfile(path)):
        raise ValueError(f"save: {path} is a folder or a special file; pass a file name, such as model.safetensors")
    if _CACHED_FILE.search(os.path.realpath(path)):
        raise ValueError(
            f"save: {path} is a file of the Hugging Face cache, and would be taken for the published one; "
            "pass a path outside the cache"
        )
    views, metadata = flatten(mapping)
    metadata.update(other_metadata or {})
    try:
        with replacing(Path(path)) as draft:
            tensors = {name: _row_major(view) for name, view in views.items()}
            save_file({**tensors, **(other_tensors or {})}, draft, metadata)
            sort_metadata(draft)
    except OSError as error:  # It would name the temporary folder.
        raise OSError(error.errno, error.strerror, path) from None
    except SafetensorError as error:
        # The library gives the number of a failed write, such as that of a full disk, only in its text.
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), path) from None
        raise ValueError(f"save: {path}: safetensors refuses mapping ({error}); put long lists in arrays") from None


def _row_major(view: View) -> Array:
    """The library writes from an array's address, whatever its strides. A contiguous host array is not copied."""
    view = moved(view, NUMPY, CPU)
    return (view if view.is_contiguous else clone(view, view.shape)).as_numpy()
