"""Products from packed weights on the CPU, beside NumPy's float32 product."""

import functools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import mixprec as mxp

from ..harness import NUMPY, Backend, Candidate, Case, Entry, Shape
from ..harness.accuracy import require_close, sample
from ..harness.cpu_memory import peak_mib

BITS = {"bf16": 16, "fp16": 16, "e4m3": 8, "mxfp8": 8, "int8": 8, "mxfp4": 4, "nvfp4": 4, "int4": 4}
DRAWN_ROWS = 1024  # The weight repeats these, since drawing all of it would take longer than the products.


@functools.lru_cache(1)
def _weights(backend: Backend, shape: Shape, fmt: str) -> tuple[Any, Any]:
    """The packed weight, and its values in float32."""
    drawn = np.resize(backend.normal((min(shape[0], DRAWN_ROWS), shape[1]), 2), shape)
    if BITS[fmt] == 16:
        plain = mxp.cast(drawn, fmt)
        return plain, mxp.cast(plain, "fp32", out=drawn)
    packed = mxp.quantize(drawn, fmt, block=(128, 128) if fmt == "e4m3" else None)
    return packed, packed.dequantize(out=drawn)


def _case(backend: Backend, shape: Shape, fmt: str, rows: int, numpy_rows: int, activations: str) -> Case:
    packed, values = _weights(backend, shape, fmt)
    x = backend.drawn((rows, shape[1]), 1, activations)
    wide, columns = x[:numpy_rows].astype(np.float32), sample(shape[0], 64)
    expected = x.astype(np.float64) @ values[columns].T

    def candidate(product: Any, left: Any, weight: Any, tolerance: float) -> Candidate:
        work = partial(product, left, weight.T, out=np.zeros((len(left), shape[0]), left.dtype))
        return Candidate([work], lambda y: require_close(y[:, columns], expected[: len(y)], tolerance))

    ours = candidate(mxp.matmul, x, packed, 1e-5 if activations == "fp32" else 0.006)
    baseline = candidate(np.matmul, wide, values, 1e-5)
    return Case(ours, {NUMPY: lambda: baseline}, 2 * rows * values.size, packed.nbytes, weigh=peak_mib)


def entries(backend: Backend) -> Iterator[Entry]:
    shape = (96, 256) if backend.tiny else (16384, 8192)
    for fmt, bits in BITS.items():
        # Our rows, NumPy's rows, the activations' type and the tag.
        products = [(1, 1, "fp32", f"1 row, {bits} bits"), (8, 1, "fp32", "8 rows"), (64, 64, "fp32", "many rows")]
        # With more rows the format hardly matters, and a product takes seconds.
        if fmt in ("bf16", "mxfp4"):
            products += [(1, 1, "bf16", f"1 row, {bits} bits"), (256, 256, "bf16", "many bf16 rows")]
        if fmt in ("bf16", "e4m3", "nvfp4"):
            rows = 2048 if fmt == "nvfp4" else 256
            products.append((rows, rows, "fp32", "many rows"))
        for rows, numpy_rows, activations, tag in products:
            make = partial(_case, backend, shape, fmt, rows, numpy_rows, activations)
            yield Entry(f"packed weights: {fmt}, {rows} x {activations}", make, (tag, "packed scratch"))
