"""Packed layers, beside plain ones that hold the reference's dequantised weights."""

import copy
import gc
import io
import logging
import os
import weakref

import pytest

from support.packed_models import (
    CONFIGS,
    SCHEMES,
    TOKENS,
    layer_matrices,
    logits_of,
    rounded,
    tiny_model,
    transformers,
    twin_of,
    weight_at,
)
from support.torch_tools import DEVICES, NEEDS_CUDA, assert_same, batch, distance, mxt, network, no_waiting, torch

pytestmark = pytest.mark.filterwarnings(r"ignore:::(transformers|accelerate|peft|torch|copyreg)")
nn = torch.nn


def packed_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, mxt.PackedLayer)]


def pair(scheme="nvfp4", block=None):
    """A packed network, and a plain one with the same values."""
    twin = network()
    for layer in twin[::2]:
        layer.weight.data = rounded(layer.weight, scheme, block)
        layer.weight.requires_grad = False
    return mxt.quantize_weights(network(), scheme, block=block), twin


def both_ways(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y.detach(), *torch.autograd.grad(y.float().square().sum(), [x, *trained(model)])


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("scheme", "block"),
    [*((each, None) for each in SCHEMES), ("e4m3", (1, -1)), ("nvfp4", (16, 16)), ("int4", (1, 32))],
    ids=str,
)
def test_layers_give_the_results_and_gradients_of_their_values(scheme, block, device):
    dtype, tolerance = (torch.float32, 1e-6) if device == "cpu" else (torch.bfloat16, 0.02)
    _, twin = pair(scheme, block)
    model = mxt.quantize_weights(network().to(device), scheme, block=block).to(dtype)
    assert_same(model[0].quantized().dequantize().cpu(), twin[0].weight.data)
    x = batch(0).view(1, 19, 37)
    ours = both_ways(model, x.to(device, dtype))
    for actual, expected in zip(ours, both_ways(twin, x), strict=True):
        assert (actual.dtype, actual.shape) == (dtype, expected.shape)
        assert distance(actual, expected) < tolerance
    with torch.inference_mode():
        assert_same(model(x.to(device, dtype)), ours[0])
        assert model(x.to(device, dtype)[:, :0]).shape == (1, 0, 37)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", CONFIGS)
def test_models_follow_their_twins(kind, scheme):
    model = tiny_model(kind)
    twin, names = twin_of(model, scheme), layer_matrices(model)
    assert mxt.quantize_weights(model, scheme) is model
    assert set(packed_names(model)) == {name.rpartition(".")[0] for name in names}
    assert_same([weight_at(model, name).clone() for name in names], [weight_at(twin, name).data for name in names])
    gradients = []
    for each in (model, twin):
        each(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(each.get_input_embeddings().weight.grad)
    assert distance(*gradients) < 1e-5
    assert distance(logits_of(model), logits_of(twin)) < 1e-5
    assert_same(*(each.generate(TOKENS, max_new_tokens=3, do_sample=False) for each in (model, twin)))


def test_a_converted_and_fused_model_packs_like_a_plain_one():
    models = [mxt.convert(tiny_model("llama", torch.bfloat16)), tiny_model("llama", torch.bfloat16)]
    for model in models:
        mxt.quantize_weights(model, "int4")(TOKENS, labels=TOKENS).loss.backward()
    assert_same(*([logits_of(model), model.get_input_embeddings().weight.grad] for model in models))


def test_the_wide_weights_are_freed_and_backward_saves_none():
    model = network(dtype=torch.bfloat16)
    weights = [weakref.ref(layer.weight) for layer in model[::2]]
    mxt.quantize_weights(model, "nvfp4")
    gc.collect()
    assert [each() for each in weights] == [None, None]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        model(batch(0, torch.bfloat16).requires_grad_())
    assert [tuple(each.shape) for each in saved if each.is_floating_point()] == [(19, 131)]  # GELU's input.
    held = {each.data_ptr() for each in model.parameters()}
    assert all(each.data_ptr() in held for each in saved if not each.is_floating_point())


def test_heads_routers_adapters_and_tied_weights_are_left(caplog):
    names = ["up", "lm_head", "classifier", "router", "lora_A", "skipped", "tied", "tied_too", "last"]
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names})
    model["moe"], model["swiglu"] = (nn.ModuleDict({"gate": nn.Linear(8, width)}) for width in (4, 512))
    model["tied_too"].weight = model["tied"].weight
    with caplog.at_level(logging.INFO, "mixprec.torch"):
        mxt.quantize_weights(model, skip=["skipped"])
    assert packed_names(model) == ["up", "last", "swiglu.gate"]
    assert "left 'moe.gate': it is a router" in caplog.messages

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model.get_output_embeddings = lambda: model[0]
    assert packed_names(mxt.quantize_weights(model)) == ["1"]


