"""PyTorch models in low precision: packed weights, fp8 and bf16 layers, an optimiser, a loss scaler, a DDP hook."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("mixprec.torch needs PyTorch; pip install 'mixprec[torch]'", name="torch") from None

from ._convert import convert, load_scaling_state_dict, scaling_state_dict
from ._diagnose import diagnose
from ._diagnosis_report import Diagnosis
from ._distributed import allreduce_fp32_hook
from ._grouped_linear import grouped_linear
from ._linear import Linear
from ._linear_loss import linear_cross_entropy
from ._optimizer import AdamW
from ._packed_layers import PackedLayer
from ._pretrained import from_pretrained
from ._quantize_weights import quantize_weights
from ._rowwise import LayerNorm, RMSNorm, cross_entropy, layer_norm, log_softmax, rms_norm, softmax
from ._scaler import GradScaler
from ._scaling_state import ScalingCallback, ScalingState
from ._weight_cache import cached_weights

__all__ = [
    "AdamW",
    "Diagnosis",
    "GradScaler",
    "LayerNorm",
    "Linear",
    "PackedLayer",
    "RMSNorm",
    "ScalingCallback",
    "ScalingState",
    "allreduce_fp32_hook",
    "cached_weights",
    "convert",
    "cross_entropy",
    "diagnose",
    "from_pretrained",
    "grouped_linear",
    "layer_norm",
    "linear_cross_entropy",
    "load_scaling_state_dict",
    "log_softmax",
    "quantize_weights",
    "rms_norm",
    "scaling_state_dict",
    "softmax",
]

for _class in (
    AdamW,
    Diagnosis,
    GradScaler,
    LayerNorm,
    Linear,
    PackedLayer,
    RMSNorm,
    ScalingCallback,
    ScalingState,
):  # As in mixprec, for pickles.
    _class.__module__ = __name__
PackedLayer._blank.__module__ = __name__
