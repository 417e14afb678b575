"""One matrix product as a case: on small integers against BLAS, or on real numbers against a tensor-core model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import _native
from .._core.arrays import Array, Shape
from .._core.blocks import Block, round_up
from .._core.device import CPU
from .._core.formats import FP8
from .._ops.matmul import grouped_matmul, matmul
from .._ops.quantize import quantize, quantize_with_transpose
from .._ops.quantized import GroupedQuantized, Quantized
from .cases import Arrays, Case, Processor, Trial, fetched
from .data import DTYPES, Data

_MARGIN = 16  # Elements on each side of a row. They make a whole number of 16-byte chunks in any type.
# With this amax in each block, a scheme's values are small multiples of 1/16, which any tensor core sums exactly.
_EXACT_AMAX = {"nvfp4": 5.25, "int8": -127.5, "int4": -7.5}
_SIMPLIFIED = ("batch", "ends", "bias", "accumulate", "split_k", "cluster", "transposed", "aligned", "out")


@dataclass(frozen=True)
class Product(Case):
    """``a @ w.T``, where `shape` is (M, N, K)."""

    formats: tuple[str, str] = ("bf16", "bf16")
    blocks: tuple[Block, Block] = (None, None)
    transposed: tuple[bool, bool] = (False, False)  # Whether each operand is contiguous across K.
    compute: str | None = None
    promote_every: int | str | None = "auto"
    split_k: int = 1
    batch: Shape = ()
    ends: Shape | None = None  # The end row of each group.
    k_ends: Shape | None = None  # The same for groups that cut K. An fp8 operand's blocks then restart at each.
    bias: str | None = None
    accumulate: bool = False
    out: str = "fp32"
    aligned: bool = True  # Whether rows start on 16 bytes. Those of an operand always do if a kernel is forced.
    non_finite: bool = False
    kernel: int | None = None  # None leaves the choice to the planner.
    cluster: tuple[int, int] = (1, 1)
    balanced: bool = False  # It needs a cluster and a shape that leave the last wave partly empty.
    # Forces the tile of the kernels that widen weights in registers or, with 0, the narrowest panels.
    widening_tile_m: int | None = None
    # With integers, any order of summing gives the same values, so no model of the tensor cores is needed.
    integers: bool = True
    model: str | None = None
    on_cpu: bool = False

    def prepare(self) -> Trial:
        data, (m, n, k) = Data(self.seed), self.shape
        draw = data.integers if self.integers else data.normal
        stack = self.batch if self.ends is None else (len(self.ends),)
        inputs = {"a": self._operand(data, 0, (*self.batch, m, k)), "w": self._operand(data, 1, (*stack, n, k))}
        if self.bias is not None:
            inputs["bias"] = draw((n,) if self.ends is None else (*stack, n), self.bias)
        out_shape = (*(self.batch if self.k_ends is None else (len(self.k_ends),)), m, n)
        if self.accumulate:
            inputs["out"] = draw(out_shape, self.out)

        # The padding around the output is compared too, which shows an out-of-bounds store.
        frame, window = _frame(out_shape, DTYPES[self.out], self.aligned)
        if self.accumulate:
            frame[window] = inputs["out"]
        expected = frame.copy()
        summing = {} if self.integers else {"emulate": self.model, "promote_every": self.promote_every}
        self._multiply(inputs["a"], inputs["w"], inputs.get("bias"), expected[window], summing)

        def run(processor: Processor) -> Arrays:
            a, w = (self._placed(processor, inputs[name], side) for side, name in enumerate("aw"))
            bias, out = processor.put(inputs["bias"]) if self.bias else None, processor.put(frame)
            options = {"emulate": self.model if processor.device == CPU else None, "promote_every": self.promote_every}
            if processor.device != CPU:
                _native.force_gemm_plan(self.kernel, self.cluster, 0, 0, self.balanced)
                _native.force_widening(self.widening_tile_m or 0, 0, int(self.widening_tile_m == 0))
            self._multiply(a, w, bias, out[window], options)
            return _parts(fetched(out)["result"], window)

        # BLAS may give a zero either sign.
        return Trial(inputs, run, _parts(expected, window), {"out": 0.0} if self.integers else {})

    def smaller(self) -> Iterator[Case]:
        if self.balanced:
            yield replace(self, balanced=False)
            return
        for option in dataclasses.fields(self):
            if option.name in _SIMPLIFIED and getattr(self, option.name) != option.default:
                simpler: dict[str, Any] = {option.name: option.default}
                yield replace(self, **simpler)
        for shape in self.halved_shapes():
            yield replace(self, shape=shape, ends=_within(self.ends, shape[0]), k_ends=_within(self.k_ends, shape[2]))

    def other_kernels(self) -> list[Case] | None:
        if self.integers or self.on_cpu:
            return None
        if self.kernel is None:
            return [self]
        mode = _native.gemm_kernels()[self.kernel]["accum_mode"]
        alike = [each for each in _native.gemm_kernels(_native.device_info(0)[1]) if each["accum_mode"] == mode]
        return [replace(self, kernel=each["kernel"], cluster=(1, 1), balanced=False) for each in alike]

    def _operand(self, data: Data, side: int, shape: Shape) -> Array | Quantized | GroupedQuantized:
        fmt = self.formats[side]
        is_fp8, is_plain = any(fmt == type_.name for type_ in FP8), fmt in ("fp32", "bf16", "fp16")
        x = (data.integers if self.integers else data.normal)(shape, fmt if is_plain else "fp32")
        if self.integers and self.formats == ("fp32", "fp32") and not self.compute and side == shape[-1] % 2:
            x += data.integers(shape, "fp32") / 4096  # One operand gets low tf32 terms, and the sums stay exact.
        if self.non_finite:
            data.with_values(x, np.nan, np.inf, -np.inf)
        if is_plain:
            return x
        if self.k_ends is not None and self.blocks[side] is not None:
            options: dict[str, Any] = {"block": self.blocks[side], "power_of_two": self.integers}
            return quantize_with_transpose(x.T, fmt, offsets=list(self.k_ends), **options)[1]
        if self.integers and not is_fp8:
            x[..., ::16] = _EXACT_AMAX.get(fmt, 6)
        quantized = quantize(x, fmt, block=self.blocks[side])
        if self.integers and is_fp8:  # The scales keep the layout that `quantize` gives them.
            quantized.data[...] = data.integers(shape, fmt)
            quantized.scale[...] = 2.0 ** data.rng.integers(-2, 3, quantized.scale.shape)
        return quantized

    def _placed(self, processor: Processor, x: Any, side: int) -> Any:
        """Place an operand with NaN all around it, so that an out-of-bounds load shows in the result."""
        if isinstance(x, GroupedQuantized):
            return replace(x, padded=processor.put(x.padded), offsets=processor.put(x.offsets))
        if isinstance(x, Quantized):
            codes, placed = self._placed(processor, x.data, side), processor.put(x)
            parts: dict[str, Any] = {"scheme": x.scheme, "tensor_scale": placed.tensor_scale, "shape": x.shape}
            return Quantized(codes, placed.scale, x.block, **parts)
        lines = x.mT if self.transposed[side] else x
        frame, window = _frame(lines.shape, x.dtype, self.aligned or self.kernel is not None)
        frame[window] = lines
        view = processor.put(frame)[window]
        return view.mT if self.transposed[side] else view

    def _multiply(self, a: Any, w: Any, bias: Array | None, out: Array, summing: dict[str, Any]) -> None:
        options = {"compute": self.compute, "split_k": self.split_k, "accumulate": self.accumulate, **summing}
        ends = self.k_ends if self.ends is None else self.ends
        if ends is None:
            matmul(a, w.mT, out=out, bias=bias, **options)
        else:
            grouped_matmul(a, w.mT, list(ends), out=out, bias=bias, **options)


def _within(ends: Shape | None, length: int) -> Shape | None:
    return ends and tuple(min(end, length) for end in ends)


def _frame(shape: Shape, dtype: Any, aligned: bool) -> tuple[Array, tuple[Any, ...]]:
    """An array of 0xFF bytes, which are NaN in every format, and the index of a window of this shape inside it."""
    *batch, rows, columns = shape
    pitch = round_up(columns, _MARGIN) + 2 * _MARGIN + (not aligned)
    frame = np.full((*batch, rows + 1, pitch), -1, f"i{dtype.itemsize}").view(dtype)
    return frame, (..., slice(rows), slice(_MARGIN, _MARGIN + columns))


def _parts(frame: Array, window: tuple[Any, ...]) -> Arrays:
    _, rows, columns = window
    return {
        "out": frame[window],
        "padding before the rows": frame[..., : columns.start],
        "padding after the rows": frame[..., columns.stop :],
        "padding below the rows": frame[..., rows.stop :, :],
    }
