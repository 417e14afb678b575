import copy
import functools
import gc
import io
import subprocess
import sys

import pytest

import mixprec as mxp
from mixprec import _native
from support import backends
from support.torch_tools import (
    ALL_RECIPES,
    DEVICES,
    RECIPES,
    assert_same,
    batch,
    distance,
    linear,
    mxt,
    network,
    results,
    torch,
)

from mixprec.torch import _linear_ops, _linear_passes, _recipes  # isort: skip


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_fprop_dgrad_and_wgrad_equal_the_reference(recipe, dtype, device):
    torch.manual_seed(0)
    layer, amaxes = mxt.Linear(263, 139, dtype=dtype, device=device, recipe=recipe), (None,) * 3
    for size in (1, 1.5):  # Delayed scaling clips the second step.
        x, dy = ((torch.randn(3, 47, n) * size * torch.rand(3, 47, 1) ** 4).to(device, dtype) for n in (263, 139))
        layer.zero_grad()
        generator = mxt.scaling_state_dict(layer).get("generator")
        y = layer(x.requires_grad_())
        y.backward(dy)
        tensors = [t.cpu() for t in (x.flatten(0, 1), layer.weight, layer.bias, dy.flatten(0, 1))]
        expected = *linear.products(recipe, *tensors, amaxes, generator), dy.double().sum((0, 1))
        for actual, wanted in zip([y, x.grad, layer.weight.grad, layer.bias.grad], expected, strict=True):
            assert actual.dtype == dtype
            is_exact = dtype == torch.float32 and recipe != "nvfp4"  # A GEMM rounds nvfp4's values to bf16.
            assert distance(actual.view(wanted.shape), wanted) < (1e-3 if is_exact else 5e-3)
        if recipe == "delayed":
            amaxes = tensors[0].detach().abs().max(), None, tensors[3].abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(131, 137, 75), (256, 128, 384)], ids=str)
@pytest.mark.parametrize("recipe", [*RECIPES, "rowwise"])
def test_the_recipe_on_a_gpu_equals_the_emulated_layer(recipe, shape, monkeypatch):
    (rows, inputs, outputs), model = shape, backends.gpu_model()
    torch.manual_seed(0)
    layer = mxt.Linear(inputs, outputs, dtype=torch.bfloat16, recipe=recipe, emulate=model)
    storages = _recipes.RECIPES[recipe]
    scalings = (
        {role: mxp.DelayedScaling(storages[role].fmt) for role in ("input", "gradient")} if recipe == "delayed" else {}
    )
    for size in (1, 2):
        x, dy = (size * torch.randn(rows, n, dtype=torch.bfloat16) for n in (inputs, outputs))
        layer.zero_grad()
        y = layer(x.requires_grad_())
        y.backward(dy)

        *arrays, bias = (mxp.to_device(t) for t in (x, layer.weight, dy, layer.bias))
        with monkeypatch.context() as patch:
            if rows == 256:
                patch.delattr(_native, "copy")  # Any repacking would need it.
            (a, a_t), (w, w_t), (g, g_t) = (
                scalings[role].quantize_with_transpose(array)
                if role in scalings
                else _recipes.operands(array, storages[role], True)
                for role, array in zip(_recipes.ROLES, arrays, strict=True)
            )
            products = [
                mxp.matmul(a, w.T, bias=bias),
                mxp.matmul(g, w_t.T),
                mxp.matmul(g_t, a_t.T),
                mxp.sum(arrays[2], 0),
            ]
        for scaling in scalings.values():
            scaling.update()
        actual = [mxp.asarray(each, like=x).bfloat16() for each in products]
        assert_same(actual, [y.detach(), x.grad, layer.weight.grad, layer.bias.grad])


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_small_empty_and_frozen(recipe):
    layer = mxt.Linear(17, 5, bias=False, recipe=recipe)
    torch.nn.init.ones_(layer.weight)
    for shape in [(3, 17), (17,), (2, 0, 17)]:
        x = torch.ones(shape, requires_grad=True)
        layer.zero_grad()
        y = layer(x).relu_()
        y.sum().backward()
        expected = torch.full((*shape[:-1], 5), 17.0), torch.full(shape, 5.0), torch.full((5, 17), x.numel() / 17)
        exact = 2 if recipe == "nvfp4" else 3  # The transform makes values that e2m1 does not have.
        torch.testing.assert_close((y, x.grad, layer.weight.grad)[:exact], expected[:exact])
        assert (layer.weight.grad - expected[2]).abs().max() <= 0.25 * x.numel() / 17

    full = results(network(recipe), batch(0))
    for frozen in ("0.weight", "2.weight", "2.bias"):
        model = network(recipe)
        model.get_parameter(frozen).requires_grad_(False)
        model(batch(0)).square().sum().backward()
        for (name, parameter), expected in zip(model.named_parameters(), full[2:], strict=True):
            assert_same(parameter.grad, None if name == frozen else expected)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_what_is_not_finite_reaches_the_gradients(recipe):
    model = network(recipe)
    results(model, batch(0))
    (model(batch(1)) * torch.tensor([torch.inf] + [1] * 36)).sum().backward()
    assert not any(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_blockwise_layer_saves_half_of_bf16s_bytes():
    def saved_bytes(layer):
        sizes, x = [], torch.randn(512, 256, dtype=torch.bfloat16)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.untyped_storage().nbytes()), id):
            layer(x)
        return sum(sizes)

    theirs = saved_bytes(torch.nn.Linear(256, 64, dtype=torch.bfloat16))
    assert theirs == 512 * 256 * 2
    assert 0.5 < saved_bytes(mxt.Linear(256, 64, dtype=torch.bfloat16)) / theirs <= 0.55


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_autocast_and_modes_without_gradients(recipe):
    model, x = network(recipe), batch(0)
    with torch.autocast("cpu", torch.bfloat16):
        low = results(copy.deepcopy(model), x)
    assert [tensor.dtype for tensor in low] == [torch.bfloat16] + [torch.float32] * 5
    assert not torch.equal(low[-2], low[-2].bfloat16().float())  # The weight gradient was never in bf16.

    expected = results(copy.deepcopy(model), x)[0]
    for mode in (torch.no_grad(), torch.inference_mode(), mxp.autocast("fp16")):
        with mode, mxt.cached_weights():
            assert_same(copy.deepcopy(model)(x).detach(), expected)


