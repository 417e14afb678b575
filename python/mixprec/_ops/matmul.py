"""Matrix products."""

from .. import _native
from .._core.arrays import Array
from .._core.formats import FormatLike
from .quantized import GroupedQuantized, Quantized
from .tensor_core_models import GPUS, named_model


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
    it runs on tensor cores. On the CPU, 16-bit and quantised weights are read as they are stored, and
    float32 goes to NumPy's BLAS, unless `emulate` asks for a GPU's exact bits.

    Args:
        a: A float32, 16-bit or fp8 array, or a Quantized. float64 needs `compute` on tensor cores.
        b: Likewise. Unless both are fp8 with scales that tensor cores take, a Quantized or fp8 operand is
            dequantised to the other's type, and two of them to bf16.
        out: Where to write. It may be any view that overlaps no other argument.
        out_dtype: ``"fp32"``, ``"bf16"`` or ``"fp16"``. By default `out`'s, else `autocast`'s, else the
            operands', and bf16 if both are fp8.
        bias: A float32 or 16-bit vector with an element for each column, added before the rounding.
        accumulate: Also add what `out` holds, before the rounding.
        compute: ``"fp32"``, ``"tf32"``, ``"bf16"`` or ``"fp16"``: round the operands to this first. By default,
            `autocast`'s, else the operands' own. For ``"fp32"``, tensor cores add three tf32 products.
        promote_every: How many fp8 products the tensor core adds before the sum moves to a float32
            total. ``"auto"`` is 128, and None leaves all of K to the tensor core, which is less accurate.
        split_k: Sum K in up to this many parts, which are then added in order. It fills a GPU when the
            output is small and K is long. The bits change with it, but never from run to run.
        emulate: ``"v100"``, ``"a100"``, ``"ada"``, ``"h100"`` or ``"b200"``, for host arrays. ``"auto"`` is
            the model of this machine's current GPU, and raises if there is no GPU or no model of it.
        device: ``"cuda"`` sends host arrays through the GPU.
    """
    options = out, out_dtype, bias, accumulate, compute, promote_every, split_k, emulate, device
    return _native.matmul("matmul", a, b, None, *options)


def grouped_matmul(
    a: Array | Quantized | GroupedQuantized,
    b: Array | Quantized | GroupedQuantized,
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

    If `b` is one matrix, the groups cut the summed axis, as in the experts' weight gradient. Matrix g of the
    (G, P, N) result is then ``matmul(a[:, rows], b[rows])`` for that group's rows, or zeros if it has none. fp8
    blocks along that axis come from ``quantize_with_transpose(offsets=)``, with the same offsets. This form has no
    `bias` and no `split_k`.

    Args:
        a: Of shape (M, K), or (P, M).
        b: Of shape (G, K, N), or (M, N). Weights of shape (G, N, K) go in as ``w.mT``.
        offsets: Each group's end row: G integers that never fall, as a list or an int32 or int64 array.
            An array on a GPU is read there, with no wait, and each offset is clamped to lie between
            the one before it and M.
        bias: Of shape (N,), or (G, N) for one in each group.
    """
    options = out, out_dtype, bias, accumulate, compute, promote_every, split_k, emulate, device
    return _native.matmul("grouped_matmul", a, b, offsets, *options)


_native.connect(tensor_core_model=lambda function, emulate: GPUS[named_model(function, emulate)])
