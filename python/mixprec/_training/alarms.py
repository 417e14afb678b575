"""Warnings about skipped steps. Kernels raise alarms in host memory, which is polled without waiting for the GPU."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

from .. import _native
from .._core.arrays import View

_MANY_STEPS = f"{_native.SKIPS_BEFORE_ALARM} steps in a row"
_CAUSES = {
    _native.ScalerAlarm.loss_not_finite: "the loss was not finite before it was scaled, so no loss scale can help",
    _native.ScalerAlarm.at_floor: "a gradient overflows even at min_scale",
    _native.ScalerAlarm.falling: f"{_MANY_STEPS} have overflowed while the scale fell",
}


class TensorNumbers:
    """A kernel names a tensor by a number. This class numbers the keys of the latest lists of gradients."""

    _MOST_LISTS = 512

    def __init__(self) -> None:
        self._first_numbers: dict[tuple[Hashable, ...], int] = {}  # The list that was used last comes last.
        self._next = 0

    def first_number(self, keys: tuple[Hashable, ...]) -> int:
        first = self._first_numbers.pop(keys, None)
        if first is None:
            first = self._next if self._next + len(keys) < _native.TENSOR_NUMBERS else 0
            self._next = first + len(keys)
        if len(self._first_numbers) == self._MOST_LISTS:
            del self._first_numbers[next(iter(self._first_numbers))]
        self._first_numbers[keys] = first
        return first

    def key_of(self, number: int) -> Hashable | None:
        lists = reversed(self._first_numbers.items())
        return next((keys[number - first] for keys, first in lists if 0 <= number - first < len(keys)), None)


def warn_of_scaler_alarms(alarms: _native.ScalerAlarms, numbers: TensorNumbers, stacklevel: int) -> None:
    while raised := alarms.poll():
        alarm, step, culprit = raised
        blamed = "" if culprit < 0 else f" (only the gradient {numbers.key_of(culprit)!r} was not finite)"
        warnings.warn(
            f"LossScaler: step {step} was skipped, and {_CAUSES[alarm]}{blamed}. This points to the forward "
            "pass: look for bad input or activations beyond the format's range, or use bf16",
            RuntimeWarning,
            stacklevel=stacklevel + 1,
        )


class SkipAlarm:
    """Warns of a long run of skipped steps, for an optimiser that has no scaler to do so."""

    def __init__(self) -> None:
        self._alarm, self._numbers = _native.OptimizerAlarm(), TensorNumbers()

    def grad_stats(self, tensors: _native.TensorList, keys: Sequence[Hashable], max_norm: float, **more: Any) -> View:
        first_number = self._numbers.first_number(tuple(keys))
        return _native.unscale_check_norm(tensors, max_norm, alarm=self._alarm, first_number=first_number, **more)

    def warn(self, stacklevel: int = 3) -> None:
        if not (raised := self._alarm.poll()):
            return
        count, last = raised
        parameter = f"parameter {self._numbers.key_of(last)!r}"
        if count == 0:
            cause = "no gradient was finite. Look for bad input or an overflow in the forward pass"
        elif count == 1:
            cause = f"the gradient of {parameter} was not finite. Look at the operations that use it"
        else:
            cause = f"{count} gradients were not finite, the last of them that of {parameter}. Look there or after it"
        warnings.warn(
            f"AdamW: {_MANY_STEPS} were skipped, and changed no weight, because {cause}",
            RuntimeWarning,
            stacklevel=stacklevel,
        )
