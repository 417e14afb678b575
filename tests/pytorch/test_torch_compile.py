import copy

import pytest

from support.torch_tools import (
    ALL_RECIPES,
    DEVICES,
    NEEDS_CUDA,
    RECIPES,
    assert_same,
    batch,
    distance,
    mxt,
    network,
    results,
    torch,
)

# PyTorch's compiler warns about its own use of what it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
OPS = torch.ops.mixprec


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def in_full(*recipes):
    return [pytest.param(recipe, marks=pytest.mark.full) for recipe in recipes]


def with_fp32_ops(recipe, dtype=torch.float32):
    return torch.nn.Sequential(mxt.RMSNorm(37, dtype=dtype), network(recipe, dtype), mxt.LayerNorm(37, dtype=dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recipe", [*RECIPES, *in_full("rowwise", "mxfp8"), "nvfp4"])
def test_aot_eager_gives_the_same_bits(recipe, dtype, device):
    eager = with_fp32_ops(recipe, dtype).to(device)
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for step, rows in enumerate([19, 19, 130, 257]):  # The last two share a graph with a symbolic size.
        x = batch(step, dtype, rows).to(device)
        assert_same(results(model, x, compiled), results(eager, x))
    assert_same(mxt.scaling_state_dict(compiled), mxt.scaling_state_dict(eager))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[*NEEDS_CUDA, pytest.mark.hardware])])
@pytest.mark.parametrize("recipe", [*in_full(*RECIPES[:3], "rowwise", "mxfp8", "nvfp4"), "blockwise"])
def test_inductor_stays_within_fp8_noise(recipe, device):
    eager = with_fp32_ops(recipe).to(device)
    model, targets = copy.deepcopy(eager), torch.arange(19, device=device)

    def loss(module):
        return lambda x: mxt.cross_entropy(mxt.softmax(module(x)), targets, reduction="none")

    compiled = torch.compile(loss(model), fullgraph=True)
    with mxt.cached_weights():
        for step in range(3):
            x = batch(step).to(device)
            for actual, expected in zip(results(model, x, compiled), results(eager, x, loss(eager)), strict=True):
                assert distance(actual, expected) < 0.02


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo looks at it at any graph break.
def test_a_whole_step_compiles_under_autocast():
    x = batch(0)

    def step(model, optimizer, scaler):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    models = [with_fp32_ops("blockwise") for _ in range(2)]
    for model, run in zip(models, (step, torch.compile(step, backend="aot_eager")), strict=True):
        run(model, mxt.AdamW(model.parameters()), mxt.GradScaler())
    assert_same(models[1].state_dict(), models[0].state_dict())
    assert not torch.equal(models[1][0].weight, torch.ones(37))


@pytest.mark.parametrize("recipe", ["delayed", "blockwise", "nvfp4"])
def test_one_graph_serves_every_layer_with_checkpointing(recipe):
    def recomputed(module, x):
        return torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False)

    compiled = torch.compile(recomputed, fullgraph=True, backend="aot_eager")
    for seed, stance in enumerate(["default", "fail_on_recompile"]):
        model, eager = network(recipe, seed=seed), network(recipe, seed=seed)
        with torch.compiler.set_stance(stance):
            for step in range(2):
                actual = results(model, batch(step), lambda x, model=model: compiled(model, x))
                assert_same(actual, results(eager, batch(step)))


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_opcheck_of_a_layers_steps(recipe):
    layer = mxt.Linear(300, 5, recipe=recipe)
    state = layer._histories or layer._noise
    handle, operands = state and state.handle, []
    for role, x in (("input", torch.randn(131, 300)), ("weight", layer.weight.detach()), ("gradient", batch(0))):
        for transposed in (False, True):
            arguments = x, recipe, role, transposed, handle, True
            is_random = (recipe, role) == ("nvfp4", "gradient")  # The other checks compare two calls' results.
            options = {"test_utils": ("test_schema", "test_faketensor")} if is_random else {}
            torch.library.opcheck(OPS.prepare.default, arguments, **options)
        operands.append(real := OPS.prepare(*arguments))
        fake = OPS.prepare(x.to("meta"), recipe, role, True, None, True)
        assert [tensor.stride() for tensor in fake] == [tensor.stride() for tensor in real]
    a, b = (operand[: max(len(operand) // 2, 1)] for operand in operands[:2])
    arguments = a, b, recipe, "input", "weight", layer.bias.detach(), torch.bfloat16, None
    torch.library.opcheck(OPS.product.default, arguments)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck looks at it on its own clones of the inputs.
def test_opcheck_of_the_fp32_ops():
    x, weight, targets = batch(0).requires_grad_(), torch.randn(37, requires_grad=True), torch.arange(19)
    plain = x.detach()
    for name, *arguments in [
        ("column_sums", plain),
        ("softmax", x, 0, False, torch.bfloat16),
        ("softmax", x, -1, True, torch.float32),
        ("softmax_backward", plain, plain.exp(), 0, False, torch.float32),
        ("cross_entropy", x, targets, 3, "mean"),
        ("cross_entropy", x, targets, -100, "none"),
        ("cross_entropy", x, targets, -100, "None"),
        ("cross_entropy_backward", torch.ones(()), plain, targets, 3, "sum"),
        ("norm", x, weight, torch.randn_like(weight, requires_grad=True), 1e-5, True, torch.float32),
        ("norm", x, None, None, 1e-5, False, torch.float32),
        ("norm_backward", plain, plain, None, 1e-5, True),
    ]:
        torch.library.opcheck(getattr(OPS, name).default, arguments)
