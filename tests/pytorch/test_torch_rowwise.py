import pytest

from support.torch_tools import DEVICES, distance, mxt, torch

F = torch.nn.functional
TARGETS = torch.arange(42).view(6, 7) % 5
CALLS = {
    "softmax": lambda m, x, w, b: m.softmax(x, 1),
    "log_softmax": lambda m, x, w, b: m.log_softmax(x, -1),
    "layer_norm": lambda m, x, w, b: m.layer_norm(x, (5, 7), w, b),
    "bare layer_norm": lambda m, x, w, b: m.layer_norm(x, (7,), None, b[0], 0.1),
    "rms_norm": lambda m, x, w, b: m.rms_norm(x, (5, 7), w, 1e-3),
    "cross_entropy": lambda m, x, w, b: m.cross_entropy(x, TARGETS.to(x.device), ignore_index=2),
    "tensor as eps": lambda m, x, w, b: m.layer_norm(x, (5, 7), w, b, torch.tensor(0.5)),
    "tensor as dim": lambda m, x, w, b: m.softmax(x, torch.tensor(1)),
    "cross_entropy, tensor as ignore_index": lambda m, x, w, b: m.cross_entropy(
        x, TARGETS.to(x.device), ignore_index=torch.tensor(2)
    ),
    "each cross_entropy": lambda m, x, w, b: m.cross_entropy(x[..., 0], TARGETS[:, 0].to(x.device), reduction="none"),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 0.01)], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_follow_float64(name, dtype, tolerance, device):
    torch.manual_seed(0)
    ours = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in ((6, 5, 7), (5, 7), (5, 7))]
    theirs = [tensor.detach().double().requires_grad_() for tensor in ours]
    y, expected = CALLS[name](mxt, *ours), CALLS[name](F, *theirs)
    assert y.dtype == (torch.float32 if "entropy" in name else dtype)
    dy = torch.randn_like(y)
    y.backward(dy)
    expected.backward(dy.double())
    assert distance(y, expected) < tolerance
    for tensor, twin in zip(ours, theirs, strict=True):
        assert tensor.grad is None if twin.grad is None else distance(tensor.grad, twin.grad) < tolerance


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("affine", [False, True])
def test_modules_stand_in_for_pytorchs(name, affine):
    ours, theirs = (getattr(module, name)((5, 7), elementwise_affine=affine) for module in (mxt, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 5, 7).bfloat16() * 1e-3
    assert ours(x).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        y = ours(x)
    torch.testing.assert_close(y, theirs(x.float()))


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"classes along axis 1, such as input.flatten"):
        mxt.cross_entropy(torch.zeros(6, 7, 5), TARGETS)
    with pytest.raises(ValueError, match=r"input has shape \(2, 3\); pass one that ends with \(4,\)"):
        mxt.LayerNorm(4)(torch.zeros(2, 3))
    with pytest.raises(TypeError, match=r"softmax: input has dtype torch\.float64"):
        mxt.softmax(torch.zeros(3).double())
    with pytest.raises(TypeError, match="pass class indices, not probabilities"):
        mxt.cross_entropy(torch.zeros(6, 5), torch.zeros(6, 5))
    with pytest.raises(TypeError, match="normalized_shape is 3; pass a tuple"):
        mxt.rms_norm(torch.zeros(2, 3), 3)
    with pytest.raises(ValueError, match="log_softmax: dim is 2; pass an integer from -2 to 1"):
        mxt.log_softmax(torch.zeros(2, 3), 2)
    with pytest.raises(ValueError, match=r"softmax: input has shape \(\)"):
        mxt.softmax(torch.zeros(()))
    with pytest.raises(ValueError, match="cross_entropy: target holds 5 at index"):
        mxt.cross_entropy(torch.zeros(1, 5), torch.tensor([5]))
    with pytest.raises(ValueError, match=r"cross_entropy: input has shape \(1, 0\)"):
        mxt.cross_entropy(torch.zeros(1, 0), torch.tensor([0]))
    with pytest.raises(TypeError, match=r"cross_entropy: target has dtype torch\.int16"):
        mxt.cross_entropy(torch.zeros(1, 5), torch.zeros(1, dtype=torch.int16))
    for name in ("weight", "bias"):
        with pytest.raises(ValueError, match=rf"{name} has shape \(3, 2\); pass one of shape \(2, 3\)"):
            mxt.layer_norm(torch.zeros(2, 3), (2, 3), **{name: torch.ones(3, 2)})
