"""A loss scaler that stands in for torch.amp.GradScaler."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .. import LossScaler, StepResult, _native
from .._core.arguments import flag, type_name
from .._core.arrays import View
from .._training.grad_stats import field_array
from .._training.scaler import ScaleChange
from ._buckets import Bucket, keep_buckets_apart, local, reduce_grad_stats, sort_into_buckets
from ._optimizer import AdamW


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


def _step_unless(found: torch.Tensor | None, optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
    """Take the step unless `found` is true. The gradients have already been unscaled."""
    if found is None or not _can_skip_on_gpu(optimizer):
        return None if found else step()
    optimizer.grad_scale, optimizer.found_inf = getattr(optimizer, "grad_scale", None), found.float()
    try:
        return step()
    finally:
        del optimizer.grad_scale, optimizer.found_inf


def _or_in_pytorchs_order(init: Callable[..., None]) -> Callable[..., None]:
    """Arguments that begin with a device are named as `torch.amp.GradScaler` names them."""

    @functools.wraps(init)
    def either(self: object, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[0], str | torch.device):
            init(self, **inspect.signature(torch.amp.GradScaler).bind(*args).arguments, **kwargs)
        else:
            init(self, *args, **kwargs)

    return either


def _has_device(device: str | torch.device | None) -> bool:
    kind = str(device).partition(":")[0]
    if device is not None and kind not in ("cpu", "cuda"):
        raise ValueError(f"GradScaler: device is {device!r}; pass 'cuda' or 'cpu'")
    return kind != "cuda" or bool(torch.cuda.is_available())


class GradScaler:
    """`mixprec.LossScaler`, with its floor, history and warnings, for any PyTorch optimiser.

    With mixprec's `AdamW`, `step` unscales in the optimiser's own pass, takes 16-bit gradients, and does not wait for
    the GPU. Nor does it wait before PyTorch's fused optimisers. Under DDP and FSDP2 every rank takes the same decision.
    Gradients are named if the optimiser was given ``model.named_parameters()``.

    It has every method of `torch.amp.GradScaler`, and takes that class's arguments too, with the device first. The
    scale lives where the loss does. As in PyTorch, ``device="cuda"`` disables the scaler where there is no GPU.
    """

    _has_given_scale = False

    @_or_in_pytorchs_order
    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 1.0,
        *,
        enabled: bool = True,
        device: str | torch.device | None = None,
    ) -> None:
        self._scaler = LossScaler(init_scale, growth_factor, backoff_factor, growth_interval, min_scale)
        self._enabled = flag("GradScaler", "enabled", enabled)
        if not _has_device(device) and self._enabled:
            warnings.warn("GradScaler: device is 'cuda', but PyTorch finds no GPU, so it is disabled", stacklevel=3)
            self._enabled = False
        self._found: dict[int, torch.Tensor | None] = {}  # For each optimiser of the open step; None without gradients.
        self._stepped: set[int] = set()

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        """The scale, after waiting for the GPU."""
        self._has_given_scale = True
        return self._scaler.get_scale() if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return float(self._scaler._read("GradScaler.get_growth_factor")["growth_factor"])

    def set_growth_factor(self, new_factor: float) -> None:
        self._set("GradScaler.set_growth_factor", "growth_factor", "new_factor", new_factor)

    def get_backoff_factor(self) -> float:
        return float(self._scaler._read("GradScaler.get_backoff_factor")["backoff_factor"])

    def set_backoff_factor(self, new_factor: float) -> None:
        self._set("GradScaler.set_backoff_factor", "backoff_factor", "new_factor", new_factor)

    def get_growth_interval(self) -> int:
        return int(self._scaler._read("GradScaler.get_growth_interval")["growth_interval"])

    def set_growth_interval(self, new_interval: int) -> None:
        self._set("GradScaler.set_growth_interval", "growth_interval", "new_interval", new_interval)

    @property
    def history(self) -> list[ScaleChange]:
        """As `mixprec.LossScaler.history`."""
        return self._scaler.history

    @torch.compiler.disable
    def scale(self, outputs: Any) -> Any:
        """A loss times the scale, in float32; or a list, tuple or iterator of them."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self.scale, outputs))
        if not isinstance(outputs, torch.Tensor):
            if (
                isinstance(outputs, Iterable)
                and not isinstance(outputs, str | Mapping)
                and not hasattr(outputs, "shape")
            ):
                return map(self.scale, outputs)
            raise TypeError(f"GradScaler.scale: outputs has type {type_name(outputs)}; pass a tensor or a list of them")
        if not outputs.is_floating_point():
            raise TypeError(f"GradScaler.scale: outputs has dtype {outputs.dtype}; pass a floating-point loss")
        self._scaler.scale_loss(local(outputs.detach()))  # This only notes whether the loss is finite.
        self._has_given_scale = True
        with self._scaler._field("scale") as scale:
            copy = scale.clone()
        return outputs.float() * copy.to(outputs.device)  # A graph on another device may be keeping the scale there.

    @torch.compiler.disable
    @torch.no_grad()
    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divide an optimiser's gradients by the scale in place, so that they can be clipped or looked at."""
        function = "GradScaler.unscale_"
        if not self._enabled:
            return
        self._require_scaled(function)
        if id(optimizer) in self._found:
            raise RuntimeError(f"{function}: these gradients have been unscaled already; call update() first")
        buckets = sort_into_buckets(function, optimizer)
        for bucket in buckets:
            for key, parameter in zip(bucket.keys, bucket.parameters, strict=True):
                if parameter.grad.dtype == torch.float16:
                    raise ValueError(
                        f"{function}: the gradient of parameter {key!r} is fp16, and would flush to zero; keep "
                        "float32 parameters, or call only step() with mixprec's AdamW and its max_grad_norm"
                    )
                if parameter.grad.is_sparse:  # Its terms for one element may overflow only when they are added.
                    parameter.grad = parameter.grad.coalesce()
        keep_buckets_apart(function, buckets, writes_weights=False, writes_gradients=True)
        for bucket in buckets:
            bucket.list_gradients(function)

        def grad_stats(bucket: Bucket, **options: Any) -> View:
            return self._scaler._grad_stats(bucket.tensors, bucket.keys, math.inf, **options)

        self._note(optimizer, reduce_grad_stats(buckets, grad_stats) if buckets else None)
        for bucket in buckets:
            torch._foreach_mul_(bucket.gradients, field_array(bucket.stats, "unscale"))

    @torch.compiler.disable
    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale, unless `unscale_` has, and take the optimiser's step if every gradient is finite.

        The other arguments go to the optimiser's `step`. A closure is refused, since its gradients would stay scaled.
        """
        function, step = "GradScaler.step", functools.partial(optimizer.step, *args, **kwargs)
        if not self._enabled:
            return step()
        if kwargs.get("closure") is not None or (args and callable(args[0])):
            raise RuntimeError(f"{function}: a closure's gradients cannot be unscaled; call it before this step")
        self._require_scaled(function)
        if id(optimizer) in self._stepped:
            raise RuntimeError(f"{function}: this optimiser has stepped already; call update() first")
        if isinstance(optimizer, AdamW):
            result = self._fused_step(optimizer, step)
        else:
            if id(optimizer) not in self._found:
                self.unscale_(optimizer)
            result = _step_unless(self._found[id(optimizer)], optimizer, step)
        self._stepped.add(id(optimizer))
        return result

    @torch.compiler.disable
    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Close the step: the scale shrinks if any optimiser met an overflow, and grows after enough that met none.

        With `new_scale` it takes that value instead. A CUDA tensor is copied on the GPU, and so cannot be checked.
        """
        function = "GradScaler.update"
        if not self._enabled:
            return
        flags = [found for found in self._found.values() if found is not None]
        if new_scale is not None:
            self._set(function, "scale", "new_scale", new_scale)
            for key, at_start in _native.OPEN_STEP_FIELDS.items():
                self._write(key, at_start)
        elif not self._found:
            raise RuntimeError(f"{function}: no optimiser has stepped; call step(optimizer) first")
        self._found, self._stepped = {}, set()
        if flags and new_scale is None:
            self._scaler.update(
                torch.stack([found.to(flags[0].device) for found in flags]).any() if flags[1:] else flags[0]
            )

    def state_dict(self) -> dict[str, Any]:
        """With the keys of `torch.amp.GradScaler`, so either loads the other's."""
        return self._scaler.state_dict() if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._enabled:
            self._scaler.load_state_dict(state_dict)

    def _require_scaled(self, function: str) -> None:
        if not self._has_given_scale:
            raise RuntimeError(f"{function}: no loss has been scaled; call scaler.scale(loss).backward() first")

    def _set(self, function: str, key: str, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            if value.numel() != 1:
                raise ValueError(f"{function}: {name} has shape {tuple(value.shape)}; pass a tensor with one element")
            if value.is_cuda and key == "scale":
                return self._write(key, value.detach().reshape(()))
            value = value.item()
        self._write(key, self._scaler._checked(function, key, name, value))

    def _write(self, key: str, value: float | torch.Tensor) -> None:
        """Set a field of the scaler's state in stream order, without waiting for the GPU."""
        with self._scaler._field(key) as array:
            field = torch.as_tensor(array)
            field.fill_(value.to(field.device) if isinstance(value, torch.Tensor) else value)

    def _fused_step(self, optimizer: AdamW, step: Callable[[], Any]) -> Any:
        is_unscaled = id(optimizer) in self._found
        optimizer._scaler, optimizer.found_inf = None if is_unscaled else self._scaler, self._found.get(id(optimizer))
        earlier = optimizer.last_step
        try:
            result = step()
        finally:
            del optimizer._scaler, optimizer.found_inf
        self._note(optimizer, None if optimizer.last_step is earlier else optimizer.last_step)
        return result

    def _note(self, optimizer: torch.optim.Optimizer, result: StepResult | None) -> None:
        self._found[id(optimizer)] = None if result is None else field_array(result._stats, "found")
