"""Matrix products: the public functions, and their shapes."""

import numpy as np

from ..._core.arrays import Array, Shape
from ..._core.call import Call
from ..._core.formats import FormatLike
from ..._core.repeats import repeatable
from ..quantized import Quantized
from .groups import check_offsets, offsets_of
from .operands import operand_of, views_of
from .product import bias_of, compute_product
from .task import Options

__all__ = ["grouped_matmul", "matmul"]


@repeatable
def matmul(
    a: Array | Quantized,
    b: Array | Quantized,
    *,
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
    bias: Array | None = None,
    accumulate: bool = False,
    compute: FormatLike | None = None,
    promote_every: int | str | None = "auto",
    split_k: int = 1,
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
        out: Where to write. It may be any view that overlaps no other argument.
        out_dtype: ``"fp32"``, ``"bf16"`` or ``"fp16"``. By default `out`'s, else `autocast`'s, else the
            operands', and bf16 if both are fp8.
        bias: A float32 or 16-bit vector with an element for each column, added before the rounding.
        accumulate: Also add what `out` holds, before the rounding.
        compute: ``"tf32"``, ``"bf16"`` or ``"fp16"``: round the operands to this first. By default, `autocast`'s.
        promote_every: How many fp8 products the tensor core adds before the sum moves to a float32
            total. ``"auto"`` is 128, and None leaves all of K to the tensor core, which is less accurate.
        split_k: Sum K in up to this many parts, which are then added in order. It fills a GPU when the
            output is small and K is long. The bits change with it, but never from run to run.
        emulate: ``"v100"``, ``"a100"``, ``"ada"``, ``"h100"`` or ``"b200"``, for host arrays. ``"auto"`` is
            the model of this machine's current GPU, and raises if there is no GPU or no model of it.
        device: ``"cuda"`` sends host arrays through the GPU.
    """
    inputs, blocks = views_of("matmul", a, b, bias)
    call = Call("matmul", inputs, device)
    options = Options(out, out_dtype, accumulate, compute, promote_every, split_k, emulate)
    (left, a_shape), (right, b_shape) = operand_of(call, "a", blocks[0]), operand_of(call, "b", blocks[1])
    _check_depth("matmul", a_shape, b_shape)
    stack, shape = _result_shapes(a_shape, b_shape)
    return compute_product(call, left, right, bias_of(call, [stack[-1:]]), None, stack, shape, options)


@repeatable
def grouped_matmul(
    a: Array | Quantized,
    b: Array | Quantized,
    offsets: Array,
    *,
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
    bias: Array | None = None,
    accumulate: bool = False,
    compute: FormatLike | None = None,
    promote_every: int | str | None = "auto",
    split_k: int = 1,
    emulate: str | None = None,
    device: str | None = None,
) -> Array:
    """Multiply each run of `a`'s rows by its own matrix, as a mixture of experts does, in one launch.

    Rows ``offsets[g - 1]:offsets[g]`` of the result are those of ``matmul(a, b[g])``, and on tensor cores
    have the same bits. Rows past the last offset are zero and get no bias. The options are `matmul`'s.

    Args:
        a: Of shape (M, K).
        b: Of shape (G, K, N). Weights of shape (G, N, K) go in as ``w.mT``.
        offsets: Each group's end row: G integers that never fall, as a list or an int32 or int64 array.
            An array on a GPU is read there, with no wait, and each offset is clamped to lie between
            the one before it and M.
        bias: Of shape (N,), or (G, N) for one in each group.
    """
    function = "grouped_matmul"
    inputs, blocks = views_of(function, a, b, bias)
    ends = offsets_of(offsets, inputs)
    call = Call(function, inputs, device)
    options = Options(out, out_dtype, accumulate, compute, promote_every, split_k, emulate)
    (left, a_shape), (right, b_shape) = operand_of(call, "a", blocks[0]), operand_of(call, "b", blocks[1])
    if (len(a_shape), len(b_shape)) != (2, 3):
        raise ValueError(f"{function}: a has shape {a_shape} and b has shape {b_shape}; pass (M, K) and (G, K, N)")
    _check_depth(function, a_shape, b_shape)
    (rows, _), (groups, _, columns) = a_shape, b_shape
    check_offsets(ends, groups, rows)
    biases, shape = bias_of(call, [(columns,), (groups, columns)]), (rows, columns)
    return compute_product(call, left, right, biases, ends, shape, shape, options)


def _check_depth(function: str, a: Shape, b: Shape) -> None:
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(
            f"{function}: a has shape {a} and b has shape {b}; b needs {a[-1]} rows, so pass a weight of shape "
            f"(outputs, inputs) as {'w.mT' if len(b) > 2 else 'w.T'}"
        )


def _result_shapes(a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """As a stack of matrices, and as the caller gets it: without the axis of an operand that is a vector."""
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
    except ValueError:
        raise ValueError(
            f"matmul: a has shape {a} and b has shape {b}; make each leading axis equal in both, or 1 in one"
        ) from None
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    return (*batch, *(rows or (1,)), *(columns or (1,))), (*batch, *rows, *columns)
