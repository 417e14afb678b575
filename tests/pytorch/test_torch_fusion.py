"""What `convert` fuses has the results of the separate steps, and what it cannot be sure of runs as it is written."""

import contextlib
import copy
import functools
import gc
import logging
import pickle
import weakref

import pytest

import mixprec as mxp
from mixprec import _native
from support import backends
from support.fusion_models import WIDTH, Branches, Mlp, block
from support.torch_tools import (
    ALL_RECIPES,
    NEEDS_CUDA,
    OperatorCounts,
    assert_same,
    batch,
    distance,
    linear,
    mxt,
    no_waiting,
    results,
    torch,
)

# isort: split
from torch.nn.functional import silu
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
BF16 = torch.bfloat16
on_cuda = pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_CUDA)])


def twins(make, dtype=BF16, recipe="blockwise"):
    """The module with fusion and without."""
    torch.manual_seed(0)
    module = make().to(dtype)
    return mxt.convert(copy.deepcopy(module), recipe), mxt.convert(module, recipe, fuse=False)


def launches(work):
    before = _native.launch_counts()
    work()
    counts = {name: count - before[name] for name, count in _native.launch_counts().items()}
    return {name: count for name, count in counts.items() if count and name != "dequantize"}  # That is a CPU's GEMM.


def assert_close(actual, expected, bound):
    for pair in zip(actual, expected, strict=True):
        assert distance(*pair) <= bound


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16], ids=str)
def test_an_mlp_follows_a_reference_in_plain_pytorch(dtype):
    mlp, x = twins(Mlp, dtype)[0], batch(0, dtype, 131)
    y, *gradients = results(mlp, x)

    def products(a, layer, dy=None):
        dy = a.new_zeros(len(a), layer.out_features) if dy is None else dy
        return linear.products("blockwise", a, layer.weight, torch.zeros(()), dy)

    gate, up = (products(x, layer)[0].to(dtype).double().requires_grad_() for layer in (mlp.gate, mlp.up))
    hidden = silu(gate) * up
    expected_y, dhidden, down_dw = products(hidden.to(dtype), mlp.down, (2 * y.float()).to(dtype))
    dgate, dup = torch.autograd.grad(hidden, (gate, up), dhidden.to(dtype).double())
    (_, gate_dx, gate_dw), (_, up_dx, up_dw) = (
        products(x, mlp.gate, dgate.to(dtype)),
        products(x, mlp.up, dup.to(dtype)),
    )
    assert_close([y, *gradients], [expected_y, gate_dx + up_dx, gate_dw, up_dw, down_dw], 0.005)


def test_a_block_quantises_each_tensor_once_and_stores_no_swiglu():
    x = batch(0, BF16)
    assert launches(lambda: results(block(dtype=BF16, fuse=False), x)) == {"quantize_with_transpose": 18, "sum": 3}
    fused = {"quantize_with_transpose": 12, "quantize_swiglu": 2, "sum": 3}
    assert launches(lambda: results(block(dtype=BF16), x)) == fused
    with torch.no_grad():
        assert launches(lambda: block(dtype=BF16)(x)) == {"quantize": 9, "swiglu": 1}


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@pytest.mark.parametrize("bias", [False, True])
def test_every_recipe_stays_within_its_noise(recipe, bias):
    fused, separate = twins(lambda: Mlp(bias), torch.float32, recipe)
    for step in range(2):
        assert_close(results(fused, batch(step)), results(separate, batch(step)), 0.005)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_sharing_changes_no_bit_in_float32(recipe):
    fused, separate = twins(Branches, torch.float32, recipe)
    for step in range(2):
        assert_same(results(fused, batch(step)), results(separate, batch(step)))


def test_a_shared_gradient_in_bf16_is_rounded_less_often():
    fused, separate = (results(each, batch(0, BF16)) for each in twins(Branches))
    assert_same(fused[:1] + fused[2:], separate[:1] + separate[2:])
    assert 0 < distance(fused[1], separate[1]) < 2**-8


@pytest.mark.parametrize("shape", [(19,), (2, 3, 5), (), (0,)])
@pytest.mark.parametrize("frozen", [None, "gate", "down"])
def test_the_whole_mlp_has_the_bits_of_its_layers_with_swiglu_between(shape, frozen):
    """A hook on the last layer keeps the layers apart, and sees its input."""
    whole, seen, x = twins(Mlp)[0], [], torch.randn(*shape, WIDTH).to(BF16)
    if frozen:
        getattr(whole, frozen).requires_grad_(False)
    apart = copy.deepcopy(whole)
    apart.down.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    assert_same(results(whole, x), results(apart, x))
    with torch.no_grad():
        assert_same(seen, [mxp.swiglu(whole.gate(x), whole.up(x))])
        assert_same(whole(x), apart(x))


