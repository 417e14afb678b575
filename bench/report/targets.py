"""The targets, and the verdict of a run on each."""

import collections
import statistics
from typing import Any, NamedTuple

from ..harness import COPY, CUBLAS, DEEPGEMM, GFLOAT, NUMPY, OURS, TE, TORCH, TORCH_BF16, Result


class Target(NamedTuple):
    title: str
    tags: str  # The tags of the cases that the target covers, with a bar between them.
    goal: float | None  # None for a row that only informs.
    baselines: tuple[str, ...] = ()  # The fastest baseline counts.
    unit: str = ""  # "speed", "time" or "memory" for our ratio to a baseline, or else the unit of our own figure.
    by_mean: bool = False  # Whether the geometric mean must meet the goal, instead of every case.

    @property
    def more_is_better(self) -> bool:
        return self.unit in ("speed", "TFLOP/s")

    def covers(self, tags: list[str]) -> bool:
        return not set(tags).isdisjoint(self.tags.split("|"))

    def is_met_by(self, value: float) -> bool:
        return self.goal is None or (value >= self.goal if self.more_is_better else value <= self.goal)

    def value(self, result: Result) -> float | None:
        """The figure that is compared with the goal, or None if mixprec failed or no baseline ran."""
        if "failed" in result:
            return None
        seconds: float = result["sides"][OURS]["seconds"]
        if not self.baselines:
            figures = {
                "TFLOP/s": result["flops"] / seconds / 1e12,
                "µs": seconds * 1e6,
                "ms": seconds * 1e3,
                "s": seconds,
            }
            return float(result["mib"] if self.unit == "MiB" else figures[self.unit])
        theirs: list[float] = [result["sides"][name]["seconds"] for name in self.baselines if name in result["sides"]]
        if not theirs:
            return None
        if self.unit == "memory":
            return float(result["mib"] / max(result["baseline_mib"], 2**-10))
        return min(theirs) / seconds if self.unit == "speed" else seconds / min(theirs)


def _product(title: str, tags: str, goal: float | None, by_mean: bool = False) -> Target:
    return Target(title, tags, goal, (CUBLAS, TORCH), "speed", by_mean)


def _bandwidth(title: str, tags: str, goal: float | None = 0.9) -> Target:
    return Target(title, tags, goal, (COPY,), "speed")


def _time(title: str, tags: str, baseline: str, goal: float | None) -> Target:
    return Target(title, tags, goal, (baseline,), "time")


