"""Making or replacing a file in one step."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def check_writable(path: Path) -> None:
    """Raises what writing into an existing file would. A rename heeds only the permissions of the folder."""
    with suppress(FileNotFoundError):
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. When the block ends, that file takes the place of `path`, or of what `path` links to.

    It lies in a hidden folder beside the target, so a writer's own temporary files are removed with it.
    """
    check_writable(path)
    target = Path(os.path.realpath(path))
    with _folder_beside(target) as folder:
        draft = folder / "draft"
        # safetensors makes private files. This one shows the permissions that a new file gets here.
        ordinary = folder / "ordinary"
        ordinary.touch()
        yield draft
        _sync(draft)
        shutil.copymode(target if target.exists() else ordinary, draft)
        draft.replace(target)
    _sync(target.parent)


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """A path at which to make a file or a folder. When the block ends, that becomes `path`, which must not exist."""
    with _folder_beside(path) as folder:
        draft = folder / "draft"
        yield draft
        for each in (*draft.rglob("*"), draft):
            _sync(each)
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, "something else has made it meanwhile")
        draft.rename(path)
    _sync(path.parent)


@contextmanager
def _folder_beside(path: Path) -> Iterator[Path]:
    """Unlike a TemporaryDirectory, it also goes if Ctrl-C comes while it is being made or removed."""
    folder = path.parent / f".mixprec-{os.urandom(8).hex()}.tmp"
    try:
        folder.mkdir(0o700)
        yield folder
    finally:
        try:
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
