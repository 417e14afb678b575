"""Norms, softmax and cross-entropy with autograd. Under torch.autocast they return float32.

Under torch.func's transforms and forward-mode differentiation, PyTorch's own operators compute them in float32.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

import mixprec as mxp

from ._checks import check_class_indices, check_dtypes, check_places
from ._dispatch import custom_op
from ._transforms import autocast_dtype, is_forward_mode, is_func_transform, refuse_tangents

_SOFTMAXES = {False: (mxp.softmax, mxp.softmax_backward), True: (mxp.log_softmax, mxp.log_softmax_backward)}


def _output_dtype(function: str, x: torch.Tensor) -> torch.dtype:
    check_dtypes(function, input=x)
    return x.dtype if autocast_dtype(x) is None else torch.float32


def _is_transformed() -> bool:
    return is_forward_mode() or is_func_transform()


def _number(value: Any) -> Any:
    """PyTorch's functions take a tensor of one element for a number."""
    return value.item() if isinstance(value, torch.Tensor) else value


def _like(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@custom_op("softmax_backward", lambda dy, y, dim, log, dtype: _like(y, dtype))
def _softmax_backward(dy: torch.Tensor, y: torch.Tensor, dim: int, log: bool, dtype: torch.dtype) -> torch.Tensor:
    refuse_tangents("log_softmax" if log else "softmax")
    return _SOFTMAXES[log][1](dy, y, dim, out_dtype=dtype)


def _save_softmax(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.options = *inputs[1:3], inputs[0].dtype


def _softmax_gradients(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _softmax_backward(dy, *ctx.saved_tensors, *ctx.options), None, None, None


@custom_op("softmax", lambda x, dim, log, dtype: _like(x, dtype), _save_softmax, _softmax_gradients)
def _softmax(x: torch.Tensor, dim: int, log: bool, dtype: torch.dtype) -> torch.Tensor:
    refuse_tangents("log_softmax" if log else "softmax")
    return _SOFTMAXES[log][0](x, dim, out_dtype=dtype)


def _checked_softmax(function: str, input: torch.Tensor, dim: int) -> torch.Tensor:
    check_places(function, input)
    if not input.dim():
        raise ValueError(f"{function}: input has shape (); pass a tensor with at least one axis")
    if not -input.dim() <= dim < input.dim():
        raise ValueError(f"{function}: dim is {dim}; pass an integer from {-input.dim()} to {input.dim() - 1}")
    log, dtype = function == "log_softmax", _output_dtype(function, input)
    if _is_transformed():
        return (F.log_softmax if log else F.softmax)(input.float(), dim).to(dtype)
    return _softmax(input, _number(dim), log, dtype)


def softmax(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """`mixprec.softmax`, with autograd."""
    return _checked_softmax("softmax", input, dim)


def log_softmax(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """`mixprec.log_softmax`, with autograd."""
    return _checked_softmax("log_softmax", input, dim)


@custom_op("cross_entropy_backward", lambda dloss, logits, *_: _like(logits, logits.dtype))
def _cross_entropy_backward(
    dloss: torch.Tensor, logits: torch.Tensor, targets: torch.Tensor, ignore_index: int, reduction: str
) -> torch.Tensor:
    refuse_tangents("cross_entropy")
    return mxp.cross_entropy_backward(dloss, logits, targets, ignore_index=ignore_index, reduction=reduction)


def _fake_cross_entropy(logits: torch.Tensor, targets: torch.Tensor, ignore_index: int, reduction: str) -> torch.Tensor:
    return logits.new_empty(targets.shape if reduction.lower() == "none" else (), dtype=torch.float32)


def _save_cross_entropy(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _cross_entropy_gradients(ctx: Any, dloss: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _cross_entropy_backward(dloss, *ctx.saved_tensors, *ctx.options), None, None, None


@custom_op("cross_entropy", _fake_cross_entropy, _save_cross_entropy, _cross_entropy_gradients)
def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor, ignore_index: int, reduction: str) -> torch.Tensor:
    refuse_tangents("cross_entropy")
    try:
        return mxp.cross_entropy(logits, targets, ignore_index=ignore_index, reduction=reduction)
    except ValueError as error:  # The core function checks the class indices, and has other names for the arguments.
        raise ValueError(str(error).replace(": targets ", ": target ").replace(": logits ", ": input ")) from None


def cross_entropy(
    input: torch.Tensor, target: torch.Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> torch.Tensor:
    """`mixprec.cross_entropy`, with autograd: a float32 loss, and only the logits saved for backward.

    The classes lie along axis 1, as in PyTorch, and the targets are their indices.
    """
    check_places("cross_entropy", input, target=target)
    check_dtypes("cross_entropy", input=input)
    check_class_indices("cross_entropy", target)
    logits = input.movedim(1, -1) if input.dim() > 2 else input
    if logits.shape[:-1] != target.shape:
        raise ValueError(
            f"cross_entropy: input has shape {tuple(input.shape)} and target has {tuple(target.shape)}; pass the "
            "classes along axis 1, such as input.flatten(0, -2) with target.flatten()"
        )
    if _is_transformed():
        return F.cross_entropy(input.float(), target.long(), ignore_index=ignore_index, reduction=reduction)
    return _cross_entropy(logits, target, _number(ignore_index), reduction)


def _fake_norm_backward(
    dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor | None, eps: float, centered: bool
) -> list[torch.Tensor]:
    return [_like(x, x.dtype), *(x.new_empty(x.shape[-1], dtype=torch.float32) for _ in range(1 + centered))]


@custom_op("norm_backward", _fake_norm_backward)
def _norm_backward(
    dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor | None, eps: float, centered: bool
) -> list[torch.Tensor]:
    refuse_tangents("layer_norm" if centered else "rms_norm")
    return list(mxp.layer_norm_backward(dy, x, weight, eps) if centered else mxp.rms_norm_backward(dy, x, weight, eps))


def _save_norm(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options, ctx.axes = inputs[3:5], inputs[6]


def _norm_gradients(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """The gradients of the weight and the bias are float32, and autograd rounds them to their parameters' dtypes."""
    x, weight = ctx.saved_tensors
    dx, *sums = _norm_backward(dy.flatten(-ctx.axes), x.flatten(-ctx.axes), weight, *ctx.options)
    gradients = [dx if ctx.axes == 1 else dx.view(x.shape), *sums]
    return tuple(gradients[i] if is_needed else None for i, is_needed in enumerate(ctx.needs_input_grad))


@custom_op("norm", lambda x, weight, bias, eps, centered, dtype, axes=1: _like(x, dtype), _save_norm, _norm_gradients)
def _norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
    axes: int = 1,
) -> torch.Tensor:
    """Layer norm if `centered`, or else RMS norm, over the last `axes` of `x`."""
    refuse_tangents("layer_norm" if centered else "rms_norm")
    if centered:
        y = mxp.layer_norm(x.flatten(-axes), weight, bias, eps, out_dtype=dtype)
    else:
        y = mxp.rms_norm(x.flatten(-axes), weight, eps, out_dtype=dtype)
    # If the result were a view, an operation in place on it would drop its hooks.
    return y if axes == 1 else torch.ops.aten._unsafe_view.default(y, x.shape)


def _normalize(
    function: str,
    x: torch.Tensor,
    shape: Sequence[int],
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    if not isinstance(shape, Sequence):
        raise TypeError(f"{function}: normalized_shape is {shape!r}; pass a tuple, such as input.shape[-1:]")
    check_places(function, x, weight=weight, bias=bias)
    dtype, axes = _output_dtype(function, x), len(shape)
    if not axes or x.shape[-axes:] != tuple(shape):
        raise ValueError(f"{function}: input has shape {tuple(x.shape)}; pass one that ends with {tuple(shape)}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.shape != tuple(shape):
            raise ValueError(f"{function}: {name} has shape {tuple(tensor.shape)}; pass one of shape {tuple(shape)}")
    weight, bias = (None if tensor is None else tensor.flatten() for tensor in (weight, bias))
    if _is_transformed():
        rows, factors = x.flatten(-axes).float(), None if weight is None else weight.float()
        y = getattr(F, function)(rows, rows.shape[-1:], factors, eps=eps)
        return (y if bias is None else y + bias).to(dtype).view(x.shape)
    return _norm(x, weight, bias, _number(eps), function == "layer_norm", dtype, axes)


def layer_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    """`mixprec.layer_norm`, with autograd and PyTorch's arguments."""
    return _normalize("layer_norm", input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: torch.Tensor, normalized_shape: Sequence[int], weight: torch.Tensor | None = None, eps: float | None = None
) -> torch.Tensor:
    """`mixprec.rms_norm`, with autograd and PyTorch's arguments. By default `eps` is float32's, as there."""
    return _normalize("rms_norm", input, normalized_shape, weight, None, 2.0**-23 if eps is None else eps)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` in float32, whatever dtypes the input and the parameters have."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` in float32, whatever dtypes the input and the weight have."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
