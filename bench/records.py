"""The JSON file of a run: what it ran on, and its results."""

import datetime
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

import mixprec as mxp
from harness import Place

Report = dict[str, Any]
_LIBRARIES = ("numpy", "ml_dtypes", "torch", "gfloat")


def _commit() -> str:
    """A copy of the tree with no history takes it from MIXPREC_COMMIT."""
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty", "--abbrev=12"]
    found = subprocess.run(command, capture_output=True, text=True).stdout.strip() if shutil.which("git") else ""
    return os.environ.get("MIXPREC_COMMIT") or found or "unknown"


def machine(place: Place) -> dict[str, Any]:
    found = {name: each.version for name in _LIBRARIES for each in importlib.metadata.distributions(name=name)}
    today = datetime.date.today().isoformat()
    found = {"python": platform.python_version(), "mixprec": mxp.__version__, **found}
    return {**place.describe(), **found, "commit": _commit(), "date": today}


def cannot_write(path: Path, *suffixes: str) -> str | None:
    """Why not, for a check before the work whose results it is to hold. Missing folders will be made."""
    folder = next(each for each in path.absolute().parents if each.exists()) if path.name else path
    if path.is_dir():
        return f"{path} is a folder; name a file"
    if suffixes and path.suffix not in suffixes:
        return f"{path} must end in {' or '.join(suffixes)}"
    return None if folder.is_dir() and os.access(folder, os.W_OK) else f"{folder} is not a folder that can be written"


def save(path: Path, report: Report) -> None:
    """One line for each result. A run that is killed leaves the last whole file."""
    heading = json.dumps({key: value for key, value in report.items() if key != "results"})
    results = ",\n".join(map(json.dumps, report["results"]))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(f'{heading[:-1]}, "results": [\n{results}\n]}}\n')
    draft.replace(path)


def load(path: Path) -> Report:
    try:
        report: Report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path} cannot be read as JSON: {error}") from None
    if not (
        isinstance(report, dict) and {"device", "tiny", "instructions", "machine", "suite", "results"} <= report.keys()
    ):
        raise SystemExit(f"{path} was not written by bench/run.py; pass the file that its --json names")
    return report
