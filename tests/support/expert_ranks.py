"""One of two ranks that train stacked experts, started as: expert_ranks.py FOLDER RANK. It saves what it saw."""

import sys
from pathlib import Path

import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from support.mixtures import TOKENS, experts_of, mixture
from support.tensor_parallel import whole
from support.torch_tools import distance, mxt, torch

MICRO_BATCHES = 2
SPLITS = [{"tp_size": 2}, {"tp_size": 2, "ep_size": 2}, {"fsdp_size": 2, "ep_size": 2}]


def loss_of(model, step, rank):
    """The first batch is so short that it leaves experts idle, and not the same ones on both ranks."""
    tokens = TOKENS[2 * step + rank, None, : 2 + 10 * step]
    return model(tokens, labels=tokens).loss


def averaged_gradients(kind, rank):
    model = mixture("qwen3_moe")
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(mxt.convert(model))
    else:
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for module in (experts_of(model), model):
            fully_shard(module, mesh=mesh)
        mxt.convert(model)
    for step in range(MICRO_BATCHES):
        loss_of(model, step, rank).backward()
    return whole(p.grad for p in model.parameters())


def split_error(folder, **sizes):
    """How far converted experts move the output and any gradient, when transformers has split them over the ranks."""
    from transformers.distributed import DistributedConfig

    model = type(mixture("qwen3_moe")).from_pretrained(folder, distributed_config=DistributedConfig(**sizes)).train()

    def results():
        model.zero_grad()
        output = model(TOKENS, labels=TOKENS)
        output.loss.backward()
        return [output.logits.detach(), *whole(p.grad for p in model.parameters())]

    expected = results()
    mxt.convert(model, "bf16", skip=["self_attn"])
    return max(distance(*pair) for pair in zip(results(), expected, strict=True))


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    averaged = [averaged_gradients(kind, rank) for kind in ("ddp", "fsdp")]
    torch.save((averaged, [split_error(folder / "model", **sizes) for sizes in SPLITS]), folder / f"seen{rank}")
    dist.destroy_process_group()
