import pytest

from support.torch_tools import DEVICES, NEEDS_CUDA, assert_same, distance, mxt, no_waiting, torch

F = torch.nn.functional


def problem(tokens=(3, 367), classes=101, features=24, dtype=torch.float32, device="cpu"):
    """The default has three chunks, of which the last is short."""
    torch.manual_seed(0)
    x, weight = torch.randn(*tokens, features), torch.randn(classes, features) / 3
    target = torch.randint(classes, tokens)
    target[torch.rand(tokens) < 0.2] = -100
    return x.to(device, dtype).requires_grad_(), weight.to(device, dtype).requires_grad_(), target.to(device)


def unfused(x, weight, target, **options):
    logits = x.cpu().double() @ weight.cpu().double().T
    loss = F.cross_entropy(logits.flatten(0, -2), target.cpu().flatten(), **options)
    return loss.view(target.shape) if loss.ndim else loss


def both_ways(function, x, weight, target, scale=1.0, **options):
    loss = function(x, weight, target, **options)
    dloss = scale * (1 + torch.arange(loss.numel(), device=loss.device).view(loss.shape) % 3)
    return loss.detach(), *torch.autograd.grad(loss, (x, weight), dloss.to(loss.dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 8e-3), (torch.float16, 1e-3)], ids=str
)
def test_the_loss_and_its_gradients_follow_float64(device, reduction, dtype, tolerance):
    arguments = problem(dtype=dtype, device=device)
    ours = both_ways(mxt.linear_cross_entropy, *arguments, 8.0, reduction=reduction)
    assert [each.dtype for each in ours] == [torch.float32, dtype, dtype]
    for actual, expected in zip(ours, both_ways(unfused, *arguments, 8.0, reduction=reduction), strict=True):
        assert actual.shape == expected.shape and distance(actual, expected) < tolerance


def test_fp16_keeps_the_gradients_of_unlikely_classes_until_the_loss_scale_is_known():
    x, weight, target = problem((2000,), 3000, dtype=torch.float16)
    target[:] = 0  # Every other row of the gradient is then made of probabilities over 2000 tokens.
    _, _, dw = both_ways(mxt.linear_cross_entropy, x, weight, target, 2.0**15)
    assert distance(dw[1:], both_ways(unfused, x, weight, target, 2.0**15)[2][1:]) < 2e-3


def test_the_weights_gradient_is_summed_in_float32():
    """Every token adds the same term, so a bf16 total would drift from their count."""
    x, weight = torch.ones(512 * 601, 1).bfloat16(), torch.zeros(2, 1).bfloat16().requires_grad_()
    weight.grad_dtype = torch.float32
    mxt.linear_cross_entropy(x, weight, torch.zeros(len(x), dtype=torch.long), reduction="sum").backward()
    assert weight.grad.flatten().tolist() == [-len(x) / 2, len(x) / 2]


def test_autocast_gives_16_bit_logits_and_float32_gradients():
    x, weight, target = problem()
    with torch.autocast("cpu"):
        ours = both_ways(mxt.linear_cross_entropy, x, weight, target)
    expected = both_ways(
        mxt.linear_cross_entropy, *(each.detach().bfloat16().requires_grad_() for each in (x, weight)), target
    )
    assert {each.dtype for each in ours} == {torch.float32}
    assert_same([ours[0], ours[1].bfloat16(), ours[2].bfloat16()], list(expected))


@pytest.mark.parametrize("tokens", [(0,), (5,), ()])
def test_no_targets_give_pytorchs_nan_and_no_gradient(tokens):
    x, weight, target = problem(tokens)
    loss, dx, dw = both_ways(mxt.linear_cross_entropy, x, weight, torch.full_like(target, 7), ignore_index=7)
    assert loss.isnan() and not dx.any() and not dw.any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_frozen_operands_and_a_second_backward_pass(reduction):
    x, weight, target = problem()
    _, dx, dw = both_ways(mxt.linear_cross_entropy, x, weight, target, reduction=reduction)
    for operands, leaf, expected in (((x, weight.detach()), x, dx), ((x.detach(), weight), weight, dw)):
        loss = mxt.linear_cross_entropy(*operands, target, reduction=reduction)
        dloss = 1.0 + torch.arange(loss.numel()).view(loss.shape) % 3
        for _ in range(2):
            assert_same(torch.autograd.grad(loss, leaf, dloss, retain_graph=True)[0], expected)


def test_no_tensor_of_all_the_logits_is_made():
    x, weight, target = problem((4096,), 1000)
    with torch.profiler.profile(profile_memory=True) as profile:
        mxt.linear_cross_entropy(x, weight, target).backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4096 * 1000 * 4 / 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_compiles_whole(reduction):
    compiled = torch.compile(mxt.linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in ((3, 50), (2, 400)):
        arguments = problem(tokens, dtype=torch.bfloat16)
        expected = both_ways(mxt.linear_cross_entropy, *arguments, reduction=reduction)
        assert_same(both_ways(compiled, *arguments, reduction=reduction), expected)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_CUDA)])
def test_a_gpu_never_waits_and_gives_nan_for_a_bad_class(device):
    x, weight, target = problem((70,), dtype=torch.bfloat16, device=device)
    target[3] = 101
    with no_waiting():
        loss, dx, _ = both_ways(mxt.linear_cross_entropy, x, weight, target)
    assert loss.isnan() and dx.isnan().any(1).nonzero().tolist() == [[3]]


def test_bad_arguments():
    x, weight, target = problem()
    late = target.clone()
    late[-1, -1] = 101
    for arguments, options, error, message in [
        ((x, weight, late), {}, ValueError, "target holds 101; pass classes from 0 to 100"),
        ((x, weight.T, target), {}, ValueError, r"weight has \(24, 101\)"),
        ((x, weight, target[:, 1:]), {}, ValueError, r"target has shape \(3, 366\); pass \(3, 367\)"),
        ((x, weight, target.float()), {}, TypeError, "not probabilities"),
        ((x, torch.nn.Linear(24, 101), target), {}, TypeError, "weight has type Linear"),
        ((x.double(), weight, target), {}, TypeError, "input has dtype torch.float64"),
        ((x, weight, target), {"reduction": "all"}, ValueError, "reduction is 'all'"),
        ((x, weight, target), {"ignore_index": None}, TypeError, "ignore_index is None"),
    ]:
        with pytest.raises(error, match=f"linear_cross_entropy: .*{message}"):
            mxt.linear_cross_entropy(*arguments, **options)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(mxt.linear_cross_entropy(x, weight, target), x, create_graph=True)
