"""What a format loses, measured or foretold."""

from .histogram import analyze
from .memory import training_memory
from .report import Report
from .summation import stagnation_point, sum_error_bound
from .updates import lost_updates

__all__ = ["Report", "analyze", "lost_updates", "stagnation_point", "sum_error_bound", "training_memory"]
