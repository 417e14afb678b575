"""PyTorch's transforms and wrappers on every layer: each gives what it gives on PyTorch's own layer, or raises."""

import copy
import io
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest

from support.torch_tools import ALL_RECIPES, DEVICES, assert_same, distance, mxt, torch

from torch import func, nn  # isort: skip
from torch.autograd import forward_ad  # isort: skip
from torch.fx.experimental.proxy_tensor import make_fx  # isort: skip
from torch.nn.utils import parametrize, prune  # isort: skip
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # isort: skip
from torch.utils.flop_counter import FlopCounterMode  # isort: skip

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning", "ignore:The .grad attrib"
)
F, OPS, WIDTH = nn.functional, torch.ops.mixprec, 24
NORMS = ["LayerNorm", "RMSNorm"]
FP32_OPS = [*NORMS, "softmax", "log_softmax", "cross_entropy"]
LAYERS = ALL_RECIPES + FP32_OPS


class Fp32Op(nn.Module):
    """One of the functions, with a weight for the wrappers to work on."""

    def __init__(self, name, is_ours):
        super().__init__()
        self.name, self.is_ours, self.weight = name, is_ours, nn.Parameter(torch.empty(WIDTH))

    def forward(self, x):
        function, x = getattr(mxt if self.is_ours else F, self.name), x * self.weight
        if self.name == "cross_entropy":
            return function(x, x[:, 0].detach().gt(0).long(), reduction="none")
        return function(x, -1)


def layer_of(name, is_ours=True, device="cpu"):
    if name in ALL_RECIPES:
        layer = mxt.Linear(WIDTH, WIDTH, recipe=name) if is_ours else nn.Linear(WIDTH, WIDTH)
    else:
        layer = getattr(mxt if is_ours else nn, name)(WIDTH) if "Norm" in name else Fp32Op(name, is_ours)
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data = noise(parameter.shape, seed + 10)
    return layer.to(device)


def noise(shape, seed):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape, np.float32))


def like(x, seed=1):
    return noise(x.shape, seed).to(x.device)


def loss_of(run):
    return lambda x: ((y := run(x)) * like(y)).sum()


def trained(module, x, run=None):
    """The output and all gradients."""
    y = (module if run is None else run)(x := x.clone().requires_grad_())
    return y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], like(y))


def dual(run, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(run(forward_ad.make_dual(x, like(x)))))


def dual_backward(m, x):
    y = m(x.requires_grad_())
    return dual(lambda dy: torch.autograd.grad(y, x, dy)[0], like(y, 2))


def dual_weight(m, x):
    return dual(lambda weight: func.functional_call(m, {"weight": weight}, x), m.weight.detach())


def double_backward(m, x):
    (dx,) = torch.autograd.grad(loss_of(m)(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), m.weight)


def functional_call(m, x):
    weight = (2 * m.weight).detach().requires_grad_()
    return torch.autograd.grad(loss_of(lambda x: func.functional_call(m, {"weight": weight}, x).square())(x), weight)


def exported(m, x, strict=False):
    shapes = ({0: torch.export.Dim("rows", min=2, max=4096)},)
    return torch.export.export(m, (x,), dynamic_shapes=shapes, strict=strict)


def selective(run, x):
    kept = [torch.ops.aten.addmm.default, *(op.default for op in (OPS.product, OPS.norm, OPS.softmax))]
    return checkpoint(run, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(kept))


def reentrant(m, x):
    loss_of(lambda x: checkpoint(m, x, use_reentrant=True))(x.requires_grad_()).backward()
    return x.grad, m.weight.grad


def with_hooks(m, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach().clone()], lambda packed: packed[0]):
        return trained(m, x)


def from_meta(m, x):
    state, shapes = m.state_dict(), [t.shape for t in trained(m.to("meta"), x.to("meta"))]
    m.to_empty(device=x.device).load_state_dict(state)
    found = trained(m, x)
    assert shapes == [t.shape for t in found]
    return found


def replicated(m, x):
    """As DataParallel makes a replica, which on one device it would not."""
    replica = m._replicate_for_data_parallel()
    vars(replica).update({name: parameter * 1 for name, parameter in m.named_parameters()})
    return trained(m, x, replica)


