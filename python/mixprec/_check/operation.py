"""Any operation but a product as a case: the same call on the CPU, and on the processor under test."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from .._core.arrays import Array, Shape
from .._core.device import CPU
from .._ops.quantized import Quantized
from .cases import Arrays, Case, Processor, Trial, fetched
from .data import Data

Options: TypeAlias = dict[str, Any]


class Setup(NamedTuple):
    inputs: dict[str, Array | Quantized]
    call: Callable[..., Any]  # The call takes the inputs, in order.
    # From the CPU's results, how far each of a GPU's may lie from them. None if they have the same bits.
    tolerances: Callable[[Arrays], Arrays] | None = None


class Operation(NamedTuple):
    # `setup` takes the data, a shape, the input's format and the options.
    setup: Callable[..., Setup]
    shapes: Callable[[int], Sequence[Shape]]  # The shapes for a number of SMs. A quick check takes the first.
    variants: Sequence[tuple[str, Options]]  # The input's format, and the options.


@dataclass(frozen=True)
class OperationCase(Case):
    setup: Callable[..., Setup]
    format: str
    options: Options
    on_cpu: bool

    def prepare(self) -> Trial:
        inputs, call, tolerances = self.setup(Data(self.seed), self.shape, self.format, **self.options)

        def run(processor: Processor) -> Arrays:
            return fetched(call(*map(processor.put, inputs.values())))

        expected = run(Processor(CPU))
        return Trial(inputs, run, expected, {} if self.on_cpu or tolerances is None else tolerances(expected))

    def smaller(self) -> Iterator[Case]:
        return (replace(self, shape=shape) for shape in self.halved_shapes())
