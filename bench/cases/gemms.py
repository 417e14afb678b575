"""The products that the GPU benchmarks time, and the cost model's plans for each, which need no GPU."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import mixprec as mxp
from mixprec import _native
from mixprec._core import formats
from mixprec._core.blocks import round_up
from mixprec._native import SCALE_BLOCK_K, Accumulation, k_per_split

Block = tuple[int, int] | None


class Kind(NamedTuple):
    """y = x @ w.T. A transposed operand lies in memory with K as its outer axis."""

    formats: tuple[str, str]
    blocks: tuple[Block, Block] = (None, None)
    promotes: bool = True
    transposed: tuple[bool, bool] = (False, False)
    out: str = "bf16"
    bias: bool = False
    accumulate: bool = False

    @property
    def is_fp8(self) -> bool:
        return self.formats[0] in ("e4m3", "e5m2")

    @property
    def has_block_scales(self) -> bool:
        return self.blocks[0] == (1, SCALE_BLOCK_K)

    def operand(self, data: Any, side: int) -> Any:
        """Make x (side 0) or w (side 1) from float32 data. A tf32 operand stays plain float32, as a user's does."""
        fmt = self.formats[side].replace("tf32", "fp32")
        if self.is_fp8:
            return mxp.quantize(data, fmt, block=self.blocks[side])
        return mxp.cast(data.mT, fmt).mT if self.transposed[side] else mxp.cast(data, fmt)


FP32, BF16, E4M3 = ("fp32", "fp32"), ("bf16", "bf16"), ("e4m3", "e4m3")
KINDS = {
    "bf16": Kind(BF16),
    "bf16 x@w": Kind(BF16, transposed=(False, True)),
    "bf16 x.T@w": Kind(BF16, transposed=(True, True)),
    "bf16 x.T@w +=": Kind(BF16, transposed=(True, True), out="fp32", accumulate=True),
    "bf16 x.T@w.T": Kind(BF16, transposed=(True, False)),
    "bf16 bias": Kind(BF16, bias=True),
    "fp16": Kind(("fp16", "fp16"), out="fp16"),
    "tf32": Kind(("tf32", "tf32"), out="fp32"),
    "fp32": Kind(FP32, out="fp32"),
    "fp32 x@w": Kind(FP32, transposed=(False, True), out="fp32"),
    "e4m3 blocks": Kind(E4M3, ((1, 128), (128, 128))),
    "e4m3 tiles +=": Kind(E4M3, ((1, 128), (1, 128)), out="fp32", accumulate=True),
    "e4m3 per tensor": Kind(E4M3),
    "e4m3 per row": Kind(E4M3, ((1, -1), (1, -1))),
    "e4m3 unpromoted": Kind(E4M3, promotes=False),
    "e5m2 by e4m3": Kind(("e5m2", "e4m3")),
}


class Gemm(NamedTuple):
    kind: str
    m: int
    n: int
    k: int
    batch: int = 1
    groups: int = 0
    split_k: int = 1

    @property
    def ends(self) -> list[int]:
        """The end rows of uneven groups. They are multiples of 8, which cuBLASLt's block scales need."""
        shares = np.cumsum(np.random.default_rng(3).uniform(0.5, 1.5, self.groups or 1))
        return [8 * round(share * self.m / 8) for share in shares[:-1] / shares[-1]] + [self.m]

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def name(self) -> str:
        extras = [
            f"{key}={getattr(self, key)}" for key, plain in self._field_defaults.items() if getattr(self, key) != plain
        ]
        return " ".join([self.kind, f"{self.m}x{self.n}x{self.k}", *extras])


class Arrays(NamedTuple):
    x: Any
    w: Any
    y: Any
    bias: Any
    offsets: Any


