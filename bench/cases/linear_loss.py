"""`linear_cross_entropy` both ways, beside PyTorch's linear layer and loss in the same dtype."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..harness import TORCH, Backend, Candidate, Case, Entry, Shape, Work
from ..harness.accuracy import require_close

CHECKED_ROWS = 32


def _case(backend: Backend, shape: Shape, fmt: str, weigh: Callable[[Work], float] | None) -> Case:
    tokens, features, classes = shape
    x, weight = (backend.tensors(backend.drawn((rows, features), rows, fmt)) for rows in (tokens, classes))
    import torch
    import torch.nn.functional as F

    import mixprec.torch as mxt

    x, weight = x.detach().requires_grad_(), (weight * features**-0.5).requires_grad_()
    target = torch.arange(tokens, device=x.device) % classes
    few = x[:CHECKED_ROWS].detach().double().requires_grad_()
    total = F.cross_entropy(few @ weight.detach().double().T, target[:CHECKED_ROWS], reduction="sum")
    expected = torch.autograd.grad(total / tokens, few)[0].cpu().numpy()

    def candidate(loss: Callable[[], Any]) -> Candidate:
        return Candidate(
            [lambda: torch.autograd.grad(loss(), (x, weight))],
            lambda gradients: require_close(gradients[0][:CHECKED_ROWS].float().cpu().numpy(), expected, 0.02),
            "torch",
        )

    ours = candidate(lambda: mxt.linear_cross_entropy(x, weight, target))
    unfused = candidate(lambda: F.cross_entropy(F.linear(x, weight), target))
    return Case(ours, {TORCH: lambda: unfused}, 6 * tokens * features * classes, weigh=weigh, weighs_beside=TORCH)


def entries(backend: Backend, formats: tuple[str, ...], weigh: Callable[[Work], float] | None) -> Iterator[Entry]:
    shape = (64, 128, 256) if backend.tiny else (4096, 576, 49152)
    for fmt in formats:
        name = "linear_cross_entropy {}, {} tokens, {}x{}".format(fmt, *shape)
        yield Entry(name, partial(_case, backend, shape, fmt, weigh), ("fused loss",))
