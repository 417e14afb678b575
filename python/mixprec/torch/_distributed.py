"""A communication hook for DDP. DDP inspects a hook's annotations, so they must not be strings."""

import torch
import torch.distributed as dist


def allreduce_fp32_hook(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Average 16-bit gradients over the ranks in float32, and round once.

    Use it as ``ddp.register_comm_hook(None, allreduce_fp32_hook)``, or with a process group in place of None.
    """
    gradients = bucket.buffer()
    wide = gradients.to(torch.promote_types(gradients.dtype, torch.float32)).div_(dist.get_world_size(process_group))
    reduced = dist.all_reduce(wide, group=process_group, async_op=True).get_future()
    return reduced.then(lambda done: gradients.copy_(done.value()[0]))
