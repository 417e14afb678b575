"""Safetensors files that are being read, one tensor at a time."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from .._core.arrays import Array
from .header import DTYPES, read_header

# A folder may have more shards than a process may open.
_MOST_OPEN_FILES = 16
# Ctrl-C does not end a read from a disk.
_MOST_READ_BYTES = 2**26


class TensorFile:
    """It reads from `stream` even if a save replaces `path`. Once `stream` is closed, each read opens `path` anew."""

    def __init__(self, path: Path, stream: BufferedIOBase) -> None:
        self.path = path
        self._stream, self._stamp = stream, _stamp(stream)
        self.metadata, self.entries = read_header(path, stream, size=self._stamp[0])

    def read(self, name: str) -> Array:
        """A new NumPy array. The library's own NumPy reader cannot return fp8."""
        code, shape, offset = self.entries[name]
        if code not in DTYPES:
            raise self.error(f"{name!r} has the type {code}, which NumPy cannot hold; leave it out with names=")
        array = np.empty(shape, DTYPES[code])
        left = array.reshape(-1).view(np.uint8).data
        with self.path.open("rb") if self._stream.closed else nullcontext(self._stream) as stream:
            if stream is not self._stream and _stamp(stream) != self._stamp:
                raise self.error("the file changed while the checkpoint was being read; load it again")
            stream.seek(offset)
            while left:
                if not (count := stream.readinto(left[:_MOST_READ_BYTES])):
                    raise self.error(f"the file was truncated while {name!r} was being read")
                left = left[count:]
        return array

    def error(self, cause: str) -> ValueError:
        return ValueError(f"load: {self.path}: {cause}")


@contextmanager
def open_tensor_files(paths: Sequence[Path]) -> Iterator[list[TensorFile]]:
    """Read and check the header of each. Only the first few stay open."""
    with ExitStack() as stack:
        files: list[TensorFile] = []
        for path in paths:
            if path.exists() and not path.is_file():
                raise ValueError(f"load: {path} is not a regular file; pass a safetensors file on a disk")
            stream = stack.enter_context(path.open("rb"))
            files.append(TensorFile(path, stream))
            if len(files) > _MOST_OPEN_FILES:
                stream.close()
        yield files


def _stamp(stream: BufferedIOBase) -> tuple[int, int]:
    """The size and the time of the last write. Inode numbers are not stable on every network file system."""
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns
