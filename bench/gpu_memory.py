"""The rival of every memory-bound kernel: a device copy of as many bytes."""

import importlib.util
from typing import Any

import cupy
import numpy as np

import mixprec as mxp
from harness import OURS, Case, Contender, Work, require_equal

COPY = "copy"
TARGET = 1 / 0.9


def upload(x: Any) -> Any:
    return mxp.asarray(x, like=cupy.empty(0))


def pytorch() -> Any:
    """The module, if it is installed and has CUDA."""
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


def on_our_stream(work: Work) -> Work:
    """PyTorch's work on CuPy's stream. The runs before a capture leave memory in PyTorch's cache for those in it."""
    torch = pytorch()
    stream = torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)

    def run() -> object:
        with torch.cuda.stream(stream):
            return work()

    return run


def beside_copy(ours: Contender, nbytes: int, rivals: dict[str, Contender] | None = None) -> Case:
    """`nbytes` counts reads and writes."""
    source = cupy.arange(nbytes // 8, dtype=np.uint32)
    target = cupy.zeros_like(source)
    copy = Contender(
        lambda: target.data.copy_from_device_async(source.data, source.nbytes),
        lambda: require_equal(target[-4096:].get(), source[-4096:].get()),
    )
    return Case({OURS: ours, COPY: copy, **(rivals or {})}, {COPY: TARGET}, nbytes=nbytes)
