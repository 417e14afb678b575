"""Which GPUs there are."""

import functools

from . import _native

CPU = -1
LEGACY_STREAM = 0
AMPERE, ADA, HOPPER = 80, 89, 90  # Compute capabilities.
_REBUILD = "install it again with pip's --force-reinstall --no-cache-dir"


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
