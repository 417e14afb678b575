"""What AdamW keeps for one parameter, and the pass that updates them all."""

import math
import struct
from typing import Any, NamedTuple

from .. import _native
from .._core.arguments import choice, number
from .._core.arrays import NumPyDType, View
from .._core.formats import BF16, FP32, DType, named_type
from .grad_stats import Survey
from .multi_tensor import Table

# The rest of Parameter in csrc/numerics/adamw.hpp, and its Update enum.
PARAMETER = struct.Struct("QQQQdddddQQQiiq")
UPDATES = {"nearest": 0, "master": 1, "stochastic": 2, "kahan": 3}
# Each has four subsequences of noise.
MOST_PARAMETERS = 1 << 22

_EXTRAS = {"master": ("master", FP32.dtype), "kahan": ("remainder", BF16.dtype)}


class Hyperparameters(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    # Each that is not 0 is the address of a float64 on the parameter's device, which replaces the number above.
    lr_address: int = 0
    beta1_address: int = 0
    beta2_address: int = 0


def checked_lr(function: str, lr: object) -> float:
    """A schedule that decays to zero can end a rounding error below it. The kernels allow the same."""
    return 0.0 if isinstance(lr, float) and -1e-12 < lr < 0 else number(function, "lr", lr, 0)


def hyperparameters(function: str, lr: object, betas: Any, eps: object, weight_decay: object) -> Hyperparameters:
    if not (isinstance(betas, tuple | list) and len(betas) == 2):
        raise TypeError(f"{function}: betas is {betas!r}; pass two numbers, such as (0.9, 0.999)")
    return Hyperparameters(
        checked_lr(function, lr),
        number(function, "betas[0]", betas[0], 0, 1, "[)"),
        number(function, "betas[1]", betas[1], 0, 1, "[)"),
        # With 0, a gradient of 0 would make its weight NaN.
        number(function, "eps", eps, FP32.format.smallest_subnormal),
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
        name = choice(function, "update", update, {name: name for name in UPDATES})
        return Storage(name, named_type(function, "moments", moments, (FP32, BF16)))

    def arrays(self, weights: DType) -> dict[str, NumPyDType]:
        """What is kept beside weights of a type, each with their shape."""
        extra = [_EXTRAS[self.update]] if weights is not FP32 and self.update in _EXTRAS else []
        return {"exp_avg": self.moments.dtype, "exp_avg_sq": self.moments.dtype, **dict(extra)}

    def record(self, weights: DType, arrays: list[int], steps: int, values: Hyperparameters, place: int) -> bytes:
        """`arrays` has the address of each, in the order above."""
        first, second, *extra = arrays
        update = UPDATES["nearest" if weights is FP32 else self.update]
        return PARAMETER.pack(sum(extra), first, second, steps, *values, update, self.moments.code, place)


def update_parameters(table: Table, survey: Survey, seed: int, stores_gradients: bool = False) -> None:
    """With `stores_gradients`, a step that is not skipped leaves them unscaled."""
    call = table.call
    coefficients: View = call.scratch((len(table), _native.RECORD_BYTES["AdamCoefficients"]))
    _native.adamw(call.stream, table.native(), survey.memory.pointer, seed, stores_gradients, coefficients.pointer)
    table.deliver(stores_gradients)
