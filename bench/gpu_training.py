"""Sums and the optimiser on the GPU, beside a device copy and, where it has CUDA, PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import mixprec as mxp
from cpu_training import SCALE, TENSORS, first_step, step_bytes
from gpu_memory import beside_copy, on_our_stream, pytorch, upload
from harness import Case, Contender, Named, normal, require_close, require_equal


def _sum(shape: tuple[int, int], source: str, name: str, axis: int | None) -> Case:
    host, function = mxp.cast(abs(normal(shape, 0)), source), getattr(mxp, name)
    expected = function(host, axis)
    x, out = upload(host), upload(np.zeros_like(expected))
    ours, rivals = Contender(lambda: function(x, axis, out=out), lambda: require_equal(mxp.to_host(out), expected)), {}
    if torch := pytorch():
        tensor, result = (
            mxp.asarray(each, like=torch.empty(0, device="cuda")) for each in (x, np.zeros_like(expected))
        )
        if axis is None:
            tensor = tensor.view(-1)
        rival = torch.linalg.vector_norm if name == "norm" else getattr(torch, name)
        rivals["torch"] = Contender(
            on_our_stream(lambda: rival(tensor, dim=axis or 0, dtype=torch.float32, out=result)),
            lambda: require_close(np.atleast_1d(mxp.to_host(result)), np.atleast_1d(expected), 1e-3),
        )
    return beside_copy(ours, host.nbytes + expected.nbytes, rivals)


def _tensors(size: int, seed: int, fmt: str = "bf16") -> Any:
    return mxp.cast(normal((TENSORS, size // TENSORS), seed), fmt)


def _pytorch_step(torch: Any, weights: Any, grads: Any) -> Contender:
    """bf16 weights with float32 masters, by the kernels behind GradScaler, clip_grad_norm_ and the fused AdamW."""
    low, low_grads = (list(mxp.asarray(each, like=torch.empty(0, device="cuda"))) for each in (weights, grads))
    masters = [weight.float() for weight in low]
    wide_grads = [torch.zeros_like(master) for master in masters]
    for master, grad in zip(masters, wide_grads, strict=True):
        master.grad = grad
    optimizer = torch.optim.AdamW(masters, 0.1, fused=True, capturable=True)
    found, unscale = torch.zeros((), device="cuda"), torch.full((), 1 / SCALE, device="cuda")
    torch.cuda.synchronize()

    def step() -> None:
        torch._foreach_copy_(wide_grads, low_grads)
        torch._amp_foreach_non_finite_check_and_unscale_(wide_grads, found, unscale)
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(low, masters)

    def check() -> None:
        torch.cuda.synchronize()
        require_close(mxp.to_host(torch.stack(low)), first_step(weights, grads), 0.01)

    return Contender(on_our_stream(step), check)


def _beside_cpu(work: Callable[..., Callable[[], object]], *arrays: Any) -> Contender:
    """`work` makes a function that changes the first of the arrays, whose rows are the tensors of a list."""
    expected, on_gpu = arrays[0].copy(), [upload(array) for array in arrays]
    work(list(expected), *map(list, arrays[1:]))()
    return Contender(work(*map(list, on_gpu)), lambda: require_equal(mxp.to_host(on_gpu[0]), expected))


def _adamw(size: int, update: str, moments: str) -> Case:
    def work(weights: Any, grads: Any) -> Callable[[], object]:
        optimizer = mxp.AdamW(weights, 0.1, update=update, moments=moments, max_grad_norm=1.0)
        return partial(optimizer.step, grads, mxp.LossScaler(SCALE))

    weights, grads, torch = _tensors(size, 1), _tensors(size, 2), pytorch()
    rivals = {"torch": _pytorch_step(torch, weights, grads)} if torch and update == "master" else {}
    return beside_copy(_beside_cpu(work, weights, grads), size * step_bytes(update, moments), rivals)


def _accumulate(size: int) -> Case:
    ours = _beside_cpu(lambda *lists: partial(mxp.accumulate, *lists), _tensors(size, 1, "fp32"), _tensors(size, 2))
    return beside_copy(ours, 10 * size)


def _clip(size: int) -> Case:
    """The limit lies below the term that guards the division, so that every call scales."""
    return beside_copy(_beside_cpu(lambda grads: partial(mxp.clip_grad_norm, grads, 1e-7), _tensors(size, 2)), 6 * size)


def cases(tiny: bool) -> Iterator[Named]:
    shape = (128, 256) if tiny else (16384, 8192)
    for source in ("bf16", "fp32"):
        for name in ("sum", "norm", "cumsum"):
            for axis in (None, 1, 0):
                yield f"{name} {source}, axis={axis}", partial(_sum, shape, source, name, axis)
    size = shape[0] * shape[1]
    for update, moments in [("master", "fp32"), ("stochastic", "bf16"), ("kahan", "fp32")]:
        yield f"AdamW bf16, update={update}, moments={moments}", partial(_adamw, size, update, moments)
    yield "accumulate bf16", partial(_accumulate, size)
    yield "clip_grad_norm bf16", partial(_clip, size)
