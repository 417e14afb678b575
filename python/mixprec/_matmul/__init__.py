"""Matrix products: the arguments, the shapes, and the choice of back end."""

import numpy as np

from .._arguments import choice
from .._arrays import Array, Shape, View, view_of
from .._call import Call
from .._cuda import CPU
from .._formats import FP64, HALVES, TF32, WIDE, FormatLike, Type, named_type, stored_type
from .._quantized import Quantized
from . import blas, tensor_cores
from .operands import natural_output, operand_of, product_type
from .tensor_cores import CHAINED, GPUS, Accumulation


def matmul(
    a: Array | Quantized,
    b: Array | Quantized,
    *,
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
    compute: FormatLike | None = None,
    promote_every: int | str | None = "auto",
    emulate: str | None = None,
    device: str | None = None,
) -> Array:
    """``a @ b`` with NumPy's shape rules, summed in float32 and rounded once.

    The usual call is ``matmul(quantize(x, block=(1, 128)), quantize(w, block=(128, 128)).T)``. On a GPU
    it runs on tensor cores. On the CPU the operands are decoded and multiplied by NumPy's BLAS, unless
    `emulate` asks for a GPU's exact bits.

    Args:
        a: A 16-bit or fp8 array, or a Quantized. float32 and float64 need `compute` on tensor cores.
        b: Likewise. An fp8 operand beside a 16-bit one is dequantised to that type.
        out: Where to write. It may be any view that overlaps neither operand.
        out_dtype: ``"fp32"``, ``"bf16"`` or ``"fp16"``. By default `out`'s, else the operands', and bf16
            if both are fp8.
        compute: ``"tf32"``, ``"bf16"`` or ``"fp16"``: round the operands to this first.
        promote_every: How many fp8 products the tensor core adds before the sum moves to a float32
            total. ``"auto"`` is 128, and None leaves all of K to the tensor core, which is less accurate.
        emulate: ``"v100"``, ``"a100"``, ``"ada"``, ``"h100"`` or ``"b200"``, for host arrays.
        device: ``"cuda"`` sends host arrays through the GPU.
    """
    inputs: dict[str, View] = {}
    (left, a_shape), (right, b_shape) = operand_of("a", a, inputs), operand_of("b", b, inputs)
    call = Call("matmul", inputs, device)
    stack, shape = _result_shapes(a_shape, b_shape)
    gpu = None if emulate is None else choice("matmul", "emulate", emulate, GPUS)
    if gpu is not None and call.device != CPU:
        raise ValueError(
            f"matmul: emulate={emulate!r} runs on the CPU; leave it out, or pass host arrays and no device"
        )
    on_tensor_cores = gpu is not None or call.device != CPU

    rounded = None if compute is None else named_type("matmul", "compute", compute, (TF32, *HALVES))
    common = product_type(left, right, rounded, on_tensor_cores)
    accumulation = Accumulation(CHAINED)
    if common is None and on_tensor_cores:
        accumulation = tensor_cores.accumulation_for(left, right, promote_every, gpu is not None)
    elif not tensor_cores.is_auto(promote_every):
        why = "it applies only to fp8 by fp8" if common else "BLAS has no such step without emulate='h100'"
        raise ValueError(f"matmul: promote_every is {promote_every!r}, but {why}; leave it out")
    if gpu is not None:
        tensor_cores.check_emulated(gpu, common)
    elif on_tensor_cores:
        tensor_cores.check_gpu(call.device, left, right, common, accumulation)
    target_type = _output_type(out, out_dtype, common is FP64) or natural_output(left, right, rounded)
    target = call.output(out, shape, target_type.dtype)

    matrices = target.reshaped(stack)
    assert matrices is not None  # Only axes of length 1 were added.
    if a_shape[-1] == 0:
        call.deliver(call.zeros(stack, target.dtype), matrices)
    elif target.layout.size:
        left, right = left.fetched(call), right.fetched(call)
        if common not in (None, FP64):
            left, right = left.as_type(call, common), right.as_type(call, common)
        if on_tensor_cores:
            tensor_cores.multiply(call, left, right, matrices, target_type, accumulation, gpu)
        else:
            blas.multiply(call, left, right, matrices, target_type)
    return call.finish(target, target, out)


def _result_shapes(a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """As a stack of matrices, and as the caller gets it: without the axis of an operand that is a vector."""
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(
            f"matmul: a has shape {a} and b has shape {b}; b needs {a[-1]} rows, so pass a weight of shape "
            "(outputs, inputs) as w.T"
        )
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
    except ValueError:
        raise ValueError(
            f"matmul: a has shape {a} and b has shape {b}; make each leading axis equal in both, or 1 in one"
        ) from None
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    return (*batch, *(rows or (1,)), *(columns or (1,))), (*batch, *rows, *columns)


def _output_type(out: Array | None, out_dtype: FormatLike | None, in_float64: bool) -> Type | None:
    allowed = (FP64, *WIDE) if in_float64 else WIDE
    if out_dtype is not None:
        return named_type("matmul", "out_dtype", out_dtype, allowed)
    if out is None:
        return None
    found = stored_type("matmul", "out", view_of("matmul", "out", out))
    if found not in allowed:
        raise TypeError(f"matmul: out has dtype {found.dtype}; pass an array of float32, bfloat16 or float16")
    return found
