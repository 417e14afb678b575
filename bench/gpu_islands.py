"""The islands on a GPU beside a device copy and, where it has CUDA, PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mixprec as mxp
from gpu_memory import beside_copy, on_our_stream, pytorch, upload
from harness import Case, Contender, Named
from island_cases import Island, Shape, both_ways, every_island

ELEMENTS = 2**27
WIDTHS = [8, 64, 768, 16384, 50257, 2**18]


def _pytorchs(torch: Any, island: Island, arrays: dict[str, Any], check: Callable[[Any], None]) -> Contender:
    work: Any = on_our_stream(lambda: island.pytorchs(mxp.asarray(arrays, like=torch.empty(0, device="cuda"))))()
    return Contender(on_our_stream(work), on_our_stream(lambda: check(work())))


def _case(island: Island, normal: Callable[[Shape, int], Any]) -> Case:
    arrays = island.inputs(normal)
    check, work = island.checker(arrays), island.ours(upload(arrays))
    out = work()
    rivals = {"torch": _pytorchs(torch, island, arrays, check)} if (torch := pytorch()) else {}
    return beside_copy(Contender(lambda: work(out=out), lambda: check(out)), island.nbytes, rivals)


def cases(tiny: bool, normal: Callable[[Shape, int], Any]) -> Iterator[Named]:
    matrix = (8, 256) if tiny else (ELEMENTS // 4096, 4096)
    islands = [*every_island(matrix, (2, 64, 4, 4) if tiny else (128, 256, 64, 64))]
    for kind in () if tiny else ("softmax", "layer_norm", "cross_entropy"):
        islands += both_ways(kind, matrix, "fp32")
        for width in WIDTHS[: 4 if kind == "layer_norm" else None]:
            islands += both_ways(kind, (ELEMENTS // width, width))
    if not tiny:
        islands += both_ways("group_norm", (1, 128, 1024, 1024))
    for island in islands:
        yield island.title, partial(_case, island, normal)
