"""What only PyTorch tensors can do."""

import pytest

import mixprec as mxp

torch = pytest.importorskip("torch")


def test_a_parameter_can_be_read():
    result = mxp.cast(torch.nn.Parameter(torch.tensor([1.5, 3.0])), torch.float8_e4m3fn)
    assert (result.dtype, result.requires_grad, result.float().tolist()) == (torch.float8_e4m3fn, True, [1.5, 3.0])


def test_autograd_notices_a_write():
    w, x = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (w * x).sum()
    mxp.cast(torch.zeros(2), "fp32", out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_lazily_negated_tensor_keeps_its_sign():
    negated = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    assert negated.is_neg()
    assert mxp.cast(negated, "bf16").tolist() == mxp.to_host(negated).tolist() == [-2, -4]
    with pytest.raises(ValueError, match="out is read-only"):
        mxp.cast(torch.ones(2), "fp32", out=negated)


def test_inference_mode_and_a_default_device_change_nothing():
    x = torch.full((2, 130), 3.0)
    with torch.inference_mode(), torch.device("meta"):
        q = mxp.quantize(x, block=(1, 128))
        assert mxp.quantize(x, block=(1, 128), out=q).dequantize().equal(x)


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, device="meta"), "x is on the device meta"),
        (lambda: torch.ones(2).to_sparse(), "x is a sparse"),
        (lambda: torch.ones(2).to(torch.float8_e4m3fnuz), "x has dtype torch.float8_e4m3fnuz"),
        (fake, "no memory of its own"),
    ],
)
def test_tensors_that_cannot_be_read(make, message):
    with pytest.raises(TypeError, match=message):
        mxp.cast(make(), "bf16")


def test_a_part_resized_in_place_is_noticed():
    q = mxp.quantize(torch.ones(2, 130), block=(1, 128))
    q.data.resize_(2, 1000)
    with pytest.raises(ValueError, match="changed in shape"):
        q.dequantize()
