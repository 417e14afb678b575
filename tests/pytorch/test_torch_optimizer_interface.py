"""mixprec.torch.AdamW against the interface of torch.optim.AdamW, and what other libraries ask of it."""

import contextlib
import copy
import gc
import pickle
import signal

import pytest

import mixprec as mxp
from mixprec import _native
from support.torch_tools import DEVICES, NEEDS_CUDA, assert_same, batch, mxt, network, no_waiting, torch


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step).to(next(model.parameters()))).float().square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("device", DEVICES)
def test_any_number_of_loads_resume_bit_for_bit(device):
    unbroken, model = (network(dtype=torch.bfloat16).to(device) for _ in range(2))
    first, second = mxt.AdamW(unbroken.parameters()), mxt.AdamW(model.parameters())
    second.load_state_dict(second.state_dict())
    train(unbroken, first, range(2))
    model.load_state_dict(unbroken.state_dict())
    for _ in range(2):
        second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(unbroken, first, range(2, 4))
    train(model, second, range(2, 4))
    assert_same([model.state_dict(), second.state_dict()], [unbroken.state_dict(), first.state_dict()])


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning_clips_unscaled_gradients(precision):
    plugins = pytest.importorskip("lightning.pytorch.plugins")
    weight = torch.nn.Parameter(torch.zeros(4))
    optimizer, scaler = mxt.AdamW([weight]), torch.amp.GradScaler("cpu") if precision == "16-mixed" else None
    plugin = plugins.MixedPrecision(precision, "cpu", scaler)
    plugin._after_closure = lambda *_: plugin.clip_gradients(optimizer, 1.0)

    def closure():
        loss = 3 * weight.sum()
        (scaler.scale(loss) if scaler else loss).backward()
        return loss

    plugin.optimizer_step(optimizer, None, closure)
    assert optimizer.last_step.grad_norm == pytest.approx(1)
    assert optimizer.state[weight]["exp_avg"].tolist() == pytest.approx([0.05] * 4)


def test_lightnings_wrapper_shows_the_last_step():
    wrapper = pytest.importorskip("lightning.pytorch.core.optimizer").LightningOptimizer
    optimizer = mxt.AdamW((model := network()).parameters())
    train(model, optimizer, [0])
    assert wrapper(optimizer).last_step.grad_norm == optimizer.last_step.grad_norm > 0


def scaled_step(optimizer, scale):
    scaler = mxt.GradScaler(scale)
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)


def ones(*shape, **options):
    weight = torch.nn.Parameter(torch.ones(shape, **options))
    weight.grad = torch.ones_like(weight)
    return weight


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("our_scaler", [False, True])
def test_a_scaled_step_leaves_the_gradients_unscaled_and_unclipped(device, our_scaler):
    layouts = [((9, 1000), torch.float32), ((8, 16), torch.float16), ((7, 3), torch.float16)]
    weights = [torch.nn.Parameter(torch.ones(shape, dtype=dtype, device=device)) for shape, dtype in layouts]
    weights.append(torch.nn.Parameter(torch.ones(5, 3, device=device).T))
    optimizer = mxt.AdamW(weights, max_grad_norm=0.1, moments="bf16")
    scaler = mxt.GradScaler(48) if our_scaler else torch.amp.GradScaler(device, 48)
    factors = [torch.arange(weight.numel(), device=device).view(weight.shape) % 13 / 4 for weight in weights]
    for overflows in (False, True):
        optimizer.zero_grad()
        scaler.scale(sum((weight * factor).sum() for weight, factor in zip(weights, factors, strict=True))).backward()
        weights[0].grad[0, 0] = torch.inf if overflows else 0
        scaled = [weight.grad.clone() for weight in weights]
        scaler.step(optimizer)
        scaler.update()
        expected = scaled if overflows else [factor.to(grad) for factor, grad in zip(factors, scaled, strict=True)]
        torch.testing.assert_close([weight.grad for weight in weights], expected, rtol=2e-7, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["shared", "broadcast"])
