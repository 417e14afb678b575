"""Two ranks over gloo on the loopback interface."""

import subprocess
import sys

import pytest

from support import child_environment
from support.torch_tools import ALL_RECIPES, RECIPES, assert_same, distance, mxt, results, torch

# isort: split
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from support import expert_ranks, fusion_ranks
from support import tensor_parallel as tp
from support import torch_ranks as ranks

each_kind = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def run_ranks(module, count, folder):
    env = child_environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    processes = [
        subprocess.Popen([sys.executable, "-m", module.__name__, folder, str(rank)], env=env) for rank in range(count)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"seen{rank}") for rank in range(count)]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return run_ranks(ranks, 2, tmp_path_factory.mktemp("ranks"))


def runs_of(seen, kind):
    return [(first, seen[1][key]) for key, first in seen[0].items() if key[0] == kind]


@pytest.mark.parametrize("recipe", RECIPES)
@each_kind
def test_two_ranks_match_one_process(seen, kind, recipe):
    """Each step starts from the ranks' weights, since a difference of one ulp could flip an fp8 code and then grow."""
    model = ranks.model_of(recipe)
    optimizer = mxt.AdamW(model.parameters(), eps=1e-3, max_grad_norm=ranks.MAX_NORM)
    for step, theirs in enumerate(seen[0][kind, recipe, None][0][: 1 if recipe == "delayed" else None]):
        if step == ranks.OVERFLOW:
            continue
        optimizer.zero_grad()
        losses = [ranks.loss_of(model, step, rank) / 2 for rank in range(2)]
        sum(losses).backward()
        optimizer.step()
        assert optimizer.last_step.grad_norm == pytest.approx(theirs["outcome"][2].item(), rel=1e-6)
        for parameter, gradient, weight in zip(model.parameters(), theirs["gradients"], theirs["weights"], strict=True):
            assert max(distance(gradient, parameter.grad), distance(weight, parameter)) < 1e-6
            parameter.data.copy_(weight)


@pytest.mark.parametrize("kind", fusion_ranks.KINDS)
def test_gradients_that_add_up_in_the_gemms_are_still_averaged(seen, kind):
    model, steps = fusion_ranks.block(fuse=False), range(fusion_ranks.MICRO_BATCHES)
    sum(fusion_ranks.loss_of(model, step, rank) / 2 for step in steps for rank in range(2)).backward()
    for gradients, additions in (each["fused"][kind] for each in seen):
        assert max(distance(ours, p.grad) for ours, p in zip(gradients, model.parameters(), strict=True)) < 1e-3
        assert additions == 3 * len(steps) + 6 * (len(steps) - 1)  # Those of the inputs, and then of the weights.


@pytest.mark.full
def test_stacked_experts_are_replicated_sharded_or_split(tmp_path):
    expert_ranks.mixture("qwen3_moe").save_pretrained(tmp_path / "model")
    model, steps = mxt.convert(expert_ranks.mixture("qwen3_moe"), fuse=False), range(expert_ranks.MICRO_BATCHES)
    sum(expert_ranks.loss_of(model, step, rank) / 2 for step in steps for rank in range(2)).backward()
    for averaged, errors in run_ranks(expert_ranks, 2, tmp_path):
        assert all(0.001 < error < 0.02 for error in errors)  # That is the rounding of bf16.
        for gradients in averaged:
            assert max(distance(ours, p.grad) for ours, p in zip(gradients, model.parameters(), strict=True)) < 1e-3


@each_kind
def test_an_overflow_on_one_rank_skips_the_step_on_both(seen, kind):
    for pair in runs_of(seen, kind):
        for steps, _ in pair:
            assert [step["outcome"][:2] for step in steps[:3]] == [(False, 2**16), (True, 2**15), (False, 2**15)]
            assert_same(steps[1]["weights"], steps[0]["weights"])
            assert not torch.equal(steps[2]["weights"][0], steps[1]["weights"][0])


@each_kind
def test_replicas_stay_equal_and_resume_bit_for_bit(seen, kind):
    for (unbroken, resumed), (other_rank, _) in runs_of(seen, kind):
        assert_same(other_rank, unbroken)
        assert_same(resumed, unbroken)


def test_one_saved_state_gives_each_rank_its_own_histories(seen):
    (first, first_loaded), (second, second_loaded) = (rank["histories"] for rank in seen)
    assert_same([first_loaded, second_loaded], [first, second])
    assert not torch.equal(first["0.input"]["amax_history"], second["0.input"]["amax_history"])


def test_the_hook_averages_in_float32(seen):
    assert seen[0]["hook"].tolist() == [[2.0**127, 2.0**-126 + 2.0**-133]]


