"""SwiGLU and its gradients in bf16: alone, and as the loader of the transposing quantiser."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import mixprec as mxp
from mixprec import _native

from ..harness import COPY, TORCH, Backend, Candidate, Case, Entry, Shape
from ..harness.accuracy import require_close, rows_of, sample

SAMPLED_ROWS = 16


def _exact(gate: Any, up: Any, dy: Any = None) -> list[Any]:
    sigmoid = 1 / (1 + np.exp(-gate))
    if dy is None:
        return [gate * sigmoid * up]
    return [dy * up * sigmoid * (1 + gate * (1 - sigmoid)), dy * gate * sigmoid]


def _alone(gate: Any, up: Any, dy: Any = None) -> Any:
    return (mxp.swiglu(gate, up),) if dy is None else mxp.swiglu_backward(dy, gate, up)


def _quantized(gate: Any, up: Any, dy: Any = None) -> Any:
    return tuple(_native.quantize_swiglu(gate, up, dy))


def _pytorchs(gate: Any, up: Any, dy: Any = None) -> Any:
    """PyTorch's operators, with the activation that its forward pass would have saved."""
    import torch

    silu = torch.nn.functional.silu
    if dy is None:
        return lambda: [silu(gate) * up]
    saved = silu(gate)
    return lambda: [torch.ops.aten.silu_backward(dy * up, gate), dy * saved]


def case(backend: Backend, shape: Shape, is_backward: bool, quantizes: bool) -> Case:
    inputs, results = 2 + is_backward, 1 + is_backward
    # Two fp8 copies of a result are as large as one in bf16. Each has a scale for 128 elements.
    nbytes = math.prod(shape) * (32 * (inputs + results) + quantizes * results) // 16
    sets = backend.sets(nbytes, lambda: [backend.drawn(shape, seed, "bf16") for seed in range(inputs)])
    rows = sample(shape[0], SAMPLED_ROWS)
    expected = _exact(*(rows_of(each, rows) for each in sets[0]))

    def check(arrays: Any) -> float:
        pairs = zip(arrays, expected, strict=True)
        return max(require_close(rows_of(backend.own(actual), rows), wanted, 0.02) for actual, wanted in pairs)

    def check_operands(arrays: Any) -> float:
        codes = [each.view(ml_dtypes.float8_e4m3fn) for each in arrays[::2]]
        operands = [mxp.Quantized(*parts, (1, 128)) for parts in zip(codes, arrays[1::2], strict=True)]
        pairs = zip(operands[::2] + [each.T for each in operands[1::2]], expected * 2, strict=True)
        return max(require_close(rows_of(actual, rows), wanted, 0.07) for actual, wanted in pairs)

    runs = [partial(_quantized if quantizes else _alone, *each) for each in sets]
    ours = Candidate(list(runs), check_operands if quantizes else check)
    baselines = {
        COPY: lambda: backend.copy(math.prod(shape), nbytes),
        TORCH: lambda: Candidate([_pytorchs(*map(backend.tensors, each)) for each in sets], check, "torch"),
    }
    return Case(ours, {COPY: baselines[COPY]} if quantizes else baselines, nbytes=nbytes)


def entries(backend: Backend, shape: Shape) -> Iterator[Entry]:
    for quantizes in (False, True):
        for is_backward in (False, True):
            name = f"swiglu{'_backward' * is_backward} bf16 {shape[0]}x{shape[1]}{', quantised both ways' * quantizes}"
            tags = ("swiglu, quantised" if quantizes else "swiglu",)
            yield Entry(name, partial(case, backend, shape, is_backward, quantizes), tags)
