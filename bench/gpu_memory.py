"""The rival of every memory-bound kernel: a device copy of as many bytes."""

from typing import Any

import cupy
import numpy as np

import mixprec as mxp
from harness import OURS, Case, Contender, require_equal

COPY = "copy"
TARGET = 1 / 0.9


def upload(x: Any) -> Any:
    return mxp.asarray(x, like=cupy.empty(0))


def beside_copy(ours: Contender, nbytes: int, rivals: dict[str, Contender] | None = None) -> Case:
    """`nbytes` counts reads and writes."""
    source = cupy.arange(nbytes // 8, dtype=np.uint32)
    target = cupy.zeros_like(source)
    copy = Contender(
        lambda: target.data.copy_from_device_async(source.data, source.nbytes),
        lambda: require_equal(target[-4096:].get(), source[-4096:].get()),
    )
    return Case({OURS: ours, COPY: copy, **(rivals or {})}, {COPY: TARGET}, nbytes=nbytes)
