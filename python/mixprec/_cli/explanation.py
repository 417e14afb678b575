"""`mixprec explain`."""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from .._core.arguments import listing
from .._core.formats import FP8, NAMED, DType, named_type
from .._ops.cast import cast, ulp
from .numbers import parse
from .output import Facts, table


def explain(text: str, formats: list[str]) -> Facts:
    value = parse(text)
    types = dict.fromkeys(type_ for name in formats for type_ in _types(name)) or NAMED
    return {
        "input": text,
        "value": _json_number(float(value)),
        "formats": {type_.name: _stored(value, type_) for type_ in types},
    }


def _types(name: str) -> tuple[DType, ...]:
    if name.lower() in ("fp8", "float8"):
        return FP8
    try:
        return (named_type("explain", "--format", name.lower().rpartition(".")[2]),)  # As in torch.bfloat16.
    except ValueError:
        raise ValueError(f"--format is {name!r}; pass {listing(type_.name for type_ in NAMED)}") from None


def _rounded_to_odd(value: Fraction | float) -> float:
    """A float64 that every narrower format rounds as it would round `value`, since it is a tie only if that is."""
    near = float(value)
    if isinstance(value, float) or near == value or np.float64(near).view(np.uint64) & 1:
        return near
    return math.nextafter(near, math.inf if value > near else -math.inf)


def _stored(value: Fraction | float, type_: DType) -> Facts:
    format_, unsigned = type_.format, np.dtype(f"u{type_.dtype.itemsize}")
    padding = 8 * unsigned.itemsize - format_.bits  # tf32 lies at the top of a float32.
    element = cast(np.array(_rounded_to_odd(value)), type_.name)
    stored, code = float(element), int(element.view(unsigned))
    bits = f"{code >> padding:0{format_.bits}b}"

    def neighbour(direction: int) -> float | None:
        if math.isfinite(stored):
            if stored == 0:
                return direction * format_.smallest_subnormal
            step = 1 if (stored > 0) == (direction > 0) else -1
            found = float(np.array(code + (step << padding), unsigned).view(type_.dtype))
            return found if math.isfinite(found) else None
        return -direction * format_.max if value * direction < 0 else None

    error = Fraction(stored) - Fraction(value) if math.isfinite(stored) else None
    return {
        "bits": f"{bits[0]} {bits[1 : 1 + format_.exponent_bits]} {bits[1 + format_.exponent_bits :]}",
        "hex": f"0x{code:0{2 * unsigned.itemsize}x}",
        "stored": _json_number(stored),
        "kind": _kind(value, stored, format_.smallest_normal),
        "below": neighbour(-1),
        "above": neighbour(1),
        "ulp": None if error is None else float(ulp(np.array(stored), format_)),
        "error": None if error is None else float(error),
        "relative_error": None if error is None else float(abs(error / Fraction(value or 1))),
    }


def _kind(value: Fraction | float, stored: float, smallest_normal: float) -> str:
    if not math.isfinite(stored):
        return "overflowed" if math.isfinite(value) else "nan" if math.isnan(stored) else "infinite"
    if stored == 0:
        return "flushed" if value else "zero"
    return "subnormal" if abs(stored) < smallest_normal else "normal"


def _json_number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def describe(facts: Facts) -> Iterator[str]:
    def shown(value: float | None, style: str = "") -> str:
        return "-" if value is None else format(value, style)

    storage = [["format", "sign, exponent, mantissa", "hex", "stored", ""]]
    spacing = [["format", "error", "relative", "ulp", "next below", "next above"]]
    for name, each in facts["formats"].items():
        notes = ["exact"] * (each["error"] == 0) + [each["kind"]] * (
            each["kind"] in ("subnormal", "flushed", "overflowed")
        )
        if each["kind"] == "nan" and facts["value"] != "nan":
            notes.append("it has no infinity")
        storage.append([name, each["bits"], each["hex"], str(each["stored"]), ", ".join(notes)])
        gap = "-" if each["ulp"] is None else f"2^{math.log2(each['ulp']):.0f}"
        errors = shown(each["error"], ".3g"), shown(each["relative_error"], ".3g")
        spacing.append([name, *errors, gap, shown(each["below"]), shown(each["above"])])
    yield f"{facts['input'].strip()} is {facts['value']} in float64. Rounded to nearest:"
    yield ""
    yield from table(storage, "<<<<<")
    yield ""
    yield from table(spacing, "<>>><<")
