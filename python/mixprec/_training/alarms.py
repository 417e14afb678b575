"""Warnings of skipped steps. A kernel leaves them in host memory, where they are found without waiting for it."""

import ctypes
import warnings
from collections.abc import Callable, Hashable, Sequence

from .. import _native
from .._core.call import Call
from .._core.device import CPU
from .grad_stats import LossScale

# In the order of ScalerState::Alarm in csrc/numerics/loss_scale.hpp.
_CAUSES = (
    "the loss was not finite before it was scaled, so no loss scale can help",
    "a gradient overflows even at min_scale",
    "24 steps in a row have overflowed while the scale fell",
)
_CULPRIT_BITS = 24


class Names:
    """Numbers for the keys of the latest lists of gradients, by which the device names a tensor."""

    _MOST_LISTS = 512

    def __init__(self) -> None:
        self._first_numbers: dict[tuple[Hashable, ...], int] = {}
        self._next = 0

    def first_number(self, keys: tuple[Hashable, ...]) -> int:
        first = self._first_numbers.pop(keys, None)
        if first is None:
            first = self._next if self._next + len(keys) < 1 << _CULPRIT_BITS else 0
            self._next = first + len(keys)
        if len(self._first_numbers) == self._MOST_LISTS:
            del self._first_numbers[next(iter(self._first_numbers))]
        self._first_numbers[keys] = first
        return first

    def key_of(self, culprit: int) -> Hashable | None:
        lists = reversed(self._first_numbers.items())
        return next((keys[culprit - first] for keys, first in lists if 0 <= culprit - first < len(keys)), None)


class _Mailbox:
    """Words that are moved to pinned memory when a GPU first needs them."""

    def __init__(self, count: int) -> None:
        self._words, self._is_pinned = (ctypes.c_uint64 * count)(), False

    def address(self, call: Call) -> int:
        if call.device != CPU and not self._is_pinned:
            size = ctypes.sizeof(self._words)
            pinned = type(self._words).from_address(_native.allocate_pinned(call.stream, size))
            ctypes.memmove(pinned, self._words, size)
            self._words, self._is_pinned = pinned, True
        return ctypes.addressof(self._words)


class Alarms(_Mailbox):
    """The loss scaler's."""

    def __init__(self) -> None:
        super().__init__(len(_CAUSES))
        self._heard = [0] * len(_CAUSES)

    def forget(self) -> None:
        """While the device is idle."""
        ctypes.memset(self._words, 0, ctypes.sizeof(self._words))
        self._heard = [0] * len(_CAUSES)

    def warn(self, key_of: Callable[[int], Hashable | None]) -> None:
        for index, word in enumerate(self._words):
            if word != self._heard[index]:
                self._heard[index] = word
                step, culprit = (part - 1 for part in divmod(word, 1 << _CULPRIT_BITS))
                first = "" if culprit < 0 else f" (first in the gradient {key_of(culprit)!r})"
                warnings.warn(
                    f"LossScaler: step {step} was skipped, and {_CAUSES[index]}{first}. This points to the forward "
                    "pass: look for bad input or activations beyond the format's range, or use bf16",
                    RuntimeWarning,
                    stacklevel=4,
                )


class SkipAlarm(_Mailbox):
    """An optimiser's, for steps that have no scaler. It is SkipAlarm in csrc/numerics/loss_scale.hpp."""

    def __init__(self) -> None:
        super().__init__(2)
        self._heard, self._names = 0, Names()

    def for_survey(self, call: Call, keys: Sequence[Hashable]) -> LossScale:
        return LossScale(first_number=self._names.first_number(tuple(keys)), alarm=self.address(call))

    def warn(self, stacklevel: int = 3) -> None:
        if (message := self._words[0]) == self._heard:
            return
        self._heard = message
        count, last = divmod(message % (1 << 2 * _CULPRIT_BITS), 1 << _CULPRIT_BITS)
        parameter = f"parameter {self._names.key_of(last)!r}"
        if count == 0:
            cause = "no gradient was finite. Look for bad input or an overflow in the forward pass"
        elif count == 1:
            cause = f"the gradient of {parameter} was not finite. Look at the operations that use it"
        else:
            cause = f"{count} gradients were not finite, the last of them that of {parameter}. Look there or after it"
        warnings.warn(
            f"AdamW: 24 steps in a row were skipped, and changed no weight, because {cause}",
            RuntimeWarning,
            stacklevel=stacklevel,
        )
