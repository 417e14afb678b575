"""Convolutions and their gradients as cases, for each kernel that runs them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import _native
from .._core.arrays import Array
from .._ops.conv import conv2d, conv2d_backward
from .cases import Arrays, Case, Processor, Trial, fetched
from .data import Data
from .gemms import clusters_of, kernels_of

# The dense kernels whose tiles Hopper's convolutions use. Forcing one forces the convolution's tile too.
_TMA_TILES = ("sm90-chained-128x256", "sm90-chained-128x128-ping-pong", "sm90-chained-128x64", "sm90-chained-64x64")
_TMA_FLOAT32_TILE = "sm90-3xtf32-128x128"
_COMPUTE = ("bf16", "fp16", "tf32")


@dataclass(frozen=True)
class Convolution(Case):
    """`shape` is (N, C, H, W, K), where C and K count the channels of one group."""

    compute: str = "bf16"
    taps: tuple[int, int] = (3, 3)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    channels_last: bool = True
    out: str = "fp32"
    backward: bool = False
    kernel: int | None = None  # None leaves the choice to the planner.
    cluster: tuple[int, int] = (1, 1)
    # With integers, any order of summing gives the same values, so no model of the tensor cores is needed.
    integers: bool = True
    model: str | None = None

    def prepare(self) -> Trial:
        data, (images, channels, height, width, filters) = Data(self.seed), self.shape
        fmt = "fp32" if self.compute == "tf32" else self.compute

        def drawn(*shape: int) -> Array:
            x = (data.integers if self.integers else data.normal)(shape, fmt).transpose(0, 3, 1, 2)
            return x if self.channels_last else np.ascontiguousarray(x)

        inputs = {
            "x": drawn(images, height, width, self.groups * channels),
            "weight": drawn(self.groups * filters, *self.taps, channels),
        }
        if self.backward:
            sides = (-(-side // step) for side, step in zip((height, width), self.stride, strict=True))
            inputs = {"dy": drawn(images, *sides, self.groups * filters), **inputs}
        else:
            inputs["bias"] = drawn(1, 1, 1, self.groups * filters).ravel()
        expected = self._call(list(inputs.values()), None if self.integers else self.model)

        def run(processor: Processor) -> Arrays:
            _native.force_gemm_plan(self.kernel, self.cluster, 0, 0, False)
            _native.force_widening(0, 0, 0)
            return self._call(list(map(processor.put, inputs.values())), None)

        # BLAS may give a zero either sign.
        return Trial(inputs, run, expected, dict.fromkeys(expected, 0.0) if self.integers else {})

    def smaller(self) -> Iterator[Case]:
        if self.groups > 1:
            yield replace(self, groups=1)
        yield from (replace(self, shape=shape) for shape in self.halved_shapes())

    def other_kernels(self) -> list[Case] | None:
        return None if self.integers else [self]

    def _call(self, arrays: list[Array], emulate: str | None) -> Arrays:
        padding = tuple(taps // 2 * step for taps, step in zip(self.taps, self.dilation, strict=True))
        options: dict[str, Any] = {"stride": self.stride, "padding": padding, "dilation": self.dilation}
        options |= {"groups": self.groups, "compute": self.compute, "emulate": emulate}
        results = (
            conv2d_backward(*arrays, **options) if self.backward else conv2d(*arrays, out_dtype=self.out, **options)
        )
        return {name: np.ascontiguousarray(x) for name, x in fetched(results).items()}


def _tma_cases(device: int, sms: int, quick: bool) -> Iterator[Convolution]:
    for name, kernel in kernels_of(device).items():
        if name not in (*_TMA_TILES, _TMA_FLOAT32_TILE):
            continue
        (tile_m, tile_n), clusters = kernel["tile"], [each for each in clusters_of(kernel, sms) if each[1] == 1]
        case = Convolution((3, 80, 7, 9, tile_n + 8), taps=(3, 1), kernel=kernel["kernel"])
        computes = ("fp32",) * 3 if name == _TMA_FLOAT32_TILE else _COMPUTE
        case = replace(case, compute=computes[0])
        for index, (compute, out) in enumerate(zip(computes, ("bf16", "fp16", "fp32"), strict=True)):
            yield replace(case, compute=compute, out=out, cluster=clusters[index % len(clusters)])
        for cluster in [] if quick else clusters:
            yield replace(case, taps=(3, 3), stride=(2, 3), dilation=(2, 1), groups=2, cluster=cluster)
            # Five tiles for each SM, which is more than the kernel queues.
            yield replace(case, shape=(5 * sms * tile_m // 64 + 1, 32, 8, 8, 16), out="bf16", cluster=cluster)


def _gather_cases(sms: int, quick: bool) -> Iterator[Convolution]:
    """Hopper too leaves taps of 32 bytes or less to these kernels. The number of filters chooses the tile."""
    for filters in (120, 56, 24):
        for compute in _COMPUTE:
            yield Convolution((sms, 8, 11, 11, filters), compute, out="fp32" if compute == "tf32" else compute)
        # The weight's gradient has a tile for each 512 pixels.
        for compute in _COMPUTE[: 1 if quick else 2]:
            yield Convolution((sms, 8, 23, 21, filters), compute, (3, 1), backward=True)


def cases(device: int, sms: int, quick: bool, integers: bool) -> Iterator[Convolution]:
    """Each tile with each mainloop, and then the passes around the kernels: repacking, phases and panels."""
    planned = [
        Convolution((2, 3, 17, 15, 20), taps=(7, 7), stride=(2, 2), channels_last=False),
        Convolution((2, 32, 9, 10, 48), "fp16", stride=(2, 2)),
        Convolution((2, 32, 9, 10, 32), "tf32", dilation=(2, 1)),
        Convolution((2, 24, 9, 10, 72), "fp32"),
        Convolution((2, 3, 9, 10, 2), groups=5),
        Convolution((2, 16, 9, 10, 8), stride=(5, 1), groups=2),
        Convolution((2, 40, 9, 10, 24), taps=(1, 1)),
    ]
    planned += [replace(case, backward=True) for case in planned]
    for case in (*_tma_cases(device, sms, quick), *_gather_cases(sms, quick), *planned):
        yield replace(case, integers=integers)
