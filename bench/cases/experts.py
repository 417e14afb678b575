"""Forward and backward of a layer of SwiGLU experts on rows that are already sorted, quantisation included."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..baselines import transformer_engine
from ..harness import TE, TORCH, Candidate, Case, Entry, Shape
from ..harness.accuracy import require_close
from ..harness.gpu import Gpu

# Rows, experts, the hidden size and an expert's width: 8192 tokens of Mixtral 8x7B and of Qwen3-30B-A3B, and one of
# eight ranks' share of DeepSeek-V3.
SHAPES = [(16384, 8, 4096, 14336), (65536, 128, 2048, 768), (65536, 32, 7168, 2048)]
TINY_SHAPE = (96, 3, 128, 128)
CHECKED_ROWS = 16
ROW_MULTIPLE = 16  # Transformer Engine's fp8 needs each expert's rows in multiples of this.

Project = Callable[[Any], Any]


def _ends(rows: int, experts: int) -> list[int]:
    shares = np.cumsum(np.random.default_rng(3).uniform(0.5, 1.5, experts))
    return [ROW_MULTIPLE * round(share * rows / ROW_MULTIPLE) for share in shares / shares[-1]]


def _layer(x: Any, up: Project, down: Project) -> Any:
    import torch

    gate, values = up(x).chunk(2, -1)
    return down(torch.nn.functional.silu(gate) * values)


def case(gpu: Gpu, shape: Shape, recipe: str) -> Case:
    rows, experts, hidden, width = shape
    sizes = [(rows, hidden), (rows, hidden), (2 * width, hidden), (hidden, width)]
    x, dy, *matrices = (gpu.tensors(gpu.drawn(size, seed, "bf16")) for seed, size in enumerate(sizes))
    import torch

    import mixprec.torch as mxt

    # Each expert has the same values in another order.
    weights = [torch.stack([w.roll(g, 0) for g in range(experts)]).div_(w.shape[1] ** 0.5) for w in matrices]
    ends = _ends(rows, experts)
    offsets, last = torch.tensor(ends, dtype=torch.int32, device=x.device), slice(ends[-2], rows)

    def last_expert() -> list[Any]:
        leaves = [each.double().requires_grad_() for each in (x[last], *(w[-1] for w in weights))]
        y = _layer(leaves[0], *(partial(torch.nn.functional.linear, weight=w) for w in leaves[1:]))
        results = y.detach(), *torch.autograd.grad(y, leaves, dy[last].double())
        return [each[:CHECKED_ROWS].cpu().numpy() for each in results]

    expected = last_expert()

    def candidate(forward: Project, parameters: list[Any], tolerance: float, clock: str = "torch") -> Candidate:
        """`parameters` are the two stacks, or each of their matrices."""

        def run() -> Any:
            leaf = x.detach().requires_grad_()
            y = forward(leaf)
            return y.detach(), *torch.autograd.grad(y, (leaf, *parameters), dy)

        def check(results: Any) -> float:
            y, dx, *dw = results
            actual = [
                y[last],
                dx[last],
                *(dw[experts - 1 :: experts] if dw[0].ndim == 2 else [each[-1] for each in dw]),
            ]
            pairs = zip(actual, expected, strict=True)
            return max(require_close(a[:CHECKED_ROWS].float().cpu().numpy(), b, tolerance) for a, b in pairs)

        return Candidate([run], check, clock)

    def stacked(multiply: Callable[[Any, Any], Any], tolerance: float) -> Candidate:
        up, down = stacks = [w.detach().requires_grad_() for w in weights]
        return candidate(lambda x: _layer(x, lambda x: multiply(x, up), lambda x: multiply(x, down)), stacks, tolerance)

    def transformer_engines() -> Candidate:
        lengths = [end - begin for begin, end in itertools.pairwise([0, *ends])]
        te, autocast = transformer_engine.modules(gpu.capability)
        layers = [transformer_engine.grouped_linear(te, w) for w in weights]

        def forward(x: Any) -> Any:
            with autocast():
                return _layer(x, *(partial(layer, m_splits=lengths) for layer in layers))

        return candidate(forward, [w for layer in layers for w in layer.parameters()], 0.2, "waits")

    ours = stacked(partial(mxt.grouped_linear, offsets=offsets, recipe=recipe), 0.02 if recipe == "bf16" else 0.2)
    baselines: dict[str, Callable[[], Candidate]] = {
        TORCH: lambda: stacked(lambda x, w: torch.nn.functional.grouped_mm(x, w.mT, offs=offsets), 0.02)
    }
    if recipe == "blockwise":
        baselines[TE] = transformer_engines
    return Case(ours, baselines, flops=18 * rows * hidden * width)


def entries(gpu: Gpu) -> Iterator[Entry]:
    shapes = [TINY_SHAPE] if gpu.tiny else SHAPES
    for shape, recipe in itertools.product(shapes, ("bf16", "blockwise")) if gpu.torch else ():
        title = "experts {}, {} rows, {} of {}x{}".format(recipe, *shape)
        yield Entry(title, partial(case, gpu, shape, recipe), () if recipe == "bf16" else ("experts",))
