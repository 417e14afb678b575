"""The fp32 ops, on either kind of machine: ours, PyTorch's, and their definitions in float64."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import mixprec as mxp

from ..harness import COPY, TORCH, Backend, Candidate, Case, Check, Shape
from ..harness.accuracy import bits, require_close, rows_of, sample

ELEMENTWISE = ("exp", "log", "pow")
GROUPS = 32
SAMPLED_ELEMENTS = 1 << 18


@dataclass
class Fp32Op:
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
        """The bytes of the arrays that are as large as x, each counted once."""
        inputs = 1 + (self.kind == "mse_loss" or (self.is_backward and self.kind != "cross_entropy"))
        return (inputs + (not self.is_loss)) * math.prod(self.shape) * mxp.finfo(self.fmt).bits // 8

    def sets(self, backend: Backend) -> list[dict[str, Any]]:
        """The sets of input arrays. The one named `other` is dy, or the squared error's target."""
        x, channels = backend.drawn(self.shape, 0, self.fmt), self.shape[1]
        if self.is_backward and "softmax" in self.kind:
            x = getattr(mxp, self.kind)(x)
        elif self.kind in ("log", "pow"):
            x = mxp.exp(x)
        arrays = {
            "x": x,
            "other": backend.drawn(self.shape, 1, self.fmt),
            "weight": backend.drawn((channels,), 2, self.fmt),
            "bias": backend.drawn((channels,), 3, self.fmt),
            "targets": backend.own(np.random.default_rng(4).integers(0, channels, self.shape[0], np.int64)),
        }
        return backend.sets(self.nbytes, lambda: {name: array.copy() for name, array in arrays.items()})

    def ours(self, arrays: dict[str, Any]) -> Callable[..., Any]:
        """mixprec's call, which takes `out=` and returns the first result."""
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
        """PyTorch's call. A backward pass has its forward pass done beforehand, and may use what that saved."""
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

    def _exact(self, x: Any, other: Any, weight: Any, bias: Any, is_target: Any) -> Any:
        """The first result for some whole rows or groups, from float64 arrays of NumPy or CuPy."""

        def mean(values: Any) -> Any:
            return values.mean(-1, keepdims=True)

        def softmax() -> Any:
            return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

        if self.kind.endswith("norm"):
            centred = self.kind != "rms_norm"
            shifted, dy = x - centred * mean(x), other * weight
            scale = (mean(shifted**2) + (1e-5 if centred else 1e-6)) ** -0.5
            y = shifted * scale
            return (
                (dy - centred * mean(dy) - y * mean(dy * y)) * scale
                if self.is_backward
                else y * weight + centred * bias
            )
        definitions: dict[str, Callable[[], Any]] = {
            "softmax": softmax,
            "softmax_backward": lambda: x * (other - (x * other).sum(-1, keepdims=True)),
            "log_softmax": lambda: np.log(softmax()),
            "log_softmax_backward": lambda: other - np.exp(x) * other.sum(-1, keepdims=True),
            "cross_entropy": lambda: -(np.log(softmax()) * is_target).sum() / self.shape[0],
            "cross_entropy_backward": lambda: (softmax() - is_target) / self.shape[0],
            "mse_loss": lambda: ((x - other) ** 2).mean(),
            "mse_loss_backward": lambda: 2 * (x - other) / math.prod(self.shape),
            "exp": lambda: np.exp(x),
            "log": lambda: np.log(x),
            "pow": lambda: x**1.7,
        }
        return definitions[self.name]()

    def checker(self, backend: Backend, arrays: dict[str, Any]) -> Check:
        """The check of a result.

        A loss needs every row, so it is computed on their device. Other results are sampled.
        """
        x, other, weight, bias, targets = arrays.values()
        if self.is_loss:
            is_target = targets[:, None] == backend.own(np.arange(self.shape[1]))
            loss = np.asarray(float(self._exact(x.astype(np.float64), other.astype(np.float64), 0, 0, is_target)))
            return lambda result: require_close(mxp.to_host(result), loss, 0.02)
        groups = GROUPS if self.kind == "group_norm" else 1
        lines = (self.shape[0] * groups, math.prod(self.shape[1:]) // groups)
        rows = sample(lines[0], SAMPLED_ELEMENTS // lines[1])
        factors = (rows_of(each.reshape(groups, -1), rows % groups) for each in (weight, bias))
        weight, bias = (np.repeat(each, math.prod(self.shape[2:]), -1) for each in factors)
        is_target = mxp.to_host(targets[rows // groups])[:, None] == np.arange(lines[1])
        expected = self._exact(
            rows_of(x.reshape(lines), rows), rows_of(other.reshape(lines), rows), weight, bias, is_target
        )
        return lambda result: require_close(
            rows_of(backend.own(result).reshape(lines), rows).ravel(), expected.ravel(), 0.02
        )

    def case(self, backend: Backend, allocates: bool) -> Case:
        """If mixprec `allocates` its results, it is given tensors, because NumPy's huge pages would favour it."""
        sets = self.sets(backend)
        check = self.checker(backend, sets[0])

        def ours(arrays: dict[str, Any]) -> Callable[[], Any]:
            if allocates:
                return self.ours(backend.tensors(arrays))
            work = self.ours(arrays)
            out = work()
            bits(out).fill(0)
            return partial(work, out=out)

        baselines: dict[str, Callable[[], Candidate]] = {
            TORCH: lambda: Candidate([self.pytorchs(backend.tensors(each)) for each in sets], check, "torch")
        }
        if not allocates:
            baselines[COPY] = partial(backend.copy, math.prod(self.shape), self.nbytes)
        return Case(Candidate(list(map(ours, sets)), check), baselines, nbytes=self.nbytes)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def both_ways(kind: str, shape: Shape, fmt: str = "bf16") -> Iterator[Fp32Op]:
    return (Fp32Op(name, shape, fmt) for name in (kind, f"{kind}_backward"))


def every_fp32_op(matrix: Shape, images: Shape) -> Iterator[Fp32Op]:
    for kind in ("softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm", "cross_entropy", "mse_loss"):
        yield from both_ways(kind, images if kind == "group_norm" else matrix)
    yield from (Fp32Op(name, matrix) for name in ELEMENTWISE)
