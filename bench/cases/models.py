"""Whole transformers models with packed weights, on the CPU. Their weights are random, so nothing is downloaded."""

import copy
import json
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ..harness import TORCH, TORCH_BF16, Backend, Candidate, Case, Entry, baseline_module
from ..harness.accuracy import require_close
from ..harness.cpu_memory import peak_mib

FORMATS = {"e4m3": "generate, 8 bits", "int8": "generate, 8 bits"} | dict.fromkeys(
    ("mxfp8", "nvfp4", "mxfp4", "int4"), "generate, others"
)
TOKENS, SHARDS = 32, 17
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_TINY = (64, 64, 128, 1, 2)
_SMOLLM2 = (49152, 576, 1536, 30, 9)
# In fp8, each of these layers takes 124 MiB.
_LARGE_LAYER = {"llama": (1024, 2048, 18432, 1, 16), "mixtral": (1024, 2048, 2304, 1, 16)}
# It prints the KiB that loading adds to a new process. The harness's own process never hands freed memory back.
_LOAD = """
import re, sys, transformers, mixprec.torch
def kib(key): return int(re.findall(key + r":\\s*(\\d+)", open("/proc/self/status").read())[0])
transformers.LlamaForCausalLM, transformers.MixtralForCausalLM  # Each is imported when it is first named.
before = kib("VmRSS")
mixprec.torch.from_pretrained(sys.argv[1])
print(kib("VmHWM") - before)
"""


def _random_model(kind: str, sizes: tuple[int, ...], **settings: Any) -> Any:
    transformers = baseline_module("transformers")
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=True)), **settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()


def _generation(backend: Backend, fmt: str) -> Case:
    """The plain models get the packed one's values, so the logits of the first token check all three."""
    torch, mxt = baseline_module("torch"), baseline_module("mixprec.torch")
    sizes, heads = (_TINY, 1) if backend.tiny else (_SMOLLM2, 3)
    narrow = _random_model("llama", sizes, num_key_value_heads=heads, tie_word_embeddings=True)
    packed, wide = mxt.quantize_weights(copy.deepcopy(narrow), fmt), narrow.float()
    for name, layer in packed.named_modules():
        if isinstance(layer, mxt.PackedLayer):
            wide.get_submodule(name).weight.data = layer.weight.dequantize()
    prompt, count = torch.arange(3, 19)[None], 2 if backend.tiny else TOKENS
    expected = wide(prompt).logits[:, -1].detach().numpy()

    def candidate(model: Any) -> Candidate:
        def run() -> Any:
            options = {"min_new_tokens": count, "max_new_tokens": count, "output_logits": True, "pad_token_id": 0}
            return model.generate(prompt, do_sample=False, return_dict_in_generate=True, **options).logits[0].numpy()

        return Candidate([run], lambda logits: require_close(logits, expected, 0.05))

    return Case(
        candidate(packed),
        {TORCH: lambda: candidate(wide), TORCH_BF16: lambda: candidate(copy.deepcopy(wide).bfloat16())},
    )


def _repeat_layer(folder: Path, count: int) -> None:
    """Turn a saved model of one layer into one with `count` of them, and a shard for each."""
    files = baseline_module("safetensors.torch")
    single = folder / "model.safetensors"
    homes: dict[str, str] = {}
    tensors = files.load_file(single)
    for layer in range(count):
        file = f"model-{layer + 1:05}-of-{count:05}.safetensors"
        names = [name for name in tensors if layer == 0 or "layers.0." in name]
        shard = {name.replace("layers.0.", f"layers.{layer}."): tensors[name] for name in names}
        files.save_file(shard, folder / file)
        homes |= dict.fromkeys(shard, file)
    single.unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": count}))


def _loading(backend: Backend, kind: str) -> Case:
    """The memory is the peak beyond the size of the files, which is that of the packed model."""
    mxt, folder = baseline_module("mixprec.torch"), Path(tempfile.mkdtemp())

    def last_weight(model: Any) -> Any:
        return model.model.layers[-1].self_attn.o_proj.weight[:64].dequantize().numpy()

    def run() -> Any:
        return last_weight(mxt.from_pretrained(folder))

    weakref.finalize(run, shutil.rmtree, folder)
    sizes = _TINY if backend.tiny else _LARGE_LAYER[kind]
    model = mxt.quantize_weights(_random_model(kind, sizes, num_key_value_heads=sizes[-1]))
    model.save_pretrained(folder)
    _repeat_layer(folder, 2 if backend.tiny else SHARDS)
    expected, nbytes = last_weight(model), sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    ours = Candidate([run], lambda weight: require_close(weight, expected, 0))

    def extra_mib(_: Any) -> float:
        kib = subprocess.run([sys.executable, "-c", _LOAD, folder], capture_output=True, check=True).stdout
        return int(kib) / 2**10 - nbytes / 2**20

    return Case(ours, nbytes=nbytes, weigh=peak_mib if backend.tiny else extra_mib)


def entries(backend: Backend) -> Iterator[Entry]:
    for fmt, tag in FORMATS.items():
        yield Entry(f"generate from {fmt} weights", partial(_generation, backend, fmt), (tag,))
    for kind in _LARGE_LAYER:
        yield Entry(f"from_pretrained, {kind}", partial(_loading, backend, kind), ("from_pretrained",))
