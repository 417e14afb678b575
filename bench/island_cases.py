"""The islands as both kinds of benchmark call them: ours, PyTorch's, and the check that both must pass."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import mixprec as mxp
from harness import normal, require_close

GROUPS = 32
Shape = tuple[int, ...]


@dataclass
class Island:
    name: str
    shape: Shape
    fmt: str = "bf16"

    @property
    def title(self) -> str:
        return f"{self.name} {self.fmt} {'x'.join(map(str, self.shape))}"

    @property
    def kind(self) -> str:
        return self.name.removesuffix("_backward")

    @property
    def is_backward(self) -> bool:
        return self.kind != self.name

    @property
    def is_loss(self) -> bool:
        return self.name in ("cross_entropy", "mse_loss")

    @property
    def nbytes(self) -> int:
        """Of the arrays as large as x, each moved once."""
        inputs = 1 + (self.kind == "mse_loss" or (self.is_backward and self.kind != "cross_entropy"))
        return (inputs + (not self.is_loss)) * math.prod(self.shape) * mxp.finfo(self.fmt).bits // 8

    def inputs(self, make: Callable[[Shape, int], Any] = normal) -> dict[str, Any]:
        """On the host. `other` is dy, or the squared error's target."""
        x, channels = mxp.cast(make(self.shape, 0), self.fmt), self.shape[1]
        if self.is_backward and "softmax" in self.kind:
            x = getattr(mxp, self.kind)(x)
        elif self.kind in ("log", "pow"):
            x = mxp.exp(x)
        return {
            "x": x,
            "other": mxp.cast(make(self.shape, 1), self.fmt),
            "weight": mxp.cast(normal((channels,), 2), self.fmt),
            "bias": mxp.cast(normal((channels,), 3), self.fmt),
            "targets": np.random.default_rng(4).integers(0, channels, self.shape[0]),
        }

    def ours(self, arrays: dict[str, Any]) -> Callable[..., Any]:
        """It takes `out=`, and returns the first result."""
        x, other, weight, bias, targets = arrays.values()
        arguments = {
            "layer_norm": (x, weight, bias),
            "rms_norm": (x, weight),
            "group_norm": (x, GROUPS, weight, bias),
            "cross_entropy": (x, targets),
            "mse_loss": (x, other),
            "pow": (x, 1.7),
        }.get(self.kind, (x,))
        if self.is_backward:
            first = 1.0 if self.kind in ("cross_entropy", "mse_loss") else other
            arguments = (first, *(each for each in arguments if each is not bias))
        function = getattr(mxp, self.name)
        return lambda **options: _first(function(*arguments, **options))

    def pytorchs(self, tensors: dict[str, Any]) -> Callable[[], Any]:
        """The same of PyTorch. A backward pass has its forward pass done beforehand, and may use what that saved."""
        import torch

        x, other, weight, bias, targets = tensors.values()
        functional = torch.nn.functional
        if self.is_backward and "softmax" in self.kind:
            return lambda: getattr(torch, f"_{self.name}_data")(other, x, -1, x.dtype)
        forward: Callable[[], Any] = {
            "softmax": lambda: x.softmax(-1),
            "log_softmax": lambda: x.log_softmax(-1),
            "layer_norm": lambda: functional.layer_norm(x, weight.shape, weight, bias),
            "rms_norm": lambda: functional.rms_norm(x, weight.shape, weight, 1e-6),
            "group_norm": lambda: functional.group_norm(x, GROUPS, weight, bias),
            "cross_entropy": lambda: functional.cross_entropy(x, targets),
            "mse_loss": lambda: functional.mse_loss(x, other),
            "exp": lambda: x.exp(),
            "log": lambda: x.log(),
            "pow": lambda: x.pow(1.7),
        }[self.kind]
        if not self.is_backward:
            return forward
        leaves = [x, weight, bias][: {"layer_norm": 3, "group_norm": 3, "rms_norm": 2}.get(self.kind, 1)]
        for leaf in leaves:
            leaf.requires_grad_()
        y = forward()
        return lambda: torch.autograd.grad(y, leaves, other if y.ndim else None, retain_graph=True)[0]

    def checker(self, arrays: dict[str, Any]) -> Callable[[Any], None]:
        """Compares a first result with the CPU's in float32, which the tests hold to float64."""
        expected = np.atleast_1d(self.ours(arrays)(out_dtype="fp32"))
        return lambda result: require_close(np.reshape(mxp.to_host(result), (1, -1)), expected.reshape(1, -1), 0.02)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def both_ways(kind: str, shape: Shape, fmt: str = "bf16") -> Iterator[Island]:
    return (Island(name, shape, fmt) for name in (kind, f"{kind}_backward"))


def every_island(matrix: Shape, images: Shape) -> Iterator[Island]:
    for kind in ("softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm", "cross_entropy", "mse_loss"):
        yield from both_ways(kind, images if kind == "group_norm" else matrix)
    yield from (Island(name, matrix) for name in ("exp", "log", "pow"))
