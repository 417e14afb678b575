"""What matmul and grouped_matmul share: the options, the types, and the choice of back end."""

from ..._core.arguments import flag
from ..._core.arrays import Array, Shape, View, view_of
from ..._core.autocast import autocast_type
from ..._core.call import Call
from ..._core.device import CPU
from ..._core.formats import BF16, FP8, FP16, FP32, FP64, HALVES, TF32, WIDE, DType, named_type, stored_type
from . import blas, tensor_cores
from .accumulation import Accumulation, fp8_promotion, is_auto, k_per_split
from .models import named_model
from .operands import Operand, natural_output, product_type, with_row_axis
from .task import Options, Task


def bias_of(call: Call, shapes: list[Shape]) -> Operand | None:
    """As matrices of one row."""
    view = call.inputs.get("bias")
    if view is None:
        return None
    if view.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{call.function}: bias has shape {view.shape}; pass one for each column, in shape {wanted}")
    return Operand("bias", with_row_axis(view), stored_type(call.function, "bias", view))


def compute_product(
    call: Call,
    a: Operand,
    b: Operand,
    bias: Operand | None,
    ends: View | None,
    stack: Shape,
    shape: Shape,
    options: Options,
) -> Array:
    """`stack` is the result's shape as a stack of matrices, and `shape` as the caller gets it."""
    function, out = call.function, options.out
    model = _emulated_model(call, options.emulate)
    on_tensor_cores = model is not None or call.device != CPU
    rounded = None if options.compute is None else named_type(function, "compute", options.compute, (TF32, *HALVES))
    ambient = autocast_type(function)
    if rounded is None and not (a.type in FP8 and b.type in FP8):
        rounded = ambient
    common = product_type(function, a, b, rounded, on_tensor_cores)
    if model == "v100" and common in (BF16, TF32):
        raise ValueError(
            f"{function}: emulate is 'v100', which has no {common.name}; pass compute='fp16' or a later GPU"
        )
    accumulation = _accumulation(call, a, b, common, options)
    accumulate = flag(function, "accumulate", options.accumulate)
    if accumulate and out is None:
        raise ValueError(f"{function}: accumulate is True but there is no out; pass the array to add to as out")
    allowed = (FP64, *WIDE) if common is FP64 else WIDE
    if bias is not None:
        _check_wide(function, "bias", bias.type, allowed)
    if call.device != CPU:
        tensor_cores.check_size(function, stack, a.data.shape[-1])
    target_type = _output_type(function, options, allowed) or ambient or natural_output(a, b, rounded)
    target_type = FP32 if target_type is TF32 else target_type
    target = call.output(out, shape, target_type.dtype)

    matrices = target.reshaped(stack)
    assert matrices is not None  # Only axes of length 1 were added.
    if target.layout.size:
        if ends is not None and not ends.layout.size:
            ends = bias = None
        if not b.data.layout.size:  # Nothing to sum: one product of zeros does as well.
            a = Operand("a", call.zeros((*stack[:-1], 1), FP16.dtype), FP16)
            b = Operand("b", call.zeros((stack[-1], 1), FP16.dtype), FP16)
            common, accumulation = FP64 if common is FP64 else FP16, Accumulation()
        a, b, bias, ends = a.fetched(call), b.fetched(call), bias and bias.fetched(call), ends and call.read(ends)
        task = Task(a, b, common, accumulation, bias, accumulate, ends, Operand("out", matrices, target_type))
        if on_tensor_cores:
            tensor_cores.multiply(call, task, model)
        else:
            blas.multiply(call, task)
    return call.finish(target, target, out)


def _emulated_model(call: Call, emulate: object) -> str | None:
    if emulate is None:
        return None
    model = named_model(call.function, emulate)
    if call.device != CPU:
        raise ValueError(
            f"{call.function}: emulate={emulate!r} runs on the CPU; leave it out, or pass host arrays and no device"
        )
    return model


def _accumulation(call: Call, a: Operand, b: Operand, common: DType | None, options: Options) -> Accumulation:
    depth, emulated = k_per_split(call.function, a.data.shape[-1], options.split_k), options.emulate is not None
    if common is None and (emulated or call.device != CPU):
        return Accumulation(*fp8_promotion(call.function, a, b, options.promote_every, emulated), depth)
    if not is_auto(options.promote_every):
        why = "it applies only to fp8 by fp8" if common else "BLAS has no such step without emulate='h100'"
        raise ValueError(f"{call.function}: promote_every is {options.promote_every!r}, but {why}; leave it out")
    return Accumulation(k_per_split=depth)


def _check_wide(function: str, name: str, found: DType, allowed: tuple[DType, ...]) -> DType:
    if found not in allowed:
        raise TypeError(f"{function}: {name} has dtype {found.dtype}; pass an array of float32, bfloat16 or float16")
    return found


def _output_type(function: str, options: Options, allowed: tuple[DType, ...]) -> DType | None:
    if options.out_dtype is not None:
        return named_type(function, "out_dtype", options.out_dtype, allowed)
    if options.out is None:
        return None
    return _check_wide(function, "out", stored_type(function, "out", view_of(function, "out", options.out)), allowed)
