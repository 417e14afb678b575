"""Weights that are quantised once for several micro-batches."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._arrays.torch_arrays import TORCH

# Not thread-local: checkpointing runs forward passes on autograd's threads.
_regions = 0
_regions_lock = threading.Lock()
_hooks = ExitStack()
_casts = WeakIdKeyDictionary()


@contextmanager
def cached_weights() -> Iterator[None]:
    """Inside, each `Linear` quantises its weight once, which saves time over micro-batches and takes 2 bytes a weight.

    A cast is dropped when its weight is changed in place, at any optimiser's step, at any replay of a CUDA graph, and
    when the region ends. Each stream makes its own. A change made through ``weight.data``, or to FSDP's shards, is not
    seen.
    """
    global _regions
    with _regions_lock:
        if not _regions:
            _hooks.enter_context(register_optimizer_step_post_hook(lambda *_: _casts.clear()))
            if torch.backends.cuda.is_built():
                _hooks.enter_context(_clearing_at_replays())
            _hooks.callback(_casts.clear)
        _regions += 1
    try:
        yield
    finally:
        with _regions_lock:
            _regions -= 1
            if not _regions:
                _hooks.close()


@contextmanager
def _clearing_at_replays() -> Iterator[None]:
    """A replay may write any weight, and leaves its version as it was. PyTorch 2.11 has no hook for replays.

    The base class's method is wrapped, so that a ``graph.replay`` which was looked up earlier is seen too.
    """
    graphs = torch.cuda.CUDAGraph.__base__
    original, replay = vars(graphs)["replay"], graphs.replay

    def replay_and_clear(graph: Any) -> None:
        replay(graph)
        _casts.clear()

    graphs.replay = replay_and_clear
    try:
        yield
    finally:
        graphs.replay = original


def is_caching(weight: torch.Tensor) -> bool:
    """A computed weight or an inference tensor has no version to tell of a change, and a graph would keep the cast."""
    if not _regions or not isinstance(weight, torch.nn.Parameter) or weight.is_inference():
        return False
    return not (weight.is_cuda and torch.cuda.is_current_stream_capturing())


def cached(weight: torch.Tensor, key: Hashable, make: Callable[[], list[torch.Tensor]]) -> list[torch.Tensor]:
    stamp = weight._version, weight.dtype, weight.device
    if weight not in _casts or _casts[weight][0] != stamp:
        _casts[weight] = stamp, {}
    casts: dict[Hashable, list[torch.Tensor]] = _casts[weight][1]
    # Another stream's cast may not have run yet, and its memory is reused in that stream's order.
    key = key, TORCH.stream(weight.get_device())
    if key not in casts:
        with torch.inference_mode(False):  # So that a later training pass can save them.
            casts[key] = make()
    return casts[key]
