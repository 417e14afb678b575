"""The `mixprec` command. This module loads without the `cli` extra, so that it can say what is missing."""

import sys
from collections.abc import Sequence

from .._core.extras import require


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        for module in ("typer", "rich"):
            require(module, "cli", "mixprec")
    except ImportError as error:
        print(error, file=sys.stderr)
        return 1
    from .failures import run

    return run(sys.argv[1:] if arguments is None else arguments)
