"""A delayed layer's histories: what they follow, what a recomputed pass sees, and how they are saved."""

import copy
import functools
import gzip
import io
import pickle

import pytest

from support import DATA
from support.torch_tools import DEVICES, assert_same, batch, distance, mxt, network, results, torch

from torch.utils.checkpoint import checkpoint  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
on_a_gpu = pytest.mark.parametrize("device", DEVICES[1:])


def warm_layer(device="cpu"):
    torch.manual_seed(0)
    layer = mxt.Linear(37, 8, bias=False, recipe="delayed").to(device)
    results(layer, batch(0).to(device))
    return layer


def error(layer, x, run=None):
    return distance((run or layer)(x).detach(), x.detach().cpu().double() @ layer.weight.detach().cpu().double().T)


def remembered(layer, role):
    history = mxt.scaling_state_dict(layer)[role]["amax_history"]
    return history[history > 0].tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_a_weight_is_never_clipped(device):
    layer, x = warm_layer(device), batch(0).to(device)
    layer.load_state_dict({"weight": 100 * torch.randn(8, 37)})
    assert error(layer, x) < 0.05

    layer = mxt.Linear(37, 8, bias=False, recipe="delayed", device=device)
    torch.nn.init.zeros_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(4):
        layer(x).sum().backward()
        optimizer.step()
        assert error(layer, x) < 0.05


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_pass_without_gradients_is_measured_and_not_recorded(mode, device):
    layer, x = warm_layer(device), 100 * batch(1).to(device).requires_grad_()
    before = mxt.scaling_state_dict(layer)
    with mode():
        assert error(layer, x) < 0.05
        assert error(layer, x, functools.partial(checkpoint, layer, use_reentrant=True)) < 0.05
    assert_same(mxt.scaling_state_dict(layer), before)


def test_a_compiled_pass_without_gradients_is_measured():
    torch.compiler.reset()
    layer, x = warm_layer(), (100 * batch(1)).requires_grad_()

    def beside_a_gradient(x):
        with torch.no_grad():
            y = layer(x)
        return y + 0 * x.sum()

    assert error(layer, x, torch.compile(beside_a_gradient, fullgraph=True, backend="aot_eager")) < 0.05


def test_a_step_whose_graph_is_dropped_closes():
    layer, x = warm_layer(), 100 * batch(1)
    assert error(layer, x) > 0.9
    assert error(layer, x) < 0.05


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("role", ["input", "gradient"])
def test_a_history_far_above_its_tensor_is_emptied(role, device):
    layer, x, dy = warm_layer(device), batch(0).to(device), batch(3)[:, :8].to(device)

    def step(size):
        layer.zero_grad()
        layer(x * (size if role == "input" else 1)).backward(dy * (size if role == "gradient" else 1))
        return distance(layer.weight.grad, dy.cpu().T @ x.cpu())

    step(128), step(1)
    assert len(remembered(layer, role)) == 3  # An ordinary spike is kept.
    step(1e30), step(1)
    assert remembered(layer, role) == []
    assert step(1) < 0.1
    assert remembered(layer, role) == [(x if role == "input" else dy).abs().max().item()]


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")  # make_graphed_callables causes it by itself.
@on_a_gpu
def test_a_graphed_model_learns_after_an_absurd_gradient(device):
    model, x = network("delayed").to(device), batch(0).to(device)
    model = torch.cuda.make_graphed_callables(model, (x.clone(),))
    model(x).backward(torch.full_like(x, 1e30))  # The warm-up's own gradient is whatever memory held.
    for _ in range(3):
        model.zero_grad()
        model(x).square().sum().backward()
    expected = results(network(), x.cpu())[2:]
    assert max(distance(p.grad, g) for p, g in zip(model.parameters(), expected, strict=True)) < 0.15


def nested(function, x, outer, inner):
    return checkpoint(
        lambda x: checkpoint(function, x.neg(), use_reentrant=inner).neg(), x.neg(), use_reentrant=outer
    ).neg()


