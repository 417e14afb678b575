"""Has ModelOpt export a tiny Llama in each format, as FOLDER/NAME, with its own values in FOLDER/NAME.safetensors.

It is a program, since importing ModelOpt changes transformers for the rest of the process.
"""

import copy
import sys
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import qtensor
from safetensors.torch import load_file, save_file


def values_of(codes, scale, tensor_scale, shape):
    options = {"scale": scale, "block_sizes": {-1: shape[1] // scale.shape[-1]} if scale.ndim == 2 else None}
    if tensor_scale is not None:
        kind, options = qtensor.NVFP4QTensor, {**options, "double_scale": tensor_scale}
    elif scale.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if codes.dtype == torch.uint8 else qtensor.MXFP8QTensor
    else:
        kind = qtensor.INT8QTensor if codes.dtype == torch.int8 else qtensor.FP8QTensor
        options["scale"] = scale.reshape(scale.shape[::2] if scale.ndim == 4 else (-1, 1))
        options["block_sizes"] = {-1: 128, -2: 128} if scale.ndim == 4 else None
    return kind(shape, torch.float32, codes).dequantize(torch.float32, **options).reshape(shape).bfloat16()


def export(name, folder):
    if name == "MIXED":
        config = copy.deepcopy(mtq.NVFP4_MLP_ONLY_CFG)
        config["quant_cfg"] += [{"quantizer_name": "*self_attn*weight_quantizer", "cfg": {"num_bits": (4, 3)}}]
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    else:
        config = getattr(mtq, f"{name}_CFG")
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": 128}
    settings = transformers.LlamaConfig(**sizes, num_attention_heads=2, architectures=["LlamaForCausalLM"])
    model = transformers.LlamaForCausalLM(settings).bfloat16()
    plain = copy.deepcopy(model.state_dict())
    mtq.quantize(model, config, lambda model: model(torch.arange(8)[None]))
    export_hf_checkpoint(model, export_dir=folder / name)
    stored = load_file(folder / name / "model.safetensors")
    for key, weight in plain.items():
        if f"{key}_scale" in stored:
            plain[key] = values_of(stored[key], stored[f"{key}_scale"], stored.get(f"{key}_scale_2"), weight.shape)
    save_file(plain, folder / f"{name}.safetensors")


if __name__ == "__main__":
    for each in sys.argv[2:]:
        export(each, Path(sys.argv[1]))
