"""ResNet-50's convolutions in bf16, channels-last, beside PyTorch's: cuDNN in bf16 on a GPU, and float32 on the CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import mixprec as mxp

from ..harness import TORCH, Backend, Candidate, Case, Entry, Shape
from ..harness.accuracy import require_close, sample

CHECKED_PIXELS, CHECKED_CHANNELS = 24, 4
TOLERANCE = 0.006


class Layer(NamedTuple):
    side: int  # Of the input.
    inputs: int
    outputs: int
    taps: int
    stride: int = 1

    @property
    def name(self) -> str:
        return f"{self.taps}x{self.taps}/{self.stride}, {self.inputs} to {self.outputs} at {self.side}^2"

    @property
    def out_side(self) -> int:
        return -(-self.side // self.stride)


def resnet50() -> list[Layer]:
    """Its 23 different layers. A stage's stride is in its first 3x3 filter."""
    layers, side, channels = [Layer(224, 3, 64, 7, 2)], 56, 64
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        layers += [Layer(side, channels, width, 1), Layer(side, width, width, 3, stride)]
        layers.append(Layer(side, channels, 4 * width, 1, stride))
        side, channels = side // stride, 4 * width
        layers += [Layer(side, width, channels, 1), Layer(side, channels, width, 1), Layer(side, width, width, 3)]
    return list(dict.fromkeys(layers))


def _values(x: Any) -> Any:
    """An array of any library as float64 on the host, with its channels last."""
    return mxp.to_host(x).astype(np.float64).transpose(0, 2, 3, 1)


def _windows(layer: Layer, image: Any) -> Any:
    """The unfolded rows of one image."""
    padded = np.pad(image, [(layer.taps // 2,) * 2] * 2 + [(0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (layer.taps,) * 2, (0, 1))
    return windows[:: layer.stride, :: layer.stride].transpose(0, 1, 3, 4, 2).reshape(layer.out_side**2, -1)


def _case(backend: Backend, layer: Layer, batch: int, on_gpu: bool, backward: bool) -> Case:
    def drawn(shape: Shape, seed: int) -> Any:
        if shape[1:3] == (1, 1):  # Both layouts are the same in memory.
            return backend.drawn((shape[0], shape[3], 1, 1), seed, "bf16")
        return backend.drawn(shape, seed, "bf16").transpose(0, 3, 1, 2)

    shapes = [
        (batch, layer.side, layer.side, layer.inputs),
        (layer.outputs, layer.taps, layer.taps, layer.inputs),
        (batch, layer.out_side, layer.out_side, layer.outputs),
    ]
    nbytes = 2 * sum(int(np.prod(shape)) for shape in shapes)
    sets = backend.sets(nbytes, lambda: [drawn(shape, seed) for seed, shape in enumerate(shapes)])
    options: dict[str, Any] = {"stride": layer.stride, "padding": layer.taps // 2}

    # Only the last image is checked. Its dx is judged by the identity <dx, x> = <dy, y>, for each of its channels, and
    # dweight by a corner of its central tap.
    x, weight, dy = _values(sets[0][0][-1:])[0], _values(sets[0][1]), _values(sets[0][2][-1:])[0]
    rows, filters = _windows(layer, x), weight.reshape(layer.outputs, -1)

    def check_y(y: Any) -> float:
        pixels = sample(len(rows), CHECKED_PIXELS)
        return require_close(_values(y[-1:]).reshape(len(rows), -1)[pixels], rows[pixels] @ filters.T, TOLERANCE)

    def check_gradients(gradients: Any) -> float:
        few, centre = slice(CHECKED_CHANNELS), layer.taps // 2
        inputs, outputs = _values(sets[0][0][:, few, :: layer.stride, :: layer.stride]), _values(sets[0][2][:, few])
        found = _values(gradients[1][few, few])[:, centre, centre]
        require_close(found, np.einsum("nhwk,nhwc->kc", outputs, inputs), TOLERANCE)
        expected = (dy.reshape(len(rows), -1) @ filters * rows).reshape(-1, layer.inputs).sum(0)
        return require_close((_values(gradients[0][-1:])[0] * x).sum((0, 1)), expected, 4 * TOLERANCE)

    def ours(x: Any, weight: Any, dy: Any) -> Any:
        if backward:
            return partial(mxp.conv2d_backward, dy, x, weight, output_mask=(True, True, False), **options)
        return partial(mxp.conv2d, x, weight, **options)

    def theirs(arrays: list[Any]) -> Any:
        x, weight, dy = (backend.tensors(each) if on_gpu else backend.tensors(each).float() for each in arrays)
        import torch

        torch.backends.cudnn.benchmark = True
        if not backward:
            return partial(torch.nn.functional.conv2d, x, weight, **options)
        geometry = [layer.stride] * 2, [layer.taps // 2] * 2, [1, 1], False, [0, 0], 1
        return partial(torch.ops.aten.convolution_backward, dy, x, weight, None, *geometry, [True, True, False])

    check = check_gradients if backward else check_y
    return Case(
        Candidate([ours(*arrays) for arrays in sets], check),
        {TORCH: lambda: Candidate(list(map(theirs, sets)), check, "torch")},
        2 * (1 + backward) * batch * rows.size * layer.outputs,
        nbytes,
    )


def entries(backend: Backend, on_gpu: bool) -> Iterator[Entry]:
    tiny = [Layer(12, 3, 32, 7, 2), Layer(8, 64, 64, 3), Layer(8, 64, 64, 3, 2), Layer(8, 64, 64, 1)]
    batch = 2 if backend.tiny else 128 if on_gpu else 8
    for backward in (False, True):
        name = "conv2d_backward" if backward else "conv2d"
        for layer in tiny if backend.tiny else resnet50():
            make = partial(_case, backend, layer, batch, on_gpu, backward)
            yield Entry(f"{name} bf16 {layer.name}, {batch} images", make, (name,))
