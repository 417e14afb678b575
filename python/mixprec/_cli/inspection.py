"""`mixprec inspect`."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .. import Report, analyze
from .._checkpoint.contents import StoredFault
from .._checkpoint.header import DTYPES
from .._checkpoint.source import FLOAT_TYPES, Source, open_source, stored_bytes
from .._core.arrays import Array
from .._ops.quantized import Quantized
from .losses import PIECE_ELEMENTS, Scheme, losses
from .output import Facts, byte_count, counted, progress, table

# A smaller share of flushed values is usual in any tensor, and gets no note.
_NOTABLE_FLUSH = 0.001


def inspect(path: Path, block: int, by: Scheme | None, with_report: bool) -> tuple[Facts, Report | None]:
    """The facts and, if it is wanted, how the worst tensor's values lie in fp16."""
    with open_source(path) as source:
        total_bytes = sum(map(stored_bytes, source.entries.values()))
        tensors = [_unmeasured(source, name) for name in source.entries]
        with progress("Inspecting", total_bytes) as advance:
            for batch in _batches(tensors):
                if not batch[0]["not_measured"]:
                    _measure(source, batch, block)
                advance(len(batch) * stored_bytes(source.entries[batch[0]["name"]]))
        tensors.sort(key=lambda tensor: _badness(tensor, by), reverse=True)
        has_picture = with_report and tensors and tensors[0]["losses"]
        worst = analyze(_values(source, tensors[0]["name"]), "fp16") if has_picture else None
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
    return facts, worst


def _unmeasured(source: Source, name: str) -> Facts:
    code, shape, _ = source.entries[name]
    dtype, reason = _type_name(code), None if code in FLOAT_TYPES else "not a type that mixprec computes with"
    if node := source.quantized.get(name):
        try:
            weight = source.weight(name)
            dtype, shape, reason = weight.layout.scheme, weight.shape, None
        except ValueError:
            if not isinstance(node, StoredFault):
                reason = "its block is unknown, or does not fit its scales"
            elif node.is_undescribed:
                reason = "codes that no config describes"
            else:
                raise
    reason = "empty" if 0 in shape else reason
    facts: Facts = {"name": name, "dtype": dtype, "shape": shape, "quantized": name in source.quantized}
    return facts | dict.fromkeys(("amin", "amax", "nonfinite", "losses")) | {"not_measured": reason}


@functools.cache
def _type_name(code: str) -> str:
    return FLOAT_TYPES[code].name if code in FLOAT_TYPES else DTYPES[code].name if code in DTYPES else code


def _batches(tensors: list[Facts]) -> Iterator[list[Facts]]:
    """Small tensors of one kind are measured together, since each call would cost more than its work."""
    kinds: dict[object, list[Facts]] = {}
    for tensor in tensors:
        kind = tensor["dtype"], tensor["shape"], tensor["quantized"], tensor["not_measured"]
        kinds.setdefault(kind, []).append(tensor)
    for alike in kinds.values():
        count = max(1, PIECE_ELEMENTS // max(1, math.prod(alike[0]["shape"])))
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _values(source: Source, name: str) -> Array:
    x = source.read(name)
    return x.dequantize() if isinstance(x, Quantized) else x


def _measure(source: Source, batch: list[Facts], block: int) -> None:
    """Fills in their facts."""
    arrays = [_values(source, tensor["name"]) for tensor in batch]
    stack = np.stack(arrays) if arrays[1:] else arrays[0][None]
    ranges = _ranges(stack)
    if ranges[:, 2].any():
        stack[~np.isfinite(stack)] = 0
    each_loss = losses(stack, ranges[:, 1], block)
    for tensor, (amin, amax, nonfinite), loss in zip(batch, ranges.tolist(), each_loss, strict=True):
        tensor.update(amin=amin if amax else None, amax=amax, nonfinite=nonfinite, losses=loss)


def _ranges(stack: Array) -> Array:
    """For each tensor, its least and largest finite magnitudes other than zero, and the share that is not finite."""
    if len(stack) == 1:  # It may be too large to copy.
        report = analyze(stack, "fp16")
        return np.array([[report.amin, report.amax, report.nonfinite]])
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        magnitudes = np.abs(stack.reshape(len(stack), -1).astype(np.float64))
    finite = np.isfinite(magnitudes)
    amins = magnitudes.min(axis=1, where=magnitudes > 0, initial=math.inf)
    return np.stack([amins, magnitudes.max(axis=1, where=finite, initial=0), (~finite).mean(axis=1)], axis=1)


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
