"""A linear layer on DTensors. Each rank multiplies its own parts, with scales from those parts alone.

The collectives are DTensor's own, and are those that PyTorch's layer would run.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._core.arguments import type_name
from ._checks import check_features

Forward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


class _Split(NamedTuple):
    """How the work is shared along one axis of the mesh: the placements of the tensors, and of their gradients."""

    input: Placement
    dinput: Placement
    weight: Placement
    dweight: Placement
    bias: Placement
    dbias: Placement
    output: Placement


def _split(input: Placement, weight: Placement, last: int) -> _Split:
    """The weight stays where it is, and the input moves to suit it. `last` is the input's axis of features."""
    whole, summed = Replicate(), Partial()
    if type(weight) is Shard and weight.dim % 2 == 0:  # Column-wise: each rank has some of the output's features.
        return _Split(whole, summed, weight, weight, Shard(0), Shard(0), Shard(last))
    if type(weight) is Shard:  # Row-wise: each rank has some terms of every sum.
        return _Split(Shard(last), Shard(last), weight, weight, whole, whole, summed)
    if not weight.is_replicate():
        raise ValueError(f"Linear: weight has the placement {weight!r}; redistribute it to Shard or Replicate")
    if type(input) is Shard and input.dim % (last + 1) != last:  # Each rank has some of the tokens.
        return _Split(input, input, whole, summed, whole, summed, input)
    return _Split(whole, whole, whole, whole, whole, whole, whole)


def _local(x: DTensor, placements: list[Placement], gradient_placements: list[Placement]) -> torch.Tensor:
    # Even a move to where x already is would sum a partial gradient here. Later, one sum may serve several layers.
    if list(x.placements) != placements:
        x = x.redistribute(placements=placements)
    return x.to_local(grad_placements=gradient_placements)


def run_on_shards(forward: Forward, input: DTensor, weight: DTensor, bias: DTensor | None) -> DTensor:
    """``forward(input, weight, bias)`` for DTensors, from one call of it on this rank's parts."""
    _check(input, weight, bias)
    mesh = weight.device_mesh
    splits = [_split(x, w, input.ndim - 1) for x, w in zip(input.placements, weight.placements, strict=True)]
    x = _local(input, [split.input for split in splits], [split.dinput for split in splits])
    w = _local(weight, [split.weight for split in splits], [split.dweight for split in splits])
    b = None
    if bias is not None:
        b = _local(bias, [split.bias for split in splits], [split.dbias for split in splits])
        # Of the ranks whose outputs will be summed, only the first adds the bias. Each still gets its whole gradient.
        if any(mesh.get_local_rank(axis) for axis, split in enumerate(splits) if split.output.is_partial()):
            b = b - b.detach()
    # The shape is given because the shards may differ in size.
    whole = torch.empty((*input.shape[:-1], weight.shape[0]), device="meta")
    placements = [split.output for split in splits]
    return DTensor.from_local(forward(x, w, b), mesh, placements, shape=whole.shape, stride=whole.stride())


def _check(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    tensors = {"weight": weight, "input": input} | ({} if bias is None else {"bias": bias})
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            sharded = next(other for other in tensors if isinstance(tensors[other], DTensor))
            raise TypeError(
                f"Linear: {sharded} is a DTensor but {name} is a {type_name(tensor)}; make both DTensors, as "
                "parallelize_module does, or neither. Under FSDP, call the module that was given to fully_shard"
            )
        if tensor.device_mesh != weight.device_mesh:
            raise ValueError(
                f"Linear: {name} is on {tensor.device_mesh} but weight is on {weight.device_mesh}; use one mesh"
            )
    check_features("Linear", input, weight)
