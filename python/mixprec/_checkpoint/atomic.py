"""Replacing a file in one step."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. When the block ends, that file takes the place of `path`, or of what `path` links to.

    It lies in a hidden folder beside the target, so a writer's own temporary files are removed with it.
    """
    target = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(prefix=".mixprec-", suffix=".tmp", dir=target.parent) as folder:
        draft = Path(folder, "draft")
        # safetensors makes private files. This one shows the permissions that a new file gets here.
        ordinary = Path(folder, "ordinary")
        ordinary.touch()
        yield draft
        _sync(draft)
        shutil.copymode(target if target.exists() else ordinary, draft)
        draft.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
