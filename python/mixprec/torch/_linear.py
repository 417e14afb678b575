"""A linear layer whose three GEMMs run on mixprec's kernels.

They are fprop, ``y = x @ w.T``; dgrad, ``dx = dy @ w``; and wgrad, ``dw = dy.T @ x``. fp8 tensor cores take both
operands with K contiguous, so dgrad needs a transposed cast of the weight, and wgrad of the input and of `dy`.
"""

import math
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor

from .._core.arguments import choice
from .._core.device import require_gpu
from .._core.random import Generator
from .._native import linear_backward, linear_forward
from .._ops.tensor_core_models import named_model
from ._checks import DTYPES, check_dtypes, check_features, check_places
from ._dispatch import is_plain_eager
from ._histories import Histories
from ._linear_ops import PACKED_LENGTH, cast_operand, column_sums, find_code, fused_options, gemm, pack, unpack
from ._noise import Noise, seed_of_new
from ._recipes import NATIVE_FP8, RECIPES
from ._tensor_parallel import run_on_shards
from ._transforms import autocast_dtype, is_exporting, refuse_transforms
from ._weight_cache import is_caching

# With fewer products than this, computing an unwanted gradient is no slower than asking whether it is wanted.
_FEW_PRODUCTS = 2**18


def checked_options(function: str, recipe: object, emulate: object) -> tuple[str, str | None]:
    recipe = choice(function, "recipe", recipe, {name: name for name in RECIPES})
    emulate = None if emulate is None else named_model(function, emulate)
    if emulate == "v100" and recipe not in NATIVE_FP8:
        raise ValueError(f"{function}: emulate is 'v100', which has no bf16; pass a later GPU")
    return recipe, emulate


def _gradient_dtype(tensor: torch.Tensor) -> torch.dtype:
    """A leaf may ask for gradients of another dtype with `grad_dtype`, which torch.compile cannot read."""
    asked = None if torch.compiler.is_compiling() or not tensor.is_leaf else tensor.grad_dtype
    return asked if asked in DTYPES else tensor.dtype


