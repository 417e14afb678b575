"""Weights that are quantised once for several micro-batches."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._core.arrays.torch_arrays import TORCH
from .._core.locks import global_lock

# This state is not thread-local, because checkpointing runs forward passes on autograd's threads.
_regions = 0
_lock = global_lock()
_hooks = ExitStack()
_casts = WeakIdKeyDictionary()  # The key is a storage, which several weights may share.


@contextmanager
def cached_weights() -> Iterator[None]:
    """Inside, each `Linear` quantises its weight once, which saves time over micro-batches and takes 2 bytes a weight.

    A cast is dropped when PyTorch or mixprec writes to its weight's memory, at any optimiser's step, at any replay of a
    CUDA graph, and when the region ends. Each stream makes its own. Weights under FSDP are not cached.
    """
    global _regions
    with _lock:
        if not _regions:
            _hooks.enter_context(register_optimizer_step_post_hook(lambda *_: _clear()))
            if torch.backends.cuda.is_built():
                _hooks.enter_context(_clearing_at_replays())
            _hooks.callback(_clear)
        _regions += 1
    try:
        yield
    finally:
        with _lock:
            _regions -= 1
            if not _regions:
                _hooks.close()


@contextmanager
def _clearing_at_replays() -> Iterator[None]:
    """Empty the cache after each replay of a CUDA graph, which may write a weight without raising its version.

    PyTorch 2.11 has no hook for replays, so the method is wrapped. It is the base class's method, so that a
    ``graph.replay`` which was looked up earlier is seen too.
    """
    graphs = torch.cuda.CUDAGraph.__base__
    original, replay = vars(graphs)["replay"], graphs.replay

    def replay_and_clear(graph: Any) -> None:
        replay(graph)
        _clear()

    graphs.replay = replay_and_clear
    try:
        yield
    finally:
        graphs.replay = original


def _clear() -> None:
    with _lock:
        storages = list(_casts)
        _casts.clear()
        try:
            for storage in storages:
                storage.data_ptr()  # This takes off the copy-on-write mark that `cached` left.
        except RuntimeError as error:
            raise RuntimeError(
                "cached_weights: a weight's storage was resized inside the region, which leaves it unusable; "
                "free or offload weights after the region"
            ) from error


def is_caching(weight: torch.Tensor) -> bool:
    """Whether this weight's cast is to be cached.

    A computed weight or an inference tensor has no version counter that tells of a change. A CUDA graph that was
    captured with a cached cast would use that cast at every replay.
    """
    if not _regions or not isinstance(weight, torch.nn.Parameter) or weight.is_inference():
        return False
    # NumPy, a mapped file or another process may write memory that is not PyTorch's alone.
    storage = weight.untyped_storage()
    if weight.is_cuda:
        return storage.resizable() and not torch.cuda.is_current_stream_capturing()
    return storage.resizable() and not storage.is_shared()


def cached(weight: torch.Tensor, key: Hashable, make: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    """What `make` gave for this weight and key. It is called again if the weight may have been written since.

    A write through ``.data`` or by a collective does not raise the weight's version, so the storage is watched too.
    It is marked as copy-on-write, with no other owner. Any request for a writable pointer then takes the mark off,
    and copies nothing.
    """
    storage = weight.untyped_storage()
    # The stream is part of the key: another stream's cast may not have run yet, and is freed in that stream's order.
    key = key, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, TORCH.stream(weight.get_device())
    with _lock:
        if not torch._C._is_cow_tensor(weight):
            _casts.pop(storage, None)
        casts: dict[Hashable, tuple[int, tuple[Any, ...]]] = _casts.setdefault(storage, {})
        version, operands = casts.get(key, (None, ()))
        if version != weight._version:
            # A later training pass could not save inference tensors. Leaving inference mode turns gradients on.
            with torch.inference_mode(False), torch.no_grad():
                operands = make()
            casts[key] = weight._version, operands
            torch._lazy_clone(weight.detach())
    return operands
