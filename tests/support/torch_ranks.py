"""One of two ranks, started by test_torch_distributed.py as: torch_ranks.py FOLDER RANK. It saves what it saw."""

import sys
from pathlib import Path

import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from support import fusion_ranks
from support.tensor_parallel import on_two_ranks, whole
from support.torch_tools import RECIPES, batch, mxt, network, torch

STEPS, OVERFLOW, BREAK, MAX_NORM = 5, 1, 3, 0.05


def model_of(recipe, dtype=torch.float32):
    """The last layer has one row, so a shard of it is empty."""
    return mxt.convert(network(dtype=dtype).append(torch.nn.Linear(37, 1, dtype=dtype)), recipe)


def loss_of(model, step, rank):
    return model(batch(2 * step + rank, next(model.parameters()).dtype)).float().square().mean()


def start(kind, recipe, update):
    model = model_of(recipe, torch.bfloat16 if update else torch.float32)
    if kind == "fsdp":
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        model.register_comm_hook(None, mxt.allreduce_fp32_hook)
    options = {"update": update, "moments": "bf16"} if update else {}
    return model, mxt.AdamW(model.parameters(), eps=1e-3, max_grad_norm=MAX_NORM, **options), mxt.GradScaler()


def train(kind, recipe, update, rank, path=None):
    (model, optimizer, scaler), seen = start(kind, recipe, update), []
    for step in range(STEPS):
        if path and step == BREAK:
            torch.save(
                [model.state_dict(), optimizer.state_dict(), scaler.state_dict(), mxt.scaling_state_dict(model)], path
            )
            model, optimizer, scaler = parts = start(kind, recipe, update)
            *states, scaling = torch.load(path, weights_only=False)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
            mxt.load_scaling_state_dict(model, scaling)
        optimizer.zero_grad()
        overflows = step == OVERFLOW and rank == 1
        loss = loss_of(model, step, rank)
        scaler.scale(loss * (1e36 if overflows and kind == "ddp" else 1)).backward()
        if overflows and kind == "fsdp":  # After the reduction, so that only this rank's shard has it.
            model[0].bias.grad.to_local()[0] = torch.inf
        gradients = whole(p.grad / scaler.get_scale() for p in model.parameters())
        scaler.step(optimizer)
        scaler.update()
        result = optimizer.last_step
        outcome = result.skipped, scaler.get_scale(), torch.tensor(result.grad_norm)
        seen.append({"weights": whole(model.parameters()), "gradients": gradients, "outcome": outcome})
    return seen


def histories_from_one_file(rank, path):
    """Each rank's own histories, before rank 0 saves those of both and after they are loaded."""
    model, resumed = model_of("delayed"), model_of("delayed")
    loss_of(model, 0, rank).backward()
    state = mxt.ScalingState(model).state_dict()
    if rank == 0:
        torch.save(state, path)
    dist.barrier()
    mxt.ScalingState(resumed).load_state_dict(torch.load(path))
    return mxt.scaling_state_dict(model), mxt.scaling_state_dict(resumed)


def averaged_in_bf16():
    """Halving first would flush the smallest bf16, and adding first would overflow the largest."""
    model = torch.nn.Linear(2, 1, bias=False, dtype=torch.bfloat16)
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    ddp.register_comm_hook(dist.group.WORLD, mxt.allreduce_fp32_hook)
    ddp(torch.tensor([[2.0**127, 2.0**-126 + 2.0**-133]], dtype=torch.bfloat16)).backward()
    return model.weight.grad


def sharded_in_bf16(rank):
    """What is saved for backward, an overflow seen by PyTorch's scaler, and shards that are written from outside."""
    seen, mesh = {}, dist.device_mesh.init_device_mesh("cpu", (2,))
    for dtype in (torch.float32, torch.bfloat16):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model = fully_shard(model_of("blockwise", dtype), mesh=mesh, mp_policy=policy)
        optimizer, scaler, saved = mxt.AdamW(model.parameters(), 0), torch.amp.GradScaler("cpu"), []
        for step in range(3):
            optimizer.zero_grad()
            with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
                scaler.scale(loss_of(model, step, rank)).backward()
            model[0].bias.grad.to_local()[0] = torch.inf if step == rank == 1 else 0
            model[0].bias.data.to_local().fill_(step)
            scaler.step(optimizer)
            scaler.update()
        codes = {tensor.shape[1] for tensor in saved if tensor.dtype == torch.uint8}
        seen[str(dtype)] = codes, scaler.get_scale(), optimizer.state[model[2].bias]["step"], whole([model[0].bias])[0]
    return seen


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    runs = {"hook": averaged_in_bf16(), "mixed": sharded_in_bf16(rank), "split": on_two_ranks()}
    runs["fused"] = {kind: fusion_ranks.accumulated(kind, rank) for kind in fusion_ranks.KINDS}
    runs["histories"] = histories_from_one_file(rank, folder / "histories")
    for kind in ("ddp", "fsdp"):
        for recipe, update in [
            *((recipe, None) for recipe in RECIPES),
            ("delayed", "stochastic"),
            ("blockwise", "master"),
            ("nvfp4", "master"),
        ]:
            runs[kind, recipe, update] = [
                train(kind, recipe, update, rank, path) for path in (None, folder / f"saved{rank}")
            ]
    torch.save(runs, folder / f"seen{rank}")
    dist.destroy_process_group()
