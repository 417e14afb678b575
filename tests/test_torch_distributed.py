"""Two ranks over gloo on the loopback interface."""

import os
import subprocess
import sys

import pytest

from torch_tools import RECIPES, assert_same, distance, mxt, torch

import torch_ranks as ranks  # isort: skip

each_kind = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder, env = (
        tmp_path_factory.mktemp("ranks"),
        {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
    )
    processes = [subprocess.Popen([sys.executable, ranks.__file__, folder, str(rank)], env=env) for rank in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"seen{rank}") for rank in range(2)]


def runs_of(seen, kind):
    return [(first, seen[1][key]) for key, first in seen[0].items() if key[0] == kind]


@pytest.mark.parametrize("recipe", RECIPES)
@each_kind
def test_two_ranks_match_one_process(seen, kind, recipe):
    """Each step starts from the ranks' weights: a last place would otherwise flip an fp8 code, and grow."""
    model = ranks.model_of(recipe)
    optimizer = mxt.AdamW(model.parameters(), eps=1e-3, max_grad_norm=ranks.MAX_NORM)
    for step, theirs in enumerate(seen[0][kind, recipe, None][0][: 1 if recipe == "delayed" else None]):
        if step == ranks.OVERFLOW:
            continue
        optimizer.zero_grad()
        losses = [ranks.loss_of(model, step, rank) / 2 for rank in range(2)]
        sum(losses).backward()
        optimizer.step()
        assert optimizer.last_step.grad_norm == pytest.approx(theirs["verdict"][2].item(), rel=1e-6)
        for parameter, gradient, weight in zip(model.parameters(), theirs["gradients"], theirs["weights"], strict=True):
            assert max(distance(gradient, parameter.grad), distance(weight, parameter)) < 1e-6
            parameter.data.copy_(weight)


@each_kind
def test_an_overflow_on_one_rank_skips_the_step_on_both(seen, kind):
    for pair in runs_of(seen, kind):
        for steps, _ in pair:
            assert [step["verdict"][:2] for step in steps[:3]] == [(False, 2**16), (True, 2**15), (False, 2**15)]
            assert_same(steps[1]["weights"], steps[0]["weights"])
            assert not torch.equal(steps[2]["weights"][0], steps[1]["weights"][0])


@each_kind
def test_replicas_stay_equal_and_resume_bit_for_bit(seen, kind):
    for (unbroken, resumed), (other_rank, _) in runs_of(seen, kind):
        assert_same(other_rank, unbroken)
        assert_same(resumed, unbroken)


def test_the_hook_averages_in_float32(seen):
    assert seen[0]["hook"].tolist() == [[2.0**127, 2.0**-126 + 2.0**-133]]


def test_shards_under_a_precision_policy_and_pytorchs_scaler(seen):
    for rank in seen:
        for code_widths, scale, steps, bias in rank["mixed"].values():
            assert (code_widths, scale, steps) == ({19}, 2**15, 2)  # Only transposed inputs are saved in fp8.
            assert (bias == 2).all()


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "rendezvous").as_uri(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("reshards", [False, True])
def test_cached_weights_see_a_change_of_the_shards(one_rank, reshards):
    from torch.distributed.fsdp import fully_shard

    layer, x = mxt.Linear(8, 8, bias=False), torch.ones(2, 8)
    torch.nn.init.ones_(layer.weight)
    fully_shard(layer, mesh=torch.distributed.init_device_mesh("cpu", (1,)), reshard_after_forward=reshards)
    with mxt.cached_weights():
        for expected in (8, 24):
            y = layer(x)
            y.sum().backward()
            torch.testing.assert_close(y, torch.full((2, 8), float(expected)))
            layer.weight.detach().to_local().mul_(3)


def test_the_hook_keeps_float64(one_rank):
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, dtype=torch.float64))
    ddp.register_comm_hook(None, mxt.allreduce_fp32_hook)
    ddp(torch.tensor([[0.1]], dtype=torch.float64)).backward()
    assert ddp.module.weight.grad.item() == 0.1


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
def test_wrappers_in_any_order_keep_the_names_of_the_histories(one_rank):
    model, ddp = ranks.model_of("delayed"), torch.nn.parallel.DistributedDataParallel
    names = list(mxt.scaling_state_dict(model))
    for wrapped in (torch.compile(ddp(model), backend="eager"), ddp(torch.compile(model, backend="eager"))):
        assert list(mxt.scaling_state_dict(wrapped)) == names
    assert list(mxt.scaling_state_dict(torch.nn.ModuleDict({"module": ddp(model)}))) == [f"module.{n}" for n in names]
