"""The size of the CPU thread pool."""

from .. import _native
from .arguments import integer


def set_num_threads(n: int) -> None:
    """Let each CPU kernel use up to `n` threads. No result depends on it.

    NumPy's BLAS, which `matmul` uses on the CPU for float32 weights and some layouts, keeps its own count.
    """
    _native.set_num_threads(integer("set_num_threads", "n", n, 1, _native.MOST_THREADS))


def get_num_threads() -> int:
    """The threads that a CPU kernel may use.

    At first it is ``OMP_NUM_THREADS`` as it was at import, or else the number of cores that this process may run on.
    """
    return _native.get_num_threads()