def compiled(run):
    return torch.compile(run, backend="aot_eager")


def longer(x):
    return noise((300, WIDTH), 2).to(x.device)


REASONS = (
    "not supported; leave|no forward-mode derivative|needs a second derivative|no autograd formula|Batching rule|"
    "traced variables cannot|would share one history|JoinedStr|Unknown type constructor|cannot be used as a value|"
    "redefine method|variable number of arguments"
)
ALL, NONE = set(LAYERS), set()
# How each transform is used, and the layers on which it raises.
TRANSFORMS = {
    "func.grad": (lambda m, x: func.grad(loss_of(m))(x), ALL_RECIPES),
    "func.vmap": (lambda m, x: func.vmap(m)(torch.stack([x, 2 * like(x)])), ALL_RECIPES),
    "func.jvp": (lambda m, x: func.jvp(m, (x,), (like(x),)), ALL_RECIPES),
    "func.jacrev": (lambda m, x: func.jacrev(m)(x), ALL_RECIPES),
    "func.hessian": (lambda m, x: func.hessian(loss_of(m))(x), ALL_RECIPES),
    "func.functionalize": (lambda m, x: func.functionalize(m)(x), ALL_RECIPES),
    "func.functional_call": (functional_call, NONE),
    "forward_ad": (dual, ALL_RECIPES),
    "forward_ad of a weight": (dual_weight, ALL_RECIPES),
    "forward_ad of a backward pass": (dual_backward, ALL),
    "double backward": (double_backward, ALL),
    "vectorised jacobian": (lambda m, x: torch.autograd.functional.jacobian(m, x, vectorize=True), ALL_RECIPES + NORMS),
    "make_fx": (lambda m, x: make_fx(m)(x)(100 * like(x)), NONE),
    "make_fx of a backward pass": (lambda m, x: make_fx(lambda x: trained(m, x))(x)(x / 2), NONE),
    "jvp of make_fx": (lambda m, x: func.jvp(make_fx(m.requires_grad_(False))(x), (x,), (like(x),)), ALL),
    "fx.symbolic_trace": (lambda m, x: torch.fx.symbolic_trace(m)(x), ALL),
    "jit.trace": (lambda m, x: trained(m, longer(x), torch.jit.trace(m, x)), ALL_RECIPES),
    "jit.script": (lambda m, x: torch.jit.script(m)(x), ALL),
    "export": (lambda m, x: exported(m, x).module()(longer(x)), NONE),
    "strict export": (lambda m, x: exported(m, x, strict=True).module()(longer(x)), NONE),
    "training an export": (lambda m, x: trained(exported(m, x).module(), longer(x)), ALL_RECIPES),
    "training a strict export": (lambda m, x: trained(exported(m, x, strict=True).module(), longer(x)), ALL_RECIPES),
    "compile": (lambda m, x: trained(m, x, compiled(m)), NONE),
    "forward_ad of compile": (lambda m, x: dual(compiled(m.requires_grad_(False)), x), ALL_RECIPES),
    "checkpoint": (lambda m, x: trained(m, x, lambda x: checkpoint(m, x, use_reentrant=False)), NONE),
    "reentrant checkpoint": (reentrant, NONE),
    "selective checkpoint": (lambda m, x: trained(m, x, lambda x: selective(m, x)), NONE),
    "saved-tensor hooks": (with_hooks, NONE),
    "inference_mode": (lambda m, x: torch.inference_mode()(m)(x), NONE),
    "parametrize": (lambda m, x: trained(parametrize.register_parametrization(m, "weight", nn.Tanh()), x), NONE),
    "prune": (lambda m, x: trained(prune.l1_unstructured(m, "weight", 0.5), x), NONE),
    "weight_norm": (lambda m, x: trained(nn.utils.parametrizations.weight_norm(m, dim=None), x)[:2], NONE),
    "deepcopy": (lambda m, x: trained(copy.deepcopy(m), x), NONE),
    "pickle": (lambda m, x: trained(pickle.loads(pickle.dumps(m)), x), NONE),
    "meta and to_empty": (from_meta, NONE),
    "DataParallel": (replicated, ["delayed"]),
}


