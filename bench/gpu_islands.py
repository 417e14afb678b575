"""The islands on a GPU beside a device copy and, where it has CUDA, PyTorch."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy

import mixprec as mxp
from harness import OURS, Case, Contender, Named
from island_cases import Island, Shape, both_ways, every_island

ELEMENTS = 2**27
WIDTHS = [8, 64, 768, 16384, 50257, 2**18]

BesideCopy = Callable[[Contender, int], Case]


def _pytorchs(island: Island, arrays: dict[str, Any], check: Callable[[Any], None]) -> Contender | None:
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    stream = torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)
    with torch.cuda.stream(stream):
        work = island.pytorchs(mxp.asarray(arrays, like=torch.empty(0, device="cuda")))

    # The runs before the capture leave their memory in PyTorch's cache, where the captured ones find it.
    def run(then: Callable[[Any], object] = id) -> None:
        with torch.cuda.stream(stream):
            then(work())

    return Contender(run, partial(run, check))


def _case(island: Island, beside_copy: BesideCopy, normal: Callable[[Shape, int], Any]) -> Case:
    arrays = island.inputs(normal)
    check, work = island.checker(arrays), island.ours(mxp.asarray(arrays, like=cupy.empty(0)))
    out = work()
    case = beside_copy(Contender(lambda: work(out=out), lambda: check(out)), island.nbytes)
    case.targets = {name: 1 / 0.9 for name in case.contenders if name != OURS}
    if rival := _pytorchs(island, arrays, check):
        case.contenders["torch"] = rival
    return case


def cases(tiny: bool, beside_copy: BesideCopy, normal: Callable[[Shape, int], Any]) -> Iterator[Named]:
    matrix = (8, 256) if tiny else (ELEMENTS // 4096, 4096)
    islands = [*every_island(matrix, (2, 64, 4, 4) if tiny else (128, 256, 64, 64))]
    for kind in () if tiny else ("softmax", "layer_norm", "cross_entropy"):
        islands += both_ways(kind, matrix, "fp32")
        for width in WIDTHS[: 4 if kind == "layer_norm" else None]:
            islands += both_ways(kind, (ELEMENTS // width, width))
    if not tiny:
        islands += both_ways("group_norm", (1, 128, 1024, 1024))
    for island in islands:
        yield island.title, partial(_case, island, beside_copy, normal)