DEFAULT_KINDS = ("bf16", "e4m3 per tensor", "e4m3 blocks")
MAIN_KINDS = ("bf16", "fp16", "tf32", "e4m3 per tensor", "e4m3 unpromoted", "e4m3 blocks")
_HEADLINE = Gemm("e4m3 blocks", 4096, 7168, 16384)
_SQUARES = (1024, 2048, 3072, 4096, 6144, 8192)
# Tokens, outputs and inputs. Llama-3-8B: attention's input and output, then the MLP's.
_LLAMA = [(8192, 6144, 4096), (8192, 4096, 4096), (8192, 28672, 4096), (8192, 4096, 14336)]
# DeepSeek-V3: attention's projections (down, up for queries, up for keys and values, and out), then an expert's two.
_DEEPSEEK = [
    (4096, n, k) for n, k in ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048))
]
# The kinds of the forward, dgrad and wgrad products of each recipe.
_RECIPES = [
    ("bf16", "bf16 x@w", "bf16 x.T@w"),
    ("e4m3 blocks", "e4m3 blocks", "e4m3 tiles +="),
    ("e4m3 per tensor", "e5m2 by e4m3", "e5m2 by e4m3"),
]
# cuBLASLt's fp8 needs N and K in multiples of 16, and its block scales M in multiples of 8.
_RAGGED = [
    Gemm("bf16", 4095, 4097, 4099),
    *(Gemm(kind, *shape) for shape in ((4104, 4112, 4144), (3000, 5008, 2000)) for kind, _, _ in _RECIPES),
]
_DEFAULT = [
    *(Gemm(kind, size, size, size) for size in (4096, 8192) for kind in DEFAULT_KINDS),
    # A large layer of each model, and a batch of few rows through it.
    Gemm("bf16", *_LLAMA[-1]),
    _HEADLINE,
    Gemm("bf16", 16, 4096, 7168),
    Gemm("e4m3 blocks", 128, 7168, 16384),
]
# One product for each target that the default run leaves out.
_TELLING = [
    *(Gemm(kind, 4096, 4096, 4096) for kind in (*MAIN_KINDS, "fp32")),
    Gemm("e4m3 tiles +=", 7168, 2048, 4096),
    Gemm("bf16", 4104, 4112, 4144),
    Gemm("e4m3 blocks", 32768, 4096, 7168, groups=8),
]


def _every_gemm() -> Iterator[Gemm]:
    """Every product of the suite. The most informative come first, in case a run is cut short."""
    yield from _DEFAULT
    yield from _TELLING
    for tokens, outputs, inputs in _DEEPSEEK + _LLAMA:
        yield from (Gemm(kind, tokens, outputs, inputs) for kind, _, _ in _RECIPES)
    for n, k in ((7168, 16384), (4096, 7168), (28672, 4096)):
        for m in (1, 16, 64, 128):
            yield from (Gemm(kind, max(m, 8) if kind == "e4m3 blocks" else m, n, k) for kind, _, _ in _RECIPES)
    yield from _RAGGED
    for m, n, k, groups in (
        (32768, 4096, 7168, 8),
        (32768, 7168, 2048, 8),
        (8192, 2048, 7168, 32),
        (256, 2048, 4096, 8),
    ):
        yield from (Gemm(kind, m, n, k, groups=groups) for kind in ("bf16", "e4m3 blocks"))
    for tokens, outputs, inputs in _DEEPSEEK + _LLAMA:
        for _, input_gradient, weight_gradient in _RECIPES:
            yield Gemm(input_gradient, tokens, inputs, outputs)
            yield Gemm(weight_gradient, outputs, inputs, tokens)
        yield from (Gemm(kind, tokens, outputs, inputs) for kind in ("fp16", "tf32"))
    yield from (Gemm(kind, 4096, 4096, 4096) for kind in KINDS)
    yield from (Gemm("fp32", *shape) for shape in ((2048,) * 3, (8192,) * 3, (16, 4096, 7168)))
    # Just over two waves of the middle tile.
    yield from (Gemm(kind, 2176, 2048, 4096) for kind in ("bf16", "e4m3 blocks"))
    yield Gemm("bf16", 1024, 1024, 128, batch=64)
    yield Gemm("bf16", 256, 256, 32768, split_k=16)
    yield Gemm("bf16", 16, 1024, 16384, split_k=4)
    yield from (Gemm(kind, size, size, size) for size in _SQUARES for kind in MAIN_KINDS)
    yield from (Gemm(kind, 16384, 16384, 16384) for kind in ("bf16", "e4m3 blocks"))


GEMMS = list(dict.fromkeys(_every_gemm()))


def _tags(gemm: Gemm) -> tuple[str, ...]:
    kind = KINDS[gemm.kind]
    if gemm.groups:
        return ("groups",)
    if kind.formats == FP32:
        return ("fp32",) if gemm[1:4] == (4096,) * 3 else ("fp32, other shapes",)
    if gemm.m <= 128:
        return ("few rows",)
    if gemm in _RAGGED:
        return ("ragged",)
    if not kind.is_fp8:
        return (kind.formats[0],) if gemm.m >= 2048 else ()
    if not kind.promotes:
        return ("unpromoted",)
    tag = {None: "per tensor", (1, -1): "per row", (1, 128): "weight gradient", (128, 128): "block scales"}[
        kind.blocks[1]
    ]
    return (tag, "headline") if gemm == _HEADLINE else (tag,)


