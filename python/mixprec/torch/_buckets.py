"""An optimiser's gradients, sorted by where they live, and one verdict on them all."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .._core.arrays import View, view_of
from .._core.call import Call
from .._core.formats import WIDE, DType
from .._core.tensors import check_apart, written_type
from .._training.grad_stats import LossScale, StepResult, Survey
from .._training.multi_tensor import Table


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor that FSDP has sharded, or the tensor itself."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass
class Entry:
    place: int  # Among all of the optimiser's parameters.
    key: Hashable  # Its name, if the optimiser was given names, or else its place.
    parameter: torch.Tensor
    group: dict[str, Any]

    def view(self, function: str, name: str, tensor: torch.Tensor) -> View:
        return view_of(function, f"{name} of parameter {self.key!r}", local(tensor))


def entries_of(optimizer: torch.optim.Optimizer) -> Iterator[Entry]:
    groups = ((group, index, p) for group in optimizer.param_groups for index, p in enumerate(group["params"]))
    for place, (group, index, parameter) in enumerate(groups):
        yield Entry(place, group["param_names"][index] if "param_names" in group else place, parameter, group)


def _labelled(entries: list[Entry], views: list[View]) -> dict[str, View]:
    """Names need not be unique, so each label has the place too."""
    labels = (f"parameter {each.place}" + (f" ({each.key!r})" if each.key != each.place else "") for each in entries)
    return dict(zip(labels, views, strict=True))


def weight_views(function: str, entries: list[Entry]) -> list[View]:
    views = [entry.view(function, "the weights", entry.parameter) for entry in entries]
    try:
        check_apart(function, _labelled(entries, views))
    except ValueError as overlap:
        raise ValueError(f"{overlap}. Tie weights by assigning the Parameter itself, again after assign=True") from None
    return views


def gradient_views(
    function: str, entries: list[Entry], to_write: bool, allowed: tuple[DType, ...] = WIDE
) -> list[View]:
    """Autograd may give two parameters views of one gradient. To be written, those are replaced by copies."""
    views = [entry.view(function, "the gradient", entry.parameter.grad) for entry in entries]
    if not to_write:
        return views
    with suppress(ValueError):
        for entry, view in zip(entries, views, strict=True):
            written_type(function, f"the gradient of parameter {entry.key!r}", view, allowed)
        check_apart(function, _labelled(entries, views))
        return views
    for entry in entries:
        entry.parameter.grad = entry.parameter.grad.clone()
    return gradient_views(function, entries, to_write, allowed)


@dataclass
class Bucket:
    """Parameters on one device that are sharded over the same ranks."""

    table: Table
    device: torch.device
    shard_groups: tuple[dist.ProcessGroup, ...]
    entries: list[Entry] = field(default_factory=list)
    survey: Survey = field(init=False)  # Its verdict is on every bucket of every rank.

    @property
    def keys(self) -> list[Hashable]:
        return [entry.key for entry in self.entries]


# Gives the loss scale on a bucket's device, for as long as its survey is being queued.
ScaleOf: TypeAlias = Callable[[Bucket], AbstractContextManager[LossScale]]


def sort_into_buckets(function: str, optimizer: torch.optim.Optimizer) -> list[Bucket]:
    """The parameters that have gradients, each once. The tables are left for the caller to fill."""
    buckets: dict[Hashable, Bucket] = {}
    seen: set[int] = set()  # A group may list a tied weight twice, and a kernel would race with itself on it.
    for entry in entries_of(optimizer):
        parameter, groups = entry.parameter, ()
        if getattr(parameter, "_fsdp_flattened", False):
            raise ValueError(
                f"{function}: parameter {entry.key!r} belongs to FullyShardedDataParallel, under which each rank would "
                "clip and skip steps by itself; shard the model with torch.distributed.fsdp.fully_shard"
            )
        if parameter.grad is None or id(parameter) in seen:
            continue
        seen.add(id(parameter))
        if isinstance(parameter, DTensor):
            if parameter.grad.placements != parameter.placements:
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
            axes = [axis for axis, placement in enumerate(parameter.placements) if not placement.is_replicate()]
            groups = tuple(map(parameter.device_mesh.get_group, axes))
        key = (device := local(parameter).device), groups
        if key not in buckets:
            call = Call(function, {"params": entry.view(function, "the weights", parameter)})
            buckets[key] = Bucket(Table(call), device, groups)
        buckets[key].entries.append(entry)
    return list(buckets.values())


def judge(
    buckets: list[Bucket],
    scale_of: ScaleOf,
    max_norm: float = math.inf,
    found: torch.Tensor | None = None,
) -> StepResult:
    """Survey the buckets' tables, with the norm and the overflow flag of the whole model.

    `found` is not zero if someone else has seen an overflow.
    """
    squares = None if found is None else torch.where(found.bool().any(), math.nan, 0.0).double()
    if len(buckets) == 1 and not buckets[0].shard_groups:
        (bucket,) = buckets
        bucket.survey = _survey(bucket, bucket.table.gradients_only(), max_norm, scale_of, squares)
        return StepResult(bucket.survey, [(bucket.survey, bucket.keys)])

    parts = [_survey(bucket, bucket.table.gradients_only(), max_norm, scale_of, None) for bucket in buckets]
    for bucket, part in zip(buckets, parts, strict=True):
        own = part.array("squares")
        if bucket.shard_groups and not own.is_cuda:  # FSDP may offload shards to the CPU, where NCCL cannot reduce.
            own = own.to(bucket.entries[0].parameter.device_mesh.device_type)
        for group in bucket.shard_groups:
            dist.all_reduce(own, group=group)
        squares = own if squares is None else squares + own.to(squares.device)
    for bucket in reversed(buckets):  # A scaler's state is on the last one's device by now.
        bucket.survey = _survey(bucket, (0, 0), max_norm, scale_of, squares)
    return StepResult(buckets[0].survey, [(part, bucket.keys) for part, bucket in zip(parts, buckets, strict=True)])


def _survey(bucket: Bucket, records: Any, max_norm: float, scale_of: ScaleOf, others: torch.Tensor | None) -> Survey:
    others = None if others is None else others.to(bucket.device)
    with scale_of(bucket) as scale:
        return Survey(bucket.table, records, max_norm, scale, 0 if others is None else others.data_ptr())
