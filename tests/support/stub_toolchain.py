"""Stand-ins for NVIDIA's driver and compiler, for programs that the tests start."""

import os
import subprocess

DRIVER = """
extern "C" {{
const int capabilities[] = {{{capabilities} 0}}, count = sizeof capabilities / sizeof(int) - 1;
bool started;
int cuDriverGetVersion(int* version) {{ return *version = {version}, 0; }}
int cuInit(unsigned) {{ return (started = count) ? 0 : 100; }}
int cuDeviceGetCount(int* devices) {{ return started ? *devices = count, 0 : 3; }}
int cuDeviceGet(int* device, int ordinal) {{ return *device = ordinal, 0; }}
int cuDeviceGetAttribute(int* value, int attribute, int device) {{
  if (attribute != 75 && attribute != 76) return 1;
  return *value = attribute == 75 ? capabilities[device] / 10 : capabilities[device] % 10, 0;
}}
}}
"""


def with_driver(folder, release, *capabilities):
    """An environment whose driver supports CUDA `release` and has these GPUs. With release "0.0" there is no driver."""
    major, minor = map(int, release.split("."))
    source = DRIVER.format(version=1000 * major + 10 * minor, capabilities="".join(f"{each}," for each in capabilities))
    compiler = os.environ.get("CXX", "c++")
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = [compiler, "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True, env=environment)
    return {**environment, "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', folder)}"}


def nvcc_in(folder, release):
    """A program that answers `--version` as that nvcc does."""
    folder.mkdir(parents=True)
    program = folder / "nvcc"
    program.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.88'\n")
    program.chmod(0o755)
    return program
