"""The products that the GPU benchmarks time. Run it for the cost model's choice for each, which needs no GPU."""

import argparse
from typing import Any, NamedTuple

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


BF16, E4M3 = ("bf16", "bf16"), ("e4m3", "e4m3")
KINDS = {
    "bf16": Kind(BF16),
    "bf16 x@w": Kind(BF16, transposed=(False, True)),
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


HEADLINE = (4096, 4096, 4096)
_SHAPES = [
    (8192, 8192, 8192),
    (3072, 3072, 3072),
    (2048, 2048, 2048),
    (1024, 1024, 4096),
    (4096, 7168, 2048),
    (2176, 2048, 4096),  # Just over two waves of the middle tile.
    (4096, 16384, 512),
    (128, 7168, 16384),
    (16, 4096, 7168),
    (1, 8192, 8192),
]
GEMMS = [
    *(Gemm(kind, *HEADLINE) for kind in KINDS),
    *(Gemm(kind, *shape) for shape in _SHAPES for kind in ("bf16", "e4m3 blocks")),
    Gemm("e4m3 per tensor", 8192, 8192, 8192),
    Gemm("bf16", 4095, 4097, 4099),
    Gemm("bf16", 1024, 1024, 128, batch=64),
    Gemm("bf16", 256, 256, 32768, split_k=16),
    Gemm("bf16", 16, 1024, 16384, split_k=4),
    *(Gemm(kind, m, 2048, 4096, groups=8) for m in (16384, 256) for kind in ("bf16", "e4m3 blocks")),
]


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
