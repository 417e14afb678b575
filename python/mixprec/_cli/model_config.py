"""The quantization_config that tells loaders which weights are quantised.

They take every linear layer and every module called `experts` to be quantised unless a list names it. So every matrix
that is kept must be listed. For block fp8, vLLM and SGLang read `ignored_layers`, which holds whole paths. transformers
reads `modules_to_not_convert`, which may also hold the ends of paths, and regular expressions. For compressed-tensors,
all of them read `ignore`, which holds whole paths and regular expressions.
"""

import re
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from .._checkpoint.header import Entry
from .._checkpoint.layouts.compressed_tensors import PATTERN
from .._checkpoint.layouts.storing import Kind, Storage
from .._core.schemes import SCHEMES
from .loaders import experts_of
from .selection import IN_LAYER, Selection, is_in_layer, tower_of
from .weight_formats import WeightFormat

# A tied head is not in the file under any name, but no head is in a numbered layer.
_OUTSIDE_LAYERS = rf"(?!{IN_LAYER}).*"
_ALL_EXPERTS = r".*\.experts$"


def storage_of(
    selection: Selection, entries: Mapping[str, Entry], weight_format: WeightFormat, has_layers: bool
) -> Storage:
    """`has_layers` says that transformers can load the codes into this model's layers."""
    paths = list(dict.fromkeys(["lm_head", *_kept_modules(selection, entries)]))
    kind = Kind(weight_format.scheme, weight_format.block(selection.block))
    storage = Storage(dict.fromkeys(selection.converted, kind), paths)
    if weight_format.is_square:
        storage.config["modules_to_not_convert"] = list(dict.fromkeys(_not_to_convert(selection, paths)))
    else:
        storage.config["ignore"] += [PATTERN + pattern for pattern in dict.fromkeys(_to_ignore(selection, paths))]
    # compressed-tensors widens the MX formats and nvfp4 to bf16 in any model, whose first product would then raise.
    becomes_bf16 = SCHEMES[kind.scheme].scale_dtype != np.float32
    if not has_layers or (becomes_bf16 and any(entries[name].dtype_code != "BF16" for name in selection.converted)):
        storage.config["dequantize"] = True
    return storage


def _kept_modules(selection: Selection, entries: Mapping[str, Entry]) -> Iterator[str]:
    for name in selection.kept:
        axes, module = len(entries[name].shape), name.removesuffix(".weight")
        if axes > 1 and (experts := experts_of(name)):
            yield experts
        elif axes == 3 and is_in_layer(name) and re.search(r"\.(\w*moe|mlp|feed_forward)\.(?!\w*conv)\w+$", module):
            yield module.rpartition(".")[0] + ".experts"  # A stack gets this name as it is loaded.
        if axes == 2 and module != name:
            yield module


def _not_to_convert(selection: Selection, paths: list[str]) -> Iterator[str]:
    claims_others = _claim_test(selection)
    for path in paths:
        if experts_of(path):  # The entry for its experts covers it.
            continue
        yield f"{re.escape(path)}$" if claims_others(path) else path
        # AutoModel drops the first part of each name, and a language model taken out of a larger one drops two.
        tail = re.sub(r"^\D[^.]*\.(language_model\.)?(?=\D)", "", path)
        if is_in_layer(path) and not claims_others(tail):
            yield tail
    yield from _kept_regions(selection, paths)


def _to_ignore(selection: Selection, paths: list[str]) -> Iterator[str]:
    """One for experts matches the modules inside it too, since vLLM asks about them by the name of the first."""
    claims_others = _claim_test(selection)
    regions = [region.removesuffix("$") + r"(\.|$)" for region in _kept_regions(selection, paths)]
    for path in paths:
        if not is_in_layer(path) or experts_of(path) or any(re.match(region, path) for region in regions):
            continue
        # Loaders rename what comes before the list of layers, so as little of that is named as will do.
        parts = path.split(".")
        first_number = next(index for index, part in enumerate(parts) if part.isdigit())
        tails = (".".join(parts[start:]) for start in reversed(range(first_number)))
        if tail := next((tail for tail in tails if not claims_others(tail)), None):
            yield rf"(.*\.)?{re.escape(tail)}" + (r"(\.|$)" if path.endswith(".experts") else "$")
    yield from regions


def _claim_test(selection: Selection) -> Callable[[str], bool]:
    """Whether a path lies at either end of a converted module's name, as a kept `proj` does in every `q_proj`."""
    converted = "".join(f"\n{name.removesuffix('.weight')}\n" for name in selection.converted)
    return lambda path: f"{path}\n" in converted or f"\n{path}." in converted


def _kept_regions(selection: Selection, paths: list[str]) -> Iterator[str]:
    """Regular expressions for the parts of a model in which nothing is converted."""
    # A model may hold any tower, whose layers a loader may rename.
    for tower in dict.fromkeys(filter(None, map(tower_of, paths))):
        if not any(tower in name for name in selection.converted):
            yield rf"(.*\.)?{tower}"
    if any(path.endswith(".experts") for path in paths) and not any(map(experts_of, selection.converted)):
        yield _ALL_EXPERTS
    if all(map(is_in_layer, selection.converted)):
        yield _OUTSIDE_LAYERS
