import copy
import logging
import warnings

import pytest

from mixprec._core import device as _device
from support.torch_tools import DEVICES, NEEDS_CUDA, assert_same, batch, mxt, network, torch

nn = torch.nn


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, mxt.Linear)]


def language_model(kind, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, vocab_size=48, bos_token_id=0, eos_token_id=0, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "mixprec.torch")
    return caplog


def test_convert_keeps_the_model_as_it_is(caplog):
    calls = []
    shared = nn.Linear(8, 8)
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(9, 8),
            "twice": nn.Sequential(shared, shared),
            "head": nn.Linear(8, 9, bias=False),
            "attention": nn.MultiheadAttention(8, 2),
            "router": nn.Sequential(nn.Linear(8, 2)),
            "exact": nn.Linear(2, 2).double(),
        }
    )
    model.head.weight = model.embed.weight
    shared.register_forward_hook(lambda *_: calls.append(1))
    plain, parameters = copy.deepcopy(model), list(model.parameters())
    with caplog.at_level(logging.INFO, "mixprec.torch"), pytest.warns(UserWarning, match="80% of the weights"):
        assert mxt.convert(model, "Delayed", skip="rout*") is model

    assert [name for name, module in model.named_modules() if isinstance(module, mxt.Linear)] == ["twice.0"]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model.head.weight is model.embed.weight
    model.twice(torch.ones(8))
    assert len(calls) == 2
    assert_same(model.state_dict(), plain.state_dict())
    assert caplog.messages == [
        "converted 1 of 6 weight matrices to delayed: ['twice.0']",
        "left 'head': it is the output head",
        "left 'attention.in_proj_weight': it belongs to a MultiheadAttention, which is not a torch.nn.Linear",
        "left 'attention.out_proj': MultiheadAttention reads its weight without calling it",
        "left 'router.0': skip names it",
        "left 'exact': its weight is torch.float64",
    ]
    assert repr(mxt.convert(shared, emulate="h100")).endswith("bias=True, recipe='blockwise', emulate='h100')")
    mxt.convert(model.head, "delayed")
    assert list(mxt.scaling_state_dict(model)) == ["head.input", "head.gradient"]


def test_the_warning_names_the_classes_that_were_left_and_the_callers_line():
    model = nn.Sequential(nn.Linear(10, 10), nn.Conv1d(10, 10, 3))
    with pytest.warns(UserWarning, match=r"75% of the weights .* in Conv1d \(75%\)") as heard:
        mxt.convert(model)
    assert [each.filename for each in heard] == [__file__]
    mxt.convert(model, skip=["1"])  # Any warning would be an error.


@pytest.mark.parametrize(("width", "warns"), [(10, False), (11, True)])
def test_the_warning_starts_past_a_tenth(width, warns):
    model = nn.Sequential(nn.Embedding(999, 10), nn.LayerNorm((99, 10)), nn.Linear(10, 90), nn.Conv1d(10, width, 1))
    model.pos_embed = nn.Parameter(torch.zeros(1, 99, 10))
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        mxt.convert(model)
    assert len(heard) == warns


class Packed(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("weight", lambda weight: weight.to_sparse(), "its weight is sparse"),
        ("weight", lambda weight: weight.as_subclass(Packed), "its weight is a Packed, which has operators of its own"),
        ("weight", lambda weight: weight.flatten(), "its weight has shape (6,)"),
        ("weight", lambda weight: None, "it has no weight"),
        ("bias", lambda bias: bias.double(), "its bias is torch.float64"),
        ("bias", lambda bias: bias[:1], "its bias has shape (1,)"),
    ],
)
def test_a_layer_that_cannot_run_is_left_with_the_reason(log, name, change, reason):
    model = nn.Sequential(nn.Linear(30, 30), nn.Linear(3, 2))
    changed = change(getattr(model[1], name).detach())
    setattr(model[1], name, None if changed is None else nn.Parameter(changed))
    assert converted(mxt.convert(model)) == ["0"]
    assert log.messages[1:] == [f"left '1': {reason}"]


def test_subclasses_and_replaced_forwards_are_left_and_counted_once(log):
    model = nn.Sequential(nn.Linear(30, 30), nn.Linear(3, 2), nn.Linear(3, 2), nn.LazyLinear(2), nn.LazyConv1d(2, 2))
    model[1].forward = torch.relu
    nn.utils.parametrizations.weight_norm(model[2])
    assert converted(mxt.convert(model)) == ["0"]
    assert log.messages[1:] == [
        "left '1': its forward has been replaced",
        "left '2': it is a ParametrizedLinear, which may compute something else",
        "left '3': it is a LazyLinear, which may compute something else",
    ]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_CUDA)])
def test_a_layer_on_a_gpu_with_no_kernels_is_left(monkeypatch, device):
    model = network().to(device)
    monkeypatch.setattr(_device, "why_unusable", lambda _: "it is too old")
    with pytest.warns(UserWarning, match="100% of the weights .* it is too old"):
        assert converted(mxt.convert(model)) == []


