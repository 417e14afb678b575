"""The references themselves, against published answers and ml_dtypes."""

import numpy as np
import pytest

from reference import philox, rounding, tensor_core
from support.checks import E4M3, assert_values


def test_philox_gives_the_random123_vector():
    assert [int(word) for word in philox.philox((0, 0, 0, 0), (0, 0))] == [
        0x5F6FB709,
        0x0D893F64,
        0x4F121F81,
        0x4F730A48,
    ]
    assert philox.random_bits((3,), seed=0).tolist() == [0xB709, 0x5F6F, 0x3F64]


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "e4m3", "e5m2"])
def test_rounding_to_nearest_agrees_with_ml_dtypes(fmt):
    x = rounding.boundaries(fmt, np.float32)
    with np.errstate(all="ignore"):
        assert_values(rounding.cast(x, fmt), x.astype(rounding.DTYPES[fmt]))


def test_tensor_core_gives_the_worked_example():
    a, b = (
        rounding.values(np.uint8(codes).view(E4M3)).tolist()
        for codes in ([0x3C, 0x3E, 0xAF, 0x21], [0x3C, 0x3F, 0x0F, 0x09])
    )
    results = [tensor_core.chain(a, b, gpu, ("e4m3", "e4m3"), float(np.float32(0.1))) for gpu in ("h100", "b200")]
    assert np.float32(results).view(np.uint32).tolist() == [0x40B3D400, 0x40B3D6F3]
