"""PyTorch tensors. This module is imported only once a tensor or a torch dtype has been seen."""

import numpy as np
import torch
from torch.autograd import forward_ad

from ..._native import MOVABLE_DTYPES, View, export_dlpack
from ..device import CPU
from . import torch_autograd
from .library import Array, Description, Library, NumPyDType, Shape, UnusableArray

_TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in MOVABLE_DTYPES}
NUMPY_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in _TORCH_DTYPES.items()}


_CPU = torch.device("cpu")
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
    counts_strides_in_items = True

    def describe(self, array: Array) -> Description:
        if _may_be_watched():
            _refuse_watched(array)
        dtype = NUMPY_DTYPES.get(array.dtype)
        if dtype is None:
            raise UnusableArray(f"has dtype {array.dtype}; convert it to torch.float32")
        if not ((is_cpu := array.is_cpu) or array.is_cuda):
            raise UnusableArray(f"is on the device {array.device}; move it to the CPU or a CUDA GPU")
        if array.layout is not torch.strided or array.is_nested:
            raise UnusableArray("is a sparse or nested tensor; pass a dense one")
        # Such a tensor's memory holds other values than it shows.
        lazy = array.is_neg() or (dtype.kind == "c" and array.is_conj())
        if lazy:
            array = array.resolve_neg().resolve_conj()
        try:
            pointer = array.data_ptr()
        except RuntimeError:
            raise UnusableArray(
                "has no memory of its own, as under torch.func's transforms; call this function outside them"
            ) from None
        # Once its storage has been freed, a view has only its offset for an address.
        if pointer <= array.storage_offset() * dtype.itemsize and array.numel():
            raise UnusableArray(
                f"is a {type(array).__name__} with no memory of its own; pass a plain tensor, such as x.to_local()"
            )
        device, is_recorded = CPU if is_cpu else array.get_device(), array.requires_grad and torch.is_grad_enabled()
        return self, array, pointer, array.shape, array.stride(), dtype, device, not lazy, is_recorded

    def allocate(
        self, shape: Shape, strides: Shape | None, dtype: NumPyDType, nbytes: int, device: int
    ) -> tuple[Array, int]:
        size = (shape or ((),)) if strides is None else (nbytes // dtype.itemsize,)  # Unpacked lengths parse sooner.
        array = torch.empty(*size, dtype=_TORCH_DTYPES[dtype], device=_CPU if device == CPU else device)
        return array if strides is None else array.as_strided_(shape, strides), array.data_ptr()

    def wrap(self, view: View) -> Array:
        if view.size == 0:
            return self.allocate(view.shape, None, view.dtype, 0, view.device)[0]
        owner = view.owner
        if isinstance(owner, torch.Tensor) and owner.dtype is _TORCH_DTYPES[view.dtype]:
            offset = owner.storage_offset() + (view.pointer - owner.data_ptr()) // view.dtype.itemsize
            shown = owner.as_strided(view.shape, view.element_strides, offset)
            # As a view, it passes the history of a later write on to its owner. One made under no_grad refuses to.
            return shown if torch.is_grad_enabled() and not owner.requires_grad else shown.detach()
        # Not every supported PyTorch knows DLPack's fp8 codes.
        sent = np.dtype(np.uint8) if view.dtype.itemsize == 1 else view.dtype
        return torch.from_dlpack(export_dlpack(view, sent, False, False)).view(_TORCH_DTYPES[view.dtype])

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

    # These are called only for a call that autograd is recording.
    check_recordable = staticmethod(torch_autograd.check_recordable)
    refuse_backward = staticmethod(torch_autograd.refuse_backward)
    tied_alias = staticmethod(torch_autograd.tied_alias)


TORCH = Torch()
