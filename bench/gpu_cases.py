"""The CUDA kernels beside cuBLASLt and a device copy. CuPy provides the memory, events and graphs."""

import functools
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

import cublaslt
import gemms
import mixprec as mxp
from gpu_products import Product
from harness import OURS, Case, Contender, Named, Sampler, Work, normal, require_equal
from mixprec import _native

CUBLAS, COPY = "cuBLAS", "copy"
MOST_PLANS = 6


class Bench:
    def __init__(self, tiny: bool, cublas: bool, every_plan: bool) -> None:
        self.tiny, self.cublas, self.every_plan = tiny, cublas, every_plan
        self.calls = 1 if tiny else 10
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.stream.use()
        self.like = cupy.empty(0)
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
        large, small = [(128, 256)] * 2 if self.tiny else ((16384, 8192), (2048, 4096))
        for rounding in ("nearest", "stochastic"):
            for source, target in (("fp32", "bf16"), ("bf16", "e4m3")):
                yield (
                    f"cast {source} to {target}, {rounding}",
                    functools.partial(self._cast, large, source, target, rounding),
                )
            for block in (None, (1, 128), (128, 128), (128, 1), (1, -1)):
                yield (
                    f"quantize bf16, block={block}, {rounding}",
                    functools.partial(self._quantize, large, block, rounding),
                )
        yield "cast e4m3 to bf16", functools.partial(self._cast, large, "e4m3", "bf16", "nearest")
        yield "quantize bf16, block=None, held on chip", functools.partial(self._quantize, small, None, "nearest")

    def _upload(self, x: Any) -> Any:
        return mxp.asarray(x, like=self.like)

    def _beside_copy(self, ours: Contender, nbytes: int) -> Case:
        """The copy moves as many bytes."""
        source = cupy.arange(nbytes // 8, dtype=np.uint32)
        target = cupy.zeros_like(source)
        copy = Contender(
            lambda: target.data.copy_from_device_async(source.data, source.nbytes),
            lambda: require_equal(target[-4096:].get(), source[-4096:].get()),
        )
        return Case({OURS: ours, COPY: copy}, nbytes=nbytes)

    def _cast(self, shape: tuple[int, int], source: str, target: str, rounding: str) -> Case:
        host = mxp.cast(self.normal(shape, 0), source)
        expected = mxp.cast(host, target, **_rounding(rounding))
        x, out, options = self._upload(host), self._upload(np.zeros_like(expected)), _rounding(rounding)
        ours = Contender(
            lambda: mxp.cast(x, target, out=out, **options), lambda: require_equal(mxp.to_host(out), expected)
        )
        return self._beside_copy(ours, host.nbytes + expected.nbytes)

    def _quantize(self, shape: tuple[int, int], block: tuple[int, int] | None, rounding: str) -> Case:
        host = mxp.cast(self.normal(shape, 0), "bf16")
        expected = mxp.quantize(host, block=block, **_rounding(rounding))
        x, out, options = (
            self._upload(host),
            self._upload(mxp.quantize(np.zeros_like(host), block=block)),
            _rounding(rounding),
        )

        def check() -> None:
            require_equal(mxp.to_host(out.data), expected.data)
            require_equal(mxp.to_host(out.scale), expected.scale)

        ours = Contender(lambda: mxp.quantize(x, block=block, out=out, **options), check)
        return self._beside_copy(ours, 3 * host.size)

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


def _rounding(rounding: str) -> dict[str, Any]:
    return {"rounding": rounding, "rng": mxp.Generator(1) if rounding == "stochastic" else None}
