"""An output head and its cross-entropy, in chunks of tokens, so that the logits are never held whole.

A reduced loss has gradients that the backward pass only multiplies by one number. They are therefore formed in the
forward pass, while each chunk's logits are at hand, and no GEMM is repeated.
"""

import math
from numbers import Integral
from typing import Any

import torch

import mixprec as mxp

from .._core.arguments import type_name
from .._core.blocks import ceil_div, round_up
from ._checks import check_class_indices, check_dtypes, check_places
from ._dispatch import custom_op
from ._passes import gradient_dtype
from ._transforms import autocast_dtype, refuse_tangents, refuse_transforms

_FUNCTION = "linear_cross_entropy"
# The logits' gradients lie in [-1, 1] until the loss scale is known. This factor keeps the small ones in fp16's range.
_FP16_SCALE = 2.0**14
# The CPU forms a whole product before it adds it to a total, so the weight's gradient goes in bands of so many rows.
_CPU_BAND = 2048


def _rows_per_chunk(rows: int, features: int) -> int:
    """Each chunk reads and writes the weight's whole gradient, so its logits may be about as large as the weight."""
    most = min(max(features // 128 * 128, 512), 2048)
    return round_up(ceil_div(rows, ceil_div(rows, most)), 128)


def _multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, accumulate: bool = False) -> None:
    if a.dtype == torch.float32:  # It follows PyTorch's setting for tf32, as the unfused head does.
        out.addmm_(a, b, beta=int(accumulate))
        return
    step = _CPU_BAND if a.is_cpu else len(a)
    for band, sums in zip(a.split(step), out.split(step), strict=True):
        mxp.matmul(band, b, out=sums, accumulate=accumulate, compute=a.dtype)


def _check_classes(target: torch.Tensor, classes: int, ignore_index: int) -> None:
    """Targets on a GPU cannot be checked without waiting, and a bad one gives NaN there."""
    if target.is_cpu and len(bad := target[((target < 0) | (target >= classes)) & (target != ignore_index)]):
        raise ValueError(
            f"{_FUNCTION}: target holds {int(bad[0])}; pass classes from 0 to {classes - 1}, or ignore_index, which is "
            f"{ignore_index}"
        )


def _empty_results(
    x: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    dlosses: torch.Tensor,
    ignore_index: int,
    wants_dx: bool,
    wants_dw: bool,
) -> list[torch.Tensor]:
    shapes = target.shape, x.shape if wants_dx else (0,), weight.shape if wants_dw else (0,)
    return [x.new_empty(shape, dtype=torch.float32) for shape in shapes]


@custom_op("linear_cross_entropy", _empty_results)
def _losses_and_gradients(
    x: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    dlosses: torch.Tensor,
    ignore_index: int,
    wants_dx: bool,
    wants_dw: bool,
) -> list[torch.Tensor]:
    """Each row's loss, and the gradients of `x` and `weight` that `dlosses` gives, all in float32."""
    refuse_tangents(_FUNCTION)
    _check_classes(target, len(weight), ignore_index)
    losses, dx, dw = _empty_results(x, weight, target, dlosses, ignore_index, wants_dx, wants_dw)
    if not len(x):
        return [losses, dx, dw.zero_()]
    step = _rows_per_chunk(*x.shape)
    # The CPU's 16-bit kernels read the summed axis contiguously, and would transpose the weight for every chunk.
    transposes = wants_dx and x.is_cpu and x.dtype != torch.float32
    buffer = x.new_empty(min(step, len(x)) + transposes * x.shape[1], len(weight))
    by_class = buffer[-x.shape[1] :].copy_(weight.T).T if transposes else weight
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        inputs, labels = x[rows], target[rows]
        logits = buffer[: len(inputs)]
        _multiply(inputs, weight.T, logits)
        mxp.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none", out=losses[rows])
        if wants_dx or wants_dw:
            mxp.cross_entropy_backward(
                dlosses[rows], logits, labels, ignore_index=ignore_index, reduction="none", out=logits
            )
        if wants_dx:
            _multiply(logits, by_class, dx[rows])
        if wants_dw:
            _multiply(logits.T, inputs, dw, accumulate=start > 0)
    return [losses, dx, dw]


@custom_op("scaled", lambda x, factor, dtype: torch.empty_like(x, dtype=dtype))
def _scaled(x: torch.Tensor, factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """``x * factor``, rounded once. On the CPU PyTorch first forms the float32 product, so `x` goes in pieces."""
    result = torch.empty_like(x, dtype=dtype)
    pieces = 16 if x.is_cpu else 1
    for source, target in zip(x.chunk(pieces), result.chunk(pieces), strict=True):
        torch.mul(source, factor, out=target)
    return result


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        target: torch.Tensor,
        options: tuple[int, str, torch.dtype, bool, bool],
    ) -> torch.Tensor:
        ignore_index, reduction, dtype, *needs = options
        ctx.options = ignore_index, reduction, dtype, needs, (x.dtype, gradient_dtype(weight))
        scale = _FP16_SCALE if dtype == torch.float16 else 1.0
        dlosses = x.new_full(target.shape, scale, dtype=torch.float32)
        wants = [False, False] if reduction == "none" else needs
        losses, dx, dw = _losses_and_gradients(x.to(dtype), weight.to(dtype), target, dlosses, ignore_index, *wants)
        if reduction == "none":
            ctx.save_for_backward(x, weight, target)
            return losses
        count = (target != ignore_index).sum() if reduction == "mean" else losses.new_ones(())
        ctx.save_for_backward(dx, dw, count.clamp(min=1) * scale)  # With no targets the gradients are zero.
        return losses.sum() / count

    @staticmethod
    def backward(ctx: Any, dloss: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{_FUNCTION}: create_graph=True needs a second derivative; use the unfused loss")
        ignore_index, reduction, dtype, needs, dtypes = ctx.options
        if reduction == "none":
            x, weight, target = ctx.saved_tensors
            _, *sums = _losses_and_gradients(x.to(dtype), weight.to(dtype), target, dloss, ignore_index, *needs)
            dx, dw = (sums[i].to(dtypes[i]) if needs[i] else None for i in range(2))
        else:
            *sums, divisor = ctx.saved_tensors
            dx, dw = (_scaled(sums[i], dloss / divisor, dtypes[i]) if needs[i] else None for i in range(2))
        return dx, dw, None, None


def linear_cross_entropy(
    input: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> torch.Tensor:
    """``cross_entropy(input @ weight.T, target)``, as a float32 loss, with the logits of few tokens held at a time.

    The logits have the input's dtype, or autocast's. Both gradients are summed in float32 and rounded once.

    Args:
        input: Hidden states, of shape ``(..., features)``.
        weight: The output head's, of shape ``(classes, features)``.
        target: Class indices, of shape ``(...)``. For a language model, shift them first.
        ignore_index: A token with this target has loss 0 and does not count toward the mean.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. With the last, the backward pass computes the logits again.
    """
    for name, tensor in (("input", input), ("weight", weight), ("target", target)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{_FUNCTION}: {name} has type {type_name(tensor)}; pass a tensor")
        if hasattr(tensor, "device_mesh"):
            raise TypeError(f"{_FUNCTION}: {name} is a sharded DTensor; pass {name}.full_tensor()")
    refuse_transforms(_FUNCTION, "use the unfused loss", input, weight)
    check_places(_FUNCTION, input, weight=weight, target=target)
    check_dtypes(_FUNCTION, input=input, weight=weight)
    check_class_indices(_FUNCTION, target)
    if weight.ndim != 2 or 0 in weight.shape or input.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"{_FUNCTION}: input has shape {tuple(input.shape)} and weight has {tuple(weight.shape)}; pass "
            "(..., features) and (classes, features)"
        )
    if target.shape != input.shape[:-1]:
        raise ValueError(f"{_FUNCTION}: target has shape {tuple(target.shape)}; pass {tuple(input.shape[:-1])}")
    if not isinstance(ignore_index, Integral):
        raise TypeError(f"{_FUNCTION}: ignore_index is {ignore_index!r}; pass an integer")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{_FUNCTION}: reduction is {reduction!r}; pass 'mean', 'sum' or 'none'")

    records, tokens = torch.is_grad_enabled(), math.prod(target.shape)
    needs = records and input.requires_grad, records and weight.requires_grad
    options = int(ignore_index), reduction, autocast_dtype(input) or input.dtype, *needs
    loss = _LinearCrossEntropy.apply(input.reshape(tokens, weight.shape[1]), weight, target.reshape(tokens), options)
    return loss.view(target.shape) if reduction == "none" else loss