def test_shards_under_a_precision_policy_and_pytorchs_scaler(seen):
    for rank in seen:
        for code_widths, scale, steps, bias in rank["mixed"].values():
            assert (code_widths, scale, steps) == ({19}, 2**15, 2)  # Only transposed inputs are saved in fp8.
            assert (bias == 2).all()


def assert_like_one_process(actual, recipe, hidden=256):
    """Where the split cuts no block, only the order of sums differs. Otherwise the error is no larger."""
    exact, alone = (
        results(model, tp.inputs()) for model in (tp.model_of(hidden), mxt.convert(tp.model_of(hidden), recipe))
    )
    for ours, theirs, truth in zip(actual, alone, exact, strict=True):
        if recipe == "bf16" or (recipe in ("blockwise", "mxfp8") and hidden == 256):
            assert distance(ours, theirs) < 1e-3
        else:
            assert distance(ours, truth) < 1.5 * distance(theirs, truth) + 1e-6


def assert_split_runs_agree(runs, recipe):
    """`runs` has, for each rank, a run with `convert` first and one with it last."""
    (*first_step, norm), _ = expected = runs[0][0]
    assert_like_one_process(first_step, recipe)
    assert norm.item() == pytest.approx(torch.nn.utils.get_total_norm(first_step[2:]).item(), rel=1e-5)
    for pair in runs:  # So the copies of the layer that is not split have stayed equal too.
        assert_same(pair, [expected] * 2)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_tensor_parallelism_matches_one_process(seen, recipe):
    assert_split_runs_agree([rank["split"]["alone"][recipe] for rank in seen], recipe)
    assert_like_one_process(seen[0]["split"]["uneven"][recipe, 131], recipe, 131)
    assert_like_one_process(seen[0]["split"]["uneven"][recipe, 1], recipe, 1)


@pytest.mark.parametrize("recipe", ["blockwise", "nvfp4"])
def test_tensor_parallelism_under_fsdp(seen, recipe):
    assert_split_runs_agree([rank["split"]["with FSDP"][recipe] for rank in seen], recipe)


@pytest.mark.full
def test_four_ranks_match_one_process(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    torch.manual_seed(0)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    llama.save_pretrained(tmp_path / "llama")
    four = run_ranks(tp, 4, tmp_path)
    for recipe in ALL_RECIPES:
        assert_split_runs_agree([rank[recipe] for rank in four], recipe)
    # No split cuts a block of 32. The conversion itself moves the results several times as far.
    plain = tp.llama_results(llama)
    llama.zero_grad()
    alone = tp.llama_results(mxt.convert(llama, "mxfp8"))
    for run in four[0]["transformers"]:
        for ours, theirs, unconverted in zip(run, alone, plain, strict=True):
            assert distance(ours, theirs) < 0.2 * distance(unconverted, theirs)


def test_tokens_may_be_split_between_the_layers(seen):
    assert_like_one_process(seen[0]["split"]["by tokens"], "bf16")


@pytest.mark.parametrize("way", ["checkpoint", "reentrant checkpoint", "cached weights", "compile"])
def test_a_split_model_runs_in_other_ways_with_the_same_bits(seen, way):
    for rank in seen:
        assert_same(rank["split"]["other ways"][way], rank["split"]["alone"]["nvfp4"][0][0][:-1])


def test_a_split_layer_names_what_does_not_fit(seen):
    assert [message.partition(";")[0] for message in seen[0]["split"]["refusals"]] == [
        "Linear: weight is a DTensor but input is a Tensor",
        "Linear: input is a DTensor but weight is a Parameter",
        "Linear: input has shape (2, 16, 36)",
    ]


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "rendezvous").as_uri(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def plain_and_sharded(first, second, gradient):
    """Two parameters on these tensors, with one gradient between them."""
    from torch.distributed.tensor import DTensor, Shard

    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    plain, sharded = torch.nn.Parameter(first), torch.nn.Parameter(DTensor.from_local(second, mesh, [Shard(0)]))
    plain.grad, sharded.grad = gradient, DTensor.from_local(gradient, mesh, [Shard(0)])
    return plain, sharded


def test_a_plain_and_a_sharded_parameter_on_one_memory_are_refused(one_rank):
    weights = torch.ones(4)
    with pytest.raises(ValueError, match="parameter 1 overlaps parameter 0"):
        mxt.AdamW(plain_and_sharded(weights, weights, torch.ones(4))).step()
    assert weights.tolist() == [1] * 4


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_gradient_that_a_plain_and_a_sharded_parameter_share_is_unscaled_once(one_rank, unscales_first):
    plain, sharded = parameters = plain_and_sharded(torch.ones(4), torch.ones(4), torch.full((4,), 8.0))
    optimizer, scaler = mxt.AdamW(parameters), mxt.GradScaler(4.0)
    scaler.scale(torch.ones(()))
    if unscales_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert plain.grad.tolist() == sharded.grad.to_local().tolist() == [2] * 4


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


def sharded(kind, dtype, seed=0, **options):
    model = ranks.network(dtype=dtype, seed=seed)
    fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (1,)))
    return model, kind(model.parameters(), **options)


