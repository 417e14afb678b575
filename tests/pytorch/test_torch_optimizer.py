import copy
import io

import pytest

import mixprec as mxp
from mixprec import _native
from support.torch_tools import DEVICES, assert_same, batch, distance, mxt, network, torch


def backward(model, step, scaler=None, factor=1.0):
    parameter = next(model.parameters())
    model.zero_grad()
    loss = model(batch(step).to(parameter)).float().square().mean() * factor
    (scaler.scale(loss) if scaler else loss).backward()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("device", DEVICES)
def test_groups_schedulers_and_idle_parameters_follow_pytorch(device):
    runs = []
    for kind in (mxt.AdamW, torch.optim.AdamW):
        model = network().to(device)
        groups = [
            {"params": model[0].parameters(), "betas": (0.8, 0.9), "weight_decay": 0.3},
            {"params": model[2].parameters(), "lr": 3e-3},
        ]
        optimizer = kind(groups, 1e-3, eps=1e-5)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.003], 30)
        for step in range(30):
            backward(model, step)
            if step % 3:
                model[2].bias.grad = None
            optimizer.step()
            schedule.step()
        runs.append([*model.parameters(), optimizer.state[model[2].bias]["step"]])
    for ours, theirs in zip(*runs, strict=True):
        assert distance(ours, theirs) < 1e-5


@pytest.mark.parametrize("update", ["master", "stochastic", "kahan"])
def test_it_equals_the_core_optimizer_and_resumes_bit_for_bit(update):
    options = {"update": update, "moments": "fp32" if update == "master" else "bf16", "max_grad_norm": 0.01, "seed": 7}
    model = network("delayed", torch.bfloat16)
    twins = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer, core = mxt.AdamW(model.parameters(), **options), mxp.AdamW(twins, **options)
    for step in range(6):
        if step == 3:
            weights, state = through_a_file([model.state_dict(), optimizer.state_dict()])
            model = network("delayed", torch.bfloat16, seed=1)
            optimizer = mxt.AdamW(model.parameters(), 0.5)
            optimizer.load_state_dict(state)
            model.load_state_dict(weights)
            assert_same(optimizer.state_dict(), state)
        if step == 5:
            model, optimizer = copy.deepcopy([model, optimizer])
        backward(model, step)
        optimizer.step()
        assert optimizer.last_step.grad_norm == core.step([p.grad for p in model.parameters()]).grad_norm > 0.01
    assert_same([parameter.detach() for parameter in model.parameters()], twins)


def test_pytorchs_state_is_taken():
    model = network()
    theirs = torch.optim.AdamW(model.parameters(), 0.01)
    backward(model, 0)
    theirs.step()
    twin = copy.deepcopy(model)
    ours = mxt.AdamW(twin.parameters())
    ours.load_state_dict(theirs.state_dict())
    for each, optimizer in ((model, theirs), (twin, ours)):
        optimizer.step(lambda each=each: backward(each, 1))
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize("update", ["master", "kahan"])
def test_weights_changed_from_outside_are_taken_up(update):
    weight = torch.nn.Parameter(torch.full((1,), 1000, dtype=torch.bfloat16))
    optimizer, weight.grad = mxt.AdamW([weight], 1.5, weight_decay=0, update=update), torch.ones_like(weight)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0
    torch.nn.init.constant_(weight, 3)
    optimizer.step()
    assert weight == 3
    weight.data.fill_(5)
    optimizer.sync_master()
    assert (optimizer.state[weight].get("master", 5), optimizer.state[weight].get("remainder", 0)) == (5, 0)
    optimizer.step()
    assert weight == 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("update", ["master", "kahan"])
def test_a_clamp_at_each_step_loses_no_update(update, dtype):
    def train(bound):
        weight = torch.nn.Parameter(torch.linspace(1, 2, 500).to(dtype))
        optimizer, weight.grad = mxt.AdamW([weight], 1e-4, weight_decay=0, update=update), torch.ones_like(weight)
        for _ in range(100):
            optimizer.step()
            if bound:
                weight.detach().clamp_(max=bound)
        return weight.detach(), optimizer.state[weight]

    weight, state = train(5)
    assert_same((weight, state), train(None))
    assert weight[0].item() == pytest.approx(0.99, abs=2**-8)


