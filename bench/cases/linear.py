"""Forward and backward of mixprec.torch.Linear, quantisation included, beside torch.nn.Linear."""

from typing import Any

import mixprec as mxp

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

    def candidate(layer: Any, tolerance: float, y: Any = None) -> Candidate:
        """With `y`, the output must also be very near that."""
        layer.weight = torch.nn.Parameter(w)

        def run() -> Any:
            leaf = x.detach().requires_grad_()
            output = layer(leaf)
            return output.detach(), *torch.autograd.grad(output, (leaf, layer.weight), dy)

        def check(results: Any) -> float:
            if y is not None:
                require_close(results[0][:CHECKED_ROWS].float().cpu().numpy(), y, 0.01)
            pairs = zip(results, expected, strict=True)
            return max(require_close(a[:CHECKED_ROWS].float().cpu().numpy(), b, tolerance) for a, b in pairs)

        return Candidate([run], check, clock)

    tolerance, y = {"bf16": 0.01, "nvfp4": 0.3}.get(recipe, 0.1), None
    if recipe == "nvfp4":  # Its own error would hide a wrong result, so the quantised operands' product checks it too.
        a, b = mxp.quantize(x, recipe).dequantize(), mxp.quantize(w, recipe, block=(16, 16)).dequantize()
        y = (a[:CHECKED_ROWS].double() @ b.double().T).cpu().numpy()
    ours = candidate(mxt.Linear(inputs, outputs, False, "meta", recipe=recipe), tolerance, y)
    baseline = candidate(torch.nn.Linear(inputs, outputs, False, "meta"), 0.01)
    return Case(ours, {TORCH: lambda: baseline}, flops=6 * tokens * inputs * outputs)
