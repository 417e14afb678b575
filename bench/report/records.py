"""The JSON file of a run: what it ran on, and its results."""

import datetime
import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

import mixprec as mxp
from mixprec._checkpoint.atomic import replacing

from ..harness import OURS, Backend

Report = dict[str, Any]
_LIBRARIES = ("numpy", "ml_dtypes", "torch", "transformers", "gfloat", "deep_gemm")


def machine(backend: Backend) -> dict[str, Any]:
    found = {name: each.version for name in _LIBRARIES for each in importlib.metadata.distributions(name=name)}
    today = datetime.date.today().isoformat()
    found = {"python": platform.python_version(), "mixprec": mxp.__version__, **found}
    return {**backend.describe(), **found, "commit": os.environ.get("MIXPREC_COMMIT") or "unknown", "date": today}


def save(path: Path, report: Report) -> None:
    """One line for each result. A run that is killed leaves the last whole file."""
    heading = json.dumps({key: value for key, value in report.items() if key != "results"})
    results = ",\n".join(map(json.dumps, report["results"]))
    with replacing(path) as draft:
        draft.write_text(f'{heading[:-1]}, "results": [\n{results}\n]}}\n')


def _is_whole(result: Any) -> bool:
    match result:
        case {"case": str(), "instructions": str() | None, "failed": str()}:
            return True
        case {
            "case": str(),
            "instructions": str() | None,
            "flops": int() | float(),
            "bytes": int(),
            "sides": dict(sides),
        }:
            has_baselines = all(isinstance(result.get(key), dict) for key in ("unserved", "broken"))
            return has_baselines and OURS in sides and all(map(_has_figures, sides.values()))
    return False


def _has_figures(side: Any) -> bool:
    match side:
        case {"seconds": int(seconds) | float(seconds), "spread": int() | float(), "error": int() | float()}:
            return seconds > 0
    return False


def load(path: Path) -> Report:
    try:
        report: Report = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}") from None
    if not (
        isinstance(report, dict) and {"device", "tiny", "instructions", "machine", "suite", "results"} <= report.keys()
    ):
        raise ValueError(f"{path} is not a saved run of the suite; pass a file that --save wrote, without --tune")
    if not (isinstance(report["machine"], dict) and isinstance(report["results"], list)):
        raise ValueError(f"{path} is damaged: its machine or its results are missing")
    for number, result in enumerate(report["results"], 1):
        if not _is_whole(result):
            raise ValueError(f"{path} is damaged: result {number} lacks its name or one of its figures")
    return report
