"""`mixprec check`: every kernel of a GPU against the CPU, or each instruction set against the baseline one."""

from .suite import checks_for
from .verdicts import Result, Verdict, judge
from .worker import Worker

__all__ = ["Result", "Verdict", "Worker", "checks_for", "judge"]
