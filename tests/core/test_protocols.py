"""DeviceArray's side of DLPack and of the CUDA Array Interface, and other producers' arrays through the latter."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from support import backends
from support.checks import BF16, E4M3, E5M2, VIEWS, assert_same_bits, assert_values, normal
from support.streams import CuPyStreams

pytestmark = pytest.mark.gpu

READ_ONLY, COPIED = 1, 2
CPU, GPU = (1, 0), (2, 0)


class Versioned(ctypes.Structure):
    """The start of DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
    )


def exported(x, **options):
    """The flags, the device and the address in x's capsule."""
    capsule = x.__dlpack__(max_version=(1, 0), **options)
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(Versioned), ctypes.py_object, ctypes.c_char_p)
    managed = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned").contents
    return managed.flags, tuple(managed.device), managed.data


def offered(array, **changes):
    """An array of a library that mixprec knows only through the CUDA Array Interface."""
    return SimpleNamespace(__cuda_array_interface__={**array.__cuda_array_interface__, **changes}, array=array)


@pytest.fixture
def gpu():
    return CuPyStreams()


class TestDLPack:
    def test_a_copy_is_flagged(self):
        x = mxp.to_device([1.0, 2.0])
        address = x.__cuda_array_interface__["data"][0]
        assert exported(x) == exported(x, copy=False, dl_device=GPU) == (0, GPU, address)
        flags, device, data = exported(x, copy=True)
        assert (flags, device) == (COPIED, GPU) and data != address

    def test_a_read_only_arrays_copy_is_writable(self):
        source = mxp.to_device([1.0])
        x = mxp.to_device(offered(source, data=(source.__cuda_array_interface__["data"][0], True)))
        assert (exported(x)[0], exported(x, copy=True)[0]) == (READ_ONLY, COPIED)

    def test_the_cpu_gets_a_copy(self, rng):
        x = normal(rng, (9, 12))
        for view in [*VIEWS.values(), lambda x: x[:0], lambda x: x[1, 2, ...]]:
            assert_same_bits(np.from_dlpack(view(mxp.to_device(x)), device="cpu"), view(x))
        assert exported(mxp.to_device(x), dl_device=CPU)[:2] == (COPIED, CPU)
        with pytest.raises(BufferError, match="must be copied to reach the CPU"):
            np.from_dlpack(mxp.to_device(x), device="cpu", copy=False)
        with pytest.raises(BufferError, match="dl_device is"):
            exported(mxp.to_device(x), dl_device=(10, 0))

    def test_strides_between_elements_are_copied(self, gpu):
        packed = np.zeros(3, [("flag", "u1"), ("value", "f4")])
        packed["value"] = 1, 2, 3
        memory = gpu.put(packed.view(np.uint8))
        x = mxp.to_device(offered(memory[1:], typestr="<f4", shape=(3,), strides=(5,)))
        assert_values(gpu.get(gpu.cupy.from_dlpack(x)), [1, 2, 3])
        with pytest.raises(BufferError, match="not aligned"):
            exported(x, copy=False)

    def test_streams(self):
        x = mxp.to_device([1.0])
        assert {exported(x, stream=stream)[0] for stream in (None, -1, 1, 2)} == {0}
        for stream, error in [(0, ValueError), (-2, ValueError), (1.0, TypeError), (True, TypeError)]:
            with pytest.raises(error, match="stream is"):
                exported(x, stream=stream)

    def test_a_copy_is_made_in_the_consumers_stream(self, gpu):
        x = mxp.to_device(np.zeros(1000, np.float32))
        with gpu.side_stream():
            shared = gpu.cupy.from_dlpack(x)
            gpu.keep_busy()
            gpu.fill(shared, 3)
            assert_values(gpu.get(gpu.cupy.from_dlpack(x, copy=True)), 3)

    def test_a_producers_copy_is_no_output(self):
        out = mxp.to_device(np.zeros(2, np.float32))

        class Copier:
            __dlpack_device__ = out.__dlpack_device__

            def __dlpack__(self, **options):
                return out.__dlpack__(copy=True, **options)

        with pytest.raises(ValueError, match="out is read-only"):
            mxp.cast(mxp.to_device([1, 2]), "fp32", out=Copier())


