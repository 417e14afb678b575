"""Calls so small that their time is the host's overhead. They allocate their results, as most programs' calls do.

A function gets a new shape at every call, so that no cache of plans can hide its cost. The shapes are shuffled, so
every sample has the same mixture of sizes.
"""

import itertools
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

import mixprec as mxp

from ..harness import TORCH, Backend, Candidate, Case, Entry, Shape
from ..harness.accuracy import require_close, rows_of, sample
from ..harness.host_clock import can_drop_launches
from . import linear, training
from .gemms import KINDS

MOST_ROWS, COLUMNS, OUTPUTS = 8448, 256, 128  # On a GPU, the rows stand for a varying number of tokens.
TINY_PRODUCTS = range(2, 10), range(2, 18), range(2, 18)  # M, N and K on the CPU: 2048 shapes.
TINY_MATRICES = range(1, 9), range(1, 257)  # 2048 shapes too.
LAYER = 4, 128, 128  # Rows, inputs and outputs.
PARAMETERS = 100
DRY_RUN_SHAPES, CHECKED_ROWS = 8, 16

Definition = Callable[[Any], Any]  # From some rows of an input in float64, to the same rows of the result.


def _shuffled(backend: Backend, *lengths: Iterable[int]) -> list[Shape]:
    """Every shape with these lengths. The largest comes first, so that its checked call fills the memory pool."""
    *shapes, largest = itertools.product(*lengths)
    random.Random(0).shuffle(shapes)
    return [largest, *shapes][: DRY_RUN_SHAPES if backend.tiny else None]


def _views(backend: Backend, shapes: list[Shape], seed: int, fmt: str) -> list[Any]:
    """Contiguous arrays that all start at the start of one buffer."""
    buffer = backend.drawn((max(map(math.prod, shapes)),), seed, fmt)
    return [buffer[: math.prod(shape)].reshape(shape) for shape in shapes]


def _candidate(runs: Iterable[Any], first_input: Any, definition: Definition, tolerance: float) -> Candidate:
    rows = sample(first_input.shape[0], CHECKED_ROWS)
    expected = definition(rows_of(first_input, rows))
    return Candidate(list(runs), lambda y: require_close(rows_of(y, rows), expected, tolerance), "host")


def _times_transpose_of(w: Any) -> Definition:
    return lambda x: x @ rows_of(w, np.arange(w.shape[0])).T


def _unchanged(x: Any) -> Any:
    return x


# On a GPU.


def _row_counts(gpu: Backend) -> list[int]:
    return [rows for (rows,) in _shuffled(gpu, range(1, 1 + (DRY_RUN_SHAPES if gpu.tiny else MOST_ROWS)))]


def _gpu_matmul(gpu: Backend, kind: str) -> Case:
    counts = _row_counts(gpu)
    x, w = (KINDS[kind].operand(gpu.normal((rows, COLUMNS), i), i) for i, rows in enumerate([counts[0], OUTPUTS]))
    b = w.T
    return Case(_candidate((partial(mxp.matmul, x[:rows], b) for rows in counts), x, _times_transpose_of(w), 0.004))


def _gpu_function(gpu: Backend, function: Any, source: str, definition: Definition, tolerance: float) -> Case:
    inputs = _views(gpu, [(rows, COLUMNS) for rows in _row_counts(gpu)], 0, source)
    return Case(_candidate((partial(function, x) for x in inputs), inputs[0], definition, tolerance))


def _gpu_adamw(gpu: Backend) -> Case:
    ours = training.adamw(gpu, 1 << 15 if gpu.tiny else 1 << 18, "master", "fp32").ours
    return Case(Candidate(ours.runs[:1], ours.check, "host"))


def on_gpu(gpu: Backend) -> Iterator[Entry]:
    """On CuPy's arrays. The times include the launch, except under bench/drop_launches.sh."""
    of_rows = partial(partial, _gpu_function, gpu)
    judged = {
        "matmul bf16": partial(_gpu_matmul, gpu, "bf16"),
        "matmul e4m3 blocks": partial(_gpu_matmul, gpu, "e4m3 blocks"),
        "quantize": of_rows(partial(mxp.quantize, block=(1, 128)), "bf16", _unchanged, 2**-4),
        "cast": of_rows(partial(mxp.cast, fmt="bf16"), "fp32", _unchanged, 2**-8),
    }
    others = {
        "sum": of_rows(partial(mxp.sum, axis=1, keepdims=True), "bf16", lambda x: x.sum(1, keepdims=True), 1e-4),
        "softmax": of_rows(mxp.softmax, "bf16", lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True), 2**-8),
        f"AdamW.step, {training.TENSORS} arrays": partial(_gpu_adamw, gpu),
    }
    suffix = ", launch dropped" if can_drop_launches() else ""
    for name, make in (judged | others).items():
        yield Entry(f"host time of {name}{suffix}", make, ("new shapes",) if name in judged else ())


