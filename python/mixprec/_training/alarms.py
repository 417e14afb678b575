"""The loss scaler's warnings. A kernel leaves them in host memory, where they are found without waiting for it."""

import ctypes
import warnings
from collections.abc import Callable, Hashable

from .. import _native
from .._call import Call
from .._cuda import CPU

# In the order of ScalerState::Alarm in csrc/numerics/loss_scale.hpp.
_CAUSES = (
    "the loss was not finite before it was scaled, so no loss scale can help",
    "a gradient overflows even at min_scale",
    "24 steps in a row have overflowed while the scale fell",
)
CULPRIT_BITS = 24
_Words = ctypes.c_uint64 * len(_CAUSES)


class Alarms:
    def __init__(self) -> None:
        self._words, self._is_pinned = _Words(), False
        self._heard = [0] * len(_CAUSES)

    def address(self, call: Call) -> int:
        if call.device != CPU and not self._is_pinned:
            pinned = _Words.from_address(_native.allocate_mailbox(call.where, ctypes.sizeof(_Words)))
            ctypes.memmove(pinned, self._words, ctypes.sizeof(_Words))
            self._words, self._is_pinned = pinned, True
        return ctypes.addressof(self._words)

    def forget(self) -> None:
        """While the device is idle."""
        ctypes.memset(self._words, 0, ctypes.sizeof(_Words))
        self._heard = [0] * len(_CAUSES)

    def warn(self, key_of: Callable[[int], Hashable | None]) -> None:
        for index, word in enumerate(self._words):
            if word != self._heard[index]:
                self._heard[index] = word
                step, culprit = (part - 1 for part in divmod(word, 1 << CULPRIT_BITS))
                first = "" if culprit < 0 else f" (first in the gradient {key_of(culprit)!r})"
                warnings.warn(
                    f"LossScaler: step {step} was skipped, and {_CAUSES[index]}{first}. This points to the forward "
                    "pass: look for bad input or activations beyond the format's range, or use bf16",
                    RuntimeWarning,
                    stacklevel=4,
                )
