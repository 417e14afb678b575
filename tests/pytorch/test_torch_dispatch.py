"""The layers skip their custom operators in plain eager mode, and use them wherever PyTorch is looking."""

import contextlib
import functools

import pytest

from support.torch_tools import ALL_RECIPES, DEVICES, assert_same, batch, mxt, results, torch

from torch._subclasses import FakeTensorMode  # isort: skip
from torch.fx.experimental.proxy_tensor import make_fx  # isort: skip
from torch.overrides import TorchFunctionMode  # isort: skip
from torch.testing._internal.two_tensor import TwoTensor  # isort: skip
from torch.utils._python_dispatch import TorchDispatchMode  # isort: skip
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
FORWARD = {"prepare", "product", "norm", "softmax", "cross_entropy"}
BACKWARD = {"prepare", "product", "column_sums", "norm_backward", "softmax_backward", "cross_entropy_backward"}


class Model(torch.nn.Module):
    """It calls every operator."""

    def __init__(self, recipe="blockwise", dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        linears = (mxt.Linear(*sizes, dtype=dtype, recipe=recipe) for sizes in ((37, 131), (131, 37)))
        self.layers = torch.nn.Sequential(mxt.RMSNorm(37, dtype=dtype), *linears, mxt.LayerNorm(37, dtype=dtype))

    def forward(self, x):
        logits = mxt.log_softmax(mxt.softmax(self.layers(x), 0)).flatten(0, -2)
        return mxt.cross_entropy(logits, torch.arange(logits.shape[0], device=x.device), reduction="none")


def ours(operators):
    """The names of those that are mixprec's."""
    names = (str(each).replace("::", ".").split(".") for each in operators)
    return {parts[1] for parts in names if parts[0] == "mixprec"}


def in_graph(module):
    return ours(node.target for node in module.graph.nodes)


class DispatchWatcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


class FunctionWatcher(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


@pytest.fixture
def calls(monkeypatch):
    """The operators that are called, as seen by no mode."""
    seen, call = [], torch._ops.OpOverload.__call__

    def record(op, /, *args, **kwargs):
        seen.append(op)
        return call(op, *args, **kwargs)

    monkeypatch.setattr(torch._ops.OpOverload, "__call__", record)
    return seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_eager_mode_calls_no_operator_and_has_their_bits(recipe, dtype, device, calls):
    direct, watched = (Model(recipe, dtype).to(device) for _ in range(2))
    for step, shape in enumerate([(18, 37), (2, 9, 37)]):
        x = batch(step, dtype, 18).view(shape).to(device)
        calls.clear()
        actual = results(direct, x)
        assert ours(calls) == set()
        with DispatchWatcher():
            assert_same(actual, results(watched, x))
        assert ours(calls) >= (FORWARD | BACKWARD) - {"prepare"}
    assert_same(mxt.scaling_state_dict(direct), mxt.scaling_state_dict(watched))


EAGER_CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": functools.partial(torch.autocast, "cpu"),
    "cached_weights": mxt.cached_weights,
    "saved-tensor hooks": torch.autograd.graph.save_on_cpu,
}


@pytest.mark.parametrize("context", EAGER_CONTEXTS)
def test_a_context_that_watches_no_operator_keeps_the_direct_path(context, calls):
    model = Model()
    with EAGER_CONTEXTS[context]():
        actual = model(batch(0))
        assert ours(calls) == set()
        with DispatchWatcher():
            assert_same(actual, model(batch(0)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_dispatch_mode_may_see_only_one_pass(watched, recomputes, device):
    model, x, watcher = Model().to(device), batch(0).to(device).requires_grad_(), DispatchWatcher()
    with watcher if watched == "forward" else contextlib.nullcontext():
        y = checkpoint(model, x, use_reentrant=False) if recomputes else model(x)
    with watcher if watched == "backward" else contextlib.nullcontext():
        gradients = torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
    assert ours(watcher.seen) >= (FORWARD if watched == "forward" else BACKWARD)
    assert_same(gradients, results(model, x.detach())[1:])


def test_a_function_mode_sees_the_operators():
    with FunctionWatcher() as watcher:
        Model()(batch(0))
    assert ours(watcher.seen) == FORWARD


def test_a_subclass_with_torch_function_sees_the_operators():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    assert type(Model()(batch(0).as_subclass(Watched))) is Watched
    assert ours(seen) == FORWARD


def test_a_subclass_with_torch_dispatch_runs_the_operators_on_its_parts():
    model = Model()
    with torch.no_grad():
        both = model(TwoTensor(batch(0), batch(1)))
        assert_same([both.a, both.b], [model(batch(0)), model(batch(1))])


def test_a_checkpointing_policy_sees_the_operators():
    seen = []
    contexts = functools.partial(
        create_selective_checkpoint_contexts, lambda _, op, *__, **___: seen.append(op) or CheckpointPolicy.MUST_SAVE
    )
    checkpoint(Model(), batch(0), use_reentrant=False, context_fn=contexts)
    assert ours(seen) == FORWARD


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_with_no_memory_get_shapes_from_the_operators(kind):
    expected = [tensor.shape for tensor in results(Model(), batch(0))]
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        assert [tensor.shape for tensor in results(Model(), torch.empty(19, 37))] == expected


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_operators(pre_dispatch):
    assert in_graph(make_fx(Model(), pre_dispatch=pre_dispatch)(batch(0))) == FORWARD


def test_export_records_the_operators():
    assert in_graph(torch.export.export(Model(), (batch(0),))) == FORWARD


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo looks at it on the saved tensors.
def test_compiled_autograd_records_the_operators_of_a_direct_forward_pass():
    torch.compiler.reset()
    model, graphs = Model(), []
    expected = results(Model(), batch(0))[2:]
    loss = model(batch(0)).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)):
        loss.backward()
    assert set().union(*map(in_graph, graphs)) >= {"product", "norm_backward", "softmax_backward"}
    assert_same([parameter.grad for parameter in model.parameters()], expected)


def test_a_frame_that_dynamo_leaves_in_eager_mode_calls_the_operators(calls):
    """Dynamo would otherwise try to compile each of mixprec's own functions that the frame calls."""
    layer = mxt.Linear(37, 5)
    before = torch._C._dynamo.eval_frame.set_eval_frame(False)  # Dynamo is on, and compiles nothing new.
    try:
        layer(batch(0))
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(before)
    assert ours(calls) == {"prepare", "product"}


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_profile_lists_the_operators(calls):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results(Model(), batch(0))
    assert ours(calls) == FORWARD | BACKWARD
    assert ours(event.name for event in profile.events()) >= FORWARD


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["Linear", "LayerNorm"])
def test_a_gradient_of_zeros_may_have_no_memory(name, device):
    """That is what the derivative of `sgn` is."""
    layer = mxt.Linear(37, 5) if name == "Linear" else mxt.LayerNorm(37)
    _, *gradients = results(layer.to(device), batch(0).to(device), lambda x: layer(x).sgn())
    assert_same(gradients, [torch.zeros_like(gradient) for gradient in gradients])