def test_what_cannot_be_packed_is_warned_of():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    for layer, reason in [(Scaled(8, 8), "may compute something else"), (nn.Linear(8, 8, device="meta"), "no values")]:
        with pytest.warns(UserWarning, match=f"quantize_weights: 50% of the weights.*{reason}"):
            assert packed_names(mxt.quantize_weights(nn.Sequential(layer, nn.Linear(8, 8)))) == ["1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fmt": "int3"}, "fmt"),
        ({"fmt": "bf16"}, "fmt"),
        ({"fmt": "mxfp4", "block": (1, 64)}, "block"),
        ({"block": 128}, "block"),
        ({"skip": ["nothing"]}, "matches no module"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = network()
    with pytest.raises((TypeError, ValueError), match=f"quantize_weights: .*{message}"):
        mxt.quantize_weights(model, **arguments)
    assert_same(model.state_dict(), network().state_dict())


def test_formats_mix_but_no_weight_is_rounded_twice():
    model = mxt.quantize_weights(network(), "int8", skip=["2"])
    with pytest.raises(ValueError, match="'0' is already packed as int8"):
        mxt.quantize_weights(model, "int4")
    mxt.quantize_weights(model, "int4", skip=["0"])
    assert [layer.quantized().scheme for layer in model[::2]] == ["int8", "int4"]
    assert_same(mxt.quantize_weights(network("blockwise"), "nvfp4")(batch(0)), pair()[0](batch(0)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_wrong_input_is_named(mode):
    layer = pair()[0][0]
    for x, message in [
        (batch(0)[:, 1:], "pass 37 features last"),
        (batch(0).double(), "input has dtype torch.float64"),
    ]:
        with mode(), pytest.raises((TypeError, ValueError), match=f"PackedLinear: .*{message}"):
            layer(x)


def test_the_weight_reads_as_its_values_and_refuses_writes():
    model, twin = pair()
    weight, values = model.get_parameter("0.weight"), twin[0].weight.data
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((131, 37), torch.float32, False)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            for use in (
                lambda w: w.T,
                lambda w: w[16:40],
                lambda w: w[:, 3],
                lambda w: w.half(),
                lambda w: w.chunk(2)[1],
            ):
                assert_same(use(weight).clone(), use(values))
            assert distance(nn.functional.linear(batch(0), weight), batch(0) @ values.T) < 1e-6
    for write in (
        lambda: weight.zero_(),
        lambda: weight.data[0].add_(1),
        lambda: weight.view(-1).mul_(2),
        lambda: torch.add(values, values, out=weight),
        lambda: weight.requires_grad_(),
        lambda: setattr(weight, "data", values),
        lambda: setattr(model[0], "weight", nn.Parameter(values)),
    ):
        with pytest.raises(RuntimeError, match="a packed weight is frozen"):
            write()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_casts_and_copies_keep_the_codes(scheme):
    model, twin = pair(scheme)
    expected, file = model(batch(0)), io.BytesIO()
    torch.save(model, file)
    assert b"mixprec.torch._" not in file.getvalue()
    other = mxt.quantize_weights(network(seed=1), scheme)
    other.load_state_dict(model.state_dict())
    for each in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False), other):
        assert_same(each(batch(0)), expected)
    assert model.half().type(torch.bfloat16)[0].weight.dtype == torch.bfloat16
    assert_same(model.float()[0].weight.clone(), twin[0].weight.data)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(batch(0)).dtype == torch.bfloat16


def test_a_state_in_another_packing_is_not_taken():
    model = pair("mxfp4")[0]
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="load it before quantize_weights"):
        model.load_state_dict(network().state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="the format and block that it had"):
        model.load_state_dict(pair("int4", (1, 32))[0].state_dict(), strict=False)
    assert_same(model.state_dict(), before)


def test_compiled_and_exported_models_give_the_same_bits():
    model = pair()[0]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (19, 5):
        assert_same(both_ways(compiled, batch(0, rows=rows)), both_ways(model, batch(0, rows=rows)))
    assert_same(torch.export.export(model, (batch(0),)).module()(batch(1)), model(batch(1)))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_experts_compile_as_one_graph(backend):
    model = mxt.quantize_weights(tiny_model("mixtral"), "int4")
    expected = logits_of(model)
    model.model.layers[0].mlp.compile(backend=backend, fullgraph=True)
    assert distance(logits_of(model), expected) < 1e-6


