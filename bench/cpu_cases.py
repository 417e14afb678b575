"""The CPU's benchmarks. Those that need PyTorch, gfloat or matplotlib are left out where it is not installed."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import cast_cases
import cpu_programs
import linear_layer
import mixprec as mxp
import training_cases
from accuracy import require_close
from cpu_memory import peak_mib
from harness import Case, Contender, Entry, Place, Shape, Unserved
from island_cases import both_ways, every_island

NARROW = ("bf16", "fp16", "e4m3", "e5m2")
ISLAND_TAGS = {"softmax": "softmax", "log_softmax": "softmax", "layer_norm": "norms", "group_norm": "norms"}


def _weighed(make: Callable[..., Case], *arguments: Any) -> Callable[[], Case]:
    def weighed() -> Case:
        case = make(*arguments)
        case.weigh = peak_mib
        return case

    return weighed


def _round_to(place: Place, shape: Shape) -> Case:
    case = cast_cases.round_to(place, shape, "fp32", "stochastic")

    def gfloats() -> Contender:
        """It is given its noise, so only its rounding is timed."""
        if not importlib.util.find_spec("gfloat"):
            raise Unserved("gfloat is not installed")
        import gfloat
        from gfloat.formats import format_info_ocp_e5m2 as e5m2

        x, noise = place.normal(shape, 0), np.random.default_rng(1).integers(0, 1 << 16, shape)
        mode = gfloat.RoundMode.StochasticFastest
        return Contender([partial(gfloat.round_ndarray, e5m2, x, mode, srbits=noise, srnumbits=16)], case.ours.check)

    case.rivals["gfloat"] = gfloats
    return case


def _matmul(place: Place, size: int, emulate: str | None) -> Case:
    qx = mxp.quantize(place.normal((size, size), 1), block=(1, 128))
    qw = mxp.quantize(place.normal((size, size), 2), block=(128, 128))
    x, w = qx.dequantize(), qw.dequantize()
    expected, full = x[:64].astype(np.float64) @ w.T, np.zeros((size, size), np.float32)
    ours = partial(mxp.matmul, qx, qw.T, out=mxp.cast(full, "bf16"), emulate=emulate)
    rival = Contender([partial(np.matmul, x, w.T, out=full)], lambda y: require_close(y[:64], expected, 1e-5))
    return Case(
        Contender([ours], lambda y: require_close(y[:64], expected, 0.004)), {"NumPy": lambda: rival}, 2 * size**3
    )


def _casts(place: Place, shape: Shape) -> Iterator[Entry]:
    for fmt in NARROW:
        for tag, source, target, rounding in [
            ("narrow", "fp32", fmt, "nearest"),
            ("widen", fmt, "fp32", "nearest"),
            ("stochastic", "fp32", fmt, "stochastic"),
        ]:
            make = _weighed(cast_cases.cast, place, shape, source, target, rounding)
            yield Entry(f"cast {source} to {target}, {rounding}", make, (tag, "in place"), fmt == "bf16")
    quantizers: dict[str, dict[Any, str]] = {
        "quantize": {
            None: "tensor",
            **dict.fromkeys([(1, 128), (128, 128), (128, 1), (1, -1)], "blocks"),
            "delayed": "delayed",
        },
        "quantize_with_transpose": {(1, 128): "both 1x128", **dict.fromkeys([None, (128, 128), (1, -1)], "both")},
    }
    for source in ("fp32", "bf16"):
        for name, blocks in quantizers.items():
            for block, tag in blocks.items():
                make = _weighed(cast_cases.quantize, place, shape, source, name, block)
                tags = (tag, "in place") if name == "quantize" else (tag,)
                yield Entry(
                    f"{name} {source}, block={block}", make, tags, source == "bf16" and block in (None, (1, 128))
                )
        yield Entry(
            f"analyze {source}", partial(cast_cases.analyze, place, shape, source), ("analyze",), source == "fp32"
        )
    yield Entry("lost_updates bf16", partial(cast_cases.lost_updates, place, shape), ("lost",))
    yield Entry("round_to fp32, stochastic", partial(_round_to, place, shape), ("round_to",))
    yield Entry("dequantize to fp32, block=(128, 128)", partial(cast_cases.dequantize, place, shape, "fp32"))


def _training(place: Place, shape: Shape) -> Iterator[Entry]:
    for name, axis in [("sum", None), ("sum", 1), ("sum", 0), ("norm", None), ("cumsum", 1), ("cumsum", 0)]:
        make = partial(training_cases.long_sum, place, shape, "bf16", name, axis)
        yield Entry(f"{name} bf16, axis={axis}", make, (name,), (name, axis) == ("sum", None))
    for update, moments in [("master", "fp32"), ("stochastic", "bf16"), ("kahan", "fp32")]:
        step = _weighed(training_cases.adamw, place, shape[0] * shape[1], update, moments)
        tags = ("AdamW", "masters") if update == "master" else ("AdamW",)
        yield Entry(f"AdamW bf16, update={update}, moments={moments}", step, tags, update == "master")


def _beside_pytorch(place: Place, shape: Shape) -> Iterator[Entry]:
    islands = [*every_island(shape, (2, 64, 4, 4) if place.tiny else (16, 256, 64, 64))]
    for kind in () if place.tiny else ("softmax", "layer_norm", "cross_entropy"):
        islands += [*both_ways(kind, (2**18, 64)), *both_ways(kind, (128, 2**17))]
    for island in islands:
        tag = ISLAND_TAGS.get(island.kind, "elementwise" if island.kind in ("exp", "log", "pow") else "losses")
        quick = island.shape == shape and island.name in ("softmax", "layer_norm", "cross_entropy")
        yield Entry(island.title, partial(island.case, place, allocates=True), (tag,), quick)
    layer = (64, 128, 256) if place.tiny else (1024, 1024, 3584)
    for recipe in linear_layer.RECIPES:
        yield Entry(linear_layer.title(layer, recipe), partial(linear_layer.case, place, layer, recipe))


def entries(place: Place) -> Iterator[Entry]:
    shape, size = ((128, 256), 128) if place.tiny else ((4096, 4096), 2048)
    yield from _casts(place, shape)
    yield from _training(place, shape)
    if importlib.util.find_spec("torch"):
        yield from _beside_pytorch(place, shape)
    for tag, emulate in (("matmul", None), ("emulate", "h100")):
        yield Entry(
            f"matmul e4m3 blocks {size}^3, emulate={emulate}",
            partial(_matmul, place, size, emulate),
            (tag,),
            not emulate,
        )
    yield Entry("load one tensor", partial(cpu_programs.load, place, (size, size)), ("load",))
    yield Entry("import mixprec", cpu_programs.importing, ("import",))
    if importlib.util.find_spec("matplotlib"):
        yield Entry("examples/train_numpy.py", partial(cpu_programs.training, place), ("example",), once=True)