def test_gradients_that_share_memory_are_unscaled_once(device, kind):
    weights = [ones(6, device=device) for _ in range(2)]
    optimizer, gradient = mxt.AdamW(weights), torch.full((6,), 8.0, device=device)
    for weight in weights:
        weight.grad = gradient[:] if kind == "shared" else gradient[0].clone().expand(6)
    scaled_step(optimizer, 4)
    for weight in weights:
        assert weight.grad.tolist() == [2] * 6
        assert optimizer.state[weight]["exp_avg"].tolist() == pytest.approx([0.2] * 6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("core", [False, True])
def test_two_parameters_on_one_memory_are_refused(device, core):
    weights = [ones(4, dtype=torch.bfloat16, device=device) for _ in range(2)]
    optimizer = mxp.AdamW(weights) if core else mxt.AdamW(weights)
    weights[1].data = weights[0].data
    with pytest.raises(ValueError, match=r"param\D+1\]? overlaps param\D+0\]?; pass each array once"):
        optimizer.step([weight.grad for weight in weights]) if core else optimizer.step()
    assert weights[0].tolist() == [1] * 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frozen", [False, True])
def test_weights_are_not_taken_for_gradients(device, frozen):
    model = network().to(device).requires_grad_(not frozen)
    before, totals = copy.deepcopy(model.state_dict()), [torch.zeros_like(p) for p in model.parameters()]
    for call in [
        lambda: mxp.clip_grad_norm(model.parameters(), 0.1),
        lambda: mxp.clip_grad_norm(model.named_parameters(), 0.1),
        lambda: mxp.clip_grad_norm(dict(model.named_parameters()), 0.1),
        lambda: mxp.clip_grad_norm(model[0].weight, 0.1),
        lambda: mxp.clip_grad_norm([model[0].bias.detach().requires_grad_()], 0.1),
        lambda: mxp.accumulate(model.parameters(), [total + 1 for total in totals]),
        lambda: mxp.AdamW(model.parameters()).step(model.parameters()),
        lambda: mxp.LossScaler().unscale(model.parameters()),
    ]:
        with pytest.raises(TypeError, match=r"is a parameter, not a gradient; pass \[p.grad for p in "):
            call()
    assert_same(model.state_dict(), before)
    mxp.accumulate(totals, model.parameters())  # An average of the weights only reads them.
    assert_same(totals, list(before.values()))


@pytest.mark.parametrize("device", DEVICES)
def test_skipped_steps_with_no_scaler_name_the_parameter_without_a_wait(device):
    weights = {name: ones(2, device=device) for name in ("idle", "good", "bad")}
    optimizer = mxt.AdamW(weights.items())
    optimizer.step()
    weights["bad"].grad.fill_(torch.nan)
    with pytest.warns(RuntimeWarning, match="the gradient of parameter 'bad' was not finite") as seen:
        with no_waiting() if device == "cuda" else contextlib.nullcontext():
            for step in range(30):
                weights["idle"].grad = weights["good"].grad if step % 2 else None
                optimizer.step()
        assert optimizer.last_step.skipped
        optimizer.step()
    assert [each.filename for each in seen] == [__file__]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_CUDA)])
@pytest.mark.parametrize("update", ["master", "kahan"])
def test_replays_take_up_written_weights_and_count_skipped_steps(device, update):
    weight = ones(8, dtype=torch.bfloat16, device=device)
    optimizer, graph = mxt.AdamW([weight], 2**-12, weight_decay=0, update=update), torch.cuda.CUDAGraph()
    optimizer.step()
    gc.collect()  # Freeing an earlier test's GPU memory would spoil the capture.
    with torch.cuda.graph(graph):
        optimizer.step()
    weight.data[:4] = 2**-6
    graph.replay()
    state = optimizer.state[weight]
    whole = state["master"] if update == "master" else weight.float() + state["remainder"]
    assert whole.tolist() == pytest.approx([2**-6 - 2**-12] * 4 + [1 - 2**-11] * 4, rel=1e-6)
    weight.grad.fill_(torch.inf)
    for _ in range(24):
        graph.replay()
    with pytest.warns(RuntimeWarning, match="parameter 0 was not finite"):
        optimizer.state_dict()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_CUDA)])
@pytest.mark.parametrize("steps", [0, 2])
def test_replays_follow_a_loaded_state(device, steps):
    ours, theirs = (ones(8, dtype=torch.bfloat16, device=device) for _ in range(2))
    optimizer, graph = mxt.AdamW([ours], torch.tensor(0.5, device=device)), torch.cuda.CUDAGraph()
    ordinary = mxt.AdamW([theirs], 2**-6)
    ours.grad.fill_(-7)
    optimizer.step()
    gc.collect()
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(steps):
        ordinary.step()
    optimizer.load_state_dict(ordinary.state_dict())
    ours.data.copy_(theirs), ours.grad.copy_(theirs.grad)
    graph.replay()
    ordinary.step()
    assert_same([ours, optimizer.state[ours]], [theirs, ordinary.state[theirs]])


