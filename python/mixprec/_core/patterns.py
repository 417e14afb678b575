"""The patterns with which `convert` and the command are told what to skip."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

# The layers that are left wide because of their names. Each is searched in a lower-case name with a dot at both ends.
OUTPUT_HEADS = r"\.(\w*lm_heads?|\w*_heads|head|classifier|score)\.|^\.output\.(weight\.)?$"
ROUTERS = r"router|\.(gate|gating|wg|shared_expert_gate)\.(wg\.)?(weight\.)?$"


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The dotted names that hold the pattern as a run of whole parts. It may have wildcards."""
    anywhere = f"*.{pattern.strip('.')}.*"
    return [name for name in names if fnmatchcase(f"..{name}..", anywhere)]
