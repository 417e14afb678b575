"""Write a run's table of targets between the markers of a page, such as docs/reference/performance.md."""

import re

from . import tables
from .records import Report


def updated(text: str, report: Report) -> str:
    if report["tiny"] or report.get("brief"):
        raise ValueError("--publish needs a run of --all, without --tiny")
    start, end = f"<!-- published: {report['device']} -->", "<!-- end -->"
    found = re.search(f"{re.escape(start)}(.*?){end}", text, re.DOTALL)
    if not found or "<!--" in found[1]:
        raise ValueError(f"the page needs a line {start} and, after it, a line {end}")
    machine = dict(report["machine"])
    when = f"{machine.pop('date')} at commit {machine.pop('commit')}"
    provenance = f"Measured on {when}, in {report['rounds']} rounds. {tables.machine_line(machine)}."
    return f"{text[: found.start(1)]}\n{provenance}\n\n{tables.target_table(report)}\n{text[found.end(1) :]}"
