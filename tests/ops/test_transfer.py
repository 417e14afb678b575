import contextlib
import gc
import weakref

import numpy as np
import pytest

import mixprec as mxp
from support import backends
from support.checks import BF16, E4M3, E5M2, VIEWS, assert_same_bits, assert_values, normal, views_for

DTYPES = [BF16, E4M3, E5M2, np.float16, np.float32, np.float64, np.int32, np.int64, np.uint8, np.bool_]


@pytest.fixture(params=backends.LIBRARIES)
def other(request):
    return request.param()


class Producer:
    """An array of a library that mixprec knows only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def test_formats_survive_and_one_device_shares_memory(library, other):
    like = other.put(np.zeros(1, np.float32))
    for dtype in DTYPES:
        x = np.array([1, 2]).astype(dtype)
        assert_same_bits(other.get(mxp.asarray(library.put(x), like=like)), x)
    source = library.put(np.zeros(2, E4M3))
    result = mxp.asarray(source, like=like)
    mxp.cast(library.put(np.float32([3, 4])), "e4m3", out=source)
    assert_values(other.get(result), [3, 4] if library.on_gpu == other.on_gpu else 0)


def test_views_and_odd_shapes_move(library, other, rng):
    like, x = other.put(np.zeros(1, np.float32)), normal(rng, (9, 12), "e5m2")
    for view in [*views_for(library), lambda x: x[:0], lambda x: x[2, 3, ...], lambda x: x.reshape(3, 3, 12).mT]:
        assert_same_bits(other.get(mxp.asarray(view(library.put(x)), like=like)), view(x))


def test_read_only_and_broadcast_memory_is_never_made_writable(library):
    x = np.broadcast_to(np.float32([1, 2]), (3, 2))
    result = mxp.asarray(x, like=library.put(x))
    assert_values(library.get(result), x)
    if result is not x:
        mxp.cast(library.put(np.zeros((3, 2), np.float32)), "fp32", out=result)
    assert_values(x, [1, 2])


@pytest.mark.parametrize("block", [None, (1, 128), (128, 128)], ids=str)
def test_quantized_moves_with_its_layout(library, other, rng, block):
    x = normal(rng, (131, 300))
    expected = mxp.quantize(x, block=block).T
    moved = mxp.asarray(mxp.quantize(library.put(x), block=block).T, like=other.put(x))
    assert_same_bits(other.get(moved.dequantize()), expected.dequantize())
    back = mxp.to_host(moved)
    assert (back.block, back.data.strides, back.scale.strides) == (expected.block, (1, 300), expected.scale.strides)


def test_dicts_are_walked(library):
    state = {"w": np.ones(2, BF16), "inner": {"step": 3, "name": "007", "none": None, "list": [np.ones(1), 0.5]}}
    moved = mxp.asarray(state, like=mxp.quantize(library.put(np.ones(1, np.float32))))
    assert_same_bits(library.get(moved["w"]), state["w"])
    array, number = moved["inner"].pop("list")
    assert (library.get(array).tolist(), number, moved["inner"]) == ([1], 0.5, {"step": 3, "name": "007", "none": None})


def test_shared_memory_outlives_its_first_owner(library, other):
    result = mxp.asarray(library.put(np.arange(50_000, dtype=np.float32))[1:], like=other.put(np.zeros(1)))
    gc.collect()
    library.put(np.zeros(50_000, np.float32))
    assert_values(other.get(result), np.arange(1, 50_000))


@pytest.mark.parametrize("wrapper", [Producer, OldProducer])
def test_other_producers_get_numpy_or_device_arrays(library, rng, wrapper):
    x, home = normal(rng, (4, 6)), backends.Device() if library.on_gpu else backends.NumPy()
    assert_same_bits(home.get(mxp.cast(wrapper(library.put(x).T), "bf16")), x.T.astype(BF16))
    assert_same_bits(mxp.to_host(wrapper(library.put(x))), x)
    out = wrapper(library.put(np.zeros((4, 6), np.float16)))
    if wrapper is Producer:
        assert mxp.cast(home.put(x), "fp16", out=out) is out
        assert_same_bits(library.get(out.array), x.astype(np.float16))


def test_a_producer_that_cannot_say_it_is_read_only_is_never_written(library):
    class Immutable(Producer):
        """As JAX 0.7 does, it takes `max_version` and gives an unversioned capsule."""

        shape = (3,)

        def __dlpack__(self, stream=None, max_version=None):
            return self.array.__dlpack__(stream=stream)

    frozen, x = Immutable(library.put(np.ones(3, np.float32))), Producer(library.put(np.zeros(3, np.float32)))
    for call in (
        lambda: mxp.cast(x, "fp32", out=frozen),
        lambda: mxp.AdamW([frozen]),
        lambda: mxp.clip_grad_norm([frozen], 0.1),
        lambda: mxp.accumulate([frozen], [x]),
    ):
        with pytest.raises(ValueError, match="is read-only"):
            call()
    shared = mxp.asarray(frozen, like=frozen.array)
    with contextlib.suppress(ValueError):  # A library that cannot show it as read-only gets a copy.
        mxp.cast(x.array, "fp32", out=shared)
    assert_same_bits(library.get(frozen.array), np.ones(3, np.float32))


def test_a_traced_value_of_another_library_is_refused():
    class Tracer:
        __dlpack__ = None

    with pytest.raises(TypeError, match="sum: x is a Tracer, which has no memory yet"):
        mxp.sum(Tracer())


def test_a_producer_gets_its_memory_back():
    x = np.ones(3)
    alive = weakref.ref(x)
    mxp.cast(Producer(x), "bf16")
    del x
    assert alive() is None


def test_a_producer_can_be_read_only():
    out = np.zeros(3, np.float32)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        mxp.cast([1, 2, 3], "fp32", out=Producer(out))


@pytest.mark.gpu
class TestDeviceArray:
    def test_attributes(self):
        x = mxp.to_device(np.zeros((2, 3, 4), BF16))
        assert (x.shape, x.dtype, x.strides, x.device) == ((2, 3, 4), BF16, (24, 8, 2), 0)
        assert (x.ndim, x.size, x.nbytes, len(x), x.T.shape, x.mT.shape) == (3, 24, 48, 2, (4, 3, 2), (2, 4, 3))
        assert repr(x) == "DeviceArray(shape=(2, 3, 4), dtype=bfloat16, device=0)"

    @pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.int64, np.complex128])
    def test_views_match_numpy(self, rng, dtype):
        x = rng.integers(0, 200, (150, 132)).astype(dtype)
        on_device = mxp.to_device(x)
        extra = [
            lambda x: x[5],
            lambda x: x[-1, 2],
            lambda x: x[..., None, 3:0:-1],
            lambda x: x.reshape(5, 30, 4, 33).T,
        ]
        for view in [*VIEWS.values(), *extra]:
            np.testing.assert_array_equal(mxp.to_host(view(on_device)), view(x), strict=True)
            np.testing.assert_array_equal(mxp.to_host(view(on_device).reshape(-1)), view(x).reshape(-1), strict=True)

    def test_misuse(self):
        x = mxp.to_device([1, 2])
        for misuse in (np.asarray, bool, float):
            with pytest.raises(TypeError, match="to_host"):
                misuse(x)
        with pytest.raises(TypeError, match="pass integers, slices"):
            x[[0]]
        with pytest.raises(IndexError):
            x[2]
        assert [mxp.to_host(item) for item in x] == [1, 2]
        with pytest.raises(TypeError, match="no axes"):
            list(x[0])
        with pytest.raises(ValueError, match="multiply to 2"):
            x.reshape(3)

    @pytest.mark.parametrize("copy", [None, True])
    def test_cupy_takes_it_through_dlpack(self, rng, copy):
        cupy, x = backends.CuPy(), normal(rng, (4, 6), "bf16")
        source = mxp.to_device(x)
        taken = cupy.cupy.from_dlpack(source[::2].T, copy=copy)
        mxp.cast(mxp.to_device(x * 0 + 1), "bf16", out=source)
        assert_values(cupy.get(taken), x[::2].T if copy else 1)
