"""cuBLASLt's product y = x @ w.T through ctypes, so that it needs neither headers nor PyTorch."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from typing import Any

WORKSPACE_BYTES = 32 << 20

_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "float8_e4m3fn": 28, "float8_e5m2": 29}
_COMPUTE_32F = 68
_TRANSA, _A_SCALE, _B_SCALE, _FAST_ACCUM, _A_SCALE_MODE, _B_SCALE_MODE = 3, 17, 18, 25, 31, 32
_SCALE_MODES = {None: 0, (1, 128): 4, (128, 128): 5}
_MAX_WORKSPACE = 1
_CANDIDATES = 16

_Heuristic = c_uint64 * 12  # The algorithm comes first.
_SIGNATURES: dict[str, list[Any]] = {
    "Create": [POINTER(c_void_p)],
    "MatmulDescCreate": [POINTER(c_void_p), c_int, c_int],
    "MatmulDescSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatrixLayoutCreate": [POINTER(c_void_p), c_int, c_uint64, c_uint64, c_int64],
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


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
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


class Product:
    """x (M, K), w (N, K) and y (M, N) are contiguous CuPy arrays; x and w may be Quantized from `quantize`.

    cuBLAS is column-major, so it computes y.T = w @ x.T: its A is w, and its B is x.
    """

    def __init__(self, x: Any, w: Any, y: Any, promote: bool) -> None:
        (m, k), n = x.shape, w.shape[0]
        self._description = _create("MatmulDescCreate", _COMPUTE_32F, _TYPES["float32"])
        self._set(_TRANSA, c_int(1))
        if hasattr(x, "scale"):
            self._set(_FAST_ACCUM, c_int8(not promote))
            for operand, pointer, mode in ((w, _A_SCALE, _A_SCALE_MODE), (x, _B_SCALE, _B_SCALE_MODE)):
                self._set(pointer, c_void_p(operand.scale.data.ptr))
                if operand.block:
                    self._set(mode, c_int(_SCALE_MODES[operand.block]))
            x, w = x.data, w.data
        self._arrays = (w, x, y, y)
        self._layouts = [
            _create("MatrixLayoutCreate", _TYPES[array.dtype.name], rows, columns, rows)
            for array, rows, columns in zip(self._arrays, (k, k, n, n), (n, m, m, m), strict=True)
        ]
        self._preference = _create("MatmulPreferenceCreate")
        _call("MatmulPreferenceSetAttribute", self._preference, _MAX_WORKSPACE, byref(c_uint64(WORKSPACE_BYTES)), 8)

    def _set(self, attribute: int, value: Any) -> None:
        _call("MatmulDescSetAttribute", self._description, attribute, byref(value), sizeof(value))

    def candidates(self, workspace: int, stream: int) -> list[Callable[[], None]]:
        """A launcher for each algorithm that cuBLASLt proposes."""
        results, count = (_Heuristic * _CANDIDATES)(), c_int()
        setup = (_handle(), self._description)
        _call("MatmulAlgoGetHeuristic", *setup, *self._layouts, self._preference, _CANDIDATES, results, byref(count))
        a, b, c, d = ((array.data.ptr, layout) for array, layout in zip(self._arrays, self._layouts, strict=True))
        arguments = (*setup, byref(c_float(1)), *a, *b, byref(c_float(0)), *c, *d)
        return [
            functools.partial(_call, "Matmul", *arguments, results[i], workspace, WORKSPACE_BYTES, stream)
            for i in range(count.value)
        ]
