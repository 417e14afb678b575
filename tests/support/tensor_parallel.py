"""What each rank runs under tensor parallelism. Four ranks are started as: tensor_parallel.py FOLDER RANK."""

import functools
import sys
from pathlib import Path

import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support.torch_tools import ALL_RECIPES, batch, mxt, results, torch

TOKENS = 32


def model_of(hidden=256):
    """Half of 256 is a whole block of every recipe. The last layer is never split."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(37, hidden), torch.nn.GELU(), torch.nn.Linear(hidden, 37), torch.nn.Linear(37, 40)
    return torch.nn.Sequential(*layers)


def inputs(step=0):
    return batch(step, rows=TOKENS).view(2, -1, 37)


def whole(tensors):
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for t in tensors]


def split(model, mesh, **options):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(**options), "2": RowwiseParallel()})


def trained(model):
    """The first step's results and gradient norm, and this rank's copy of the last layer after three steps."""
    optimizer, seen = mxt.AdamW(model.parameters(), 0.01, max_grad_norm=1), []
    for step in range(3):
        seen.append(whole(results(model, inputs(step))))
        optimizer.step()
        seen[-1].append(torch.tensor(optimizer.last_step.grad_norm))
    return seen[0], whole([model[3].weight])[0]


def in_each_order(recipe, *wrappers):
    """`convert` comes first, and then last."""
    runs, convert = [], functools.partial(mxt.convert, recipe=recipe)
    for steps in ([convert, *wrappers], [*wrappers, convert]):
        model = functools.reduce(lambda model, step: step(model), steps, model_of())
        assert all(model[i].recipe == recipe for i in (0, 2, 3))
        runs.append(trained(model))
    return runs


def with_fsdp(shape, recipes):
    """Every data-parallel rank takes the same batch, so the mean of their gradients is that of one."""
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))

    def shard(model):
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh["dp"])
        return model

    return {recipe: in_each_order(recipe, lambda model: split(model, mesh["tp"]), shard) for recipe in recipes}


def by_tokens(mesh):
    """The tokens are split before the first layer and after the second, as in sequence parallelism."""
    plan = {"0": ColwiseParallel(input_layouts=Shard(1)), "2": RowwiseParallel(output_layouts=Shard(1))}
    model = parallelize_module(mxt.convert(model_of(), "bf16"), mesh, plan)
    distribute_module(model[3], mesh)

    def run(x):
        own = DTensor.from_local(x, mesh, [Replicate()]).redistribute(placements=[Shard(1)]).to_local()
        return model[3](DTensor.from_local(model[:3](own), mesh, [Shard(1)])).full_tensor()

    return whole(results(model, inputs(), run))


def other_ways(mesh):
    """Ways to run the split model that must change no bit."""

    def checkpointed(model, reentrant):
        return functools.partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=reentrant)

    def cached(model):
        def run(x):
            with mxt.cached_weights():
                with torch.no_grad():
                    model[0].weight.neg_(), model(x), model[0].weight.neg_()
                return model(x)

        return run

    ways = {
        "checkpoint": lambda model: checkpointed(model, False),
        "reentrant checkpoint": lambda model: checkpointed(model, True),
        "cached weights": cached,
        "compile": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    }
    models = {name: split(mxt.convert(model_of(), "nvfp4"), mesh) for name in ways}
    return {name: whole(results(model, inputs(), ways[name](model))) for name, model in models.items()}


def refusals(mesh):
    layer, x, messages = distribute_module(mxt.Linear(37, 8), mesh), inputs(), []
    for call in (
        lambda: layer(x),
        lambda: mxt.Linear(37, 8)(distribute_tensor(x, mesh)),
        lambda: layer(distribute_tensor(x[..., 1:], mesh)),
    ):
        try:
            call()
        except (TypeError, ValueError) as error:
            messages.append(str(error))
    return messages


def on_two_ranks():
    mesh = dist.init_device_mesh("cpu", (2,))
    uneven = {
        (recipe, hidden): split(mxt.convert(model_of(hidden), recipe), mesh, use_local_output=False)
        for recipe in ALL_RECIPES
        for hidden in (1, 131)
    }
    return {
        "alone": {recipe: in_each_order(recipe, lambda model: split(model, mesh)) for recipe in ALL_RECIPES},
        "with FSDP": with_fsdp((1, 2), ["blockwise", "nvfp4"]),
        "uneven": {key: whole(results(model, inputs())) for key, model in uneven.items()},
        "by tokens": by_tokens(mesh),
        "other ways": other_ways(mesh),
        "refusals": refusals(mesh),
    }


def under_transformers(folder):
    """The Llama in `folder`, split by transformers' own plan and then converted, alone and under its FSDP."""
    import transformers
    from transformers.distributed import DistributedConfig

    seen = []
    for sizes in ({"tp_size": 4}, {"tp_size": 2, "fsdp_size": 2}):
        model = transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**sizes))
        assert isinstance(model.model.layers[0].mlp.down_proj.weight, DTensor)
        seen.append(llama_results(mxt.convert(model, "mxfp8")))
    return seen


def llama_results(model):
    """The logits with and without autograd, for which transformers has separate paths, and every gradient."""
    tokens = torch.arange(TOKENS).view(1, -1)
    with torch.no_grad():
        inferred = model(tokens).logits
    output = model(tokens, labels=tokens)
    output.loss.backward()
    return whole([inferred, output.logits, *(parameter.grad for parameter in model.parameters())])


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=4)
    runs = with_fsdp((2, 2), ALL_RECIPES) | {"transformers": under_transformers(folder / "llama")}
    torch.save(runs, folder / f"seen{rank}")
    dist.destroy_process_group()
