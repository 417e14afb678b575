"""What a build says on a machine whose driver or GPU it does not fit."""

import subprocess
import sys

import pytest

from mixprec import _native
from support.stub_toolchain import with_driver

ASK = """
import mixprec as mxp
print(mxp.cuda_available())
try:
    mxp._core.device.require_gpu("f", "x", 0)
except ValueError as error:
    print(error)
"""


def answers(prelude="", environment=None):
    return subprocess.check_output([sys.executable, "-c", prelude + ASK], env=environment, text=True).splitlines()


@pytest.mark.skipif(not _native.HAS_CUDA, reason="needs a build with CUDA")
def test_this_build_names_a_driver_of_the_release_before(tmp_path):
    major = int(_native.BUILD["cuda"].split(".")[0])
    available, error = answers(environment=with_driver(tmp_path, f"{major - 1}.8", 90))
    assert available == "False"
    assert f"needs an NVIDIA driver for CUDA {major}." in error and f"machine's is for CUDA {major - 1}.8" in error
    assert "use a machine with" not in error


@pytest.mark.parametrize(
    ("toolkit", "built", "driver", "capability", "refusal"),
    [
        ("12.9.86", "sm_80, sm_89, sm_90a", 12020, 90, None),
        ("12.9.86", "sm_80, sm_89, sm_90a", 12020, 86, None),
        ("12.9.86", "sm_80, sm_89, sm_90a", 12000, 90, "needs an NVIDIA driver for CUDA 12.1 or later"),
        ("13.0.88", "sm_90a", 12090, 90, "needs an NVIDIA driver for CUDA 13.0 or later"),
        ("12.9.86", "sm_80, sm_89, sm_90a", 12090, 120, None),
        ("12.9.86", "sm_80, sm_89, sm_90a", 12080, 120, "has to compile PTX"),
        ("12.9.86", "sm_89, sm_120", 12080, 121, None),
        ("12.9.86", "sm_100", 12080, 103, None),
        ("12.9.86", "sm_100", 12080, 120, "MIXPREC_CUDA_ARCH=native"),
        ("12.9.86", "sm_100", 13000, 120, None),
        ("12.9.86", "sm_120", 13000, 100, "is for sm_120"),
        ("12.9.86", "sm_100", 13000, 90, "MIXPREC_CUDA_ARCH=90"),
        ("12.9.86", "sm_80", 13000, 75, "need Ampere or later"),
    ],
)
def test_a_gpu_is_available_only_if_the_build_can_run_on_it(toolkit, built, driver, capability, refusal):
    prelude = f"""
from mixprec import _native
_native.HAS_CUDA, _native.driver_version = True, lambda: {driver}
_native.BUILD.update(cuda={toolkit!r}, architectures={built!r})
_native.device_count, _native.device_info = lambda: (1, ""), lambda device: ("A card", {capability}, 10)
"""
    available, *error = answers(prelude)
    assert available == str(not refusal)
    assert [refusal in each for each in error] == [True] * bool(refusal)
