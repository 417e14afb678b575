"""The optimiser, the loss scaler, and passes over a model's gradients."""

from .adamw import AdamW
from .grad_stats import StepResult
from .gradients import accumulate, clip_grad_norm
from .scaler import LossScaler

__all__ = ["AdamW", "LossScaler", "StepResult", "accumulate", "clip_grad_norm"]