def test_a_master_that_was_not_kept_up_does_not_come_back():
    layer = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    layer.weight.grad = torch.ones_like(torch.nn.init.ones_(layer.weight))
    optimizer = mxt.AdamW(layer.parameters(), 0.125, weight_decay=0)
    for dtype in (torch.bfloat16, torch.float32, torch.float32):
        layer.to(dtype)
        optimizer.step()
    layer.bfloat16()
    with pytest.raises(ValueError, match="no longer fits"):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert layer.weight.item() == 0.5


@pytest.mark.parametrize("device", DEVICES)
def test_a_parameter_listed_twice_counts_once(device):
    weight, scaler = torch.nn.Parameter(torch.ones(4, device=device)), mxt.GradScaler()
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizer = mxt.AdamW([weight, weight], 0.25, weight_decay=0)
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert (weight.grad.tolist(), optimizer.last_step.grad_norm) == ([1] * 4, 2)
    assert weight.tolist() == pytest.approx([0.75] * 4)


def test_state_is_not_made_during_a_capture(monkeypatch):
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer, weight.grad = mxt.AdamW([weight]), torch.ones(1)
    site = _native.TensorList.site
    monkeypatch.setattr(_native.TensorList, "site", property(lambda self: site.fget(self)._replace(is_capturing=True)))
    with pytest.raises(ValueError, match="take one step before the capture"):
        optimizer.step()
    assert (weight.item(), optimizer.state[weight]) == (1, {})


def test_load_hooks_see_the_state():
    model, seen = network(dtype=torch.bfloat16), []
    optimizer = mxt.AdamW(model.parameters(), torch.tensor(0.1), (torch.tensor(0.5), torch.tensor(0.9)))
    backward(model, 0)
    optimizer.step()
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: {**saved, "state": {0: saved["state"][0]}})
    optimizer.register_load_state_dict_post_hook(
        lambda _: seen.extend(s["master"].dtype for s in optimizer.state.values())
    )
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [torch.float32]


def test_a_step_is_seen_by_autograd():
    weight = torch.nn.Parameter(torch.ones(2))
    loss, weight.grad = (weight * weight).sum(), torch.ones(2)
    mxt.AdamW([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize(("our_optimizer", "our_scaler"), [(True, True), (True, False), (False, True)])
def test_scalers_and_optimizers_mix(our_optimizer, our_scaler, unscales, device):
    def run(our_optimizer, our_scaler):
        model, scales = network().to(device), []
        optimizer = (mxt.AdamW if our_optimizer else torch.optim.AdamW)(model.parameters(), eps=1e-3)
        scaler = mxt.GradScaler(growth_interval=2) if our_scaler else torch.amp.GradScaler(device, growth_interval=2)
        for step in range(6):
            backward(model, step, scaler, 1e37 if step == 1 else 1)
            if unscales:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.state_dict())
        return model.state_dict(), scales

    (ours, our_scales), (theirs, their_scales) = run(our_optimizer, our_scaler), run(False, False)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-7)
    assert our_scales == their_scales
    assert our_scales[1]["scale"] == 2**15


