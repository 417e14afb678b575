"""The CUDA kernels beside cuBLASLt and a device copy. CuPy provides the memory, events and graphs."""

import functools
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

import cublaslt
import mixprec as mxp
from harness import OURS, Case, Contender, Named, Sampler, Work, normal, require_close, require_equal
from mixprec import _formats, _native
from mixprec._matmul.tensor_cores import BLOCK_SCALED, CHAINED, PROMOTED

CUBLAS, COPY = "cuBLAS", "copy"
SAMPLED_ROWS = 48

# Format, the blocks of x and w, and the accumulation.
GEMMS: dict[str, tuple[str, Any, int]] = {
    "bf16": ("bf16", None, CHAINED),
    "e4m3 blocks": ("e4m3", ((1, 128), (128, 128)), BLOCK_SCALED),
    "e4m3 per tensor": ("e4m3", (None, None), PROMOTED),
    "e4m3 unpromoted": ("e4m3", (None, None), CHAINED),
}
SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (2048, 2048, 2048), (4096, 7168, 2048), (128, 7168, 16384)]


class Bench:
    def __init__(self, tiny: bool, cublas: bool, every_plan: bool) -> None:
        self.tiny, self.cublas, self.every_plan = tiny, cublas, every_plan
        self.calls = 1 if tiny else 10
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.stream.use()
        self.like = cupy.empty(0)
        self.workspace = cupy.empty(cublaslt.WORKSPACE_BYTES if cublas else 0, np.uint8)
        self.normal = functools.cache(normal)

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
        if self.machine()["capability"] == 90:
            for shape in [(128, 256, 256)] if self.tiny else SHAPES:
                for kind in GEMMS:
                    yield "matmul {} {}x{}x{}".format(kind, *shape), functools.partial(self._gemm, kind, *shape)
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

    def _gemm(self, kind: str, m: int, n: int, k: int) -> Case:
        fmt, blocks, accumulation = GEMMS[kind]
        data = self.normal((m, k), 1), self.normal((n, k), 2)
        host = [mxp.quantize(x, block=blocks[i]) if blocks else mxp.cast(x, fmt) for i, x in enumerate(data)]
        left, right = (x.dequantize() if blocks else mxp.cast(x, "fp32") for x in host)
        rows = np.linspace(0, m - 1, SAMPLED_ROWS).astype(int)
        expected = left[rows] @ right.T
        x, w = map(self._upload, host)
        y = self._upload(np.zeros((m, n), _formats.BF16.dtype))
        promote = accumulation != CHAINED

        def check() -> None:
            require_close(mxp.to_host(y)[rows], expected, 0.01)
            y.view(np.uint16).fill(0xFFFF)  # The next contender must write it again.

        def ours(rank: int) -> None:
            _native.force_gemm_plan(rank)
            mxp.matmul(x, w.T, out=y, promote_every="auto" if promote or not blocks else None)
            _native.force_gemm_plan(0)

        contenders = {OURS: Contender(functools.partial(ours, 0), check)}
        if self.cublas:
            candidates = cublaslt.Product(x, w, y, promote).candidates(self.workspace.data.ptr, self.stream.ptr)
            contenders[CUBLAS] = Contender(min(candidates, key=self._best_time), check)
            y.view(np.uint16).fill(0xFFFF)
        if self.every_plan:
            operand = (0, _formats.named_type("bench", "fmt", fmt).code, 0, 0, 1, 0, 0)
            product = (operand, operand, (0, _formats.BF16.code, 2 * n, 2), m, n, k, accumulation, 128)
            for rank, plan in enumerate(_native.gemm_plans(product, self.machine()["sms"])):
                name = "{}x{}/{}x{}".format(*plan["tile"], *plan["cluster"])
                contenders[name] = Contender(functools.partial(ours, rank), check)
        targets = {CUBLAS: 1 / 0.9} if (m, n, k) == SHAPES[0] else {}
        return Case(contenders, targets, flops=2 * m * n * k)

    def _best_time(self, work: Work) -> float:
        work()
        sample = self.make_sampler(work)
        return min(sample(), sample())


def _rounding(rounding: str) -> dict[str, Any]:
    return {"rounding": rounding, "rng": mxp.Generator(1) if rounding == "stochastic" else None}
