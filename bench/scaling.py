"""Time and memory on the CPU at ten times the suite's size, each over ten times what the usual size takes."""

import argparse
import statistics
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

import mixprec as mxp
from cpu_memory import peak_mib
from harness import Work

GROWTH = 10


def calls(rows: int) -> dict[str, Callable[[], Work]]:
    """Each allocates its result."""
    x = np.tile(np.random.default_rng(0).standard_normal((64, 4096), np.float32), (rows // 64, 1))
    narrow, weight = mxp.cast(x, "bf16"), mxp.quantize(x[:64].repeat(8, 0), block=(128, 128)).T
    plain: dict[str, Work] = {
        "cast": partial(mxp.cast, x, "bf16", rounding="stochastic"),
        "cast of a transpose": partial(mxp.cast, x.T, "e4m3"),
        "quantize": partial(mxp.quantize, x),
        "quantize_with_transpose": partial(mxp.quantize_with_transpose, narrow, block=(1, 128)),
        "analyze": partial(mxp.analyze, x, "fp16"),
        "sum of columns": partial(mxp.sum, narrow, 0),
        "cumsum": partial(mxp.cumsum, narrow),
        "softmax": partial(mxp.softmax, narrow),
        "layer_norm_backward": partial(mxp.layer_norm_backward, narrow, narrow),
        "cross_entropy": partial(mxp.cross_entropy, narrow, np.zeros(rows, np.int64)),
    }
    return {
        **{name: partial(lambda work: work, work) for name, work in plain.items()},
        "matmul": lambda: partial(mxp.matmul, mxp.quantize(x, block=(1, 128)), weight),
        "matmul, emulated": lambda: partial(mxp.matmul, mxp.quantize(x[::8], block=(1, 128)), weight, emulate="h100"),
        "AdamW.step": lambda: partial(mxp.AdamW([narrow.copy()]).step, [narrow]),
    }


def measure(make: Callable[[], Work]) -> tuple[float, float]:
    work = make()
    work()
    return statistics.median(timeit.repeat(work, number=1, repeat=5)), peak_mib(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096, help="of 4096 columns, at the usual size; a multiple of 64")
    rows = parser.parse_args().rows
    usual, large = ({name: measure(make) for name, make in calls(size).items()} for size in (rows, GROWTH * rows))
    print(f"{'':<24}{'ms':>8}{'ms':>8}{'ratio':>7}{'MiB':>8}{'MiB':>8}")
    for name, (seconds, mib) in usual.items():
        more_seconds, more_mib = large[name]
        times = f"{seconds * 1e3:>8.1f}{more_seconds * 1e3:>8.1f}{more_seconds / seconds / GROWTH:>7.2f}"
        print(f"{name:<24}{times}{mib:>8.1f}{more_mib:>8.1f}")


if __name__ == "__main__":
    main()
