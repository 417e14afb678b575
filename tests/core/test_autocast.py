import threading

import numpy as np
import pytest

import mixprec as mxp
from support.checks import BF16, E4M3, assert_values

# 1 + 2^-9 is lost in bf16 and kept in fp16 and tf32.
X, ONE = np.float32([[1 + 2**-9] * 8]), np.ones((8, 1), np.float32)


def product_dtype():
    return mxp.matmul(X, ONE).dtype


@pytest.mark.parametrize(
    ("fmt", "dtype", "total"), [("bf16", BF16, 8), ("fp16", np.float16, 8 + 2**-6), ("tf32", np.float32, 8 + 2**-6)]
)
def test_products_round_their_operands_and_take_the_format(backend, fmt, dtype, total):
    x, one = backend.put(X), backend.put(ONE)
    with mxp.autocast(fmt):
        results = mxp.matmul(x, one, **backend.options), mxp.grouped_matmul(x, one[None], [1], **backend.options)
        wide = mxp.matmul(x, one, out_dtype="fp32", **backend.options)
    for result in results:
        assert backend.get(result).dtype == dtype
        assert_values(backend.get(result), total)
    assert_values(backend.get(wide), total)


def test_arguments_win(backend):
    out = backend.put(np.zeros((1, 1), np.float32))
    with mxp.autocast("bf16"):
        mxp.matmul(backend.put(X), backend.put(ONE), compute="fp16", out=out, **backend.options)
    assert_values(backend.get(out), 8 + 2**-6)


def test_a_repeated_product_follows_the_region(backend):
    x = backend.put(np.ones((16, 16), BF16))
    for fmt, dtype in [(None, BF16), ("fp16", np.float16), (None, BF16)]:
        with mxp.autocast(fmt):
            assert backend.get(mxp.matmul(x, x.T, **backend.options)).dtype == dtype


def test_fp8_stays_on_the_fp8_tensor_cores():
    v = np.float32([128] + [1] * 4095).astype(E4M3)
    with mxp.autocast("fp16"):
        for operand in (v, mxp.Quantized(v, 1.0)):
            result = mxp.matmul(operand, operand, emulate="h100", promote_every=None)
            assert (result.dtype, result) == (np.float16, 16384)


def test_regions_nest_switch_off_and_end_with_an_exception():
    region = mxp.autocast("fp16")
    with pytest.raises(KeyError), region:
        for inner, dtype in [
            (mxp.autocast(), BF16),
            (mxp.autocast(None), np.float32),
            (mxp.autocast(enabled=False), np.float32),
            (region, np.float16),
        ]:
            with inner:
                assert product_dtype() == dtype
            assert product_dtype() == np.float16
        raise KeyError
    assert product_dtype() == np.float32
    assert region(product_dtype)() == np.float16


def test_a_region_holds_for_its_thread_only():
    seen = []
    with mxp.autocast():
        thread = threading.Thread(target=lambda: seen.append(product_dtype()))
        thread.start()
        thread.join()
    assert seen == [np.float32]


def test_the_table_cannot_be_changed():
    with pytest.raises(TypeError):
        mxp.AUTOCAST_POLICY["softmax"] = "low"
