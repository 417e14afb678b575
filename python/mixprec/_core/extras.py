"""Optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str, function: str) -> Any:
    """Import a module that one of the package's extras brings."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"{function} needs {error.name}; run: pip install 'mixprec[{extra}]'") from None
