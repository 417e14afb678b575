"""Chooses whether to build CUDA, with which nvcc and for which GPUs.

cmake/cuda.cmake runs this file and reads the choice as JSON. The build backend imports it, to learn whether to fetch
nvcc. It uses the standard library alone.
"""

import contextlib
import ctypes
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Release = tuple[int, int]  # Of CUDA, as (major, minor).

OLDEST_NVCC = (12, 6)  # 12.4's ptxas does not finish Hopper's GEMM kernels.
OLDEST_DRIVER = (12, 1)  # It brought kernel arguments of more than 4 KB.
ARCHITECTURES = {
    80: OLDEST_NVCC,
    89: OLDEST_NVCC,
    90: OLDEST_NVCC,
    100: (12, 8),
    120: (12, 8),
}  # With their oldest nvcc.
PORTABLE = (80, 89, 90)
AMPERE, ADA, HOPPER = PORTABLE


class CannotBuild(Exception):
    """The settings are wrong, or ask for what this machine cannot build."""


@dataclass(frozen=True)
class Nvcc:
    path: str
    release: Release


@dataclass(frozen=True)
class Driver:
    release: Release  # The newest CUDA that it supports.
    capabilities: tuple[int, ...]  # Each GPU's, as 90 for an H100.

    def runs(self, nvcc: Nvcc) -> bool:
        """SASS loads on every driver of its toolkit's major release. PTX needs the minor release too."""
        return self.release >= max(OLDEST_DRIVER, (nvcc.release[0], 0))


@dataclass(frozen=True)
class Choice:
    nvcc: Nvcc | None = None
    architectures: tuple[int, ...] = ()
    warning: str = ""


