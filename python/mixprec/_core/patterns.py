"""The patterns with which `convert` and the command are told what to skip."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The dotted names that hold the pattern as a run of whole parts. It may have wildcards."""
    anywhere = f"*.{pattern.strip('.')}.*"
    return [name for name in names if fnmatchcase(f"..{name}..", anywhere)]
