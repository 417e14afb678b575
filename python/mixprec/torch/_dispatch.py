"""Whether a call goes through its custom operator, or straight to the kernels.

A custom operator lets PyTorch's tracers and modes see a kernel, but costs more host time than a small kernel takes.
In plain eager mode nothing is looking, so the operator's body is called directly, and gives the same bits.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C import _dispatch_keys, _dispatch_tls_local_include_set, _has_torch_function
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling

from ._transforms import is_forward_mode

_P = ParamSpec("_P")
_R = TypeVar("_R")

# The dispatch keys of a dense tensor in eager mode. Any other key means that the dispatcher has work to do: a dispatch
# mode or subclass, a torch.func transform, a tracer, the meta device, or a gradient of zeros that has no memory.
_PLAIN_KEYS = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_OTHER_KEYS = ~functools.reduce(
    operator.or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in _PLAIN_KEYS.split())
).raw_repr()


def is_under_dynamo() -> bool:
    """Whether torch.compile is tracing, or would trace the next Python function, as it does after a graph break."""
    return is_compiling() or get_eval_frame_callback() is not None


def is_plain_eager(*arguments: object) -> bool:
    """Whether no part of PyTorch needs to see an operator that is called with these arguments."""
    if (
        is_compiling()
        or get_eval_frame_callback() is not None  # After a graph break, Dynamo would trace mixprec's own Python.
        or _has_torch_function(arguments)
        or is_forward_mode()  # The operators refuse tangents.
        or _profiler_enabled()  # A profile lists each kernel under its operator, with the shapes.
    ):
        return False
    keys = _dispatch_tls_local_include_set().raw_repr()
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            keys |= _dispatch_keys(argument).raw_repr()
    return not keys & _OTHER_KEYS


def custom_op(
    name: str,
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Register a function as ``torch.ops.mixprec.<name>``, and return one that skips that operator where it can.

    `fake`, `setup_context` and `backward` are as in `torch.library`. The result takes its arguments by position.
    """

    def register(body: Callable[_P, _R]) -> Callable[_P, _R]:
        op = torch.library.custom_op(f"mixprec::{name}", body, mutates_args=())
        op.register_fake(fake)
        differentiable = None
        if setup_context and backward:
            op.register_autograd(backward, setup_context=setup_context)
            differentiable = _autograd_function(name, body, setup_context, backward).apply

        def call(*arguments: Any) -> Any:
            if not is_plain_eager(*arguments):
                return op(*arguments)
            # An operator that has no backward formula records a node which raises in the backward pass.
            run: Callable[..., Any] = (differentiable or op) if torch.is_grad_enabled() else body
            return run(*arguments)

        return call  # type: ignore[return-value]

    return register


def _autograd_function(
    name: str, body: Callable[..., Any], setup_context: Callable[..., None], backward: Callable[..., Any]
) -> Any:
    # A separate setup_context method would make `apply` inspect the signature at every call.
    def forward(ctx: Any, *arguments: Any) -> Any:
        output = body(*arguments)
        setup_context(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(f"_{name.title().replace('_', '')}Function", (torch.autograd.Function,), methods)
