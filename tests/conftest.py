import os
import tempfile

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from mixprec._core import device as _device
from support import backends

pytest_plugins = ["support.run_summary"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long sweeps")
    parser.addoption("--require-gpu", action="store_true", help="fail where there is no GPU, instead of skipping")
    parser.addoption("--seed", type=int, default=0, help="the seed of the tests' random data")


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="mixprec-cache-")  # The user's tuned plans are neither read nor changed.
    config.add_cleanup(cache.cleanup)
    os.environ["MIXPREC_CACHE_DIR"] = cache.name
    mxp.set_num_threads(
        max(2, mxp.get_num_threads())
    )  # CI sets OMP_NUM_THREADS=1, which would leave the pool untested.
    if config.getoption("--require-gpu") and not mxp.cuda_available():
        count, reason = _device.gpu_count()
        raise pytest.UsageError(f"--require-gpu: {_device.why_unusable(0) if count else reason}")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("full") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="a long sweep; pass --full"))
        elif item.get_closest_marker("gpu") and not mxp.cuda_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def rng(request):
    return np.random.default_rng(request.config.getoption("--seed"))


@pytest.fixture(params=backends.ALL)
def backend(request):
    """Every library on every device, and host arrays sent through the GPU."""
    return request.param()


@pytest.fixture(params=backends.LIBRARIES)
def library(request):
    """Every library on every device."""
    return request.param()


@pytest.fixture(params=backends.PROCESSORS)
def processor(request):
    """The CPU and the GPU, once each."""
    return request.param()


@pytest.fixture(params=_native.cpu_isas())
def cpu_isa(request):
    """Each instruction set that this CPU has."""
    before = _native.get_cpu_isa()
    _native.set_cpu_isa(request.param)
    yield request.param
    _native.set_cpu_isa(before)


@pytest.fixture(params=[*_native.cpu_isas(), pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    """Each build of the kernels: the CPU's instruction sets, and the GPU."""
    before = _native.get_cpu_isa()
    if request.param != "gpu":
        _native.set_cpu_isa(request.param)
    yield backends.Device() if request.param == "gpu" else backends.NumPy()
    _native.set_cpu_isa(before)


@pytest.fixture
def no_gpu_env():
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
