"""`mixprec bench`: what it prints and draws."""

from collections.abc import Iterator
from pathlib import Path

import typer

from .._bench import suite
from .._bench.cases import gemms
from .._bench.report import compare, publish, tables, tuning_tables
from .._bench.report.records import Report
from .output import Facts, counted, report, steps, table


def _table(rows: list[list[str]]) -> Iterator[str]:
    return table(rows, "".join("<" if index == 0 else ">" for index in range(len(rows[0])))) if rows else iter(())


def _measured(facts: Report) -> Iterator[str]:
    yield from _table(tables.case_rows(facts))
    yield ""
    yield "A baseline's column is our speed over its speed: above 1, mixprec is faster. The error is against float64."
    if not facts.get("brief"):
        yield from ("", *tables.target_table(facts).splitlines(), "", *tables.shortfalls(facts))


def _tuned(facts: Report) -> Iterator[str]:
    for rows in tuning_tables.summary(facts):
        yield from (*_table(rows), "")


def _profiled(facts: Report) -> Iterator[str]:
    for result in facts["results"]:
        if "failed" not in result:
            yield f"Profiled {result['case']}: {', then '.join(result['profiled'])}"


_BODIES = {"measure": _measured, "tune": _tuned, "profile": _profiled}


def _faults(facts: Report) -> int:
    return sum("failed" in result or bool(result.get("broken")) for result in facts["results"])


def _show(facts: Report, mode: str, old: Report | None, ending: str, as_json: bool) -> None:
    def describe(facts: Report) -> Iterator[str]:
        yield from (tables.machine_line(facts["machine"]), "")
        yield from compare.comparison(old, facts) if old else _BODIES[mode](facts)
        yield from tables.problems(facts)
        if facts["tiny"]:
            yield tables.DRY_RUN
        yield f"{counted(len(facts['results']), 'result')}{ending}, {_faults(facts)} with a failure or broken baseline"

    report(facts, describe, as_json)


def _draw(facts: Report, picture: Path | None) -> None:
    if picture is not None:
        from .._bench.report import chart

        chart.draw(facts, picture)


def show_run(run: suite.Run, old: Report | None, save: Path | None, picture: Path | None, as_json: bool) -> None:
    """A run that a signal stops still prints what it has measured."""
    if old:
        compare.require_comparable(old, run.report, run.names)
    try:
        with steps(len(run.names)) as start:
            for name in run.cases(save):
                start(name)
    finally:
        left = f" with {counted(run.cases_left, 'case')} not run" if run.cases_left else ""
        _show(run.report, run.mode, old, f" in {run.seconds:.0f} s{left}", as_json)
    _draw(run.report, picture)
    if _faults(run.report):
        raise typer.Exit(1)


def show_saved(saved: Report, old: Report | None, picture: Path | None, page: Path | None, as_json: bool) -> None:
    if old:
        compare.require_comparable(old, saved, (result["case"] for result in saved["results"]))
    if page is not None:
        page.write_text(publish.updated(page.read_text("utf-8"), saved), "utf-8")
    _draw(saved, picture)
    _show(saved, "measure", old, "", as_json)


def show_names(names: list[str], as_json: bool, if_none: str = "") -> None:
    report({"cases": names}, lambda _: iter(names or [if_none]), as_json)


def show_plans(choice: suite.Choice, capability: int, sms: int, as_json: bool) -> None:
    def describe(facts: Facts) -> Iterator[str]:
        rows = [
            [each["case"], each["plan"], str(each["stages"]), f"{each['wave_efficiency']:.2f}"]
            for each in facts["plans"]
        ]
        return table([["Product", "Tile/cluster", "Stages", "Wave efficiency"], *rows], "<<>>")

    listed = gemms.chosen(False, choice.shapes)
    products = [gemm for gemm, _, is_default in listed if choice.takes(gemm.name, is_default)]
    report({"plans": list(gemms.choices(products, capability, sms))}, describe, as_json)