def test_ctrl_c_leaves_a_step_on_transposed_weights_whole(monkeypatch):
    weight, launch = torch.nn.Parameter(torch.ones(3, 2).T), _native.adamw
    optimizer, weight.grad = mxt.AdamW([weight], 0.25, weight_decay=0), torch.ones_like(weight)
    monkeypatch.setattr(_native, "adamw", lambda *args: (launch(*args), signal.raise_signal(signal.SIGINT)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (weight.flatten().tolist(), optimizer.state[weight]["step"]) == (pytest.approx([0.75] * 6), 1)


schedulers = torch.optim.lr_scheduler
SCHEDULES = {
    "to zero": lambda optimizer: schedulers.LinearLR(optimizer, 0.1, 0.0, 7),
    "cyclic": lambda optimizer: schedulers.CyclicLR(optimizer, 1e-4, 1e-2, 3),
    "cosine": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 4),
    "averaging": lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.01, 3),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_closures_hooks_added_groups_and_copies_follow_pytorch(schedule, duplicate):
    def run(kind):
        model, calls = network(), []
        optimizer = kind([{"params": model[0].named_parameters(), "foreach": False, "note": "first"}], eps=1e-4)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.add_param_group({"params": model[2].named_parameters(), "fused": True, "weight_decay": 0.5})
        train(model, optimizer, [0])
        optimizer.state[model[0].bias]["seen"], optimizer.state["epoch"] = torch.ones(()), 4
        optimizer.load_state_dict(optimizer.state_dict())
        model, optimizer = duplicate([model, optimizer])
        scheduler = SCHEDULES[schedule](optimizer)
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        optimizer.register_state_dict_post_hook(lambda _, saved: {**saved, "calls": len(calls)})

        def closure():
            optimizer.zero_grad(set_to_none=False)
            (loss := model(batch(len(calls))).square().mean()).backward()
            calls.append("closure")
            return loss

        losses = [(optimizer.step(closure), scheduler.step())[0] for _ in range(9)]
        saved = optimizer.state_dict()
        exact = calls, saved["calls"], saved["state"].pop("epoch"), saved["param_groups"][0]["note"]
        return exact, (losses, model.state_dict(), saved["state"])

    ours, theirs = run(mxt.AdamW), run(torch.optim.AdamW)
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], check_dtype=False)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_may_be_converted_before_the_first_step(device):
    model, twin = network(), network(dtype=torch.bfloat16).to(device)
    optimizer = mxt.AdamW(model.parameters())
    train(model.to(device, torch.bfloat16), optimizer, range(2))
    train(twin, mxt.AdamW(twin.parameters()), range(2))
    assert_same(model.state_dict(), twin.state_dict())


def test_what_is_not_supported_raises_and_changes_no_weight():
    def step(other, **group):
        mxt.AdamW([{"params": [weight, other], **group}]).step()

    def with_state(**state):
        optimizer = mxt.AdamW([weight], 0)
        optimizer.step()
        optimizer.state[weight].update(state)
        optimizer.param_groups[0]["lr"] = 1
        optimizer.step()

    weight, sparse, wide = ones(2), ones(2), ones(2)
    (offloaded := torch.ones(2)).untyped_storage().resize_(0)
    wide.grad_dtype = None
    sparse.grad, wide.grad = sparse.grad.to_sparse(), wide.grad.double()
    for option in ("amsgrad", "maximize", "differentiable"):
        with pytest.raises(ValueError, match=f"{option}=True, which is not supported"):
            step(ones(2), **{option: True})
    for option in ("amsgrad", "maximize", "differentiable", "foreach", "fused", "capturable"):
        with pytest.raises(TypeError, match=option):
            mxt.AdamW([weight], **{option: True})
    for call, error, message in [
        (lambda: step(ones(2, dtype=torch.complex64)), TypeError, "parameter 1 has dtype (torch.)?complex64"),
        (lambda: step(ones(2, dtype=torch.float64)), TypeError, "parameter 1 has dtype float64"),
        (lambda: step(ones(2, device="meta")), TypeError, "parameter 1 is on the device meta"),
        (
            lambda: scaled_step(mxt.AdamW([weight, wide]), 4),
            TypeError,
            "gradient of parameter 1 has dtype float64",
        ),
        (lambda: step(sparse), TypeError, "the gradient of parameter 1 is a sparse"),
        (lambda: step(ones(2), eps=torch.tensor(1e-8)), TypeError, "eps has type"),
        (lambda: mxt.AdamW([weight]).add_param_group([sparse]), TypeError, "a group has type list"),
        (lambda: with_state(step=0), ValueError, "no longer fits"),
        (lambda: with_state(exp_avg=torch.ones(1)), ValueError, "no longer fits"),
        (lambda: with_state(exp_avg=torch.ones(2, device="meta")), ValueError, "no longer fits"),
        (lambda: with_state(exp_avg=offloaded), ValueError, "no longer fits"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert weight.tolist() == [1, 1]
