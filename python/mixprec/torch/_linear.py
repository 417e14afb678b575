"""A linear layer whose three GEMMs run on mixprec's kernels.

They are fprop, ``y = x @ w.T``; dgrad, ``dx = dy @ w``; and wgrad, ``dw = dy.T @ x``. fp8 tensor cores take both
operands with K contiguous, so dgrad needs a transposed cast of the weight, and wgrad of the input and of `dy`.
"""

from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor

from .._core.arguments import choice
from .._core.device import require_gpu
from .._core.random import Generator
from .._ops.tensor_core_models import named_model
from ._accumulation import weight_gradient_target
from ._checks import DTYPES, check_dtypes, check_features, check_places
from ._dispatch import is_plain_eager, is_under_dynamo
from ._histories import Histories
from ._linear_ops import (
    cast_operand,
    gemm,
)
from ._linear_passes import backward_pass, forward_pass, settings_of
from ._noise import Noise, seed_of_new
from ._passes import as_rows, gradient_dtype, output_shape, refuse_second_derivative, wanted_gradients
from ._recipes import NATIVE_FP8, RECIPES
from ._sharing import SharedInput, shared_input
from ._tensor_parallel import run_on_shards
from ._transforms import autocast_dtype, is_exporting, refuse_transforms

# With fewer products than this, computing an unwanted gradient is no slower than asking whether it is wanted.
_FEW_PRODUCTS = 2**18


def checked_options(function: str, recipe: object, emulate: object) -> tuple[str, str | None]:
    recipe = choice(function, "recipe", recipe, {name: name for name in RECIPES})
    emulate = None if emulate is None else named_model(function, emulate)
    if emulate == "v100" and recipe not in NATIVE_FP8:
        raise ValueError(f"{function}: emulate is 'v100', which has no bf16; pass a later GPU")
    return recipe, emulate


