"""The amax histories of a layer with delayed scaling.

A step opens at a forward pass and closes when a backward pass ends. Activation checkpointing repeats a forward pass,
perhaps several steps later, and the repeat must get the scale that the first pass had.
"""

import collections
import inspect
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from .. import _native
from .._core.arrays import Array
from .._ops.quantized import Quantized
from .._training.delayed_scaling import DelayedScaling
from ._layer_state import LayerState
from ._recipes import RECIPES, operands

MAX_DEPTH = _native.MOST_EARLIER_STEPS

_RECOMPUTES = "mixprec.recomputes"


def _recording_node(records_gradients: bool) -> Any:
    """The node of the autograd Function whose forward is running and will have a backward, or None.

    The Function is the layer's own, a compiled graph's, or that of reentrant checkpointing. Reentrant checkpointing
    turns gradients off as no_grad does, so only the Python stack tells its first pass from inference.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            ctx = frame.f_locals.get(code.co_varnames[0])
            is_node = isinstance(ctx, torch.autograd.function.BackwardCFunction) and ctx.next_functions
            # A compiled graph never recomputes a call that it makes under no_grad.
            if is_node and (records_gradients or type(ctx).__name__ != "CompiledFunctionBackward"):
                return ctx
    return None


class LayerScaling(DelayedScaling):
    """As a linear layer needs it: a history far above its step's amax is emptied, and earlier scales are kept."""

    is_open = False  # Whether the host knows of a cast since the last update.

    def cast(self, x: Array, transposed: bool, steps_ago: int = 0) -> tuple[Quantized, ...]:
        """`x` and, if asked for, its transpose. With the scale of a closed step, the amax is not recorded."""
        self.is_open |= not steps_ago
        arguments = "Linear", x, "nearest", None, None, None, steps_ago
        if transposed:
            return self._cast(_native.quantize_with_transpose, *arguments)
        return (self._cast(_native.quantize, *arguments),)

    def update(self) -> None:
        super().update()
        self.is_open = False

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.is_open = state["amax"] is not None

    def _tail(self) -> tuple[float, int]:
        # A stale scale wastes over half of the format's normal range.
        return {"e4m3": 2.0**8, "e5m2": 2.0**16}[self._type.name], MAX_DEPTH


class Histories(LayerState):
    """The histories of one layer's input and output gradient. The weight has none, and is measured at each cast."""

    def __init__(self) -> None:
        super().__init__()
        self.scalings = {role: LayerScaling(RECIPES["delayed"][role].fmt) for role in ("input", "gradient")}
        # Autograd numbers its nodes in order. These are the numbers at which the input's steps began, newest first.
        self._step_starts: collections.deque[int] = collections.deque(maxlen=MAX_DEPTH)
        self._opened_by: weakref.ref[Any] | None = None  # The first node of the input's last step.
        self._closing_task: int | None = None  # The backward pass, or graph task, at whose end the step closes.
        self._callback: weakref.ref[Any] | None = None  # That task owns it, and drops it if an exception is raised.
        self._recomputed_steps_ago: int | None = None

    def cast_input(self, x: torch.Tensor, records_gradients: bool) -> tuple[Quantized, ...]:
        """Cast `x`, and for wgrad its transpose. If no backward pass will follow, `x` is measured instead."""
        task = torch._C._current_graph_task_id()
        if task < 0:  # No backward pass is running.
            steps_ago = self._begin_pass(records_gradients)
        else:
            steps_ago = self._begin_recomputation(records_gradients, task)
        if steps_ago is None:
            return operands(x, RECIPES["delayed"]["input"], records_gradients)
        return self.scalings["input"].cast(x, records_gradients, steps_ago)

    def cast_gradient(self, dy: torch.Tensor, transposed: bool) -> tuple[Quantized, ...]:
        results = self.scalings["gradient"].cast(dy, transposed)
        if torch._C._current_autograd_node() is None:  # A traced backward pass runs no callback at its end.
            self._close()
        else:
            self._close_after(torch._C._current_graph_task_id())
        return results

    def _begin_pass(self, records_gradients: bool) -> int | None:
        """Open a step if none is open. Return 0 for the open step's scale, or None if the input is to be measured."""
        if (node := _recording_node(records_gradients)) is None:
            return None
        if not records_gradients:
            node.metadata[_RECOMPUTES] = True
        scaling = self.scalings["input"]
        if self._closing_task is not None:  # An exception cut the last backward pass short, and its step goes on.
            self._closing_task, self._opened_by = None, weakref.ref(node)
        elif scaling.is_open and not (self._opened_by and self._opened_by()):
            scaling.update()  # The step's graph is gone, so no backward pass will close it.
        if not scaling.is_open:
            self._opened_by = weakref.ref(node)
            self._step_starts.appendleft(node._sequence_nr())
        return 0

    def _begin_recomputation(self, records_gradients: bool, task: int) -> int | None:
        """How many steps ago this forward pass first ran, or None if its input was measured then.

        A forward pass inside a backward pass is a recomputation for the running node. That node's sequence number
        tells in which step it was made.
        """
        node = torch._C._current_autograd_node()
        if node is None and records_gradients:
            raise RuntimeError(
                "Linear: compiled autograd hides which delayed scale a checkpointed pass had; use another recipe"
            )
        if node is None or not (records_gradients or _RECOMPUTES in node.metadata or _recording_node(False)):
            return None
        self._close_after(task)
        # A nested backward pass runs nodes that were made just now, so it keeps the step that the outer pass found.
        if self._closing_task == task:
            self._recomputed_steps_ago = self._steps_since(node._sequence_nr()) if self._step_starts else None
        return self._recomputed_steps_ago

    def _steps_since(self, number: int) -> int:
        starts = self._step_starts
        later = next((i for i, start in enumerate(starts) if start <= number), len(starts))
        if later == MAX_DEPTH:
            raise RuntimeError(
                f"Linear: a checkpointed pass is recomputed after {MAX_DEPTH} later steps, and its delayed scale is "
                "gone; run its backward pass sooner, or use another recipe"
            )
        # A node that is older than every step precedes this layer in its checkpointed region, so any scale will do.
        return min(later, len(starts) - 1) + (not self.scalings["input"].is_open)

    def _close_after(self, task: int) -> None:
        """Have the step closed when the outermost backward pass ends."""
        if self._closing_task is None or not (self._callback and self._callback()):
            callback = self._close
            self._closing_task, self._callback = task, weakref.ref(callback)
            torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _close(self) -> None:
        self._closing_task = None
        for scaling in self.scalings.values():
            if scaling.is_open:
                scaling.update()

    def __reduce__(self) -> tuple[Any, ...]:
        return Histories, (), {"scalings": self.scalings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for role, scaling in self.scalings.items():
            scaling.load_state_dict(state["scalings"][role].state_dict())
