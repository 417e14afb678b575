"""The islands on the CPU beside PyTorch's, where it is installed. Both allocate their results."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mixprec as mxp
from harness import OURS, Case, Contender, Named
from island_cases import Island, both_ways, every_island


def _case(island: Island) -> Case:
    arrays = island.inputs()
    check = island.checker(arrays)

    def contender(work: Callable[[], Any]) -> Contender:
        return Contender(work, lambda: check(work()))

    if not importlib.util.find_spec("torch"):
        return Case({OURS: contender(island.ours(arrays))}, nbytes=island.nbytes)
    import torch

    # Ours gets tensors too: NumPy's allocator asks for huge pages, which would be an advantage.
    tensors = mxp.asarray(arrays, like=torch.empty(0))
    contenders = {OURS: contender(island.ours(tensors)), "torch": contender(island.pytorchs(tensors))}
    return Case(contenders, {"torch": 1.0}, nbytes=island.nbytes)


def cases(tiny: bool) -> Iterator[Named]:
    islands = [*every_island((8, 256), (2, 64, 4, 4))] if tiny else [*every_island((4096, 4096), (16, 256, 64, 64))]
    for kind in () if tiny else ("softmax", "layer_norm", "cross_entropy"):
        islands += [*both_ways(kind, (2**18, 64)), *both_ways(kind, (128, 2**17))]
    for island in islands:
        yield island.title, partial(_case, island)
