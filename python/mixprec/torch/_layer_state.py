"""What a layer carries from one step to the next besides its parameters, and how custom operators find it."""

import itertools
import weakref
from typing import Any

import torch

_by_number: "weakref.WeakValueDictionary[int, LayerState]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class LayerState:
    """Operators find this object by `handle`, a tensor, so that one compiled graph serves every layer.

    The state is not held in buffers, because DDP overwrites buffers with rank 0's, and `to_empty` leaves them unset.
    """

    def __init__(self) -> None:
        number = next(_numbers)
        _by_number[number] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")
        self.handle.state = self  # The saved handle keeps this object alive if the layer is deleted.

    @staticmethod
    def of(handle: torch.Tensor) -> Any:
        return _by_number[int(handle)]
