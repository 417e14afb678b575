"""The products that the GPU benchmarks time. Run it for the cost model's choice for each, which needs no GPU."""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

import mixprec as mxp
from mixprec import _formats, _native
from mixprec._matmul.accumulation import BLOCK_SCALED, CHAINED, PROMOTED, SCALE_DEPTH, Accumulation, part_depth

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

    def operand(self, data: Any, side: int) -> Any:
        """x or w, from float32. Those of tf32 stay plain float32, as a user's are."""
        fmt = self.formats[side].replace("tf32", "fp32")
        if self.is_fp8:
            return mxp.quantize(data, fmt, block=self.blocks[side])
        return mxp.cast(data.mT, fmt).mT if self.transposed[side] else mxp.cast(data, fmt)


BF16, E4M3 = ("bf16", "bf16"), ("e4m3", "e4m3")
KINDS = {
    "bf16": Kind(BF16),
    "bf16 x@w": Kind(BF16, transposed=(False, True)),
    "bf16 x.T@w": Kind(BF16, transposed=(True, True)),
    "bf16 x.T@w +=": Kind(BF16, transposed=(True, True), out="fp32", accumulate=True),
    "bf16 x.T@w.T": Kind(BF16, transposed=(True, False)),
    "bf16 bias": Kind(BF16, bias=True),
    "fp16": Kind(("fp16", "fp16"), out="fp16"),
    "tf32": Kind(("tf32", "tf32"), out="fp32"),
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
    def name(self) -> str:
        extras = [
            f"{key}={getattr(self, key)}" for key, plain in self._field_defaults.items() if getattr(self, key) != plain
        ]
        return " ".join([self.kind, f"{self.m}x{self.n}x{self.k}", *extras])


MAIN_KINDS = ("bf16", "fp16", "tf32", "e4m3 per tensor", "e4m3 unpromoted", "e4m3 blocks")
_HEADLINE = Gemm("e4m3 blocks", 4096, 7168, 16384)
_SQUARES = (1024, 2048, 3072, 4096, 6144, 8192, 16384)
# Tokens, outputs and inputs. Llama-3-8B: attention's input and output, then the MLP's.
_LLAMA = [(8192, 6144, 4096), (8192, 4096, 4096), (8192, 28672, 4096), (8192, 4096, 14336)]
# DeepSeek-V3: attention's projections (down, up for queries, up for keys and values, and out), then an expert's two.
_DEEPSEEK = [
    (4096, n, k) for n, k in ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048))
]
# The forward product, the input's gradient and the weight's.
_RECIPES = [
    ("bf16", "bf16 x@w", "bf16 x.T@w"),
    ("e4m3 blocks", "e4m3 blocks", "e4m3 tiles +="),
    ("e4m3 per tensor", "e5m2 by e4m3", "e5m2 by e4m3"),
]
# cuBLASLt's fp8 needs N and K in multiples of 16, and its block scales M in multiples of 4.
_RAGGED = [
    Gemm("bf16", 4095, 4097, 4099),
    *(Gemm(kind, *shape) for shape in ((4100, 4112, 4144), (3000, 5008, 2000)) for kind, _, _ in _RECIPES),
]
# One or two for each target, which the quick mode runs and the sweep takes first.
QUICK = [
    *(Gemm(kind, 4096, 4096, 4096) for kind in MAIN_KINDS),
    _HEADLINE,
    *(Gemm(kind, 8192, 8192, 8192) for kind, _, _ in _RECIPES),
    Gemm("e4m3 tiles +=", 7168, 2048, 4096),
    Gemm("bf16", 16, 4096, 7168),
    Gemm("e4m3 blocks", 128, 7168, 16384),
    Gemm("bf16", 4100, 4112, 4144),
    Gemm("e4m3 blocks", 32768, 4096, 7168, groups=8),
]


