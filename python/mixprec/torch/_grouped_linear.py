"""A linear layer for each group of rows, as a mixture of experts needs. Each of its three GEMMs is one launch.

In fprop and dgrad the groups cut the rows. In wgrad they cut the summed axis, so the transposed casts of the input and
of `dy` restart their blocks at each group.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._core.arguments import type_name
from ._accumulation import gradient_total
from ._checks import check_dtypes, check_places
from ._dispatch import is_plain_eager
from ._grouped_ops import FUNCTION, add_grouped_product, add_wgrad, cast_rows, grouped_product, multiply
from ._linear import checked_options
from ._linear_ops import PACKED_LENGTH, Packed, cast_operand, pack
from ._passes import gradient_dtype, refuse_second_derivative, wanted_gradients
from ._transforms import autocast_dtype, is_exporting, refuse_transforms


def _cast_weight(
    weight: torch.Tensor, recipe: str, inputs_first: bool, needs_both: bool, is_direct: bool
) -> list[Packed]:
    """The operand of fprop and then, if `needs_both`, that of dgrad."""
    casts = list(map(pack, cast_operand(weight, recipe, "weight", needs_both or inputs_first, None, is_direct)))
    return casts[::-1] if inputs_first else casts


class _GroupedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        offsets: torch.Tensor,
        handle: torch.Tensor | None,
        options: tuple[str, str | None, torch.dtype, bool, bool, bool, bool, bool, bool],
    ) -> torch.Tensor:
        recipe, emulate, dtype, needs_dx, needs_dw, inputs_first, is_sharded, fuses, is_direct = options
        ctx.options = (
            handle,
            recipe,
            emulate,
            needs_dw,
            inputs_first,
            is_sharded,
            fuses,
            x.dtype,
            gradient_dtype(weight),
        )
        inputs = cast_rows(x, offsets, recipe, "input", needs_dw, handle, is_direct)
        # As in Linear, a weight that FSDP has gathered is neither cached nor saved as a cast.
        source = weight.detach() if is_sharded else weight
        weights = _cast_weight(source, recipe, inputs_first, needs_dx and not is_sharded, is_direct)
        for_dgrad = [] if not needs_dx else [weight] if is_sharded else weights[1]
        ctx.save_for_backward(offsets, *(inputs[1] if needs_dw else []), *for_dgrad)
        product = multiply if is_direct else grouped_product
        return product(inputs[0], weights[0], offsets, x.shape[0], recipe, "input", "weight", dtype, emulate)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative(FUNCTION)
        handle, recipe, emulate, needs_dw, inputs_first, is_sharded, fuses, dx_dtype, dw_dtype = ctx.options
        offsets, *saved = ctx.saved_tensors
        wgrad_tensors = needs_dw * PACKED_LENGTH[recipe]
        input_t, weight_t = saved[:wgrad_tensors], saved[wgrad_tensors:]
        is_direct, (wants_dx, wants_dw) = is_plain_eager(dy, offsets, *saved), wanted_gradients(ctx, 2)
        product, rows = multiply if is_direct else grouped_product, dy.shape[0]

        gradients = cast_rows(dy, offsets, recipe, "gradient", wants_dw, handle, is_direct)
        dx = dw = None
        if wants_dx:
            if is_sharded:
                weight_t = _cast_weight(weight_t[0].detach(), recipe, inputs_first, True, is_direct)[1]
            dx = product(gradients[0], weight_t, offsets, rows, recipe, "gradient", "weight", dx_dtype, emulate)
        if wants_dw:
            a, b = (input_t, gradients[1]) if inputs_first else (gradients[1], input_t)
            roles = ("input", "gradient") if inputs_first else ("gradient", "input")
            if fuses and (total := gradient_total(ctx, 1, dw_dtype)) is not None:
                (add_wgrad if is_direct else add_grouped_product)(a, b, offsets, rows, recipe, *roles, total, emulate)
            else:
                dw = product(a, b, offsets, rows, recipe, *roles, dw_dtype, emulate)
        return dx, dw, None, None, None


def _check(
    x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, features_axis: int, emulate: str | None
) -> None:
    tensors = {"input": x, "weight": weight, "offsets": offsets}
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            raise TypeError(
                f"{FUNCTION}: {name} is a DTensor; pass {name}.to_local(), or leave such experts unconverted"
            )
    refuse_transforms(FUNCTION, "leave such experts unconverted", x, weight)
    check_places(FUNCTION, x, weight=weight, offsets=offsets)
    check_dtypes(FUNCTION, input=x, weight=weight)
    if x.ndim != 2 or weight.ndim != 3 or x.shape[1] != weight.shape[features_axis]:
        raise ValueError(
            f"{FUNCTION}: input has shape {tuple(x.shape)} and weight has shape {tuple(weight.shape)}; pass (M, K) "
            "and (G, N, K)"
        )
    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{FUNCTION}: offsets has dtype {offsets.dtype}; pass int32 or int64")
    if offsets.shape != weight.shape[:1]:
        raise ValueError(
            f"{FUNCTION}: offsets has shape {tuple(offsets.shape)} but weight has {weight.shape[0]} matrices; pass "
            "each group's end row, with no leading 0"
        )
    if emulate is not None and x.is_cuda:
        raise ValueError(
            f"{FUNCTION}: emulate={emulate!r} runs on the CPU, but input is on {x.device}; move it to the CPU, or "
            "leave emulate out"
        )


def project(
    x: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor,
    recipe: str,
    emulate: str | None,
    handle: torch.Tensor | None = None,
    inputs_first: bool = False,
    is_sharded: bool = False,
    fuses: bool = False,
) -> torch.Tensor:
    """`grouped_linear` for a layer. It may have a `LayerState`, and with `inputs_first` a weight of shape (G, K, N).

    If it `fuses`, wgrad adds to the weight's ``.grad`` where that is safe.
    """
    _check(x, weight, offsets, 1 if inputs_first else 2, emulate)
    dtype, is_direct = autocast_dtype(x) or x.dtype, is_plain_eager(x, weight, offsets)
    if not is_direct and is_exporting():  # As in Linear, a backward pass through the program raises.
        (rows,) = cast_rows(x, offsets, recipe, "input", False, None, False)
        weights = _cast_weight(weight, recipe, inputs_first, False, False)
        return grouped_product(rows, weights[0], offsets, x.shape[0], recipe, "input", "weight", dtype, emulate)
    records = torch.is_grad_enabled()
    needs_dx, needs_dw = records and x.requires_grad, records and weight.requires_grad
    options = recipe, emulate, dtype, needs_dx, needs_dw, inputs_first, is_sharded, fuses, is_direct
    return _GroupedLinearFunction.apply(x, weight, offsets, handle, options)


@torch.compiler.assume_constant_result  # Dynamo cannot trace the checks, which are in the extension.
def _checked_options(recipe: object, emulate: object) -> tuple[str, str | None]:
    return checked_options(FUNCTION, recipe, emulate)


def _listed_offsets(offsets: Sequence[int], x: torch.Tensor) -> torch.Tensor:
    """A list is checked here, since it could not be once it is on a GPU."""
    for group, (begin, end) in enumerate(itertools.pairwise([0, *offsets])):
        if isinstance(end, bool) or not hasattr(type(end), "__index__"):
            raise TypeError(f"{FUNCTION}: offsets holds a {type_name(end)}; pass integers")
        if x.ndim == 2 and not begin <= end <= x.shape[0]:
            raise ValueError(
                f"{FUNCTION}: offsets[{group}] is {end}, outside {begin} to {x.shape[0]}; pass each group's end row, "
                "which is the cumulative sum of the groups' lengths"
            )
    return torch.tensor([operator.index(end) for end in offsets], dtype=torch.int64, device=x.device)


def grouped_linear(
    input: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor | Sequence[int],
    *,
    recipe: str = "blockwise",
    emulate: str | None = None,
) -> torch.Tensor:
    """Multiply each run of `input`'s rows by its own weight, as a mixture of experts does, with both gradients.

    Rows ``offsets[g - 1]:offsets[g]`` of the result are ``input[rows] @ weight[g].T``, computed as by `Linear`. A group
    with no rows gets a gradient of zeros. Rows past the last offset give zeros, and get a gradient of zeros.

    Args:
        input: Of shape (M, K), with each group's rows together.
        weight: Of shape (G, N, K).
        offsets: Each group's end row, as int32 or int64 on `input`'s device. A GPU reads it with no wait, and clamps
            each offset to lie between the one before it and M. A list is checked, and then copied to the device.
        recipe: As for `Linear`, except ``"delayed"``, whose histories need a layer. A scale for a whole tensor covers
            all the groups. ``"nvfp4"`` draws its noise from `mixprec.default_generator`.
        emulate: As for `Linear`.
    """
    recipe, emulate = _checked_options(recipe, emulate)
    if recipe == "delayed":
        raise ValueError(f"{FUNCTION}: recipe is 'delayed', but a function keeps no amax history; pass 'current'")
    if isinstance(input, torch.Tensor) and isinstance(offsets, list | tuple):
        offsets = _listed_offsets(offsets, input)
    for name, tensor in {"input": input, "weight": weight, "offsets": offsets}.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{FUNCTION}: {name} has type {type_name(tensor)}; pass a torch.Tensor")
    fits = weight.ndim == 3 and weight.shape[2:] == input.shape[1:]
    if fits and not weight.is_contiguous() and weight.mT.is_contiguous():  # That spares a copy.
        return project(input, weight.mT, offsets, recipe, emulate, inputs_first=True)
    return project(input, weight, offsets, recipe, emulate)
