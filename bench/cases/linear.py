"""Forward and backward of mixprec.torch.Linear, quantisation included, beside torch.nn.Linear."""

from typing import Any

from ..harness import TORCH, Backend, Candidate, Case, Shape
from ..harness.accuracy import require_close

FP8_RECIPES = ("current", "delayed", "blockwise", "rowwise")  # Those that run on fp8 tensor cores.
RECIPES = ("bf16", *FP8_RECIPES, "mxfp8", "nvfp4")
CHECKED_ROWS = 32


def title(shape: Shape, recipe: str) -> str:
    return "Linear {}, {} tokens, {}x{}".format(recipe, *shape)


def case(backend: Backend, shape: Shape, recipe: str, fmt: str = "bf16", clock: str = "torch") -> Case:
    tokens, inputs, outputs = shape
    sizes = [(tokens, inputs), (outputs, inputs), (tokens, outputs)]
    x, w, dy = (backend.tensors(backend.drawn(size, seed, fmt)) for seed, size in enumerate(sizes))
    import torch

    import mixprec.torch as mxt

    expected = [(a[:CHECKED_ROWS].double() @ b.double()).cpu().numpy() for a, b in ((x, w.T), (dy, w), (dy.T, x))]

    def candidate(layer: Any, tolerance: float) -> Candidate:
        layer.weight = torch.nn.Parameter(w)

        def run() -> Any:
            leaf = x.detach().requires_grad_()
            y = layer(leaf)
            return y.detach(), *torch.autograd.grad(y, (leaf, layer.weight), dy)

        def check(results: Any) -> float:
            pairs = zip(results, expected, strict=True)
            return max(require_close(a[:CHECKED_ROWS].float().cpu().numpy(), b, tolerance) for a, b in pairs)

        return Candidate([run], check, clock)

    tolerance = {"bf16": 0.01, "nvfp4": 0.2}.get(recipe, 0.1)
    ours = candidate(mxt.Linear(inputs, outputs, False, "meta", recipe=recipe), tolerance)
    baseline = candidate(torch.nn.Linear(inputs, outputs, False, "meta"), 0.01)
    return Case(ours, {TORCH: lambda: baseline}, flops=6 * tokens * inputs * outputs)
