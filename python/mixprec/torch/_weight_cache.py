"""Weights that are quantised once for several micro-batches."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

# Not thread-local: checkpointing runs forward passes on autograd's threads.
_regions: list[object] = []
_casts = WeakIdKeyDictionary()


@contextmanager
def cached_weights() -> Iterator[None]:
    """Inside, each `Linear` quantises its weight once, which saves time over micro-batches and takes 2 bytes a weight.

    A cast is dropped when its weight is changed in place, at any optimiser's step, and when the region ends. A change
    made through ``weight.data``, or to FSDP's shards, is not seen.
    """
    hook = register_optimizer_step_post_hook(lambda *_: _casts.clear())
    _regions.append(hook)
    try:
        yield
    finally:
        hook.remove()
        _regions.remove(hook)
        if not _regions:
            _casts.clear()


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
    if key not in casts:
        with torch.inference_mode(False):  # So that a later training pass can save them.
            casts[key] = make()
    return casts[key]
