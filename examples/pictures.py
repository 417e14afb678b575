"""Draw the pictures of docs/guide/precision.md, from what mixprec computes."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import mixprec as mxp

FORMATS = ("fp32", "tf32", "bf16", "fp16", "e5m2", "e4m3")


def formats() -> Figure:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    ranges, grids = figure.subplots(1, 2, sharey=True)
    line = np.linspace(1, 1.5, 4001)
    for row, name in enumerate(FORMATS):
        fmt = mxp.finfo(name)
        least, normal, largest = (math.log2(x) for x in (fmt.smallest_subnormal, fmt.smallest_normal, fmt.max))
        ranges.barh(row, largest - normal, 0.6, normal, color="C0", label="normal" * (row == 0))
        ranges.barh(row, normal - least, 0.6, least, color="C0", alpha=0.35, label="subnormal" * (row == 0))
        grids.vlines(np.unique(mxp.round_to(line, fmt)), row - 0.3, row + 0.3, color="C0", linewidth=0.4 + 8 * fmt.eps)
        grids.text(1.515, row, f"2^-{fmt.mantissa_bits} apart", va="center")
    ranges.set(title="Range", xlabel="log2 of the magnitude", yticks=range(len(FORMATS)), yticklabels=FORMATS)
    ranges.invert_yaxis()
    ranges.legend(loc="lower right")
    grids.set(title="Precision: the values from 1 to 1.5", xlim=(0.99, 1.66), xticks=np.linspace(1, 1.5, 5))
    return figure


def stalled_sum() -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    sums, errors = figure.subplots(1, 2)
    terms = mxp.cast(np.full(10_000, 0.1), "bf16")
    counts = np.arange(1, len(terms) + 1)
    ways = {
        "naive, bf16": mxp.cumsum(terms, accumulator="bf16", method="naive"),
        "pairwise, bf16": mxp.cumsum(terms, accumulator="bf16"),
        "Kahan, bf16": mxp.cumsum(terms, accumulator="bf16", method="kahan"),
        "naive, float32": mxp.cumsum(terms, method="naive"),
    }
    for (label, running), width, style in zip(ways.items(), (1.5, 6, 3, 1.5), ("-", "-", "-", "--"), strict=True):
        sums.loglog(counts, running, style, linewidth=width, label=f"{label}: {running[-1]:.7g}")
        worst = np.maximum.accumulate(np.abs(running / (counts * float(terms[0])) - 1))
        errors.semilogx(counts, 100 * worst, style)
    stall = mxp.stagnation_point(0.1, "bf16")
    sums.text(len(terms), stall * 0.85, f"stalls at {stall:g}", ha="right", va="top", color="C0")
    sums.set(title="Adding bf16(0.1) again and again", xlabel="terms", ylabel="sum")
    sums.legend()
    errors.set_yscale("symlog", linthresh=0.1)
    errors.set(title="The largest error so far", xlabel="terms", ylabel="%", ylim=(-0.01, 150))
    errors.set_yticks([0, 0.1, 1, 10, 100], ["0", "0.1", "1", "10", "100"])
    return figure


def loss_scale() -> Figure:
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    gradients = np.exp2(np.random.default_rng(0).normal(-24, 3.5, 200_000)).astype(np.float32)
    safe = mxp.analyze(gradients, "fp16").safe_scales
    for axes, scale in zip(figure.subplots(3, 1), (1, safe[-1], 2.0**36), strict=True):
        mxp.analyze(gradients, "fp16", scale=scale).plot(axes).set_xlim(-42, 30)
        axes.legend(loc="upper right" if scale == 1 else "upper left")
        axes.label_outer()
    return figure


def promotion() -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    rng, depths = np.random.default_rng(0), 2 ** np.arange(7, 17)
    draws: dict[str, Any] = {"Normal operands": rng.standard_normal, "Operands uniform in [0, 1)": rng.random}
    for axes, (title, draw) in zip(figure.subplots(1, 2, sharey=True), draws.items(), strict=True):
        errors: dict[int | None, list[float]] = {None: [], 128: []}
        for depth in depths:
            a, b = mxp.quantize(draw((32, depth))), mxp.quantize(draw((32, depth))).T
            exact = a.dequantize().astype(np.float64) @ b.dequantize().astype(np.float64)
            for every, curve in errors.items():
                product = mxp.matmul(a, b, out_dtype="fp32", promote_every=every, emulate="h100")
                curve.append(float(100 * np.linalg.norm(product - exact) / np.linalg.norm(exact)))
        axes.loglog(depths, errors[None], "o-", label="left in the tensor core")
        axes.loglog(depths, errors[128], "o-", label="promoted every 128 products")
        axes.set_xscale("log", base=2)
        axes.set(title=title, xlabel="K", ylabel="error from summing alone, %")
        axes.grid(alpha=0.3)
        axes.label_outer()
    figure.axes[0].legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to put them, such as docs/guide/pictures")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for picture in (formats, stalled_sum, loss_scale, promotion):
        picture().savefig(folder / f"{picture.__name__}.png", dpi=100)


if __name__ == "__main__":
    main()
