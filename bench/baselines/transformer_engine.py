"""Transformer Engine's blockwise fp8 recipe, through the modules that it fuses most."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mixprec import _native

from ..harness import Unsupported, baseline_module


def modules(capability: int) -> tuple[Any, Callable[[], Any]]:
    """Its PyTorch package, and a function that gives the context in which that runs the blockwise recipe."""
    baseline_module("transformer_engine")
    te, recipes = (baseline_module(f"transformer_engine.{name}") for name in ("pytorch", "common.recipe"))
    if not hasattr(te, "autocast"):
        raise Unsupported("it has no autocast; install a later version")
    if _native.arch_of(capability).name != "hopper":
        raise Unsupported("its blockwise recipe takes float32 scales only on Hopper")
    return te, partial(te.autocast, enabled=True, recipe=recipes.Float8BlockScaling())


def llama_block(plain: Any, capability: int) -> Any:
    """The block of cases/llama_block.py, with its weights. q, k and v are one layer, as are gate and up."""
    te, autocast = modules(capability)
    import torch

    attention, mlp = plain.attention, plain.mlp
    hidden, widths = attention.o.in_features, [layer.out_features for layer in (attention.q, attention.k, attention.v)]
    options = {"bias": False, "params_dtype": torch.bfloat16}
    normed = {"eps": plain.mlp_norm.eps, "normalization": "RMSNorm", **options}
    block = torch.nn.Module()
    block.qkv, block.o = te.LayerNormLinear(hidden, sum(widths), **normed), te.Linear(hidden, hidden, **options)
    block.mlp = te.LayerNormMLP(hidden, mlp.down.in_features, activation="swiglu", **normed)
    sources = [
        (block.qkv.layer_norm_weight, [plain.attention_norm]),
        (block.qkv.weight, [attention.q, attention.k, attention.v]),
        (block.o.weight, [attention.o]),
        (block.mlp.layer_norm_weight, [plain.mlp_norm]),
        (block.mlp.fc1_weight, [mlp.gate, mlp.up]),
        (block.mlp.fc2_weight, [mlp.down]),
    ]
    with torch.no_grad():
        for weight, layers in sources:
            weight.copy_(torch.cat([layer.weight for layer in layers]))

    def forward(x: Any) -> Any:
        with autocast():
            heads = (each.unflatten(-1, (-1, attention.head)) for each in block.qkv(x).split(widths, -1))
            x = x + block.o(attention.attend(*heads))
            return x + block.mlp(x)

    block.forward = forward
    return block


def grouped_linear(te: Any, stack: Any) -> Any:
    """A layer with a copy of each matrix of the stack."""
    import torch

    experts, outputs, inputs = stack.shape
    layer = te.GroupedLinear(experts, inputs, outputs, bias=False, params_dtype=stack.dtype)
    with torch.no_grad():
        for weight, matrix in zip(layer.parameters(), stack, strict=True):
            weight.copy_(matrix)
    return layer