def test_the_patterns_of_the_command_work():
    model = language_model("llama", **SMALL, num_hidden_layers=11, intermediate_size=32)
    layers = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)} - {"lm_head"}
    for pattern, is_left in [
        ("down_proj", lambda name: name.endswith(".down_proj")),
        ("mlp.down_proj.weight", lambda name: name.endswith(".down_proj")),
        ("layers.1", lambda name: name.startswith("model.layers.1.")),
        ("[kv]_proj", lambda name: name.endswith(("k_proj", "v_proj"))),
        ("embed_tokens", lambda name: False),
    ]:
        assert layers - set(converted(mxt.convert(copy.deepcopy(model), skip=[pattern]))) == {*filter(is_left, layers)}
    with pytest.raises(ValueError, match="skip holds 'proj', which matches no module or weight"):
        mxt.convert(model, skip=["proj"])


def test_the_head_and_the_adapters_of_a_peft_model_are_left(log):
    peft = pytest.importorskip("peft")
    model = language_model("llama", **SMALL, num_hidden_layers=1, intermediate_size=32)
    model = mxt.convert(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))
    adapters = [f"base_model.model.model.layers.0.self_attn.q_proj.lora_{side}.default" for side in "AB"]
    left = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    assert left == [*adapters, "base_model.model.lm_head"]
    reasons = "an adapter", "an adapter", "the output head"
    assert log.messages[1:4] == [f"left {name!r}: it is {reason}" for name, reason in zip(left, reasons, strict=True)]


def test_a_last_layer_is_no_head_but_what_the_model_calls_one_is():
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("decoder", "router", "gate_proj", "last")})
    model.get_output_embeddings = lambda: model.decoder
    assert converted(mxt.convert(model)) == ["gate_proj", "last"]


def test_a_scaling_state_that_names_the_head_loads():
    def made():
        return mxt.convert(nn.ModuleDict({"body": nn.Linear(4, 4), "lm_head": nn.Linear(4, 4)}), "delayed")

    older, model = made(), made()
    mxt.convert(older.lm_head, "delayed")
    for _ in range(3):
        older.lm_head(older.body(torch.randn(2, 4))).sum().backward()
    state = mxt.scaling_state_dict(older)
    mxt.load_scaling_state_dict(model, {**state, "lm_head.weight": state["lm_head.input"]})
    assert_same(mxt.scaling_state_dict(model), {name: each for name, each in state.items() if "body" in name})
    with pytest.raises(ValueError, match=r"only one of state and model has \['other.input'\]"):
        mxt.load_scaling_state_dict(model, {**state, "other.input": state["body.input"]})


def test_a_whole_name_leaves_only_its_module():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    assert converted(mxt.convert(model, skip=["0"])) == ["1.0"]


@pytest.mark.parametrize("history", ["hooked", "unhooked", "converted, then hooked", "offloaded"])
def test_accelerates_hooks_call_the_converted_layer(history):
    accelerate = pytest.importorskip("accelerate")
    model = network("bf16" if history.startswith("converted") else None)
    if history == "offloaded":
        accelerate.cpu_offload(model, "cpu")
    else:
        for layer in model:
            accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.AlignDevicesHook("cpu"))
    if history == "unhooked":
        accelerate.hooks.remove_hook_from_submodules(model)
    expected = network("blockwise")(batch(0))
    assert_same(mxt.convert(model, "blockwise")(batch(0)), expected)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_same(model(batch(0)), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("padded", [False, True])
def test_pytorchs_encoder_calls_its_converted_layers_in_inference(padded, device):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval().to(device)
    mxt.convert(model, skip=["self_attn"])
    x, padding = (
        torch.randn(2, 5, 8, device=device),
        torch.arange(5, device=device).expand(2, 5) > 3 if padded else None,
    )
    layer = model.layers[0]
    with torch.no_grad():
        hidden = layer.norm1(x + layer.self_attn(x, x, x, key_padding_mask=padding, need_weights=False)[0])
        expected = layer.norm2(hidden + layer.linear2(layer.linear1(hidden).relu()))
        torch.testing.assert_close(model(x, src_key_padding_mask=padding), expected, rtol=0, atol=1e-4)


def test_sharded_weights_are_converted(log, tmp_path):
    from torch.distributed import fsdp
    from torch.distributed.tensor import parallel

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        sharded = mxt.convert(fsdp.fully_shard(network(), mesh=mesh))
        assert_same(sharded(batch(0)), network("blockwise")(batch(0)))
        split = parallel.parallelize_module(network(), mesh, {"0": parallel.ColwiseParallel()})
        assert converted(mxt.convert(split)) == ["0", "2"]
        assert_same(split(batch(0)), sharded(batch(0)))
    finally:
        torch.distributed.destroy_process_group()
