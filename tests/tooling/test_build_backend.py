"""What the build makes of a machine's driver, GPUs and compilers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT
from support.stub_toolchain import nvcc_in, with_driver

SETTINGS = ("MIXPREC_CUDA", "MIXPREC_CUDA_ARCH", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "CMAKE_ARGS")
# The toolkits that this machine really has are hidden.
PRELUDE = """
import json, os, sys, mixprec_toolchain as toolchain
folders = toolchain._folders
toolchain._folders = lambda: (each for each in folders() if each.startswith(os.environ["MACHINE"]))
"""


class Machine:
    def __init__(self, folder, driver, gpus, compilers):
        self.nvcc = {release: nvcc_in(folder / release / "bin", release) for release in compilers}
        self.env = {name: value for name, value in with_driver(folder, driver, *gpus).items() if name not in SETTINGS}
        self.env["PATH"] = os.pathsep.join([*(str(each.parent) for each in self.nvcc.values()), os.environ["PATH"]])
        self.env.update(MACHINE=str(folder), PYTHONPATH=str(ROOT / "tools/build_backend"))

    def start(self, *command):
        """In a session of its own, which keeps warnings off the terminal."""
        return subprocess.run(command, env=self.env, cwd=ROOT, capture_output=True, text=True, start_new_session=True)

    def python(self, program, *arguments):
        return self.start(sys.executable, "-c", PRELUDE + program, *arguments)

    def choose(self, cuda="", arch="", named=""):
        return self.python("toolchain.main(*sys.argv[1:])", cuda, arch, named)

    def choice(self, *settings):
        result = self.choose(*settings)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("driver", "gpus", "compilers", "cuda", "arch", "release", "architectures"),
    [
        ("0.0", [], ["13.0"], "", "", "13.0", "80;89;90a"),
        ("0.0", [], [], "", "", "", ""),
        ("0.0", [], ["13.0"], "", "native", "", ""),
        ("0.0", [], ["13.0"], "on", "native", "13.0", "80;89;90a"),
        ("0.0", [], ["13.0"], "", "sm_90a, 10.0;120 90", "13.0", "90a;100;120"),
        ("0.0", [], ["12.6", "12.8"], "", "100", "12.8", "100"),
        ("13.0", [90], ["13.0"], "", "", "13.0", "80;89;90a"),
        ("13.0", [90], ["13.0"], "off", "native", "", ""),
        ("13.0", [90, 90], ["13.1"], "", "NATIVE", "13.1", "90a"),
        ("13.0", [89, 75, 86], ["13.0"], "", "native", "13.0", "80;89"),
        ("13.0", [103, 121], ["13.1"], "", "native", "13.1", "100;120"),
        ("13.0", [110], ["13.0"], "", "native", "13.0", "89"),
        ("12.8", [120], ["12.6", "12.9"], "", "native", "12.9", "120"),
        ("12.8", [120], ["12.6"], "", "native", "12.6", "89"),
        ("12.8", [90], ["12.4", "13.0", "12.10"], "", "native", "12.10", "90a"),
        ("12.8", [90], ["13.0", "12.6"], "", "", "12.6", "80;89;90a"),
    ],
)
def test_the_choice_of_nvcc_and_architectures(tmp_path, driver, gpus, compilers, cuda, arch, release, architectures):
    machine = Machine(tmp_path, driver, gpus, compilers)
    nvcc = str(machine.nvcc.get(release, ""))
    assert machine.choice(cuda, arch) == dict(nvcc=nvcc, release=release, architectures=architectures, warning="")


@pytest.mark.parametrize(
    ("driver", "gpus", "compilers", "arch", "release", "words"),
    [
        ("12.8", [90], ["13.0"], "native", "", ["CPU only", "is for CUDA 13.0", "driver for 12.8", "CUDA 12 toolkit"]),
        ("12.8", [90], ["13.0"], "", "13.0", ["will not run", "is for CUDA 13.0", "driver for 12.8"]),
        ("12.0", [90], ["12.6"], "native", "", ["CPU only", "driver for 12.0. Install a newer NVIDIA driver."]),
        ("12.8", [90], [], "", "", ["CPU only", "no nvcc of 12.6 or later", "driver's CUDA 12.8"]),
        ("0.0", [], ["12.4"], "", "", ["CPU only", "no nvcc of 12.6 or later", "nvcc is 12.4"]),
        ("0.0", [], ["12.7"], "120", "", ["CPU only", "no nvcc of 12.8 or later"]),
        ("12.8", [120], ["12.9"], "", "12.9", ["only PTX", "CUDA 12.9", "driver for 12.8", "MIXPREC_CUDA_ARCH=native"]),
        ("12.8", [120], ["12.9"], "100", "12.9", ["only PTX"]),
        ("13.0", [75], ["13.0"], "native", "", ["CPU only", "no GPU of Ampere or later"]),
        ("13.0", [], ["13.0"], "native", "", ["CPU only", "no GPU of Ampere or later"]),
    ],
)
def test_a_build_that_leaves_the_gpu_unused_says_why(tmp_path, driver, gpus, compilers, arch, release, words):
    choice = Machine(tmp_path, driver, gpus, compilers).choice("", arch)
    assert choice["release"] == release
    assert [each for each in words if each not in choice["warning"]] == []


@pytest.mark.parametrize(
    ("compilers", "cuda", "arch", "message"),
    [
        (["12.4"], "ON", "", "MIXPREC_CUDA is ON, but no nvcc of 12.6 or later was found"),
        (["13.0"], "ON", "native", "is for CUDA 13.0, and this machine's driver for 12.8"),
        (["12.8"], "maybe", "", "MIXPREC_CUDA is 'maybe'"),
        (["12.8"], "", "75", "MIXPREC_CUDA_ARCH is '75'; set it to native"),
        (["12.8"], "", "90,native", "MIXPREC_CUDA_ARCH is '90,native'"),
    ],
)
def test_settings_that_cannot_be_met_stop_the_build(tmp_path, compilers, cuda, arch, message):
    result = Machine(tmp_path, "12.8", [90], compilers).choose(cuda, arch)
    assert result.returncode == 1 and message in result.stderr


def test_a_compiler_that_is_named_is_used_or_refused(tmp_path):
    machine = Machine(tmp_path, "12.8", [90], ["12.8", "12.7", "12.1"])
    assert machine.choice("", "", f"{machine.nvcc['12.7']} -allow-unsupported-compiler")["release"] == "12.7"
    result = machine.choose("", "", str(machine.nvcc["12.1"]))
    assert result.returncode == 1 and "CUDACXX names the compiler, but no nvcc of 12.6" in result.stderr
    machine.env["CUDA_HOME"] = str(tmp_path / "12.7")
    assert machine.choice()["release"] == "12.7"


def test_a_warning_reaches_the_terminal_past_an_installer_that_hides_output(tmp_path):
    machine = Machine(tmp_path, "12.8", [90], [])
    machine.env["PROGRAM"] = PRELUDE + "toolchain.main('', '', '')"
    hidden = f'"{sys.executable}" -c "$PROGRAM" >/dev/null 2>&1'
    terminal = "import os, pty\npid, screen = pty.fork()\nif not pid: os.execlp('sh', 'sh', '-c', sys.argv[1])\n"
    result = machine.python(terminal + "os.wait()\nprint(os.read(screen, 4096).decode())", hidden)
    assert "mixprec is being built for the CPU only" in result.stdout


@pytest.mark.parametrize(
    ("driver", "gpus", "compilers", "cuda", "arch", "fetches"),
    [
        ("13.1", [90], [], "auto", "90", True),
        ("13.1", [90], ["12.4"], "auto", "native", True),
        ("13.1", [90], ["12.6"], "auto", "native", False),
        ("13.1", [120], ["12.6"], "auto", "native", True),
        ("13.1", [75], [], "auto", "native", False),
        ("13.1", [90], [], "off", "90", False),
        ("12.8", [90], [], "auto", "90", False),
        ("12.8", [90], [], "on", "90", False),
        ("0.0", [], [], "auto", "90", False),
        ("0.0", [], [], "on", "native", True),
    ],
)
def test_nvcc_is_fetched_where_it_is_missing_and_of_use(tmp_path, driver, gpus, compilers, cuda, arch, fetches):
    pytest.importorskip("scikit_build_core")
    program = """
