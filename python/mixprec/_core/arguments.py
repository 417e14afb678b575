"""Checks of plain arguments. Every message names the function, the argument, what came and what to pass."""

import operator
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, TypeGuard, TypeVar

import numpy as np

T = TypeVar("T")

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def listing(names: Iterable[object]) -> str:
    *most, last = map(repr, names)
    return f"{', '.join(most)} or {last}" if most else last


def type_name(value: object) -> str:
    return type(value).__name__


def printable(text: str) -> str:
    """Control characters, line breaks and marks that reorder text become escapes such as \\x1b."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, int | np.integer) and not isinstance(value, bool))


def integer(function: str, name: str, value: Any, low: int, high: int) -> int:
    if type(value) is int and low <= value <= high:
        return value
    if not is_integer(value):
        raise TypeError(f"{function}: {name} is {value!r}; pass an integer from {low} to {high}")
    if not low <= int(value) <= high:
        raise ValueError(f"{function}: {name} is {value}; pass an integer from {low} to {high}")
    return operator.index(value)


def is_number(value: object) -> TypeGuard[float]:
    return type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))


def number(
    function: str, name: str, value: object, low: float = -_FLOAT32_MAX, high: float = _FLOAT32_MAX, ends: str = "[]"
) -> float:
    """A real number in an interval. `ends` has its brackets: round for an end that is left out."""
    if type(value) is float and (low < value < high or (value == low and ends[0] == "[")):
        return value
    error: type[Exception] = TypeError
    if is_number(value):
        error = ValueError
        try:
            real = float(value)
        except OverflowError:  # An integer or a fraction past float64.
            real = np.nan
        if low < real < high or (real == low and ends[0] == "[") or (real == high and ends[1] == "]"):
            return real
    came = f"has type {type_name(value)}" if error is TypeError and hasattr(value, "shape") else f"is {value!r}"
    raise error(f"{function}: {name} {came}; pass a finite number in {ends[0]}{low:.3g}, {high:.3g}{ends[1]}")


def check_keys(function: str, state: object, keys: Iterable[str], name: str = "state") -> None:
    """For a load_state_dict."""
    if not isinstance(state, Mapping) or state.keys() != set(keys):
        came = f"has the keys {list(state)}" if isinstance(state, Mapping) else f"has type {type_name(state)}"
        raise ValueError(f"{function}: {name} {came}; pass what {function.replace('load_', '')} returned")


def flag(function: str, name: str, value: object) -> bool:
    if type(value) is not bool and not isinstance(value, np.bool_):
        raise TypeError(f"{function}: {name} is {value!r}; pass True or False")
    return bool(value)


def choice(function: str, name: str, value: object, choices: Mapping[str, T]) -> T:
    """Look a name up, in any letter case."""
    if isinstance(value, str) and (key := value.lower()) in choices:
        return choices[key]
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{function}: {name} is {value!r}; pass {listing(choices)}")