@pytest.mark.parametrize("recipe", [*RECIPES, "rowwise", "mxfp8"])
def test_a_parameter_may_ask_for_float32_gradients(recipe):
    layer = mxt.Linear(1, 1, dtype=torch.bfloat16, recipe=recipe)
    layer.weight.grad_dtype = layer.bias.grad_dtype = torch.float32
    layer(torch.ones(257, 1, dtype=torch.bfloat16)).sum().backward()
    assert [layer.weight.grad.item(), layer.bias.grad.item()] == pytest.approx([257, 257])


def test_evaluation_leaves_the_histories():
    model = network("delayed")
    results(model, batch(0))
    before = mxt.scaling_state_dict(model)
    with torch.no_grad():
        model.eval()(batch(1) * 100)
    assert_same(mxt.scaling_state_dict(model), before)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_recomputation_changes_nothing(recipe, reentrant):
    """Each layer is used twice, so one backward comes before the other's recomputation."""
    plain, recomputed = network(recipe), network(recipe)
    again = functools.partial(torch.utils.checkpoint.checkpoint, recomputed, use_reentrant=reentrant)
    for step in range(3):
        expected = results(plain, batch(step), lambda x: plain(plain(x)))
        assert_same(results(recomputed, batch(step), lambda x: again(again(x))), expected)
        assert_same(mxt.scaling_state_dict(recomputed), mxt.scaling_state_dict(plain))
    for state in mxt.scaling_state_dict(plain).values():
        if recipe == "nvfp4":
            assert state["call"] == 3 * 2 * 2
        else:
            assert (state["amax_history"].count_nonzero(), state["amax"]) == (3, None)


def test_a_layer_that_stops_learning_follows_its_input():
    model = network("delayed")
    results(model, batch(0))
    model[0].requires_grad_(False)
    assert_same(model[0](batch(1) * 10), network("current")[0](batch(1) * 10).detach())
    again = functools.partial(torch.utils.checkpoint.checkpoint, model.eval(), use_reentrant=True)
    assert_same(results(model, batch(1) * 10, again), results(model, batch(1) * 10))


def test_hooks_survive_an_operation_in_place():
    for layer in (mxt.Linear(37, 5), mxt.LayerNorm(37)):
        y, seen = layer(batch(0)[None]), []
        y.register_hook(seen.append)
        y.relu_().sum().backward()
        assert len(seen) == 1


def test_a_second_derivative_is_refused():
    x = batch(0).requires_grad_()
    with pytest.raises(RuntimeError, match="create_graph=True needs a second derivative"):
        torch.autograd.grad(network("bf16")(x).sum(), x, create_graph=True)


def test_a_backward_pass_may_outlive_its_layer():
    x = torch.ones(1, 4, requires_grad=True)
    layer = mxt.Linear(4, 2, recipe="delayed")
    torch.nn.init.ones_(layer.weight)
    y = layer(x)
    del layer
    gc.collect()
    y.sum().backward()
    torch.testing.assert_close(x.grad, torch.full((1, 4), 2.0))


