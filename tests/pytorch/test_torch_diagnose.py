import copy

import pytest

from support.torch_tools import DEVICES, assert_same, batch, linear, mxt, network, torch

nn = torch.nn


class Square(nn.Module):
    """It overflows between its layers, in code of its own."""

    def __init__(self):
        super().__init__()
        self.second, self.first = nn.Identity(), nn.Identity()

    def forward(self, x, mask=None):
        return self.second(self.first(x) ** 2), mask


@pytest.mark.parametrize("device", DEVICES)
def test_each_module_is_measured_in_running_order(device):
    x = torch.tensor([[300.0, -2.0, 1e-5, 0.0]], device=device)
    report = mxt.diagnose(nn.Sequential(Square()), x)
    assert list(report.modules) == ["0.first", "0.second", "0", "(model)"]
    assert report.modules["0.first"] == ("Identity", 300, 0, 0, 0, {})
    assert report.modules["0.second"] == ("Identity", 90000, 0, 0.25, 0.25, {})
    assert (report.first_nonfinite, report.first_fp16_overflow) == (None, "0.second")
    lines = str(report).splitlines()
    assert lines[2].split() == ["0.second", "9e+04", "0", "25%", "25%", "Identity"]
    assert "fp16 would first overflow in '0.second', which reaches 9e+04." in lines


def test_the_module_that_made_an_infinity_is_named_and_not_the_one_that_got_it():
    x = torch.tensor([300.0, 1.0]).half()
    report = mxt.diagnose(nn.Sequential(nn.ReLU(), Square()), x)
    assert report.first_nonfinite == "1" and "comes from '1', in the input that it gave '1.second'" in str(report)
    assert report.modules["1.second"][1:3] == (1, 0.5)
    assert "comes from '(model)', in its input" in str(mxt.diagnose(Square(), x * 1000))
    assert mxt.diagnose(Square(), mask=-x * 1000, x=x / 2).first_nonfinite is None


def test_a_module_that_runs_twice_shows_its_worse_call():
    shared = nn.Identity()
    report = mxt.diagnose(nn.Sequential(shared, nn.Tanh(), shared), torch.tensor([5.0]))
    assert list(report.modules) == ["0", "1", "(model)"] and report.modules["0"].amax == 5


@pytest.mark.parametrize("recipe", ["blockwise", "current"])
def test_a_layers_error_is_that_of_a_plain_reference(recipe):
    layer, x = nn.Linear(37, 131, bias=False), batch(0)
    exact = x.double() @ layer.weight.double().T
    y = linear.products(recipe, x, layer.weight, torch.zeros(131), torch.ones(19, 131))[0]
    expected = ((y - exact).norm(dim=1) / exact.norm(dim=1)).square().mean().sqrt()
    assert mxt.diagnose(layer, x).modules["(model)"].errors[recipe] == pytest.approx(expected.item(), rel=1e-3)


def test_it_suggests_skipping_a_layer_whose_small_tokens_one_scale_would_flush():
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.LayerNorm(64), nn.Linear(64, 64))
    x = torch.randn(20, 64)
    x[0] *= 1e6
    report = mxt.diagnose(model, x)
    assert (report.skip["current"], report.skip["blockwise"]) == (["0"], [])
    assert "Try convert(model, 'current', skip=['0'])." in str(report)
    mxt.convert(model, "current", skip=report.skip["current"])
    assert [type(model[i]) for i in (0, 2)] == [nn.Linear, mxt.Linear]


def test_the_model_is_left_as_it_was_even_if_it_raises():
    model = nn.Sequential(network("delayed"), nn.BatchNorm1d(37), nn.Dropout().eval(), nn.Dropout())
    model(batch(0)).sum().backward()
    before = copy.deepcopy([model.state_dict(), mxt.scaling_state_dict(model), torch.get_rng_state()])
    mxt.diagnose(model, batch(1))
    with pytest.raises(ValueError, match="pass 37 features"):
        mxt.diagnose(model, torch.ones(2, 3))
    assert_same([model.state_dict(), mxt.scaling_state_dict(model), torch.get_rng_state()], before)
    assert [each.training for each in model] == [True, True, False, True]
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_pytorchs_encoder_with_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    report = mxt.diagnose(model, torch.randn(2, 5, 8), src_key_padding_mask=torch.arange(5).expand(2, 5) > 3)
    assert report.first_nonfinite is None and 0 < report.modules["layers.0.linear1"].errors["blockwise"] < 0.1


@pytest.mark.parametrize(
    ("kind", "name"), [("llama", "model.layers.1.mlp.down_proj"), ("gpt2", "transformer.h.1.mlp.c_proj")]
)
def test_an_overflow_that_was_planted_in_a_language_model_is_found(kind, name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(kind, vocab_size=48, bos_token_id=0, eos_token_id=0, **sizes)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.arange(16)[None]
    clean = mxt.diagnose(model, input_ids=tokens, labels=tokens)
    assert (clean.first_nonfinite, clean.first_fp16_overflow) == (None, None)
    assert 0.02 < clean.modules[name].errors["blockwise"] < 0.06
    with torch.no_grad():
        model.get_submodule(name.replace("down_proj", "up_proj").replace("c_proj", "c_fc")).weight *= 1e3
        model.get_submodule(name).weight *= 2e5
    assert mxt.diagnose(model, tokens).first_fp16_overflow == name
    assert mxt.diagnose(model.half(), tokens).first_nonfinite == name


def test_bad_arguments():
    with pytest.raises(TypeError, match="diagnose: model has type Tensor"):
        mxt.diagnose(batch(0))
    with pytest.raises(ValueError, match="diagnose: the model runs on the meta device"):
        mxt.diagnose(network().to("meta"), batch(0).to("meta"))
