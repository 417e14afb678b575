"""Copies of views: on one device with our own kernel, and between devices."""

from ... import _native
from ..device import CPU
from ..keepalive import ForeignStreamKeepAlive, StreamKeepAlive
from .numpy_arrays import NUMPY
from .view import Library, Shape, View, c_strides


def copy(where: "_native.DeviceStream", source: View, target: View, whole: bool = False) -> None:
    """Between views of one shape and dtype, on the device of `where`. With `whole`, Ctrl-C waits for its end."""
    if source.layout.size:
        launch, item_bytes = _native.deliver if whole else _native.copy, source.dtype.itemsize
        launch(where, source.pointer, source.strides, target.pointer, target.strides, source.shape, item_bytes)


def packed(view: View, shape: Shape, always_copy: bool = False) -> View:
    """`view` under another shape, copied if its strides do not allow that."""
    reshaped = None if always_copy else view.reshaped(shape)
    if reshaped is None:
        reshaped = view.library.empty(shape, view.dtype, view.device)
        copy(view.where, view, reshaped.restrided(view.shape, c_strides(view.shape, view.dtype.itemsize)))
    return reshaped


def transfer(view: View, library: Library, device: int, keep_gaps: bool = False) -> View:
    """A copy on another device.

    The order of the axes in memory is kept, so a transposed weight stays fit for a GEMM. With
    `keep_gaps` the padding between rows is kept too.
    """
    if CPU not in (view.device, device):
        return transfer(transfer(view, NUMPY, CPU, keep_gaps), library, device, keep_gaps)
    if _native.is_capturing(view.where if device == CPU else (device, library.stream(device))):
        raise ValueError(
            "a CUDA graph is being captured, and cannot copy to or from the host; pass arrays made on the GPU "
            "beforehand in place of lists, numbers and host arrays, and read results after a replay"
        )
    item_bytes = view.dtype.itemsize
    size, _, _, span, disjoint = view.layout
    in_order = size > 0 and disjoint and view.is_aligned and min(view.strides, default=0) >= 0
    if not (in_order and (keep_gaps or span == size * item_bytes)):
        view, span = packed(view, view.shape, always_copy=True), size * item_bytes
    target = library.empty((span // item_bytes,), view.dtype, device)
    if span and device == CPU:
        _native.download(view.where, target.pointer, view.pointer, span)
    elif span:
        _native.upload(target.where, target.pointer, view.pointer, span)
    return target.restrided(view.shape, view.strides)


def moved(view: View, library: Library, device: int, keep_gaps: bool = False) -> View:
    """`view` ready for `library` to wrap on `device`, on its current stream. It is copied only if it must be."""
    if view.device != device:
        return transfer(view, library, device, keep_gaps)
    if not library.can_wrap(view):
        view = packed(view, view.shape, always_copy=True)
    if view.library is library:
        return view
    owner, stream = view.owner, library.stream(device)
    if stream != view.where[1]:
        _native.order_streams(view.where, stream)
        keeper = library.stream_owner(device)
        owner = (
            ForeignStreamKeepAlive((device, stream), owner)
            if keeper is None
            else StreamKeepAlive((device, stream), owner, keeper)
        )
    return View(library, owner, view.pointer, view.shape, view.strides, view.dtype, device, view.writable)
