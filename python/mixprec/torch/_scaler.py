"""A loss scaler that stands in for torch.amp.GradScaler."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import LossScaler, StepResult
from .._arguments import flag, type_name
from .._training.scaler import ScaleChange
from ._buckets import judge, local, sort_into_buckets
from ._optimizer import AdamW


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.values() if gradient.is_sparse else local(gradient)


def _can_skip_on_gpu(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it takes a `found_inf` attribute, as PyTorch's fused optimisers do, and is unharmed by a skipped step."""
    # A wrapper or a subclass may forward the attributes that it is asked for, but not those that are set on it.
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad):
        return False
    for group in optimizer.param_groups:
        if not group.get("fused"):
            return False
        # Fused SGD makes its momentum buffers at its first step, and leaves them uninitialised if that is skipped.
        needs_state = isinstance(optimizer, torch.optim.SGD) and group["momentum"]
        for parameter in group["params"]:
            if parameter.grad is not None and (
                not parameter.is_cuda or (needs_state and not optimizer.state.get(parameter))
            ):
                return False
    return True


def _step_unless(found: torch.Tensor | None, optimizer: torch.optim.Optimizer) -> Any:
    """For gradients that have been unscaled."""
    if found is None or not _can_skip_on_gpu(optimizer):
        return None if found else optimizer.step()
    optimizer.grad_scale, optimizer.found_inf = getattr(optimizer, "grad_scale", None), found.float()
    try:
        return optimizer.step()
    finally:
        del optimizer.grad_scale, optimizer.found_inf


class GradScaler:
    """`mixprec.LossScaler`, with its floor, history and warnings, for any PyTorch optimiser.

    With mixprec's `AdamW`, `step` unscales in the optimiser's own pass, takes 16-bit gradients, and does not wait for
    the GPU. Nor does it wait before PyTorch's fused optimisers. Under DDP and FSDP2 every rank takes the same decision.
    Gradients are named if the optimiser was given ``model.named_parameters()``.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 1.0,
        *,
        enabled: bool = True,
    ) -> None:
        self._scaler = LossScaler(init_scale, growth_factor, backoff_factor, growth_interval, min_scale)
        self._enabled = flag("GradScaler", "enabled", enabled)
        self._found: dict[int, torch.Tensor | None] = {}  # For each optimiser of the open step; None without gradients.
        self._stepped: set[int] = set()

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        """The scale, after waiting for the GPU."""
        return self._scaler.get_scale() if self._enabled else 1.0

    @property
    def history(self) -> list[ScaleChange]:
        """As `mixprec.LossScaler.history`."""
        return self._scaler.history

    @torch.compiler.disable
    def scale(self, outputs: Any) -> Any:
        """A loss times the scale, in float32; or a list or tuple of them."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self.scale, outputs))
        if not isinstance(outputs, torch.Tensor):
            raise TypeError(f"GradScaler.scale: outputs has type {type_name(outputs)}; pass a tensor or a list of them")
        if not outputs.is_floating_point():
            raise TypeError(f"GradScaler.scale: outputs has dtype {outputs.dtype}; pass a floating-point loss")
        self._scaler.scale_loss(local(outputs))
        with self._scaler._reading_scale() as scale:
            copy = scale.clone()
        return outputs.float() * copy.to(outputs.device)  # A graph on another device may be keeping the scale there.

    @torch.compiler.disable
    @torch.no_grad()
    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divide an optimiser's gradients by the scale in place, so that they can be clipped or looked at."""
        function = "GradScaler.unscale_"
        if not self._enabled:
            return
        if id(optimizer) in self._found:
            raise RuntimeError(f"{function}: these gradients have been unscaled already; call update() first")
        buckets = sort_into_buckets(function, optimizer)
        for bucket in buckets:
            for entry in bucket.entries:
                if entry.parameter.grad.dtype == torch.float16:
                    raise ValueError(
                        f"{function}: the gradient of parameter {entry.key!r} is fp16, and would flush to zero; keep "
                        "float32 parameters, or call only step() with mixprec's AdamW and its max_grad_norm"
                    )
                if entry.parameter.grad.is_sparse:  # Its terms for one element may overflow only when they are added.
                    entry.parameter.grad = entry.parameter.grad.coalesce()
                bucket.table.add(entry.view(function, "the gradient", _values(entry.parameter.grad)))
        self._note(
            optimizer, buckets and judge(buckets, lambda each: self._scaler._for_survey(each.table.call, each.keys))
        )
        for bucket in buckets:
            gradients = [_values(entry.parameter.grad) for entry in bucket.entries]
            torch._foreach_mul_(gradients, bucket.survey.array("unscale"))

    @torch.compiler.disable
    def step(self, optimizer: torch.optim.Optimizer) -> Any:
        """Unscale, unless `unscale_` has, and take the optimiser's step if every gradient is finite."""
        if not self._enabled:
            return optimizer.step()
        if id(optimizer) in self._stepped:
            raise RuntimeError("GradScaler.step: this optimiser has stepped already; call update() first")
        if isinstance(optimizer, AdamW):
            result = self._fused_step(optimizer)
        else:
            if id(optimizer) not in self._found:
                self.unscale_(optimizer)
            result = _step_unless(self._found[id(optimizer)], optimizer)
        self._stepped.add(id(optimizer))
        return result

    @torch.compiler.disable
    def update(self) -> None:
        """Close the step: the scale shrinks if any optimiser met an overflow, and grows after enough that met none."""
        if not self._enabled:
            return
        if not self._found:
            raise RuntimeError("GradScaler.update: no optimiser has stepped; call step(optimizer) first")
        flags = [found for found in self._found.values() if found is not None]
        self._found, self._stepped = {}, set()
        if flags:
            self._scaler.update(
                torch.stack([found.to(flags[0].device) for found in flags]).any() if flags[1:] else flags[0]
            )

    def state_dict(self) -> dict[str, Any]:
        """With the keys of `torch.amp.GradScaler`, so either loads the other's."""
        return self._scaler.state_dict() if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._enabled:
            self._scaler.load_state_dict(state_dict)

    def _fused_step(self, optimizer: AdamW) -> Any:
        is_unscaled = id(optimizer) in self._found
        optimizer._scaler, optimizer.found_inf = None if is_unscaled else self._scaler, self._found.get(id(optimizer))
        earlier = optimizer.last_step
        try:
            result = optimizer.step()
        finally:
            del optimizer._scaler, optimizer.found_inf
        self._note(optimizer, optimizer.last_step is not earlier and optimizer.last_step)
        return result

    def _note(self, optimizer: torch.optim.Optimizer, result: Any) -> None:
        self._found[id(optimizer)] = result._survey.array("found") if isinstance(result, StepResult) else None
