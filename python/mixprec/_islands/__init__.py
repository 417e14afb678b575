"""Operations that work in float32 whatever is stored: softmaxes, norms, losses, exp, log and pow."""

from .elementwise import exp, log, pow
from .losses import cross_entropy, cross_entropy_backward, mse_loss, mse_loss_backward
from .norms import group_norm, group_norm_backward, layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from .softmaxes import log_softmax, log_softmax_backward, softmax, softmax_backward

__all__ = [
    "cross_entropy",
    "cross_entropy_backward",
    "exp",
    "group_norm",
    "group_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "log",
    "log_softmax",
    "log_softmax_backward",
    "mse_loss",
    "mse_loss_backward",
    "pow",
    "rms_norm",
    "rms_norm_backward",
    "softmax",
    "softmax_backward",
]
