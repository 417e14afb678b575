"""cuBLASLt's product y = x @ w.T through ctypes, so that it needs neither headers nor PyTorch."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from typing import Any

WORKSPACE_BYTES = 32 << 20

_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "float8_e4m3fn": 28, "float8_e5m2": 29}
_COMPUTE_32F, _COMPUTE_TF32 = 68, 77
_TRANSA, _TRANSB, _EPILOGUE, _BIAS = 3, 4, 7, 8
_A_SCALE, _B_SCALE, _FAST_ACCUM, _A_SCALE_MODE, _B_SCALE_MODE = 17, 18, 25, 31, 32
_BATCH_COUNT, _BATCH_STRIDE, _EPILOGUE_BIAS, _NOT_SUPPORTED = 5, 6, 4, 15
_SCALE_MODES = {None: 0, (1, -1): 3, (1, 128): 4, (128, 128): 5}
_MAX_WORKSPACE = 1
_CANDIDATES = 16

_Heuristic = c_uint64 * 12  # The algorithm comes first.
_SIGNATURES: dict[str, list[Any]] = {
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
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    for name, argtypes in _SIGNATURES.items():
        getattr(library, f"cublasLt{name}").argtypes = argtypes
    library.cublasLtGetVersion.restype = c_size_t
    return library


def _call(name: str, *arguments: object, tolerated: int = 0) -> None:
    if (status := getattr(_library(), f"cublasLt{name}")(*arguments)) not in (0, tolerated):
        raise RuntimeError(f"cublasLt{name} returned status {status}")


def _create(name: str, *arguments: object) -> c_void_p:
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle


@functools.cache
def _handle() -> c_void_p:
    return _create("Create")


def version() -> int:
    return int(_library().cublasLtGetVersion())


def _set(kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", handle, attribute, byref(value), sizeof(value))


def _is_transposed(array: Any) -> bool:
    return bool(array.strides[-1] != array.itemsize)


def _layout(array: Any) -> c_void_p:
    """The contiguous axis is cuBLAS's rows."""
    columns, rows = array.shape[-2:][:: -1 if _is_transposed(array) else 1]
    layout = _create("MatrixLayoutCreate", _TYPES[array.dtype.name], rows, columns, rows)
    if array.ndim > 2:
        _set("MatrixLayout", layout, _BATCH_COUNT, c_int(array.shape[0]))
        _set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(rows * columns))
    return layout


class Product:
    """x (M, K), w (N, K) and y (M, N) are dense CuPy arrays, or stacks of them.

    x and w may be transposed views, or Quantized from `quantize`; float32 ones are multiplied as tf32. cuBLAS is
    column-major, so it computes y.T = w @ x.T: its A is w, and its B is x.
    """

    def __init__(self, x: Any, w: Any, y: Any, *, bias: Any, promote: bool, accumulate: bool) -> None:
        self._accumulate, self._keep = accumulate, (x, w, bias)
        scaled = hasattr(x, "scale")
        self._arrays = (w.data, x.data, y, y) if scaled else (w, x, y, y)
        compute = _COMPUTE_TF32 if self._arrays[0].dtype.name == "float32" else _COMPUTE_32F
        self._description = _create("MatmulDescCreate", compute, _TYPES["float32"])
        describe = functools.partial(_set, "MatmulDesc", self._description)
        describe(_TRANSA, c_int(not _is_transposed(self._arrays[0])))
        describe(_TRANSB, c_int(_is_transposed(self._arrays[1])))
        if bias is not None:
            describe(_EPILOGUE, c_int(_EPILOGUE_BIAS))
            describe(_BIAS, c_void_p(bias.data.ptr))
        if scaled:
            describe(_FAST_ACCUM, c_int8(not promote))
            for operand, pointer, mode in ((w, _A_SCALE, _A_SCALE_MODE), (x, _B_SCALE, _B_SCALE_MODE)):
                describe(pointer, c_void_p(operand.scale.data.ptr))
                if operand.block:
                    describe(mode, c_int(_SCALE_MODES[operand.block]))
        self._layouts = list(map(_layout, self._arrays))
        self._preference = _create("MatmulPreferenceCreate")
        _set("MatmulPreference", self._preference, _MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))

    def candidates(self, workspace: int, stream: int) -> list[Callable[[], None]]:
        """A launcher for each algorithm that cuBLASLt proposes, if any."""
        results, count = (_Heuristic * _CANDIDATES)(), c_int()
        setup = (_handle(), self._description)
        _call(
            "MatmulAlgoGetHeuristic",
            *setup,
            *self._layouts,
            self._preference,
            _CANDIDATES,
            results,
            byref(count),
            tolerated=_NOT_SUPPORTED,
        )
        a, b, c, d = ((array.data.ptr, layout) for array, layout in zip(self._arrays, self._layouts, strict=True))
        arguments = (*setup, byref(c_float(1)), *a, *b, byref(c_float(self._accumulate)), *c, *d)
        return [
            functools.partial(_call, "Matmul", *arguments, results[i], workspace, WORKSPACE_BYTES, stream)
            for i in range(count.value)
        ]
