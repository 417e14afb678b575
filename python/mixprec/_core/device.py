"""Which GPUs there are, and whether this build can run on them."""

import functools
import re

from .. import _native
from .locks import importing

CPU = -1
LEGACY_STREAM = 0
_REBUILD = "install it again with pip's --force-reinstall --no-cache-dir"
_OLDEST_DRIVER = (12, 1)  # Lists of tensors travel as kernel arguments of 16 KB.


def _old_driver(loads_ptx: bool = False) -> str | None:
    """SASS loads on every driver of its toolkit's major release. PTX needs the minor release too."""
    toolkit = _native.BUILD["cuda"]
    if not toolkit or not (version := _native.driver_version()):
        return None
    driver = version // 1000, version % 1000 // 10
    major, minor = map(int, toolkit.split(".")[:2])
    needed = max(_OLDEST_DRIVER, (major, minor if loads_ptx else 0))
    if driver >= needed:
        return None
    return (
        f"this build of mixprec, made with CUDA {major}.{minor}, needs an NVIDIA driver for CUDA "
        f"{needed[0]}.{needed[1]} or later, and this machine's is for CUDA {driver[0]}.{driver[1]}; install a newer one"
    )


@functools.cache
def gpu_count() -> tuple[int, str]:
    """How many, and why if there are none."""
    if not _native.HAS_CUDA:
        return 0, f"this build of mixprec has no CUDA; {_REBUILD} and MIXPREC_CUDA=ON"
    if mismatch := _old_driver():
        return 0, f"{mismatch}, or build mixprec with an older toolkit"
    count, reason = _native.device_count()
    return count, f"{reason}; use a machine with an NVIDIA GPU and driver"


def cuda_available() -> bool:
    """Whether this build finds a GPU that it can run on. If not, `mixprec info` says why."""
    return any(not why_unusable(device) for device in range(gpu_count()[0]))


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
    _load_tuned_plans(device)


@functools.cache
def _load_tuned_plans(device: int) -> None:
    with importing:
        from . import plan_tables

    plan_tables.load(device)


@functools.cache
def why_unusable(device: int) -> str | None:
    """The build must hold code of the GPU's own family. An older family's might start, but lacks its features."""
    name, capability, _ = _native.device_info(device)
    arch = _native.arch_of(capability)
    if capability < arch.code:
        return f"the kernels need {arch.name.title()} or later, and {name} is older; stay on the CPU"
    built = _native.BUILD["architectures"] or ""
    targets = map(int, re.findall(r"\d+", built))
    fitting = [each for each in targets if each <= capability and _native.arch_of(each).code == arch.code]
    if not fitting:
        return f"this build of mixprec is for {built}; {_REBUILD} and MIXPREC_CUDA_ARCH={arch.code}"
    if max(fitting) // 10 != capability // 10 and (mismatch := _old_driver(loads_ptx=True)):
        return f"{name} has to compile PTX, so {mismatch}, or build mixprec again with MIXPREC_CUDA_ARCH=native"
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
