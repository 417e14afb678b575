"""Typed values from a quantisation config, which people edit by hand."""

import re
from typing import Any

from ..._core.arguments import is_integer
from ..tree import is_block

_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


class Unreadable(Exception):
    """A config describes what mixprec cannot read. The message follows the config's name in a sentence."""


def setting(part: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    """A null counts as a missing key."""
    value = part.get(key)
    if value is not None and not isinstance(value, kind):
        raise Unreadable(f"gives {value!r:.60} as {key}; make it {_KINDS[kind]}")
    return default if value is None else value


def strings(part: dict[str, Any], key: str) -> list[str]:
    values: list[str] = setting(part, key, list, [])
    if not all(isinstance(value, str) for value in values):
        raise Unreadable(f"gives {values!r:.60} as {key}; make it a list of strings")
    return values


def length(part: dict[str, Any], key: str, default: int | None = None) -> int:
    """compressed-tensors itself also takes a number in quotes."""
    value: Any = default if part.get(key) is None else _whole(part[key])
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value):
        value = int(value)
    if not (is_integer(value) and 0 < value < 2**31):
        raise Unreadable(f"gives {value!r:.60} as {key}; make it a positive integer")
    return int(value)


def sides(key: str, value: Any) -> tuple[int, int]:
    value = list(map(_whole, value)) if isinstance(value, list) else value
    if not (is_block(value) and max(value) < 2**31):
        raise Unreadable(
            f"gives the unknown block size {value!r:.60} as {key}; make it two positive integers, such as [128, 128]"
        )
    return value[0], value[1]


def _whole(value: Any) -> Any:
    """Some tools write every JSON number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def unsupported(what: str) -> str:
    return f"{what}, which mixprec cannot represent; use the original model, or one in a format that mixprec reads"
