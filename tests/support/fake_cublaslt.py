"""cuBLASLt with NumPy in the place of its kernels, written from the library's documentation.

The descriptors are the real library's, and are read back through it. Only the three calls that need a card are played.
"""

import ctypes
from ctypes import byref, c_float, c_int8, c_int32, c_int64, c_size_t, c_uint64, c_void_p, sizeof

import cupy
import ml_dtypes
import numpy as np

TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16, 28: ml_dtypes.float8_e4m3fn, 29: ml_dtypes.float8_e5m2}
NOT_SUPPORTED = 15
# The first proposal cannot launch, and the second is marked as failed.
REFUSED, FAILED, WORKING = 1, 2, 3


def _download(pointer, dtype, count):
    host = np.empty(count, dtype)
    cupy.cuda.runtime.memcpy(host.ctypes.data, pointer, host.nbytes, cupy.cuda.runtime.memcpyDeviceToHost)
    return host


def _up(value, step):
    return -(-value // step)


class FakeLibrary:
    def __init__(self, real):
        self.real, self.seen = real, []

    def __getattr__(self, name):
        return getattr(self.real, name)

    def _get(self, kind, handle, attribute, ctype):
        value, read = ctype(), getattr(self.real, f"cublasLt{kind}GetAttribute")
        assert read(handle, attribute, byref(value), c_size_t(sizeof(value)), byref(c_size_t())) == 0
        return value.value

    def _layout(self, handle):
        """Type, rows, columns, leading dimension, batch count and batch stride."""
        fields = [(0, c_int32), (2, c_uint64), (3, c_uint64), (4, c_int64), (5, c_int32), (6, c_int64)]
        assert self._get("MatrixLayout", handle, 1, c_int32) == 0  # Column-major.
        return [self._get("MatrixLayout", handle, *field) for field in fields]

    def _matrices(self, pointer, layout):
        """The memory, and its view as (batch, rows, columns)."""
        code, rows, columns, lead, count, stride = self._layout(layout)
        memory = _download(pointer, TYPES[code], (count - 1) * stride + (columns - 1) * lead + rows)
        strides = [memory.itemsize * step for step in (stride, 1, lead)]
        view = np.lib.stride_tricks.as_strided(memory.view(f"u{memory.itemsize}"), (count, rows, columns), strides)
        return memory, view.view(memory.dtype)

    def _scales(self, description, side, outer, k):
        """For each element of an operand whose shape is (outer, k)."""
        pointer = self._get("MatmulDesc", description, 17 + side, c_void_p)
        mode = self._get("MatmulDesc", description, 31 + side, c_int32)
        if not pointer:
            return 1
        i, depth, blocks = np.arange(outer)[:, None], np.arange(k) // 128, _up(k, 128)
        index = {0: 0 * i, 3: i, 4: depth * outer + i, 5: i // 128 * 4 * _up(blocks, 4) + depth}[mode]
        assert mode < 4 or (pointer % 16 == 0 and outer % 8 == 0)
        return _download(pointer, np.float32, index.max() + 1)[index]

    def cublasLtCreate(self, handle):
        return 0

    def cublasLtMatmulAlgoGetHeuristic(self, handle, description, a, b, c, d, preference, room, results, count):
        assert self._get("MatmulPreference", preference, 1, c_uint64) == 32 << 20
        transposes = [self._get("MatmulDesc", description, attribute, c_int32) for attribute in (3, 4)]
        code, k, n, *_ = self._layout(a)
        if code in (28, 29) and (transposes != [1, 0] or k % 16 or n % 16):
            return NOT_SUPPORTED
        assert room >= 3
        for result, algorithm in zip(results, (REFUSED, FAILED, WORKING), strict=False):
            result.algo[0], result.state = algorithm, NOT_SUPPORTED * (algorithm == FAILED)
        count._obj.value = 3
        return 0

    def cublasLtMatmul(self, handle, description, alpha, a, la, b, lb, beta, c, lc, d, ld, algorithm, *rest):
        workspace, workspace_bytes, stream = rest
        if algorithm[0] == REFUSED:
            return NOT_SUPPORTED
        assert algorithm[0] == WORKING
        cupy.cuda.runtime.memsetAsync(workspace + workspace_bytes - 16, 0, 16, stream)
        if cupy.cuda.runtime.streamIsCapturing(stream):
            return 0
        cupy.cuda.runtime.streamSynchronize(stream)

        def get(attribute, ctype=c_int32):
            return self._get("MatmulDesc", description, attribute, ctype)

        left, right, addend = (self._matrices(*each)[1].astype(np.float64) for each in ((a, la), (b, lb), (c, lc)))
        left, right = left.mT if get(3) else left, right.mT if get(4) else right
        left = left * self._scales(description, 0, *left.shape[1:])
        right = (right.mT * self._scales(description, 1, *right.mT.shape[1:])).mT
        alpha, beta = (ctypes.cast(each, ctypes.POINTER(c_float))[0] for each in (alpha, beta))
        result = alpha * (left @ right) + (beta * addend if beta else 0)
        memory, out = self._matrices(d, ld)
        assert out.shape == result.shape
        if get(7) == 4:
            result += _download(get(8, c_void_p), out.dtype, out.shape[1]).astype(np.float64)[:, None]
        out[...] = result
        cupy.cuda.runtime.memcpy(d, memory.ctypes.data, memory.nbytes, cupy.cuda.runtime.memcpyHostToDevice)
        cupy.cuda.runtime.deviceSynchronize()
        self.seen.append({"compute": get(0), "fast": get(25, c_int8), "modes": (get(31), get(32))})
        return 0
