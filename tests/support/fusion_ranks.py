"""Micro-batches of a fused block under DDP and FSDP2, which each rank of torch_ranks.py runs."""

import contextlib

import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from support.fusion_models import block
from support.tensor_parallel import whole
from support.torch_tools import OperatorCounts, batch

MICRO_BATCHES = 3
DDP_OPTIONS = {
    "ddp": {},
    "bucket views": {"gradient_as_bucket_view": True},
    "unused parameters": {"find_unused_parameters": True},
}
KINDS = (*DDP_OPTIONS, "fsdp")


def loss_of(model, step, rank):
    return model(batch(2 * step + rank).requires_grad_()).square().mean()


def accumulated(kind, rank):
    """The gradients of the second of two steps, and how many GEMMs added to their results in it."""
    model = block()
    if kind == "fsdp":
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model, **DDP_OPTIONS[kind])
    for _ in range(2):
        model.zero_grad()
        with OperatorCounts() as counts:
            for step in range(MICRO_BATCHES):
                is_last = step == MICRO_BATCHES - 1
                if kind == "fsdp":
                    model.set_requires_gradient_sync(is_last)
                with contextlib.nullcontext() if is_last or kind == "fsdp" else model.no_sync():
                    loss_of(model, step, rank).backward()
    return whole(p.grad for p in model.parameters()), counts.of["add_product"]
