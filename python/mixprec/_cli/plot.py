"""The picture of `mixprec inspect --plot`."""

import math
import warnings
from pathlib import Path
from typing import Any

from .. import Report
from .._checkpoint.atomic import check_writable, replacing
from .._core.arguments import printable
from .._core.extras import require
from .._core.formats import FP16
from .output import Facts, counted

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_ROWS = 24
_LONGEST_LABEL = 56
_MARKERS = ("s", "^", "o", "x")


def check(path: Path) -> None:
    """Before the work, which may take minutes."""
    require("matplotlib", "plot", "--plot")
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ValueError(f"--plot is {path}; name a file that ends in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist; make it first")
    check_writable(path)


def draw(facts: Facts, worst: Report | None, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    measured = [tensor for tensor in facts["tensors"] if tensor["losses"]]
    if worst is None:
        raise ValueError(f"{facts['checkpoint']} holds no floating-point values to draw; leave --plot out")
    shown = measured[:_MOST_ROWS]
    # Dollar signs in a name are not mathematics, and a letter that the font lacks is not worth a warning.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        rows_inches = 1.2 + 0.2 * len(shown)
        figure = Figure(figsize=(12, rows_inches + 3.4), layout="constrained")
        grid = figure.add_gridspec(2, height_ratios=(rows_inches, 3.4))
        upper, lower = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        ranges, errors = upper.subplots(1, 2, sharey=True)
        overview, histogram = lower.subplots(1, 2)
        upper.suptitle(f"The worst {len(shown)} of {counted(len(measured), 'tensor')}")
        _ranges(ranges, shown)
        _errors(errors, shown)
        _overview(overview, measured)
        with matplotlib.rc_context({"text.parse_math": True}):
            worst.plot(histogram)
        histogram.set_title(f"{_label(shown[0])} in fp16")
        try:
            with replacing(path) as draft:
                figure.savefig(draft, format=path.suffix[1:].lower(), dpi=120)
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror}") from None


def _label(tensor: Facts) -> str:
    name = printable(tensor["name"])
    return name if len(name) <= _LONGEST_LABEL else "..." + name[3 - _LONGEST_LABEL :]


def _ranges(axes: Any, tensors: list[Facts]) -> None:
    for row, tensor in enumerate(tensors):
        if tensor["amax"]:
            axes.plot([math.log2(tensor["amin"]), math.log2(tensor["amax"])], [row, row], "|-", color="0.25")
    low, high = math.log2(FP16.format.smallest_subnormal), math.log2(FP16.format.max)
    axes.axvspan(low, high, color="C1", alpha=0.15, linewidth=0)
    labels = [_label(tensor) + " (not finite)" * bool(tensor["nonfinite"]) for tensor in tensors]
    axes.set_yticks(range(len(tensors)), labels)
    axes.set(
        xlabel="log2 of the least and the largest magnitude; fp16's range is shaded", ylim=(len(tensors) - 0.5, -0.5)
    )


def _errors(axes: Any, tensors: list[Facts]) -> None:
    for index, scheme in enumerate(tensors[0]["losses"]):
        errors = [tensor["losses"][scheme]["error"] for tensor in tensors]
        rows = [row for row, error in enumerate(errors) if error]
        axes.plot([errors[row] for row in rows], rows, _MARKERS[index], color=f"C{index}", fillstyle="none")
    for row, tensor in enumerate(tensors):
        if overflowing := [scheme for scheme, loss in tensor["losses"].items() if loss["overflowed"]]:
            text = f"overflows {', '.join(overflowing)}"
            axes.text(1.01, row, text, color="C3", va="center", transform=axes.get_yaxis_transform())
    axes.set(xlabel="relative error, where it is not 0")
    axes.grid(axis="y", alpha=0.3)


def _overview(axes: Any, tensors: list[Facts]) -> None:
    for index, scheme in enumerate(tensors[0]["losses"]):
        errors = [tensor["losses"][scheme]["error"] for tensor in tensors]
        lossy = sorted(filter(None, errors), reverse=True)
        label = scheme if any(error != 0 for error in errors) else f"{scheme} (exact)"
        axes.plot(range(1, len(lossy) + 1), lossy, _MARKERS[index] + "-", color=f"C{index}", label=label)
    axes.set(title="All tensors", xlabel="tensors, by falling error", ylabel="relative error")
    axes.legend()
