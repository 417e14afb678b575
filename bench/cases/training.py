"""Sums, the optimiser and the passes over gradients, on either kind of machine."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import mixprec as mxp

from ..harness import COPY, TORCH, TORCH_BF16, Backend, Candidate, Case, Check, Shape
from ..harness.accuracy import require_close

LOSS_SCALE, LEARNING_RATE, TENSORS = 1024.0, 0.1, 16


def _close_to(backend: Backend, expected: Any, tolerance: float) -> Check:
    return lambda result: require_close(backend.own(result).reshape(-1), expected.reshape(-1), tolerance)


def long_sum(backend: Backend, shape: Shape, source: str, name: str, axis: int | None) -> Case:
    x = mxp.cast(abs(backend.normal(shape, 0)), source)
    wide = x.astype(np.float64)
    expected = backend.own(np.sqrt((wide * wide).sum(axis)) if name == "norm" else getattr(wide, name)(axis))
    nbytes = x.nbytes + 4 * expected.size
    sets = backend.sets(nbytes, lambda: (x.copy(), np.zeros_like(expected, np.float32)))

    def pytorchs(narrow: bool) -> Candidate:
        tensors = [(backend.tensors(x).view(-1 if axis is None else shape), backend.tensors(out)) for x, out in sets]
        import torch

        function = torch.linalg.vector_norm if name == "norm" else getattr(torch, name)
        dtype = torch.bfloat16 if narrow else torch.float32
        runs = [
            partial(function, x, dim=axis or 0, dtype=dtype, out=torch.zeros_like(out, dtype=dtype))
            for x, out in tensors
        ]
        # PyTorch's long sums are less accurate, which the reported error shows.
        return Candidate([*runs], _close_to(backend, expected, 0.01), "torch")

    baselines: dict[str, Callable[[], Candidate]] = {
        COPY: partial(backend.copy, x.size, nbytes),
        TORCH: partial(pytorchs, False),
    }
    if (name, source) == ("sum", "bf16"):
        baselines[TORCH_BF16] = partial(pytorchs, True)
    runs = [partial(getattr(mxp, name), x, axis, out=out) for x, out in sets]
    return Case(Candidate([*runs], _close_to(backend, expected, 1e-4)), baselines, nbytes=nbytes)


def _stacked(backend: Backend, size: int, seed: int, fmt: str = "bf16") -> Any:
    """A matrix whose rows serve as a list of tensors."""
    return backend.drawn((TENSORS, size // TENSORS), seed, fmt)


def _then(work: Callable[[], object], result: Any) -> Callable[[], Any]:
    return lambda: (work(), result)[1]


def _pytorch_step(weights: Any, grads: Any) -> Callable[[], Any]:
    """bf16 weights with float32 masters, by the kernels behind GradScaler, clip_grad_norm_ and the fused AdamW."""
    import torch

    low, low_grads = list(weights), list(grads)
    masters = [weight.float() for weight in low]
    wide_grads = [torch.zeros_like(master) for master in masters]
    for master, grad in zip(masters, wide_grads, strict=True):
        master.grad = grad
    optimizer = torch.optim.AdamW(masters, LEARNING_RATE, fused=True, capturable=weights.is_cuda)
    found, unscale = masters[0].new_zeros(()), masters[0].new_full((), 1 / LOSS_SCALE)

    def step() -> Any:
        torch._foreach_copy_(wide_grads, low_grads)
        torch._amp_foreach_non_finite_check_and_unscale_(wide_grads, found, unscale)
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(low, masters)
        return weights

    return step


def after_first_step(weights: Any, grads: Any) -> Any:
    """AdamW's first step decays the weights, and moves each by the learning rate against its gradient's sign."""
    return weights.astype(np.float64) * (1 - 0.01 * LEARNING_RATE) - LEARNING_RATE * np.sign(grads.astype(np.float64))


def adamw(backend: Backend, size: int, update: str, moments: str) -> Case:
    # For each element, a step reads the gradient twice, and moves the moments, weight and master both ways.
    nbytes = size * (4 + (16 if moments == "fp32" else 8) + {"master": 12, "kahan": 8}.get(update, 4))
    weights, grads = _stacked(backend, size, 1), _stacked(backend, size, 2)
    expected = after_first_step(weights, grads)

    def ours() -> Callable[[], Any]:
        changed = weights.copy()
        optimizer = mxp.AdamW(list(changed), LEARNING_RATE, update=update, moments=moments, max_grad_norm=1.0)
        return _then(partial(optimizer.step, list(grads.copy()), mxp.LossScaler(LOSS_SCALE)), changed)

    def pytorchs() -> Callable[[], Any]:
        return _pytorch_step(backend.tensors(weights.copy()), backend.tensors(grads.copy()))

    check = _close_to(backend, expected, 0.01)
    baselines: dict[str, Callable[[], Candidate]] = {COPY: partial(backend.copy, size, nbytes)}
    if update == "master":
        baselines[TORCH] = lambda: Candidate(backend.sets(nbytes, pytorchs), check, "torch")
    return Case(Candidate(backend.sets(nbytes, ours), check), baselines, nbytes=nbytes)


def accumulate(backend: Backend, size: int) -> Case:
    totals, grads = _stacked(backend, size, 1, "fp32"), _stacked(backend, size, 2)

    def ours() -> Callable[[], Any]:
        changed = totals.copy()
        return _then(partial(mxp.accumulate, list(changed), list(grads.copy())), changed)

    check = _close_to(backend, totals + grads.astype(np.float64), 1e-7)
    return Case(
        Candidate(backend.sets(10 * size, ours), check),
        {COPY: partial(backend.copy, size, 10 * size)},
        nbytes=10 * size,
    )


def accumulate_stochastically(backend: Backend, size: int) -> Case:
    totals, grads = _stacked(backend, size, 1), _stacked(backend, size, 2)

    def ours() -> Callable[[], Any]:
        changed = totals.copy()
        return _then(partial(mxp.accumulate, list(changed), list(grads.copy()), rounding="stochastic"), changed)

    check = _close_to(backend, totals.astype(np.float64) + grads.astype(np.float64), 0.008)
    candidate = Candidate(backend.sets(6 * size, ours), check)
    return Case(candidate, {COPY: partial(backend.copy, size, 6 * size)}, nbytes=6 * size)


def clip(backend: Backend, size: int) -> Case:
    """The limit lies below the term that guards the division, so that every call scales."""
    grads, limit = _stacked(backend, size, 2), 1e-7
    wide = grads.astype(np.float64)

    def ours() -> Callable[[], Any]:
        changed = grads.copy()
        return _then(partial(mxp.clip_grad_norm, list(changed), limit), changed)

    check = _close_to(backend, wide * (limit / math.sqrt(float((wide * wide).sum()))), 0.004)
    return Case(
        Candidate(backend.sets(6 * size, ours), check), {COPY: partial(backend.copy, size, 6 * size)}, nbytes=6 * size
    )