import mixprec_backend as backend
cuda, arch = sys.argv[1:]
defined = {"cmake.define.MIXPREC_CUDA": cuda, "cmake.define.MIXPREC_CUDA_ARCH": arch}
print(backend.TOOLKIT in backend.get_requires_for_build_wheel(defined))
passed = {"cmake.args": [f"-DMIXPREC_CUDA_ARCH={arch}", f"-DMIXPREC_CUDA={cuda}"]}
print(backend.TOOLKIT in backend.get_requires_for_build_editable(passed))
"""
    result = Machine(tmp_path, driver, gpus, compilers).python(program, cuda, arch)
    assert result.stdout.split() == [str(fetches)] * 2, result.stderr


def test_cmake_follows_the_choice(tmp_path):
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not cmake:
        pytest.skip("needs CMake")
    machine = Machine(tmp_path, "12.8", [120], ["12.8", "12.4"])
    machine.env["MIXPREC_CUDA_ARCH"] = "native"

    def configure(*options):
        """A script stops where it would enable CUDA, so no compiler has to work."""
        result = machine.start(cmake, f"-DPython_EXECUTABLE={sys.executable}", *options, "-P", "cmake/cuda.cmake")
        return " ".join((result.stdout + result.stderr).split())

    assert f"for the CPU and for sm_120, with nvcc 12.8 ({machine.nvcc['12.8']})" in configure()
    assert "for sm_90a, sm_100, with" in configure("-DMIXPREC_CUDA_ARCH=90;100")
    assert configure("-DMIXPREC_CUDA=off") == "-- Building mixprec for the CPU only"
    assert "no nvcc of 12.6 or later" in configure(f"-DCMAKE_CUDA_COMPILER={machine.nvcc['12.4']}")
