import ml_dtypes
import numpy as np
import pytest

import mixprec as mxp
from reference.rounding import DTYPES, FORMATS, Spec, boundaries, gap, values
from support.checks import assert_values


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16", "e4m3", "e5m2"])
def test_finfo_agrees_with_ml_dtypes(name):
    ours, theirs = mxp.finfo(name), ml_dtypes.finfo(DTYPES[name])
    assert (ours.name, ours.bits, ours.exponent_bits, ours.mantissa_bits) == (
        name,
        theirs.bits,
        theirs.nexp,
        theirs.nmant,
    )
    for field in ("eps", "max", "smallest_normal", "smallest_subnormal"):
        assert getattr(ours, field) == float(getattr(theirs, field))
    assert (ours.precision, ours.unit_roundoff) == (theirs.nmant + 1, float(theirs.eps) / 2)


def test_tf32_and_custom_formats():
    assert (mxp.finfo("tf32").bits, mxp.finfo("tf32").max) == (19, FORMATS["tf32"].max)
    assert mxp.Format(4, 3).max == float(ml_dtypes.finfo(ml_dtypes.float8_e4m3).max) == 240
    assert mxp.Format(4, 3) != mxp.finfo("e4m3")
    assert mxp.Format(4, 3).name is None
    assert mxp.Format(8, 7) == mxp.finfo("bf16")


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("BF16", "bf16"),
        ("bfloat16", "bf16"),
        ("Float8_E4M3FN", "e4m3"),
        ("float8_e5m2", "e5m2"),
        ("half", "fp16"),
        (np.float16, "fp16"),
        (np.dtype("float32"), "fp32"),
        (ml_dtypes.float8_e4m3fn, "e4m3"),
        (mxp.Format(8, 10), "tf32"),
    ],
)
def test_spellings(spelling, name):
    assert mxp.finfo(spelling).name == name


def test_a_library_dtype_names_its_format(library):
    for name in ("fp32", "bf16", "fp16", "e4m3", "e5m2"):
        assert mxp.finfo(library.put(np.zeros(1, DTYPES[name])).dtype).name == name


@pytest.mark.parametrize("source", ["fp64", "fp32", "bf16", "e5m2"])
@pytest.mark.parametrize("fmt", [*FORMATS, mxp.Format(3, 4)], ids=str)
def test_ulp(kernels, source, fmt):
    with np.errstate(all="ignore"):
        x = boundaries("bf16", np.float64)[::7].astype(DTYPES[source])
    x = np.append(x, np.array([0, np.inf, np.nan], x.dtype))
    result = kernels.get(mxp.ulp(kernels.put(x), fmt))
    assert result.dtype == (np.float64 if source == "fp64" else np.float32)
    spec = FORMATS.get(fmt) or Spec(None, 4, -2, 15.5)
    assert_values(result, np.where(np.isfinite(values(x)), gap(values(x), spec), np.nan))


def test_ulp_of_numbers_and_views(library):
    assert mxp.ulp(1.0, "bf16") == 2.0**-7
    out = library.put(np.zeros((2, 2), np.float32))
    mxp.ulp(library.put(np.float32([[1, 2], [256, 0]])).T, "e4m3", out=out)
    assert_values(library.get(out), [[2**-3, 32], [2**-2, 2**-9]])