class TestCudaArrayInterface:
    def test_what_is_offered(self):
        x = mxp.to_device(np.zeros((2, 3), np.float16))
        address = exported(x)[2]
        expected = {"version": 3, "typestr": "<f2", "stream": 1, "data": (address, False)}
        assert x.__cuda_array_interface__ == {**expected, "shape": (2, 3), "strides": None}
        assert x.T.__cuda_array_interface__ == {**expected, "shape": (3, 2), "strides": (2, 6)}
        assert x[:0].__cuda_array_interface__["data"] == (0, False)

    @pytest.mark.parametrize("dtype", [BF16, E4M3, E5M2])
    def test_it_is_absent_for_a_dtype_that_it_cannot_name(self, dtype):
        assert not hasattr(mxp.to_device(np.zeros(2, dtype)), "__cuda_array_interface__")

    @pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int64, np.float16, np.float32, np.complex64])
    def test_views_pass_both_ways(self, gpu, rng, dtype):
        x = rng.integers(0, 3, (9, 12)).astype(dtype)
        for view in [*VIEWS.values(), lambda x: x[:0], lambda x: x[1, 2, ...]]:
            np.testing.assert_array_equal(gpu.cupy.asarray(offered(view(mxp.to_device(x)))).get(), view(x), strict=True)
            np.testing.assert_array_equal(mxp.to_host(offered(view(gpu.put(x)))), view(x), strict=True)

    def test_pytorch_shares_the_memory(self):
        gpu, x = backends.TorchCuda(), mxp.to_device(np.zeros(3, np.float32))
        gpu.torch.as_tensor(offered(x), device="cuda").fill_(2)
        assert_values(mxp.to_host(x), 2)

    def test_results_are_device_arrays_and_out_is_written(self, gpu):
        x, out = offered(gpu.put(np.float32([1, 3]))), offered(gpu.put(np.zeros(2, np.float16)))
        assert_values(backends.Device().get(mxp.cast(x, "bf16")), [1, 3])
        assert mxp.cast(x, "fp16", out=out) is out
        assert_values(gpu.get(out.array), [1, 3])
        with pytest.raises(ValueError, match="out is read-only"):
            mxp.cast(x, "fp16", out=offered(out.array, data=(out.array.data.ptr, True)))

    def test_the_producers_stream_is_waited_for(self, gpu):
        with gpu.side_stream():
            x = gpu.put(np.zeros(1000, np.float32))
            gpu.keep_busy()
            gpu.fill(x, 3)
            assert_values(mxp.to_host(mxp.cast(offered(x), "bf16")), 3)

    def test_the_producer_lives_as_long_as_the_memory_is_shared(self, gpu):
        x = gpu.put(np.float32([1, 3]))
        shared, alive = mxp.to_device(offered(x)), weakref.ref(x)
        del x
        gc.collect()
        assert alive() is not None
        assert_values(mxp.to_host(shared), [1, 3])

    def test_the_pointer_names_the_device(self):
        if _native.device_count()[0] < 2:
            pytest.skip("needs two GPUs")
        assert mxp.cast(offered(mxp.to_device([1.0], device=1)), "bf16").device == 1

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"mask": object()}, "is a masked array"),
            ({"typestr": "<V2"}, "has the typestr '<V2'"),
            ({"typestr": ">f4"}, "has the typestr '>f4'"),
            ({"stream": 0}, "the stream is 0"),
            ({"strides": (4, 4)}, "the strides are"),
            ({"shape": (-1,)}, "the shape is"),
            ({"version": 4}, "version 4 is newer"),
            ({"data": None}, "no valid __cuda_array_interface__"),
            ({"data": (0, False)}, "no GPU can reach"),
        ],
    )
    def test_refusals(self, changes, message):
        with pytest.raises(TypeError, match=f"cast: x .*{message}"):
            mxp.cast(offered(mxp.to_device(np.zeros(2, np.float32)), **changes), "bf16")

    def test_host_memory_is_refused(self):
        x = np.zeros(2, np.float32)
        with pytest.raises(TypeError, match="no GPU can reach"):
            mxp.cast(SimpleNamespace(__cuda_array_interface__=x.__array_interface__), "bf16")
