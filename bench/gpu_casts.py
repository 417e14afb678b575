"""Casts and quantisation on the GPU. Each result must equal the CPU back end's, bit for bit."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import mixprec as mxp
from gpu_memory import beside_copy, upload
from harness import Case, Contender, Named, normal, require_equal

_normal = functools.lru_cache(1)(normal)


def _arrays(result: Any) -> list[Any]:
    if isinstance(result, tuple):
        return [array for part in result for array in _arrays(part)]
    return [result.data, result.scale] if isinstance(result, mxp.Quantized) else [result]


def _case(shape: tuple[int, int], source: str, rounding: str, reads: int, make: Callable[[], Any]) -> Case:
    """`make` gives a function of x and its options, with fresh state."""

    def fresh() -> Any:
        generator = mxp.Generator(1) if rounding == "stochastic" else None
        return functools.partial(make(), rounding=rounding, rng=generator)

    host = mxp.cast(_normal(shape, 0), source)
    expected, x, function = _arrays(fresh()(host)), upload(host), fresh()
    out = fresh()(upload(np.zeros_like(host)))

    def check() -> None:
        for actual, wanted in zip(_arrays(out), expected, strict=True):
            require_equal(mxp.to_host(actual), wanted)

    nbytes = reads * host.nbytes + sum(array.nbytes for array in expected)
    return beside_copy(Contender(lambda: function(x, out=out), check), nbytes)


def _delayed(method: str) -> Any:
    scaling = mxp.DelayedScaling()
    scaling.quantize([5.0])
    scaling.update()
    return getattr(scaling, method)


def _cases(large: tuple[int, int], small: tuple[int, int]) -> Iterator[tuple[str, tuple[int, int], str, int, Any]]:
    """Each one's name, shape and input format, how often it reads its input, and what makes its function."""

    def stateless(function: Any, **options: Any) -> Any:
        return lambda: functools.partial(function, **options)

    for source, target in (("fp32", "bf16"), ("bf16", "e4m3"), ("e4m3", "bf16")):
        yield f"cast {source} to {target}", large, source, 1, stateless(mxp.cast, fmt=target)
    for source in ("fp32", "bf16"):
        yield f"round_to {source}", large, source, 1, stateless(mxp.round_to, fmt=mxp.Format(4, 2))
    for block in (None, (1, 128), (128, 128), (128, 1), (1, -1), (1, 32), (64, 64)):
        yield f"quantize bf16, block={block}", large, "bf16", 1 if block else 2, stateless(mxp.quantize, block=block)
    yield "quantize bf16, block=None, held on chip", small, "bf16", 1, stateless(mxp.quantize)
    for block in (None, (1, 128), (128, 128), (1, -1)):
        make, reads = stateless(mxp.quantize_with_transpose, block=block), 2 if block in (None, (1, -1)) else 1
        yield f"quantize_with_transpose bf16, block={block}", large, "bf16", reads, make
    for method in ("quantize", "quantize_with_transpose"):
        yield f"{method} bf16, delayed", large, "bf16", 1, functools.partial(_delayed, method)


def cases(tiny: bool) -> Iterator[Named]:
    shapes = [(128, 256)] * 2 if tiny else ((16384, 8192), (2048, 4096))
    for name, shape, source, reads, make in _cases(*shapes):
        for rounding in ("nearest", "stochastic"):
            yield f"{name}, {rounding}", functools.partial(_case, shape, source, rounding, reads, make)
