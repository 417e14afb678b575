"""The layouts of compressed-tensors, and which of them its config gives each weight."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._core.blocks import Block
from .layout import EXPONENT_SCALES, WORD, Layout
from .settings import Unreadable, length, setting, sides, strings, unsupported

METHOD = "compressed-tensors"
PATTERN = "re:"
# A format of compressed-tensors follows each. Other loaders refuse these names, where they would misread the tensors.
OWN_TRANSPOSED, OWN_E5M2 = "mixprec-transposed-", "mixprec-e5m2-"


class Format(NamedTuple):
    name: str
    type: str
    bits: int
    layout: Layout  # If it has no block, the config gives one.


_PACKED = "{weight}_packed"
_E4M3, _INT8 = Layout("e4m3", None, ("F8_E4M3",)), Layout("int8", None, ("I8",))
_WORDS = Layout("int8", None, (WORD,), codes=_PACKED, shape="{weight}_shape")
_MXFP8 = Layout("mxfp8", (1, 32), ("F8_E4M3",), scale_types=EXPONENT_SCALES)
_MXFP4 = Layout("mxfp4", (1, 32), ("U8",), scale_types=EXPONENT_SCALES, codes=_PACKED)
_NVFP4 = Layout(
    "nvfp4",
    (1, 16),
    ("U8",),
    scale_types=("F8_E4M3",),
    codes=_PACKED,
    tensor_scale="{weight}_global_scale",
    tensor_scale_divides=True,
)
# The first of each scheme is the one that is written.
FORMATS = (
    Format("float-quantized", "float", 8, _E4M3),
    Format("pack-quantized", "int", 8, _WORDS),
    Format("pack-quantized", "int", 4, _WORDS._replace(scheme="int4")),
    Format("mxfp8-quantized", "float", 8, _MXFP8),
    Format("mxfp4-pack-quantized", "float", 4, _MXFP4),
    Format("nvfp4-pack-quantized", "float", 4, _NVFP4),
    Format("naive-quantized", "float", 8, _E4M3),
    *(Format(name, "int", bits, _INT8) for name in ("int-quantized", "naive-quantized") for bits in range(2, 9)),
    Format(OWN_E5M2 + "float-quantized", "float", 8, Layout("e5m2", None, ("F8_E5M2",))),
)


def layouts_for(config: dict[str, Any]) -> Callable[[str], Sequence[Layout | str]]:
    if setting(config, "transform_config", dict, {}):
        raise Unreadable(unsupported("has a transform_config, for rotations that are applied at run time"))
    if (sparsity := setting(config, "sparsity_config", dict, {}).get("format")) not in (None, "dense"):
        raise Unreadable(unsupported(f"gives the sparse format {sparsity!r}"))
    groups = setting(config, "config_groups", dict, {})
    by_target: dict[str, Sequence[Layout | str]] = {}
    for group in (setting(groups, key, dict, {}) for key in groups):
        if group.get("weights"):
            by_target |= dict.fromkeys(strings(group, "targets"), _layouts_of(group, config.get("format")))
    ignored = set(strings(config, "ignore"))
    ignoring, patterns = _compiled(sorted(ignored)), _compiled(sorted(by_target))
    # A file does not record a module's class, and may hold it under an older name than the one that the config has.
    by_class = [each for target, layouts in by_target.items() if re.fullmatch(r"[A-Z]\w*", target) for each in layouts]
    otherwise = list(dict.fromkeys(by_class or [each for layouts in by_target.values() for each in layouts]))

    def of_weight(weight: str) -> Sequence[Layout | str]:
        module = weight.removesuffix(".weight")
        if module in ignored or any(pattern.match(module) for pattern in ignoring.values()):
            return ["lists its module under ignore; mend the config or fetch it again"]
        target = module if module in by_target else next((t for t, p in patterns.items() if p.match(module)), "")
        return by_target.get(target, otherwise)

    return of_weight


def _compiled(targets: list[str]) -> dict[str, re.Pattern[str]]:
    try:
        return {target: re.compile(target.removeprefix(PATTERN)) for target in targets if target.startswith(PATTERN)}
    except re.error as error:
        raise Unreadable(f"has the invalid pattern {error.pattern!r} ({error.msg}); mend it") from None


def _layouts_of(group: dict[str, Any], common_format: Any) -> Sequence[Layout | str]:
    weights = setting(group, "weights", dict, {})
    kind, bits = setting(weights, "type", str, "int").lower(), length(weights, "num_bits", 8)
    if not setting(weights, "symmetric", bool, True):
        return [unsupported("makes it asymmetric, with zero points")]
    named = str(group.get("format") or common_format)
    name, is_transposed = named.removeprefix(OWN_TRANSPOSED), named.startswith(OWN_TRANSPOSED)
    block = _block_of(weights)
    layouts = [
        each.layout._replace(block=block, is_transposed=is_transposed)
        for each in FORMATS
        if name in (each.name, "mixed-precision")
        and (each.type, each.bits) == (kind, bits)
        and each.layout.block in (None, block)
    ]
    scales = f"blocks of {block}" if block else "one scale"
    return layouts or [unsupported(f"gives it {bits}-bit {kind} codes with {scales} in the format {named!r}")]


def _block_of(weights: dict[str, Any]) -> Block:
    implied = "tensor" if weights.get("group_size") is None else "channel" if weights["group_size"] == -1 else "group"
    match setting(weights, "strategy", str, implied).lower():
        case "tensor":
            return None
        case "channel":
            return 1, -1
        case "group" | "tensor_group":
            return 1, length(weights, "group_size")
        case "block":
            value = weights.get("block_structure")
            spelled = isinstance(value, str) and re.fullmatch(r"(\d{1,9})x(\d{1,9})", value)
            return sides("block_structure", list(map(int, spelled.groups())) if spelled else value)
        case strategy:
            raise Unreadable(unsupported(f"gives the strategy {strategy!r}"))
