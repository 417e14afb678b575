"""mixprec.torch.AdamW against the interface of torch.optim.AdamW, and what other libraries ask of it."""

import copy

import pytest

from torch_tools import DEVICES, assert_same, batch, mxt, network, torch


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
