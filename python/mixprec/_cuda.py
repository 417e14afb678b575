"""Which GPUs there are, and memory that must outlive the work queued on it."""

import functools
import weakref
from collections import deque

from . import _native

CPU = -1
LEGACY_STREAM = 0
AMPERE, ADA, HOPPER = 80, 89, 90  # Compute capabilities.
_REBUILD = "install it again with pip's --force-reinstall --no-cache-dir"

held: deque[tuple["_native.Watch | None", "_native.Where", object]] = deque()


@functools.cache
def gpu_count() -> tuple[int, str]:
    """How many, and why if there are none."""
    if not _native.HAS_CUDA:
        return 0, f"this build of mixprec has no CUDA; {_REBUILD} and MIXPREC_CUDA=ON"
    count, reason = _native.device_count()
    return count, f"{reason}; use a machine with an NVIDIA GPU and driver"


def cuda_available() -> bool:
    """Whether this build has CUDA and finds a GPU."""
    return gpu_count()[0] > 0


def device_name(device: int) -> str:
    return "the CPU" if device == CPU else f"GPU {device}"


def require_gpu(function: str, name: str, device: int) -> None:
    count, reason = gpu_count()
    if count == 0:
        raise ValueError(f"{function}: {name} needs a GPU, but {reason}, or stay on the CPU")
    if device >= count:
        raise ValueError(f"{function}: {name} names GPU {device}; pass one from 0 to {count - 1}")
    if refusal := why_unusable(device):
        raise ValueError(f"{function}: {name} is on GPU {device}, but {refusal}")


@functools.cache
def why_unusable(device: int) -> str | None:
    """Code for an earlier GPU might start, but would lack the instructions that this one is given work for."""
    name, capability, _ = _native.device_info(device)
    if capability < AMPERE:
        return f"the kernels need Ampere or later, and {name} is older; stay on the CPU"
    wanted = HOPPER if capability == HOPPER else ADA if capability >= ADA else AMPERE
    if f"sm_{wanted}" not in (built := _native.BUILD["architectures"] or ""):
        return f"this build of mixprec is for {built}; {_REBUILD} and MIXPREC_CUDA_ARCH={wanted}"
    return None


def named_device(function: str, device: object) -> int:
    """The number of "cpu", "cuda" (the current GPU) or "cuda:N". A torch.device prints as one of them."""
    kind, colon, number = str(device).lower().partition(":")
    if kind == "cpu" and not colon:
        return CPU
    if kind != "cuda" or (colon and not (number.isascii() and number.isdigit())):
        raise ValueError(f"{function}: device is {device!r}; pass 'cpu', 'cuda' or 'cuda:N'")
    require_gpu(function, f"device={device!r}", int(number or 0))
    return int(number) if colon else _native.current_device()


def hold(where: "_native.Where", memory: object) -> None:
    """Keep `memory` until the stream gets to this point or, during a capture, for as long as the graph lives."""
    held.append((_native.watch(where), where, memory))


def release_finished() -> None:
    """Look at the oldest few holds. They go round, so the graphs that live on cost a call nothing more."""
    for _ in range(min(len(held), 4)):
        try:
            watch, where, memory = entry = held.popleft()
        except IndexError:  # Another thread took it.
            return
        if watch is None:  # The stream could not be used at the time.
            hold(where, memory)
        elif not watch.done:
            held.append(entry)


class Loan:
    """Stands in for the owner of memory that another stream uses, and lets it go only after that stream has."""

    def __init__(self, where: "_native.Where", *keep: object) -> None:
        weakref.finalize(self, hold, where, keep).atexit = False
