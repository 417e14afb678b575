"""Mixed-precision kernels for NumPy, CuPy and PyTorch arrays, with the same bits on CPU and GPU."""

from ._arrays import DeviceArray
from ._autocast import AUTOCAST_POLICY, autocast
from ._cast import cast, round_to, ulp
from ._checkpoint import load, save
from ._cuda import cuda_available
from ._formats import Format, finfo
from ._matmul import grouped_matmul, matmul
from ._quantize import DelayedScaling, amax, quantize, quantize_with_transpose
from ._quantized import Quantized
from ._random import Generator, default_generator
from ._threads import get_num_threads, set_num_threads
from ._transfer import asarray, to_device, to_host

__version__ = "0.1.0"

__all__ = [
    "AUTOCAST_POLICY",
    "DelayedScaling",
    "DeviceArray",
    "Format",
    "Generator",
    "Quantized",
    "amax",
    "asarray",
    "autocast",
    "cast",
    "cuda_available",
    "default_generator",
    "finfo",
    "get_num_threads",
    "grouped_matmul",
    "load",
    "matmul",
    "quantize",
    "quantize_with_transpose",
    "round_to",
    "save",
    "set_num_threads",
    "to_device",
    "to_host",
    "ulp",
]
