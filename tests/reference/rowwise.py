"""The fp32 ops by PyTorch in float64, each with the error that docs/guide/fp32-ops.md allows it."""

from typing import NamedTuple

import numpy as np
import pytest

from .rounding import FORMATS, gap, values

torch = pytest.importorskip("torch")
functional = torch.nn.functional

SPECS = {np.dtype(spec.dtype): spec for name, spec in FORMATS.items() if name != "tf32"}


class Expected(NamedTuple):
    exact: object
    scale: object  # The magnitude that float32's rounding errors are relative to.

    def check(self, actual):
        """Every element is within one ulp of its type, or 2^-19 of its scale, or 2^-125."""
        exact, scale = (each.detach().numpy() for each in self)
        assert actual.shape == exact.shape
        assert np.isfinite(exact).all()
        ulp = gap(exact, SPECS.get(actual.dtype, FORMATS["fp32"]))
        excess = np.abs(values(actual) - exact) / np.maximum(np.maximum(ulp, 2.0**-19 * scale), 2.0**-125)
        if not (excess <= 1).all():
            worst = np.unravel_index(np.argmax(excess), excess.shape)
            raise AssertionError(
                f"{actual[worst]} instead of {exact[worst]} at {worst}: {excess[worst]:.3g} times the bound"
            )


def tensor(x, otherwise=None):
    return torch.tensor(values(otherwise if x is None else x), requires_grad=True)


def probability_scale(x, axis):
    return x.softmax(axis) * (1 + (x.amax(axis, keepdim=True) - x).clamp(max=200) / 4)


def softmax(x, axis=-1):
    return Expected(tensor(x).softmax(axis), probability_scale(tensor(x), axis))


def log_softmax(x, axis=-1):
    y = tensor(x).log_softmax(axis)
    return Expected(y, 1 + y.abs())


def softmax_backward(dy, y, axis=-1):
    dy, y = tensor(dy), tensor(y)
    scale = y * (dy.abs() + (dy * y).abs().sum(axis, keepdim=True))
    return Expected(torch._softmax_backward_data(dy, y, axis, torch.float64), scale)


def log_softmax_backward(dy, y, axis=-1):
    dy, y = tensor(dy), tensor(y)
    scale = dy.abs() + y.exp() * dy.abs().sum(axis, keepdim=True)
    return Expected(torch._log_softmax_backward_data(dy, y, axis, torch.float64), scale)


def norm(kind, dy, x, weight=None, bias=None, eps=1e-5, groups=1):
    """y, dx, dweight and dbias, for the kind "layer", "rms" or "group"."""
    axis = 1 if kind == "group" else x.ndim - 1
    channels, others = x.shape[axis], [i for i in range(x.ndim) if i != axis]
    dy, x, weight, bias = tensor(dy), tensor(x), tensor(weight, np.ones(channels)), tensor(bias, np.zeros(channels))
    rows = x.reshape(len(x) * groups, -1) if kind == "group" else x.reshape(-1, channels)
    centered = rows if kind == "rms" else rows - rows.mean(1, keepdim=True)
    slope = (centered.square().mean(1, keepdim=True) + eps).rsqrt()
    if kind == "group":
        y = torch.group_norm(x, groups, weight, bias, eps)
    elif kind == "layer":
        y = functional.layer_norm(x, (channels,), weight, bias, eps)
    else:
        y = functional.rms_norm(x, (channels,), weight, eps) + bias
    gradients = torch.autograd.grad(y, (x, weight, bias), dy)

    size = 1 + (centered * slope).abs().reshape(x.shape)
    weight, bias = (each.abs().reshape(-1, *[1] * (x.ndim - 1 - axis)) for each in (weight, bias))
    pull = (slope * (dy.abs() * weight).reshape(rows.shape).amax(1, keepdim=True)).expand(rows.shape).reshape(x.shape)
    sums = [each.sum(others) if others else each for each in (dy.abs() * size, dy.abs())]
    return list(map(Expected, (y, *gradients), (weight * size + bias, pull * size, *sums)))


def cross_entropy(dloss, logits, targets, ignore_index=-100, reduction="mean"):
    """The loss and its gradient."""
    x, targets = tensor(logits), torch.tensor(np.int64(targets))
    rows, counted = x.reshape(-1, x.shape[-1]), targets != ignore_index
    loss = functional.cross_entropy(rows, targets.reshape(-1), ignore_index=ignore_index, reduction=reduction)
    loss = loss.reshape(targets.shape) if reduction == "none" else loss
    (gradient,) = torch.autograd.grad(loss, x, tensor(dloss).expand(loss.shape))
    share = tensor(dloss).abs() * counted / (counted.sum() if reduction == "mean" else 1)
    scale = share[..., None] * (probability_scale(x, -1) + (torch.arange(x.shape[-1]) == targets[..., None]))
    return Expected(loss, loss + (counted.sum() if reduction == "sum" else 1)), Expected(gradient, scale)


def mse_loss(dloss, x, target, reduction="mean"):
    """The loss and its gradient."""
    x = tensor(x)
    loss = functional.mse_loss(x, tensor(target), reduction=reduction)
    (gradient,) = torch.autograd.grad(loss, x, tensor(dloss).expand(loss.shape))
    return Expected(loss, loss), Expected(gradient, gradient.abs())
