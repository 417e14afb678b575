"""Measuring, scaling and casting to fp8."""

from .current import amax, quantize, quantize_with_transpose
from .delayed import DelayedScaling

__all__ = ["DelayedScaling", "amax", "quantize", "quantize_with_transpose"]
