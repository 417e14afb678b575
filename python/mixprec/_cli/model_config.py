"""The quantization_config that tells loaders which weights are fp8.

On a GPU, they take every linear layer and every module called `experts` to be fp8 unless a list names it. So every
matrix that is kept must be listed. vLLM and SGLang read `ignored_layers`, which holds whole paths. transformers reads
`modules_to_not_convert`, which may also hold the ends of paths, and regular expressions.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .._checkpoint.header import Entry
from .loaders import experts_of
from .selection import IN_LAYER, Selection, is_in_layer, tower_of

# A tied head is not in the file under any name, but no head is in a numbered layer.
_OUTSIDE_LAYERS = rf"(?!{IN_LAYER}).*"
_ALL_EXPERTS = r".*\.experts$"


def quantization_config(selection: Selection, entries: Mapping[str, Entry], has_fp8_layers: bool) -> dict[str, Any]:
    paths = list(dict.fromkeys(["lm_head", *_kept_modules(selection, entries)]))
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [selection.block, selection.block],
        "ignored_layers": paths,
        "modules_to_not_convert": list(dict.fromkeys(_patterns(selection, paths))),
        **({} if has_fp8_layers else {"dequantize": True}),
    }


def _kept_modules(selection: Selection, entries: Mapping[str, Entry]) -> Iterator[str]:
    for name in selection.kept:
        axes, module = len(entries[name].shape), name.removesuffix(".weight")
        if axes > 1 and (experts := experts_of(name)):
            yield experts
        elif axes == 3 and is_in_layer(name) and re.search(r"\.(\w*moe|mlp|feed_forward)\.(?!\w*conv)\w+$", module):
            yield module.rpartition(".")[0] + ".experts"  # A stack gets this name as it is loaded.
        if axes == 2 and module != name:
            yield module


def _patterns(selection: Selection, paths: list[str]) -> Iterator[str]:
    # transformers matches an entry at either end of a name, so a kept `proj` would also claim every `q_proj`.
    converted = "".join(f"\n{name.removesuffix('.weight')}\n" for name in selection.converted)

    def claims_others(path: str) -> bool:
        return f"{path}\n" in converted or f"\n{path}." in converted

    for path in paths:
        if experts_of(path):  # The entry for its experts covers it.
            continue
        yield f"{re.escape(path)}$" if claims_others(path) else path
        # AutoModel drops the first part of each name, and a language model taken out of a larger one drops two.
        tail = re.sub(r"^\D[^.]*\.(language_model\.)?(?=\D)", "", path)
        if is_in_layer(path) and not claims_others(tail):
            yield tail
    # A model may hold any tower, whose layers a loader may rename.
    for tower in dict.fromkeys(filter(None, map(tower_of, paths))):
        if tower not in converted:
            yield rf"(.*\.)?{tower}"
    if any(path.endswith(".experts") for path in paths) and not any(map(experts_of, selection.converted)):
        yield _ALL_EXPERTS
    if all(map(is_in_layer, selection.converted)):
        yield _OUTSIDE_LAYERS
