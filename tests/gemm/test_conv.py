"""conv2d and its gradients: against PyTorch in float64, against an unfolded matmul, and on a GPU against emulate."""

import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest

import mixprec as mxp
from reference.rounding import DTYPES
from support import backends
from support.checks import BF16, assert_same_bits, integers, misaligned, normal, poison

STORED = {"bf16": "bf16", "fp16": "fp16", "tf32": "fp32", "fp32": "fp32"}
ROUNDOFF = {"bf16": 2.0**-8, "fp16": 2.0**-11, "tf32": 2.0**-11, "fp32": 2.0**-24}
NAMES = ("y", "dx", "dweight", "dbias")


class View(NamedTuple):
    """An array as a window of a larger one, so that NumPy and CuPy can be given the same strides."""

    frame: np.ndarray
    window: tuple
    order: tuple

    def on(self, backend):
        return backend.put(self.frame)[self.window].transpose(*self.order)


def laid_out(x, layout):
    """NaN surrounds a window, so that a load outside it shows."""
    order = (0, 1, 2, 3) if layout in ("first", "gaps") else (0, 2, 3, 1)
    stored = x.transpose(order)
    margins = {"window": (0, 1, 2, 8), "odd": (0, 0, 1, 3)}.get(layout, (0,) * 4)
    step = 2 if layout == "gaps" else 1
    frame = poison([step * length + 2 * margin for length, margin in zip(stored.shape, margins, strict=True)], x.dtype)
    window = tuple(slice(m, m + step * length, step) for length, m in zip(stored.shape, margins, strict=True))
    frame[window] = stored
    return View(frame, window, tuple(map(int, np.argsort(order))))


class Problem(NamedTuple):
    views: list  # x, the weight and dy.
    bias: np.ndarray
    geometry: dict
    compute: str

    def results(self, backend, **options):
        x, weight, dy = (view.on(backend) for view in self.views)
        options |= {**self.geometry, "compute": self.compute}
        y = mxp.conv2d(x, weight, backend.put(self.bias), **options)
        return [backend.get(each) for each in (y, *mxp.conv2d_backward(dy, x, weight, **options))]


def random_problem(rng):
    def pair(*choices):
        return tuple(map(int, rng.choice(choices, 2)))

    compute, groups = str(rng.choice(list(STORED))), int(rng.choice([1, 1, 1, 2, 3]))
    channels, filters = pair(1, 3, 8, 16, 20, 24, 32, 32, 48, 72, 80)
    taps, stride, dilation = pair(1, 1, 2, 3, 3, 5), pair(1, 1, 1, 2, 2, 3, 6), pair(1, 1, 1, 2, 3)
    padding = pair(0, 0, 1, 1, 2, 4)
    if rng.random() < 0.15:
        taps, padding = (1, 1), (0, 0)
    spans = (np.array(taps) - 1) * dilation + 1
    sides = np.maximum(spans - 2 * np.array(padding), 1) + rng.integers(0, 10, 2)
    outputs, images = (sides + 2 * np.array(padding) - spans) // stride + 1, rng.integers(1, 4)
    shapes = (
        (images, groups * channels, *sides),
        (groups * filters, channels, *taps),
        (images, groups * filters, *outputs),
    )
    layouts = rng.choice(["first", "last", "last", "last", "window", "odd", "gaps"], 3)
    views = [
        laid_out(normal(rng, shape, STORED[compute], 2), each) for shape, each in zip(shapes, layouts, strict=True)
    ]
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return Problem(views, normal(rng, groups * filters, str(rng.choice(["fp32", "bf16"]))), geometry, compute)


def by_pytorch(x, weight, bias, dy, **geometry):
    """y and the three gradients, in float64."""
    torch = pytest.importorskip("torch")
    x, weight, bias, dy = (torch.from_numpy(np.array(each, np.float64, order="C")) for each in (x, weight, bias, dy))
    leaves = [each.requires_grad_() for each in (x, weight, bias)]
    y = torch.nn.functional.conv2d(*leaves, **geometry)
    return [each.detach().numpy() for each in (y, *torch.autograd.grad(y, leaves, dy))]


