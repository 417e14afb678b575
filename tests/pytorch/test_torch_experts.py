"""grouped_linear, and transformers' stacked experts under convert."""

import contextlib
import copy
import gc
import io
import itertools
import logging

import pytest
from torch.utils.flop_counter import FlopCounterMode

import mixprec as mxp
from support import backends
from support.mixtures import MODELS, TOKENS, experts_of, mixture
from support.torch_tools import NEEDS_CUDA, assert_same, distance, linear, mxt, no_waiting, torch

pytestmark = pytest.mark.filterwarnings(r"ignore:::(transformers|accelerate|peft|torch|copyreg)")

RECIPES = ["bf16", "current", "blockwise", "rowwise", "mxfp8", "nvfp4"]
ROWS, ENDS = 170, [3, 3, 140, 165]  # The second group is empty, and five rows follow the last.


def operands(dtype=torch.float32, device="cpu", rows=ROWS, inputs=37, outputs=131):
    """The input, the weight and the output's gradient. Rows differ in size, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, inputs), (len(ENDS), outputs, inputs), (rows, outputs)
    drawn = (torch.randn(each, generator=generator) * torch.rand(*each[:-1], 1, generator=generator) for each in shapes)
    return [each.to(device, dtype) for each in drawn]


def step(x, w, dy, offsets, function=mxt.grouped_linear, **options):
    """The output and both gradients."""
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    y = function(x, w, offsets, **options)
    return [y.detach(), *torch.autograd.grad(y, (x, w), dy)]


def rewound(function):
    """It puts the default generator back after each call, so that every call draws the same noise."""

    def call(*arguments, **options):
        state = mxp.default_generator().state_dict()
        results = function(*arguments, **options)
        mxp.default_generator().load_state_dict(state)
        return results

    return call


def reference(recipe, x, w, dy):
    y, dx, dw = torch.zeros_like(dy), torch.zeros_like(x), torch.zeros_like(w)
    amaxes = [each.abs().max() for each in (x, w, dy)]
    for group, rows in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ENDS]))):
        if rows.stop > rows.start:
            y[rows], dx[rows], dw[group] = linear.products(recipe, x[rows], w[group], torch.zeros(()), dy[rows], amaxes)
    return y, dx, dw


def nvfp4_reference(x, w, dy):
    """Each tensor scale covers all the groups, and each group is padded to whole runs of 16 rows."""
    state, stack = mxp.default_generator().state_dict(), torch.nn.functional.pad(w, (0, 0, 0, -w.shape[1] % 16))
    weights = linear.through_nvfp4(stack.flatten(0, 1), (16, 16)).view(stack.shape)[:, : w.shape[1]]
    groups = list(itertools.starmap(slice, itertools.pairwise([0, *ENDS])))

    places = [slice(16 * (rows.start // 16 + g), 16 * (rows.stop // 16 + g + 1)) for g, rows in enumerate(groups)]

    def transformed(tensor):
        padded = torch.zeros(tensor.shape[1], 16 * (ROWS // 16 + len(ENDS)))
        for rows, place in zip(groups, places, strict=True):
            padded[:, place][:, : rows.stop - rows.start] = tensor[rows].T
        return linear.transformed(padded)

    x_t, dy_t = transformed(x), transformed(dy)
    x, x_t = linear.through_nvfp4(x), linear.through_nvfp4(x_t)
    dy, dy_t = linear.noisy_nvfp4(dy, state, 0), linear.noisy_nvfp4(dy_t, state, 1)
    y, dx = torch.zeros_like(dy), torch.zeros_like(x)
    for rows, weight in zip(groups, weights, strict=True):
        y[rows], dx[rows] = x[rows] @ weight.T, dy[rows] @ weight
    return y, dx, torch.stack([dy_t[:, place] @ x_t[:, place].T for place in places])


@pytest.mark.parametrize("emulate", [None, "h100"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_output_and_gradients_match_plain_pytorch(recipe, emulate):
    x, w, dy = operands()
    expected = nvfp4_reference(x, w, dy) if recipe == "nvfp4" else reference(recipe, x, w, dy)
    y, dx, dw = step(x, w, dy, torch.tensor(ENDS), recipe=recipe, emulate=emulate)
    for actual, wanted in [*zip((y, dx), expected, strict=False), *((dw[g], expected[2][g]) for g in (0, 2, 3))]:
        assert distance(actual, wanted) < 0.005
    assert not (dw[1].any() or y[ENDS[-1] :].any() or dx[ENDS[-1] :].any())


@pytest.mark.parametrize("recipe", ["bf16", "blockwise", "rowwise", "mxfp8"])
def test_each_group_has_the_bits_of_a_linear_layer(recipe):
    x, w, dy = operands(torch.bfloat16)
    y, dx, dw = step(x, w, dy, ENDS, recipe=recipe, emulate="h100")
    layer = mxt.Linear(37, 131, False, recipe=recipe, emulate="h100")

    def dense(x, weight, _):
        return torch.func.functional_call(layer, {"weight": weight}, x)

    assert_same([y[3:140], dx[3:140], dw[2]], step(x[3:140], w[2], dy[3:140], None, dense))


@pytest.mark.parametrize("recipe", RECIPES)
def test_layouts_and_missing_gradients_change_no_bit(recipe):
    (x, w, dy), options = operands(), {"recipe": recipe, "emulate": "h100"}
    expected = rewound(step)(x, w, dy, ENDS, **options)
    turned = rewound(step)(x.T.contiguous().T, w.mT.contiguous().mT, dy, torch.tensor(ENDS).int(), **options)
    assert_same(turned, expected)
    assert turned[2].mT.is_contiguous()
    assert_same(mxt.grouped_linear(x, w, ENDS, **options), expected[0])
    for index, leaf in enumerate((x, w)):
        leaf.requires_grad_()
        y = mxt.grouped_linear(x, w, ENDS, **options)
        assert_same(rewound(torch.autograd.grad)(y, leaf, dy)[0], expected[1 + index])
        leaf.requires_grad_(False)


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_rows_give_a_gradient_of_zeros(recipe):
    y, dx, dw = step(*operands(rows=0), [0] * 4, recipe=recipe)
    assert (y.shape, dx.shape) == ((0, 131), (0, 37))
    assert_same(dw, torch.zeros(4, 131, 37))


def test_autocast_sets_the_outputs_dtype_and_gradients_keep_theirs():
    x, w, dy = operands()
    with torch.autocast("cpu", torch.bfloat16):
        y, dx, dw = step(x, w, dy.bfloat16(), ENDS)
    plain = step(x, w, dy.bfloat16().float(), ENDS)
    assert_same([y, dx, dw], [plain[0].bfloat16(), *plain[1:]])


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_compiles_with_symbolic_sizes(recipe):
    torch.compiler.reset()
    compiled = torch.compile(mxt.grouped_linear, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (ROWS, 300):
        arguments = *operands(rows=rows), torch.tensor(ENDS)
        assert_same(rewound(step)(*arguments, compiled, recipe=recipe), rewound(step)(*arguments, recipe=recipe))


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_the_operators_describe_their_results(recipe):
    (x, w, _), ops = operands(), torch.ops.mixprec
    calls = [(ops.prepare, (w, recipe, "weight", True, None, False))]
    calls += [(ops.prepare_groups, (x, torch.tensor(ENDS), recipe, "input", None))] * (recipe != "current")
    for op, arguments in calls:
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
            fakes = op(*arguments)
        for fake, real in zip(fakes, op(*arguments), strict=True):
            torch._prims_common.compare_tensor_meta(fake, real, check_strides=True)


def test_a_profile_counts_three_products():
    with FlopCounterMode(display=False) as counter:
        step(*operands(), ENDS)
    assert counter.get_total_flops() == 3 * 2 * ROWS * 37 * 131


@pytest.mark.parametrize("recipe", [pytest.param(each, marks=NEEDS_CUDA) for each in RECIPES])
def test_a_gpu_has_the_emulated_bits_never_waits_and_replays_with_other_offsets(recipe):
    on_cpu, on_gpu = (operands(torch.bfloat16, device, outputs=48) for device in ("cpu", "cuda"))
    offsets, emulated = torch.tensor(ENDS, device="cuda"), {"recipe": recipe, "emulate": backends.gpu_model()}
    expected = rewound(step)(*on_cpu, ENDS, **emulated)
    with no_waiting():
        results = step(*on_gpu, offsets, recipe=recipe)
    assert_same([each.cpu() for each in results], expected)

    gc.collect()
    graph, others = torch.cuda.CUDAGraph(), [0, 129, 129, ROWS]
    with torch.cuda.graph(graph):
        results = step(*on_gpu, offsets, recipe=recipe)
    offsets.copy_(torch.tensor(others))
    graph.replay()
    expected = step(*on_cpu, others, **emulated)
    if recipe == "nvfp4":  # A graph has noise of its own.
        assert all(distance(*pair) < 0.3 for pair in zip(results, expected, strict=True))
        results, expected = results[:1], expected[:1]
    assert_same([each.cpu() for each in results], expected)


X, W, _ = operands()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X, W, ENDS), {"recipe": "delayed"}, ValueError, "keeps no amax history; pass 'current'"),
        ((X, W, ENDS), {"recipe": "fp8"}, ValueError, "recipe is 'fp8'"),
        ((X, W.mT, ENDS), {}, ValueError, r"weight has shape \(4, 37, 131\); pass \(M, K\) and \(G, N, K\)"),
        ((X[None], W, ENDS), {}, ValueError, r"input has shape \(1, 170, 37\)"),
        ((X, W, [0, *ENDS]), {}, ValueError, "weight has 4 matrices; .* no leading 0"),
        ((X, W, [3, 2, 5, 7]), {}, ValueError, r"offsets\[1\] is 2, outside 3 to 170"),
        ((X, W, torch.tensor([3, 2, 5, 7])), {}, ValueError, r"offsets\[1\] is 2, outside 3 to 170"),
        ((X, W, [3.0, 4, 5, 6]), {}, TypeError, "offsets holds a float"),
        ((X, W, torch.ones(4)), {}, TypeError, "offsets has dtype torch.float32"),
        ((X, W, torch.tensor(ENDS, device="meta")), {}, ValueError, "offsets is on meta"),
        ((X.double(), W, ENDS), {}, TypeError, "input has dtype torch.float64"),
        ((X.numpy(), W, ENDS), {}, TypeError, "input has type"),
    ],
)
def test_bad_arguments_are_named(arguments, options, error, message):
    with pytest.raises(error, match=f"grouped_linear: .*{message}"):
        mxt.grouped_linear(*arguments, **options)


def test_other_derivatives_raise():
    x = X.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(mxt.grouped_linear(x, W, ENDS).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="not supported"):
        torch.func.grad(lambda x: mxt.grouped_linear(x, W, ENDS).sum())(X)


# Models


def routed(experts, index, run=None):
    """The output of the experts alone, and every gradient."""
    generator, weight = torch.Generator().manual_seed(1), experts.down_proj
    x, weights, dy = (torch.randn(len(index), n, generator=generator).to(weight) for n in (32, index.shape[1], 32))
    leaves = x.requires_grad_(), weights.requires_grad_(), *experts.parameters()
    y = (experts if run is None else run)(x, index, weights)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


INDEX = torch.tensor([[0, 3], [3, 2], [2, 0]] * 50)  # Expert 1 gets no token.


def gradients(model):
    model.zero_grad()
    loss = model(TOKENS, labels=TOKENS).loss
    loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


@pytest.mark.parametrize("kind", MODELS)
def test_converted_experts_follow_their_own_forward_and_idle_ones_get_zeros(kind):
    model = mixture(kind)
    model.set_experts_implementation("eager")
    experts, keys = experts_of(model), list(model.state_dict())
    with torch.no_grad():
        for parameter in experts.parameters():
            parameter.normal_(std=0.1)
    expected = routed(experts, INDEX)
    for recipe, least, most in [("bf16", 0.0005, 0.01), ("blockwise", 0.01, 0.1)]:
        mxt.convert(model, recipe)
        results = routed(experts, INDEX)
        assert least < max(distance(*pair) for pair in zip(results, expected, strict=True)) < most
        assert not any(gradient[1].any() for gradient in results[3:])
    assert list(model.state_dict()) == keys
    assert model.config._experts_implementation == "eager"


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_an_index_past_the_last_expert_adds_nothing(kind):
    experts = experts_of(mxt.convert(mixture(kind), "bf16"))
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    x, weights = torch.randn(len(INDEX), 32), torch.rand(INDEX.shape)
    assert_same(experts(x, INDEX.masked_fill(INDEX == 3, 4), weights), experts(x, INDEX, weights * (INDEX != 3)))


@pytest.mark.parametrize("kind", list(MODELS)[:3])
def test_a_model_is_converted_and_learns_under_trainer_like_its_twin(kind, tmp_path, caplog):
    transformers = pytest.importorskip("transformers")
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]

    def losses(model):
        options = {"max_steps": 20, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows)
        before = trainer.evaluate(rows)["eval_loss"]
        trainer.train()
        return before, trainer.evaluate(rows)["eval_loss"]

    model = mixture(kind, dtype=torch.bfloat16)
    with caplog.at_level(logging.INFO, "mixprec.torch"):
        mxt.convert(model, skip=["lm_head"])
    left = [message.split("'")[1] for message in caplog.messages[1:] if message.startswith("left")]
    assert sorted(left) == ["lm_head", "model.layers.0.mlp.gate.weight"]
    (before, after), (_, twin) = losses(model), losses(mixture(kind, dtype=torch.bfloat16))
    assert after < 0.5 * before
    assert abs(after - twin) < 0.05 * (before - twin)


def test_skip_leaves_one_layers_experts_and_both_of_their_weights(caplog):
    plain, model = mixture("mixtral", 2), mixture("mixtral", 2)
    with caplog.at_level(logging.INFO, "mixprec.torch"):
        mxt.convert(model, skip=["layers.1.mlp.experts.down_proj"])
    assert "left 'model.layers.1.mlp.experts.gate_up_proj': skip names the experts' other weight" in caplog.messages
    assert_same(routed(experts_of(model, 1), INDEX), routed(experts_of(plain, 1), INDEX))
    assert distance(routed(experts_of(model), INDEX)[0], routed(experts_of(plain), INDEX)[0]) > 0.01


def test_experts_that_the_kernels_cannot_run_are_left():
    model = mixture("mixtral")
    experts_of(model).double()
    with pytest.warns(UserWarning, match="in MixtralExperts .* its gate_up_proj is torch.float64"):
        mxt.convert(model)
    experts_of(model).float().forward = lambda x, *_: x
    with pytest.warns(UserWarning, match="its forward has been replaced"):
        mxt.convert(model)


@pytest.mark.parametrize("recipe", ["blockwise", "delayed", "nvfp4"])
def test_copies_checkpointing_and_saved_states_keep_every_bit(recipe):
    model, file = mxt.convert(mixture("mixtral"), recipe), io.BytesIO()
    gradients(model)
    torch.save(model, file)
    file.seek(0)
    resumed, recomputed = mxt.convert(mixture("mixtral"), recipe), copy.deepcopy(model)
    mxt.load_scaling_state_dict(resumed, state := mxt.scaling_state_dict(model))
    assert any(".experts.down_proj." in name for name in state) == (recipe != "blockwise")
    recomputed.gradient_checkpointing_enable()
    expected = gradients(model)
    for other in (torch.load(file, weights_only=False), resumed, recomputed):
        assert_same(gradients(other), expected)


def test_adapters_on_the_experts_get_their_gradients():
    peft = pytest.importorskip("peft")
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=stacks, init_lora_weights=False)
    plain = peft.get_peft_model(mixture("qwen3_moe"), config)
    ours = mxt.convert(copy.deepcopy(plain), "bf16", skip=["self_attn"])
    errors = [distance(*pair) for pair in zip(gradients(ours), gradients(plain), strict=True)]
    assert len(errors) == 5
    assert 0.0005 < max(errors) < 0.02


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_fusion_adds_the_weights_gradients_inside_the_product(kind, watched):
    sums, arrivals = {}, {}
    for fuse in (False, True):
        experts = experts_of(mxt.convert(mixture(kind), fuse=fuse))
        arrivals[fuse] = seen = []
        experts.down_proj.register_post_accumulate_grad_hook(seen.append)
        with FlopCounterMode(display=False) if watched else contextlib.nullcontext() as counter:
            for index in (INDEX, (INDEX + 1) % 4):
                experts(torch.ones(len(index), 32), index, torch.ones(index.shape)).sum().backward()
        sums[fuse] = [parameter.grad for parameter in experts.parameters()]
        if watched:
            assert (torch.ops.mixprec.add_grouped_product in counter.get_flop_counts()["Global"]) == fuse
    assert_same(sums[True], sums[False])
    assert len(arrivals[True]) == len(arrivals[False]) == 2


def test_a_state_from_before_experts_had_histories_loads():
    earlier, model = (mxt.convert(mixture("mixtral"), "delayed", skip=skip) for skip in (["experts"], []))
    gradients(earlier)
    mxt.load_scaling_state_dict(model, state := mxt.scaling_state_dict(earlier))
    assert_same({name: mxt.scaling_state_dict(model)[name] for name in state}, state)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_compile_export_and_take_cached_weights(kind):
    torch.compiler.reset()
    experts = experts_of(mxt.convert(mixture(kind)))
    expected = routed(experts, INDEX)
    assert_same(routed(experts, INDEX, torch.compile(experts, fullgraph=True, backend="aot_eager")), expected)
    arguments = torch.randn(len(INDEX), 32), INDEX, torch.rand(INDEX.shape)
    assert_same(torch.export.export(experts, arguments).module()(*arguments), experts(*arguments))
    with mxt.cached_weights():
        for _ in range(2):
            assert_same(routed(experts, INDEX), expected)


@pytest.mark.parametrize("kind", [pytest.param(each, marks=NEEDS_CUDA) for each in ("mixtral", "gpt_oss")])
def test_experts_on_a_gpu_never_wait_and_replay_with_other_routes(kind):
    model = mixture(kind, dtype=torch.bfloat16)
    on_cpu = experts_of(mxt.convert(copy.deepcopy(model), emulate=backends.gpu_model()))
    on_gpu = experts_of(mxt.convert(model)).cuda()
    x, weights, index = torch.randn(len(INDEX), 32).bfloat16(), torch.rand(INDEX.shape).bfloat16(), INDEX.cuda()

    def run(experts, x, index, weights):
        y = experts(x := x.detach().requires_grad_(), index, weights)
        return [y.detach(), *torch.autograd.grad(y, (x, experts.gate_up_proj, experts.down_proj), x.detach())]

    arguments = on_gpu, x.cuda(), index, weights.cuda()
    with no_waiting():
        run(*arguments)
    gc.collect()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(*arguments)
    index.copy_(others := (INDEX + 1) % 4)
    graph.replay()
    # PyTorch's own activation may round differently on a GPU.
    assert all(distance(*pair) < 0.02 for pair in zip(results, run(on_cpu, x, others, weights), strict=True))
