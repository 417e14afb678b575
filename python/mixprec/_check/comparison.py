"""Comparing a trial's results with what was expected, element by element."""

from typing import Any

import numpy as np

from .._core.arrays import Array
from .cases import Arrays, Trial, fetched

_MOST_INPUTS_SHOWN = 1024


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _element(x: Array, position: int) -> dict[str, str]:
    """Describe one element. Its value is given as text, since JSON has no NaN."""
    return {"value": repr(float(x.flat[position])), "bits": f"{_bits(x).flat[position]:#0{2 + 2 * x.itemsize}x}"}


def _wrong_positions(actual: Array, expected: Array, allowed: Array | None) -> Array:
    differ = _bits(actual) != _bits(expected)
    if allowed is not None and differ.any():
        with np.errstate(all="ignore"):
            error = np.abs(actual[differ].astype(np.float64) - expected[differ].astype(np.float64))
        differ = np.array(differ)
        differ[differ.copy()] = ~(error <= np.broadcast_to(allowed, differ.shape)[differ])
    return np.flatnonzero(differ)


def _inputs(trial: Trial) -> dict[str, Any] | None:
    """The inputs' bits in C order, if they are few enough to read."""
    arrays = fetched(trial.inputs, "")
    if sum(x.size for x in arrays.values()) > _MOST_INPUTS_SHOWN:
        return None
    return {
        name: {"dtype": x.dtype.name, "shape": x.shape, "bits": " ".join(f"{word:x}" for word in _bits(x).flat)}
        for name, x in arrays.items()
    }


def first_mismatch(trial: Trial, results: Arrays) -> dict[str, Any] | None:
    """What a bug report needs of the first result that is wrong, or None if all are right."""
    for name, expected in trial.expected.items():
        actual = results[name]
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            came, wanted = (f"{x.dtype} of shape {x.shape}" for x in (actual, expected))
            return {"message": f"{name} is {came}, not {wanted}"}
        wrong = _wrong_positions(actual, expected, trial.allowed.get(name))
        if len(wrong):
            index = list(map(int, np.unravel_index(wrong[0], actual.shape)))
            found, wanted_element = _element(actual, wrong[0]), _element(expected, wrong[0])
            return {
                "message": f"{name}{index} is {found['value']}, not {wanted_element['value']} "
                f"({len(wrong):,} of {actual.size:,} differ)",
                "result": name,
                "index": index,
                "actual": found,
                "expected": wanted_element,
                "wrong_elements": len(wrong),
                "inputs": _inputs(trial),
            }
    return None
