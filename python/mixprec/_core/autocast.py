"""Which precision each operation takes when the caller names none."""

import threading
from collections.abc import Mapping
from contextlib import ContextDecorator
from types import MappingProxyType

from .. import _native
from .arguments import flag
from .formats import FP32, HALVES, TF32, DType, FormatLike, named_type

_PRODUCTS = ("matmul", "grouped_matmul", "conv2d", "conv2d_backward")
_ROWWISE = ("softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm", "cross_entropy", "mse_loss")
_WIDE_RANGED = ("exp", "log", "pow", "sum", "mean", "cumsum", "norm")

#: What each operation gives under `autocast`: ``"low"`` is the autocast format. The rest ignore it.
AUTOCAST_POLICY: Mapping[str, str] = MappingProxyType(
    dict.fromkeys(_PRODUCTS, "low") | dict.fromkeys(_ROWWISE + _WIDE_RANGED, "fp32")
)


class _Regions(threading.local):
    def __init__(self) -> None:
        self.types: list[DType | None] = [None]


regions = _Regions()
_open_regions: list[None] = []  # One item for each, in all threads. With none, an operator need not ask.


class autocast(ContextDecorator):
    """A region, or a decorated function, in which mixprec's operations follow `AUTOCAST_POLICY`.

    Products round their plain operands to `fmt` and return it; softmax, norms, losses, sums, `exp`, `log` and
    `pow` return float32. ``compute=``, ``out_dtype=`` and ``out=`` still win. Regions nest, and hold for the
    current thread only.

    Args:
        fmt: ``"bf16"``, ``"fp16"`` or ``"tf32"``. None switches an enclosing region off.
        enabled: False does that too.
    """

    def __init__(self, fmt: FormatLike | None = "bf16", *, enabled: bool = True) -> None:
        named = None if fmt is None else named_type("autocast", "fmt", fmt, (*HALVES, TF32))
        self._type = named if flag("autocast", "enabled", enabled) else None

    def __enter__(self) -> None:
        _open_regions.append(None)
        regions.types.append(self._type)

    def __exit__(self, *exception: object) -> None:
        regions.types.pop()
        _open_regions.pop()


def _autocast_type(function: str) -> _native.DType | None:
    """The type that the current region gives an operation, if any."""
    low = regions.types[-1]
    if low is None or function not in AUTOCAST_POLICY:
        return None
    return (low if AUTOCAST_POLICY[function] == "low" else FP32).code


_native.connect(autocast_type=_autocast_type, open_regions=_open_regions)
