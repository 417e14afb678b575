"""The C++ dtype table, and dispatch on a dtype that a kernel is not built for. No public call can get that far."""

import os
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

CSRC = Path(__file__).parents[2] / "csrc"
COMPILER = shutil.which(os.environ.get("CXX", "c++"))
NAMES = ["fp64", "fp32", "tf32", "bf16", "fp16", "e4m3", "e5m2"]
WIDE = ["fp32", "bf16", "fp16"]

pytestmark = pytest.mark.skipif(not COMPILER or not CSRC.is_dir(), reason="needs a C++ compiler and the sources")


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    program = tmp_path_factory.mktemp("dispatch") / "program"
    sources = [Path(__file__).with_name("dtype_dispatch.cpp"), CSRC / "numerics/dtype.cpp"]
    sources.append(CSRC / "ops/params/dtype_checks.cpp")
    subprocess.run([COMPILER, "-std=c++20", f"-I{CSRC}", *sources, "-o", program], check=True)
    return dict(line.split(": ", 1) for line in subprocess.check_output([program], text=True).splitlines())


def refusal(name, listed):
    return f"this kernel is not built for dtype {name}; it takes {', '.join(listed)}"


def test_visit_runs_the_listed_dtype_once_and_throws_for_any_other(printed):
    for name in NAMES:
        assert printed[f"visit {name}"] == (f"{name} returns" if name in WIDE else refusal(name, WIDE))
    assert printed["visit junk"] == refusal("number 99", WIDE)


@pytest.mark.parametrize(
    ("what", "listed"),
    [
        ("norm weight", WIDE),
        ("elementwise out", WIDE),
        ("unscaled gradient", WIDE),
        ("scaled gradient", WIDE),
        ("moments", ["fp32", "bf16"]),
        ("serial sum", ["fp64", "fp32"]),
    ],
)
def test_dtypes_that_a_kernel_reads_at_run_time_are_checked_first(printed, what, listed):
    for name in NAMES:
        assert printed[f"{what} {name}"] == ("returns" if name in listed else refusal(name, listed))


def test_traits_agree_with_ml_dtypes(printed):
    dtypes = [np.float32, ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    for name, dtype in zip([*WIDE, "e4m3", "e5m2"], dtypes, strict=True):
        info, has_infinity = ml_dtypes.finfo(dtype), np.isinf(np.float32(np.inf).astype(dtype))
        expected = [info.bits // 8, info.nexp, info.nmant, has_infinity, 0, info.bits == 16, info.bits == 8]
        assert list(map(int, printed[f"traits {name}"].split())) == expected
    assert printed["traits tf32"] == "4 8 10 1 13 0 0"
    assert printed["traits fp64"] == "8 8 23 1 0 0 0"


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("kCount };", "kNew, kCount };", "needs a row for each DType"),
        ("kBf16, kFp16, kE4m3", "kFp16, kBf16, kE4m3", "must be in the order of DType"),
    ],
)
def test_a_table_that_disagrees_with_the_enum_does_not_compile(old, new, complaint):
    header = (CSRC / "numerics/dtype.hpp").read_text().replace(old, new)
    command = [COMPILER, "-std=c++20", f"-I{CSRC}", "-fsyntax-only", "-xc++", "-"]
    result = subprocess.run(command, input=header, capture_output=True, text=True, check=False)
    assert result.returncode and complaint in result.stderr
