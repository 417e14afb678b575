"""Reports as text or JSON. Names come from other people's files, so no markup is read and no control code passes."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from rich.cells import cell_len
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from .._core.arguments import printable

Facts: TypeAlias = dict[str, Any]
Advance: TypeAlias = Callable[[int], None]

byte_count = decimal


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Sequence[Sequence[str]], alignment: str) -> Iterator[str]:
    """One line for each row, however narrow the terminal, so that no name is cut and grep finds it.

    Args:
        alignment: ``<`` or ``>`` for each column.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        sides = zip(row, gaps, alignment, strict=True)
        yield "  ".join(cell + gap if side == "<" else gap + cell for cell, gap, side in sides).rstrip()


def report(facts: Facts, describe: Callable[[Facts], Iterator[str]], as_json: bool) -> None:
    text = json.dumps(facts, indent=2, allow_nan=False) if as_json else "\n".join(map(printable, describe(facts)))
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def progress(verb: str, total_bytes: int) -> Iterator[Advance]:
    """A bar on standard error, if that is a terminal. It is gone when the work ends."""
    console = Console(stderr=True)
    columns = TextColumn(verb), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(verb, total=total_bytes)
        yield lambda done_bytes: bar.advance(task, done_bytes)


@contextmanager
def steps(count: int) -> Iterator[Callable[[str], None]]:
    """Names each step on standard error as it starts: beside a bar on a terminal, and otherwise in a line for a log."""
    on_terminal, started = sys.stderr.isatty(), 0
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not on_terminal) as bar:
        task = bar.add_task("", total=count)

        def start(name: str) -> None:
            nonlocal started
            bar.update(task, description=name, completed=started)
            started += 1
            if not on_terminal:
                print(f"[{started}/{count}] {name}", file=sys.stderr, flush=True)

        yield start
