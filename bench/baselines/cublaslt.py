"""cuBLASLt's product y = x @ w.T through ctypes, so that it needs neither headers nor PyTorch."""

import ctypes
import functools
from ctypes import POINTER, byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from typing import Any

from ..harness import Unsupported, baseline_module

WORKSPACE_BYTES = 32 << 20

# The keys are the headers' names, without the prefix CUBLASLT_ or CUBLAS_.
CONSTANTS = {
    "CUDA_R_32F": 0,
    "CUDA_R_16F": 2,
    "CUDA_R_16BF": 14,
    "CUDA_R_8F_E4M3": 28,
    "CUDA_R_8F_E5M2": 29,
    "COMPUTE_32F": 68,
    "COMPUTE_32F_FAST_TF32": 77,
    "OP_N": 0,
    "OP_T": 1,
    "STATUS_NOT_SUPPORTED": 15,
    "EPILOGUE_BIAS": 4,
    "MATMUL_DESC_TRANSA": 3,
    "MATMUL_DESC_TRANSB": 4,
    "MATMUL_DESC_EPILOGUE": 7,
    "MATMUL_DESC_BIAS_POINTER": 8,
    "MATMUL_DESC_A_SCALE_POINTER": 17,
    "MATMUL_DESC_B_SCALE_POINTER": 18,
    "MATMUL_DESC_FAST_ACCUM": 25,
    "MATMUL_DESC_A_SCALE_MODE": 31,
    "MATMUL_DESC_B_SCALE_MODE": 32,
    "MATMUL_MATRIX_SCALE_OUTER_VEC_32F": 3,
    "MATMUL_MATRIX_SCALE_VEC128_32F": 4,
    "MATMUL_MATRIX_SCALE_BLK128x128_32F": 5,
    "MATRIX_LAYOUT_BATCH_COUNT": 5,
    "MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": 6,
    "MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
}
TYPES = {"float32": "32F", "float16": "16F", "bfloat16": "16BF", "float8_e4m3fn": "8F_E4M3", "float8_e5m2": "8F_E5M2"}
SCALE_MODES = {(1, -1): "OUTER_VEC", (1, 128): "VEC128", (128, 128): "BLK128x128"}
_PREFIXES = {"MatmulDesc": "MATMUL_DESC", "MatrixLayout": "MATRIX_LAYOUT", "MatmulPreference": "MATMUL_PREF"}
_CANDIDATES = 16


