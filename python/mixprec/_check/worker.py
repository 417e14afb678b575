"""Cases run in a child process: a fault spoils CUDA for its whole process, and only a kill ends a kernel that hangs."""

import multiprocessing
import signal
import traceback
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Literal, NamedTuple

import numpy as np

from .. import _native
from .cases import Case, Processor, fetched
from .comparison import first_mismatch

# The time allowed for starting Python and CUDA, for the reference, and for the comparison.
_PATIENCE_SECONDS = 600
_EXIT_SECONDS = 30


class Failure(NamedTuple):
    # An error is any failure outside the call that is under test, or that call's refusal of its arguments.
    kind: Literal["mismatch", "hang", "fault", "error"]
    facts: dict[str, Any]  # It always has a "message".


class Worker:
    """Starts its process at the first case, and again after any failure but a mismatch."""

    def __init__(self, timeout_seconds: int) -> None:
        self._timeout_seconds = timeout_seconds
        self._child: tuple[BaseProcess, Connection] | None = None

    def run(self, case: Case, processor: Processor) -> Failure | None:
        process, pipe = self._child = self._child or _start()
        under_test = False
        try:
            pipe.send((case, processor, self._timeout_seconds))
            # The child says True before the call under test and False after it, and then gives its answer.
            while pipe.poll(seconds := self._timeout_seconds if under_test else _PATIENCE_SECONDS):
                answer: bool | Failure | None = pipe.recv()
                if not isinstance(answer, bool):
                    break
                under_test = answer
            else:
                answer = _failure(under_test, "hang", f"no answer came in {seconds} s")
        except (EOFError, ConnectionError):
            process.join(_EXIT_SECONDS)
            status = process.exitcode or 0
            how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
            answer = _failure(under_test, "fault", f"the process ended with {how}")
        if answer is not None and answer.kind != "mismatch":
            self.close()
        return answer

    def close(self) -> None:
        if self._child is not None:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.join(_EXIT_SECONDS)
            pipe.close()


def _failure(under_test: bool, kind: Literal["hang", "fault", "error"], message: str, **facts: str) -> Failure:
    if under_test:
        return Failure(kind, {"message": message, **facts})
    return Failure("error", {"message": f"outside the call under test, {message}", **facts})


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    with theirs:
        process.start()
    return process, ours


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then kills this process.
    try:
        while True:
            pipe.send(_attempt(pipe, *pipe.recv()))
    except (EOFError, ConnectionError):
        return


def _attempt(pipe: Connection, case: Case, processor: Processor, timeout_seconds: int) -> Failure | None:
    under_test = False
    try:
        if processor.isa is not None:
            _native.set_cpu_isa(_native.cpu_isas()[0])
        trial = case.prepare()
        fetched(processor.put(np.zeros(1)))  # Starting CUDA must not count against the first kernel.
        if processor.isa is not None:
            _native.set_cpu_isa(processor.isa)
        pipe.send(under_test := True)
        # A hung child must free the GPU even if its parent has been killed.
        signal.alarm(timeout_seconds + _EXIT_SECONDS)
        results = trial.run(processor)
        signal.alarm(0)
        pipe.send(under_test := False)
        mismatch = first_mismatch(trial, results)
    except Exception as error:
        kind: Literal["fault", "error"] = "fault" if isinstance(error, RuntimeError) else "error"
        return _failure(under_test, kind, f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
    return None if mismatch is None else Failure("mismatch", mismatch)
