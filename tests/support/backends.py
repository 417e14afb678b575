"""The array libraries and devices that the suite runs on.

Data goes in and out through each library's own calls, so mixprec's transfers are not trusted
(except for DeviceArray, which has no others).
"""

import ml_dtypes
import numpy as np
import pytest

import mixprec as mxp
from mixprec._ops.tensor_core_models import model_of


def gpu_model():
    """What `emulate` calls this GPU. A test that small integers can serve should use those, so that it never skips."""
    return model_of(0) or pytest.skip("emulate has no model of this GPU")


class NumPy:
    name = "numpy"
    on_gpu = False
    kind = np.ndarray
    negative_strides = True

    @property
    def options(self):
        """Keyword arguments for the functions that take `device`."""
        return {}

    @property
    def model(self):
        return gpu_model() if self.on_gpu else "h100"

    @property
    def tensor_cores(self):
        """Keyword arguments for a product with the bits of `model`: the GPU's own, or emulated."""
        return self.options if self.on_gpu else {"emulate": self.model}

    def put(self, x):
        return np.array(x, order="C")

    def get(self, x):
        assert isinstance(x, self.kind)
        return self.fetch(x)

    def fetch(self, x):
        return x

    def put_quantized(self, q):
        if q._encoding and q._encoding[1] == -2:  # The constructor takes pairs only along the last axis.
            return self.put_quantized(q.mT).mT
        tensor_scale = None if q.tensor_scale is None else self.put(q.tensor_scale)
        options = {"scheme": q.scheme, "tensor_scale": tensor_scale, "shape": q.shape}
        return mxp.Quantized(self.put(q.data), self.put(q.scale), q.block, **options)

    def put_operand(self, x):
        return self.put_quantized(x) if isinstance(x, mxp.Quantized) else self.put(x)


class ThroughGpu(NumPy):
    name = "numpy-through-gpu"
    on_gpu = True

    @property
    def options(self):
        return {"device": "cuda"}


class Device(NumPy):
    name = "device-array"
    on_gpu = True
    kind = mxp.DeviceArray

    def put(self, x):
        return mxp.to_device(np.array(x, order="C"))

    def fetch(self, x):
        return mxp.to_host(x)


class CuPy(NumPy):
    name = "cupy"
    on_gpu = True

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.kind = self.cupy.ndarray
        # The pool would hide overruns and unwritten outputs from memory checkers.
        self.cupy.cuda.set_allocator(self.cupy.cuda.malloc_async)

    def put(self, x):
        x = np.array(x, order="C")
        array = self.cupy.ndarray(x.shape, f"u{x.itemsize}")
        array.set(x.view(array.dtype))
        return array.view(x.dtype)

    def fetch(self, x):
        return x.view(f"u{x.itemsize}").get().view(x.dtype)


class Torch(NumPy):
    name = "torch"
    device = "cpu"
    negative_strides = False

    def __init__(self):
        self.torch = pytest.importorskip("torch")
        self.kind = self.torch.Tensor
        if self.on_gpu and not self.torch.cuda.is_available():
            pytest.skip("this PyTorch finds no GPU")

    def put(self, x):
        x = np.array(x, order="C")
        words = self.torch.from_numpy(x.view(f"i{x.itemsize}")).to(self.device)
        return words.view(getattr(self.torch, x.dtype.name))

    def fetch(self, x):
        assert x.device.type == self.device
        name = str(x.dtype).removeprefix("torch.")
        words = x.view(getattr(self.torch, f"int{8 * x.element_size()}"))
        return words.cpu().numpy().view(getattr(ml_dtypes, name, name))


class TorchCuda(Torch):
    name = "torch-cuda"
    device = "cuda"
    on_gpu = True


def cases(*classes):
    return [pytest.param(each, id=each.name, marks=[pytest.mark.gpu] * each.on_gpu) for each in classes]


LIBRARIES = cases(NumPy, Torch, Device, CuPy, TorchCuda)
ALL = LIBRARIES + cases(ThroughGpu)
PROCESSORS = cases(NumPy, Device)