def cases():
    """What takes the compiler runs on two layers, and with --full on all. So do two recipes that add no state."""
    for transform, name in itertools.product(TRANSFORMS, LAYERS):
        is_slow = ("export" in transform or "compile" in transform) and name not in ("delayed", "LayerNorm")
        yield pytest.param(transform, name, marks=[pytest.mark.full] * (is_slow or name in ("rowwise", "mxfp8")))


def flat(result):
    return list(result) if isinstance(result, tuple) else [result]


def check(transform, name, device):
    (use, refused), x = TRANSFORMS[transform], noise((5, WIDTH), 0).to(device)
    torch.compiler.reset()
    if name in refused:
        with pytest.raises((RuntimeError, torch.fx.proxy.TraceError, torch.jit.frontend.FrontendError), match=REASONS):
            use(layer_of(name, True, device), x)
        return
    actual, expected = (flat(use(layer_of(name, is_ours, device), x.clone())) for is_ours in (True, False))
    tolerance = 1e-4 if name in FP32_OPS else {"bf16": 0.01, "nvfp4": 0.4}.get(name, 0.15)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert distance(ours.detach(), theirs.detach().cpu()) < tolerance


@pytest.mark.parametrize(("transform", "name"), list(cases()))
def test_a_transform_is_right_or_raises(transform, name):
    check(transform, name, "cpu")


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("name", ["delayed", "blockwise", *FP32_OPS])
@pytest.mark.parametrize("transform", ["func.jvp", "forward_ad", "export", "selective checkpoint"])
def test_a_transform_on_a_gpu(transform, name, device):
    check(transform, name, device)


def test_an_exported_program_runs_at_any_size_in_another_process(tmp_path):
    model, x = nn.Sequential(*(layer_of(name) for name in [*ALL_RECIPES, *FP32_OPS[:3]])), noise((5, WIDTH), 0)
    trained(model, x)
    torch.export.save(exported(model, x), file := io.BytesIO())
    with torch.no_grad():
        cases = [(x := 100 * noise((rows, WIDTH), rows), model(x)) for rows in (2, 128, 131, 300)]
    torch.save([torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8), cases], tmp_path / "saved")
    program = f"""if True:
        import io, torch, mixprec.torch
        file, cases = torch.load({str(tmp_path / "saved")!r})
        model = torch.export.load(io.BytesIO(file.numpy())).module()
        assert all(torch.equal(model(x), y) for x, y in cases)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(5, WIDTH), (2, 5, WIDTH)], ids=str)
@pytest.mark.parametrize("name", ["bf16", "blockwise", "LayerNorm", "two axes"])
def test_a_write_into_a_kept_output_raises(name, shape, device):
    layer = mxt.RMSNorm((5, WIDTH), device=device) if name == "two axes" else layer_of(name, True, device)
    y = selective(lambda x: layer(x).mul_(3).square(), noise(shape, 0).to(device))
    with pytest.raises(RuntimeError, match="has been mutated"):
        y.sum().backward()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", [recipe for recipe in ALL_RECIPES if recipe != "nvfp4"])
def test_only_the_products_that_are_asked_for_run(recipe, device):
    layer, x = mxt.Linear(20, 30, recipe=recipe, device=device), noise((2, 5, 20), 0).to(device).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        _, *expected = trained(layer, x.detach(), lambda x: layer(x * 1))
    assert counter.get_total_flops() == 36000

    for tensor, gradient, flops in zip([x, layer.weight, layer.bias], expected, [12000, 12000, 0], strict=True):
        first, second = loss_of(layer)(x), loss_of(layer)(x * 1)
        with FlopCounterMode(display=False) as counter:
            (returned,) = torch.autograd.grad(first, tensor)
            second.backward(inputs=[tensor])
        assert counter.get_total_flops() == 2 * flops
        assert_same([returned, tensor.grad], [gradient] * 2)

    loss = loss_of(layer)(hidden := x * 1)
    with FlopCounterMode(display=False) as counter:
        assert_same(torch.autograd.grad(loss, hidden)[0], expected[0])
    assert counter.get_total_flops() == 12000
