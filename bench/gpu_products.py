"""One product's arrays on the GPU, the check of its result, and the ways to compute it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

import cublaslt
import mixprec as mxp
from gemms import KINDS, Gemm
from harness import require_close
from mixprec import _native

SAMPLED_ROWS = 48


def _ends(gemm: Gemm) -> list[int]:
    """Uneven groups, in the multiples of 4 rows that cuBLAS's block scales need."""
    shares = np.cumsum(np.random.default_rng(3).uniform(0.5, 1.5, gemm.groups or 1))
    return [4 * round(share * gemm.m / 4) for share in shares[:-1] / shares[-1]] + [gemm.m]


def _values(x: Any) -> Any:
    return x.dequantize() if isinstance(x, mxp.Quantized) else mxp.cast(x, "fp32")


class Product:
    def __init__(self, gemm: Gemm, normal: Callable[[tuple[int, ...], int], Any]) -> None:
        self.gemm, self.kind = gemm, KINDS[gemm.kind]
        batch = (gemm.batch,) * (gemm.batch > 1)
        self._upload = functools.partial(mxp.asarray, like=cupy.empty(0))
        self._x_data = self._upload(normal((*batch, gemm.m, gemm.k), 1))
        self.x = self._operand(self._x_data, 0)
        self.w = self._operand(
            self._upload(normal((*((gemm.groups,) if gemm.groups else batch), gemm.n, gemm.k), 2)), 1
        )
        self.bias = mxp.cast(self._upload(normal((gemm.n,), 3)), self.kind.out) if self.kind.bias else None
        self.y = mxp.cast(cupy.zeros((*batch, gemm.m, gemm.n), np.float32), self.kind.out)
        self.ends = _ends(gemm)
        self._offsets = cupy.asarray(np.int32(self.ends))  # type: ignore[arg-type]

        self._rows = np.unique(np.linspace(0, gemm.m - 1, SAMPLED_ROWS).astype(int))
        left, right = (mxp.to_host(_values(side)) for side in (self.x, self.w))
        self._expected = left[..., self._rows, :] @ right.mT + (
            0 if self.bias is None else mxp.to_host(_values(self.bias))
        )
        if gemm.groups:
            self._expected = self._expected[np.searchsorted(self.ends, self._rows, "right"), np.arange(len(self._rows))]
        self.reset()

    def _operand(self, data: Any, side: int) -> Any:
        fmt = self.kind.formats[side]
        if self.kind.is_fp8:
            return mxp.quantize(data, fmt, block=self.kind.blocks[side])
        return mxp.cast(data.mT, fmt).mT if self.kind.transposed[side] else mxp.cast(data, fmt)

    def reset(self) -> None:
        """To NaN, so that the next contender must write it again; or to zero, for one that adds to it."""
        self.y.view(np.uint8).fill(0 if self.kind.accumulate else 0xFF)

    def check(self) -> None:
        require_close(mxp.to_host(self.y)[..., self._rows, :], self._expected, 0.01)
        self.reset()

    def ours(self, plan: dict[str, Any] | None = None) -> None:
        kind = self.kind
        function: Any = functools.partial(mxp.grouped_matmul, offsets=self._offsets) if self.gemm.groups else mxp.matmul
        _native.force_gemm_plan(None if plan is None else (plan["kernel"], plan["cluster"]))
        function(
            self.x,
            self.w.mT,
            out=self.y,
            bias=self.bias,
            accumulate=kind.accumulate,
            compute="tf32" if kind.formats[0] == "tf32" else None,
            promote_every="auto" if kind.promotes else None,
            split_k=self.gemm.split_k,
        )
        _native.force_gemm_plan(None)

    def for_cublas(self) -> Iterator[cublaslt.Product]:
        """cuBLASLt has no grouped call, so each group is a product of its own."""
        describe = functools.partial(
            cublaslt.Product, bias=self.bias, promote=self.kind.promotes, accumulate=self.kind.accumulate
        )
        if not self.gemm.groups:
            yield describe(self.x, self.w, self.y)
            return
        for group, (start, end) in enumerate(itertools.pairwise([0, *self.ends])):
            yield describe(self._operand(self._x_data[start:end], 0), self.w[group], self.y[start:end])
