"""An input that several layers share is cast once, and their dgrad GEMMs add into one gradient."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ._linear_passes import input_casts

# The sum of the layers' input gradients so far, for each backward pass that is under way.
Sums = dict[int, torch.Tensor]


class _Fork(torch.autograd.Function):
    """Stands between an input and the layers that share it, and gives autograd their sum once they have all run."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sums: list[Sums]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        (ctx.sums,) = sums
        return x.detach()

    @staticmethod
    def backward(ctx: Any, dx: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        # Under compiled autograd the layers return their gradients as usual, so those arrive as `dx`.
        total = None if torch.compiler.is_compiling() else ctx.sums.pop(torch._C._current_graph_task_id(), None)
        return (dx if total is None else total if dx is None else total + dx), None


class SharedInput:
    """What the layers of one run have made of their input so far."""

    def __init__(self, x: torch.Tensor) -> None:
        self.source, self.version = x, x._version
        self._casts: dict[object, list[torch.Tensor]] = {}
        self.sums: Sums = {}
        # The layers take this in place of `x`.
        self.fork = _Fork.apply(x, [self.sums]) if x.requires_grad and torch.is_grad_enabled() else x

    def casts(self, recipe: str, transposed: bool, is_direct: bool) -> list[torch.Tensor]:
        if (recipe, transposed) not in self._casts:
            self._casts[recipe, transposed] = input_casts(self.source, recipe, transposed, is_direct)
        return self._casts[recipe, transposed]


class _Run:
    """Layers that a module's forward calls one after another, on one variable."""

    def __init__(self) -> None:
        self.input: SharedInput | None = None
        self.position = 0  # That of the layer which was called last.


class _Scope(threading.local):
    def __init__(self) -> None:
        self.places: dict[torch.nn.Module, tuple[_Run, int]] = {}


_scope = _Scope()


class sharing:
    """Inside, the layers of each run share their input. The caller knows that nothing writes to it between them."""

    def __init__(self, runs: Iterable[Sequence[torch.nn.Module]]) -> None:
        self._places: dict[torch.nn.Module, tuple[_Run, int]] = {}
        for layers in runs:
            run = _Run()
            for position, layer in enumerate(layers):
                self._places[layer] = run, position

    def __enter__(self) -> None:
        self._outer, _scope.places = _scope.places, self._places

    def __exit__(self, *exception: object) -> None:
        _scope.places = self._outer


def shared_input(layer: torch.nn.Module, x: torch.Tensor) -> SharedInput | None:
    """The input that this call of the layer shares with others, if it does."""
    run, position = _scope.places.get(layer, (None, 0))
    # An inference tensor has no version that would tell of a write.
    if run is None or type(x) is not torch.Tensor or x.is_inference():
        return None
    shared = run.input
    if shared is None or position <= run.position or shared.source is not x or shared.version != x._version:
        shared = run.input = SharedInput(x)
    run.position = position
    return shared
