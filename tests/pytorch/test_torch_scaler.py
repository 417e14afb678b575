"""GradScaler beside torch.amp.GradScaler, over the whole of that class's interface."""

import copy
import inspect
import pickle
from collections import deque

import numpy as np
import pytest

from support.torch_tools import DEVICES, NEEDS_CUDA, mxt, no_waiting, torch

SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")


def test_every_public_method_has_pytorchs_parameters():
    methods = [name for name in vars(torch.amp.GradScaler) if not name.startswith("_")]
    assert len(methods) > 12
    for name in methods:
        ours, theirs = (inspect.signature(getattr(each, name)) for each in (mxt.GradScaler, torch.amp.GradScaler))
        assert [(p.name, p.kind, p.default) for p in ours.parameters.values()] == [
            (p.name, p.kind, p.default) for p in theirs.parameters.values()
        ]


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_made_as_pytorchs_is(device):
    for args, options in [
        ((device,), {}),
        ((), {"device": device, "growth_interval": 7}),
        ((device, 512.0, 4.0), {"backoff_factor": 0.25}),
        ((device, 512.0, 4.0, 0.25, 7, False), {}),
    ]:
        assert mxt.GradScaler(*args, **options).state_dict() == torch.amp.GradScaler(*args, **options).state_dict()
    assert mxt.GradScaler(torch.device(device, 0), 0.5, min_scale=0.25).get_scale() == 0.5
    assert mxt.GradScaler(512.0, 4.0).state_dict() == torch.amp.GradScaler(device, 512.0, 4.0).state_dict()


def test_a_device_that_cannot_be_had(monkeypatch):
    with pytest.raises(ValueError, match="device is 'mps'; pass 'cuda' or 'cpu'"):
        mxt.GradScaler("mps")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="finds no GPU, so it is disabled") as caught:
        assert not mxt.GradScaler("cuda").is_enabled()
    assert caught[0].filename == __file__
    assert not mxt.GradScaler("cuda", enabled=False).is_enabled()


