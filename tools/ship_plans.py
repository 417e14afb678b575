#!/usr/bin/env python3
"""Add the winners of `mixprec bench --tune --save RUN` to the table that the package ships for that run's GPU."""

import argparse
import json
from pathlib import Path

from mixprec._core import plan_tables
from mixprec._tuning import results


def ship(path: Path) -> str:
    run = json.loads(path.read_bytes())
    phases = [phase for result in run["results"] if "failed" not in result for phase in result.get("phases", [])]
    if run["tiny"] or not phases:
        raise SystemExit(f"{path} has no tuned products; pass a run of `mixprec bench --tune`, without --tiny")
    # With no phases to its name, a shipped plan does not keep `autotune` from trying the user's own card.
    plans = {problem: plan | {"phases": 0} for problem, plan in results.winners(phases).items()}
    table = plan_tables.shipped_table(run["machine"]["gpu"], run["machine"]["sms"])
    table.path.parent.mkdir(exist_ok=True)
    table.path.write_text(table.text(table.read() | plans))
    return f"Wrote {len(plans)} plans to {table.path}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a later run wins over an earlier one")
    print(*map(ship, parser.parse_args().runs), sep="\n")
