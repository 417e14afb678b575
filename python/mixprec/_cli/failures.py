"""Every way in which a command can fail ends here, as one line and a status."""

import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

import typer

from .._core.arguments import printable
from .commands import app

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# The checkpoint reader's advice is for callers of `load`.
_ADVICE = {
    r"pass block=, such as .*": "pass --block, such as 128",
    r"block is \((\d+), \d+\)(, but .*; leave )block= out$": r"--block is \1\2it out",
    r", or pass block=$|; leave it out with names=$": "",
    r"^(load|save|quantize|dequantize|inspect|check): ": "",
}


class Stopped(BaseException):
    """A signal, whose number is the argument. It unwinds the stack, which removes what is half written."""


def run(arguments: Sequence[str]) -> int:
    try:
        with _stoppable():
            return int(app(list(arguments) or ["--help"], prog_name="mixprec", standalone_mode=False) or 0)
    except Stopped as stop:
        message, status = f"stopped by {signal.Signals(stop.args[0]).name}", 128 + int(stop.args[0])
    except typer.TyperException as error:
        message, status = f"{error.format_message().rstrip('.')}; see --help", error.exit_code
    except OSError as error:
        message, status = f"{error.filename}: {error.strerror}" if error.filename else str(error), 1
    except MemoryError as error:
        message, status = f"out of memory: {error}", 1
    except (ValueError, ImportError, RuntimeError) as error:
        message, status = str(error), 1
    for advice, replacement in _ADVICE.items():
        message = re.sub(advice, replacement, message)
    print(f"mixprec: {printable(message)}", file=sys.stderr)
    return status


@contextmanager
def _stoppable() -> Iterator[None]:
    # A signal that is ignored, as under nohup, stays so.
    before = {number: handler for number in _STOPS if (handler := signal.getsignal(number)) != signal.SIG_IGN}

    def stop(number: int, frame: FrameType | None) -> None:
        for each in before:  # A second Ctrl-C must not cut the cleaning short.
            signal.signal(each, signal.SIG_IGN)
        raise Stopped(number)

    for number in before:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
