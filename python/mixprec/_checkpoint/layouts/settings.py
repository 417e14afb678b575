"""Typed values from a quantisation config, which people edit by hand."""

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
    value = default if part.get(key) is None else part[key]
    if not (is_integer(value) and value is not None and 0 < value < 2**31):
        raise Unreadable(f"gives {value!r:.60} as {key}; make it a positive integer")
    return value


def sides(key: str, value: Any) -> tuple[int, int]:
    if not (is_block(value) and max(value) < 2**31):
        raise Unreadable(
            f"gives the unknown block size {value!r:.60} as {key}; make it two positive integers, such as [128, 128]"
        )
    return value[0], value[1]


def unsupported(what: str) -> str:
    return f"{what}, which mixprec cannot represent; use the original model, or one in a format that mixprec reads"