def test_autocast_keeps_float32_gradients():
    fused, separate = (results(each, batch(0), torch.autocast("cpu", BF16)(each)) for each in twins(Mlp, torch.float32))
    assert [each.dtype for each in fused] == [BF16] + [torch.float32] * 4
    assert_close(fused, separate, 0.06)


class Functional(Mlp):
    def forward(self, hidden):
        up = self.up(hidden)
        return self.down(up * torch.nn.functional.silu(self.gate(hidden)))


class Scaled(Mlp):
    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x)) * 2


class Clamped(Mlp):
    def forward(self, x):
        return self.down(self.activation(self.gate(x).clamp(max=0.5)) * self.up(x))


class Conditional(Mlp):
    def forward(self, x):
        gate = self.activation(self.gate(x))
        return self.down(gate * self.up(x) if self.up is None else gate + self.up(x))


class Keeping(Mlp):
    def forward(self, x):
        self.kept = self.activation(self.gate(x)) * self.up(x)
        return self.down(self.kept)


class Squared(Mlp):
    def forward(self, x):
        gate, _ = self.gate(x), self.up(x)
        return self.down(self.activation(gate) * gate)


class NotSilu(torch.nn.SiLU):
    def forward(self, x):
        return silu(x) + 1


LOOKALIKES = [Scaled, Clamped, Conditional, Keeping, Squared]
LOOKALIKES += [functools.partial(Mlp, activation=kind) for kind in (torch.nn.GELU, NotSilu)]


@pytest.mark.parametrize("make", LOOKALIKES)
def test_a_module_that_only_looks_like_swiglu_runs_as_written(make):
    fused, separate = twins(make, torch.float32)
    assert not launches(lambda: results(fused, batch(0))).keys() & {"swiglu", "quantize_swiglu"}
    assert_same(results(fused, batch(0)), results(separate, batch(0)))


@pytest.mark.parametrize("make", [Functional, functools.partial(Mlp, activation=lambda: silu)])
def test_silu_may_be_a_function_and_the_steps_in_any_order(make):
    assert launches(lambda: results(twins(make)[0], batch(0, BF16)))["quantize_swiglu"] == 2
    assert_close(*(results(each, batch(0)) for each in twins(make, torch.float32)), 0.005)


def doubled(_, values, output=None):
    return tuple(2 * each for each in values) if output is None or isinstance(output, tuple) else 2 * output


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize("name", ["0", "0.q", "0.v", "1", "1.gate", "1.up", "1.activation", "1.down"])
def test_a_hook_that_is_added_later_takes_effect(name, kind):
    fused, separate = block(), block(fuse=False)
    before = results(fused, batch(0))
    handles = [getattr(each.get_submodule(name), f"register_{kind}")(doubled) for each in (fused, separate)]
    hooked = results(fused, batch(0))
    assert_close(hooked, results(separate, batch(0)), 0.005)
    assert distance(hooked[1], before[1]) > 0.1
    handles[0].remove()
    assert_same(results(fused, batch(0)), before)


def test_a_hook_on_every_module_sees_every_module():
    model, seen = block(), []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(batch(0))
    assert set(seen) == set(model.modules())


@pytest.mark.parametrize("change", ["activation", "layer", "layer's forward", "own forward", "class's forward"])
def test_what_is_replaced_later_takes_effect(change, monkeypatch):
    fused, separate = twins(Mlp, torch.float32)
    for mlp in (fused, separate):
        if change == "activation":
            mlp.activation = torch.nn.Tanh()
        elif change == "layer":
            mlp.up = torch.nn.Sequential(mlp.up, torch.nn.AdaptiveAvgPool1d(1))  # Its output is broadcast.
        elif change == "layer's forward":
            mlp.activation.forward = torch.tanh
        elif change == "own forward":
            mlp.forward = functools.partial(Scaled.forward, mlp)
        else:
            monkeypatch.setattr(Mlp, "forward", Scaled.forward)
    assert_same(results(fused, batch(0)), results(separate, batch(0)))


