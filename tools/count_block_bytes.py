"""Count the bytes that a Llama-3-8B block moves outside its GEMMs and attention, forward and backward, at 8192 tokens.

Run it under the simulator, with its counters on: ptxsim/run --stats python tools/count_block_bytes.py

mixprec's bytes are the simulator's counts of each kernel's reads and writes. PyTorch's are the sizes of each operator's
inputs and outputs. Every length is divided by --shrink, and the bytes are multiplied by its square.
"""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers.models.llama import modeling_llama

import mixprec.torch as mxt
from mixprec._bench.cases.llama_block import Block, Sizes, keep_float32_gradients

TOKENS = 8192
_KERNEL = re.compile(r"stats: (.*mixprec::.*)\n.*global_read=(\d+) global_written=(\d+)")
_UNCOUNTED = ("mm", "_unsafe_view", "empty", "empty_strided", "empty_like")


class NoAttention(torch.autograd.Function):
    """Stands for attention, whose bytes are left out. Its results have the layout that a fused kernel gives them."""

    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(q, k, v)
        with _disable_current_modes():
            return q.clone()

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _disable_current_modes():
            return tuple(each.clone() for each in ctx.saved_tensors)


class OperatorBytes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace == "aten" and not op.is_view and op.overloadpacket.__name__ not in _UNCOUNTED:
            for tensor in tree_leaves((args, kwargs, result)):
                if isinstance(tensor, torch.Tensor):  # A broadcast tensor is read once.
                    self.total += min(tensor.nbytes, tensor.untyped_storage().nbytes())
        return result


def benchmarks_block(sizes: Sizes, tokens: int) -> tuple[torch.nn.Module, dict[str, Any]]:
    return Block(sizes, lambda q, k, v: NoAttention.apply(q, k, v).flatten(2)), {}


def transformers_block(sizes: Sizes, tokens: int) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Its norms and its rotary embedding are many small operators, which are counted too."""
    transformers.AttentionInterface.register(
        "none", lambda _, q, k, v, *args, **kwargs: (NoAttention.apply(q, k, v).transpose(1, 2), None)
    )
    config = transformers.LlamaConfig(
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_attention_heads=sizes.hidden // sizes.head,
        num_key_value_heads=sizes.keys // sizes.head,
        attn_implementation="none",
    )
    cosines = torch.ones(1, tokens, sizes.head, dtype=torch.bfloat16, device="cuda")
    return modeling_llama.LlamaDecoderLayer(config, 0), {"position_embeddings": (cosines, cosines)}


def kernel_counts(work: Callable[[], None]) -> str:
    """What the simulator prints to the standard error while `work` runs."""
    torch.cuda.synchronize()
    stderr = os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            work()
            torch.cuda.synchronize()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        file.seek(0)
        return file.read()


def count(make: Callable[..., Any], shrink: int, fuse: bool | None, accumulates: bool) -> tuple[float, float]:
    """The gigabytes of mixprec's kernels and of PyTorch's operators. With `fuse` None the block is not converted."""
    full, tokens = Sizes(), TOKENS // shrink
    keys = full.keys // shrink
    block, options = make(Sizes(full.hidden // shrink, full.intermediate // shrink, keys, min(full.head, keys)), tokens)
    block.to("cuda", torch.bfloat16)
    if fuse is not None:
        mxt.convert(block, fuse=fuse)
    if accumulates:
        keep_float32_gradients(block)
    x, dy = torch.randn(2, 1, tokens, full.hidden // shrink).to("cuda", torch.bfloat16).unbind()
    x, operators = x.clone().requires_grad_(), OperatorBytes()

    def step() -> None:
        with operators:
            torch.autograd.backward(block(x, **options), dy)

    kernels = _KERNEL.findall(kernel_counts(step))
    if fuse is not None and not kernels:
        sys.exit("No kernel was counted; run this under ptxsim/run --stats")
    ours = sum(int(read) + int(written) for name, read, written in kernels if "_gemm_kernel" not in name)
    return ours * shrink**2 / 1e9, operators.total * shrink**2 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shrink", type=int, default=16, choices=(4, 8, 16, 32))
    parser.add_argument("--transformers", action="store_true", help="count transformers' block, not the benchmark's")
    arguments = parser.parse_args()
    make = transformers_block if arguments.transformers else benchmarks_block
    print(f"{'GB':<44}{'mixprec':>9}{'PyTorch':>9}{'sum':>9}")
    for accumulates in (False, True):
        for fuse in (None, False, True):
            name = ("bf16" if fuse is None else f"fuse={fuse}") + ", adding to float32 gradients" * accumulates
            ours, theirs = count(make, arguments.shrink, fuse, accumulates)
            print(f"{name:<44}{ours:>9.2f}{theirs:>9.2f}{ours + theirs:>9.2f}")


if __name__ == "__main__":
    main()
