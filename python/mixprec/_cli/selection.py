"""Which weights `quantize` converts.

A checkpoint does not say what kind of layer a tensor belongs to, so its name decides. transformers ignores the scales
of all but linear layers and experts, so a matrix that may be neither must be kept.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from .._arrays import Shape
from .._checkpoint.header import Entry
from .._patterns import matching

BLOCKS = (128, 64, 32)
SKIPPED = "matched by --skip"

_NOT_MATRIX = "norms, biases and others that are not float matrices"
_FUSED = "experts stored as one tensor"
_TOWER = "vision and audio towers"
_RAGGED = f"not divisible by {BLOCKS[-1]}"
# Each is searched in a name that has a dot at both ends.
_BY_NAME = {
    "embeddings": r"emb|\.(wte|wpe|shared|codebooks?|\w*_tokens?|\w*_bias|\w*position\w*)\.(\d+\.)?(weight\.)?$",
    "output heads": r"\.(\w*lm_heads?|\w*_heads|head|classifier|score)\.|^\.output\.(weight\.)?$",
    "norms": r"(norm\w*|\.ln(_\w+|\d*))\.(weight\.)?$",
    "routers": r"router|\.(gate|gating|wg|shared_expert_gate)\.(wg\.)?(weight\.)?$",
    "optimiser state": r"\.(optim\w*|exp_avg\w*)\.|\.(master|remainder)\.$",
    "layers that transformers keeps wide": (
        r"\.((densereludense|mlp|expert_\d+)\.wo|qformer|compressor|\w+_message_gate|weights_proj|dt_proj|x_proj)\."
    ),
}
_TOWER_ROOT = re.compile(r"(.*?\.)??(\w+_)?(vision|visual|image|audio|speech)(_\w+)?(?=\.)")
_EXPERTS_ROOT = re.compile(r"(.*\.)?experts(?=\.)")
IN_LAYER = r"(.*\.)?\d+\."


class Selection(NamedTuple):
    converted: dict[str, Shape]
    kept: dict[str, str]  # With the reason.
    block: int


def select(entries: Mapping[str, Entry], is_model: bool, block: int | None, skip: list[str]) -> Selection:
    """`is_model` says that there is a config.json, so that the result is for transformers."""
    kept = _kept_by_kind(entries, is_model)
    for pattern in skip:
        matched = matching(entries, pattern)
        if not matched:
            raise ValueError(f"--skip {pattern!r} matches no tensor; pass whole parts of a name, or use * for the rest")
        kept.update(dict.fromkeys(matched, SKIPPED))
    if block is None:
        kept |= {name: _RAGGED for name in entries if name not in kept and not divides(BLOCKS[-1], entries[name].shape)}
    # transformers joins a layer's experts into one tensor, which has one type.
    mixed = {experts_of(name) for name in kept if is_model and len(entries[name].shape) > 1} - {None}
    for name in entries:
        if name not in kept and experts_of(name) in mixed:
            kept[name] = "experts beside one that is kept"
    converted = {name: entry.shape for name, entry in entries.items() if name not in kept}
    if not converted:
        reasons = "; ".join(sorted(set(kept.values()))) or "none"
        cure = ", so pass a --block that suits their shapes" if _RAGGED in kept.values() else ""
        raise ValueError(f"there is no weight to convert. Its tensors are: {reasons}{cure}")
    fitting = next((side for side in BLOCKS if not undivided(side, converted)), None)
    if block and is_model and (ragged := undivided(block, converted)):
        cure = f"pass --block {fitting}" if fitting else "leave --block out"
        raise ValueError(
            f"--block {block} does not divide {ragged!r} of shape {converted[ragged]}, and transformers misreads "
            f"short blocks; {cure}, or --skip such weights"
        )
    return Selection(converted, {name: kept[name] for name in entries if name in kept}, block or fitting or BLOCKS[-1])


def divides(block: int, shape: Shape) -> bool:
    return all(length % block == 0 for length in shape)


def undivided(block: int, weights: Mapping[str, Shape]) -> str | None:
    """The first weight that would have a short block."""
    return next((name for name, shape in weights.items() if not divides(block, shape)), None)


def experts_of(name: str) -> str | None:
    """The module called `experts` that a tensor lies in."""
    match = _EXPERTS_ROOT.match(name)
    return match[0] if match else None


def is_in_layer(name: str) -> bool:
    """A projector's `mlp.0.weight` is not: its module has a number, but lies in none that has."""
    return bool(re.match(IN_LAYER, name.removesuffix(".weight")))


def _kept_by_kind(entries: Mapping[str, Entry], is_model: bool) -> dict[str, str]:
    kept = {}
    has_modules = is_model or any(name.endswith(".weight") for name in entries)
    for name, (dtype_code, shape, _) in entries.items():
        dotted = f".{name.lower()}."
        if len(shape) == 3 and experts_of(name):
            kept[name] = _FUSED  # Where transformers dequantises, it ignores their scales.
        elif len(shape) != 2 or 0 in shape or dtype_code not in ("F64", "F32", "BF16", "F16"):
            kept[name] = _NOT_MATRIX
        elif reasons := [reason for reason, pattern in _BY_NAME.items() if re.search(pattern, dotted)]:
            kept[name] = reasons[0]
        elif has_modules and (not dotted.endswith(".weight.") or _is_in_torch_attention(name, entries)):
            kept[name] = "matrices that are not a linear layer's weight"

    def keep_unless_all(reason: str, names: list[str]) -> None:
        if len(kept) + len(names) < len(entries):
            kept.update(dict.fromkeys(names, reason))

    if is_model:
        outside = [name for name in entries if name not in kept and not is_in_layer(name)]
        keep_unless_all("heads and projections outside the numbered layers", outside)
    keep_unless_all(_TOWER, [name for name in entries if name not in kept and _TOWER_ROOT.match(name)])
    return kept


def _is_in_torch_attention(name: str, entries: Mapping[str, Entry]) -> bool:
    """nn.MultiheadAttention reads the weight of its out_proj directly."""
    return name.endswith("out_proj.weight") and name.replace("out_proj.weight", "in_proj_weight") in entries
