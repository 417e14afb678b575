"""`mixprec inspect`."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .. import Report, analyze
from .._checkpoint.tensor_file import DTYPES
from .._quantized import Quantized
from .losses import Scheme, losses
from .output import Facts, byte_count, counted, progress, table
from .source import FLOAT_TYPES, Source, open_source, stored_bytes

# A smaller share of flushed values is usual in any tensor, and gets no note.
_NOTABLE_FLUSH = 0.001


def inspect(path: Path, block: int, by: Scheme | None) -> tuple[Facts, Report | None]:
    """The facts, and how the worst tensor's values lie in fp16."""
    tensors, reports = [], {}
    with open_source(path) as source:
        total_bytes = sum(map(stored_bytes, source.entries.values()))
        with progress("Inspecting", total_bytes) as advance:
            for name, entry in source.entries.items():
                tensor, reports[name] = _inspected(source, name, block)
                tensors.append(tensor)
                advance(stored_bytes(entry))
    tensors.sort(key=lambda tensor: _badness(tensor, by), reverse=True)
    facts = {
        "checkpoint": str(path),
        "block": [block, block],
        "count": len(tensors),
        "elements": sum(math.prod(tensor["shape"]) for tensor in tensors),
        "bytes": total_bytes,
        "with_nonfinite": sum(bool(tensor["nonfinite"]) for tensor in tensors),
        "schemes": {scheme.value: _summary(tensors, scheme.value) for scheme in Scheme},
        "tensors": tensors,
    }
    return facts, reports[tensors[0]["name"]] if tensors else None


def _inspected(source: Source, name: str, block: int) -> tuple[Facts, Report | None]:
    code, shape, _ = source.entries[name]
    dtype = FLOAT_TYPES[code].name if code in FLOAT_TYPES else DTYPES[code].name if code in DTYPES else code
    facts: Facts = {"name": name, "dtype": dtype, "shape": shape, "quantized": name in source.pairs}
    facts |= dict.fromkeys(("amin", "amax", "nonfinite", "losses", "not_measured"))
    if code not in FLOAT_TYPES or 0 in shape:
        return {**facts, "not_measured": "empty" if 0 in shape else "not a type that mixprec computes with"}, None
    try:
        x = source.read(name)
    except ValueError:
        if name not in source.pairs:
            raise
        return {**facts, "not_measured": "its block is unknown, or does not fit its scales"}, None
    if isinstance(x, Quantized):
        x = x.dequantize()
    report = analyze(x, "fp16")
    if report.nonfinite:
        x[~np.isfinite(x)] = 0
    facts |= {"amin": report.amin if report.amax else None, "amax": report.amax, "nonfinite": report.nonfinite}
    return {**facts, "losses": losses(x, report.amax, block)}, report


def _badness(tensor: Facts, by: Scheme | None) -> tuple[float, float, float]:
    if tensor["losses"] is None:
        return -1, 0, 0
    ranked = [tensor["losses"][scheme.value] for scheme in ([by] if by else Scheme)]
    return tensor["nonfinite"], max(each["overflowed"] for each in ranked), max(each["error"] or 0 for each in ranked)


def _summary(tensors: list[Facts], scheme: str) -> Facts:
    measured = [(tensor["name"], tensor["losses"][scheme]) for tensor in tensors if tensor["losses"]]
    errors = {name: loss["error"] for name, loss in measured if loss["error"] is not None}
    worst = max(errors, key=errors.__getitem__, default=None)
    return {
        "median_error": float(np.median(list(errors.values()))) if errors else None,
        "largest_error": errors.get(worst),
        "largest_in": worst if errors.get(worst) else None,
        "overflowing": len(measured) - len(errors),
    }


def _percent(fraction: float | None) -> str:
    if not fraction:
        return "-" if fraction is None else "0"
    return f"{100 * fraction:#.3g}".rstrip(".") + "%" if fraction >= 1e-4 else f"{100 * fraction:.1g}%"


def _row(tensor: Facts) -> list[str]:
    start = [tensor["name"], tensor["dtype"], "x".join(map(str, tensor["shape"])) or "scalar"]
    if tensor["losses"] is None:
        return [*start, *"-" * (2 + len(Scheme)), tensor["not_measured"]]
    notes = [f"{_percent(tensor['nonfinite'])} NaN or infinite"] if tensor["nonfinite"] else []
    for scheme, loss in tensor["losses"].items():
        if loss["overflowed"]:
            notes.append(f"{scheme} overflows {_percent(loss['overflowed'])}")
        if loss["flushed"] >= _NOTABLE_FLUSH:
            notes.append(f"{scheme} flushes {_percent(loss['flushed'])}")
    if tensor["quantized"]:
        notes.append("already quantised")
    errors = ["inf" if loss["overflowed"] else _percent(loss["error"]) for loss in tensor["losses"].values()]
    return [*start, f"{tensor['amin'] or 0:.3g}", f"{tensor['amax']:.3g}", *errors, ", ".join(notes)]


def describe(facts: Facts) -> Iterator[str]:
    header = ["tensor", "type", "shape", "least", "largest", *facts["schemes"], ""]
    yield from table([header, *map(_row, facts["tensors"])], "<<>>>>>>><")
    if hidden := facts["count"] - len(facts["tensors"]):
        yield f"... and {hidden:,} more"
    yield ""
    rows = [["relative error", "median", "largest", ""]]
    for scheme, each in facts["schemes"].items():
        notes = [f"in {each['largest_in']}"] if each["largest_in"] else []
        if each["overflowing"]:
            notes.append(f"not counting an overflow in {counted(each['overflowing'], 'tensor')}")
        rows.append([scheme, _percent(each["median_error"]), _percent(each["largest_error"]), ", ".join(notes)])
    yield from table(rows, "<>><")
    yield ""
    side = facts["block"][0]
    size = f"{counted(facts['count'], 'tensor')}, {counted(facts['elements'], 'element')}, {byte_count(facts['bytes'])}"
    yield f"{size}. fp8 is e4m3 with a scale for each tensor, or for each {side}x{side} block."
    if facts["with_nonfinite"]:
        yield f"NaN or infinities are in {counted(facts['with_nonfinite'], 'tensor')}. The errors leave them out."
