"""The header of a safetensors file.

It is checked here because the safetensors library maps the whole file to do so, which a limit on address space forbids.
"""

import json
import math
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._core.arrays import NumPyDType, Shape

DTYPES: dict[str, NumPyDType] = {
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
_MOST_HEADER_BYTES = 100_000_000
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write; read it with that library and save it again",
    b"GGUF": "a GGUF file; pass the model's safetensors files",
}


class Entry(NamedTuple):
    dtype_code: str
    shape: Shape
    offset: int  # In bytes, from the start of the file.


def read_header(path: Path, stream: BufferedIOBase, size: int) -> tuple[dict[str, str], dict[str, Entry]]:
    """The metadata and the tensors of a file of `size` bytes."""
    try:
        header = _parsed(stream)
        metadata = header.pop(METADATA_KEY, None) or {}
        if not (isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())):
            raise ValueError("its metadata is not a mapping of strings")
        start = stream.tell()
        spans = {name: _span(name, entry) for name, entry in header.items()}
        covered = 0
        for name in sorted(spans, key=spans.__getitem__):
            begin, end = spans[name]
            if begin != covered:
                raise ValueError(f"{name!r} does not start where the tensor before it ends")
            covered = end
        if start + covered != size:
            raise ValueError(f"its header describes {start + covered} bytes")
    except (ValueError, RecursionError) as error:
        stream.seek(0)
        raise ValueError(f"load: {path} {_diagnosis(stream.read(64), size, error)}") from None
    return metadata, {
        name: Entry(entry["dtype"], tuple(entry["shape"]), start + spans[name][0]) for name, entry in header.items()
    }


def sort_metadata(path: Path) -> None:
    """The library writes its keys in a random order, so equal states would give files with different checksums."""
    with path.open("r+b") as stream:
        header = _parsed(stream)
        room = stream.tell() - _LENGTH_BYTES
        header[METADATA_KEY] = dict(sorted(header[METADATA_KEY].items()))
        stream.seek(_LENGTH_BYTES)
        # No JSON for this header is shorter, so it fits.
        stream.write(json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(room))


def _parsed(stream: BufferedIOBase) -> dict[str, Any]:
    length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError(f"its header claims {length} bytes, over the format's limit")
    header = json.loads(stream.read(length).decode())
    if not isinstance(header, dict) or stream.tell() != _LENGTH_BYTES + length:
        raise ValueError("its header is not a whole JSON object")
    return header


def _span(name: str, entry: object) -> tuple[int, int]:
    """A tensor's first byte and the one after its last. The size of a type that `read` refuses is not checked."""
    name.encode()  # JSON can spell half of a surrogate pair, which is no text.
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)
        ):
            if end < begin or (code in DTYPES and end - begin != math.prod(shape) * DTYPES[code].itemsize):
                raise ValueError(f"{name!r} has {end - begin} bytes, which do not fit {code} of shape {shape}")
            return begin, end
    raise ValueError(f"{name!r} lacks a type, a shape or its two offsets")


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
