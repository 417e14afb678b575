"""What `diagnose` found, as numbers and as a table."""

from __future__ import annotations

from typing import NamedTuple

from .._core.arguments import printable
from .._diagnosis.report import aligned_lines, percent


class ModuleFacts(NamedTuple):
    """One module's output. For a module that ran several times, each field is the largest of its calls."""

    kind: str  # The name of its class.
    amax: float  # The largest finite magnitude.
    nonfinite: float  # This and the next two are fractions of its values.
    fp16_overflowed: float
    fp16_flushed: float
    errors: dict[str, float]  # For a linear layer, the relative error of its product under each recipe.

    def worst_with(self, other: ModuleFacts) -> ModuleFacts:
        errors = {recipe: max(error, other.errors.get(recipe, 0)) for recipe, error in self.errors.items()}
        amax, nonfinite, overflowed, flushed = map(max, self[1:5], other[1:5])
        return ModuleFacts(self.kind, amax, nonfinite, overflowed, flushed, other.errors | errors)


class Diagnosis:
    """What low precision would lose in one forward pass. `diagnose` makes it, and it prints as a table.

    Attributes:
        modules: By name, in the order in which they finish, each module's ``kind``, ``amax``, ``nonfinite``,
            ``fp16_overflowed``, ``fp16_flushed`` and ``errors``. The model itself is ``"(model)"``.
        first_nonfinite: The name of the module that made the first infinity or NaN, or None.
        first_fp16_overflow: The name of the first whose output is finite but too large for fp16, or None.
        skip: For each recipe, the layers that lose too much under it, as `convert`'s `skip` takes them.
    """

    def __init__(
        self, modules: dict[str, ModuleFacts], nonfinite: tuple[str, str] | None, skip: dict[str, list[str]]
    ) -> None:
        self.modules, self.skip = modules, skip
        self.first_nonfinite = nonfinite[0] if nonfinite else None
        self._place = nonfinite[1] if nonfinite else None
        self.first_fp16_overflow = next((name for name, facts in modules.items() if facts.fp16_overflowed), None)

    def __repr__(self) -> str:
        rows = [["", "largest", "non-finite", "fp16 overflows", "fp16 flushes", *self.skip, "class"]]
        for name, facts in self.modules.items():
            fractions = map(percent, (facts.nonfinite, facts.fp16_overflowed, facts.fp16_flushed))
            errors = (f"{facts.errors[recipe]:.1%}" if facts.errors else "" for recipe in self.skip)
            rows.append([printable(name), f"{facts.amax:.3g}", *fractions, *errors, facts.kind])
        return "\n".join([*aligned_lines(rows), "", *self._findings()])

    def _findings(self) -> list[str]:
        lines = ["Every value is finite."]
        if self.first_nonfinite:
            lines = [f"The first value that is not finite comes from {self.first_nonfinite!r}, in {self._place}."]
        if name := self.first_fp16_overflow:
            lines.append(f"fp16 would first overflow in {name!r}, which reaches {self.modules[name].amax:.3g}.")
        elif not self.first_nonfinite:
            lines.append("No module's output would overflow fp16.")
        lines += [f"Try convert(model, {recipe!r}, skip={names})." for recipe, names in self.skip.items() if names]
        if fitting := [recipe for recipe, names in self.skip.items() if not names and not self.first_nonfinite]:
            lines.append(f"No layer needs to be skipped under: {', '.join(fitting)}.")
        return lines