RECOMPUTED = {
    "reentrant": lambda f: functools.partial(checkpoint, f, use_reentrant=True),
    "non-reentrant": lambda f: functools.partial(checkpoint, f, use_reentrant=False),
    "nested reentrant": lambda f: functools.partial(nested, f, outer=True, inner=True),
    "reentrant inside": lambda f: functools.partial(nested, f, outer=False, inner=True),
    "reentrant outside": lambda f: functools.partial(nested, f, outer=True, inner=False),
    "compiled inside": lambda f: RECOMPUTED["non-reentrant"](torch.compile(f, backend="aot_eager")),
    "compiled inside reentrant": lambda f: RECOMPUTED["reentrant"](torch.compile(f, backend="aot_eager")),
    "compiled outside": lambda f: torch.compile(RECOMPUTED["non-reentrant"](f), backend="aot_eager", fullgraph=True),
}
# A capital is a micro-batch's forward pass, and a small letter its backward pass.
SCHEDULES = ["ABab", "ABCaDbEcFdef", "ABbCcDda", "AaaBbab"]


def pipeline(wrap, schedules, device="cpu"):
    model, seen, size = network("delayed").to(device), [], 1
    results(model, batch(0).to(device))
    run = wrap(lambda x: model(x.abs()).abs() * 2)
    for schedule in schedules:
        losses = {}
        for place, letter in enumerate(schedule):
            if letter.isupper():
                size *= 1.5  # Each is clipped, so a scale from another step would show.
                x = (batch(3 * place) * size).to(device).requires_grad_()
                losses[letter.lower()] = x, run(x).square().sum()
            else:
                x, loss = losses[letter]
                loss.backward(retain_graph=letter in schedule[place + 1 :])
                seen.append([x.grad.clone(), *(p.grad.clone() for p in model.parameters())])
        seen.append(mxt.scaling_state_dict(model))
    return seen


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad", "ignore:The .grad attribute")
@pytest.mark.parametrize("kind", RECOMPUTED)
def test_a_recomputed_pass_has_its_first_scale_in_any_schedule(kind):
    torch.compiler.reset()
    schedules = SCHEDULES[:3] if "compiled" in kind else SCHEDULES  # Compiled graphs refuse retain_graph.
    assert_same(pipeline(RECOMPUTED[kind], schedules), pipeline(lambda f: f, schedules))


