"""What only CUDA tensors show: waits, streams, graphs, and arguments on the wrong device."""

import contextlib
import copy
import gc

import pytest

import mixprec as mxp
from mixprec._core import device as _device
from support import backends
from support.torch_tools import ALL_RECIPES, NEEDS_CUDA, assert_same, batch, mxt, network, no_waiting, results, torch

pytestmark = NEEDS_CUDA


def captured(work):
    gc.collect()  # Freeing an earlier test's GPU memory would spoil the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def parameter(device="cuda", dtype=torch.float32):
    weight = torch.nn.Parameter(torch.linspace(1, 2, 9).to(device, dtype))
    weight.grad = torch.linspace(-1, 3, 9).to(device, dtype)
    return weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_settings_on_the_gpu_need_no_wait_and_a_replay_follows_them(dtype):
    lr, beta1, beta2 = settings = [torch.tensor(0.5, dtype=dtype, device="cuda") for _ in range(3)]
    ours, theirs = [parameter() for _ in range(2)], [parameter("cpu") for _ in range(2)]
    optimizer = mxt.AdamW([{"params": ours[:1]}, {"params": ours[1:], "lr": 0.125}], lr, (beta1, beta2))
    reference = torch.optim.AdamW([{"params": theirs[:1]}, {"params": theirs[1:], "lr": 0.125}], 0.5, (0.5, 0.5))
    with no_waiting():
        optimizer.step()
    reference.step()
    graph = captured(optimizer.step)
    for values in [(0.25, 0.75, 0.875), (0.0625, 0.25, 0.5)]:
        for tensor, value in zip(settings, values, strict=True):
            tensor.fill_(value)
        reference.param_groups[0]["lr"] = values[0]
        for group in reference.param_groups:
            group["betas"] = values[1:]
        for weight in (*ours, *theirs):
            weight.grad.add_(1)
        graph.replay()
        reference.step()
        torch.testing.assert_close(ours, theirs, check_device=False)


def test_a_scheduler_drives_a_captured_step():
    weight = parameter()
    weight.grad.fill_(1)
    optimizer = mxt.AdamW([weight], torch.tensor(0.5, device="cuda"), weight_decay=0)
    schedule, start = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), weight.detach().clone()
    optimizer.step()
    graph = captured(optimizer.step)
    for _ in range(2):
        schedule.step()
        graph.replay()
    torch.testing.assert_close(weight.detach(), start - (0.5 + 0.25 + 0.125))


@pytest.mark.parametrize("kind", ["number", "tensor"])
def test_replays_follow_schedulers_assignments_and_loads(kind):
    ours, theirs = parameter(), parameter("cpu")
    optimizer = mxt.AdamW([ours], 0.5 if kind == "number" else torch.tensor(0.5, device="cuda"))
    reference = torch.optim.AdamW([theirs], 0.5)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(each, 0.5, 10) for each in (optimizer, reference)]
    optimizer.step(), reference.step()
    for schedule in schedules:
        schedule.step()
    graph = captured(optimizer.step)

    def replay():
        for weight in (ours, theirs):
            weight.grad.neg_().add_(1)
        graph.replay(), reference.step()
        torch.testing.assert_close(ours, theirs, check_device=False)

    for _ in range(3):
        replay()
        with no_waiting() if kind == "number" else contextlib.nullcontext():
            schedules[0].step()
        schedules[1].step()
    for each in (optimizer, reference):
        each.param_groups[0]["lr"] = 0.03125
    replay()
    for each in (optimizer, reference):
        each.param_groups[0].update(lr=0.125, betas=(0.25, 0.5))
    replay()
    reference.param_groups[0]["lr"] = torch.tensor(0.25)
    optimizer.load_state_dict(reference.state_dict())
    replay()
    for each in (optimizer, reference):
        each.param_groups[0]["lr"] = 0.0625
    replay()
    assert type(copy.deepcopy(optimizer).param_groups[0]) is type(optimizer.state_dict()["param_groups"][0]) is dict


def test_settings_that_a_graph_cannot_follow_are_refused_or_warned_of():
    optimizer, on_cpu = mxt.AdamW([parameter()], 0.5), mxt.AdamW([parameter()], torch.tensor(0.5))
    optimizer.step(), on_cpu.step()

    def work():
        optimizer.step()
        with pytest.raises(ValueError, match="would set it again; set it between replays"):
            optimizer.param_groups[0]["lr"] = 0.25
        with pytest.raises(ValueError, match="is a CPU tensor, which the replays"):
            on_cpu.step()

    graph, group = captured(work), optimizer.param_groups[0]
    for value, message in [(-1.0, "lr is -1"), (torch.tensor(0.25, device="cuda"), "would not follow a tensor")]:
        with pytest.raises(ValueError, match=message):
            group["lr"] = value
    assert group["lr"] == 0.5
    with pytest.warns(RuntimeWarning, match="has captured weight_decay, and its replays keep the old value") as seen:
        group["weight_decay"] = 0.5
    assert seen[0].filename == __file__
    del graph


