"""What becomes of the phases of the search that have ended: their winners are saved, and their faults reported."""

import contextlib
import fcntl
import warnings
from typing import Any

from .._checkpoint.atomic import replacing
from .._core import plan_tables
from .._core.locks import importing

Phase = dict[str, Any]  # As `_native.end_tuning` gives it.


def winners(phases: list[Phase]) -> plan_tables.Plans:
    """Each problem's latest winner. The cost model's plan is named like any other, so it outlasts a change of model."""
    return {each["problem"]: each["candidates"][each["winner"]]["plan"] | {"phases": each["phases"]} for each in phases}


def _merge(table: plan_tables.Table, plans: plan_tables.Plans) -> None:
    table.path.parent.mkdir(parents=True, exist_ok=True)
    # The file's lock keeps out other processes only, so this process's threads take turns under a lock of their own.
    with importing, table.path.with_suffix(".lock").open("a") as lock:
        with contextlib.suppress(OSError):  # Without locks, two processes may lose each other's entries, but no more.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        with replacing(table.path) as draft:
            draft.write_text(table.text(table.read() | plans))


def save(phases: list[Phase]) -> None:
    for device in {each["device"] for each in phases}:
        table = plan_tables.own_table(device)
        try:
            _merge(table, winners([each for each in phases if each["device"] == device]))
        except OSError as error:
            warnings.warn(
                f"autotune: the tuned plans hold only in this process, since {table.path} cannot be written "
                f"({error.strerror}); to keep them, set MIXPREC_CACHE_DIR to a folder that can",
                RuntimeWarning,
                stacklevel=3,
            )


def wrong_bits(phases: list[Phase]) -> list[str]:
    return [
        f"for {phase['problem']}, the plan {each['plan']} gave other bits than {phase['candidates'][0]['plan']}"
        for phase in phases
        for each in phase["candidates"]
        if not each["has_same_bits"]
    ]


def warn_of_wrong_bits(phases: list[Phase]) -> None:
    if faults := wrong_bits(phases):
        warnings.warn(
            f"autotune: {faults[0]}, and was dropped, with {len(faults) - 1} more like it. Unless another stream was "
            "writing the operands, a kernel or the GPU is faulty; run `mixprec check`",
            RuntimeWarning,
            stacklevel=3,
        )
