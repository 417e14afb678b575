"""Scales taken from earlier steps."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from .. import _native
from .._core.arguments import check_keys, flag, integer, number
from .._core.arrays import NUMPY, Array
from .._core.device import CPU
from .._core.formats import FP8, FP32, Format, FormatLike, named_type
from .._core.random import Generator
from .._core.site import CallSite
from .._core.state import DeviceState
from .._core.tensors import saved_view
from .._native import moved
from .._ops.quantized import Quantized

T = TypeVar("T")


class DelayedScaling:
    """One scale for a tensor, taken from its amax in earlier steps, so that a cast reads it only once.

    With F the format's largest value, ``m = min(F * 2^-margin / max(history), 2^126)``. While the history holds no
    positive amax, the tensor is measured first. A finite value out of range saturates, and one that is not finite
    becomes NaN. The history lives on the device that uses it: a step never waits, and replays in a CUDA graph.

    Args:
        fmt: ``"e4m3"`` or ``"e5m2"``.
        history: How many steps are remembered.
        margin: Powers of two to leave free above the largest amax remembered.
        power_of_two: Round m down to a power of two.
        amax_floor: The least amax that m is made from.
    """

    def __init__(
        self,
        fmt: FormatLike = "e4m3",
        *,
        history: int = 1024,
        margin: int = 0,
        power_of_two: bool = False,
        amax_floor: float = 0.0,
    ) -> None:
        function = "DelayedScaling"
        self._type = named_type(function, "fmt", fmt, FP8)
        self._length = integer(function, "history", history, 1, 1 << 20)
        self._margin = integer(function, "margin", margin, 0, 64)
        self._amax_floor = number(function, "amax_floor", amax_floor, 0)
        self._power_of_two = flag(function, "power_of_two", power_of_two)
        self._state = DeviceState(self._packed(np.zeros(self._length, np.float32), None))

    @property
    def format(self) -> Format:
        return self._type.format

    def quantize(
        self,
        x: Array,
        *,
        rounding: str = "nearest",
        rng: Generator | None = None,
        out: Quantized | None = None,
        device: str | None = None,
    ) -> Quantized:
        """Cast `x`, and fold its amax into the open step. The arguments are those of `mixprec.quantize`."""
        return self._cast(_native.quantize, "DelayedScaling.quantize", x, rounding, rng, out, device)

    def quantize_with_transpose(
        self,
        x: Array,
        *,
        rounding: str = "nearest",
        rng: Generator | None = None,
        out: tuple[Quantized, Quantized] | None = None,
        device: str | None = None,
    ) -> tuple[Quantized, Quantized]:
        """As `quantize`, for `x` and ``x.mT`` at once."""
        function = "DelayedScaling.quantize_with_transpose"
        return self._cast(_native.quantize_with_transpose, function, x, rounding, rng, out, device)

    def update(self) -> None:
        """Close the step: its amax enters the history, and the oldest leaves.

        A step that cast nothing, or whose amax is not finite, leaves the history as it was. On a GPU this runs on
        the current stream of the library whose array was cast last, after the casts so far on any stream.
        """
        site = CallSite.of("DelayedScaling.update", self._state.view())
        with self._state:
            _native.close_step(site, self._state)
        self._state.was_updated_on_host = site.device == CPU

    def state_dict(self) -> dict[str, Any]:
        """The settings, the ``"amax_history"`` (float32, oldest first) and the open step's ``"amax"``, or None.

        It waits for the GPU.
        """
        amaxes, current = _native.unpack_history(self._state.read("DelayedScaling.state_dict"))
        return {
            **self._settings(),
            "amax_history": amaxes.view(np.float32),
            "amax": None if current is None else _as_float(current),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the state of an object with the same settings."""
        function = "DelayedScaling.load_state_dict"
        check_keys(function, state, [*self._settings(), "amax_history", "amax"])
        for key, value in self._settings().items():
            if state[key] != value:
                raise ValueError(
                    f"{function}: state has {key}={state[key]!r} but this object has {value!r}; "
                    "make it with the settings that the state was saved with"
                )
        saved = saved_view(function, "state['amax_history']", state["amax_history"], (self._length,), FP32.dtype)
        ring = moved(saved, NUMPY, CPU).as_numpy()
        if not (np.isfinite(ring) & (ring >= 0)).all():
            raise ValueError(f"{function}: state['amax_history'] holds a negative or non-finite value; pass amaxes")
        current = state["amax"]
        if not (current is None or (isinstance(current, float) and (math.isnan(current) or current == math.inf))):
            current = number(function, "state['amax']", current, 0)
        self._state.write(function, self._packed(ring, current))

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings = {key: state[key] for key in ("history", "margin", "power_of_two", "amax_floor")}
        DelayedScaling.__init__(self, state["fmt"], **settings)
        self.load_state_dict(state)

    def __repr__(self) -> str:
        return f"DelayedScaling({', '.join(f'{key}={value!r}' for key, value in self._settings().items())})"

    def _cast(
        self,
        run: Callable[..., T],
        function: str,
        x: Array,
        rounding: str,
        rng: Any,
        out: Any,
        device: Any,
        ago: int = 0,
    ) -> T:
        """With the scale of a step that was closed `ago` steps ago, the amax is not recorded."""
        options = self._type.name, None, rounding, rng, self._power_of_two, self._amax_floor, out, device
        with self._state:
            return run(function, x, *options, (self._state, self._length, self._margin, ago), None)

    def _settings(self) -> dict[str, Any]:
        return {
            "fmt": self._type.name,
            "history": self._length,
            "margin": self._margin,
            "power_of_two": self._power_of_two,
            "amax_floor": self._amax_floor,
        }

    def _tail(self) -> tuple[float, int]:
        """The ratio beyond which the history is stale, and how many earlier steps can be cast again."""
        return math.inf, 0

    def _packed(self, ring: Array, current: float | None) -> Array:
        bits = None if current is None else int(np.float32(abs(current)).view(np.int32))
        return _native.pack_history(np.abs(ring).view(np.int32), bits, *self._tail())


LayerScaling = DelayedScaling  # Pickles of a delayed Linear hold this name, and only their state dicts are read.


def _as_float(bits: int) -> float:
    return math.nan if bits > 0x7F80_0000 else float(np.int32(bits).view(np.float32))
