"""AdamW's settings, and the arrays that they make it keep for each parameter."""

import math
from typing import Any, NamedTuple

from .. import _native
from .._core.arguments import choice, number
from .._core.formats import BF16, FP32, DType, named_type

_UPDATES = {name: name for name in _native.WeightUpdate.__members__}
_EXTRA_OF_UPDATE = {"master": {"master": FP32}, "kahan": {"remainder": BF16}}
_SMALLEST_EPS = FP32.format.smallest_subnormal  # With an eps of 0, a gradient of 0 would make its weight NaN.


class Hyperparameters(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


def checked_lr(function: str, lr: object) -> float:
    """A schedule that decays to zero can end a rounding error below it, which counts as zero."""
    return 0.0 if isinstance(lr, float) and -1e-12 < lr < 0 else number(function, "lr", lr, 0)


def hyperparameters(function: str, lr: object, betas: Any, eps: object, weight_decay: object) -> Hyperparameters:
    if not (isinstance(betas, tuple | list) and len(betas) == 2):
        raise TypeError(f"{function}: betas is {betas!r}; pass two numbers, such as (0.9, 0.999)")
    return Hyperparameters(
        checked_lr(function, lr),
        number(function, "betas[0]", betas[0], 0, 1, "[)"),
        number(function, "betas[1]", betas[1], 0, 1, "[)"),
        number(function, "eps", eps, _SMALLEST_EPS),
        number(function, "weight_decay", weight_decay, 0),
    )


def checked_max_norm(function: str, max_grad_norm: object) -> float:
    return math.inf if max_grad_norm is None else number(function, "max_grad_norm", max_grad_norm, 0, math.inf, "(]")


class Storage(NamedTuple):
    """The `update` and `moments` arguments."""

    update: str
    moments: DType

    @staticmethod
    def checked(function: str, update: object, moments: object) -> "Storage":
        name = choice(function, "update", update, _UPDATES)
        return Storage(name, named_type(function, "moments", moments, (FP32, BF16)))

    def arrays(self, weights: DType) -> dict[str, DType]:
        """The state of weights of this type, in the order that the update takes. Each array has the weights' shape."""
        extra = {} if weights is FP32 else _EXTRA_OF_UPDATE.get(self.update, {})
        return {"exp_avg": self.moments, "exp_avg_sq": self.moments, **extra}

    def kernel_settings(self, values: Hyperparameters, **addresses: int) -> _native.AdamSettings:
        """An address, such as `lr_address`, is that of a float64 which the kernel reads in place of the number."""
        update = _native.WeightUpdate.__members__[self.update]
        return _native.AdamSettings(*values, update, self.moments.code, **addresses)
