"""PyTorch tensors. This module is imported only once a tensor or a torch dtype has been seen."""

import numpy as np
import torch
from torch.autograd import forward_ad

from ..device import CPU
from . import dlpack
from .view import GLANCES, PLAIN_KINDS, Allocator, Array, Library, NumPyDType, Shape, UnusableArray, View, c_strides

_TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in dlpack.CODES}
NUMPY_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in _TORCH_DTYPES.items()}


def _device(device: int) -> str | int:
    return "cpu" if device == CPU else device


_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_TRACING_MODES = [getattr(torch._C._TorchDispatchModeKey, name) for name in ("PROXY", "FAKE", "FUNCTIONAL")]
_is_jit_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included


def _may_be_watched() -> bool:
    """A quick test, which is false if no tracer is at work and no tensor has a tangent."""
    return bool(
        _dispatch_modes() or _is_jit_tracing() or _is_key_included(_PRE_DISPATCH) or forward_ad._current_level >= 0
    )


def _refuse_watched(array: Array) -> None:
    """PyTorch cannot see a kernel that is given an address. Inside a custom operator, no tracer is at work."""
    has_tracing_mode = any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)
    if has_tracing_mode or _is_jit_tracing() or _is_key_included(_PRE_DISPATCH):
        raise UnusableArray(
            "is being traced, and the trace would lack this function's kernels; use mixprec.torch, or call the "
            "function inside a torch.library.custom_op"
        )
    if forward_ad.unpack_dual(array).tangent is not None:
        raise UnusableArray("has a forward-mode tangent, which this function would drop; pass its detach()")


class Torch(Library):
    name = "PyTorch"

    def view(self, array: Array) -> View:
        if _may_be_watched():
            _refuse_watched(array)
        dtype = NUMPY_DTYPES.get(array.dtype)
        if dtype is None:
            raise UnusableArray(f"has dtype {array.dtype}; convert it to torch.float32")
        if not (array.is_cuda or array.is_cpu):
            raise UnusableArray(f"is on the device {array.device}; move it to the CPU or a CUDA GPU")
        if array.layout is not torch.strided or array.is_nested:
            raise UnusableArray("is a sparse or nested tensor; pass a dense one")
        # Such a tensor's memory holds other values than it shows.
        lazy = array.is_neg() or array.is_conj()
        if lazy:
            array = array.resolve_neg().resolve_conj()
        size = dtype.itemsize
        strides = tuple([stride * size for stride in array.stride()])
        try:
            pointer = array.data_ptr()
        except RuntimeError:
            raise UnusableArray(
                "has no memory of its own, as under torch.func's transforms; call this function outside them"
            ) from None
        view = View(self, array, pointer, tuple(array.shape), strides, dtype, array.get_device(), not lazy)
        if view.layout.size and not view.pointer:
            raise UnusableArray(
                f"is a {type(array).__name__} with no memory of its own; pass a plain tensor, such as x.to_local()"
            )
        return view

    def empty(self, shape: Shape, dtype: NumPyDType, device: int) -> View:
        array = torch.empty(shape, dtype=_TORCH_DTYPES[dtype], device=_device(device))
        return View(self, array, array.data_ptr(), shape, c_strides(shape, dtype.itemsize), dtype, device)

    def allocator(self, like: View, shown: View | None) -> Allocator:
        if shown and (shown.shape, shown.strides) != (like.shape, like.strides):
            return super().allocator(like, shown)
        shape, dtype, device = like.shape, _TORCH_DTYPES[like.dtype], _device(like.device)

        def allocate() -> tuple[Array, int]:
            array = torch.empty(shape, dtype=dtype, device=device)
            return array, array.data_ptr()

        return allocate

    def wrap(self, view: View) -> Array:
        if view.layout.size == 0:
            return self.empty(view.shape, view.dtype, view.device).owner
        owner = view.owner
        if isinstance(owner, torch.Tensor):
            offset = owner.storage_offset() + (view.pointer - owner.data_ptr()) // view.dtype.itemsize
            shown = owner.as_strided(view.shape, view.element_strides, offset)
            # As a view, it passes the history of a later write on to its owner. One made under no_grad refuses to.
            return shown if torch.is_grad_enabled() and not owner.requires_grad else shown.detach()
        # Not every supported PyTorch knows DLPack's fp8 codes.
        sent = np.dtype(np.uint8) if view.dtype.itemsize == 1 else view.dtype
        return torch.from_dlpack(dlpack.export(view, sent, False)).view(_TORCH_DTYPES[view.dtype])

    def can_wrap(self, view: View) -> bool:
        return view.writable and view.is_aligned and min(view.strides, default=0) >= 0

    def stream(self, device: int) -> int:
        # torch.cuda.current_stream builds an object, which takes longer than a small kernel.
        return 0 if device == CPU else int(torch._C._cuda_getCurrentRawStream(device))

    def stream_owner(self, device: int) -> object:
        # PyTorch never destroys its own streams, and numbers a foreign one by its handle.
        stream = torch.cuda.current_stream(device)
        return None if stream.stream_id == stream.cuda_stream != 0 else stream

    def mark_written(self, array: Array) -> None:
        torch.autograd.graph.increment_version(array)


def _glance(array: Array) -> tuple[object, ...] | None:
    if not array.is_cuda or array.layout is not torch.strided or array.is_nested or array.is_neg():
        return None
    if (array.requires_grad and torch.is_grad_enabled()) or _may_be_watched():
        return None
    try:
        return array.data_ptr(), array.get_device(), array.shape, array.stride(), array.dtype
    except RuntimeError:  # The View says why.
        return None


TORCH = Torch()
GLANCES[torch.Tensor] = GLANCES[torch.nn.Parameter] = _glance
PLAIN_KINDS.add(torch.dtype)