def test_a_failed_backward_pass_does_not_stop_the_histories():
    model, x = network("delayed"), batch(0).requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    results(model, batch(1))
    assert mxt.scaling_state_dict(model)["0.input"]["amax_history"].count_nonzero() == 1


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_a_cached_cast_lasts_as_long_as_its_weight(recipe, monkeypatch):
    layer, x, casts = mxt.Linear(1, 1, bias=False, recipe=recipe), torch.ones(1, 1, requires_grad=True), []
    monkeypatch.setattr(_linear_ops, "operands", lambda x, *rest: casts.append(x) or _recipes.operands(x, *rest))
    monkeypatch.setattr(
        _linear_passes, "linear_forward", lambda *rest: casts.append(rest[3]) or _native.linear_forward(*rest)
    )

    def weight_casts():
        return sum(each is layer.weight for each in casts)

    with torch.no_grad(), mxt.cached_weights():
        for value in (1, 3):
            layer.weight.fill_(value)
            assert layer(x).item() == pytest.approx(value)
    assert weight_casts() == 2

    with mxt.cached_weights():
        with torch.inference_mode():
            layer(x)
        for _ in range(4):
            layer(x).backward()
        assert weight_casts() == 3
        torch.optim.SGD(layer.parameters(), 0.25, fused=True).step()
        assert layer(x).item() == pytest.approx(2, rel=0.05)
    layer(x), layer(x)
    assert weight_casts() == 6


VIEWS = {
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "transposed": lambda x: x.mT.contiguous().mT,
    "stepped": lambda x: torch.stack([x, -x], -1)[..., 0],
    "negated lazily": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_give_what_their_copies_give(view, dtype, device):
    x, weight, dy = (torch.randn(shape).to(device, dtype) for shape in [(5, 24), (16, 24), (5, 16)])

    def both_ways(x, weight, dy):
        layer = mxt.Linear(24, 16, bias=False, device="meta")
        layer.weight = torch.nn.Parameter(weight)
        y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y, (x, layer.weight), dy)

    viewed = both_ways(view(x), view(weight), view(dy))
    assert_same(viewed, both_ways(x, weight, dy))


@pytest.mark.parametrize("offset", [0, 32])
def test_a_weight_whose_memory_was_freed_is_refused(offset):
    layer = mxt.Linear(8, 4)
    layer.weight.data = torch.ones(offset + 32)[offset:].view(4, 8)
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match=r"Linear: weight .*no memory of its own"):
        layer(torch.ones(5, 8))


def test_a_hook_may_give_back_lazily_negated_scales():
    layer, x = mxt.Linear(8, 4), torch.randn(5, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved, lambda saved: torch._neg_view(-saved) if saved.is_floating_point() else saved
    ):
        y = layer(x)
    hooked, plain = (torch.autograd.grad(each.sum(), (x, layer.weight)) for each in (y, layer(x)))
    assert_same(hooked, plain)


def test_a_hook_that_converts_saved_codes_is_refused():
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.float, lambda saved: saved):
        y = mxt.Linear(8, 4)(torch.ones(5, 8, requires_grad=True))
    with pytest.raises(ValueError, match="Linear: a saved-tensor hook changed the dtype"):
        y.sum().backward()


def twice_to_parameters(layer):
    vector = torch.ones_like(layer.weight).flatten()
    torch.nn.utils.vector_to_parameters(vector, [layer.weight])
    return lambda: torch.nn.utils.vector_to_parameters(vector.mul_(3), [layer.weight])


def core_step(layer):
    optimizer, gradients = mxp.AdamW([layer.weight.data], lr=0.1), [torch.ones_like(layer.weight)]
    optimizer.step(gradients)
    return lambda: optimizer.step(gradients)


