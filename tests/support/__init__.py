"""What the tests share: array libraries, comparisons, stand-ins, pytest plugins and programs that tests start."""

import os
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
DATA = TESTS / "data"


def child_environment(*folders, **variables):
    """The environment of a child process that imports from `support`, from `reference` or from one of `folders`."""
    path = filter(None, [os.environ.get("PYTHONPATH"), TESTS, *folders])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), **variables}
