"""scikit-build-core's build backend, which also fetches nvcc on a machine that has a GPU driver and no toolkit."""

import os
import re
from typing import Any

from mixprec_toolchain import CannotBuild, Nvcc, choose, find_compilers, find_driver
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

# Only together do these keep one version: nvcc alone would get the newest nvvm, whose PTX its ptxas rejects.
TOOLKIT = "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.*"
FETCHED = Nvcc("PyPI's nvcc", (13, 0))  # There is no whole nvcc for CUDA 12 on PyPI.

Settings = dict[str, Any] | None


def _setting(name: str, settings: Settings) -> str:
    """A CMake option, however it was passed, or else a variable of the environment."""
    options = [f"{key}={value}" for key, value in (settings or {}).items()]
    options += [os.environ.get("CMAKE_ARGS", ""), os.environ.get("SKBUILD_CMAKE_DEFINE", "")]
    found = re.search(rf"{name}(?::\w+)?=([^\s;']+)", " ".join(options))
    return found[1] if found else os.environ.get(name, "")


def _toolkit(settings: Settings) -> list[str]:
    """PyPI's toolkit, if the build would choose it over every nvcc that is installed."""
    if _setting("CMAKE_CUDA_COMPILER", settings) or os.environ.get("CUDACXX"):
        return []
    cuda, arch, driver = _setting("MIXPREC_CUDA", settings), _setting("MIXPREC_CUDA_ARCH", settings), find_driver()
    if not (driver.runs(FETCHED) if driver else cuda.upper() == "ON"):
        return []
    try:
        choice = choose(cuda, arch, [*find_compilers(""), FETCHED], driver, nvcc_is_named=False)
    except CannotBuild:  # CMake will report it.
        return []
    return [TOOLKIT] if choice.nvcc is FETCHED else []


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_toolkit(config_settings)]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_toolkit(config_settings)]
