"""The files of tuned GEMM plans: where they lie, and how they are read.

A table is a hint. Whatever is wrong with a file or an entry, the product runs with the cost model's plan.
"""

import contextlib
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from .. import __version__, _native

SHIPPED_FOLDER = Path(__file__).parents[1] / "_tuned_plans"

Plans = dict[str, Any]  # For each problem's name, the keywords of `_native.set_tuned_plan`.


class Table(NamedTuple):
    path: Path
    made_for: dict[str, Any]  # A file that was made for anything else counts as empty.

    def read(self) -> Plans:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            match json.loads(self.path.read_bytes()):
                case {"made_for": self.made_for, "plans": dict(plans)}:
                    return plans
        return {}

    def text(self, plans: Plans) -> str:
        lines = ",\n".join(f"{json.dumps(problem)}: {json.dumps(plan)}" for problem, plan in sorted(plans.items()))
        return f'{{"made_for": {json.dumps(self.made_for)}, "plans": {{\n{lines}\n}}}}\n'


def shipped_table(gpu: str, sms: int) -> Table:
    """The table in the package, which serves every driver and build."""
    return Table(SHIPPED_FOLDER / f"{re.sub(r'[^A-Za-z0-9]+', '-', gpu)}-{sms}.json", {"gpu": gpu, "sms": sms})


def own_table(device: int) -> Table:
    """The user's table for this GPU, driver and build."""
    gpu, _, sms = _native.device_info(device)
    shipped = shipped_table(gpu, sms)
    made_for = {**shipped.made_for, "cuda_driver": _native.driver_version(), "mixprec": __version__, **_native.BUILD}
    with contextlib.suppress(OSError):
        # The extension's size tells apart two builds of one version, and stays when the same wheel is installed again.
        made_for["extension_bytes"] = os.path.getsize(_native.__file__)
        made_for["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("MIXPREC_CACHE_DIR") or f"{caches}/mixprec")
    return Table(folder / f"{shipped.path.stem}-{zlib.crc32(json.dumps(made_for).encode()):08x}.json", made_for)


def load(device: int) -> None:
    """Give the planner the device's plans. The user's own come last, and so replace the shipped ones."""
    gpu, _, sms = _native.device_info(device)
    for table in (shipped_table(gpu, sms), own_table(device)):
        for problem, plan in table.read().items():
            with contextlib.suppress(TypeError):
                _native.set_tuned_plan(device, problem, **plan)
