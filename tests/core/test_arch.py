"""The table of GPU families, against NVIDIA's list of features for each compute capability."""

import pytest

from mixprec import _native

FLAGS = ("has_fp8_mma", "has_tma", "has_clusters", "has_pdl")


@pytest.mark.parametrize(
    ("capabilities", "name", "gemm_family", "flags"),
    [
        ((80, 86, 87), "ampere", "sm80", ()),
        ((89,), "ada", "sm80", ("has_fp8_mma",)),
        ((90,), "hopper", "sm90", FLAGS),
        # These GPUs have every feature, but cannot run sm_90a, and Ada's code uses only fp8.
        ((100, 103, 120, 121), "ada", "sm80", ("has_fp8_mma",)),
    ],
)
def test_each_gpu_gets_the_newest_family_that_it_can_run(capabilities, name, gemm_family, flags):
    for arch in map(_native.arch_of, capabilities):
        assert (arch.name, arch.gemm_family) == (name, gemm_family)
        assert tuple(flag for flag in FLAGS if getattr(arch, flag)) == flags


def test_a_gpu_that_is_too_old_is_below_the_code_of_its_family():
    assert _native.arch_of(75).code == _native.ARCH_SPECS[0].code == 80


@pytest.mark.skipif(not _native.HAS_CUDA, reason="this build has no CUDA")
def test_the_table_and_the_gemm_kernels_name_the_same_families():
    assert {arch.gemm_family for arch in _native.ARCH_SPECS} == {each["family"] for each in _native.gemm_kernels()}
