"""The optimiser, the loss scaler, and passes over a model's gradients."""

from .adamw import AdamW
from .gradients import accumulate, clip_grad_norm
from .scaler import LossScaler
from .survey import StepResult

__all__ = ["AdamW", "LossScaler", "StepResult", "accumulate", "clip_grad_norm"]