class Listed(NamedTuple):
    gemm: Gemm
    tags: tuple[str, ...]
    is_default: bool


def suite(tiny: bool) -> list[Listed]:
    """The suite's products. Even the tiny ones end in a partial scale block, and have padded scales."""
    products: dict[Gemm, Listed] = {}
    for gemm in GEMMS:
        tags, is_default = _tags(gemm), gemm in _DEFAULT
        if tiny:
            m, n, k = (35, 49, 131) if gemm.k % 2 else (40, 144, 256)
            gemm = Gemm(gemm.kind, m, n, k, min(gemm.batch, 2), min(gemm.groups, 3), min(gemm.split_k, 2))
        if same := products.get(gemm):
            tags, is_default = tuple(dict.fromkeys(same.tags + tags)), same.is_default or is_default
        products[gemm] = Listed(gemm, tags, is_default)
    return list(products.values())


def chosen(tiny: bool, shapes: Sequence[tuple[int, ...]]) -> list[Listed]:
    """Every kind of product at each MxNxK of the user's, or with no shapes the suite's products."""
    if not shapes:
        return suite(tiny)
    sides = [shape for shape in shapes if len(shape) == 3]
    return [Listed(Gemm(kind, *shape), (), kind in DEFAULT_KINDS) for shape in sides for kind in KINDS]


def described(gemm: Gemm, capability: int) -> Any:
    """The product as the planner's bindings take it, with made-up addresses."""
    kind = KINDS[gemm.kind]
    accumulation = Accumulation.chained
    if kind.is_fp8 and kind.promotes:
        accumulation = Accumulation.block_scaled if kind.has_block_scales else Accumulation.promoted
    if kind.formats == FP32:  # The kernels get two tf32 terms for each value, with K contiguous.
        accumulation, kind = Accumulation.promoted, kind._replace(transposed=(False, False))
        gemm = gemm._replace(k=2 * round_up(gemm.k, 8))

    def matrices(fmt: str, transposed: bool = False) -> tuple[object, ...]:
        type_ = formats.named_type("bench", "fmt", fmt)
        return (
            256,
            type_.code,
            0,
            0,
            0,
            *(gemm.n * type_.dtype.itemsize, type_.dtype.itemsize)[:: -1 if transposed else 1],
        )

    widened = kind.is_fp8 and not _native.arch_of(capability).has_fp8_mma
    x, w = map(matrices, ("fp16", "fp16") if widened else kind.formats, kind.transposed)
    out = matrices(kind.out)
    arrays = (x, None, w, None, out, None, out if kind.accumulate else None, matrices("fp32"))
    rows_per_scale = (1, kind.blocks[1][0] if kind.blocks[1] else gemm.n)
    rule = accumulation, SCALE_BLOCK_K, k_per_split(gemm.k, gemm.split_k)
    groups = (256 if gemm.groups else 0, 4, gemm.groups)
    return arrays, rows_per_scale, (1, 1, gemm.batch, *gemm[1:4]), rule, groups


def plans(gemm: Gemm, capability: int, sms: int) -> list[dict[str, Any]]:
    """Every kernel and cluster that can serve, in the cost model's order."""
    return _native.gemm_plans(described(gemm, capability), capability, sms)


def plan_name(plan: dict[str, Any]) -> str:
    """The tile, the cluster, "p" for ping-pong, "c" for a scale in each column, and "b" for a balanced last wave."""
    tile = "{}x{}".format(*plan["tile"])
    form = plan["name"].partition(tile)[2].replace("-ping-pong", "p")
    by_column = "c" * (plan["accum_mode"] == "block-scaled-1d1d")
    return "{}{}{}/{}x{}{}".format(tile, by_column, form, *plan["cluster"], "b" * plan["balanced"])


def full_plan_name(stored: dict[str, Any]) -> str:
    """The name of a plan as a table stores it, with its stages and its raster width."""
    (kernel,) = (each for each in _native.gemm_kernels() if each["name"] == stored["kernel"])
    return f"{plan_name(kernel | stored)} s{stored['stages']} r{stored['raster_width']}"


def choices(products: Sequence[Gemm], capability: int, sms: int) -> Iterator[dict[str, Any]]:
    """The cost model's choice for each product, on a GPU that need not be here."""
    if not _native.HAS_CUDA:
        raise ValueError("this build of mixprec has no CUDA, and so no cost model")
    for gemm in products:
        plan = plans(gemm, capability, sms)[0]
        yield {"case": gemm.name, "plan": plan_name(plan), **{key: plan[key] for key in ("stages", "wave_efficiency")}}