def train(model, optimizer, steps):
    for step in steps:
        ranks.loss_of(model, step, 0).backward()
        optimizer.step()
        optimizer.zero_grad()


def through_a_checkpoint(source, target, path, flatten=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    saved, loaded = (dict(zip("mo", get_state_dict(*each, options=options), strict=True)) for each in (source, target))
    dcp.save(saved, checkpoint_id=path)
    dcp.load(loaded, checkpoint_id=path)
    set_state_dict(*target, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sharded_checkpoint_of_pytorchs_adamw_loads(one_rank, tmp_path, dtype, flatten):
    theirs, ours = (
        sharded(torch.optim.AdamW, dtype, lr=0.01, fused=True),
        sharded(mxt.AdamW, dtype, 1, max_grad_norm=99),
    )
    train(*theirs, range(2))
    through_a_checkpoint(theirs, ours, tmp_path / "saved", flatten)
    assert [ours[1].param_groups[0][key] for key in ("lr", "max_grad_norm")] == [0.01, 99]
    for run in (theirs, ours):
        train(*run, [2])
    for a, b in zip(ours[0].parameters(), theirs[0].parameters(), strict=True):
        assert ours[1].state[a]["step"] == 3
        for pair in ((a, b), (ours[1].state[a]["exp_avg"], theirs[1].state[b]["exp_avg"])):
            assert distance(*ranks.whole(pair)) < 2 * torch.finfo(dtype).eps


def test_a_sharded_checkpoint_of_our_own_is_loaded_whole(one_rank, tmp_path):
    first, second = sharded(mxt.AdamW, torch.bfloat16, max_grad_norm=0.01), sharded(mxt.AdamW, torch.bfloat16, 1)
    train(*first, range(2))
    through_a_checkpoint(first, second, tmp_path / "saved")
    for run in (first, second):
        train(*run, [2])
    assert_same(*([ranks.whole(state.values()) for state in run[1].state.values()] for run in (first, second)))


def test_sharded_checkpoints_that_do_not_fit_are_refused(one_rank, tmp_path):
    with pytest.raises(ValueError, match="maximize=True, which is not supported"):
        theirs = sharded(torch.optim.AdamW, torch.float32, maximize=True)
        through_a_checkpoint(theirs, sharded(mxt.AdamW, torch.float32), tmp_path / "theirs")
    with pytest.raises(dcp.CheckpointException, match=r"Missing key .*master"):
        ours = sharded(mxt.AdamW, torch.bfloat16, update="kahan")
        through_a_checkpoint(ours, sharded(mxt.AdamW, torch.bfloat16), tmp_path / "ours")


def test_skipped_steps_of_a_sharded_model_give_a_warning(one_rank):
    model, optimizer = sharded(mxt.AdamW, torch.float32)
    ranks.loss_of(model, 0, 0).backward()
    model[2].weight.grad.to_local()[0] = torch.nan
    with pytest.warns(RuntimeWarning, match="the gradient of parameter 2 was not finite"):
        for _ in range(24):
            optimizer.step()


def test_the_state_dict_follows_a_shard_that_was_written(one_rank):
    model, optimizer = sharded(mxt.AdamW, torch.bfloat16)
    train(model, optimizer, [0])
    before = ranks.whole([optimizer.state[model[0].bias]["master"]])
    model[0].bias.data.to_local().fill_(3)
    assert (optimizer.state_dict()["state"][1]["master"].full_tensor() == 3).all()
    assert_same(ranks.whole([optimizer.state[model[0].bias]["master"]]), before)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_wrappers_under_which_ranks_would_disagree_are_refused(one_rank, use_orig_params):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with pytest.raises(ValueError, match="under ZeroRedundancyOptimizer each rank"):
        ZeroRedundancyOptimizer(ranks.network().parameters(), lambda groups: mxt.AdamW(groups))
    model = FullyShardedDataParallel(ranks.network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    scaler = mxt.GradScaler()
    scaler.scale(torch.ones(()))
    for call in (
        lambda: mxt.AdamW(model.parameters()).step(),
        lambda: scaler.step(torch.optim.SGD(model.parameters())),
    ):
        with pytest.raises(ValueError, match="parameter 0 belongs to FullyShardedDataParallel"):
            call()