def assert_within_bound(problem, results):
    """The bound of docs/guide/convolution.md, for each element."""
    x, weight, dy = (view.on(backends.NumPy()) for view in problem.views)
    exact = by_pytorch(x, weight, problem.bias, dy, **problem.geometry)
    sizes = by_pytorch(*map(np.abs, (x, weight, problem.bias, dy)), **problem.geometry)
    pixels = dy.size // dy.shape[1]
    terms = weight[0].size, weight.size // x.shape[1], pixels, pixels
    for name, found, wanted, size, count in zip(NAMES, results, exact, sizes, terms, strict=True):
        fmt = STORED[problem.compute] if name in ("y", "dx") else "fp32"
        assert (found.dtype, found.shape) == (DTYPES[fmt], wanted.shape), name
        of_operands = 0 if name == "dbias" else {"tf32": 2.001 * 2.0**-11, "fp32": 2.0**-21}.get(problem.compute, 0)
        of_sum = (of_operands + (count + 8) * 2.0**-23) * size
        bound = of_sum + ROUNDOFF[fmt] * (np.abs(wanted) + of_sum) + (2.0**-25 if fmt == "fp16" else 0)
        assert (np.abs(found.astype(np.float64) - wanted) <= bound).all(), (name, problem.geometry)


@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.full)])
@pytest.mark.parametrize("emulate", [None, "h100", "a100"])
def test_any_convolution_is_within_its_bound_of_float64(rng, emulate, count):
    for _ in range(count):
        problem = random_problem(rng)
        assert_within_bound(problem, problem.results(backends.NumPy(), emulate=emulate))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [40, pytest.param(500, marks=pytest.mark.full)])
def test_any_convolution_on_a_gpu_has_the_bits_of_emulate(rng, count):
    gpu = backends.CuPy()
    for _ in range(count):
        problem = random_problem(rng)
        expected = problem.results(backends.NumPy(), emulate=gpu.model)
        for found, wanted in zip(problem.results(gpu), expected, strict=True):
            assert_same_bits(found, wanted)


def unfolded(x, taps, stride, padding):
    """Rows of (image, row, column), and columns of (filter row, filter column, channel), with 8 or more channels."""
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % 8), (padding, padding), (padding, padding)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (2, 3))[:, :, ::stride, ::stride]
    return windows.transpose(0, 2, 3, 4, 5, 1).reshape(-1, taps * taps * padded.shape[1])


@pytest.mark.parametrize("compute", STORED)
@pytest.mark.parametrize("channels", [3, 24, 48])
def test_it_has_the_bits_of_a_matmul_of_the_unfolded_input(processor, rng, compute, channels):
    x, weight = (normal(rng, shape, STORED[compute], 4) for shape in ((2, channels, 9, 8), (16, channels, 3, 3)))
    bias, options = normal(rng, 16), {"compute": compute, "out_dtype": "fp32"}
    y = mxp.conv2d(*map(processor.put, (x, weight, bias)), stride=2, padding=1, **options, **processor.tensor_cores)
    expected = mxp.matmul(
        unfolded(x, 3, 2, 1), unfolded(weight, 3, 1, 0).T, bias=bias, emulate=processor.model, **options
    )
    assert_same_bits(processor.get(y).transpose(0, 2, 3, 1).reshape(expected.shape), expected)


