"""The noise of stochastic rounding."""

import threading
from collections.abc import Mapping

import numpy as np

from . import _native
from ._arguments import check_keys, choice, integer, type_name
from ._arrays import View
from ._call import Call, noting
from ._resident import Resident

NEAREST, STOCHASTIC, TOWARD_ZERO = range(3)
NO_NOISE = (0, 0, 0, 0)

_ROUNDINGS = {"nearest": NEAREST, "stochastic": STOCHASTIC, "toward_zero": TOWARD_ZERO}
_LIMITS = {"seed": 1 << 64, "subsequence": 1 << 24, "call": 1 << 40}


class Generator:
    """A stream of noise for stochastic rounding, the same on every CPU and GPU.

    Each use takes the next call number, and so does each replay of a captured graph.

    Args:
        seed: From 0 to 2^64 - 1.
        subsequence: From 0 to 2^24 - 1. Generators that differ only in this are independent: give
            each rank its own where their noise should differ.
    """

    def __init__(self, seed: int, subsequence: int = 0) -> None:
        self._lock = threading.Lock()
        # From its first capture on, the call number lives on that GPU, where replays can advance it.
        self._counter: Resident | None = None
        self._load("Generator", {"seed": seed, "subsequence": subsequence, "call": 0})

    def state_dict(self) -> dict[str, int]:
        """The seed, the subsequence and the next call number. After a capture, this waits for the GPU."""
        with self._lock:
            return {
                "seed": self._seed,
                "subsequence": self._subsequence,
                "call": self._next_call("Generator.state_dict"),
            }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Continue from a saved state. A graph captured earlier follows the call number but keeps its seed."""
        check_keys("Generator.load_state_dict", state, _LIMITS)
        self._load("Generator.load_state_dict", state)

    def __reduce__(self) -> tuple[object, ...]:
        return Generator, (0,), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        return f"Generator(seed={self._seed}, subsequence={self._subsequence})"

    def _load(self, function: str, state: Mapping[str, int]) -> None:
        seed, subsequence, call = (integer(function, key, state[key], 0, limit - 1) for key, limit in _LIMITS.items())
        with self._lock:
            self._set_next_call(function, call)
            self._seed, self._subsequence = seed, subsequence

    def _next_call(self, function: str) -> int:
        return int(self._counter.read(function)) % _LIMITS["call"] if self._counter else self._call

    def _set_next_call(self, function: str, call: int) -> None:
        if self._counter:
            self._counter.write(function, call)
        self._call: int = call % _LIMITS["call"]

    def _draw(self, call: Call) -> tuple["_native.Noise", View | None]:
        with self._lock:
            capturing = call.is_capturing
            if capturing and self._counter is None:
                self._counter = Resident(np.array(self._call, np.uint64))
            if self._counter and (capturing or self._counter.device == call.device):
                counter, ticket = self._counter.address(call), call.scratch((8,))
                _native.take_ticket(call.where, counter, ticket.pointer)
                return (self._seed, self._subsequence, 0, ticket.pointer), ticket
        return self._draw_on_host(call.function), None

    def _draw_on_host(self, function: str) -> "_native.Noise":
        with self._lock:
            number = self._next_call(function)
            self._set_next_call(function, number + 1)
            return self._seed, self._subsequence, number, 0


_default = Generator(0)


def default_generator() -> Generator:
    """What ``rng=None`` uses. It starts as ``Generator(0)`` in every process; `load_state_dict` reseeds it."""
    return _default


class Rounding:
    """The `rounding` and `rng` arguments, checked."""

    __slots__ = ("_generator", "_ticket", "code")

    def __init__(self, function: str, rounding: object, rng: object) -> None:
        self.code = choice(function, "rounding", rounding, _ROUNDINGS)
        if not (rng is None or isinstance(rng, Generator)):
            raise TypeError(
                f"{function}: rng has type {type_name(rng)}; pass a mixprec.Generator(seed), made once "
                "outside the loop so that each call gets fresh noise"
            )
        if rng is not None and self.code != STOCHASTIC:
            raise ValueError(f"{function}: rng is given but rounding is {rounding!r}; pass rounding='stochastic'")
        self._generator = rng or _default

    def draw(self, call: Call) -> "_native.Noise":
        """Use the generator, after every check has passed. The noise lasts as long as this object."""
        if self.code != STOCHASTIC:
            return NO_NOISE
        if noting.notes:
            noting.notes.has_drawn = True
        noise, self._ticket = self._generator._draw(call)
        return noise
