"""Checks of plain arguments. Those of single values are in csrc/bindings/arguments.cpp, shared with the operators."""

from collections.abc import Iterable, Mapping

from .._native import choice, flag, integer, is_integer, is_number, number

__all__ = ["check_keys", "choice", "flag", "integer", "is_integer", "is_number", "listing", "number", "type_name"]


def listing(names: Iterable[object]) -> str:
    *most, last = map(repr, names)
    return f"{', '.join(most)} or {last}" if most else last


def type_name(value: object) -> str:
    return type(value).__name__


def printable(text: str) -> str:
    """Control characters, line breaks and marks that reorder text become escapes such as \\x1b."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def check_keys(function: str, state: object, keys: Iterable[str], name: str = "state") -> None:
    """For a load_state_dict."""
    if not isinstance(state, Mapping) or state.keys() != set(keys):
        came = f"has the keys {list(state)}" if isinstance(state, Mapping) else f"has type {type_name(state)}"
        raise ValueError(f"{function}: {name} {came}; pass what {function.replace('load_', '')} returned")