@pytest.mark.parametrize(("compute", "taps"), [("bf16", 3), ("bf16", 1), ("tf32", 3)])
def test_the_weights_gradient_is_a_pairwise_sum_of_runs_of_512_pixels(processor, rng, compute, taps):
    x, dy = (normal(rng, (3, 8, 25, 24), STORED[compute], 4) for _ in range(2))
    arrays = map(processor.put, (dy, x, np.zeros((8, 8, taps, taps), x.dtype)))
    found = mxp.conv2d_backward(*arrays, padding=taps // 2, compute=compute, **processor.tensor_cores)[1]
    left, right = unfolded(dy, 1, 1, 0).T, unfolded(x, taps, 1, taps // 2)
    options = {"compute": compute, "out_dtype": "fp32", "emulate": processor.model}
    runs = [mxp.matmul(left[:, i : i + 512], right[i : i + 512], **options) for i in range(0, len(right), 512)]
    assert_same_bits(processor.get(found).transpose(0, 2, 3, 1).reshape(8, -1), mxp.sum(np.stack(runs), 0))


def exact_case(rng, x_shape=(2, 32, 6, 5), weight_shape=(16, 32, 3, 3), fmt="bf16", **geometry):
    """x, the weight, the bias and dy, and then the four results, for integers that every order sums exactly."""
    torch = pytest.importorskip("torch")
    x, weight, bias = (integers(rng, shape, fmt) for shape in (x_shape, weight_shape, weight_shape[0]))
    shape = torch.nn.functional.conv2d(torch.empty(x_shape), torch.empty(weight_shape), **geometry).shape
    arrays = x, weight, bias, integers(rng, tuple(shape), fmt)
    y, dx, dweight, dbias = by_pytorch(*arrays, **geometry)
    wide = np.float64 if fmt == "fp64" else np.float32
    return arrays, (y.astype(x.dtype), dx.astype(x.dtype), dweight.astype(wide), dbias.astype(wide))


def assert_exact(backend, arrays, expected, **options):
    x, weight, bias, dy = map(backend.put, arrays)
    options |= backend.options
    results = mxp.conv2d(x, weight, bias, **options), *mxp.conv2d_backward(dy, x, weight, **options)
    for found, wanted in zip(map(backend.get, results), expected, strict=True):
        assert found.dtype == wanted.dtype
        np.testing.assert_array_equal(found.astype(np.float64), wanted.astype(np.float64), strict=True)


def test_every_library_gets_its_own_arrays(backend, rng):
    assert_exact(backend, *exact_case(rng, stride=2, padding=1), stride=2, padding=1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "geometry"),
    [
        ((32, 6, 5), (16, 32, 3, 3), {}),
        ((2, 32, 6, 5), (16, 32, 2, 4), {"padding": "same", "dilation": (3, 1)}),
        ((2, 32, 6, 5), (16, 32, 2, 4), {"padding": "valid"}),
        ((0, 32, 6, 5), (16, 32, 3, 3), {}),
        ((1, 32, 1, 1), (32, 32, 1, 1), {}),
        ((1, 1, 1, 1), (1, 1, 1, 1), {"padding": 3, "stride": 2}),
        ((1, 32, 2, 2), (32, 32, 1, 1), {"padding": 1, "stride": 3}),
        ((1, 32, 6, 5), (32, 32, 6, 5), {"stride": 100_000}),
        ((2, 6, 7, 7), (12, 1, 3, 3), {"groups": 6, "padding": [1, 2]}),
        ((1, 32, 1, 300), (32, 32, 1, 3), {"stride": (1, 4)}),
    ],
)
def test_unusual_shapes(processor, rng, x_shape, weight_shape, geometry):
    assert_exact(processor, *exact_case(rng, x_shape, weight_shape, **geometry), **geometry)


@pytest.mark.parametrize("fmt", ["bf16", "fp32", "fp64"])
@pytest.mark.parametrize("groups", [1, 2])
def test_the_cpu_works_through_many_panels(rng, fmt, groups):
    geometry = {"padding": 2, "groups": groups}
    assert_exact(
        backends.NumPy(), *exact_case(rng, (3, 32, 50, 50), (6, 32 // groups, 5, 5), fmt, **geometry), **geometry
    )


@pytest.mark.gpu
def test_a_gpu_works_through_many_panels(rng):
    geometry = {"padding": 2, "groups": 2}
    assert_exact(backends.Device(), *exact_case(rng, (1, 24, 50, 50), (2, 12, 5, 5), **geometry), **geometry)


def test_reversed_broadcast_and_misaligned_inputs(rng):
    (x, weight, bias, _), (y, *_) = exact_case(rng)
    for device in ["cpu", "cuda"][: 1 + mxp.cuda_available()]:
        flipped = mxp.conv2d(x[:, ::-1, ::-1], misaligned(weight)[:, ::-1, ::-1], misaligned(bias), device=device)
        np.testing.assert_array_equal(flipped[:, :, ::-1], y)
        np.testing.assert_array_equal(mxp.conv2d(np.broadcast_to(x[0], x.shape), weight, bias, device=device)[1], y[0])


@pytest.mark.parametrize("layout", ["first", "last", "window", "odd", "gaps"])
@pytest.mark.parametrize("backend", backends.cases(backends.NumPy, backends.CuPy), indirect=True)
def test_out_may_be_any_view_and_nothing_around_it_is_written(backend, rng, layout):
    arrays, (y, *_) = exact_case(rng)
    expected = laid_out(y, layout)
    frame = backend.put(poison(expected.frame.shape, BF16))
    out = frame[expected.window].transpose(*expected.order)
    assert mxp.conv2d(*map(backend.put, arrays[:3]), out=out) is out
    assert_same_bits(backend.get(frame), expected.frame)


@pytest.mark.parametrize("x_last", [False, True])
@pytest.mark.parametrize("weight_last", [False, True])
def test_results_have_pytorchs_layouts(rng, x_last, weight_last):
    torch = pytest.importorskip("torch")
    formats = torch.contiguous_format, torch.channels_last
    x = torch.randn(2, 8, 6, 5).contiguous(memory_format=formats[x_last])
    weight = torch.randn(4, 8, 3, 3).contiguous(memory_format=formats[weight_last])
    y = mxp.conv2d(x, weight)
    assert y.stride() == torch.nn.functional.conv2d(x, weight).stride()
    dx, dweight, _ = mxp.conv2d_backward(y, x, weight)
    assert (dx.stride(), dweight.stride()) == (x.stride(), weight.stride())


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "tf32"])
def test_autocast_rounds_the_operands(processor, rng, fmt):
    x, weight, dy = (processor.put(normal(rng, shape)) for shape in ((1, 8, 5, 5), (8, 8, 3, 3), (1, 8, 3, 3)))
    options = processor.tensor_cores
    with mxp.autocast(fmt):
        found = mxp.conv2d(x, weight, **options), *mxp.conv2d_backward(dy, x, weight, **options)
    dy_low, *low = (mxp.cast(each, fmt) for each in (dy, x, weight))
    assert_same_bits(processor.get(found[0]), processor.get(mxp.conv2d(*low, compute=fmt, **options)))
    assert found[1].dtype == np.float32
    assert_same_bits(
        processor.get(found[2]), processor.get(mxp.conv2d_backward(dy_low, *low, compute=fmt, **options)[1])
    )


def test_float32_keeps_its_accuracy_by_default(processor, rng):
    x, weight, bias, dy = (normal(rng, shape) for shape in ((2, 64, 8, 8), (32, 64, 3, 3), 32, (2, 32, 6, 6)))
    placed, options = list(map(processor.put, (dy, x, weight, bias))), processor.tensor_cores
    results = mxp.conv2d(*placed[1:], **options), *mxp.conv2d_backward(*placed[:3], **options)
    for found, exact in zip(results, by_pytorch(x, weight, bias, dy), strict=True):
        assert np.linalg.norm(processor.get(found) - exact) < 1e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize("wanted", range(3))
def test_output_mask_leaves_gradients_out(rng, wanted):
    (x, weight, _, dy), (_, *expected) = exact_case(rng)
    gradients = mxp.conv2d_backward(dy, x, weight, output_mask=[i == wanted for i in range(3)])
    assert [each is not None for each in gradients] == [i == wanted for i in range(3)]
    np.testing.assert_array_equal(gradients[wanted], expected[wanted])


def test_a_non_finite_pixel_reaches_its_windows_and_no_others(processor):
    x, weight = np.ones((2, 48, 8, 8), BF16), np.ones((8, 48, 3, 3), BF16)
    x[0, 47, 7, 7], x[1, 0, 0, 3] = np.inf, np.nan
    y = processor.get(mxp.conv2d(processor.put(x), processor.put(weight), padding=1)).astype(np.float32)
    assert np.isposinf(y[0, :, 6:, 6:]).all()
    assert np.isnan(y[1, :, :2, 2:5]).all()
    assert (~np.isfinite(y)).sum() == 8 * (4 + 6)


def channels_last(rng, *shape):
    return laid_out(normal(rng, shape, "bf16"), "last")


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "taps", "stride"), [(32, 3, 1), (32, 3, 2), (3, 7, 2)])
def test_a_gpu_takes_no_scratch_the_size_of_the_unfolded_input(rng, channels, taps, stride):
    gpu, pool, side = backends.CuPy(), pytest.importorskip("cupy").cuda.MemoryPool(), 32 // stride
    shapes = (2, channels, 32, 32), (32, channels, taps, taps), (2, 32, side, side)
    x, weight, dy = (channels_last(rng, *shape).on(gpu) for shape in shapes)
    peak = 0

    def allocate(size):
        nonlocal peak
        memory = pool.malloc(size)
        peak = max(peak, pool.used_bytes())
        return memory

    unfolded_bytes, geometry = 2 * side**2 * weight[0].nbytes, {"stride": stride, "padding": taps // 2}
    with gpu.cupy.cuda.using_allocator(allocate):
        y = mxp.conv2d(x, weight, **geometry)
        # The stem's input and weight are repacked with 8 channels.
        assert peak - y.nbytes <= (0 if channels == 32 else (x.nbytes + 2 * weight.nbytes) * 8 // 3 + 2048)
        gradients = mxp.conv2d_backward(dy, x, weight, output_mask=(channels > 3, True, True), **geometry)
    assert peak - y.nbytes - sum(each.nbytes for each in gradients if each is not None) < 0.6 * unfolded_bytes


def test_the_cpus_panels_are_bounded(rng):
    x, weight = (channels_last(rng, *shape).on(backends.NumPy()) for shape in ((8, 64, 96, 96), (8, 64, 5, 5)))
    tracemalloc.start()
    y = mxp.conv2d(x, weight, padding=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert y.nbytes < peak < y.nbytes + (40 << 20) < 25 * x.nbytes / 4


X, W, DY = np.ones((2, 4, 5, 6), BF16), np.ones((6, 4, 3, 3), BF16), np.ones((2, 6, 3, 4), BF16)

BAD = [
    ({"weight": np.ones((6, 4, 8, 3), BF16), "padding": 1}, ValueError, "weight has .* spans 8 rows.* only 7 with its"),
    ({"dilation": (1, 3)}, ValueError, "weight has .* spans 7 columns at dilation 3"),
    ({"x": X[:, :3]}, ValueError, r"x has 3 channels.* weight has shape \(6, 4, 3, 3\).* with 4 channels"),
    ({"x": X.transpose(0, 2, 3, 1)}, ValueError, r"x has 5 channels.*moveaxis"),
    ({"groups": 2}, ValueError, "groups is 2; pass an x with 8 channels"),
    ({"groups": 4}, ValueError, "groups is 4, but weight .* divisor of its 6 filters"),
    ({"groups": 0}, ValueError, "groups is 0"),
    ({"stride": 0}, ValueError, "stride is 0; pass an integer from 1"),
    ({"stride": (1, 0)}, ValueError, r"stride is \(1, 0\)"),
    ({"stride": (1, 1, 1)}, TypeError, "stride is .* two for the height and the width"),
    ({"stride": 1.0}, TypeError, "stride is 1.0"),
    ({"stride": 2, "padding": "same"}, ValueError, "padding is 'same' but stride is 2"),
    ({"padding": -1}, ValueError, "padding is -1; pass 'same', 'valid', an integer from 0"),
    ({"padding": "full"}, ValueError, "padding is 'full'"),
    ({"padding": 2**24}, ValueError, r"x has shape .* about 2\^31 pixels"),
    ({"dilation": 0}, ValueError, "dilation is 0"),
    ({"x": X[0, 0]}, ValueError, r"x has shape \(5, 6\); pass .*\(N, C, H, W\)"),
    ({"x": X[:, :, :0], "padding": 2}, ValueError, "x has shape .* a pixel or more"),
    ({"weight": W[0]}, ValueError, r"weight has shape \(4, 3, 3\)"),
    ({"weight": W[:0]}, ValueError, "weight has shape .* with no 0"),
    ({"weight": W.astype(np.float16)}, TypeError, "is bf16 and weight is fp16; pass compute="),
    ({"x": X.astype(np.uint8)}, TypeError, "x has dtype uint8"),
    ({"x": mxp.cast(X, "e4m3")}, TypeError, "x has dtype float8_e4m3fn; cast it"),
    ({"weight": mxp.quantize(W)}, TypeError, "weight is a Quantized"),
    ({"x": X.astype(np.float64), "emulate": "h100"}, TypeError, "x is float64, which tensor cores must round"),
    ({"emulate": "v100"}, ValueError, "emulate is 'v100', which has no bf16"),
    ({"compute": "e4m3"}, ValueError, "compute is 'e4m3'"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD)
def test_bad_arguments_are_named(changes, error, message):
    out = poison(DY.shape, BF16)
    with pytest.raises(error, match=f"^conv2d: .*{message}"):
        mxp.conv2d(**{"x": X, "weight": W, **changes}, out=out)
    assert_same_bits(out, poison(DY.shape, BF16))
    with pytest.raises(error, match=f"^conv2d_backward: .*{message}"):
        mxp.conv2d_backward(DY, **{"x": X, "weight": W, **changes})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: mxp.conv2d(X, W, np.ones(4, BF16)),
            ValueError,
            r"bias has shape \(4,\); pass an array of shape \(6,\)",
        ),
        (lambda: mxp.conv2d(X, W, np.ones(6)), TypeError, "bias has dtype float64"),
        (lambda: mxp.conv2d(X, W, out=DY[:1]), ValueError, "out has shape"),
        (lambda: mxp.conv2d(X, W[:4], padding=1, out=X), ValueError, "out overlaps x"),
        (lambda: mxp.conv2d(X, W, out_dtype="fp64"), ValueError, "out_dtype is 'fp64'"),
        (lambda: mxp.conv2d_backward(DY, X, W, padding=1), ValueError, r"dy has shape .* \(2, 6, 5, 6\)"),
        (lambda: mxp.conv2d_backward(DY, X, W, output_mask=True), TypeError, "output_mask is True; pass three flags"),
    ],
)
def test_bad_results_and_gradients_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
