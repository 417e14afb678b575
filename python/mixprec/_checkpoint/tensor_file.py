"""One safetensors file: its header, and its tensors one at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from .._arrays import Array, DType, Shape

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
METADATA_KEY = "__metadata__"

_LENGTH_BYTES = 8
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write; read it with that library and save it again",
    b"GGUF": "a GGUF file; pass the model's safetensors files",
}


class Entry(NamedTuple):
    dtype_code: str
    shape: Shape
    offset: int  # In bytes, from the start of the file.


class TensorFile:
    """What `open_tensor_file` gives. It keeps reading the same file even if a save replaces `path` meanwhile."""

    def __init__(self, path: Path, stream: BufferedIOBase) -> None:
        self.path = path
        self._stream = stream
        header = _read_header(stream)
        start = stream.tell()
        self.metadata: dict[str, str] = header.pop(METADATA_KEY, None) or {}
        self.entries = {
            name: Entry(entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0])
            for name, entry in header.items()
        }

    def read(self, name: str) -> Array:
        """A new NumPy array. The library's own NumPy reader cannot return fp8."""
        code, shape, offset = self.entries[name]
        if code not in DTYPES:
            raise self.error(f"{name!r} has the type {code}, which NumPy cannot hold; leave it out with names=")
        array = np.empty(shape, DTYPES[code])
        self._stream.seek(offset)
        if self._stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise self.error(f"the file was truncated while {name!r} was being read")
        return array

    def error(self, cause: str) -> ValueError:
        return ValueError(f"load: {self.path}: {cause}")


@contextmanager
def open_tensor_file(path: Path) -> Iterator[TensorFile]:
    """Validate a file with the safetensors library, and read its header."""
    if path.exists() and not path.is_file():
        raise ValueError(f"load: {path} is not a regular file; pass a safetensors file on a disk")
    with path.open("rb") as stream:
        try:
            with safe_open(path, framework="numpy"):
                pass
        except SafetensorError as error:
            raise ValueError(f"load: {path} {_diagnosis(stream.read(64), path.stat().st_size, error)}") from None
        yield TensorFile(path, stream)


def sort_metadata(path: Path) -> None:
    """The library writes its keys in a random order, so equal states would give files with different checksums."""
    with path.open("r+b") as stream:
        header = _read_header(stream)
        room = stream.tell() - _LENGTH_BYTES
        header[METADATA_KEY] = dict(sorted(header[METADATA_KEY].items()))
        stream.seek(_LENGTH_BYTES)
        # No JSON for this header is shorter, so it fits.
        stream.write(json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(room))


def _read_header(stream: BufferedIOBase) -> Any:
    return json.loads(stream.read(int.from_bytes(stream.read(_LENGTH_BYTES), "little")))


def _diagnosis(start: bytes, size: int, error: Exception) -> str:
    for signature, kind in _LOOKALIKES.items():
        if start.startswith(signature):
            return f"is not a safetensors file but {kind}"
    if size <= _LENGTH_BYTES:
        return f"is truncated, or not a safetensors file: it has only {size} bytes; fetch or save it again"
    # The header is a JSON object, and its length never needs more than four of the eight bytes.
    if start[4 : _LENGTH_BYTES + 1] != b"\0\0\0\0{":
        return f"is not a safetensors file: it starts with {start[:16]!r}"
    return f"is truncated or damaged, at {size} bytes ({error}); fetch or save it again"
