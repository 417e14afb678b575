"""scikit-build-core's build backend, which also fetches nvcc on a machine that has a GPU driver and no toolkit."""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

# Only together do these keep one version: nvcc alone would get the newest nvvm, whose PTX its ptxas rejects.
TOOLKIT = "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.*"
LEAST_DRIVER = 13000  # There is no whole nvcc for CUDA 12 on PyPI.

Settings = dict[str, Any] | None


def _driver_version() -> int:
    """1000 times the newest CUDA that the driver runs, or 0 if there is none."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _setting(name: str, settings: Settings) -> str:
    """A CMake option, however it was passed, or else a variable of the environment."""
    options = [f"{key}={value}" for key, value in (settings or {}).items()]
    options += [os.environ.get("CMAKE_ARGS", ""), os.environ.get("SKBUILD_CMAKE_DEFINE", "")]
    found = re.search(rf"{name}(?::\w+)?=([^\s;']+)", " ".join(options))
    return found[1] if found else os.environ.get(name, "")


def _has_nvcc(settings: Settings) -> bool:
    """As cmake/cuda.cmake would find one."""
    if _setting("CMAKE_CUDA_COMPILER", settings) or os.environ.get("CUDACXX"):
        return True
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [*os.get_exec_path(), *(f"{root}/bin" for root in roots if root)]
    return any(_release(nvcc) >= (12, 1) for folder in folders if (nvcc := shutil.which("nvcc", path=folder)))


def _release(nvcc: str) -> tuple[int, ...]:
    found = re.search(
        r"release (\d+)\.(\d+)", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    )
    return tuple(map(int, found.groups())) if found else ()


def _toolkit(settings: Settings) -> list[str]:
    wanted = _setting("MIXPREC_CUDA", settings).upper()
    if wanted == "OFF" or _has_nvcc(settings):
        return []
    driver = _driver_version()
    if driver >= LEAST_DRIVER or (wanted == "ON" and not driver):
        return [TOOLKIT]
    if driver and wanted != "ON":  # With ON, CMake will stop.
        _warn(
            "mixprec is being built for the CPU only: no nvcc of 12.1 or later was found, and the one on PyPI is too "
            f"new for this driver, which runs CUDA {driver // 1000}.{driver % 1000 // 10}. To use the GPU, install a "
            "CUDA toolkit or a driver for CUDA 13, and install mixprec again."
        )
    return []


def _warn(message: str) -> None:
    print(message, file=sys.stderr)
    if not sys.stderr.isatty():  # Installers hide a successful build's output.
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            print(f"\n{message}", file=terminal)


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_toolkit(config_settings)]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_toolkit(config_settings)]