def test_a_schedule_may_end_a_rounding_error_below_zero():
    weight = parameter()
    optimizer = mxt.AdamW([weight], torch.tensor(1e-3, device="cuda"))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, 0.0, 7)
    for _ in range(7):
        optimizer.step(), schedule.step()
    assert optimizer.param_groups[0]["lr"] < 0
    before = weight.detach().clone()
    optimizer.step()
    assert_same(weight.detach(), before)


def test_a_rate_on_the_gpu_serves_parameters_on_the_cpu():
    ours, theirs = parameter("cpu"), parameter("cpu")
    mxt.AdamW([ours], torch.tensor(0.25, device="cuda")).step()
    torch.optim.AdamW([theirs], 0.25).step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("place", "value"), [(0, -0.125), (1, 1.5), (2, -0.5)])
def test_a_bad_setting_on_the_gpu_is_refused_at_first_and_later_gives_nan(place, value):
    weight, settings = parameter(), [torch.tensor(0.5, device="cuda") for _ in range(3)]
    optimizer = mxt.AdamW([weight], settings[0], settings[1:])
    settings[place].fill_(value)
    with pytest.raises(ValueError, match=f"is {value}; pass"):
        mxt.AdamW([weight], settings[0], settings[1:])
    optimizer.step()
    assert weight.isnan().all()


OPTIMIZERS = {
    "mixprec": lambda weights, fused: mxt.AdamW(weights, 0.125),
    "adamw": lambda weights, fused: torch.optim.AdamW(weights, 0.125, fused=fused),
    "sgd": lambda weights, fused: torch.optim.SGD(weights, 0.125, fused=fused),
    "momentum": lambda weights, fused: torch.optim.SGD(weights, 0.125, momentum=0.5, dampening=0.5, fused=fused),
}


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_scaled_step_waits_for_nothing_and_skips_an_overflow(name, unscales):
    ours, theirs, scaler = parameter(), parameter("cpu"), mxt.GradScaler()
    optimizer, reference = OPTIMIZERS[name]([ours], True), OPTIMIZERS[name]([theirs], False)

    def step(factor):
        optimizer.zero_grad()
        scaler.scale(ours.square().sum() * factor).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    step(1e36), step(1)  # The very first step overflows.
    with no_waiting():
        step(1e36), step(2)
    for factor in (1, 2):
        theirs.grad = 2 * factor * theirs.detach()
        reference.step()
    torch.testing.assert_close(ours, theirs, check_device=False)
    assert scaler.get_scale() == 2**14
    assert not {"found_inf", "grad_scale"} & vars(optimizer).keys()


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self):
        return self.inner.step()


@pytest.mark.parametrize("kind", ["wrapped", "unfused group"])
def test_an_optimizer_that_only_looks_fused_skips_an_overflow(kind):
    weight, scaler = parameter(), mxt.GradScaler()
    optimizer = torch.optim.SGD([{"params": [weight], "fused": kind == "wrapped"}], 0.5, fused=True)
    optimizer, expected = Wrapper(optimizer) if kind == "wrapped" else optimizer, weight.detach() - 0.5
    for factor in (1e36, 1):
        weight.grad = None
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(weight.detach(), expected)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_a_layer_has_the_bits_of_the_emulated_one(recipe):
    model = backends.gpu_model()
    torch.manual_seed(0)
    emulated = mxt.Linear(37, 131, dtype=torch.bfloat16, recipe=recipe, emulate="auto")
    assert emulated.emulate == model
    layer = mxt.convert(copy.deepcopy(emulated), recipe).cuda()
    for step in range(3):
        x = batch(step, torch.bfloat16)
        assert_same([tensor.cpu() for tensor in results(layer, x.cuda())], results(emulated, x))


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_a_whole_step_waits_for_nothing_and_replays(recipe):
    x, labels = batch(0, torch.bfloat16).cuda(), torch.arange(19, device="cuda")

    def training():
        model = torch.nn.Sequential(network(recipe), mxt.RMSNorm(37)).to("cuda", torch.bfloat16)
        optimizer, scaler = mxt.AdamW(model.parameters(), max_grad_norm=1), mxt.GradScaler(growth_interval=2)

        def step():
            optimizer.zero_grad()
            scaler.scale(mxt.cross_entropy(model(x), labels)).backward()
            scaler.step(optimizer)
            scaler.update()

        return step, lambda: [model.state_dict(), mxt.scaling_state_dict(model), scaler.state_dict()]

    (step, state), (eager_step, eager_state) = training(), training()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # As PyTorch asks of a warm-up.
        step()
    torch.cuda.synchronize()
    eager_step()
    graph = captured(step)
    for seed in (1, 2):
        x.copy_(batch(seed))
        graph.replay()
        with no_waiting():
            eager_step()
    assert_same(state(), eager_state())
    assert eager_state()[2]["scale"] == 2**17


