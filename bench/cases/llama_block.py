"""A Llama block in plain PyTorch. Importing this needs PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import Linear, Module, RMSNorm
from torch.nn.functional import scaled_dot_product_attention, silu

EPS = 1e-5
# It takes q, k and v as (batch, tokens, heads, head size), and gives (batch, tokens, hidden).
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Sizes(NamedTuple):
    """The defaults are those of Llama-3-8B."""

    hidden: int = 4096
    intermediate: int = 14336
    keys: int = 1024  # The features of k, and of v.
    head: int = 128


def causal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """The rotary embedding is left out: it is the same work for every candidate, and libraries fuse it differently."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


class SelfAttention(Module):
    def __init__(self, sizes: Sizes, attend: Attention) -> None:
        super().__init__()
        self.head, self.attend = sizes.head, attend
        self.q, self.o = (Linear(sizes.hidden, sizes.hidden, bias=False) for _ in range(2))
        self.k, self.v = (Linear(sizes.hidden, sizes.keys, bias=False) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.q(x), self.k(x), self.v(x)
        return self.o(self.attend(*(each.unflatten(-1, (-1, self.head)) for each in (q, k, v))))


class Mlp(Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.gate, self.up = (Linear(sizes.hidden, sizes.intermediate, bias=False) for _ in range(2))
        self.down = Linear(sizes.intermediate, sizes.hidden, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(silu(self.gate(x)) * self.up(x))


class Block(Module):
    def __init__(self, sizes: Sizes, attend: Attention = causal_attention) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(sizes.hidden, EPS), SelfAttention(sizes, attend)
        self.mlp_norm, self.mlp = RMSNorm(sizes.hidden, EPS), Mlp(sizes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


def keep_float32_gradients(block: Module) -> None:
    """Give each parameter a float32 gradient of zeros, which backward passes then add to."""
    for parameter in block.parameters():
        parameter.grad = None
        parameter.grad_dtype = torch.float32
        parameter.grad = torch.zeros_like(parameter, dtype=torch.float32)
