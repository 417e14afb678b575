"""`mixprec bench`: its arguments. The suite is imported only when it is run."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import _native
from .._checkpoint.atomic import check_writable
from .._core.device import cuda_available
from . import plot

_CHOOSING = {"shapes", "everything", "only", "skip"}
_RUNNING = _CHOOSING | {"device", "tiny", "without", "seconds", "hang_seconds"}
# For each option that changes what the command does, in order of precedence: the other options that then take effect.
_TAKES = {
    "plans": _CHOOSING,
    "listing": _CHOOSING | {"device", "tiny", "without", "tune"},
    "profile": _RUNNING | {"load"},
    "tune": _RUNNING - {"without"} | {"rounds", "save"},
    "load": {"against", "picture", "publish"},
}


def _refuse_idle_options(context: typer.Context) -> None:
    flags = {each.name: each.opts[0] if each.opts[0][0] == "-" else "SHAPE" for each in context.command.params}
    given = {name for name, value in context.params.items() if value not in (None, False, (), [])} - {"as_json"}
    mode = next((name for name in _TAKES if name in given), None)
    if mode and (idle := sorted(given - _TAKES[mode] - {mode})):
        raise typer.BadParameter(f"{flags[idle[0]]} does nothing beside {flags[mode]}")
    if "publish" in given and not mode:
        raise typer.BadParameter("--publish takes its run from --load")


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,8}(x[1-9][0-9]{0,8}){1,2}", text):
        raise typer.BadParameter(f"SHAPE is {text!r}; write MxNxK for products, or ROWSxCOLUMNS for casts")
    return tuple(map(int, text.split("x")))


def _gpu(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"sm_([0-9]{2,3})x([1-9][0-9]{0,3})", text)
    if not found or int(found[1]) < _native.ARCH_SPECS[0].code:
        raise typer.BadParameter(f"--plans is {text!r}; give sm_80 or later and the SMs, as in sm_90x132")
    return int(found[1]), int(found[2])


def _among(option: str, values: list[str] | None, allowed: Any) -> list[str]:
    known = {name.lower(): name for name in allowed}
    if wrong := [value for value in values or [] if value.lower() not in known]:
        raise typer.BadParameter(f"{option} is {wrong[0]!r}; pass one of {', '.join(allowed)}")
    return list(dict.fromkeys(known[value.lower()] for value in values or []))


def _texts(option: str, help: str, metavar: str = "TEXT") -> Any:
    return typer.Option(option, metavar=metavar, help=f"{help} Repeatable.")


def _file(option: str, help: str) -> Any:
    return typer.Option(option, metavar="FILE", dir_okay=False, help=help)


def bench(
    context: typer.Context,
    shapes: Annotated[
        list[str] | None,
        typer.Argument(metavar="SHAPE", help="Your own sizes: MxNxK for products, or ROWSxCOLUMNS for casts."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Run the whole suite, and judge it by its targets.")
    ] = False,
    only: Annotated[list[str] | None, _texts("--only", "Of the whole suite, take the cases that name this.")] = None,
    skip: Annotated[list[str] | None, _texts("--skip", "Leave out the cases that name this.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="Print the names of the cases, and run none.")] = False,
    device: Annotated[str | None, typer.Option(metavar="cpu|cuda", help="By default, the GPU if there is one.")] = None,
    without: Annotated[
        list[str] | None, _texts("--without", "Leave out a baseline, such as PyTorch.", "BASELINE")
    ] = None,
    instructions: Annotated[
        list[str] | None, _texts("--instructions", "Time the CPU's kernels for this, such as avx2.", "SET")
    ] = None,
    rounds: Annotated[int | None, typer.Option(metavar="N", min=1, help="Samples for each candidate.")] = None,
    seconds: Annotated[
        int | None, typer.Option(metavar="S", min=1, help="Take the main cases first, and start none after this long.")
    ] = None,
    hang_seconds: Annotated[
        int | None,
        typer.Option("--timeout", metavar="S", min=1, max=10**6, help="For each case; 90 on a GPU, 360 on the CPU."),
    ] = None,
    tiny: Annotated[bool, typer.Option("--tiny", help="A dry run on small arrays, whose times mean nothing.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    save: Annotated[Path | None, _file("--save", "Write the JSON here too, after each case.")] = None,
    picture: Annotated[Path | None, _file("--plot", "Also draw it, as .png, .svg or .pdf.")] = None,
    load: Annotated[Path | None, _file("--load", "Report this saved run, and measure nothing.")] = None,
    against: Annotated[Path | None, _file("--against", "Compare with this saved run.")] = None,
    publish: Annotated[Path | None, _file("--publish", "Write the loaded run's targets into this page.")] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Tune each product on the GPU, and keep the winners.")] = False,
    plans: Annotated[
        str | None, typer.Option(metavar="GPU", help="Print the plans chosen on such a GPU, as in sm_90x132.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Call each case once for ncu; with --load, the worst of each target.")
    ] = False,
) -> None:
    """Time mixprec beside cuBLAS and a copy, or NumPy.

    By default it runs the main products and casts, in about a minute. Every result is checked before it is timed.
    """
    from .._bench import harness, suite
    from .._bench.harness import isolation
    from .._bench.report import records
    from . import bench_reports

    _refuse_idle_options(context)
    choice = suite.Choice(tuple(dict.fromkeys(map(_shape, shapes or []))), everything, only or [], skip or [])
    if plans is not None:
        bench_reports.show_plans(choice, *_gpu(plans), as_json)
        return
    if picture is not None:
        plot.check(picture)
    if save is not None and not (save.parent.is_dir() and os.access(save.parent, os.W_OK)):
        raise typer.BadParameter(f"--save is {save}, but {save.parent} is not a folder that can be written")
    if save is not None:
        check_writable(save)
    if against is not None and as_json:
        raise typer.BadParameter("--against does nothing beside --json")
    old = records.load(against) if against else None
    saved = records.load(load) if load else None
    if saved and not profile:
        bench_reports.show_saved(saved, old, picture, publish, as_json)
        return

    if device and device.lower().startswith("cuda:"):
        raise typer.BadParameter(f"--device is {device!r}; pass cuda, and choose the GPU with CUDA_VISIBLE_DEVICES")
    (device,) = _among(
        "--device", [device or ("cuda" if tune or profile or cuda_available() else "cpu")], ("cpu", "cuda")
    )
    if (tune or profile) and (device == "cpu" or (saved and saved["device"] == "cpu")):
        raise typer.BadParameter(f"{'--tune' if tune else '--profile'} is only for a GPU")
    if instructions and device == "cuda":
        raise typer.BadParameter("--instructions needs --device cpu")
    if saved:
        choice.names, tiny = suite.worst_cases(saved), saved["tiny"]
        if not choice.names:
            bench_reports.show_names([], as_json, "No target is short, so there is nothing to profile.")
            return
    isas = _among("--instructions", instructions, _native.cpu_isas()) or [_native.get_cpu_isa()]
    left_out = (harness.TORCH,) if tune else tuple(_among("--without", without, harness.BASELINES))
    with suite.Run(
        isolation.Setting(device, tiny, left_out),
        choice,
        "tune" if tune else "profile" if profile else "measure",
        isas=isas if device == "cpu" else [None],
        rounds=rounds,
        seconds=seconds,
        hang_seconds=hang_seconds,
    ) as run:
        if listing:
            bench_reports.show_names(run.names, as_json)
        else:
            bench_reports.show_run(run, old, save, picture, as_json)