@pytest.mark.parametrize("make", [mxt.AdamW, torch.optim.AdamW], ids=["ours", "pytorch"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_random_programme_follows_pytorchs_scaler(device, make, rng):
    """The scales are powers of two, so both runs give their optimisers the same gradients."""

    def run(scaler, seed):
        draws, weight, trace = np.random.default_rng(seed), torch.nn.Parameter(torch.ones(3, device=device)), []
        optimizer = make([weight], 0.125)
        for _ in range(60):
            overflows, unscales, action, power = draws.random() < 0.3, *draws.integers((2, 12, 3)).tolist()
            optimizer.zero_grad()
            scaler.scale(weight.square().sum()).backward()
            if overflows:
                weight.grad[1] = torch.inf
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer, None)
            new = [2.0 ** (20 + power), torch.tensor(2.0 ** (25 + power), device=device)]
            scaler.update(new[action] if action < 2 else None)
            if action == 2:
                scaler.set_growth_factor(2.0 ** (1 + power))
            elif action == 3:
                scaler.set_backoff_factor(0.5 ** (1 + power % 2))
            elif action == 4:
                scaler.set_growth_interval(scaler.get_growth_interval() + 1)
            elif action == 5:
                scaler = pickle.loads(pickle.dumps(scaler)) if power else copy.deepcopy(scaler)
            elif action == 6:
                scaler.load_state_dict(scaler.state_dict())
            trace.append((weight.tolist(), scaler.state_dict(), [getattr(scaler, f"get_{key}")() for key in SETTINGS]))
        return trace

    seed = rng.integers(2**32)
    ours = mxt.GradScaler(device, 2.0**30, growth_interval=2, min_scale=2.0**-60)
    assert run(ours, seed) == run(torch.amp.GradScaler(device, 2.0**30, growth_interval=2), seed)


def test_a_step_passes_its_arguments_on():
    class Echo(torch.optim.SGD):
        def step(self, *args, **kwargs):
            return args, kwargs

    weight = torch.nn.Parameter(torch.ones(1))
    for scaler in (mxt.GradScaler(), mxt.GradScaler(enabled=False)):
        scaler.scale(weight.sum()).backward()
        assert scaler.step(Echo([weight]), None, 3, zero_grad=True) == ((None, 3), {"zero_grad": True})


def test_any_iterable_of_losses_is_scaled():
    scaler, one = mxt.GradScaler(4), torch.ones(())
    assert scaler.scale([one, (2 * one, 3 * one)]) == [4, (8, 12)]
    assert list(scaler.scale(deque([one, 2 * one]))) == list(scaler.scale(n * one for n in (1, 2))) == [4, 8]
    for wrong in ({"loss": one}, "loss", np.ones(2)):
        with pytest.raises(TypeError, match="pass a tensor or a list"):
            scaler.scale(wrong)


@pytest.mark.parametrize("make", [mxt.AdamW, torch.optim.SGD])
def test_gradients_of_the_wrong_scale_never_reach_the_weights(make):
    weight, scaler = torch.nn.Parameter(torch.ones(1)), mxt.GradScaler()
    optimizer = make([weight])
    weight.sum().backward()
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="no loss has been scaled"):
            call(optimizer)

    def closure():
        scaler.scale(weight.sum()).backward()

    scaler.scale(weight.sum())
    for args, options in [((closure,), {}), ((), {"closure": closure})]:
        with pytest.raises(RuntimeError, match="a closure's gradients cannot be unscaled"):
            scaler.step(optimizer, *args, **options)
    assert (weight.item(), weight.grad.item()) == (1, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("device", DEVICES)
def test_gradients_on_one_memory_are_unscaled_once(device, dtype):
    first, second = weights = [torch.nn.Parameter(torch.zeros(2, device=device, dtype=dtype)) for _ in range(2)]
    scaler, optimizer = mxt.GradScaler(4), torch.optim.SGD(weights, 1)
    first.grad, second.grad = torch.autograd.grad(scaler.scale((first + second).mul(3).sum()), weights)
    assert first.grad.data_ptr() == second.grad.data_ptr()
    scaler.step(optimizer)
    assert first.tolist() == second.tolist() == [-3, -3]


def test_bad_settings_change_nothing():
    scaler = mxt.GradScaler()
    for call, value, message in [
        (scaler.update, 0.5, "new_scale is 0.5, below min_scale"),
        (scaler.update, torch.tensor(torch.nan), "new_scale is nan"),
        (scaler.update, torch.ones(2), r"new_scale has shape \(2,\)"),
        (scaler.set_growth_factor, 0.5, "new_factor is 0.5"),
        (scaler.set_backoff_factor, 2, "new_factor is 2"),
        (scaler.set_growth_interval, 0, "new_interval is 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(value)
    assert scaler.state_dict() == torch.amp.GradScaler("cpu").state_dict()


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_scale_forgets_the_step_that_it_closes(device):
    weight, scaler = torch.nn.Parameter(torch.ones(1, device=device)), mxt.GradScaler()
    optimizer = mxt.AdamW([weight])
    for factor, new_scale in [(torch.nan, 2.0**20), (1e36, None)]:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update(new_scale)
    assert [change[1:4] for change in scaler.history] == [(2**20, 2**19, "a gradient was not finite")]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_CUDA)])
def test_settings_are_changed_with_no_wait(device):
    scaler, one = mxt.GradScaler(), torch.ones((), device=device)
    scaler.scale(one)
    with no_waiting():
        scaler.update(8.0)
        first = scaler.scale(one)
        scaler.update(first * 2)
        scaler.set_growth_interval(3)
        second = scaler.scale(one)
    assert (first.item(), second.item(), scaler.get_growth_interval()) == (8, 16, 3)