@pytest.mark.parametrize("device", DEVICES)
def test_the_scaler_takes_fp16_names_the_tensor_and_has_a_floor(device):
    model, scaler = network(dtype=torch.float16).to(device), mxt.GradScaler(4)
    optimizer = mxt.AdamW(model.named_parameters())
    with pytest.warns(RuntimeWarning, match="even at min_scale .*'2.weight'"):
        for step in range(5):
            backward(model, step, scaler)
            if step:
                model[2].weight.grad[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 1
    assert (scaler.history[0].tensor, optimizer.last_step.nonfinite) == ("2.weight", ["2.weight"])
    assert optimizer.state[model[0].bias]["step"] == 1
    with pytest.raises(ValueError, match=r"'0.weight' is fp16, and would flush to zero"):
        scaler.unscale_(optimizer)


def test_two_optimizers_share_a_scaler():
    model, scaler = network(), mxt.GradScaler()
    first, second = mxt.AdamW(model[0].parameters()), torch.optim.SGD(model[2].parameters(), 0.1)
    before = copy.deepcopy(model)
    backward(model, 0, scaler)
    model[2].bias.grad[0] = torch.nan
    scaler.step(first)
    with pytest.raises(RuntimeError, match="has stepped already"):
        scaler.step(first)
    scaler.step(second)
    scaler.update()
    assert [torch.equal(model[i].weight, before[i].weight) for i in (0, 2)] == [False, True]
    assert scaler.get_scale() == 2**15
    with pytest.raises(RuntimeError, match="no optimiser has stepped"):
        scaler.update()


@pytest.mark.parametrize("device", DEVICES)
def test_the_scaler_takes_sparse_gradients(device):
    table, scaler = torch.nn.Embedding(3, 1, sparse=True, device=device), mxt.GradScaler(4)
    optimizer = torch.optim.SGD([torch.nn.init.zeros_(table.weight)], 1)
    for factor in (1, 2.0**125):  # The second overflows only when the two terms of row 1 are added.
        optimizer.zero_grad()
        scaler.scale(table(torch.tensor([1, 2, 1], device=device)).mul(factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (table.weight.flatten().tolist(), scaler.get_scale()) == ([0, -2, -1], 2)
    with pytest.raises(TypeError, match="outputs has type float; pass a tensor"):
        scaler.scale(1.0)
    with pytest.raises(TypeError, match=r"GradScaler\.scale: outputs has dtype torch\.int64"):
        scaler.scale(torch.tensor(1, device=device))


def test_a_disabled_scaler_passes_through():
    model, scaler = network(), mxt.GradScaler(enabled=False)
    optimizer, loss = mxt.AdamW(model.parameters()), torch.ones(())
    backward(model, 0, scaler)
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.scale(loss) is loss, scaler.get_scale(), scaler.state_dict()) == (True, 1, {})
    assert not optimizer.last_step.skipped


def test_bad_settings_and_states_change_nothing():
    model = network(dtype=torch.bfloat16)
    optimizer, other = mxt.AdamW(model.parameters()), mxt.AdamW(reversed(list(model.parameters())))
    backward(model, 0)
    optimizer.step(), other.step()
    before, extra = copy.deepcopy([model.state_dict(), optimizer.state_dict()]), [torch.nn.Parameter(torch.ones(1))]

    def step_with(**settings):
        group, saved = optimizer.param_groups[0], dict(optimizer.param_groups[0])
        try:
            group.update(settings)
            optimizer.step()
        finally:
            group.update(saved)

    for call, message in [
        (lambda: mxt.AdamW(extra, -1), "lr is -1"),
        (lambda: mxt.AdamW([{"params": extra, "amsgrad": True}]), "amsgrad=True, which is not supported"),
        (
            lambda: optimizer.add_param_group({"params": extra, "max_grad_norm": 1}),
            "max_grad_norm differs between groups",
        ),
        (lambda: optimizer.load_state_dict(mxt.AdamW(extra).state_dict()), "groups have other sizes"),
        (lambda: optimizer.load_state_dict(other.state_dict()), r"of parameter 0 has shape \(37,\), not \(131, 37\)"),
        (lambda: mxt.AdamW(extra).load_state_dict(torch.optim.Adam(extra, weight_decay=1).state_dict()), "coupled"),
        (lambda: step_with(lr=float("nan")), "lr is nan"),
        (lambda: step_with(lr=torch.ones(2)), r"lr has shape \(2,\); pass a tensor with one element"),
        (lambda: step_with(moments="bf16"), "the state of parameter 0 no longer fits"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_same([model.state_dict(), optimizer.state_dict()], before)
