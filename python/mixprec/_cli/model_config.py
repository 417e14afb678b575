"""The quantization_config that tells transformers which weights are fp8.

On a GPU, it takes every nn.Linear and every module called `experts` to be fp8 unless `modules_to_not_convert` names it.
So every matrix that is kept must be listed.
"""

import re
from collections.abc import Mapping
from typing import Any

from .._checkpoint.header import Entry
from .selection import IN_LAYER, Selection, experts_of, is_in_layer

# A tied head is not in the file under any name, but no head is in a numbered layer.
_OUTSIDE_LAYERS = rf"(?!{IN_LAYER}).*"
# Their layers are Conv1D or subclasses of nn.Linear, which transformers cannot run in fp8.
_WITHOUT_FP8_LAYERS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "falcon", "ibert")


def quantization_config(selection: Selection, entries: Mapping[str, Entry], model_types: list[Any]) -> dict[str, Any]:
    modules = ["lm_head"]
    for name in selection.kept:
        if len(entries[name].shape) > 1 and (experts := experts_of(name)):
            modules.append(experts)
        if len(entries[name].shape) == 2 and name.endswith(".weight"):
            modules.append(name.removesuffix(".weight"))
    # Some stacks get the name `experts` only as they are loaded.
    has_stacks = any(len(entries[name].shape) == 3 for name in selection.kept)
    if has_stacks and not any("expert" in name for name in selection.converted):
        modules.append("experts")
    # transformers matches an entry at either end of a name, so a kept `proj` would also claim every `q_proj`.
    others = "".join(f"\n{name.removesuffix('.weight')}\n" for name in selection.converted)
    listed = [
        f"{re.escape(module)}$" if f"{module}\n" in others or f"\n{module}." in others else module
        for module in dict.fromkeys(modules)
    ]
    if all(map(is_in_layer, selection.converted)):
        listed.append(_OUTSIDE_LAYERS)
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [selection.block, selection.block],
        "modules_to_not_convert": listed,
        **({"dequantize": True} if any(each in _WITHOUT_FP8_LAYERS for each in model_types) else {}),
    }
