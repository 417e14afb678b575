"""An optimiser's parameters, sorted into one TensorList for each device, and the GradStats of them all."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .. import _native
from .._core.arrays import View
from .._training.grad_stats import StepResult, field_array

_TIE_HINT = ". Tie weights by assigning the Parameter itself, again after assign=True"


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor that FSDP has sharded, or the tensor itself."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gradient_values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.values() if gradient.is_sparse else local(gradient)


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[tuple[int, Hashable, torch.Tensor, int]]:
    """Each parameter's place among them all, its key, the parameter, and the index of its group.

    The key is the parameter's name if the optimiser was given names, and otherwise its place.
    """
    place = 0
    for group_index, group in enumerate(optimizer.param_groups):
        names = group.get("param_names")
        for index, parameter in enumerate(group["params"]):
            yield place, names[index] if names else place, parameter, group_index
            place += 1


@dataclass
class Bucket:
    """Parameters on one device that are sharded over the same ranks. The lists have an item for each parameter."""

    device: torch.device
    shard_groups: tuple[dist.ProcessGroup, ...]
    places: list[int] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)
    group_indices: list[int] = field(default_factory=list)
    parameters: list[torch.Tensor] = field(default_factory=list)
    weights: list[torch.Tensor] = field(default_factory=list)  # This rank's part of each parameter.
    gradients: list[torch.Tensor] = field(default_factory=list)  # Likewise.
    tensors: _native.TensorList = field(init=False)
    stats: View = field(init=False)  # The GradStats of every bucket of every rank, on this bucket's device.

    def list_parameters(self, function: str, writes_gradients: bool) -> None:
        """Check the weights and the gradients, and set `tensors` to both."""
        places, keys = self.places, self.keys

        def label(index: int) -> str:
            """Names need not be unique, so the label has the place too."""
            return f"parameter {places[index]}" + (f" ({keys[index]!r})" if keys[index] != places[index] else "")

        weights = self.weights, label
        self.tensors = _native.parameter_list(function, weights, self._labelled_gradients(), [], _TIE_HINT)
        if writes_gradients and not self.tensors.can_write_gradients(allows_float64=False):
            self._copy_gradients()
            self.list_parameters(function, writes_gradients)

    def list_gradients(self, function: str) -> None:
        """Set `tensors` to the gradients alone, which are going to be unscaled in place."""
        self.gradients = [gradient_values(parameter.grad) for parameter in self.parameters]
        self.tensors = _native.gradient_list(function, self._labelled_gradients())
        if not self.tensors.can_write_gradients(allows_float64=True):
            self._copy_gradients()
            self.list_gradients(function)

    def _labelled_gradients(self) -> "_native.LabelledArrays":
        keys = self.keys  # A TensorList keeps the function, and the garbage collector would not see a cycle through it.
        return self.gradients, lambda index: f"the gradient of parameter {keys[index]!r}"

    def _copy_gradients(self) -> None:
        """Autograd may give two parameters views of one gradient, which would then be unscaled twice."""
        for parameter in self.parameters:
            parameter.grad = parameter.grad.clone()
        self.gradients = [local(parameter.grad) for parameter in self.parameters]


def sort_into_buckets(function: str, optimizer: torch.optim.Optimizer) -> list[Bucket]:
    """The parameters that have gradients, each once."""
    buckets: dict[Hashable, Bucket] = {}
    seen: set[int] = set()  # A group may list a tied weight twice, and a kernel would race with itself on it.
    for place, key, parameter, group_index in parameters_of(optimizer):
        if getattr(parameter, "_fsdp_flattened", False):
            raise ValueError(
                f"{function}: parameter {key!r} belongs to FullyShardedDataParallel, under which each rank would "
                "clip and skip steps by itself; shard the model with torch.distributed.fsdp.fully_shard"
            )
        weights, gradient, shard_groups = parameter, parameter.grad, ()
        if gradient is None or id(parameter) in seen:
            continue
        seen.add(id(parameter))
        if isinstance(parameter, DTensor):
            if gradient.placements != parameter.placements:
                gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
            axes = [axis for axis, placement in enumerate(parameter.placements) if not placement.is_replicate()]
            shard_groups = tuple(map(parameter.device_mesh.get_group, axes))
            weights, gradient = local(parameter), local(gradient)
        bucket = buckets.get(where := (weights.get_device(), shard_groups))
        if bucket is None:
            bucket = buckets[where] = Bucket(weights.device, shard_groups)
        bucket.places.append(place)
        bucket.keys.append(key)
        bucket.group_indices.append(group_index)
        bucket.parameters.append(parameter)
        bucket.weights.append(weights)
        bucket.gradients.append(gradient)
    return list(buckets.values())


def keep_buckets_apart(function: str, buckets: list[Bucket], writes_weights: bool, writes_gradients: bool) -> None:
    """A bucket checks its own tensors for shared memory. This does so for buckets that share a device.

    Sharded and plain parameters give such buckets.
    """
    for device in {bucket.device for bucket in buckets}:
        sharing = [bucket for bucket in buckets if bucket.device == device]
        if len(sharing) == 1:
            continue
        whole = Bucket(device, ())
        for bucket in sharing:
            whole.places += bucket.places
            whole.keys += bucket.keys
            whole.parameters += bucket.parameters
            whole.weights += bucket.weights
            whole.gradients += bucket.gradients
        if writes_weights:
            whole.list_parameters(function, writes_gradients)
        else:
            whole.list_gradients(function)
        for bucket in sharing:  # Gradients that shared memory have been replaced by copies.
            bucket.gradients = [local(parameter.grad) for parameter in bucket.parameters]


def reduce_grad_stats(
    buckets: list[Bucket], grad_stats: Callable[..., View], found: torch.Tensor | None = None
) -> StepResult:
    """Give each bucket a GradStats with the norm and the overflow flag of the whole model.

    Args:
        grad_stats: Runs `_native.unscale_check_norm` on a bucket, and passes its keyword arguments on.
        found: Not zero if the caller has already seen an overflow.
    """
    squares = None if found is None else torch.where(found.bool().any(), math.nan, 0.0).double()

    def stats_with_squares(bucket: Bucket, **options: Any) -> View:
        return grad_stats(bucket, other_squares=None if squares is None else squares.to(bucket.device), **options)

    if len(buckets) == 1 and not buckets[0].shard_groups:
        (bucket,) = buckets
        bucket.stats = stats_with_squares(bucket)
        return StepResult(bucket.stats, [(bucket.stats, bucket.keys)])

    parts = [grad_stats(bucket) for bucket in buckets]
    for bucket, part in zip(buckets, parts, strict=True):
        own = field_array(part, "squares")
        if bucket.shard_groups and not own.is_cuda:  # FSDP may offload shards to the CPU, where NCCL cannot reduce.
            own = own.to(bucket.parameters[0].device_mesh.device_type)
        for group in bucket.shard_groups:
            dist.all_reduce(own, group=group)
        squares = own if squares is None else squares + own.to(squares.device)
    for bucket in reversed(buckets):  # A scaler's state is now on the last bucket's device, so this saves it a move.
        bucket.stats = stats_with_squares(bucket, reads_gradients=False)
    return StepResult(buckets[0].stats, [(part, bucket.keys) for part, bucket in zip(parts, buckets, strict=True)])
