"""transformers' Conv1D is a linear layer whose weight is stored transposed."""

import copy
import logging
import pickle

import pytest

from support.torch_tools import ALL_RECIPES, DEVICES, assert_same, batch, distance, mxt, results, torch

transformers = pytest.importorskip("transformers")
nn = torch.nn


def twins(recipe, dtype=torch.float32, **options):
    """A Conv1D and the Linear that computes the same, under one name so that they draw the same noise."""
    torch.manual_seed(0)
    linear, conv = nn.Linear(37, 150), transformers.Conv1D(150, 37)
    conv.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    return (mxt.convert(nn.Sequential(layer.to(dtype)), recipe, **options) for layer in (conv, linear))


def turned(values):
    y, dx, dw, dbias = values
    return [y, dx, dw.T, dbias]


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(vocab_size=48, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_it_gives_a_linear_layers_bits(recipe, device):
    options = {"emulate": "h100"} if device == "cpu" else {}
    conv, linear = (model.to(device) for model in twins(recipe, torch.bfloat16, **options))
    x = batch(0, torch.bfloat16, 38).view(2, 19, 37).to(device)
    assert_same(turned(results(conv, x)), results(linear, x))
    for model in (conv, linear):  # The GEMM now adds to the gradient.
        model(x).float().sum().backward()
    assert conv[0].weight.grad.is_contiguous()
    assert_same(conv[0].weight.grad.T, linear[0].weight.grad)
    with torch.no_grad(), mxt.cached_weights():
        assert_same([conv(x), conv(x)], [linear(x)] * 2)


def test_a_16_bit_weight_may_ask_for_a_float32_gradient():
    conv, linear = twins("blockwise", torch.bfloat16, emulate="h100")
    conv[0].weight.grad_dtype = linear[0].weight.grad_dtype = torch.float32
    assert_same(turned(results(conv, batch(0, torch.bfloat16))), results(linear, batch(0, torch.bfloat16)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_compiles_exports_pickles_and_packs():
    conv, linear = twins("blockwise")
    expected = copy.deepcopy(results(conv, batch(0)))
    assert_same(results(conv, batch(0), torch.compile(conv, backend="aot_eager", fullgraph=True)), expected)
    assert distance(torch.export.export(conv, (batch(0),)).module()(batch(0)), expected[0]) < 1e-6
    assert_same(results(pickle.loads(pickle.dumps(conv)), batch(0)), expected)
    assert repr(conv[0]) == "Conv1D(nf=150, nx=37, recipe='blockwise')"
    with pytest.raises(ValueError, match="pass 37 features"):
        conv(torch.ones(2, 150))
    assert_same(*(mxt.quantize_weights(model, "int8")(batch(0)) for model in (conv, linear)))


def test_under_fsdp(tmp_path):
    from torch.distributed import fsdp

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        conv, linear = twins("blockwise", emulate="h100")
        fsdp.fully_shard(conv, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        y, dx, *gradients = results(conv, batch(0)[None])
        assert_same(turned([y, dx, *(each.full_tensor() for each in gradients)]), results(linear, batch(0)[None]))
    finally:
        torch.distributed.destroy_process_group()


def test_gpt2_is_converted_and_learns_like_its_bf16_twin(caplog, tmp_path):
    pytest.importorskip("accelerate")
    caplog.set_level(logging.INFO, "mixprec.torch")
    model = mxt.convert(gpt2())
    assert caplog.messages[0].startswith("converted 8 of 9 weight matrices")
    assert caplog.messages[1:] == ["left 'lm_head': it is the output head"]
    rows, losses = [{"input_ids": list(range(i, i + 16)), "labels": list(range(i, i + 16))} for i in range(8)], []
    for each in (model, gpt2()):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=20, learning_rate=0.005, bf16=True, use_cpu=True, save_strategy="no", disable_tqdm=True
        )
        trainer = transformers.Trainer(each, arguments, train_dataset=rows)
        trainer.train()
        losses.append(trainer.evaluate(rows)["eval_loss"])
    assert losses[1] < 2.5 and losses[0] == pytest.approx(losses[1], rel=0.03)


def test_lora_sees_the_layout_of_a_converted_layer():
    peft = pytest.importorskip("peft")
    config, tokens = peft.LoraConfig(fan_in_fan_out=True, init_lora_weights=False), torch.arange(16)[None]
    model = peft.get_peft_model(mxt.convert(gpt2(), "bf16"), config).eval()
    assert distance(model(tokens).logits, copy.deepcopy(model).merge_and_unload()(tokens).logits) < 0.02


def test_a_scaling_state_from_when_only_the_head_was_converted_loads():
    older, model = gpt2(), mxt.convert(gpt2(), "delayed")
    mxt.convert(older.lm_head, "delayed")
    mxt.load_scaling_state_dict(model, mxt.scaling_state_dict(older))
    state = mxt.scaling_state_dict(model)
    assert len(state) == 16
    del state["transformer.h.0.mlp.c_fc.input"]
    with pytest.raises(ValueError, match=r"only one of state and model has \['transformer.h.0.mlp.c_fc.input'\]"):
        mxt.load_scaling_state_dict(model, state)
