"""What a stateful object is told of the call that uses it."""

from typing import NamedTuple

from .. import _native
from .arrays.library import Library
from .device import CPU


class CallSite(NamedTuple):
    function: str
    library: Library
    device: int
    stream: "_native.DeviceStream"
    is_capturing: bool

    @staticmethod
    def of(function: str, view: _native.View) -> "CallSite":
        """For a call that runs where a view lies, on its library's current stream."""
        stream = view.stream
        return CallSite(
            function, view.library, view.device, stream, view.device != CPU and _native.is_capturing(stream)
        )