def test_an_encoder_calls_its_packed_layers():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    twin, x = copy.deepcopy(layer), torch.randn(2, 5, 32)
    for each in (twin.linear1, twin.linear2):
        each.weight.data = rounded(each.weight, "int4")
    mxt.quantize_weights(layer, "int4", skip=["self_attn"])
    with torch.no_grad():
        assert distance(layer(x), twin(x)) < 1e-6


def test_a_forked_child_multiplies_without_pytorchs_threads():
    layer, x = mxt.quantize_weights(nn.Linear(512, 1024, bias=False)), torch.ones(1, 512)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = layer(x).tolist()
        if not (child := os.fork()):
            os._exit(layer(x).tolist() != expected)
    finally:
        torch.set_num_threads(threads)
    assert os.waitpid(child, 0)[1] == 0
    assert distance(torch.tensor(expected), x @ layer.weight.T) < 1e-6


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("adapters_first", [False, True])
def test_lora_trains_as_on_the_twin(kind, adapters_first, tmp_path):
    peft = pytest.importorskip("peft")
    config = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "fan_in_fan_out": kind == "gpt2"}

    def adapted(base):
        torch.manual_seed(1)
        return peft.get_peft_model(base, peft.LoraConfig(**config))

    def losses(model):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, learning_rate=0.02, logging_steps=1, gradient_checkpointing=True, use_cpu=True
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in TOKENS])
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:3]]

    base = tiny_model(kind)
    expected = losses(adapted(twin_of(base, "nvfp4")))
    if adapters_first:
        model = mxt.quantize_weights(adapted(base), "nvfp4")
    else:
        model = adapted(mxt.quantize_weights(base, "nvfp4"))
    assert losses(model) == pytest.approx(expected, rel=1e-3)
    assert expected[-1] < 0.9 * expected[0]
    reloaded = peft.PeftModel.from_pretrained(
        mxt.quantize_weights(tiny_model(kind), "nvfp4"), tmp_path / "checkpoint-3"
    )
    assert_same(logits_of(reloaded), logits_of(model.eval()))
    with pytest.raises(RuntimeError, match="To merge an adapter"):
        model.merge_and_unload()


@pytest.mark.parametrize("scheme", [pytest.param(each, marks=NEEDS_CUDA) for each in ("e4m3", "nvfp4")])
def test_float32_activations_keep_their_accuracy_on_a_gpu(scheme):
    packed, twin = pair(scheme)
    x = batch(5)
    results, expected = both_ways(packed.cuda(), x.cuda()), both_ways(twin.double(), x.double())
    for result, exact in zip(results, expected, strict=True):
        assert result.dtype == torch.float32
        assert distance(result, exact) < 2e-6


class Decoder:
    """Greedy steps on a static cache, whose token and position stay on the device."""

    def __init__(self, model):
        self.model, self.cache = model, transformers.StaticCache(model.config, 8)
        self.token, self.position = (torch.tensor([[value]], device="cuda") for value in (5, 0))
        self.slots = torch.arange(8, device="cuda").view(1, 1, 1, 8)

    @torch.no_grad()
    def step(self):
        mask = self.slots <= self.position
        self.logits = self.model(self.token, mask, self.position, self.cache, use_cache=True).logits
        self.token.copy_(self.logits.argmax(-1))
        self.position.add_(1)

    def results(self, step):
        return [(step(), self.token.item(), self.logits.clone())[1:] for _ in range(4)]


@pytest.mark.parametrize(
    ("kind", "scheme"), [pytest.param(*each, marks=NEEDS_CUDA) for each in [("llama", "e4m3"), ("mixtral", "nvfp4")]]
)
def test_a_decoding_step_never_waits_and_a_graph_gives_the_same_tokens(kind, scheme):
    model = mxt.quantize_weights(tiny_model(kind, torch.bfloat16, tie_word_embeddings=False).cuda(), scheme)
    eager, captured = Decoder(model), Decoder(model)
    eager.step(), captured.step()

    def without_waiting():
        with no_waiting():
            eager.step()

    expected = eager.results(without_waiting)
    gc.collect()  # Freeing an earlier test's GPU memory would spoil the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    assert_same(captured.results(graph.replay), expected)
    assert not torch.equal(expected[0][1], expected[-1][1])
