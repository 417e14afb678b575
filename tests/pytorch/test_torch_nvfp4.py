"""What the recipe "nvfp4" has of its own: the Hadamard transform, and stochastic gradients from a layer's generator."""

import copy

import pytest

import mixprec as mxp
from mixprec import _native
from support.torch_tools import DEVICES, assert_same, batch, distance, linear, mxt, network, results, torch

from torch.utils.flop_counter import FlopCounterMode  # isort: skip


def transform(x):
    return _native.hadamard_transpose("Linear", x)


def seeds(model):
    return [state["seed"] for state in mxt.scaling_state_dict(model).values()]


@pytest.mark.parametrize("device", DEVICES)
def test_the_transform_of_ones_is_transformer_engines(device):
    expected = [-1, 0, 1, 0, 1, 0, -1, 0, 1, 2, 1, 0, 1, 0, 1, -2]
    assert transform(torch.ones(16, 1, device=device)).tolist() == [expected]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (16, 8), (37, 67), (277, 260)], ids=str)
def test_the_transform_equals_a_product_with_its_matrix(shape, dtype, device):
    """Sums of whole numbers are exact in any order, and most of these need rounding to bf16."""
    x = torch.randint(-250, 250, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = linear.transformed(x.T) if x.numel() else torch.empty(shape[1], 16 * bool(shape[0])).bfloat16()
    misaligned = torch.cat([x.new_zeros(1), x.flatten()]).to(device)[1:].view(shape)
    for view in (x.to(device), misaligned, x.T.contiguous().to(device).T):
        assert_same(transform(view).cpu(), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_the_transform_keeps_what_is_not_finite_and_outgrows_fp16(device):
    x = torch.full((32, 3), 60000.0, dtype=torch.float16)
    x[3, 0], x[20, 1] = torch.nan, torch.inf
    finite = transform(x.to(device)).isfinite().view(3, 2, 16).sum(2)
    assert finite.tolist() == [[0, 16], [16, 0], [16, 16]]


def test_gradients_are_right_on_average():
    """Nearest rounding would keep the error of one pass. Only the clipping by a scale that was rounded down stays."""
    torch.manual_seed(0)
    layer = mxt.Linear(32, 48, bias=False, recipe="nvfp4")
    x, dy = torch.randn(40, 32, requires_grad=True), torch.randn(40, 48)
    passes = [torch.autograd.grad(layer(x), (x, layer.weight), dy) for _ in range(200)]
    inputs = linear.through_nvfp4(linear.transformed(x.T))
    expected = dy.double() @ linear.through_nvfp4(layer.weight, (16, 16)), linear.transformed(dy.T).double() @ inputs.T
    for gradients, wanted in zip(zip(*passes, strict=True), expected, strict=True):
        assert distance(torch.stack(gradients).mean(0), wanted) < 0.02 < 0.1 < distance(gradients[0], wanted)


def test_each_layer_has_its_own_stream_and_leaves_all_others_alone():
    def built(recipe, seed=0, device="cpu"):
        torch.manual_seed(seed)
        return torch.nn.Sequential(*(mxt.Linear(37, 37, recipe=recipe, device=device) for _ in range(2)))

    assert seeds(built("nvfp4")) == seeds(built("nvfp4"))
    assert len({*seeds(built("nvfp4")), *seeds(built("nvfp4", 1))}) == 4
    assert len({*seeds(built("nvfp4", device="meta"))}) == 2
    assert_same(built("nvfp4").state_dict(), built("bf16").state_dict())

    model, other = network(), network("nvfp4", seed=1)
    before = torch.get_rng_state(), mxp.default_generator().state_dict()
    results(mxt.convert(model, "nvfp4"), batch(0))
    assert_same((torch.get_rng_state(), mxp.default_generator().state_dict()), before)
    assert seeds(model) == seeds(other)
    assert len({*seeds(model)}) == 2


def test_flops_count_codes_and_not_bytes():
    with FlopCounterMode(display=False) as counter:
        results(mxt.Linear(20, 30, recipe="nvfp4"), torch.ones(32, 20))
    assert counter.get_total_flops() == 3 * 2 * 32 * 20 * 30


def test_only_a_backward_pass_draws():
    model = network("nvfp4")
    twin = copy.deepcopy(model)
    model(batch(1))
    first = results(model, batch(0))
    assert_same(first, results(twin.eval(), batch(0)))
    second = results(mxt.convert(model, "nvfp4"), batch(0))
    assert_same(second[0], first[0])
    assert not any(map(torch.equal, second[1:3], first[1:3]))
    assert mxt.scaling_state_dict(mxt.convert(model, "mxfp8")) == {}


@pytest.mark.parametrize("way", ["mixprec.save", "ScalingState"])
def test_a_saved_generator_goes_on_where_it_was(way, tmp_path):
    model, resumed = network("nvfp4"), network("nvfp4")
    results(model, batch(0))
    if way == "ScalingState":
        mxt.ScalingState(resumed).load_state_dict(mxt.ScalingState(model).state_dict())
    else:
        mxp.save(tmp_path / "state.safetensors", mxt.scaling_state_dict(model))
        mxt.load_scaling_state_dict(resumed, mxp.load(tmp_path / "state.safetensors"))
    assert_same(results(resumed, batch(1)), results(model, batch(1)))


def test_bad_states_and_gpus_are_refused():
    model = network("nvfp4")
    before = mxt.scaling_state_dict(model)
    later = {name: state | {"call": 5} for name, state in before.items()}
    for state, message in [
        (later | {"2.generator": before["2.generator"] | {"call": -1}}, "call is -1"),
        (mxt.scaling_state_dict(network("delayed")), "only one of state and model has"),
    ]:
        with pytest.raises(ValueError, match=message):
            mxt.load_scaling_state_dict(model, state)
    assert mxt.scaling_state_dict(model) == before
    for recipe in ("mxfp8", "nvfp4"):
        with pytest.raises(ValueError, match="'v100', which has no bf16"):
            mxt.Linear(2, 2, recipe=recipe, emulate="v100")
