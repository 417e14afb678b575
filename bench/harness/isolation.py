"""Cases run in a child process, so that a fault which spoils CUDA's context, or a hang, costs only one of them."""

import faulthandler
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import mixprec as mxp

from . import Backend, Result, one_line
from .cpu import Cpu


class Setting(NamedTuple):
    device: str
    tiny: bool
    without: tuple[str, ...] = ()  # The baselines to leave out.


def _backend(setting: Setting) -> Backend:
    if setting.device == "cpu":
        return Cpu(setting.tiny, setting.without)
    from .gpu import Gpu

    return Gpu(setting.tiny, setting.without)


def _failure(error: Exception) -> Result:
    return {"failed": one_line(error), "tracebacks": {"mixprec": traceback.format_exc()}}


def _attempt(backend: Backend, job: Callable[..., Result], arguments: Any) -> tuple[Result, bool]:
    """The job's answer, and whether this process can take another."""
    try:
        answer = job(backend, *arguments)
    except Exception as error:
        answer = _failure(error)
    try:
        backend.tidy()
    except RuntimeError as error:
        return answer if "failed" in answer else _failure(error), False
    return answer, True


def _serve(pipe: Connection, setting: Setting, limit: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and then ends this process.
    os.dup2(2, 1)  # What a baseline prints must not get into the JSON.
    backend = None
    while True:
        try:
            job, arguments = pipe.recv()
        except EOFError:  # The parent has no more work, or has been killed.
            return
        try:
            backend = backend or _backend(setting)
        except Exception as error:
            pipe.send((_failure(error), False))
            return
        faulthandler.dump_traceback_later(limit, exit=True)
        pipe.send(_attempt(backend, job, arguments))
        faulthandler.cancel_dump_traceback_later()


class Child:
    def __init__(self, setting: Setting, limit: float) -> None:
        self._setting, self._limit = setting, limit
        self._running: tuple[BaseProcess, Connection] | None = None
        # The baselines get as many threads as we do. They read these as they load, in the child.
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
            os.environ[name] = str(mxp.get_num_threads())

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._setting, self._limit))
        process.start()
        theirs.close()
        return process, ours

    def call(self, job: Callable[..., Result], *arguments: Any) -> Result:
        """`job(backend, *arguments)`, or {"failed": why}."""
        self._running = self._running or self._start()
        pipe, is_sound = self._running[1], False
        answer = {"failed": f"the process crashed, or took over {self._limit:g} s"}
        try:
            pipe.send((job, arguments))
            answer, is_sound = pipe.recv()
        except (EOFError, ConnectionError):
            pass
        finally:
            if not is_sound:
                self._running[0].kill()
                self.close()
        return answer

    def close(self) -> None:
        """An idle child ends by itself when its pipe closes, so that a profiler in it can write its report."""
        if self._running:
            process, pipe = self._running
            pipe.close()
            process.join()
        self._running = None
