"""A linear layer whose three products run on mixprec's kernels."""

import math
from typing import Any

import torch

from .._arguments import choice
from .._matmul.models import named_model
from ._checks import DTYPES, check_dtypes, check_places
from ._histories import Histories
from ._linear_ops import column_sums, prepare, product
from ._recipes import RECIPES

Operand = list[torch.Tensor]


def checked_options(function: str, recipe: object, emulate: object) -> tuple[str, str | None]:
    recipe = choice(function, "recipe", recipe, {name: name for name in RECIPES})
    emulate = None if emulate is None else named_model(function, emulate)
    if (recipe, emulate) == ("bf16", "v100"):
        raise ValueError(f"{function}: emulate is 'v100', which has no bf16; pass a later GPU")
    return recipe, emulate


def _both_ways(
    x: torch.Tensor, recipe: str, role: str, transposed: bool, handle: torch.Tensor | None
) -> tuple[Operand, Operand]:
    """`x` as an operand, and its transpose if that is asked for."""
    if recipe == "bf16" and x.dtype == torch.bfloat16:
        tensors = [x]
    else:
        tensors = prepare(x, recipe, role, transposed, handle, torch.compiler.is_compiling())
    if recipe == "bf16":  # 16-bit tensor cores take either layout.
        return tensors, [tensors[0].T] if transposed else []
    return tensors[:2], tensors[2:]


def _gradient_dtype(tensor: torch.Tensor) -> torch.dtype:
    """A leaf may ask for wider gradients than itself, in an attribute that torch.compile cannot read."""
    asked = None if torch.compiler.is_compiling() or not tensor.is_leaf else tensor.grad_dtype
    return asked if asked in DTYPES else tensor.dtype


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        handle: torch.Tensor | None,
        recipe: str,
        emulate: str | None,
        dtype: torch.dtype,
        needs_dx: bool,
        needs_dw: bool,
        is_sharded: bool,
    ) -> torch.Tensor:
        inputs, inputs_t = _both_ways(x, recipe, "input", needs_dw, handle)
        weights, weights_t = _both_ways(weight, recipe, "weight", needs_dx and not is_sharded, handle)
        # FSDP frees a gathered weight until backward, which a saved cast of it would undo.
        ctx.casts_again = needs_dx and is_sharded
        weights_t = [weight] if ctx.casts_again else weights_t
        ctx.save_for_backward(*inputs_t, *weights_t)
        ctx.handle, ctx.recipe, ctx.emulate, ctx.input_tensors = handle, recipe, emulate, len(inputs_t)
        ctx.dtypes = x.dtype, _gradient_dtype(weight), None if bias is None else _gradient_dtype(bias)
        return product(inputs, weights, recipe, "input", "weight", bias, dtype, emulate)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Linear: create_graph=True needs a second derivative; leave such layers unconverted")
        saved, recipe, emulate = list(ctx.saved_tensors), ctx.recipe, ctx.emulate
        inputs_t, weights_t = saved[: ctx.input_tensors], saved[ctx.input_tensors :]
        dx = dw = dbias = None
        if saved:
            gradients, gradients_t = _both_ways(dy, recipe, "gradient", len(inputs_t) > 0, ctx.handle)
        if ctx.casts_again:
            weights_t = _both_ways(weights_t[0], recipe, "weight", True, ctx.handle)[1]
        if weights_t:
            dx = product(gradients, weights_t, recipe, "gradient", "weight", None, ctx.dtypes[0], emulate)
        if inputs_t:
            dw = product(gradients_t, inputs_t, recipe, "gradient", "input", None, ctx.dtypes[1], emulate)
        if ctx.needs_input_grad[2]:
            dbias = column_sums(dy).to(ctx.dtypes[2])
        return dx, dw, dbias, None, None, None, None, None, None, None


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters and ``state_dict``, computed in bf16 or fp8. Any size works.

    The output has the input's dtype, or autocast's. Gradients come out of float32 accumulators and are rounded once, to
    the dtype of what they belong to. With an fp8 recipe the input is saved for backward in fp8.

    Args:
        recipe: ``"blockwise"``: e4m3, with 1x128 blocks for activations and gradients and 128x128 for weights.
            ``"current"`` and ``"delayed"``: one scale a tensor, with e4m3 forward and e5m2 for gradients.
            Or ``"bf16"``.
        emulate: On the CPU, give the bits of a GPU such as ``"h100"``, or with ``"auto"`` of this machine's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "blockwise",
        emulate: str | None = None,
    ) -> None:
        options = checked_options("Linear", recipe, emulate)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._configure(*options)

    @property
    def recipe(self) -> str:
        return self._recipe

    @property
    def emulate(self) -> str | None:
        return self._emulate

    def _configure(self, recipe: str, emulate: str | None) -> None:
        if recipe != self.__dict__.get("_recipe"):
            self._histories = Histories() if recipe == "delayed" else None
        self._recipe, self._emulate = recipe, emulate

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias, device = self.weight, self.bias, input.device.type
        check_places("Linear", input, weight=weight, bias=bias)
        if input.shape[-1:] != weight.shape[1:]:
            raise ValueError(f"Linear: input has shape {tuple(input.shape)}; pass {weight.shape[1]} features last")
        check_dtypes("Linear", input=input, weight=weight, bias=bias)
        if self._emulate is not None and input.is_cuda:
            raise ValueError(
                f"Linear: emulate={self._emulate!r} runs on the CPU, but the layer is on {input.device}; move it to "
                f"the CPU, or take emulate off with convert(model, {self._recipe!r})"
            )
        is_autocast = device != "meta" and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_autocast else input.dtype
        # Other layers may never see a backward pass to close their step, so they measure each tensor. The grad mode
        # must not decide this: it differs between the two passes of reentrant checkpointing.
        is_learning = self.training and weight.requires_grad
        handle = self._histories.handle if self._histories is not None and is_learning else None
        if handle is not None and getattr(self, "_is_replica", False):
            raise RuntimeError("Linear: DataParallel's threads would share one history; use DDP, or another recipe")
        rows, records = input.reshape(math.prod(input.shape[:-1]), input.shape[-1]), torch.is_grad_enabled()
        saving = (
            records and input.requires_grad,
            records and weight.requires_grad,
            hasattr(self, "_is_fsdp_managed_module"),
        )
        y = _LinearFunction.apply(rows, weight, bias, handle, self._recipe, self._emulate, dtype, *saving)
        # A view would lose its hooks, FSDP's among them, to an operation in place.
        return torch.ops.aten._unsafe_view(y, (*input.shape[:-1], weight.shape[0]))

    def extra_repr(self) -> str:
        emulate = "" if self._emulate is None else f", emulate={self._emulate!r}"
        return f"{super().extra_repr()}, recipe={self._recipe!r}{emulate}"
