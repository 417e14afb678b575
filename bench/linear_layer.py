"""Forward and backward of mixprec.torch.Linear, quantisation included, beside torch.nn.Linear in bf16."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from harness import OURS, Case, Contender, Named, Work, normal, require_close

RIVAL = "torch bf16"
CHECKED_ROWS = 32


def _case(shape: tuple[int, int, int], recipe: str, device: str, wrap: Callable[[Work], Work]) -> Case:
    import torch

    import mixprec.torch as mxt

    tokens, inputs, outputs = shape
    x, w, dy = (
        torch.from_numpy(normal(size, seed)).to(device, torch.bfloat16)
        for seed, size in enumerate([(tokens, inputs), (outputs, inputs), (tokens, outputs)])
    )
    expected = [(a[:CHECKED_ROWS].float() @ b.float()).cpu() for a, b in ((x, w.T), (dy, w), (dy.T, x))]

    def contender(layer: Any, tolerance: float) -> Contender:
        layer.weight = torch.nn.Parameter(w)
        results: list[Any] = []

        def run() -> None:
            leaf = x.detach().requires_grad_()
            y = layer(leaf)
            results[:] = y.detach(), *torch.autograd.grad(y, (leaf, layer.weight), dy)

        def check() -> None:
            for actual, wanted in zip(results, expected, strict=True):
                require_close(actual[:CHECKED_ROWS].float().cpu().numpy(), wanted.numpy(), tolerance)

        return Contender(wrap(run), wrap(check))

    contenders = {
        OURS: contender(mxt.Linear(inputs, outputs, False, "meta", recipe=recipe), 0.01 if recipe == "bf16" else 0.1),
        RIVAL: contender(torch.nn.Linear(inputs, outputs, False, "meta"), 0.01),
    }
    targets = {RIVAL: 1 / 1.4} if device == "cuda" and recipe != "bf16" else {}
    return Case(contenders, targets, flops=6 * tokens * inputs * outputs)


def cases(tiny: bool, device: str, wrap: Callable[[Work], Work]) -> Iterator[Named]:
    """`wrap` puts PyTorch's work on the stream that is timed."""
    shape = (64, 128, 256) if tiny else (8192, 4096, 14336) if device == "cuda" else (1024, 1024, 3584)
    for recipe in ("bf16", "current", "delayed", "blockwise"):
        yield "Linear {}, {} tokens, {}x{}".format(recipe, *shape), partial(_case, shape, recipe, device, wrap)