# On the CPU.


def _tiny_operands(cpu: Backend, fmt: str) -> tuple[list[Any], list[Any]]:
    """x and w of each product x @ w.T."""
    shapes = _shuffled(cpu, *TINY_PRODUCTS)
    return _views(cpu, [(m, k) for m, _, k in shapes], 0, fmt), _views(cpu, [(n, k) for _, n, k in shapes], 1, fmt)


def _pytorch_matmul(cpu: Backend) -> Candidate:
    """In float32, since PyTorch's bf16 products take a slower path on many CPUs."""
    xs, ws = _tiny_operands(cpu, "fp32")
    runs = [partial(operator.matmul, cpu.tensors(x), cpu.tensors(w).T) for x, w in zip(xs, ws, strict=True)]
    candidate = _candidate(runs, xs[0], _times_transpose_of(ws[0]), 1e-5)
    return Candidate(candidate.runs, lambda y: candidate.check(y.numpy()), "host")


def _cpu_matmul(cpu: Backend) -> Case:
    xs, ws = _tiny_operands(cpu, "bf16")
    ws = [mxp.quantize(w, block=(128, 128)) for w in ws]
    runs = (partial(mxp.matmul, x, w.T) for x, w in zip(xs, ws, strict=True))
    return Case(_candidate(runs, xs[0], _times_transpose_of(ws[0]), 0.004), {TORCH: partial(_pytorch_matmul, cpu)})


def _cpu_quantize(cpu: Backend) -> Case:
    xs = _views(cpu, _shuffled(cpu, *TINY_MATRICES), 0, "bf16")
    runs = (partial(mxp.quantize, x, block=(1, 128)) for x in xs)
    return Case(_candidate(runs, xs[0], _unchanged, 2**-4), {TORCH: partial(_pytorch_matmul, cpu)})


def _cpu_adamw(cpu: Backend, fmt: str) -> Case:
    """Both optimisers step the same number of parameters, so the ratio of their times is also that for each one."""
    import torch

    import mixprec.torch as mxt

    sizes = list(range(1, 1 + PARAMETERS))
    weights, grads = (cpu.drawn((sum(sizes),), seed, fmt) for seed in (1, 2))
    expected = training.after_first_step(weights, grads)

    def candidate(make: Callable[..., Any]) -> Candidate:
        flat = cpu.tensors(weights.copy())
        parameters = [torch.nn.Parameter(part) for part in flat.split(sizes)]
        for parameter, grad in zip(parameters, cpu.tensors(grads.copy()).split(sizes), strict=True):
            parameter.grad = grad
        optimizer = make(parameters, training.LEARNING_RATE)

        def step() -> Any:
            optimizer.step()
            return flat

        return Candidate([step], lambda result: require_close(cpu.own(result), expected, 0.01), "host")

    return Case(candidate(mxt.AdamW), {TORCH: partial(candidate, partial(torch.optim.AdamW, fused=True))})


def on_cpu(cpu: Backend) -> Iterator[Entry]:
    """The functions take NumPy's arrays. PyTorch is the baseline of every case."""
    yield Entry("host time of matmul, bf16 by e4m3 blocks", partial(_cpu_matmul, cpu), ("tiny matmul",))
    yield Entry("host time of quantize", partial(_cpu_quantize, cpu), ("tiny quantize",))
    for fmt in ("fp32", "bf16"):
        layer = partial(linear.case, cpu, LAYER, "blockwise", fmt, "host")
        yield Entry(f"host time of {linear.title(LAYER, 'blockwise')}, {fmt}", layer, ("tiny Linear",))
    for fmt in ("fp32", "bf16"):
        name = f"host time of mixprec.torch.AdamW, {PARAMETERS} parameters, {fmt}"
        yield Entry(name, partial(_cpu_adamw, cpu, fmt), ("tiny AdamW",))
