"""The size of the CPU thread pool."""

from . import _native
from ._arguments import integer


def set_num_threads(n: int) -> None:
    """Let each CPU kernel use up to `n` threads. No result depends on it.

    NumPy's BLAS, which `matmul` uses on the CPU without `emulate`, keeps its own count.
    """
    _native.set_num_threads(integer("set_num_threads", "n", n, 1, 1024))


def get_num_threads() -> int:
    """The threads that a CPU kernel may use: at first, the cores that this process may run on."""
    return _native.get_num_threads()