def _as_dtype(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _is_usual(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """A quick test, for dense tensors, that none of a layer's checks would raise."""
    device, dtype = x.get_device(), weight.dtype
    if device != weight.get_device() or (bias is not None and (bias.get_device(), bias.dtype) != (device, dtype)):
        return False
    if device >= 0:
        require_gpu("Linear", "input", device)
    return dtype in DTYPES and x.dtype in DTYPES and x.ndim > 0 and weight.ndim == 2 and x.shape[-1] == weight.shape[1]


def _are_plain_casts(saved: tuple[torch.Tensor, ...]) -> bool:
    """A quick test that no saved-tensor hook gave back a subclass or a lazy negation for the codes or scales."""
    return set(map(type, saved)) == {torch.Tensor} and not any(map(torch.Tensor.is_neg, saved))


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        handle: torch.Tensor | None,
        options: tuple[str, str | None, torch.dtype, bool, bool, bool, bool, bool, bool, SharedInput | None],
    ) -> torch.Tensor:
        recipe, emulate, dtype, needs_dx, needs_dw, is_sharded, is_turned, is_direct, fuses, shared = options
        settings = settings_of(recipe, emulate, handle, is_sharded, is_turned)
        dtypes = x.dtype, gradient_dtype(weight), None if bias is None else gradient_dtype(bias)
        is_tiny = is_direct and shared is None and x.numel() * weight.shape[0] < _FEW_PRODUCTS
        ctx.options = settings, is_tiny, dtypes, fuses, None if shared is None else shared.sums
        # A delayed layer takes its scale from a history of its own, so it shares no cast.
        has_history = recipe == "delayed" and handle is not None
        casts = None if shared is None or has_history else shared.casts(recipe, needs_dw, is_direct)
        y, saved = forward_pass(x, casts, weight, bias, settings, dtype, (needs_dx, needs_dw), is_direct)
        ctx.save_for_backward(*saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        settings, is_tiny, (dx_dtype, dw_dtype, dbias_dtype), fuses, sums = ctx.options
        saved, suits_one_call = ctx.saved_tensors, settings.suits_one_call
        is_direct = is_plain_eager(dy) and ((suits_one_call and _are_plain_casts(saved)) or is_plain_eager(*saved))
        asks = not (is_direct and suits_one_call and is_tiny)
        wants_dx, wants_dw, wants_dbias = wanted_gradients(ctx, 3) if asks else ctx.needs_input_grad[:3]
        dx_target, dw_target = dx_dtype if wants_dx else None, dw_dtype if wants_dw else None
        joins_sum = wants_dx and sums is not None and not is_under_dynamo()
        if joins_sum:
            dx_target = sums.get(torch._C._current_graph_task_id(), dx_dtype)
        if fuses and wants_dw:
            dw_target = weight_gradient_target(ctx, 1, dw_dtype)
        dx, dw, dbias = backward_pass(dy, None, saved, settings, dx_target, dw_target, wants_dbias, is_direct)
        if joins_sum and dx is not None:  # This layer starts the sum, which the shared input's node hands on.
            sums[torch._C._current_graph_task_id()], dx = dx, None
        return dx, dw, None if dbias is None else _as_dtype(dbias, dbias_dtype), None, None


# In plain eager mode, this skips the Python that Function.apply runs for torch.func.
_apply_directly = super(torch.autograd.Function, _LinearFunction).apply


class RecipeLayer(torch.nn.Module):
    """The recipe, its state and the passes of a layer that has a `weight` and a `bias`."""

    _has_inputs_first = False  # Whether the weight's shape is (inputs, outputs).
    # A pickled layer may lack these attributes. With an annotation here, torch.jit.script would fail obscurely.
    _noise = cast("Noise | None", None)
    _fuses = False

    @property
    def recipe(self) -> str:
        return self._recipe

    @property
    def emulate(self) -> str | None:
        return self._emulate

    def _configure(self, recipe: str, emulate: str | None, seed: int = 0) -> None:
        if recipe != self.__dict__.get("_recipe"):
            self._histories = Histories() if recipe == "delayed" else None
            self._noise = Noise(Generator(seed)) if recipe == "nvfp4" else None
        self._recipe, self._emulate = recipe, emulate

    def _scaling_state(self) -> dict[str, Any]:
        """The objects that `scaling_state_dict` saves, by name."""
        if self._noise is not None:
            return {"generator": self._noise.generator}
        return {} if self._histories is None else self._histories.scalings

    def _is_sharded(self) -> bool:
        return "_is_fsdp_managed_module" in self.__dict__

    def _is_learning(self, weight: torch.Tensor) -> bool:
        """Whether the weight is being trained.

        A computed weight, such as a pruned one, does not require grad in the first pass of reentrant checkpointing,
        so the parameters that it is computed from are asked.
        """
        if weight.requires_grad or isinstance(weight, torch.nn.Parameter):
            return bool(self.training and weight.requires_grad)
        return self.training and any(p.requires_grad for name, p in self.named_parameters() if name != "bias")

    def _check(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        refuse_transforms("Linear", "leave such layers unconverted", input, weight, bias)
        check_places("Linear", input, weight=weight, bias=bias)
        check_features("Linear", input, weight)
        check_dtypes("Linear", input=input, weight=weight, bias=bias)
        if self._emulate is not None and input.is_cuda:
            raise ValueError(
                f"Linear: emulate={self._emulate!r} runs on the CPU, but the layer is on {input.device}; move it to "
                f"the CPU, or take emulate off with convert(model, {self._recipe!r})"
            )

    def _turned(self, weight: torch.Tensor) -> torch.Tensor:
        """The weight as (outputs, inputs), or such a matrix as the layer stores it."""
        return weight.mT if self._has_inputs_first else weight

    def _forward_by_matrix(self, input: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self._forward(input, self._turned(matrix), bias)

    def _forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        is_direct = is_plain_eager(input, weight, bias)
        if not is_direct and any(isinstance(tensor, DTensor) for tensor in (input, weight, bias)):
            return run_on_shards(self._forward_by_matrix, input, self._turned(weight), bias)
        is_turned = self._has_inputs_first
        matrix = weight.mT if is_turned else weight
        if not (is_direct and _is_usual(input, matrix, bias) and self._emulate is None):
            self._check(input, matrix, bias)
        dtype = autocast_dtype(input) or input.dtype
        if not is_direct and is_exporting():
            # An exported program must not depend on this process's histories. A backward pass through it raises.
            (x,) = cast_operand(as_rows(input), self._recipe, "input", False, None, False)
            (w,) = cast_operand(matrix, self._recipe, "weight", False, None, False)
            return gemm(x, w, self._recipe, "input", "weight", bias, dtype, self._emulate, output_shape(input, matrix))
        handle = self._histories.handle if self._histories is not None and self._is_learning(weight) else None
        if handle is not None and getattr(self, "_is_replica", False):
            raise RuntimeError("Linear: DataParallel's threads would share one history; use DDP, or another recipe")
        records = torch.is_grad_enabled()
        if records and self._noise is not None:
            handle = self._noise.handle
        needs_dx, needs_dw = records and input.requires_grad, records and weight.requires_grad
        is_sharded, fuses = self._is_sharded(), self._fuses
        shared = shared_input(self, input) if fuses and (is_direct or not is_under_dynamo()) else None
        if shared is not None:
            input = shared.fork
        options = (
            self._recipe,
            self._emulate,
            dtype,
            needs_dx,
            needs_dw,
            is_sharded,
            is_turned,
            is_direct,
            fuses,
            shared,
        )
        return (_apply_directly if is_direct else _LinearFunction.apply)(input, weight, bias, handle, options)

    def _options_repr(self) -> str:
        return f"recipe={self._recipe!r}" + ("" if self._emulate is None else f", emulate={self._emulate!r}")


class Linear(RecipeLayer, torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters and ``state_dict``, computed in bf16, fp8 or fp4. Any size works.

    The output has the input's dtype, or autocast's. Gradients come out of float32 accumulators and are rounded once, to
    the dtype of what they belong to. The input is saved for backward in the recipe's format. Parameters may be
    DTensors, as tensor parallelism makes them.

    Args:
        recipe: ``"blockwise"``: e4m3, with 1x128 blocks for activations and gradients and 128x128 for weights.
            ``"current"`` and ``"delayed"``: one scale a tensor, with e4m3 forward and e5m2 for gradients.
            ``"delayed"`` takes the input's and the gradient's from earlier steps. ``"rowwise"``: e4m3, with one scale
            for each line along a GEMM's summed axis. ``"mxfp8"``: e4m3, with a power of two for each 32 values.
            ``"nvfp4"``: e2m1, with stochastic gradients and a Hadamard transform for wgrad. Those two have the rounding
            of Blackwell's recipes but multiply in bf16, so they are slower than the last choice, ``"bf16"``.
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
        self._configure(*options, seed_of_new(self.weight) if options[0] == "nvfp4" else 0)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._forward(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._options_repr()}"