def _every_gemm() -> Iterator[Gemm]:
    """The most telling first, for a run that is cut short."""
    yield from QUICK
    for tokens, outputs, inputs in _DEEPSEEK + _LLAMA:
        yield from (Gemm(kind, tokens, outputs, inputs) for kind, _, _ in _RECIPES)
    for n, k in ((7168, 16384), (4096, 7168), (28672, 4096)):
        for m in (1, 16, 64, 128):
            yield from (Gemm(kind, max(m, 4) if kind == "e4m3 blocks" else m, n, k) for kind, _, _ in _RECIPES)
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
    # Just over two waves of the middle tile.
    yield from (Gemm(kind, 2176, 2048, 4096) for kind in ("bf16", "e4m3 blocks"))
    yield Gemm("bf16", 1024, 1024, 128, batch=64)
    yield Gemm("bf16", 256, 256, 32768, split_k=16)
    yield Gemm("bf16", 16, 1024, 16384, split_k=4)
    yield from (Gemm(kind, size, size, size) for size in _SQUARES for kind in MAIN_KINDS)


GEMMS = list(dict.fromkeys(_every_gemm()))


def _tags(gemm: Gemm) -> tuple[str, ...]:
    kind = KINDS[gemm.kind]
    if gemm.groups:
        return ("groups",)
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
    quick: bool


def suite(tiny: bool) -> list[Listed]:
    """Tiny products still end in part of a block, and pad their scales."""
    products: dict[Gemm, Listed] = {}
    for gemm in GEMMS:
        tags, quick = _tags(gemm), gemm in QUICK
        if tiny:
            m, n, k = (35, 49, 131) if gemm.k % 2 else (36, 144, 256)
            gemm = Gemm(gemm.kind, m, n, k, min(gemm.batch, 2), min(gemm.groups, 3), min(gemm.split_k, 2))
        if same := products.get(gemm):
            tags, quick = tuple(dict.fromkeys(same.tags + tags)), same.quick or quick
        products[gemm] = Listed(gemm, tags, quick)
    return list(products.values())


def plans(gemm: Gemm, capability: int, sms: int) -> list[dict[str, Any]]:
    """Every kernel and cluster that can serve, in the cost model's order."""
    kind = KINDS[gemm.kind]
    accumulation = CHAINED
    if kind.is_fp8 and kind.promotes:
        accumulation = BLOCK_SCALED if kind.blocks[0] == (1, SCALE_DEPTH) else PROMOTED

    def matrices(fmt: str, transposed: bool = False) -> tuple[int, ...]:
        type_ = _formats.named_type("bench", "fmt", fmt)
        return (
            256,
            type_.code,
            0,
            0,
            0,
            *(gemm.n * type_.dtype.itemsize, type_.dtype.itemsize)[:: -1 if transposed else 1],
        )

    x, w = map(matrices, ("fp16", "fp16") if kind.is_fp8 and capability < 89 else kind.formats, kind.transposed)
    out = matrices(kind.out)
    arrays = (x, None, w, None, out, None, out if kind.accumulate else None, matrices("fp32"))
    rows_per_scale = (1, kind.blocks[1][0] if kind.blocks[1] else gemm.n)
    sums = Accumulation(accumulation, SCALE_DEPTH, part_depth("bench", gemm.k, gemm.split_k))
    groups = (256 if gemm.groups else 0, 4, gemm.groups)
    return _native.gemm_plans((arrays, rows_per_scale, (1, 1, gemm.batch, *gemm[1:4]), sums, groups), capability, sms)


def plan_name(plan: dict[str, Any]) -> str:
    """The tile, the cluster, and "p" for ping-pong or "c" for a scale in each column."""
    suffix = "p" * (plan["teams"] > 1) + "c" * (plan["sums"] == "fully-scaled")
    return "{}x{}{}/{}x{}".format(*plan["tile"], suffix, *plan["cluster"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, default=90, help="80 for an A100; the default is an H100's")
    parser.add_argument("--sms", type=int, default=132)
    arguments = parser.parse_args()
    if not _native.HAS_CUDA:
        parser.error("this build of mixprec has no CUDA, and so no cost model")
    if arguments.capability < 80 or arguments.sms < 1:
        parser.error("--capability must be 80 or more, and --sms 1 or more")
    print(f"{'product':<44}{'tile/cluster':<16}stages  wave efficiency")
    for gemm in GEMMS:
        plan = plans(gemm, arguments.capability, arguments.sms)[0]
        print(f"{gemm.name:<44}{plan_name(plan):<16}{plan['stages']:>6}{plan['wave_efficiency']:>17.2f}")


if __name__ == "__main__":
    main()