class WritesData(Branches):
    def forward(self, x):
        q = self.q(x)
        x.data.mul_(2)
        return q + self.k(x)


class WritesAlias(Branches):
    def forward(self, x):
        alias = x.data
        q = self.q(x)
        alias[0] = 5
        return q + self.k(x)


class CallsBack(Branches):
    def forward(self, x):
        write = x.data.neg_
        q = self.q(x)
        write()
        return q + self.k(x)


class WritesInChild(Branches):
    def __init__(self):
        super().__init__()
        self.relu = torch.nn.ReLU(inplace=True)

    def forward(self, x):
        alias = x[:3]
        q = self.q(x)
        k, _, v = self.k(x), self.relu(alias), self.v(x)
        return q + k + v


class Rebinds(Branches):
    def forward(self, x):
        x = self.q(x)
        return self.k(x) + self.v(x)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [WritesData, WritesAlias, CallsBack, WritesInChild, Rebinds])
def test_an_input_that_changes_between_two_layers_is_cast_again(make, mode):
    with mode():
        assert_same(*(each(batch(0)) for each in twins(make, torch.float32)))


def test_a_hook_may_write_to_a_shared_input_and_so_may_the_caller_afterwards():
    def run(module, x):
        x = x + 0
        y = module(x)
        return y + module.v(x.mul_(3))

    fused, separate = twins(Branches, torch.float32)
    for _ in range(2):
        assert_close(*(results(each, batch(0), functools.partial(run, each)) for each in (fused, separate)), 1e-6)
        for each in (fused, separate):
            each.q.register_forward_hook(lambda _, inputs, y: (inputs[0].data.mul_(2), y)[1])


class Returns(Branches):
    def forward(self, x):
        return self.q(x), self.k(x), self.v(x)


def test_each_branch_may_have_a_backward_pass_of_its_own():
    def run(module):
        x = batch(0).requires_grad_()
        q, k, v = module(x)
        twice = [torch.autograd.grad((k * v).sum(), x, retain_graph=True) for _ in range(2)]
        k.sum().backward()
        q.sum().backward()
        return twice, x.grad, [p.grad for p in module.parameters()]

    assert_same(*map(run, twins(Returns, torch.float32)))


def micro_batches(model, dtype=torch.float32):
    for step in range(3):
        model(batch(step, dtype)).float().square().sum().backward()
    return [p.grad for p in model.parameters()]


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_float32_gradients_add_up_in_the_gemm_with_the_same_bits(recipe):
    fused, separate = twins(lambda: torch.nn.Linear(WIDTH, 50, bias=False), BF16, recipe)
    fused.weight.grad_dtype = separate.weight.grad_dtype = torch.float32
    assert_same(micro_batches(fused, BF16), micro_batches(separate, BF16))
    total, version = fused.weight.grad, fused.weight.grad._version
    with OperatorCounts() as counts:
        assert_same(micro_batches(fused, BF16), micro_batches(separate, BF16))
    assert (counts.of["add_product"], counts.of["add_"]) == (3, 3)
    assert fused.weight.grad is total and total._version > version


def test_a_blocks_gradients_add_up_without_a_pass_of_their_own():
    model = block()
    each = [results(model, batch(step))[2:] for step in range(3)]
    model.zero_grad()
    with OperatorCounts() as counts:
        assert_same(micro_batches(model), [(a + b) + c for a, b, c in zip(*each, strict=True)])
    assert counts.of["add_"] == 2 * 3  # Those are the biases'.


def test_autograd_grad_and_a_partial_backward_leave_other_gradients_alone():
    model = block()
    expected = [each.clone() for each in results(model, batch(0))[1:]]
    x, parameters = batch(0).requires_grad_(), list(model.parameters())
    assert_same(list(torch.autograd.grad(model(x).square().sum(), [x, *parameters])), expected)
    assert_same(list(torch.autograd.grad(model(x).square().sum(), x)), expected[:1])
    model(x).square().sum().backward(inputs=[parameters[-1], parameters[-2]])
    assert_same([p.grad for p in parameters], [*expected[1:-2], *(2 * each for each in expected[-2:])])


