"""Which products to try: for each GEMM kernel, for the planner's own choice, and for the CPU's emulation."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from .. import _native
from .._core.blocks import Block
from .._ops.tensor_core_models import GPUS
from .product import Product

Kernel: TypeAlias = dict[str, Any]
Options: TypeAlias = dict[str, Any]

_OUTPUTS = ("fp32", "bf16", "fp16")
_FP8_PAIRS = list(itertools.product(("e4m3", "e5m2"), repeat=2))
_ROWS, _TILES, _SQUARES = (1, -1), (1, 128), (128, 128)
_BLOCKWISE: Options = {"formats": ("e4m3", "e4m3"), "blocks": (_TILES, _SQUARES)}
_FLOAT32: Options = {"formats": ("fp32", "fp32")}
# Operands whose groups cut K, for each accumulation mode. The first is the commonest.
_K_GROUPED: dict[str, list[Options]] = {
    "chained": [
        {"transposed": (True, True)},
        {"formats": ("fp32", "fp32"), "compute": "tf32"},
        {"formats": ("e4m3", "e4m3"), "blocks": (_ROWS, None), "promote_every": None},
    ],
    "promoted": [{"formats": ("e4m3", "e4m3"), "blocks": (_ROWS, _ROWS)}, {"formats": ("e5m2", "e4m3")}],
    "3xtf32": [{**_FLOAT32, "transposed": (True, True)}],
    "block-scaled-1d2d": [{"formats": ("e4m3", "e4m3"), "blocks": (_TILES, None)}],
    "block-scaled-1d1d": [{"formats": ("e4m3", "e4m3"), "blocks": (_TILES, each)} for each in (_TILES, _ROWS)],
}


def kernels_of(device: int) -> dict[str, Kernel]:
    """The GEMM kernels that this GPU can choose, by name."""
    return named_kernels(_native.gemm_kernels(_native.device_info(device)[1]))


def named_kernels(kernels: list[Kernel]) -> dict[str, Kernel]:
    named = {kernel["name"]: kernel for kernel in kernels}
    assert len(named) == len(kernels)
    return named


def clusters_of(kernel: Kernel, sms: int) -> list[tuple[int, int]]:
    return [cluster for cluster in kernel["clusters"] if math.prod(cluster) <= sms]


def _main_loops(kernel: Kernel) -> list[Options]:
    """The operands of each main loop, the commonest first. The four of fp8 also share out the kinds of scales."""
    if kernel["accum_mode"] == "3xtf32":  # It has one loop, but the pass that splits its operands reads either layout.
        return [{**_FLOAT32, "transposed": (False, True)}, {**_FLOAT32, "transposed": (True, False)}]
    narrowest = (math.gcd(kernel["tile"][1], 128), 128)
    scales: dict[str, list[tuple[Block, Block]]] = {
        "chained": [(_ROWS, _ROWS), (None, None)],
        "promoted": [(None, None), (_ROWS, _ROWS), ((3, -1), None)],
        "block-scaled-1d2d": [(_TILES, _SQUARES), (_SQUARES, None), (None, (256, 128)), (_TILES, narrowest)],
        "block-scaled-1d1d": [(_TILES, _TILES), (_ROWS, (24, 128)), (_TILES, _SQUARES)],
    }
    fp8 = [
        {"formats": pair, "blocks": each}
        for pair, each in zip(_FP8_PAIRS, itertools.cycle(scales[kernel["accum_mode"]]))
    ]
    if kernel["accum_mode"] != "chained":
        return fp8
    halves = itertools.product(("bf16", "fp16"), itertools.product((False, True), repeat=2))
    return [
        *({"formats": (fmt, fmt), "transposed": transposed} for fmt, transposed in halves),
        {"formats": ("fp32", "fp32"), "compute": "tf32"},
        *({**options, "promote_every": None} for options in fp8),
    ]


def kernel_cases(kernel: Kernel, sms: int, quick: bool, integers: bool) -> Iterator[Product]:
    (tile_m, tile_n), clusters, loops = kernel["tile"], clusters_of(kernel, sms), _main_loops(kernel)
    first, last = loops[0], loops[-1]
    # Clusters and output types come in all their pairs.
    turns = ({"cluster": clusters[i % len(clusters)], "out": _OUTPUTS[(i + i // 3) % 3]} for i in itertools.count())

    def case(shape: tuple[int, int, int], loop: Options, **options: Any) -> Product:
        return Product(shape, **{**next(turns), **loop, **options}, kernel=kernel["kernel"], integers=integers)

    for index, loop in enumerate(loops):
        yield case((tile_m + 5, tile_n + 3, 145), loop, aligned=index % 2 == 0)
    # K is long enough for the pipeline of stages to wrap around more than twice.
    long_k = 128 * (2 * kernel["stages"] + 1) + 16
    yield case((9, tile_n + 8, long_k), last, out="fp32")
    ends = (0, 3, 3, tile_m + 5, tile_m + 70)
    yield case((tile_m + 80, tile_n + 8, 144), first, ends=ends, bias="fp32", accumulate=True)
    for loop in _K_GROUPED[kernel["accum_mode"]][: 1 if quick else None]:
        for cluster in clusters[-1:] if quick else clusters:
            options = {"k_ends": (3, 3, 140), "cluster": cluster, "accumulate": cluster == (2, 1)}
            yield case((tile_m + 5, tile_n + 8, 150), loop, **options)
    # One more cluster tile than a wave holds makes the clusters hand tiles on. Whole tiles take their scales in bulk.
    for cluster in (clusters[:1] if quick or not integers else clusters) if kernel["can_balance"] else []:
        if (wave := sms // math.prod(cluster)) > 1:
            shape = (tile_m * cluster[0] * (wave + 1), tile_n * cluster[1], 1040 if integers and not quick else 272)
            yield case(shape, first, cluster=cluster, balanced=True, out="bf16")
    if quick:
        return

    for loop in loops:
        yield case((3, 2, 5), loop)
        for cluster in clusters:
            yield case((2 * tile_m - 8, 2 * tile_n - 8, 272), loop, cluster=cluster, out="fp32")
    for cluster in clusters:
        yield case((tile_m + 8, tile_n + 8, long_k), first, cluster=cluster, out="fp32")
        yield case((3 * tile_m, 3 * tile_n, 144), last, cluster=cluster, ends=(1, 2 * tile_m + 5, 3 * tile_m - 9))
    yield case((9, tile_n + 8, long_k), last, split_k=3, bias="fp32")
    if kernel["accum_mode"] != "chained":
        # A lone consumer promotes several stages at a time, and then what is left over.
        for k in range(512, 1025, 128):
            yield case((20, 24, k), first, out="fp32")
    if kernel["accum_mode"] == "promoted" and kernel["long_partials"]:
        yield case((9, tile_n + 8, long_k), first, promote_every=384, out="fp32")
    for out, aligned, accumulate in itertools.product(_OUTPUTS, (True, False), (False, True)):
        options = {"out": out, "aligned": aligned, "accumulate": accumulate, "bias": "fp32" if accumulate else out}
        yield case((tile_m + 70, tile_n + 24, 32), last, **options)

    # Five or six tiles for each SM, which is more than a Hopper kernel queues. The model is slow, so it gets one case.
    shape = (tile_m * (sms // 2 + 1) - 7, 5 * tile_n - 8, 400 if integers else 144)
    for cluster in clusters if integers else clusters[-1:]:
        options = {"cluster": cluster, "accumulate": cluster == (2, 1), "bias": None if cluster == (1, 1) else "fp32"}
        yield case(shape, first, batch=(2,), out="bf16", **options)


_KINDS: list[Options] = [
    _BLOCKWISE,
    {"formats": ("bf16", "bf16")},
    {"formats": ("fp32", "fp32"), "compute": "tf32"},
    _FLOAT32,
    {"formats": ("fp16", "fp16"), "transposed": (True, True)},
    {"formats": ("e5m2", "e4m3"), "blocks": (_TILES, _TILES), "transposed": (True, True)},
    {"formats": ("e4m3", "e5m2"), "blocks": (_ROWS, _ROWS)},
    {"formats": ("bf16", "e4m3"), "blocks": (None, _SQUARES)},
    {"formats": ("fp32", "bf16"), "compute": "fp16"},
    {"formats": ("fp32", "e4m3"), "blocks": (None, _SQUARES)},
]


def planned_cases(sms: int, quick: bool, integers: bool) -> Iterator[Product]:
    """Products as users call them, with the passes around the kernel: repacking, converting and split-K."""
    for kind, out in zip(_KINDS, itertools.cycle(_OUTPUTS)):
        case = Product((40, 136, 300), **kind, out=out, integers=integers)
        yield replace(case, aligned=False, split_k=2, bias="bf16", accumulate=True)
        if not integers:
            yield replace(case, non_finite=True)
        if not quick:
            yield replace(case, shape=(1, 32 * sms, 1024))
            yield replace(case, batch=(2, 3))
            yield replace(case, ends=(7, 7, 33), bias="fp32")
            yield replace(case, shape=(16 * sms, 1024, 1024 if integers else 256))
    for kind in itertools.chain(*_K_GROUPED.values()):
        case = Product((40, 136, 300), **kind, k_ends=(7, 7, 290), out="bf16", aligned=False, integers=integers)
        yield replace(case, non_finite=not integers)


def widening_cases(sms: int, quick: bool, integers: bool) -> Iterator[Product]:
    """Every kernel that widens weights in registers, and the panels."""
    schemes = ("e4m3", "e5m2", "mxfp8", "mxfp4", "nvfp4", "int8", "int4")
    for index, formats in enumerate(itertools.product(("bf16", "fp16"), schemes)):
        blocks = (None, (64, 64) if formats[1] in ("e4m3", "e5m2") else None)
        case = Product((3, 24, 8200), formats, blocks, integers=integers)
        for tile_m in [(8, 16, 32, 64, 0)[index % 5]] if quick else (8, 16, 32, 64, 0):
            yield replace(case, shape=(tile_m + 3, 69, 300), widening_tile_m=tile_m)
        if not quick:
            yield replace(case, non_finite=not integers)
            yield replace(case, shape=(9, 64 * (2 * sms + 1), 96), out="bf16")
            yield replace(case, shape=(40, 24, 300), ends=(7, 7, 33), split_k=2, bias="fp32", accumulate=True)


def emulated_cases(quick: bool, integers: bool) -> Iterator[Product]:
    for model in GPUS:
        # The V100 has no bf16 and no tf32.
        for kind in [_BLOCKWISE, {"formats": ("fp16", "fp16")}] if model == "v100" else _KINDS[: 4 if quick else None]:
            case = Product((101, 70, 300), **kind, integers=integers, model=model, on_cpu=True)
            yield replace(case, non_finite=not integers)
            if not quick:
                yield replace(case, ends=(7, 7, 99), split_k=2, bias="bf16", accumulate=True, out="bf16")
                yield replace(case, batch=(2,), out="fp16")
