"""The commands' arguments and help."""

from pathlib import Path
from typing import Annotated

import typer

from .. import __version__
from .._core.arguments import listing
from . import check as checking
from . import dequantization, explanation, inspection, machine, plot, quantization
from .bench import bench
from .losses import Scheme
from .output import report
from .weight_formats import BLOCK_FP8, FORMATS

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Source = Annotated[Path, typer.Argument(metavar="SOURCE", help="A safetensors file or a Hugging Face model folder.")]
Destination = Annotated[Path, typer.Argument(metavar="DEST", help="The file or folder to make. It must not exist.")]

_LARGEST_BLOCK = 2**20


def _items(option: str, values: list[str] | None) -> list[str]:
    """An option may be repeated, or hold a list with commas."""
    if not all(value.replace(",", "").strip() for value in values or []):
        raise typer.BadParameter(f"{option} is empty")
    return [item.strip() for value in values or [] for item in value.split(",") if item.strip()]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mixprec {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """See what lower precision loses, and quantise checkpoints and convert them back."""


@app.command()
def info(as_json: Json = False) -> None:
    """Show the build, the CPU, the GPUs and their kernels."""
    report(machine.survey(), machine.describe, as_json)


@app.command()
def check(
    quick: Annotated[bool, typer.Option("--quick", help="Run only a few small cases of each kernel.")] = False,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="cpu, cuda or cuda:N. By default the GPU, if there is one.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Run the checks with this in their names. Repeatable.")
    ] = None,
    timeout: Annotated[
        int | None,
        typer.Option(metavar="SECONDS", min=1, max=86_400, help="A call that takes longer is a hang. By default, 30."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check every kernel on this GPU against the CPU.

    With no GPU, each of the CPU's instruction sets is checked against the baseline one. Any failure gives status 1.
    """
    facts = checking.check(device, quick, _items("--only", only), timeout)
    report(facts, checking.describe, as_json)
    raise typer.Exit(0 if facts["passed"] else 1)


app.command()(bench)


# Unknown options pass as the value, so that -0.1 and -inf need no `--` before them.
@app.command(context_settings={"ignore_unknown_options": True})
def explain(
    value: Annotated[
        str, typer.Argument(metavar="VALUE", help="Such as -0.1, 1e-8, 2^-25, 1+2^-8, 1/3, inf or 0x1.8p3.")
    ],
    formats: Annotated[
        list[str] | None,
        typer.Option("--format", metavar="F", help="fp32, tf32, bf16, fp16, e4m3 or e5m2. Repeatable; all by default."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show how each format stores a number."""
    report(explanation.explain(value, _items("--format", formats)), explanation.describe, as_json)


@app.command()
def inspect(
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="A safetensors file or a model folder.")],
    block: Annotated[
        int, typer.Option(metavar="N", min=1, max=_LARGEST_BLOCK, help="The side of the blocks of block fp8.")
    ] = 128,
    by: Annotated[
        Scheme | None,
        typer.Option(case_sensitive=False, help="Rank by this error. By default, by the largest of the four."),
    ] = None,
    top: Annotated[int | None, typer.Option(metavar="N", min=1, help="List only the N worst tensors.")] = None,
    picture: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what bf16, fp16 and fp8 lose of each tensor.

    The error is |converted - original| / |original| in the 2-norm, from really converting. The worst come first.
    """
    if picture is not None:
        plot.check(picture)
    facts, worst = inspection.inspect(checkpoint, block, by, with_report=picture is not None)
    if picture is not None:
        plot.draw(facts, worst, picture)
    report({**facts, "tensors": facts["tensors"][:top]}, inspection.describe, as_json)


@app.command()
def quantize(
    source: Source,
    destination: Destination,
    weight_format: Annotated[
        str, typer.Option("--format", metavar="F", help=f"{listing(FORMATS)}.", show_default=True)
    ] = BLOCK_FP8.name,
    block: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=_LARGEST_BLOCK,
            help="The side of block-fp8's blocks, or the length of a group of int4 or int8. By default 128, or 64 or "
            "32 if the weights need that, and for int8 a whole row.",
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Keep these too, such as down_proj or 'layers.0.*'. Repeatable."),
    ] = None,
    allow_unverified: Annotated[
        bool, typer.Option("--allow-unverified", help="Convert a folder whose model type may not load rightly.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Convert a checkpoint's weights to 8 or 4 bits.

    Embeddings, norms, routers, vision towers and the output head stay as they are. A folder must hold a model type that
    is known to load rightly. Its other files are copied, and its config.json gets a quantization_config.
    """
    facts = quantization.quantize(source, destination, block, _items("--skip", skip), allow_unverified, weight_format)
    report(facts, quantization.describe, as_json)


@app.command()
def dequantize(
    source: Source,
    destination: Destination,
    dtype: Annotated[
        str | None, typer.Option(metavar="F", help="fp32, bf16 or fp16. By default, what the weights were before.")
    ] = None,
    block: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=_LARGEST_BLOCK, help="The side of a block, if SOURCE does not give it."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Convert a checkpoint's quantised weights back."""
    report(dequantization.dequantize(source, destination, dtype, block), dequantization.describe, as_json)
