"""Several GPUs in one process."""

import copy
import importlib

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from reference import philox
from reference import rounding as reference
from support import backends
from support.checks import BF16, assert_same_bits, assert_values, normal
from support.streams import CuPyStreams, TorchStreams

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def two_gpus():
    if _native.device_count()[0] < 2:
        pytest.skip("needs two GPUs")
    yield
    assert _native.current_device() == 0


class DeviceOnTwo(backends.Device):
    def put_on(self, device, x):
        return mxp.to_device(np.array(x), device)

    def device_of(self, x):
        return x.device


class CuPyOnTwo(CuPyStreams):
    def __init__(self):
        super().__init__()
        # CuPy's asynchronous allocator frees on the current GPU's default stream, whichever GPU has the memory.
        self.cupy.cuda.set_allocator(self.cupy.get_default_memory_pool().malloc)

    def on(self, device):
        return self.cupy.cuda.Device(device)

    def put_on(self, device, x):
        with self.on(device):
            return self.put(x)

    def device_of(self, x):
        return x.device.id

    def fetch(self, x):
        with x.device:
            return super().fetch(x)


class TorchOnTwo(TorchStreams):
    def on(self, device):
        return self.torch.cuda.device(device)

    put_on = CuPyOnTwo.put_on

    def device_of(self, x):
        return x.get_device()


@pytest.fixture(params=backends.cases(DeviceOnTwo, CuPyOnTwo, TorchOnTwo))
def library(request):
    return request.param()


@pytest.fixture(params=backends.cases(CuPyOnTwo, TorchOnTwo))
def gpu(request):
    """The libraries that have streams and graphs."""
    return request.param()


@pytest.fixture
def tools():
    TorchOnTwo()
    return importlib.import_module("support.torch_tools")


def product(x, **options):
    return mxp.matmul(mxp.quantize(x, block=(1, 128)), mxp.quantize(x, block=(128, 128)).T, **options)


EXACT = {
    "cast": lambda x: mxp.cast(x.T, "e4m3", rounding="stochastic", rng=mxp.Generator(1)),
    "quantize": lambda x: mxp.quantize(x).dequantize("bf16"),
    "quantize_with_transpose": lambda x: mxp.quantize_with_transpose(x, block=(1, 128))[1].data,
    "delayed": lambda x: mxp.DelayedScaling().quantize(x).data,
    "sum": lambda x: mxp.sum(x, 0),
}


@pytest.mark.parametrize("name", EXACT)
def test_each_gpu_gives_the_bits_of_the_cpu(library, rng, name):
    x = normal(rng, (40, 264), "bf16")
    for device in (1, 0, 1):  # The last is a repeat of the first.
        result = EXACT[name](library.put_on(device, x))
        assert library.device_of(result) == device
        assert_same_bits(library.get(result), EXACT[name](x))


def test_products_and_fp32_ops_run_on_the_second_gpu(library, rng):
    x, model = normal(rng, (40, 264), "bf16"), backends.gpu_model()
    exponentials = np.exp(x.astype(np.float64))
    for device in (0, 1):
        there = library.put_on(device, x)
        results = [product(there), mxp.matmul(there, there.T), mxp.softmax(there, out_dtype="fp32")]
        assert list(map(library.device_of, results)) == [device] * 3
        assert_same_bits(library.get(results[0]), product(x, emulate=model))
        assert_same_bits(library.get(results[1]), mxp.matmul(x, x.T, emulate=model))
        np.testing.assert_allclose(library.get(results[2]), exponentials / exponentials.sum(1)[:, None], rtol=1e-5)


def test_host_arrays_go_through_the_gpu_that_is_named(rng, monkeypatch):
    x, devices, allocate = normal(rng, 100), set(), _native.Allocation
    monkeypatch.setattr(_native, "Allocation", lambda device, *rest: devices.add(device) or allocate(device, *rest))
    assert_same_bits(mxp.cast(x, "bf16", device="cuda:1"), x.astype(BF16))
    assert devices == {1}


