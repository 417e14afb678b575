"""Which weights `quantize` converts.

A checkpoint does not say what kind of layer a tensor belongs to, so its name decides. transformers ignores the scales
of all but linear layers and experts, so a matrix that may be neither must be kept.
"""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._checkpoint.header import Entry
from .._core.arrays import Shape
from .._core.patterns import OUTPUT_HEADS, ROUTERS, matching
from .loaders import dequantiser_misreads, ends_inside_a_join, experts_of, joined_with
from .weight_formats import BLOCK_FP8, WeightFormat

SKIPPED = "matched by --skip"

_NOT_MATRIX = "norms, biases and others that are not float matrices"
_FUSED = "experts stored as one tensor"
_TOWER = "vision and audio towers"
_RAGGED = "not divisible by {}"
# The share of the convertible values that may stay wide, so that the others get a larger block.
_FEW = 0.1
# Each is searched in a name that has a dot at both ends.
_BY_NAME = {
    "embeddings": r"emb|\.(wte|wpe|shared|codebooks?|\w*_tokens?|\w*_bias|\w*position\w*)\.(\d+\.)?(weight\.)?$",
    "output heads": OUTPUT_HEADS,
    "norms": r"(norm\w*|\.ln(_\w+|\d*))\.(weight\.)?$",
    "routers": ROUTERS,
    "optimiser state": r"\.(optim\w*|exp_avg\w*)\.|\.(master|remainder)\.$",
    "layers that loaders keep wide": (
        r"\.((densereludense|mlp|expert_\d+)\.wo|qformer|compressor|\w+_message_gate|(weights|dt|x|eh)_proj)\."
        r"|weight(_proj)?\.weight\.$"  # transformers cannot find the scales of these.
    ),
}
_TOWER_ROOT = re.compile(r"(.*?\.)??(\w+_)?(vision|visual|image|audio|speech)(_\w+)?(?=\.)")
IN_LAYER = r"(.*\.)?\d+\."


class Selection(NamedTuple):
    converted: dict[str, Shape]
    kept: dict[str, str]  # With the reason.
    block: int  # Its length along a row, or -1 for all of it.


def select(
    entries: Mapping[str, Entry], is_model: bool, weight_format: WeightFormat, block: int | None, skip: list[str]
) -> Selection:
    """`is_model` says that there is a config.json, so that the result is for transformers."""
    kept = _kept_by_kind(entries, is_model)
    for pattern in skip:
        matched = matching(entries, pattern)
        if not matched:
            raise ValueError(f"--skip {pattern!r} matches no tensor; pass whole parts of a name, or use * for the rest")
        kept.update(dict.fromkeys(matched, SKIPPED))
    if not weight_format.is_square:
        selection = _in_groups(entries, is_model, kept, (block,) if block else weight_format.sides)
    elif block:
        selection = _with_block(entries, is_model, kept, block, _unreadable(entries, block) if is_model else {})
    else:
        selection = _with_best_block(entries, is_model, kept)
    if not selection.converted:
        reasons = "; ".join(sorted(set(selection.kept.values()))) or "none"
        is_for_shapes = _with_block(entries, is_model, kept, 1, {}).converted
        option = "--block" if weight_format.takes_block else "--format"
        cure = f", so pass a {option} that suits their shapes" if is_for_shapes else ""
        raise ValueError(f"there is no weight to convert. Its tensors are: {reasons}{cure}")
    return selection


def _in_groups(entries: Mapping[str, Entry], is_model: bool, kept: dict[str, str], sides: Sequence[int]) -> Selection:
    """Blocks of one row. A model has one size of them, since transformers' dequantiser knows only one."""
    finest = sides[-1]
    ragged = [name for name, entry in entries.items() if not divides(finest, entry.shape[-1:])]
    unfit = dict.fromkeys(ragged if is_model else (), "rows " + _RAGGED.format(finest))
    selection = _with_block(entries, is_model, kept, finest, unfit)
    lengths = tuple(columns for _, columns in selection.converted.values() if columns % finest == 0)
    return selection._replace(block=next(side for side in sides if divides(side, lengths)))


def _with_best_block(entries: Mapping[str, Entry], is_model: bool, kept: dict[str, str]) -> Selection:
    """No block is short, since no loader takes every short block."""

    def with_whole_blocks(block: int) -> Selection:
        ragged = [name for name, entry in entries.items() if not divides(block, entry.shape)]
        return _with_block(entries, is_model, kept, block, dict.fromkeys(ragged, _RAGGED.format(block)))

    finest = with_whole_blocks(BLOCK_FP8.sides[-1])
    total = sum(map(math.prod, finest.converted.values()))
    for selection in map(with_whole_blocks, BLOCK_FP8.sides[:-1]):
        left = [shape for name, shape in finest.converted.items() if name not in selection.converted]
        # A gate, with a row for each head, is no reason for smaller blocks.
        lost = sum(rows * columns for rows, columns in left if rows >= selection.block or 4 * rows > columns)
        if not left or (is_model and selection.converted and lost <= _FEW * total):
            return selection if selection.converted else finest
    return finest


def _unreadable(entries: Mapping[str, Entry], block: int) -> dict[str, str]:
    """The weights of a model that get no short blocks, though the user chose the block."""
    shapes = {name: entry.shape for name, entry in entries.items() if len(entry.shape) == 2 and 0 not in entry.shape}
    reasons = {}
    for name, shape in shapes.items():
        if dequantiser_misreads(block, shape):
            reasons[name] = f"shapes in which transformers would misread blocks of {block}"
        elif experts_of(name) and not divides(block, shape):
            reasons[name] = "experts " + _RAGGED.format(block)
        elif shape[0] < block and ends_inside_a_join(block, name, shapes):
            reasons[name] = "narrower than a block, and joined by servers"
    return reasons


def _with_block(
    entries: Mapping[str, Entry], is_model: bool, kept: dict[str, str], block: int, unfit: dict[str, str]
) -> Selection:
    kept = unfit | kept
    if is_model:  # What a loader joins into one tensor has one type.
        matrices = [name for name in kept if len(entries[name].shape) > 1]
        experts = set(map(experts_of, matrices)) - {None}
        partners = {partner for name in matrices for partner in joined_with(name)}
        for name in entries:
            if experts_of(name) in experts:
                kept.setdefault(name, "experts beside one that is kept")
            elif name in partners:
                kept.setdefault(name, "joined by servers with one that is kept")
    converted = {name: entry.shape for name, entry in entries.items() if name not in kept}
    return Selection(converted, {name: kept[name] for name in entries if name in kept}, block)


def divides(block: int, shape: Shape) -> bool:
    return all(length % block == 0 for length in shape)


def undivided(block: Shape, weights: Mapping[str, Shape]) -> str | None:
    """The first weight that would have a short block."""
    return next((name for name, shape in weights.items() if any(map(operator.mod, shape, block))), None)


def tower_of(name: str) -> str | None:
    """The part of a name, such as `vision_tower`, that puts it in a vision or audio tower."""
    match = _TOWER_ROOT.match(name)
    return match[0].rpartition(".")[2] if match else None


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
    keep_unless_all(_TOWER, [name for name in entries if name not in kept and tower_of(name)])
    return kept


def _is_in_torch_attention(name: str, entries: Mapping[str, Entry]) -> bool:
    """nn.MultiheadAttention reads the weight of its out_proj directly."""
    return name.endswith("out_proj.weight") and name.replace("out_proj.weight", "in_proj_weight") in entries
