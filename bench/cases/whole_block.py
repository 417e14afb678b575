"""Forward and backward of a Llama block after `convert`, beside bf16 and Transformer Engine."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..baselines import transformer_engine
from ..harness import TE, TORCH, Candidate, Case, Entry
from ..harness.accuracy import require_close
from ..harness.gpu import Gpu

CHECKED_ROWS = 32


def case(gpu: Gpu, fuse: bool, accumulates: bool) -> Case:
    import torch

    import mixprec.torch as mxt

    from . import llama_block

    sizes = llama_block.Sizes(128, 256, 64, 64) if gpu.tiny else llama_block.Sizes()
    shape = (1, 64, sizes.hidden) if gpu.tiny else (2, 4096, sizes.hidden)
    x, dy = (gpu.tensors(gpu.drawn(shape, seed, "bf16")) for seed in range(2))
    torch.manual_seed(0)
    with x.device:
        plain = llama_block.Block(sizes).bfloat16()

    def step(block: Any) -> Any:
        if not accumulates:
            block.zero_grad()
        leaf = x.detach().requires_grad_()
        y = block(leaf)
        y.backward(dy)
        return y.detach(), leaf.grad

    def added(result: Any, residual: Any) -> Any:
        """What the block adds to the first rows, since the residual would hide an error."""
        return (result[0, :CHECKED_ROWS].double() - residual[0, :CHECKED_ROWS].double()).detach().cpu().numpy()

    # Attention is causal, so the first rows of the output need only those of the input. Their gradient needs every row.
    exact_y = added(copy.deepcopy(plain).double()(x[:1, :CHECKED_ROWS].double()), x)
    bf16_dx = added(step(copy.deepcopy(plain))[1], dy)

    def candidate(block: Any, tolerance: float) -> Candidate:
        def check(results: Any) -> float:
            require_close(added(results[1], dy), bf16_dx, tolerance)
            return require_close(added(results[0], x), exact_y, tolerance)

        if accumulates:
            llama_block.keep_float32_gradients(block)
        return Candidate([partial(step, block)], check, "waits")

    baselines: dict[str, Callable[[], Candidate]] = {TORCH: lambda: candidate(plain, 0.05)}
    if not accumulates:
        baselines[TE] = lambda: candidate(transformer_engine.llama_block(plain, gpu.capability), 0.2)
    weights = sum(parameter.numel() for parameter in plain.parameters() if parameter.ndim == 2)
    ours = candidate(mxt.convert(copy.deepcopy(plain), fuse=fuse), 0.2)
    return Case(ours, baselines, flops=6 * shape[0] * shape[1] * weights)


def entries(gpu: Gpu) -> Iterator[Entry]:
    if gpu.torch:
        yield Entry("Llama block", partial(case, gpu, True, False), ("Llama block",))
        yield Entry("Llama block, fuse=False", partial(case, gpu, False, False))
        yield Entry("Llama block, adding to float32 gradients", partial(case, gpu, True, True))