def test_arrays_move_between_gpus_but_do_not_mix(library):
    first, second = (library.put_on(device, np.float32([1, 3]) + device) for device in (0, 1))
    moved = mxp.asarray(second, like=first)
    assert library.device_of(moved) == 0
    assert_values(library.get(moved), [2, 4])
    with pytest.raises(ValueError, match=r"out is a \w+ array on GPU 0 but x is a \w+ array on GPU 1"):
        mxp.cast(second, "fp32", out=first)


def test_an_optimizer_steps_on_the_second_gpu(library, rng):
    host, grad = normal(rng, 9000, "bf16"), normal(rng, 9000, "fp16")
    there = library.put_on(1, host)
    for weight, gradient in ((host, grad), (there, library.put_on(1, grad))):
        optimizer, scaler = mxp.AdamW([weight], 0.1, update="stochastic", max_grad_norm=1), mxp.LossScaler(2)
        for _ in range(2):
            optimizer.step([gradient], scaler)
    assert_same_bits(library.get(there), host)


def test_state_goes_back_and_forth_without_a_wait(library, monkeypatch):
    scaling, scaler, results = mxp.DelayedScaling(history=1), mxp.LossScaler(1, growth_interval=1), []
    inputs = [library.put_on(step % 2, np.float32([amax])) for step, amax in enumerate((1, 4, 2, 8, 1))]
    copies = _native.host_copy_count()
    with monkeypatch.context() as patch:
        for name in ("synchronize_device", "download", "upload"):
            patch.delattr(_native, name)
        for x in inputs:
            results.append((scaling.quantize(x).scale, scaler.scale_loss(x), scaler.scale_array))
            scaling.update(), scaler.update(False)
    assert _native.host_copy_count() == copies
    assert [round(1 / float(library.get(each[0]))) for each in results] == [448, 448, 112, 224, 56]
    assert [library.get(each[1]).item() for each in results] == [1, 8, 8, 64, 16]
    assert_values(np.stack([library.get(each[2]) for each in results[-2:]]), [np.nan, 32])


def test_state_follows_side_streams_from_gpu_to_gpu(gpu):
    scaler, results = mxp.LossScaler(1, growth_interval=1), []
    for device in (0, 1, 0, 1):
        with gpu.on(device), gpu.side_stream():
            x = gpu.put(np.float32([3]))
            gpu.keep_busy()
            results.append((x, scaler.scale_loss(x)))
            scaler.update(False)
    for device in (1, 0):
        with gpu.on(device):
            gpu.synchronize()
    assert [gpu.get(loss).item() for _, loss in results] == [3, 6, 12, 24]


def test_a_loss_reads_the_scale_before_it_moves_on(tools):
    torch, scaler, scaled = tools.torch, tools.mxt.GradScaler(), []
    losses = [torch.ones((), device=f"cuda:{device}") for device in (0, 1)]
    for loss in reversed(losses):
        scaler.scale(loss).item()
    for loss in losses:
        with torch.cuda.stream(torch.cuda.Stream(loss.device)):
            scaled.append(scaler.scale(loss))
    losses[0].item()  # This waits for the default stream alone, where the scale's old place is overwritten.
    for device in (0, 1):
        torch.cuda.synchronize(device)
    assert [loss.item() for loss in scaled] == [2**16] * 2


def test_state_joins_one_gpus_graph_and_serves_calls_on_the_other(gpu):
    scaler, x = mxp.LossScaler(2, growth_interval=1), [gpu.put_on(device, np.float32([3])) for device in (0, 1)]
    scaler.scale_loss(x[0])
    with gpu.on(1):
        _, replay = gpu.capture(lambda: (scaler.scale_loss(x[1]), scaler.update(False)))
    for expected in (12, 24):
        with gpu.on(1):
            replay()
        assert_values(gpu.get(scaler.scale_loss(x[0])), expected)

    def work():
        mxp.cast(x[0], "bf16")
        with pytest.raises(ValueError, match="part of a CUDA graph on GPU 1, and cannot join one on GPU 0"):
            scaler.scale_loss(x[0])

    gpu.capture(work)


