"""Sums and the optimiser on the CPU, beside the same work in PyTorch where it is installed."""

import importlib.util
import tracemalloc
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import mixprec as mxp
from harness import OURS, Case, Contender, Named, normal, require_close

SCALE, TENSORS = 1024.0, 16


def _sum(shape: tuple[int, int], name: str, axis: int | None) -> Case:
    x = mxp.cast(abs(normal(shape, 0)), "bf16")
    wide = x.astype(np.float64)
    expected = np.sqrt(np.sum(wide**2, axis)) if name == "norm" else getattr(np, name)(wide, axis)
    out = np.zeros(expected.shape, np.float32)

    def check(result: Any) -> None:
        require_close(np.atleast_1d(result), np.atleast_1d(expected), 1e-4)

    contenders = {OURS: Contender(lambda: getattr(mxp, name)(x, axis, out=out), lambda: check(out))}
    if importlib.util.find_spec("torch"):
        import torch

        tensor, result = mxp.asarray(x, like=torch.empty(0)), torch.zeros(expected.shape)
        function = torch.linalg.vector_norm if name == "norm" else getattr(torch, name)
        # Its one long norm is less accurate than the check allows, so that one is checked loosely.
        tolerance = 0.01 if name == "norm" else 1e-4
        contenders["torch"] = Contender(
            lambda: function(tensor, dim=(0, 1) if axis is None else axis, dtype=torch.float32, out=result),
            lambda: require_close(np.atleast_1d(result.numpy()), np.atleast_1d(expected), tolerance),
        )
        if name == "sum":
            narrow = result.bfloat16()
            contenders["torch to bf16"] = Contender(
                lambda: torch.sum(tensor, dim=axis, out=narrow),
                lambda: require_close(np.atleast_1d(narrow.float().numpy()), np.atleast_1d(expected), 0.004),
            )
    return Case(contenders, {"torch": 1.0}, nbytes=x.nbytes + out.nbytes)


def _pytorch_step(weights: Any, grads: Any) -> Contender:
    """bf16 weights with float32 masters, by PyTorch's multi-tensor and fused kernels."""
    import torch

    low, low_grads = (list(mxp.asarray(each, like=torch.empty(0))) for each in (weights.copy(), grads))
    masters = [weight.float() for weight in low]
    for master in masters:
        master.grad = torch.zeros_like(master)
    optimizer, scaler = torch.optim.AdamW(masters, 0.1, fused=True), torch.amp.GradScaler("cpu", SCALE)
    scaler.scale(torch.zeros(()))

    def step() -> None:
        torch._foreach_copy_([master.grad for master in masters], low_grads)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        torch._foreach_copy_(low, masters)

    expected = first_step(weights, grads)
    return Contender(step, lambda: require_close(torch.stack(low).float().numpy(), expected, 0.01))


def first_step(weights: Any, grads: Any) -> Any:
    """Adam's first step is the learning rate, against the gradient's sign."""
    return weights.astype(np.float32) - 0.1 * np.sign(grads.astype(np.float32))


def _adamw(size: int, update: str, moments: str) -> Case:
    weights, grads = (mxp.cast(normal((TENSORS, size // TENSORS), seed), "bf16") for seed in (1, 2))
    rivals = (
        {"torch": _pytorch_step(weights, grads)} if update == "master" and importlib.util.find_spec("torch") else {}
    )
    expected, scaler = first_step(weights, grads), mxp.LossScaler(SCALE)
    optimizer = mxp.AdamW(list(weights), 0.1, update=update, moments=moments, max_grad_norm=1.0)

    def check() -> None:
        require_close(weights, expected, 0.01)
        tracemalloc.start()
        optimizer.step(list(grads), scaler)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        if peak > max(weights[0].nbytes // 8, 1 << 16):
            raise AssertionError(f"a step allocated {peak} bytes")

    ours = Contender(lambda: optimizer.step(list(grads), scaler), check)
    return Case({OURS: ours, **rivals}, {"torch": 1 / 1.5}, nbytes=size * step_bytes(update, moments))


def step_bytes(update: str, moments: str) -> int:
    """For each bf16 parameter: the gradient twice, the moments both ways, and the weights with what goes with them."""
    return 4 + (16 if moments == "fp32" else 8) + {"master": 10, "kahan": 8}.get(update, 4)


def cases(tiny: bool) -> Iterator[Named]:
    shape = (128, 256) if tiny else (4096, 4096)
    for name, axis in [("sum", None), ("sum", 1), ("sum", 0), ("norm", None), ("cumsum", 1), ("cumsum", 0)]:
        yield f"{name} bf16, axis={axis}", partial(_sum, shape, name, axis)
    for update, moments in [("master", "fp32"), ("stochastic", "bf16"), ("kahan", "fp32")]:
        yield f"AdamW bf16, update={update}, moments={moments}", partial(_adamw, shape[0] * shape[1], update, moments)