@pytest.mark.parametrize("kind", ["tensor", "before the node", "after the node", "accumulated"])
def test_a_hook_on_a_weight_sees_what_it_would_without_fusion(kind):
    def run(layer):
        seen, node = [], torch.autograd.graph.get_gradient_edge(layer.weight).node
        if kind == "tensor":
            layer.weight.register_hook(lambda gradient: seen.append(gradient.clone()) or 2 * gradient)
        elif kind == "before the node":
            node.register_prehook(lambda gradients: seen.append(gradients[0].clone()))
        elif kind == "after the node":
            node.register_hook(lambda _, gradients: seen.append(gradients[0].clone()))
        else:
            layer.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        return micro_batches(layer), seen

    assert_same(*map(run, twins(lambda: torch.nn.Linear(WIDTH, 50), torch.float32)))


def test_a_weight_that_is_used_twice_and_tied_gets_every_gradient():
    def run(layer):
        for step in range(2):
            (layer(layer(batch(step))).square().sum() + layer.weight.square().sum()).backward()
        return [layer.weight.grad]

    assert_close(*map(run, twins(lambda: torch.nn.Linear(WIDTH, WIDTH), torch.float32)), 1e-6)


def test_a_gradient_of_another_layout_is_added_to_by_autograd():
    fused, separate = twins(lambda: torch.nn.Linear(WIDTH, 50), torch.float32)
    for layer in (fused, separate):
        layer.weight.grad = torch.eye(50, WIDTH).to_sparse()
    assert_same(micro_batches(fused), micro_batches(separate))


def saves_products(_, op, *args, **kwargs):
    is_product = op is torch.ops.mixprec.product.default
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, saves_products)
CHECKPOINTS = [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": SELECTIVE}]


@pytest.mark.parametrize("recipe", ["blockwise", "delayed"])
@pytest.mark.parametrize("options", CHECKPOINTS, ids=["reentrant", "plain", "selective"])
def test_checkpointing_changes_no_bit(options, recipe):
    model, plain = block(recipe, BF16), block(recipe, BF16)
    for x in (batch(0, BF16), batch(1, BF16)):
        assert_same(results(model, x, lambda x: checkpoint(model, x, **options)), results(plain, x))


def test_a_mode_that_watches_only_the_backward_pass_changes_no_bit():
    model, x = block(dtype=BF16), batch(0, BF16).requires_grad_()
    y = checkpoint(model, x, use_reentrant=False)
    with OperatorCounts() as counts:
        y.float().square().sum().backward()
    assert counts.of["prepare_swiglu"] == 2
    assert_same([y, x.grad, *(p.grad for p in model.parameters())], results(block(dtype=BF16), batch(0, BF16)))


def test_a_layer_may_gain_a_hook_before_it_is_recomputed():
    model, x = block(dtype=BF16), batch(0, BF16).requires_grad_()
    y = checkpoint(model, x, use_reentrant=False)
    model[1].up.register_forward_hook(lambda *_: None)
    y.float().square().sum().backward()
    assert_same([y, x.grad, *(p.grad for p in model.parameters())], results(block(dtype=BF16), batch(0, BF16)))


def test_every_gemm_is_counted():
    model = block()
    results(model, batch(0))
    with FlopCounterMode(display=False) as counter:
        model(batch(0).requires_grad_()).sum().backward()
    assert counter.get_total_flops() == 6 * 19 * sum(p.numel() for p in model.parameters() if p.ndim == 2)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_compiled_block_is_one_graph_with_the_fused_quantiser(backend):
    torch.compiler.reset()
    model, eager = block(), block()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for rows in (19, 130):
        assert_close(results(model, batch(0, rows=rows), compiled), results(eager, batch(0, rows=rows)), 0.005)
    mlp = twins(Mlp)[0]
    compiled = torch.compile(copy.deepcopy(mlp), fullgraph=True, backend=backend)
    assert launches(lambda: results(compiled, batch(0, BF16)))["quantize_swiglu"] == 2
    assert_same(results(compiled, batch(0, BF16)), results(mlp, batch(0, BF16)))


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # The compiler reads it.
@pytest.mark.full
def test_a_compiled_block_may_have_hooks_that_break_its_graph():
    torch.compiler.reset()
    model, eager = block(), block(fuse=False)
    for each in (model, eager):
        for name in ("0.k", "1.up"):
            each.get_submodule(name).register_forward_hook(torch.compiler.disable(doubled))
    assert_close(results(model, batch(0), torch.compile(model, backend="eager")), results(eager, batch(0)), 0.005)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # The compiler reads it.
def test_compiled_autograd_gets_every_gradient():
    torch.compiler.reset()
    model, expected = block(), micro_batches(block())
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        for step in range(3):
            model(batch(step).requires_grad_()).square().sum().backward()
    assert_close([p.grad for p in model.parameters()], expected, 0.005)


def test_an_exported_block_has_the_same_bits():
    model, x = block(dtype=BF16), batch(0, BF16)
    assert_same(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_has_weights_of_its_own(duplicate):
    model, x = block(dtype=BF16), batch(0, BF16)
    twin, expected = duplicate(model), results(model, x)
    torch.nn.init.zeros_(model[1].up.weight)
    assert launches(lambda: assert_same(results(twin, x), expected))["quantize_swiglu"] == 2


def test_a_module_keeps_its_name_and_keys_and_can_be_unfused(caplog):
    with caplog.at_level(logging.INFO, "mixprec.torch"):
        model = block()
    assert "fused '0': one input for q, k, v" in caplog.text and "fused '1': a gated MLP" in caplog.text
    assert isinstance(model[1], Mlp) and repr(model) == repr(block(fuse=False))
    assert model.state_dict().keys() == block(fuse=False).state_dict().keys()
    mxt.convert(model, fuse=False)
    assert [type(each) for each in model] == [Branches, Mlp]
    with pytest.raises(TypeError, match="convert: fuse"):
        mxt.convert(model, fuse="no")


def test_nothing_outlives_a_call_or_the_model():
    gc.disable()
    try:
        model, x = block(), batch(0).requires_grad_()
        model(x).sum().backward()
        with pytest.raises(ValueError, match="Linear: input has shape"):
            model[1](x[:, 1:])
        references = [weakref.ref(each) for each in (x, *model.parameters())]
        del model, x
        assert [each() for each in references] == [None] * len(references)
    finally:
        gc.enable()


def tiny_llama():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))