def graphs_that_draw(gpu, x, generator):
    """A function that replays a stochastic cast on a GPU, and returns its result."""
    inputs, graphs = [gpu.put_on(device, x) for device in (0, 1)], []
    for device, there in enumerate(inputs):
        with gpu.on(device):
            graphs.append(gpu.capture(lambda x=there: mxp.cast(x, "bf16", rounding="stochastic", rng=generator)))

    def draw(device):
        with gpu.on(device):
            graphs[device][1]()
            return gpu.get(graphs[device][0])

    draw.inputs = inputs
    return draw


def test_the_default_generator_serves_graphs_on_both_gpus(gpu):
    draw = graphs_that_draw(gpu, np.full(1000, 1 + 2**-8, np.float32), None)
    results = [draw(device).astype(np.float32) for device in (0, 1, 0, 1)]
    for place, result in enumerate(results):
        assert set(result) == {1, 1 + 2**-7}
        assert all(0.4 < np.mean(result == earlier) < 0.6 for earlier in results[:place])


def test_a_second_gpu_branches_off_a_stream_that_resumes(gpu, rng):
    x, generator = normal(rng, 1000), mxp.Generator(5)
    seeds = [5, (5 + 2 * 0xD1342543DE82EF95) % 2**64]

    def expected(device, call):
        return reference.cast(
            x, "bf16", "stochastic", random_bits=philox.random_bits(x.shape, seeds[device], call=call)
        )

    draw = graphs_that_draw(gpu, x, generator)
    for device, call in [(1, 0), (0, 0), (1, 1)]:
        assert_same_bits(draw(device), expected(device, call))
    assert generator.state_dict() == {"seed": 5, "subsequence": 0, "call": 1, "call_on_gpu_1": 2}

    for each in (copy.deepcopy(generator), generator):
        for call in (2, 3):
            assert_same_bits(
                gpu.get(mxp.cast(draw.inputs[1], "bf16", rounding="stochastic", rng=each)), expected(1, call)
            )
        again = graphs_that_draw(gpu, x, each)
        assert_same_bits(again(1), expected(1, 4))
        assert_same_bits(again(0), expected(0, 1))

    generator.load_state_dict({"seed": 5, "subsequence": 0, "call": 0})
    assert_same_bits(draw(1), expected(1, 0))
    with pytest.raises(ValueError, match="state has a branch for GPU 0, which captured this generator first"):
        generator.load_state_dict({"seed": 5, "subsequence": 0, "call": 0, "call_on_gpu_0": 1})


@pytest.mark.parametrize("kind", ["one", "one for each GPU", "pytorch's fused"])
def test_a_model_on_two_gpus_trains_like_one_on_one_without_a_wait(tools, kind):
    torch, mxt = tools.torch, tools.mxt

    def train(second):
        model, x = tools.network("delayed"), tools.batch(0).cuda()
        model[0].cuda(), model[2].to(second)
        scaler, lr = mxt.GradScaler(growth_interval=2), torch.tensor(0.01, device="cuda")
        if kind == "one":
            optimizers = [mxt.AdamW(model.named_parameters(), lr, max_grad_norm=0.01)]
        elif kind == "one for each GPU":
            optimizers = [mxt.AdamW(model[index].named_parameters(str(index)), lr) for index in (0, 2)]
        else:
            optimizers = [torch.optim.AdamW(model.named_parameters(), 0.01, fused=True)]
        with tools.no_waiting():
            for step in range(4):
                model.zero_grad()
                scaler.scale(model[2](model[:2](x).to(second)).square().mean()).backward()
                if step == 1:
                    model[2].bias.grad.fill_(torch.inf)
                for optimizer in optimizers:
                    scaler.step(optimizer)
                scaler.update()
        return [weight.detach().cpu() for weight in model.parameters()], scaler.history

    (weights, history), expected = train("cuda:1"), train("cuda:0")
    torch.testing.assert_close(weights, expected[0])
    assert [(change.step, change.scale, change.tensor) for change in history] == [
        (1, 2**15, "2.bias"),
        (3, 2**16, None),
    ]


def test_a_layer_names_the_gpu_of_each_argument(tools):
    with pytest.raises(ValueError, match=r"^Linear: input is on cuda:0 but weight is on cuda:1"):
        tools.mxt.Linear(37, 8, device="cuda:1")(tools.batch(0).cuda())
