"""The CUDA kernels beside cuBLASLt and a device copy. CuPy provides the memory, events and graphs."""

import functools
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

import cublaslt
import gemms
import gpu_casts
import gpu_islands
import gpu_training
import linear_layer
from gpu_memory import on_our_stream, pytorch
from gpu_products import Product
from harness import OURS, Case, Contender, Named, Sampler, Work, normal
from mixprec import _native

CUBLAS = "cuBLAS"
MOST_PLANS = 6


class Bench:
    def __init__(self, tiny: bool, cublas: bool, every_plan: bool) -> None:
        self.tiny, self.cublas, self.every_plan = tiny, cublas, every_plan
        self.calls = 1 if tiny else 10
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.stream.use()
        self.workspace = cupy.empty(cublaslt.WORKSPACE_BYTES if cublas else 0, np.uint8)
        self.normal = functools.lru_cache(4)(normal)

    def machine(self) -> dict[str, Any]:
        name, capability, sms = _native.device_info(cupy.cuda.runtime.getDevice())
        return {"gpu": name, "capability": capability, "sms": sms, "cublasLt": self.cublas and cublaslt.version()}

    def make_sampler(self, work: Work) -> Sampler:
        """Calls are replayed from a graph, so that no contender's time includes Python's."""
        self.stream.begin_capture()
        for _ in range(self.calls):
            work()
        graph, start, end = self.stream.end_capture(), cupy.cuda.Event(), cupy.cuda.Event()

        def sample() -> float:
            graph.launch(self.stream)  # A warm-up, which also hides the next launch's latency.
            start.record(self.stream)
            graph.launch(self.stream)
            end.record(self.stream)
            end.synchronize()
            return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3 / self.calls

        return sample

    def cases(self) -> Iterator[Named]:
        for gemm in dict.fromkeys(map(_shrunk, gemms.GEMMS)) if self.tiny else gemms.GEMMS:
            yield f"matmul {gemm.name}", functools.partial(self._gemm, gemm)
        yield from gpu_casts.cases(self.tiny)
        yield from gpu_islands.cases(self.tiny, self.normal)
        yield from gpu_training.cases(self.tiny)
        if pytorch():
            yield from linear_layer.cases(self.tiny, "cuda", on_our_stream)

    def _gemm(self, gemm: gemms.Gemm) -> Case:
        product = Product(gemm, self.normal)
        contenders = {OURS: Contender(product.ours, product.check)}
        if self.cublas:
            choices = [each.candidates(self.workspace.data.ptr, self.stream.ptr) for each in product.for_cublas()]
            if all(choices):  # It serves fewer types and shapes.
                fastest = [min(candidates, key=self._best_time) for candidates in choices]
                contenders[CUBLAS] = Contender(lambda: [work() for work in fastest], product.check)
                product.reset()
        if self.every_plan:
            for plan in gemms.plans(gemm, self.machine()["capability"], self.machine()["sms"])[:MOST_PLANS]:
                contenders[gemms.plan_name(plan)] = Contender(functools.partial(product.ours, plan), product.check)
        targets = {CUBLAS: 1 / 0.9} if gemm[1:4] == gemms.HEADLINE else {}
        return Case(contenders, targets, flops=2 * gemm.batch * gemm.m * gemm.n * gemm.k)

    def _best_time(self, work: Work) -> float:
        work()
        sample = self.make_sampler(work)
        return min(sample(), sample())


def _shrunk(gemm: gemms.Gemm) -> gemms.Gemm:
    return gemm._replace(m=64, n=144, k=256, batch=min(gemm.batch, 2), groups=min(gemm.groups, 3))