@on_a_gpu
def test_a_recomputed_pass_has_its_first_scale_on_a_gpu(device):
    expected = pipeline(lambda f: f, ["ABbCcDad"], device)
    for kind in ("reentrant", "non-reentrant"):
        assert_same(pipeline(RECOMPUTED[kind], ["ABbCcDad"], device), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pass_without_gradients_inside_a_checkpoint_is_recomputed_alike(reentrant):
    layer, x = warm_layer(), 10 * batch(1)
    factor = torch.ones(19, 8, requires_grad=True)
    y = checkpoint(lambda factor: torch.no_grad()(layer)(x) * factor, factor, use_reentrant=reentrant)
    y.sum().backward()
    assert_same(factor.grad, y.detach())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_a_failed_backward_pass_leaves_other_micro_batches_their_scales(kind, device):
    def gradient(wrap):
        layer = warm_layer(device)
        early, late = (size * batch(0).to(device).requires_grad_() for size in (3, 2))
        run = wrap(lambda x: layer(x).square())
        waiting = run(early).sum()
        layer(9 * batch(0).to(device)).sum().backward()
        late.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(late).sum().backward()
        layer.zero_grad()
        waiting.backward()
        return layer.weight.grad, mxt.scaling_state_dict(layer)

    actual = gradient(RECOMPUTED[kind])
    assert_same(actual, gradient(lambda f: f))
    assert actual[1]["input"]["amax"] is None  # The backward pass that succeeded has closed the step.


def test_a_computed_weight_is_recomputed_alike():
    plain, again = (torch.nn.utils.parametrizations.weight_norm(warm_layer()) for _ in range(2))
    assert_same(results(again, 10 * batch(1), RECOMPUTED["reentrant"](again)), results(plain, 10 * batch(1)))


def test_compiled_autograd_closes_the_step_and_refuses_to_recompute():
    torch.compiler.reset()
    layer, eager, x = warm_layer(), warm_layer(), 10 * batch(1)
    first, second = layer(x).sum(), checkpoint(layer, x, use_reentrant=False).sum()
    eager(x).sum().backward()
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        first.backward()
        assert_same(mxt.scaling_state_dict(layer), mxt.scaling_state_dict(eager))
        with pytest.raises(RuntimeError, match="compiled autograd hides"):
            second.backward()


def test_a_recomputation_too_many_steps_later_raises():
    layer, factor = warm_layer(), torch.ones(19, 8, requires_grad=True)
    y = checkpoint(lambda factor: layer(10 * batch(1)) * factor, factor, use_reentrant=False)
    for step in range(128):
        layer(batch(0) * (1 + step)).sum().backward()
    assert_same(torch.autograd.grad(y.sum(), factor, retain_graph=True)[0], y.detach())
    layer(batch(0)).sum().backward()
    with pytest.raises(RuntimeError, match="recomputed after 128 later steps"):
        y.sum().backward()


def test_a_layer_and_a_state_from_the_first_release_open():
    file = gzip.decompress((DATA / "delayed_layer_6ba19fa.pt.gz").read_bytes())
    saved, loaded = torch.load(io.BytesIO(file), weights_only=False), mxt.Linear(4, 2, recipe="delayed")
    assert "weight" in saved["scaling"]
    mxt.load_scaling_state_dict(loaded, saved["scaling"])
    for layer in (saved["layer"], loaded):
        layer(torch.ones(1, 4)).sum().backward()
        assert (remembered(layer, "input"), remembered(layer, "gradient")) == ([1, 3, 1], [2, 6, 1])


def test_a_layer_opens_whose_pickle_has_the_former_name_of_its_scalings():
    layer, name = warm_layer(), b"mixprec.torch._histories\nLayerScaling"
    saved = pickle.dumps(layer, protocol=2)
    assert name in saved
    loaded = pickle.loads(saved.replace(name, b"mixprec._training.delayed_scaling\nLayerScaling"))
    assert_same(results(loaded, batch(1)), results(layer, batch(1)))
    assert_same(mxt.scaling_state_dict(loaded), mxt.scaling_state_dict(layer))


def test_the_state_is_a_module_that_holds_no_weights(tmp_path):
    def holder():
        model = network("delayed")
        return torch.nn.ModuleDict({"model": model, "scaling": mxt.ScalingState(model)})

    first, second = holder(), copy.deepcopy(holder())
    results(first.model, batch(0))
    torch.save(first.state_dict(), tmp_path / "state")
    second.load_state_dict(torch.load(tmp_path / "state"))
    assert [key for key in first.state_dict() if not key.startswith("model.")] == ["scaling._extra_state"]
    assert_same(mxt.scaling_state_dict(second), mxt.scaling_state_dict(first))
    assert remembered(second.model[0], "input") == [batch(0).abs().max().item()]
    network().load_state_dict(first.model.state_dict())
    with pytest.raises(TypeError, match="ScalingState: model has type dict"):
        mxt.ScalingState({})


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_callback_resumes_a_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    class Model(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": (super().forward(x) - x).square().mean()}

    def train(folder, callbacks, resume=None):
        model = Model(*network("delayed"))
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(
            tmp_path / folder, use_cpu=True, report_to=[], restore_callback_states_from_checkpoint=True, **options
        )
        data = [{"x": batch(seed)} for seed in range(16)]
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train(resume and str(resume))
        return model.state_dict(), mxt.scaling_state_dict(model)

    expected = train("unbroken", [mxt.ScalingCallback()])
    moved = (tmp_path / "unbroken/checkpoint-2").rename(tmp_path / "moved")
    assert_same(train("resumed", [mxt.ScalingCallback()], moved), expected)
    train("without", [])
    with pytest.warns(UserWarning, match="saved without it"):
        weights, _ = train("anew", [mxt.ScalingCallback()], tmp_path / "without/checkpoint-2")
    assert not torch.equal(weights["0.weight"], expected[0]["0.weight"])
