"""Cases run in a child process, so that a fault which spoils CUDA's context, or a hang, costs only one of them."""

import faulthandler
import functools
import multiprocessing
import os
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import mixprec as mxp
from harness import Place, one_line


class Setting(NamedTuple):
    device: str
    tiny: bool
    cublas: bool


@functools.cache
def place_of(setting: Setting) -> Place:
    if setting.device == "cpu":
        import cpu

        return cpu.Cpu(setting.tiny)
    import gpu

    return gpu.Gpu(setting.tiny, setting.cublas)


def _in_child(setting: Setting, limit: float, job: Callable[..., Any], arguments: Any) -> tuple[dict[str, Any], bool]:
    """The job's answer, and whether this process can take another."""
    try:
        place = place_of(setting)
    except (ImportError, RuntimeError) as error:
        return {"failed": one_line(error)}, False
    faulthandler.dump_traceback_later(limit, exit=True)
    try:
        answer = job(place, *arguments)
    except Exception as error:
        traceback.print_exc()
        answer = {"failed": one_line(error)}
    try:
        place.tidy()
    except RuntimeError as error:
        return {"failed": answer.get("failed", one_line(error))}, False
    finally:
        faulthandler.cancel_dump_traceback_later()
    return answer, True


class Child:
    def __init__(self, setting: Setting, limit: float) -> None:
        self._setting, self._limit = setting, limit
        self._pool: ProcessPoolExecutor | None = None
        # The rivals get as many threads as we do. They read these as they load, in the child.
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
            os.environ[name] = str(mxp.get_num_threads())

    def call(self, job: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
        """`job(place, *arguments)`, or {"failed": why}."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            answer, is_sound = self._pool.submit(_in_child, self._setting, self._limit, job, arguments).result()
        except BrokenProcessPool:
            answer, is_sound = {"failed": f"the process crashed, or took over {self._limit:g} s"}, False
        if not is_sound:
            self.close()
        return answer

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None