def _as_dtype(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _output_shape(x: torch.Tensor, weight: torch.Tensor) -> tuple[int, ...] | None:
    """None stands for a matrix, which is what a GEMM gives anyway."""
    return None if x.ndim == 2 else (*x.shape[:-1], weight.shape[0])


def _wanted_gradients(ctx: Any) -> list[bool]:
    """Whether this backward pass uses dx, dw and dbias. ``autograd.grad`` and ``inputs=`` may ask for only some."""
    needed = ctx.needs_input_grad
    if torch.compiler.is_compiling():
        return list(needed[:3])
    edges = ctx.next_functions
    return [needed[i] and _will_run(edges[i][0]) for i in range(3)]


def _will_run(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # PyTorch raises for a leaf whose gradient autograd.grad returns.
        return True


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
        options: tuple[str, str | None, torch.dtype, bool, bool, bool, bool],
    ) -> torch.Tensor:
        recipe, emulate, dtype, needs_dx, needs_dw, is_sharded, is_direct = options
        # A whole pass is one call, unless a cast needs a history, the cache, or to be repeated in the backward pass.
        can_fuse = recipe in NATIVE_FP8 and handle is None and not is_sharded
        dtypes = x.dtype, _gradient_dtype(weight), None if bias is None else _gradient_dtype(bias)
        is_tiny = is_direct and x.numel() * weight.shape[0] < _FEW_PRODUCTS
        ctx.options = handle, recipe, emulate, is_sharded, can_fuse, needs_dw, is_tiny, dtypes
        if is_direct and can_fuse and not is_caching(weight):
            y, *saved = linear_forward(
                fused_options(recipe, emulate), x, weight, bias, find_code(dtype), needs_dx, needs_dw
            )
            ctx.save_for_backward(*saved)
            return y

        inputs = cast_operand(_rows(x), recipe, "input", needs_dw, handle, is_direct)
        # FSDP frees a gathered weight until the backward pass, and a saved or cached cast would keep a copy of it.
        # So dgrad casts it again, and it is detached here, since only a Parameter is cached.
        source = weight.detach() if is_sharded else weight
        weights = cast_operand(source, recipe, "weight", needs_dx and not is_sharded, None, is_direct)
        # Operands are saved packed, since a mode may be on for only the backward pass or a checkpoint's recomputation.
        for_wgrad = pack(inputs[1]) if needs_dw else []
        for_dgrad = [] if not needs_dx else [weight] if is_sharded else pack(weights[1])
        ctx.save_for_backward(*for_wgrad, *for_dgrad)
        return gemm(inputs[0], weights[0], recipe, "input", "weight", bias, dtype, emulate, _output_shape(x, weight))

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Linear: create_graph=True needs a second derivative; leave such layers unconverted")
        handle, recipe, emulate, is_sharded, can_fuse, needs_dw, is_tiny, dtypes = ctx.options
        dx_dtype, dw_dtype, dbias_dtype = dtypes
        saved = ctx.saved_tensors
        is_direct = is_plain_eager(dy) and ((can_fuse and _are_plain_casts(saved)) or is_plain_eager(*saved))
        is_fused = is_direct and can_fuse
        wants_dx, wants_dw, wants_dbias = ctx.needs_input_grad[:3] if is_fused and is_tiny else _wanted_gradients(ctx)
        if is_fused:
            dx_code, dw_code = find_code(dx_dtype) if wants_dx else None, find_code(dw_dtype) if wants_dw else None
            dx, dw, sums = linear_backward(fused_options(recipe, emulate), dy, saved, dx_code, dw_code, wants_dbias)
            return dx, dw, _as_dtype(sums, dbias_dtype) if wants_dbias else None, None, None

        wgrad_tensors = needs_dw * PACKED_LENGTH[recipe]
        rows, for_wgrad, for_dgrad = _rows(dy), list(saved[:wgrad_tensors]), list(saved[wgrad_tensors:])
        dx = dw = None
        if wants_dx or wants_dw:
            gradients = cast_operand(rows, recipe, "gradient", wants_dw, handle, is_direct)
        if wants_dx:
            if is_sharded:
                weight_t = cast_operand(for_dgrad[0].detach(), recipe, "weight", True, None, is_direct)[1]
            else:
                weight_t = unpack(for_dgrad, recipe, "weight") if is_direct else for_dgrad
            shape = None if rows is dy else (*dy.shape[:-1], for_dgrad[0].shape[1 if is_sharded else 0])
            dx = gemm(gradients[0], weight_t, recipe, "gradient", "weight", None, dx_dtype, emulate, shape)
        if wants_dw:
            input_t = unpack(for_wgrad, recipe, "input") if is_direct else for_wgrad
            dw = gemm(gradients[1], input_t, recipe, "gradient", "input", None, dw_dtype, emulate)
        return dx, dw, _as_dtype(column_sums(rows), dbias_dtype) if wants_dbias else None, None, None


# In plain eager mode, this skips the Python that Function.apply runs for torch.func.
_apply_directly = super(torch.autograd.Function, _LinearFunction).apply


class Linear(torch.nn.Linear):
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

    # A pickled layer may lack this attribute. With an annotation here, torch.jit.script would fail obscurely.
    _noise = cast("Noise | None", None)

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

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._forward(input, self.weight, self.bias)

    def _forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        is_direct = is_plain_eager(input, weight, bias)
        if not is_direct and any(isinstance(tensor, DTensor) for tensor in (input, weight, bias)):
            return run_on_shards(self._forward, input, weight, bias)
        if not (is_direct and _is_usual(input, weight, bias) and self._emulate is None):
            self._check(input, weight, bias)
        dtype = autocast_dtype(input) or input.dtype
        if not is_direct and is_exporting():
            # An exported program must not depend on this process's histories. A backward pass through it raises.
            (x,) = cast_operand(_rows(input), self._recipe, "input", False, None, False)
            (w,) = cast_operand(weight, self._recipe, "weight", False, None, False)
            return gemm(x, w, self._recipe, "input", "weight", bias, dtype, self._emulate, _output_shape(input, weight))
        handle = self._histories.handle if self._histories is not None and self._is_learning(weight) else None
        if handle is not None and getattr(self, "_is_replica", False):
            raise RuntimeError("Linear: DataParallel's threads would share one history; use DDP, or another recipe")
        records = torch.is_grad_enabled()
        if records and self._noise is not None:
            handle = self._noise.handle
        needs_dx, needs_dw = records and input.requires_grad, records and weight.requires_grad
        is_sharded = "_is_fsdp_managed_module" in self.__dict__
        options = self._recipe, self._emulate, dtype, needs_dx, needs_dw, is_sharded, is_direct
        return (_apply_directly if is_direct else _LinearFunction.apply)(input, weight, bias, handle, options)

    def extra_repr(self) -> str:
        emulate = "" if self._emulate is None else f", emulate={self._emulate!r}"
        return f"{super().extra_repr()}, recipe={self._recipe!r}{emulate}"
