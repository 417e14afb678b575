"""The core functions under PyTorch's autograd and tracers, which cannot see into them."""

import pytest

import mixprec as mxp
from support.torch_tools import DEVICES, NEEDS_CUDA, assert_same, mxt, torch

from torch._subclasses import FakeTensorMode  # isort: skip
from torch.autograd import forward_ad  # isort: skip
from torch.fx.experimental.proxy_tensor import make_fx  # isort: skip

ROWS = (1, 128)
CALLS = {
    "cast": lambda x, c: mxp.cast(x, "bf16"),
    "round_to": lambda x, c: mxp.round_to(x=x, fmt="e4m3"),
    "ulp": lambda x, c: mxp.ulp(x, "bf16"),
    "amax": lambda x, c: mxp.amax(x),
    "quantize": lambda x, c: mxp.quantize(x, block=ROWS).scale,
    "quantize_with_transpose": lambda x, c: mxp.quantize_with_transpose(x)[1].data,
    "DelayedScaling.quantize": lambda x, c: mxp.DelayedScaling().quantize(x).data,
    "DelayedScaling.quantize_with_transpose": lambda x, c: mxp.DelayedScaling().quantize_with_transpose(x)[0].scale,
    "LossScaler.scale_loss": lambda x, c: mxp.LossScaler().scale_loss(x.sum()),
    "LossScaler.unscale": lambda x, c: mxp.LossScaler().unscale([c, x * 1])[0][1],
    "accumulate": lambda x, c: mxp.accumulate({"w": c.clone()}, {"w": x})["w"],
    "Quantized.dequantize": lambda x, c: mxp.quantize(x, block=ROWS)[1:].reshape(1, 3, 16).mT.dequantize(),
    "Quantized": lambda x, c: mxp.Quantized(mxp.cast(c, "e4m3"), x[0, 0].bfloat16()).scale,
    "Quantized.__getitem__": lambda x, c: mxp.Quantized(mxp.cast(c, "e4m3"), x[:, :1], ROWS)[1].scale,
    "Quantized.reshape": lambda x, c: mxp.quantize(x).T.reshape(-1).data,
    "matmul": lambda x, c: mxp.matmul(c, mxp.quantize(x).T, compute="bf16"),
    "grouped_matmul": lambda x, c: mxp.grouped_matmul(c, c.T[None], [4], bias=x[:, 0], compute="bf16"),
    **{name: lambda x, c, name=name: getattr(mxp, name)(x) for name in ("sum", "mean", "norm", "cumsum", "exp", "log")},
    **{name: lambda x, c, name=name: getattr(mxp, name)(x) for name in ("softmax", "log_softmax", "rms_norm")},
    "conv2d": lambda x, c: mxp.conv2d(c[None], x[None, None], compute="bf16"),
    "conv2d_backward": lambda x, c: mxp.conv2d_backward(x[None], c[None], c[None, None, :1, :1], compute="bf16")[1],
    "pow": lambda x, c: mxp.pow(x, 2),
    "layer_norm": lambda x, c: mxp.layer_norm(c, x[0]),
    "group_norm": lambda x, c: mxp.group_norm(x, 2),
    "cross_entropy": lambda x, c: mxp.cross_entropy(x, [0, 1, 2, 3]),
    "mse_loss": lambda x, c: mxp.mse_loss(c, x),
    "softmax_backward": lambda x, c: mxp.softmax_backward(x, c),
    "layer_norm_backward": lambda x, c: mxp.layer_norm_backward(x, c)[2],
}


def matrix(device, seed=0):
    return (torch.rand(4, 16, generator=torch.Generator().manual_seed(seed)) + 1).to(device)


def assert_backward_raises(function, result, x):
    with pytest.raises(RuntimeError, match=rf"mixprec\.{function} has no gradient.*detach\(\)"):
        (result.float().sum() + x.sum()).backward()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", CALLS)
def test_backward_raises_beside_a_residual_path(function, device):
    x, constant = matrix(device).requires_grad_(), matrix(device, 1)
    expected = CALLS[function](x.detach(), constant)
    assert not expected.requires_grad
    for source in (x, x * 1):
        result = CALLS[function](source, constant)
        assert_same(result.detach().float(), expected.float())
        assert_backward_raises(function, result, x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not CALLS[function](x.clone(), constant).requires_grad


def test_the_error_names_the_function_with_a_gradient():
    x = matrix("cpu").requires_grad_()
    with pytest.raises(RuntimeError, match=r"use mixprec\.torch\.softmax or"):
        mxp.softmax(x).sum().backward()


@pytest.mark.parametrize("device", DEVICES)
def test_a_result_that_backward_does_not_need_is_harmless(device):
    x = matrix(device).requires_grad_()
    hidden = x.exp()  # It is saved for backward, so a call that seemed to write to it would be noticed.
    largest, row = mxp.amax(hidden), mxp.Quantized(mxp.cast(x, "e4m3"), hidden[:, :1], ROWS)[0]
    (hidden / largest.detach()).sum().backward()
    assert row.scale.requires_grad
    torch.testing.assert_close(x.grad, (hidden / hidden.max()).detach())


@pytest.mark.parametrize("device", DEVICES)
def test_a_function_of_the_users_own_gives_the_gradient(device):
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: mxp.quantize(x).dequantize())
        backward = staticmethod(lambda ctx, dy: dy)

    x = matrix(device).requires_grad_()
    StraightThrough.apply(x).sum().backward()
    assert_same(x.grad, torch.ones_like(x))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_CUDA)])
