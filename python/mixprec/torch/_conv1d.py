"""What `convert` turns transformers' Conv1D into. It is a linear layer whose weight has the shape (inputs, outputs).

Pickles name this module, which is imported only once transformers has been.
"""

import torch
import transformers.pytorch_utils

from ._linear import RecipeLayer


class Conv1D(RecipeLayer, transformers.pytorch_utils.Conv1D):
    """It is not a `torch.nn.Linear`, since peft and transformers tell the weight's layout by the class."""

    _has_inputs_first = True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._forward(x, self.weight, self.bias)

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, {self._options_repr()})"