class Heuristic(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


SIGNATURES: dict[str, list[Any]] = {
    "Create": [POINTER(c_void_p)],
    "MatmulDescCreate": [POINTER(c_void_p), c_int, c_int],
    "MatmulDescSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatrixLayoutCreate": [POINTER(c_void_p), c_int, c_uint64, c_uint64, c_int64],
    "MatrixLayoutSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatmulPreferenceCreate": [POINTER(c_void_p)],
    "MatmulPreferenceSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, c_void_p, POINTER(c_int)],
    "Matmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}


@functools.cache
def library() -> ctypes.CDLL:
    pathfinder = baseline_module("cuda.pathfinder")
    try:
        loaded = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (RuntimeError, OSError) as error:
        raise Unsupported("it cannot be loaded; install a CUDA toolkit, or cuda-toolkit[cublas] with pip") from error
    for name, argtypes in SIGNATURES.items():
        getattr(loaded, f"cublasLt{name}").argtypes = argtypes
    loaded.cublasLtGetVersion.restype = c_size_t
    return loaded


def _call(name: str, *arguments: object, tolerated: int = 0) -> None:
    if (status := getattr(library(), f"cublasLt{name}")(*arguments)) not in (0, tolerated):
        raise Unsupported(f"cublasLt{name} returned status {status}")


def _create(name: str, *arguments: object) -> c_void_p:
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle


@functools.cache
def _handle() -> c_void_p:
    return _create("Create")


def version() -> int:
    """Return cuBLASLt's version, or raise Unsupported if the library cannot start."""
    _handle()
    return int(library().cublasLtGetVersion())


def _set(kind: str, handle: c_void_p, attribute: str, value: Any) -> None:
    _call(f"{kind}SetAttribute", handle, CONSTANTS[f"{_PREFIXES[kind]}_{attribute}"], byref(value), sizeof(value))


def _is_transposed(array: Any) -> bool:
    return bool(array.strides[-1] != array.itemsize)


def _layout(array: Any) -> c_void_p:
    """Describe an array to cuBLASLt, which is column-major: its rows are the array's contiguous axis."""
    columns, rows = array.shape[-2:][:: -1 if _is_transposed(array) else 1]
    layout = _create("MatrixLayoutCreate", CONSTANTS[f"CUDA_R_{TYPES[array.dtype.name]}"], rows, columns, rows)
    if array.ndim > 2:
        _set("MatrixLayout", layout, "BATCH_COUNT", c_int(array.shape[0]))
        _set("MatrixLayout", layout, "STRIDED_BATCH_OFFSET", c_int64(rows * columns))
    return layout


class Product:
    """x (M, K), w (N, K) and y (M, N) are dense CuPy arrays, or stacks of them.

    x and w may be transposed views, or Quantized from `quantize`; `tf32` lets it round float32 ones. cuBLAS is
    column-major, so it computes y.T = w @ x.T: its A is w, and its B is x.
    """

    def __init__(self, x: Any, w: Any, y: Any, *, bias: Any, tf32: bool, promote: bool, accumulate: bool) -> None:
        self._handle, self._keep = _handle(), (x, w, y, bias)
        scaled = hasattr(x, "scale")
        arrays = (w.data, x.data, y, y) if scaled else (w, x, y, y)
        compute = "COMPUTE_32F_FAST_TF32" if tf32 else "COMPUTE_32F"
        self._description = _create("MatmulDescCreate", CONSTANTS[compute], CONSTANTS["CUDA_R_32F"])
        describe = functools.partial(_set, "MatmulDesc", self._description)
        describe("TRANSA", c_int(CONSTANTS["OP_N" if _is_transposed(arrays[0]) else "OP_T"]))
        describe("TRANSB", c_int(CONSTANTS["OP_T" if _is_transposed(arrays[1]) else "OP_N"]))
        if bias is not None:
            describe("EPILOGUE", c_int(CONSTANTS["EPILOGUE_BIAS"]))
            describe("BIAS_POINTER", c_void_p(bias.data.ptr))
        if scaled:
            describe("FAST_ACCUM", c_int8(not promote))
            for side, operand in (("A", w), ("B", x)):
                describe(f"{side}_SCALE_POINTER", c_void_p(operand.scale.data.ptr))
                if operand.block:
                    mode = CONSTANTS[f"MATMUL_MATRIX_SCALE_{SCALE_MODES[operand.block]}_32F"]
                    describe(f"{side}_SCALE_MODE", c_int(mode))
        self._layouts = list(map(_layout, arrays))
        a, b, c, d = ((array.data.ptr, layout) for array, layout in zip(arrays, self._layouts, strict=True))
        self._arguments = (self._description, byref(c_float(1)), *a, *b, byref(c_float(accumulate)), *c, *d)

    def algorithms(self) -> list[Heuristic]:
        """The algorithms that cuBLASLt proposes, if any. They serve every product of the same shapes and types."""
        preference, results, count = _create("MatmulPreferenceCreate"), (Heuristic * _CANDIDATES)(), c_int()
        _set("MatmulPreference", preference, "MAX_WORKSPACE_BYTES", c_uint64(WORKSPACE_BYTES))
        arguments = (self._handle, self._description, *self._layouts, preference, _CANDIDATES, results, byref(count))
        _call("MatmulAlgoGetHeuristic", *arguments, tolerated=CONSTANTS["STATUS_NOT_SUPPORTED"])
        return [result for result in results[: count.value] if not result.state]

    def launch(self, algorithm: Heuristic, workspace: int, stream: int) -> None:
        _call("Matmul", self._handle, *self._arguments, algorithm.algo, workspace, WORKSPACE_BYTES, stream)