def test_a_move_to_another_device_raises_in_backward(device):
    x, constant = matrix("cpu").requires_grad_(), matrix(device)
    moved = mxp.asarray({"x": x, "constant": constant.cpu()}, like=constant)
    assert not moved["constant"].requires_grad
    assert_backward_raises("asarray", moved["x"].cpu(), x)
    assert mxp.asarray(x, like=x) is x


@pytest.mark.parametrize("device", DEVICES)
def test_out_takes_the_history_and_so_does_what_it_is_a_view_of(device):
    x = matrix(device).requires_grad_()
    for _ in range(2):
        whole = torch.zeros(2, 4, 16, device=device)
        out = whole[1]
        assert mxp.exp(x, out=out) is out
        assert_backward_raises("exp", whole, x)
        for mode in (torch.enable_grad, torch.no_grad):
            with mode():
                cache = mxp.quantize(matrix(device), block=ROWS)
            mxp.quantize(x[0], block=ROWS, out=cache[2])
            assert_backward_raises("quantize", cache.scale, x)


@pytest.mark.parametrize("device", DEVICES)
def test_an_overwritten_result_does_not_keep_its_old_gradient(device):
    x = matrix(device).requires_grad_()
    for _ in range(2):
        assert_backward_raises("cast", mxp.cast(matrix(device, 1), "fp32", out=x * 2), x)


@pytest.mark.parametrize("device", DEVICES)
def test_a_parameter_takes_constants_but_no_history(device):
    weight, x = torch.nn.Parameter(matrix(device)), matrix(device, 1).requires_grad_()
    for out in (weight, weight[:], torch.zeros(2, 4, 16, device=device).unbind()[0]):
        before = out.detach().clone()
        with pytest.raises(ValueError, match=r"cast: an input requires grad, and out is .* torch\.no_grad"):
            mxp.cast(x, "fp32", out=out)
        assert_same(out.detach(), before)
    for out in (weight, weight[:]):
        mxp.cast(x.detach(), "fp32", out=out)
    weight.square().sum().backward()
    assert_same(weight.grad, 2 * x.detach())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_write_into_a_saved_tensor_is_noticed(mode, device):
    x, q = matrix(device).requires_grad_(), mxp.quantize(matrix(device), block=ROWS)
    constant = matrix(device, 1)
    for saved, write in 2 * [
        (constant, lambda: mxp.cast(matrix(device), "fp32", out=constant)),
        (constant, lambda: mxp.cross_entropy_backward(1.0, constant, [0, 1, 2, 3], out=constant)),
        (constant, lambda: mxp.accumulate(constant, matrix(device))),
        (q.scale, lambda: mxp.quantize(constant[0], block=ROWS, out=q[0])),
    ]:
        loss = (x * saved).sum()
        with mode():
            write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("device", DEVICES)
def test_a_tangent_is_refused(device):
    x = matrix(device)
    expected = mxp.softmax(x)
    with forward_ad.dual_level():
        with pytest.raises(TypeError, match="softmax: x has a forward-mode tangent"):
            mxp.softmax(forward_ad.make_dual(x, x))
        assert_same(mxp.softmax(x), expected)


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "make_fx with fake tensors": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "jit.trace": lambda f, x: torch.jit.trace(f, x),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_refused_but_follows_mixprec_torch(tracer, device):
    x, other = matrix(device), matrix(device, 1)
    mxp.softmax(x)
    with pytest.raises(TypeError, match="softmax: x is being traced"):
        TRACERS[tracer](lambda x: mxp.softmax(x), x)
    torch.testing.assert_close(TRACERS[tracer](lambda x: mxt.softmax(x), x)(other), other.softmax(-1))


@pytest.mark.parametrize("device", DEVICES)
def test_fake_mode_and_function_transforms_are_refused(device):
    x = matrix(device)
    mxp.sum(x)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TypeError, match="sum: x is being traced"):
        mxp.sum(x)
    for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
        with pytest.raises(TypeError, match=r"sum: x .* no memory of its own"):
            transform(lambda x: mxp.sum(x))(x)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")  # Dynamo warns of each function that it cannot trace.
def test_torch_compile_breaks_its_graph_at_the_call():
    compiled = torch.compile(lambda x: mxp.softmax(x * 2) + 1, backend="aot_eager")
    for x in (matrix("cpu"), matrix("cpu", 1)):
        torch.testing.assert_close(compiled(x), (x * 2).softmax(-1) + 1)
    assert_backward_raises("softmax", compiled(x.requires_grad_()), x)
