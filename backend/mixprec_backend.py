"""scikit-build-core's build backend, which also fetches nvcc on a machine that has a GPU driver and no toolkit."""

import contextlib
import ctypes
import os
import shutil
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


def _has_nvcc(settings: dict[str, Any]) -> bool:
    """In the places where cmake/cuda.cmake looks."""
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    named = [settings.get("cmake.define.CMAKE_CUDA_COMPILER"), os.environ.get("CUDACXX")]
    return any(named) or any(map(shutil.which, ["nvcc", *(f"{root}/bin/nvcc" for root in roots if root)]))


def _toolkit(settings: Settings) -> list[str]:
    settings, driver = settings or {}, _driver_version()
    wanted = str(os.environ.get("MIXPREC_CUDA") or settings.get("cmake.define.MIXPREC_CUDA", "AUTO")).upper()
    if wanted == "OFF" or _has_nvcc(settings):
        return []
    if driver >= LEAST_DRIVER or (wanted == "ON" and not driver):
        return [TOOLKIT]
    if driver:
        _warn(
            f"mixprec: this machine's driver runs CUDA {driver // 1000}.{driver % 1000 // 10} and no nvcc was found, "
            "so mixprec is being built for the CPU only. To use the GPU, install a CUDA toolkit of that "
            "version, or a driver for CUDA 13, and install mixprec again."
        )
    return []


def _warn(message: str) -> None:
    print(message, file=sys.stderr)
    if not sys.stderr.isatty():  # Installers hide a successful build's output.
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            print(f"\n{message}", file=terminal)


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:  # type: ignore[no-redef]
    return [*build.get_requires_for_build_wheel(config_settings), *_toolkit(config_settings)]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:  # type: ignore[no-redef]
    return [*build.get_requires_for_build_editable(config_settings), *_toolkit(config_settings)]
