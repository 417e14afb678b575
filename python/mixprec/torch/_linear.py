"""A linear layer whose three products run on mixprec's kernels."""

import math
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from .._core.arguments import choice
from .._ops.matmul.models import named_model
from ._checks import DTYPES, check_dtypes, check_places
from ._histories import Histories
from ._linear_ops import column_sums, prepare, product
from ._recipes import RECIPES
from ._transforms import is_exporting, is_forward_mode, is_func_transform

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


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _is_wanted(ctx: Any, index: int) -> bool:
    """Whether this backward pass uses an argument's gradient, which ``autograd.grad`` and ``inputs=`` may not."""
    if not ctx.needs_input_grad[index] or torch.compiler.is_compiling():
        return bool(ctx.needs_input_grad[index])
    try:
        return bool(torch._C._will_engine_execute_node(ctx.next_functions[index][0]))
    except RuntimeError:  # It raises for a leaf whose gradient autograd.grad returns.
        return True


def _check_transforms(*tensors: torch.Tensor | None) -> None:
    if is_func_transform():
        transform = "torch.func's transforms are"
    elif is_forward_mode() and any(t is not None and unpack_dual(t).tangent is not None for t in tensors):
        transform = "forward-mode derivatives are"
    elif torch.jit.is_tracing():
        transform = "torch.jit.trace is"
    else:
        return
    raise NotImplementedError(f"Linear: {transform} not supported; leave such layers unconverted")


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
        inputs, inputs_t = _both_ways(_rows(x), recipe, "input", needs_dw, handle)
        # FSDP frees a gathered weight until backward, which a saved cast of it would undo. So would a cached one, and
        # only a Parameter is cached.
        source = weight.detach() if is_sharded else weight
        weights, weights_t = _both_ways(source, recipe, "weight", needs_dx and not is_sharded, None)
        ctx.casts_again = needs_dx and is_sharded
        weights_t = [weight] if ctx.casts_again else weights_t
        ctx.save_for_backward(*inputs_t, *weights_t)
        ctx.handle, ctx.recipe, ctx.emulate, ctx.input_tensors = handle, recipe, emulate, len(inputs_t)
        ctx.dtypes = x.dtype, _gradient_dtype(weight), None if bias is None else _gradient_dtype(bias)
        return product(
            inputs, weights, recipe, "input", "weight", bias, dtype, emulate, (*x.shape[:-1], weight.shape[0])
        )

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Linear: create_graph=True needs a second derivative; leave such layers unconverted")
        saved, recipe, emulate = list(ctx.saved_tensors), ctx.recipe, ctx.emulate
        inputs_t, weights_t = saved[: ctx.input_tensors], saved[ctx.input_tensors :]
        dx = dw = dbias = None
        wants_dx, wants_dw = _is_wanted(ctx, 0), _is_wanted(ctx, 1)
        rows = _rows(dy)
        if wants_dx or wants_dw:
            gradients, gradients_t = _both_ways(rows, recipe, "gradient", wants_dw, ctx.handle)
        if wants_dx:
            if ctx.casts_again:
                weights_t = _both_ways(weights_t[0].detach(), recipe, "weight", True, None)[1]
            shape = *dy.shape[:-1], weights_t[0].shape[0]
            dx = product(gradients, weights_t, recipe, "gradient", "weight", None, ctx.dtypes[0], emulate, shape)
        if wants_dw:
            dw = product(gradients_t, inputs_t, recipe, "gradient", "input", None, ctx.dtypes[1], emulate)
        if _is_wanted(ctx, 2):
            dbias = column_sums(rows).to(ctx.dtypes[2])
        return dx, dw, dbias, None, None, None, None, None, None, None


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters and ``state_dict``, computed in bf16 or fp8. Any size works.

    The output has the input's dtype, or autocast's. Gradients come out of float32 accumulators and are rounded once, to
    the dtype of what they belong to. With an fp8 recipe the input is saved for backward in fp8.

    Args:
        recipe: ``"blockwise"``: e4m3, with 1x128 blocks for activations and gradients and 128x128 for weights.
            ``"current"`` and ``"delayed"``: one scale a tensor, with e4m3 forward and e5m2 for gradients.
            ``"delayed"`` takes the input's and the gradient's from earlier steps. Or ``"bf16"``.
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

    def _is_learning(self, weight: torch.Tensor) -> bool:
        """A computed weight does not require grad in the first pass of reentrant checkpointing, but its sources do."""
        if weight.requires_grad or isinstance(weight, torch.nn.Parameter):
            return bool(self.training and weight.requires_grad)
        return self.training and any(p.requires_grad for name, p in self.named_parameters() if name != "bias")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias, device = self.weight, self.bias, input.device.type
        _check_transforms(input, weight, bias)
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
        if is_exporting():
            # The program depends on no history of this process, and its operators raise in a backward pass.
            inputs, _ = _both_ways(_rows(input), self._recipe, "input", False, None)
            weights, _ = _both_ways(weight, self._recipe, "weight", False, None)
            shape = *input.shape[:-1], weight.shape[0]
            return product(inputs, weights, self._recipe, "input", "weight", bias, dtype, self._emulate, shape)
        handle = self._histories.handle if self._histories is not None and self._is_learning(weight) else None
        if handle is not None and getattr(self, "_is_replica", False):
            raise RuntimeError("Linear: DataParallel's threads would share one history; use DDP, or another recipe")
        records = torch.is_grad_enabled()
        saving = (
            records and input.requires_grad,
            records and weight.requires_grad,
            hasattr(self, "_is_fsdp_managed_module"),
        )
        return _LinearFunction.apply(input, weight, bias, handle, self._recipe, self._emulate, dtype, *saving)

    def extra_repr(self) -> str:
        emulate = "" if self._emulate is None else f", emulate={self._emulate!r}"
        return f"{super().extra_repr()}, recipe={self._recipe!r}{emulate}"
