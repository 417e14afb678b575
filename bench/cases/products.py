"""One product's arrays on the GPU, the check of its result, and the ways to compute it."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np

import mixprec as mxp

from ..baselines import cublaslt, deepgemm, pytorch
from ..harness import CUBLAS, DEEPGEMM, TORCH, Candidate, Case, Unsupported, Work
from ..harness.accuracy import bits, require_close, rows_of, sample
from ..harness.gpu import Gpu
from .gemms import FP32, KINDS, Arrays, Gemm

SAMPLED_ROWS, SAMPLED_COLUMNS = 48, 128


class Product:
    def __init__(self, gpu: Gpu, gemm: Gemm, rotates: bool = True, checks: bool = True) -> None:
        self.gpu, self.gemm, self.kind = gpu, gemm, KINDS[gemm.kind]
        batch = (gemm.batch,) * (gemm.batch > 1)
        self._x = gpu.normal((*batch, gemm.m, gemm.k), 1)
        w = gpu.normal((*((gemm.groups,) if gemm.groups else batch), gemm.n, gemm.k), 2)
        bias = gpu.drawn((gemm.n,), 3, self.kind.out) if self.kind.bias else None
        ends = gemm.ends
        self._spans = [(start, end) for start, end in itertools.pairwise([0, *ends])]
        self._addend = math.isqrt(gemm.k) if self.kind.accumulate else 0  # The addend is as large as the sums.
        offsets = cupy.asarray(np.array(ends, np.int32)) if gemm.groups else None

        def make() -> Arrays:
            y = mxp.cast(cupy.zeros((*batch, gemm.m, gemm.n), np.float32), self.kind.out)
            return Arrays(self.kind.operand(self._x, 0), self.kind.operand(w, 1), y, bias, offsets)

        counts = (self._x.size, w.size, gemm.batch * gemm.m * gemm.n)
        formats = [fmt.replace("tf32", "fp32") for fmt in (*self.kind.formats, self.kind.out)]
        self.nbytes = sum(count * mxp.finfo(fmt).bits // 8 for count, fmt in zip(counts, formats, strict=True))
        self.sets = gpu.sets(self.nbytes, make) if rotates else [make()]
        self._expected: list[tuple[Any, Any, Any, Any]] = []
        if checks:
            self.draw_samples()

    def draw_samples(self) -> None:
        """Work out what `check` expects, from the operands as they are now."""
        self._expected = list(self._samples())

    def _samples(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        """For each group, and for some matrices of a stack: its index in y, rows, columns, and their exact values."""
        x, w, _, bias, _ = self.sets[0]
        if self.gemm.groups:
            parts = [(..., x, w[group], span) for group, span in enumerate(self._spans)]
        elif self.gemm.batch > 1:
            parts = [(index, x[index], w[index], self._spans[0]) for index in sample(self.gemm.batch, 4).tolist()]
        else:
            parts = [(..., x, w, self._spans[0])]
        columns = sample(self.gemm.n, max(32, SAMPLED_COLUMNS // len(parts)))
        added = self._addend + (0 if bias is None else rows_of(bias, columns))
        for index, left, right, (start, end) in parts:
            rows = start + sample(end - start, SAMPLED_ROWS // len(parts))
            yield index, rows, columns, rows_of(left, rows) @ rows_of(right, columns).T + added

    def reset(self) -> None:
        """Fill the output with NaN, so that a candidate must write all of it, or with a number if it accumulates."""
        y = self.sets[0].y
        if self.kind.accumulate:
            y.fill(self._addend)
        else:
            bits(y).fill(256**y.itemsize - 1)

    def check(self, result: Any) -> float:
        y = self.gpu.own(result)
        if not math.isfinite(float(mxp.amax(y))):
            raise AssertionError("a result has elements that are not finite, or were not written")
        actual = np.concatenate([rows_of(y[index], rows)[:, columns] for index, rows, columns, _ in self._expected])
        expected = np.concatenate([values for *_, values in self._expected])
        tolerance = 2e-5 if self.kind.formats == FP32 else 0.01 if self.kind.promotes else 0.05
        return require_close(actual, expected, tolerance)

    def our_call(self, arrays: Arrays) -> Work:
        x, w, y, bias, offsets = arrays
        options: dict[str, Any] = {
            "bias": bias,
            "accumulate": self.kind.accumulate,
            "compute": "tf32" if self.kind.formats[0] == "tf32" else None,
            "promote_every": "auto" if self.kind.promotes else None,
            "split_k": self.gemm.split_k,
        }
        if offsets is None:
            return partial(mxp.matmul, x, w.mT, out=y, **options)
        return partial(mxp.grouped_matmul, x, w.mT, offsets, out=y, **options)

    def ours(self) -> Candidate:
        return Candidate(list(map(self.our_call, self.sets)), self.check)

    def _for_cublas(self, arrays: Arrays) -> list[cublaslt.Product]:
        """Each group is a product of its own."""
        x, w, y, bias, offsets = arrays
        kind, is_tf32 = self.kind, self.kind.formats[0] == "tf32"
        describe = partial(cublaslt.Product, bias=bias, tf32=is_tf32, promote=kind.promotes, accumulate=kind.accumulate)
        if offsets is None:
            return [describe(x, w, y)]
        return [
            describe(self.kind.operand(self._x[start:end], 0), w[group], y[start:end])
            for group, (start, end) in enumerate(self._spans)
        ]

    def cublas(self) -> Candidate:
        """The fastest algorithm that cuBLASLt proposes. Trial i uses the i-th proposal for every group."""
        sets = list(map(self._for_cublas, self.sets))
        proposals = [product.algorithms() for product in sets[0]]
        if not all(proposals):
            raise Unsupported("it proposes no algorithm")

        def run(rank: int, products: list[cublaslt.Product], y: Any) -> Any:
            for product, algorithms in zip(products, proposals, strict=True):
                product.launch(
                    algorithms[min(rank, len(algorithms) - 1)], self.gpu.workspace.data.ptr, self.gpu.stream.ptr
                )
            return y

        def way(rank: int) -> Candidate:
            runs = [partial(run, rank, products, arrays.y) for products, arrays in zip(sets, self.sets, strict=True)]
            return Candidate([*runs], self.check)

        return self.gpu.fastest([way(rank) for rank in range(max(map(len, proposals)))])

    def _tensors(self) -> list[Arrays]:
        return [Arrays(*(None if each is None else self.gpu.tensors(each) for each in arrays)) for arrays in self.sets]

    def _pytorchs(self) -> Candidate:
        pytorch.require_supported(self.gemm, self.gpu.capability)
        ways = zip(*(pytorch.ways(self.kind, arrays) for arrays in self._tensors()), strict=True)
        return self.gpu.fastest([Candidate(list(runs), self.check, "torch") for runs in ways])

    def _deepgemms(self) -> Candidate:
        deepgemm.require_supported(self.gemm, self.gpu.capability)
        return Candidate([deepgemm.call(self.kind, arrays) for arrays in self._tensors()], self.check, "torch")

    def case(self) -> Case:
        baselines: dict[str, Callable[[], Candidate]] = {CUBLAS: self.cublas}
        if pytorch.offers(self.gemm):
            baselines[TORCH] = self._pytorchs
        if deepgemm.offers(self.gemm):
            baselines[DEEPGEMM] = self._deepgemms
        return Case(self.ours(), baselines, self.gemm.flops, self.nbytes, self.reset)