def test_micro_batches_on_a_side_stream_have_the_bits_of_one_stream():
    def run(stream):
        model, one = network("delayed").cuda(), torch.ones((), device="cuda")
        batches = [batch(0).cuda() * size for size in (1, 0.5, 4, 0.125)]
        torch.cuda.synchronize()
        for x in batches:
            with torch.cuda.stream(stream):
                loss = model(x).square().sum()
            torch.cuda._sleep(10**7)
            loss.backward(one)
        stream.synchronize()
        torch.cuda.synchronize()
        return [[weight.grad for weight in model.parameters()], mxt.scaling_state_dict(model)]

    expected = run(torch.cuda.default_stream())
    assert_same(run(torch.cuda.Stream()), expected)
    assert all(state["amax_history"].count_nonzero() == 4 for state in expected[1].values())


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_cached_weights_serve_two_streams(recipe):
    layer, x = mxt.Linear(37, 64, device="cuda", recipe=recipe).eval(), batch(0).cuda()
    streams, outputs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    with mxt.cached_weights(), torch.no_grad():
        for stream, cycles in zip(streams, (10**8, 0), strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles)
                outputs.append(layer(x))
    for stream in reversed(streams):
        stream.synchronize()
    assert_same(outputs, [layer(x).detach()] * 2)


@pytest.mark.parametrize("writer", ["mixprec", "pytorch", "plain"])
def test_cached_weights_see_a_replay(writer):
    layer, x = mxt.Linear(37, 64, device="cuda"), batch(0).cuda()
    layer(x).sum().backward()
    write = {
        "mixprec": mxt.AdamW([layer.weight], 0.1).step,
        "pytorch": torch.optim.AdamW([layer.weight], 0.1, fused=True, capturable=True).step,
        "plain": lambda: layer.weight.detach().mul_(2),
    }[writer]
    write()
    replay, method = captured(write).replay, vars(torch._C._CUDAGraph)["replay"]
    with torch.no_grad():
        with mxt.cached_weights():
            with mxt.cached_weights():
                before = layer(x)
            replay()
            after = layer(x)
        assert_same(after, layer(x))
    assert not torch.equal(before, after)
    assert vars(torch._C._CUDAGraph)["replay"] is method


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_a_layer_that_was_captured_moves_to_the_cpu(keeps_graph):
    layer, x = mxt.Linear(37, 8, device="cuda", recipe="delayed"), batch(0).cuda()
    graphs = [captured(lambda: layer(x))]
    graphs[0].replay()
    torch.cuda.synchronize()
    if not keeps_graph:
        graphs.clear()
    twin = copy.deepcopy(layer.cpu())
    for step in (1, 2):
        assert_same(results(layer, batch(step)), results(twin, batch(step)))
    assert_same(mxt.scaling_state_dict(layer), mxt.scaling_state_dict(twin))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_workers_draw_noise_after_a_capture():
    x = torch.ones(8, device="cuda")
    graph = captured(lambda: mxp.cast(x, "bf16", rounding="stochastic"))
    graph.replay()
    loader = torch.utils.data.DataLoader(
        torch.full((1, 1000), 1 + 2**-8),
        num_workers=1,
        multiprocessing_context="fork",
        collate_fn=lambda rows: mxp.cast(rows[0], "bf16", rounding="stochastic"),
    )
    (rounded,) = loader
    assert set(rounded.tolist()) == {1, 1 + 2**-7}


def test_refusals_name_the_users_own_arguments():
    host, gpu, half_moved = torch.ones(4, 8), torch.ones(4, 8, device="cuda"), mxt.Linear(8, 8, device="cuda")
    half_moved.bias = torch.nn.Parameter(torch.zeros(8))
    for call, message in [
        (lambda: mxt.Linear(8, 8, device="cuda")(host), "Linear: input is on cpu but weight is on cuda:0"),
        (lambda: mxt.Linear(8, 8)(gpu), "Linear: input is on cuda:0 but weight is on cpu"),
        (lambda: half_moved(gpu), "Linear: input is on cuda:0 but bias is on cpu"),
        (lambda: mxt.Linear(8, 8, emulate="h100").cuda()(gpu), "Linear: emulate='h100' runs on the CPU, but the layer"),
        (lambda: mxt.LayerNorm(8)(gpu), "layer_norm: input is on cuda:0 but weight is on cpu"),
        (lambda: mxt.layer_norm(host, (8,), None, gpu[0]), "layer_norm: input is on cpu but bias is on cuda:0"),
        (lambda: mxt.RMSNorm(8, device="cuda")(host), "rms_norm: input is on cpu but weight is on cuda:0"),
        (lambda: mxt.cross_entropy(gpu, torch.arange(4)), "cross_entropy: input is on cuda:0 but target is on cpu"),
    ]:
        with pytest.raises(ValueError, match=f"^{message}"):
            call()


def test_a_build_without_cuda_is_named_by_the_layer(monkeypatch):
    layer, x = mxt.Linear(8, 8, device="cuda"), torch.ones(4, 8, device="cuda")
    monkeypatch.setattr(_device, "gpu_count", lambda: (0, "this build of mixprec has no CUDA"))
    for call, function in [(layer, "Linear"), (mxt.softmax, "softmax")]:
        with pytest.raises(ValueError, match=f"^{function}: input needs a GPU, but this build"):
            call(x)