def llama_gradients(model):
    tokens = torch.arange(24).reshape(2, 12)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters() if p.requires_grad)]


@pytest.mark.parametrize("has_adapters", [False, True])
def test_transformers_llama_is_fused_under_adapters_too(has_adapters):
    def run(fuse):
        model = mxt.convert(tiny_llama(), skip=["lm_head"], fuse=fuse)
        if has_adapters:
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        with OperatorCounts() as counts:
            return llama_gradients(model), counts.of

    (fused, ours), (separate, theirs) = run(True), run(False)
    assert_close(fused, separate, 0.005)
    assert (ours["silu"], theirs["silu"]) == (0, 1)
    assert theirs["prepare"] - ours["prepare"] == (3 if has_adapters else 6)


@on_cuda
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_cuda_tensors_give_the_emulated_results(device, dtype):
    """Only SwiGLU's last bits differ, and now and then they flip an fp8 code."""
    emulated = block(dtype=dtype, emulate=backends.gpu_model())
    model, x = block(dtype=dtype).to(device), batch(0, dtype, 131)
    assert_close(results(model, x.to(device)), results(emulated, x), 0.005)


@on_cuda
def test_sums_inside_the_gemms_have_the_emulated_bits(device):
    def run(device, **options):
        module = mxt.convert(twins(Returns)[0], **options).to(device)
        x = batch(0, BF16).to(device).requires_grad_()
        for _ in range(2):
            torch.autograd.backward(module(x), [x.detach()] * 3)
        return [each.grad.cpu() for each in (x, *module.parameters())]

    assert_same(run(device), run("cpu", emulate=backends.gpu_model()))


@on_cuda
def test_micro_batches_wait_for_nothing_and_replay(device):
    model, eager = (block(dtype=BF16).to(device) for _ in range(2))
    x = batch(0, BF16).to(device)

    def step(module):
        module(x.detach().requires_grad_()).float().square().sum().backward()

    step(model), step(eager)
    gc.collect()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(model)
    for seed in (1, 2):
        x.copy_(batch(seed))
        graph.replay()
        with no_waiting():
            step(eager)
    assert_same([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
@on_cuda
def test_a_gradient_that_is_added_on_a_side_stream_is_ready_after_backward(device):
    def run(layer):
        layer, x, side = layer.to(device), batch(0).to(device), torch.cuda.Stream()
        layer.weight.grad = torch.ones_like(layer.weight)
        edge = torch.autograd.graph.get_gradient_edge(layer.weight)  # As under DDP, the node has the default stream.
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            y = layer(x)
        y.backward(torch.ones_like(y))
        return edge.node.variable.grad.cpu()

    assert_same(*map(run, twins(lambda: torch.nn.Linear(WIDTH, 50, bias=False), torch.float32)))
