"""The random bits with which a layer rounds its gradients.

Only a backward pass draws any, so a forward pass that activation checkpointing repeats leaves the stream as it is.
"""

import copy
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._core.children import mixed
from .._core.random import Generator
from ._layer_state import LayerState

_SEEDS = 2**63 - 1  # Every kind of checkpoint can hold an int64.


class Noise(LayerState):
    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.generator = generator

    def __reduce__(self) -> tuple[Any, ...]:
        return Noise, (copy.copy(self.generator),)


def seed_of_name(name: str) -> int:
    """The seed of a converted layer.

    It is the same on every rank, however PyTorch was seeded. Under tensor parallelism nothing averages the gradients of
    a layer that was not split, so its copies would drift apart if they rounded differently.
    """
    return mixed(0, *name.encode()) % _SEEDS


def seed_of_new(weight: torch.Tensor) -> int:
    """The seed of a layer that has just drawn its weight. It follows ``torch.manual_seed``, as the weight does.

    Where drawing the weight has advanced the CPU's generator, a copy serves, so later weights are as in other recipes.
    """
    with _disable_current_modes():
        generator = torch.default_generator.clone_state() if weight.is_cpu else None
        return int(torch.randint(_SEEDS, (), generator=generator, device="cpu"))