# Each is called before the first cast, and gives what changes the weight after it.
WRITES = {
    "vector_to_parameters": lambda m: lambda: torch.nn.utils.vector_to_parameters(3 * m.weight.flatten(), [m.weight]),
    "the same vector again": twice_to_parameters,
    "data": lambda m: lambda: m.weight.data.mul_(3),
    "an earlier data": lambda m: functools.partial(m.weight.data.mul_, 3),
    "its own transpose": lambda m: lambda: setattr(m.weight, "data", m.weight.data.T),
    "a core function": lambda m: lambda: mxp.cast(3 * m.weight.data, "fp32", out=m.weight.data),
    "a core optimiser": core_step,
    "numpy": lambda m: functools.partial(m.weight.detach().numpy().fill, 3),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("write", WRITES)
def test_a_cached_cast_sees_every_write(write, device):
    if (write, device) == ("numpy", "cuda"):
        pytest.skip("NumPy cannot share a GPU's memory")
    layer, x = mxt.Linear(37, 37, bias=False, device=device), batch(0).to(device)
    change = WRITES[write](layer)
    with torch.no_grad(), mxt.cached_weights():
        before, _, after = layer(x), change(), layer(x)
    assert not torch._C._is_cow_tensor(layer.weight)
    assert distance(after, x.cpu() @ layer.weight.detach().cpu().T) < 0.05 < distance(after, before)


def test_a_weight_may_be_freed_after_a_region():
    layer = mxt.Linear(37, 5)
    values, storage = layer.weight.detach().clone(), layer.weight.untyped_storage()
    with torch.no_grad():
        with mxt.cached_weights():
            expected = layer(batch(0))
        storage.resize_(0).resize_(values.nbytes)
        layer.weight.copy_(values)
        assert_same(layer(batch(0)), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_weights_in_one_storage_are_cached_together(device, monkeypatch):
    model, x, roles = network("current").to(device), batch(0).to(device), []
    vector = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.nn.utils.vector_to_parameters(vector, model.parameters())
    model[0].bias = model[2].bias = None
    address = vector.data_ptr()
    monkeypatch.setattr(_linear_ops, "operands", lambda x, *rest: roles.append(type(x)) or _recipes.operands(x, *rest))
    with mxt.cached_weights():
        results(model, x), results(model, x)
        assert roles.count(torch.nn.Parameter) == 2
        vector.mul_(2)
        actual = results(model, x)
    assert_same(actual, results(model, x))
    assert vector.data_ptr() == address


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_copies_and_resumed_models_go_their_own_way(recipe, tmp_path):
    model, file = network(recipe), io.BytesIO()
    for step in range(2):
        results(model, batch(step))
    torch.save([model.state_dict(), mxt.scaling_state_dict(model)], tmp_path / "state")
    torch.save(model, file)
    with torch.device("meta"):
        resumed = network(recipe)
        assert [tensor.shape for tensor in results(resumed, torch.empty(19, 37))][:3] == [(19, 37), (19, 37), (131, 37)]
    weights, scaling = torch.load(tmp_path / "state")
    resumed.to_empty(device="cpu").load_state_dict(weights)
    mxt.load_scaling_state_dict(resumed, scaling)
    twins = resumed, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = [results(model, batch(step)) for step in (2, 3)]
    for twin in twins:
        assert_same([results(twin, batch(step)) for step in (2, 3)], expected)


def test_bad_arguments_change_nothing():
    model, delayed = network(), network("delayed")
    state = mxt.scaling_state_dict(delayed)
    results(delayed, batch(0))
    before, replica = mxt.scaling_state_dict(delayed), delayed[0]._replicate_for_data_parallel()
    replica.weight, replica.bias = delayed[0].weight, delayed[0].bias
    wide_bias = mxt.Linear(2, 2)
    wide_bias.bias.data = wide_bias.bias.double()
    for call, error, message in [
        (lambda: mxt.convert(model, "fp8"), ValueError, "recipe is 'fp8'; pass 'bf16', 'current'"),
        (lambda: mxt.convert(model, skip=["0", "head"]), ValueError, "skip holds 'head', which matches no module"),
        (lambda: mxt.convert(model, skip=[model[0]]), TypeError, "skip holds a Linear; pass names"),
        (lambda: mxt.convert(model, skip=None), TypeError, "skip holds a NoneType; pass names"),
        (lambda: mxt.convert(model, emulate="h800"), ValueError, "emulate is 'h800'"),
        (lambda: mxt.convert(model.state_dict()), TypeError, "model has type OrderedDict"),
        (lambda: mxt.Linear(2, 2, recipe="bf16", emulate="v100"), ValueError, "no bf16"),
        (lambda: delayed(torch.ones(4, 36)), ValueError, r"input has shape \(4, 36\); pass 37 features last"),
        (lambda: delayed(batch(0).double()), TypeError, "input has dtype torch.float64"),
        (lambda: delayed(torch.nested.as_nested_tensor([batch(0)], layout=torch.jagged)), TypeError, "nested tensor"),
        (lambda: delayed(batch(0).to("meta")), ValueError, "Linear: input is on meta but weight is on cpu"),
        (lambda: delayed(batch(0).to_sparse()), TypeError, "Linear: input is a sparse tensor"),
        (lambda: wide_bias(torch.ones(2)), TypeError, "Linear: bias has dtype torch.float64"),
        (lambda: replica(batch(0)), RuntimeError, "DataParallel's threads would share one history"),
        (lambda: mxt.load_scaling_state_dict(model, state), ValueError, "only one of state and model has"),
        (lambda: mxt.load_scaling_state_dict(delayed, {**state, "2.gradient": {}}), ValueError, "has the keys"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert type(model[0]) is torch.nn.Linear
    assert_same(mxt.scaling_state_dict(delayed), before)


def test_without_pytorch_the_import_names_the_extra():
    program = (
        "import sys, mixprec; assert 'torch' not in sys.modules; sys.modules['torch'] = None; import mixprec.torch"
    )
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert error.endswith("mixprec.torch needs PyTorch; pip install 'mixprec[torch]'\n")
