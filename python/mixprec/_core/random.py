"""The random bits of stochastic rounding."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np

from .. import _native
from .arguments import check_keys, integer
from .arrays import View
from .children import Inheritance, mixed
from .locks import Locked
from .site import CallSite
from .state import DeviceState

_LIMITS = {"seed": 1 << 64, "subsequence": 1 << 24, "call": 1 << 40}
_BRANCH = "call_on_gpu_"
_CHILDREN = "children"
# A large odd number, so that the seed of a branch is none that a user would pick.
_BRANCH_STEP = 0xD1342543DE82EF95


class _Count:
    """A call number. From a capture on it lives on that GPU, where replays can advance it."""

    def __init__(self, call: int) -> None:
        self.call = call  # As the host last saw it.
        self.on_gpu: DeviceState | None = None

    def read(self, function: str) -> int:
        if self.on_gpu:
            self.call = int(self.on_gpu.read(function)) % _LIMITS["call"]
            if not self.on_gpu.is_in_a_graph:
                self.on_gpu = None
        return self.call

    def write(self, function: str, call: int) -> None:
        if self.on_gpu:
            self.on_gpu.write(function, call)
        self.call = call % _LIMITS["call"]

    def take_on_host(self, function: str) -> int:
        number = self.read(function)
        self.write(function, number + 1)
        return number

    def take_on_gpu(self, call: CallSite) -> View:
        """Memory that a kernel fills with the number."""
        if self.on_gpu is None:
            self.on_gpu = DeviceState(np.array(self.call, np.uint64))
        with self.on_gpu:
            return _native.next_philox_offset(call, self.on_gpu.address(call))


class Generator(Locked):
    """A stream of random bits for stochastic rounding, the same on every CPU and GPU.

    Each use takes the next call number, and so does each replay of a captured graph. Replays on two GPUs cannot share a
    count without waiting for each other, so each further GPU that captures it gets an independent stream, its branch.

    Args:
        seed: From 0 to 2^64 - 1.
        subsequence: From 0 to 2^24 - 1. Generators that differ only in this are independent: give
            each rank its own where their random bits should differ.
    """

    def __init__(self, seed: int, subsequence: int = 0) -> None:
        self._count = _Count(0)
        self._first_gpu: int | None = None  # The first that captured it, whose replays advance that count.
        self._branches: dict[int, _Count] = {}
        self._children = 0  # The processes that it has seeded.
        self._inheritance: Inheritance | None = None
        super().__init__()  # From here on, a fork calls `_after_fork`.
        self._load("Generator", {"seed": seed, "subsequence": subsequence, "call": 0})

    def state_dict(self) -> dict[str, int]:
        """The seed, the subsequence and the next call number, and one such as ``"call_on_gpu_1"`` for each branch.

        The default generator adds the number of ``"children"`` that it has seeded, if any. After a capture, this waits
        for the GPU.
        """
        function = "Generator.state_dict"
        with self._current():
            state = {"seed": self._seed, "subsequence": self._subsequence, "call": self._count.read(function)}
            state |= {_CHILDREN: self._children} if self._children else {}
            return state | {f"{_BRANCH}{gpu}": count.read(function) for gpu, count in self._branches.items()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Continue from a saved state. A graph captured earlier follows its call number.

        Raises:
            ValueError: If the seed or the subsequence differs from the one that a living graph has captured.
        """
        children = [_CHILDREN] if isinstance(state, Mapping) and _CHILDREN in state else []
        check_keys("Generator.load_state_dict", state, [*_LIMITS, *children, *_branch_keys(state).values()])
        self._load("Generator.load_state_dict", state)

    def __reduce__(self) -> tuple[object, ...]:
        return Generator, (0,), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        with self._current():
            return f"Generator(seed={self._seed}, subsequence={self._subsequence})"

    def _current(self, is_seeding: bool = False) -> AbstractContextManager[object]:
        """The lock, once the state is that of this process."""
        if self._inheritance:
            with self._lock:
                self._inheritance.claim(is_seeding)
        return self._lock

    def _after_fork(self) -> None:
        """A forked child cannot read its parent's GPUs, so it counts on from what the host last saw."""
        super()._after_fork()
        for count in (self._count, *self._branches.values()):
            count.on_gpu = None

    def _seed_for_child(self) -> int:
        with self._current():
            self._children += 1
            return mixed(self._seed, self._subsequence, self._count.call, self._children)

    def _start_in_child(self, seed: int) -> None:
        self._seed, self._subsequence, self._children = seed, 0, 0
        self._count, self._first_gpu, self._branches = _Count(0), None, {}

    def _load(self, function: str, state: Mapping[str, int]) -> None:
        seed, subsequence, call = (integer(function, key, state[key], 0, limit - 1) for key, limit in _LIMITS.items())
        most = _LIMITS["call"] - 1
        branches = {gpu: integer(function, key, state[key], 0, most) for gpu, key in _branch_keys(state).items()}
        children = integer(function, _CHILDREN, state.get(_CHILDREN, 0), 0, most)
        with self._current(is_seeding=True):
            counts = self._count, *self._branches.values()
            if self._first_gpu is not None and (seed, subsequence) != (self._seed, self._subsequence):
                for count in counts:
                    count.read(function)  # It lets go of the GPU if its graphs have gone.
                if any(count.on_gpu for count in counts):
                    raise ValueError(
                        f"{function}: state has seed={seed} and subsequence={subsequence}, but a CUDA graph has "
                        f"captured {self!r}, and its replays would keep those; load the state before the capture"
                    )
            if self._first_gpu in branches:
                raise ValueError(
                    f"{function}: state has a branch for GPU {self._first_gpu}, which captured this generator first; "
                    "load the state before the captures, or capture on the GPUs in the order of the saved run"
                )
            self._count.write(function, call)
            for gpu in sorted(self._branches.keys() | branches.keys()):
                self._branches.setdefault(gpu, _Count(0)).write(function, branches.get(gpu, 0))
            self._seed, self._subsequence, self._children = seed, subsequence, children

    def _draw(self, call: CallSite) -> tuple[int, int, int | View]:
        """For an operator: the seed, the subsequence and the call number, which after a capture is on the GPU."""
        with self._current():
            capturing = call.is_capturing
            if capturing and call.device not in (self._first_gpu, *self._branches):
                if self._first_gpu is None:
                    self._first_gpu = call.device
                else:
                    self._branches[call.device] = _Count(0)
            seed, count = self._seed, self._branches.get(call.device, self._count)
            if call.device in self._branches:
                seed = (seed + (call.device + 1) * _BRANCH_STEP) % _LIMITS["seed"]
            if capturing or (count.on_gpu and count.on_gpu.device == call.device):
                return seed, self._subsequence, count.take_on_gpu(call)
            return seed, self._subsequence, count.take_on_host(call.function)


def _branch_keys(state: object) -> dict[int, str]:
    """A saved state's keys for its branches, by GPU."""
    keys = state if isinstance(state, Mapping) else ()
    return {int(found[1]): key for key in keys if (found := re.fullmatch(_BRANCH + "([0-9]+)", str(key)))}


_default = Generator(0)
_default._inheritance = Inheritance(_default._seed_for_child, _default._start_in_child)
_default._inheritance.claim()
_native.connect(default_generator=_default)


def default_generator() -> Generator:
    """What ``rng=None`` uses. It starts as ``Generator(0)``, and `load_state_dict` reseeds it.

    It gives each forked child and each worker, such as a DataLoader's, a stream of its own, the same from run to run.
    """
    return _default