TARGETS = {
    "cuda": [
        *(_product(f"{fmt}, 2048 rows or more", fmt, 1.02, by_mean=True) for fmt in ("bf16", "fp16", "tf32")),
        _product("each of those three, at every shape", "bf16|fp16|tf32", 0.95),
        _product("float32 at 4096^3, against float32 without tf32", "fp32", 1.5),
        _product("float32 at other shapes", "fp32, other shapes", None),
        _product("fp8, one scale, promoted", "per tensor", 1.05),
        _product("fp8, one scale, unpromoted", "unpromoted", None),
        _product("fp8, 1x128 by 128x128", "block scales", 1.05),
        Target("fp8 with block scales, either kind", "block scales|weight gradient", 1.0, (DEEPGEMM,), "speed", True),
        Target("fp8 blocks at 4096x7168x16384, on an H100", "headline", 1350, unit="TFLOP/s"),
        _product("1 to 128 rows", "few rows", 0.95),
        _product("ragged sizes", "ragged", 0.95),
        _product("groups", "groups", 0.95),
        _product("the fp8 weight gradient, 1x128 by 1x128", "weight gradient", 0.95),
        _product("8-bit weights, 1 to 16 rows by 7168x16384, against bf16", "widening 8-bit", 1.7),
        _product("4-bit weights, 1 to 16 rows by 7168x16384, against bf16", "widening 4-bit", 2.8),
        _product("quantised weights, 2048 rows or more, against bf16", "widening many rows", 0.9),
        _product("quantised weights at other shapes, against bf16", "widening", None),
        Target("`conv2d` on ResNet-50's layers in bf16, against cuDNN", "conv2d", 0.8, (TORCH,), "speed"),
        Target("their `conv2d_backward`", "conv2d_backward", None, (TORCH,), "speed"),
        _bandwidth("casts and `round_to`, stochastic too", "casts", 0.92),
        _bandwidth("`quantize`, blocks or delayed", "blocks", 0.92),
        _bandwidth("`quantize`, one scale, counting both reads", "tensor", 0.92),
        _bandwidth("MX, NVFP4 and integers, either way, counting NVFP4's two reads", "block formats", 0.8),
        _bandwidth("the same, with the transpose", "block formats, both", None),
        _bandwidth("fp32 ops", "fp32 ops|islands"),  # Older saved runs have the second tag.
        _bandwidth("SwiGLU and its gradients", "swiglu"),
        _bandwidth("the same, quantised with the transpose", "swiglu, quantised", 0.8),
        _bandwidth("sums", "sums"),
        _bandwidth("`AdamW`, and the passes over gradients", "AdamW", 0.92),
        _bandwidth("`analyze` and `lost_updates`, with their wait", "analyze", None),
        Target("an fp8 `Linear`, both ways, against bf16", "Linear", 1.4, (TORCH,), "speed"),
        Target("a Llama-3-8B block after `convert`, both ways, against bf16", "Llama block", 1.45, (TORCH,), "speed"),
        Target("that block, against the blockwise recipe", "Llama block", 1.0, (TE,), "speed"),
        Target("a layer of fp8 experts, both ways, against bf16", "experts", None, (TORCH,), "speed"),
        Target("that layer, against the blockwise recipe", "experts", 1.0, (TE,), "speed"),
        Target("`linear_cross_entropy`, both ways", "fused loss", None, (TORCH,), "speed"),
        Target("host time of `matmul`, `quantize` or `cast`, on a new shape", "new shapes", 10, unit="µs"),
    ],
    "cpu": [
        _time("nearest casts from float32", "narrow", COPY, 1.0),
        _time("nearest casts from float32", "narrow", TORCH, 1.1),
        _time("casts to float32", "widen", COPY, 1.0),
        _time("casts to float32", "widen", TORCH, 1.1),
        _time("stochastic casts", "stochastic", COPY, 2.0),
        _time("stochastic `accumulate` into bf16", "stochastic totals", COPY, None),
        _time("stochastic `round_to`", "round_to", GFLOAT, 0.01),
        _time("`quantize`, one scale", "tensor", COPY, 2.0),
        _time("`quantize`, blocks", "blocks", COPY, 1.25),
        _time("`quantize` to MX or integers", "block formats", COPY, 1.25),
        _time("`quantize` to NVFP4", "nvfp4", COPY, 2.0),
        _time("those formats, stochastic or with the transpose", "block formats, other", COPY, None),
        _time("`dequantize` of those formats", "block formats, back", COPY, 1.25),
        _time("a delayed cast", "delayed", COPY, 1.25),
        _time("`quantize_with_transpose`, 1x128", "both 1x128", COPY, 2.5),
        _time("`quantize_with_transpose`, other scales", "both", COPY, None),
        _time("`analyze`", "analyze", COPY, 2.0),
        _time("`lost_updates`", "lost", COPY, None),
        _time("block-scaled fp8 `matmul`, 2048^3", "matmul", NUMPY, 1.3),
        _time('`matmul` with `emulate="h100"`, 2048^3', "emulate", NUMPY, 25),
        _time("1 row by 16-bit weights, 16384x8192", "1 row, 16 bits", NUMPY, 0.6),
        _time("1 row by 8-bit weights", "1 row, 8 bits", NUMPY, 0.4),
        _time("1 row by 4-bit weights", "1 row, 4 bits", NUMPY, 0.3),
        _time("8 rows by any of them, against NumPy's 1 row", "8 rows", NUMPY, 1.2),
        _time("64 to 2048 float32 rows by any of them", "many rows", NUMPY, 1.1),
        _time("256 bf16 rows by any of them", "many bf16 rows", NUMPY, 1.1),
        _time("`conv2d` on ResNet-50's layers in bf16, against float32", "conv2d", TORCH, 1.5),
        _time("their `conv2d_backward`", "conv2d_backward", TORCH, None),
        _time("generating from fp8 or int8 weights, against float32", "generate, 8 bits", TORCH, 1 / 1.3),
        _time("the same, against bf16", "generate, 8 bits", TORCH_BF16, 1.0),
        _time("generating from the other formats, against float32", "generate, others", TORCH, None),
        _time("softmax and log-softmax on bf16, either way", "softmax", TORCH, 1.0),
        _time("layer and group norm, either way", "norms", TORCH, 1.0),
        _time("RMS norm, cross-entropy and MSE, either way", "losses", TORCH, 1.0),
        _time("`exp`, `log`, `pow`", "elementwise", TORCH, 1.0),
        _time("SwiGLU, either way", "swiglu", TORCH, 1.0),
        _time("`sum` and `norm` of bf16, to float32", "sum|norm", TORCH, 1.0),
        _time("`sum` of bf16", "sum", TORCH_BF16, None),
        _time("`cumsum` of bf16, to float32", "cumsum", TORCH, None),
        _time("an `AdamW` step with masters, unscaling and clipping", "masters", TORCH, 1 / 1.5),
        _time("`linear_cross_entropy`, 4096 tokens by 49,152 classes, both ways", "fused loss", TORCH, 1.15),
        Target("its peak memory, gradients included", "fused loss", 0.25, (TORCH,), "memory"),
        _time("a tiny `matmul` on a new shape, against a tiny `@`", "tiny matmul", TORCH, 8),
        _time("a tiny `quantize` on a new shape, against a tiny `@`", "tiny quantize", TORCH, 5),
        _time("a 128x128 blockwise `Linear` on 4 rows, both ways", "tiny Linear", TORCH, 3),
        _time("`mixprec.torch.AdamW` on tiny parameters, against the fused one", "tiny AdamW", TORCH, 2),
        Target("memory of a cast or `quantize`, beyond its output", "in place", 1, unit="MiB"),
        Target("memory of a product with those weights, beyond its output", "packed scratch", 32, unit="MiB"),
        Target("memory of an `AdamW` step on tensors of 2 MiB", "AdamW", 0.25, unit="MiB"),
        Target("memory to `load` a tensor of 16 MiB from a file of 256", "load", 20, unit="MiB"),
        Target("memory of `from_pretrained` beyond a model in shards of 124 MiB", "from_pretrained", 124, unit="MiB"),
        Target("`import mixprec`, after NumPy and ml_dtypes", "import", 50, unit="ms"),
        Target("the four runs of `examples/train_numpy.py`", "example", 300, unit="s"),
    ],
}


