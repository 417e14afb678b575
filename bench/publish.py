"""Write the tables of docs/performance.md from bench/results/cpu.json and cuda.json."""

import argparse
import re
from pathlib import Path

import records
import tables
from records import Report
from targets import TARGETS

ROOT = Path(__file__).resolve().parents[1]
PAGE, RESULTS = ROOT / "docs/performance.md", ROOT / "bench/results"


def _provenance(report: Report) -> str:
    machine = dict(report["machine"])
    when = f"{machine.pop('date')} at commit {machine.pop('commit')}"
    return f"Measured on {when}, in {report['rounds']} rounds. {tables.machine_line(machine)}."


def section(device: str, results: Path) -> str:
    """Where there is no run, every row says so."""
    path = results / f"{device}.json"
    if not path.exists():
        return tables.target_table({"device": device, "instructions": [None], "suite": {}, "results": []})
    report = records.load(path)
    if report["tiny"] or report["device"] != device:
        raise SystemExit(f"{path} must come from bench/run.py --device {device}, without --tiny")
    return f"{_provenance(report)}\n\n{tables.target_table(report)}"


def updated(text: str, results: Path) -> str:
    for device in TARGETS:
        start, end = f"<!-- bench/publish.py: {device} -->", "<!-- end -->"
        found = re.search(f"{re.escape(start)}(.*?){end}", text, re.DOTALL)
        if not found or "<!--" in found[1]:
            raise SystemExit(f"the page needs a line {start} and, after it, a line {end}")
        text = f"{text[: found.start(1)]}\n{section(device, results)}\n{text[found.end(1) :]}"
    return text


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(updated(PAGE.read_text("utf-8"), RESULTS), "utf-8")


if __name__ == "__main__":
    main()
