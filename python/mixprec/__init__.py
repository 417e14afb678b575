"""Mixed-precision kernels for NumPy, CuPy and PyTorch arrays, with the same bits on CPU and GPU."""

from ._checkpoint import load, save
from ._core.arrays import DeviceArray
from ._core.autocast import AUTOCAST_POLICY, autocast
from ._core.device import cuda_available
from ._core.formats import Format, finfo
from ._core.random import Generator, default_generator
from ._core.threads import get_num_threads, set_num_threads
from ._diagnosis import Report, analyze, lost_updates, stagnation_point, sum_error_bound, training_memory
from ._ops.cast import cast, round_to, ulp
from ._ops.conv import conv2d, conv2d_backward
from ._ops.elementwise import exp, log, pow, swiglu, swiglu_backward
from ._ops.loss import cross_entropy, cross_entropy_backward, mse_loss, mse_loss_backward
from ._ops.matmul import grouped_matmul, matmul
from ._ops.norm import group_norm, group_norm_backward, layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from ._ops.quantize import amax, quantize, quantize_with_transpose
from ._ops.quantized import GroupedQuantized, Quantized
from ._ops.reduce import cumsum, mean, norm, sum
from ._ops.softmax import log_softmax, log_softmax_backward, softmax, softmax_backward
from ._ops.transfer import asarray, to_device, to_host
from ._training import AdamW, LossScaler, StepResult, accumulate, clip_grad_norm
from ._training.delayed_scaling import DelayedScaling
from ._tuning import autotune

__version__ = "0.1.0"

__all__ = [
    "AUTOCAST_POLICY",
    "AdamW",
    "DelayedScaling",
    "DeviceArray",
    "Format",
    "Generator",
    "GroupedQuantized",
    "LossScaler",
    "Quantized",
    "Report",
    "StepResult",
    "accumulate",
    "amax",
    "analyze",
    "asarray",
    "autocast",
    "autotune",
    "cast",
    "clip_grad_norm",
    "conv2d",
    "conv2d_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "cuda_available",
    "cumsum",
    "default_generator",
    "exp",
    "finfo",
    "get_num_threads",
    "group_norm",
    "group_norm_backward",
    "grouped_matmul",
    "layer_norm",
    "layer_norm_backward",
    "load",
    "log",
    "log_softmax",
    "log_softmax_backward",
    "lost_updates",
    "matmul",
    "mean",
    "mse_loss",
    "mse_loss_backward",
    "norm",
    "pow",
    "quantize",
    "quantize_with_transpose",
    "rms_norm",
    "rms_norm_backward",
    "round_to",
    "save",
    "set_num_threads",
    "softmax",
    "softmax_backward",
    "stagnation_point",
    "sum",
    "sum_error_bound",
    "swiglu",
    "swiglu_backward",
    "to_device",
    "to_host",
    "training_memory",
    "ulp",
]

# A pickle names a class by its module, and only this one will stay.
for _class in map(globals().get, __all__):
    if isinstance(_class, type):
        _class.__module__ = __name__