class Verdict(NamedTuple):
    target: Target
    values: dict[str, float]  # By case.
    planned: int  # The cases of the whole suite that it covers.
    failures: int
    missing: dict[str, int]  # For each baseline, the cases in which it did not run, or was wrong.

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.values.values())

    @property
    def worst_first(self) -> list[str]:
        return sorted(self.values, key=self.values.__getitem__, reverse=not self.target.more_is_better)

    @property
    def misses(self) -> int:
        if self.target.by_mean and self.values:
            return int(not self.target.is_met_by(self.mean))
        return sum(not self.target.is_met_by(value) for value in self.values.values())

    @property
    def word(self) -> str:
        """Plain "met" is kept for a target whose cases were all measured, against every baseline with such a call."""
        if self.failures:
            return f"{self.failures} FAILED"
        notes = [f"{baseline} missing in {count}" for baseline, count in self.missing.items()]
        if self.misses:
            short = "short" if self.target.by_mean or len(self.values) == 1 else f"short in {self.misses}"
            return ", ".join([short, *notes])
        if notes:
            return ", ".join(notes)
        if not self.values:
            return "not measured"
        if self.target.goal is None:
            return ""
        return "met" if len(self.values) == self.planned else "met so far"


def judge(report: dict[str, Any], instructions: str | None) -> list[Verdict]:
    verdicts = []
    for target in TARGETS[report["device"]]:
        planned = {name for name, tags in report["suite"].items() if target.covers(tags)}
        results = [r for r in report["results"] if r["case"] in planned and r["instructions"] == instructions]
        values = {r["case"]: value for r in results if (value := target.value(r)) is not None}
        failures = sum("failed" in r for r in results)
        absent = (name for r in results for name in (*r.get("unserved", ()), *r.get("broken", ())))
        missing = collections.Counter(name for name in absent if name in target.baselines)
        verdicts.append(Verdict(target, values, len(planned), failures, missing))
    return verdicts