def dotted(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def find_driver() -> Driver | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        """The value that a driver function writes, or 0 if it fails."""
        value = ctypes.c_int()
        return 0 if getattr(cuda, function)(ctypes.byref(value), *arguments) else value.value

    if not (version := ask("cuDriverGetVersion")):  # A toolkit's link-time stub.
        return None
    cuda.cuInit(0)
    devices = [ask("cuDeviceGet", ordinal) for ordinal in range(ask("cuDeviceGetCount"))]
    major, minor = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
    return Driver(
        (version // 1000, version % 1000 // 10),
        tuple(10 * ask("cuDeviceGetAttribute", major, at) + ask("cuDeviceGetAttribute", minor, at) for at in devices),
    )


def _nvcc_at(path: str | None) -> Nvcc | None:
    if not path:
        return None
    try:
        banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    found = re.search(r"release (\d+)\.(\d+)", banner)
    return Nvcc(path, (int(found[1]), int(found[2]))) if found else None


def _folders() -> Iterator[str]:
    yield from (f"{root}/bin" for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name)))
    yield from os.get_exec_path()
    yield "/usr/local/cuda/bin"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # The wheel that the build backend fetches.
        yield str(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin"))


def find_compilers(named: str) -> list[Nvcc]:
    """Every nvcc, in order of preference; or only the one that `named`, a command line, starts."""
    paths = [shutil.which("nvcc", path=folder) for folder in _folders()]
    if named:
        paths = [shutil.which(named) or shutil.which(shlex.split(named.replace(";", " "))[0])]
    return [nvcc for path in dict.fromkeys(paths) if (nvcc := _nvcc_at(path))]


def _listed(setting: str) -> tuple[int, ...]:
    names = re.split(r"[,; ]+", re.sub(r"sm_|[.a]", "", setting.lower()))
    if not set(names) <= set(map(str, ARCHITECTURES)):
        raise CannotBuild(
            f"MIXPREC_CUDA_ARCH is {setting!r}; set it to native for this machine's GPUs, or to 80 for Ampere, 89 for "
            "Ada, 90 for Hopper, 100 or 120 for Blackwell, or several with commas between"
        )
    return tuple(dict.fromkeys(map(int, names)))


def _architecture_for(capability: int) -> int:
    """SASS runs on the later GPUs of its own major capability. Any other GPU compiles Ada's PTX."""
    return max((each for each in ARCHITECTURES if each <= capability and each // 10 == capability // 10), default=ADA)


def _needs_ptx(capability: int, architectures: Sequence[int]) -> bool:
    own = _architecture_for(capability)
    return capability > HOPPER and (own == ADA or own not in architectures)


def _oldest_nvcc(architectures: Sequence[int]) -> Release:
    return max(ARCHITECTURES[each] for each in architectures)


def _too_new(nvcc: Nvcc, driver: Driver) -> str:
    return f"{nvcc.path} is for CUDA {dotted(nvcc.release)}, and this machine's driver for {dotted(driver.release)}"


def _cure(driver: Driver) -> str:
    toolkit = f", or a CUDA {driver.release[0]} toolkit of {dotted(OLDEST_NVCC)} or later"
    return "Install a newer NVIDIA driver" + toolkit * (driver.release >= OLDEST_DRIVER)


def _why_no_nvcc(architectures: Sequence[int], compilers: Sequence[Nvcc], driver: Driver | None) -> str:
    oldest = _oldest_nvcc(architectures)
    recent = [nvcc for nvcc in compilers if nvcc.release >= oldest]
    if recent and driver:
        return f"{_too_new(recent[0], driver)}. {_cure(driver)}."
    old = "".join(f" ({nvcc.path} is {dotted(nvcc.release)})" for nvcc in compilers[:1])
    missing = f"no nvcc of {dotted(oldest)} or later was found{old}"
    if driver and driver.release < (13, 0):
        return f"{missing}, and PyPI's is too new for this driver's CUDA {dotted(driver.release)}. {_cure(driver)}."
    return f"{missing}. Put one on the PATH, or set CUDA_HOME."


def _ptx_warning(nvcc: Nvcc, architectures: Sequence[int], driver: Driver | None) -> str:
    if not driver or driver.release >= nvcc.release:
        return ""
    if not any(_needs_ptx(capability, architectures) for capability in driver.capabilities):
        return ""
    return (
        f"This build has only PTX for a GPU of this machine, and the driver cannot load it: {_too_new(nvcc, driver)}. "
        "Set MIXPREC_CUDA_ARCH=native, or install a newer NVIDIA driver."
    )


def choose(cuda: str, arch: str, compilers: Sequence[Nvcc], driver: Driver | None, nvcc_is_named: bool) -> Choice:
    """`cuda` and `arch` are MIXPREC_CUDA and MIXPREC_CUDA_ARCH, and empty where they are not set."""
    mode = cuda.upper() or "AUTO"
    if mode not in ("AUTO", "ON", "OFF"):
        raise CannotBuild(f"MIXPREC_CUDA is {cuda!r}; set it to AUTO, ON or OFF")
    native = arch.lower() == "native"
    targets = [_listed(arch) if arch and not native else PORTABLE]
    gpus = [each for each in driver.capabilities if each >= AMPERE] if native and driver else []
    if mode == "OFF":
        return Choice()
    if gpus:
        own = tuple(sorted({_architecture_for(each) for each in gpus}))
        targets = [own, tuple(sorted({each if each in PORTABLE else ADA for each in own}))]
    elif native and mode == "AUTO":
        unserved = "mixprec is being built for the CPU only: the NVIDIA driver shows no GPU of Ampere or later."
        return Choice(warning=unserved if driver else "")

    usable = [(nvcc, each) for each in targets for nvcc in compilers if nvcc.release >= _oldest_nvcc(each)]
    for nvcc, architectures in usable:
        if not driver or driver.runs(nvcc):
            return Choice(nvcc, architectures, _ptx_warning(nvcc, architectures, driver))
    if usable and driver and not gpus:  # The build may be meant for another machine.
        nvcc, architectures = usable[0]
        warning = f"This build will not run on this machine's GPUs: {_too_new(nvcc, driver)}. {_cure(driver)}."
        return Choice(nvcc, architectures, warning)

    reason = _why_no_nvcc(targets[-1], compilers, driver)
    if nvcc_is_named:
        raise CannotBuild(f"CMAKE_CUDA_COMPILER or CUDACXX names the compiler, but {reason}")
    if mode == "ON":
        raise CannotBuild(f"MIXPREC_CUDA is ON, but {reason}")
    return Choice(warning=f"mixprec is being built for the CPU only: {reason}" if driver or compilers else "")


def main(cuda: str, arch: str, named: str) -> None:
    try:
        choice = choose(cuda, arch, find_compilers(named), find_driver(), bool(named))
    except CannotBuild as error:
        sys.exit(str(error))
    if choice.warning:  # Installers hide the output of a build that succeeds.
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            print(f"\n{choice.warning}", file=terminal)
    facts = {
        "nvcc": choice.nvcc.path if choice.nvcc else "",
        "release": dotted(choice.nvcc.release) if choice.nvcc else "",
        "architectures": ";".join("90a" if each == HOPPER else str(each) for each in choice.architectures),
        "warning": choice.warning,
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
