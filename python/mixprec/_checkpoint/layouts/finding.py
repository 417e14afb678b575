"""Which of a checkpoint's tensors make up each quantised weight. Whatever looks like a part of one is accounted for."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from ..._core.arrays import Array, Shape
from ..._core.blocks import ceil_div
from ..._core.schemes import SCHEMES
from ..._native import tiling
from ..header import Entry
from .layout import FLOAT_SCALES, WORD, Layout, Method, Weight
from .settings import unsupported

_INTEGER_CODES = ("I8", "U8", "I16", "U16", "I32", "U32")
_CODES_SUFFIX = re.compile(r"(_packed|[._]blocks)$")
_SCALE = re.compile(r"(scale|absmax|zero_point|qzeros|g_idx|SCB)[^.]*$")
_PART = re.compile(r"(.*?)(_global_scale|_scale(?:s|_inv|_2)?|_zero_point|_g_idx|_shape|_packed)")
_ACTIVATION = re.compile(r"(.*)[._](?:(?:input|output|activation)_(?:(?:global_)?scale(?:_ub)?|zero_point)|qscale_act)")
_CACHE = re.compile(r"(.*)\.(?:(?:q|k|v|kv|prob)_(?:scale|zero_point)|(?:k_proj\.k|v_proj\.v)_bias)")
_MEANINGS = {
    "zero_point": "zero points",
    "g_idx": "an order of the columns, as GPTQ's actorder makes",
    "pre_quant_scale": "scales for the layer's input, as AWQ and SmoothQuant make",
}
_FETCH = "fetch the checkpoint again"
_MEND = f"mend the config or {_FETCH}"


class Fault(NamedTuple):
    tensor: str  # The one whose file the error names.
    cause: str
    progress: int = 0  # Of several layouts that do not fit, the one that came furthest explains the fault best.
    scales: tuple[str, ...] = ()  # The tensors beside the codes that look like scales.


class Found(NamedTuple):
    """Both dicts go by names in the plain model."""

    weights: dict[str, Weight]
    faults: dict[str, Fault]
    dropped: set[str]  # Tensors that only a quantised model has a use for, such as the scales of activations.


def may_be_quantized(entries: Mapping[str, Entry]) -> bool:
    """If not, the config does not matter."""
    return any(
        _is_narrow_float(entry) or entry.dtype_code in _INTEGER_CODES or "_scale" in name
        for name, entry in entries.items()
    )


def codes_names(weight: str) -> list[str]:
    """Those that a weight's codes have in any layout."""
    return [weight + suffix for suffix in ("", "_packed", "_blocks", ".blocks")]


def find_weights(
    method: Method,
    entries: Mapping[str, Entry],
    read: Callable[[str], Array],
    elsewhere: Collection[str] = (),
    is_whole: bool = True,
) -> Found:
    """
    Args:
        read: It is called only for shapes and zero points.
        elsewhere: The names of the checkpoint's tensors whose shards are not open.
        is_whole: If not, `entries` is one shard, in which codes may lack their scales and scales their codes.
    """
    scales = _scales_by_owner([*entries, *elsewhere])

    def scales_beside(weight: str) -> list[str]:
        return list(dict.fromkeys(name for owner in _owners(weight) for name in scales.get(owner, ())))

    results: dict[str, Weight | Fault] = {}
    for name, entry in entries.items():
        weight = _CODES_SUFFIX.sub("", name)
        if _is_codes(name, entry, method, bool(beside := scales_beside(weight)), is_whole):
            is_twice = weight in results or (weight != name and weight in entries)
            twice = Fault(name, f"{weight!r} is stored twice, once as {name!r}; {_FETCH}")
            results[weight] = twice if is_twice else _best_fit(method, weight, name, beside, entries, read)
    used = {name for each in results.values() if isinstance(each, Weight) for name in each.parts}

    found = Found({}, {}, set())
    for weight, result in results.items():
        beside = scales_beside(weight)
        if isinstance(result, Weight):
            result = _checked(result, [name for name in beside if name not in used], entries, read, found.dropped)
        if isinstance(result, Weight):
            found.weights[weight] = result
        else:
            found.faults[weight] = result._replace(scales=tuple(beside))
    if method.name:
        found.dropped.update(_activation_scales(method, entries, found.weights))
    if method.name and is_whole:
        for name in [name for name in entries if name not in used and name not in found.dropped]:
            if (owner := _weight_of_part(name, entries)) and owner not in found.faults:
                found.weights.pop(owner, None)
                found.faults[owner] = _orphan(method, name, owner, entries)
    return found


def _is_narrow_float(entry: Entry) -> bool:
    return entry.dtype_code.startswith(("F8_E4", "F8_E5", "F6_", "F4"))


def _owners(weight: str) -> list[str]:
    """What the name of a weight's scale may start with."""
    module, _, leaf = weight.rpartition(".")
    return [weight, f"{module}."] if leaf in ("weight", "qweight", "W_q") else [weight]


def _scales_by_owner(names: Iterable[str]) -> dict[str, list[str]]:
    """A scale is listed under its module, and under each start of its name that may be a weight's."""
    scales = defaultdict(list)
    for name in names:
        if _SCALE.search(name) and not (_ACTIVATION.fullmatch(name) or _CACHE.fullmatch(name)):
            module, dot, leaf = name.rpartition(".")
            starts = (module + dot + leaf[: cut.start()] for cut in re.finditer("_", leaf))
            for owner in (module, f"{module}.", *starts):
                scales[owner].append(name)
    return scales


def _is_codes(name: str, entry: Entry, method: Method, has_scale: bool, is_whole: bool) -> bool:
    if _SCALE.search(name):
        return False
    is_integer, needs_scale = entry.dtype_code in _INTEGER_CODES, bool(method.name) and is_whole
    if is_integer and needs_scale and len(entry.shape) > 1 and name.endswith(("weight", "_packed", "blocks")):
        return True
    return (has_scale and is_integer and len(entry.shape) > 1) or (
        _is_narrow_float(entry) and (has_scale or needs_scale)
    )


def _best_fit(
    method: Method,
    weight: str,
    codes: str,
    beside: list[str],
    entries: Mapping[str, Entry],
    read: Callable[[str], Array],
) -> Weight | Fault:
    config, entry = method.config, entries[codes]
    results = [
        _fit(each, weight, codes, beside, method, entries, read)
        if isinstance(each, Layout)
        else Fault(codes, f"{codes!r} is quantised, but {config} {each}", progress=2)
        for each in method.layouts_for(weight)
    ]
    fits = [each for each in results if isinstance(each, Weight)]
    readings = {(each.shape, each.layout.scheme, _sides(each)) for each in fits}
    if len(readings) > 1:
        return Fault(codes, f"{codes!r} fits several layouts of {config}, which names none of them for it; {_MEND}")
    if fits:
        return fits[0]
    fault = max((each for each in results if isinstance(each, Fault)), key=lambda each: each.progress, default=None)
    if fault and (method.name or fault.progress):
        return fault
    lack = "does not say" if config.exists() else "is not there to say"
    start = f"{codes!r} is {entry.dtype_code}, but "
    if _is_narrow_float(entry) and not method.name:
        start += f"its scales, {codes + '_scale_inv'!r}, are not there, and "
    how = f"how {beside[0]!r} applies to it" if beside else "how it is quantised"
    return Fault(codes, f"{start}{config} {lack} {how}; pass the model's folder, with its quantization_config")


def method_parts(method: Method, weight: str) -> list[str]:
    """The names that a weight's tensors may have."""
    return [name for each in method.layouts_for(weight) if isinstance(each, Layout) for name in each.names(weight)]


def _sides(weight: Weight) -> Shape:
    return tiling("load", weight.name, weight.stored_shape, weight.layout.block)[1]


def _fit(
    layout: Layout,
    weight: str,
    codes: str,
    beside: list[str],
    method: Method,
    entries: Mapping[str, Entry],
    read: Callable[[str], Array],
) -> Weight | Fault:
    wanted, scale, *rest = layout.names(weight)
    code_type, code_shape, _ = entries[codes]
    config = method.config
    if wanted != codes or code_type not in layout.code_types:
        needed = f"{wanted!r} of type {layout.code_types[0]}"
        return Fault(codes, f"{codes!r} is {code_type}, but {config} gives it {layout.scheme}, as {needed}; {_MEND}")
    for progress, name in enumerate((scale, *rest), 1):
        if name not in entries:
            role = "scales" if name == scale else "shape" if layout.shape else "tensor scale"
            cause = f"{codes!r} is {layout.scheme} codes, but {name!r}, with its {role}, is missing"
            if others := [each for each in beside if each not in (scale, *rest)]:
                cause += f", and {others[0]!r} is not understood"
            return Fault(codes, f"{cause}; {_FETCH}", progress)

    scale_type, scale_shape, _ = entries[scale]
    if scale_type not in layout.scale_types:
        kind = "floating-point" if layout.scale_types[0] in FLOAT_SCALES[:4] else layout.scale_types[0]
        cause = f"{scale!r} is {scale_type}, but {config} gives {weight!r} {layout.scheme}, with {kind} scales"
        return Fault(scale, f"{cause}; {_MEND}", 3)
    if layout.tensor_scale and (entries[rest[0]].dtype_code not in FLOAT_SCALES or set(entries[rest[0]].shape) - {1}):
        cause = f"{rest[0]!r} is {entries[rest[0]].dtype_code} of shape {entries[rest[0]].shape}"
        return Fault(rest[0], f"{cause}, but must be one float; {_FETCH}", 4)

    least_axes = 0 if layout.block is None and SCHEMES[layout.scheme].is_plain_fp8 else 2 + layout.has_block_axis
    if len(code_shape) < least_axes or (layout.has_block_axis and code_shape[-1] != 16):
        return Fault(codes, f"{codes!r} has shape {code_shape}, which is no {layout.scheme} matrix; {_MEND}", 4)
    shape = _shape_of_values(layout, code_shape)
    if layout.shape:
        is_shape = entries[rest[0]].dtype_code in ("I64", WORD) and entries[rest[0]].shape == (len(shape),)
        stated = tuple(read(rest[0]).tolist()) if is_shape else None
        per_word = 4 << SCHEMES[layout.scheme].is_packed
        if not stated or stated[-1] < 0 or (*stated[:-1], ceil_div(stated[-1], per_word)) != code_shape:
            holds = f"gives the shape {stated}" if stated else "is no shape"
            cause = f"{rest[0]!r} {holds}, but {codes!r} has {code_shape} words, of {layout.scheme} by {config}"
            return Fault(rest[0], f"{cause}; {_MEND}", 4)
        shape = stated
    shapes = layout.scale_shapes(tiling("load", weight, shape, layout.block)[0], layout.block)
    if scale_shape not in shapes:
        blocks = f"block={layout.block}" if layout.block else "one scale and no block size"
        cause = f"{scale!r} has shape {scale_shape}, but {weight!r} of shape {shape} with {blocks} (from {config})"
        return Fault(scale, f"{cause} needs {shapes[0]}; {_MEND}", 5)
    return Weight(weight, layout, shape)


def _shape_of_values(layout: Layout, code_shape: Shape) -> Shape:
    if layout.has_block_axis:
        code_shape = (*code_shape[:-2], code_shape[-2] * code_shape[-1])
    return (*code_shape[:-1], 2 * code_shape[-1]) if SCHEMES[layout.scheme].is_packed else code_shape


def _checked(
    weight: Weight, others: list[str], entries: Mapping[str, Entry], read: Callable[[str], Array], dropped: set[str]
) -> Weight | Fault:
    """Any other scale beside a weight would change its values."""
    for name in others:
        # A module's own parameter may be called a scale too.
        is_its_own = name.startswith(weight.name) or name.endswith(("pre_quant_scale", "g_idx", "qzeros", ".scales"))
        if not is_its_own:
            continue
        if name.endswith("zero_point") and name in entries and not read(name).view("u1").any():
            dropped.add(name)  # Early versions of compressed-tensors kept these for symmetric weights.
            continue
        meaning = next((text for end, text in _MEANINGS.items() if name.endswith(end)), "a further scale")
        return Fault(weight.parts[0], unsupported(f"{name!r} gives {weight.name!r} {meaning}"))
    return weight


def _activation_scales(method: Method, entries: Mapping[str, Entry], weights: Mapping[str, Weight]) -> Iterable[str]:
    parents = {name.rsplit(".", depth)[0] for name in weights for depth in (1, 2)}
    for name, entry in entries.items():
        if match := _ACTIVATION.fullmatch(name):
            if match[1] in weights or f"{match[1]}.weight" in weights:
                yield name
        elif (match := _CACHE.fullmatch(name)) and (
            method.quantizes_cache or (match[1] in parents and not set(entry.shape) - {1})
        ):
            yield name


def _weight_of_part(name: str, entries: Mapping[str, Entry]) -> str | None:
    """A model's own parameters have such names as `layer_scale` too, but no matrix beside them to match."""
    if name.endswith(".scale"):
        weight = name.removesuffix("scale") + "weight"
        return weight if weight in entries and len(entries[name].shape) == len(entries[weight].shape) == 2 else None
    if not (match := _PART.fullmatch(name)):
        return None
    weight, suffix = match.groups()
    is_matrix = weight in entries and len(entries[weight].shape) > 1
    is_sure = weight.endswith(".weight") or suffix == "_scale_inv" or entries[name].dtype_code == "U8"
    return weight if is_matrix or is_sure else None


def _orphan(method: Method, name: str, weight: str, entries: Mapping[str, Entry]) -> Fault:
    codes = next((each for each in codes_names(weight) if each in entries), None)
    if codes is None:
        return Fault(name, f"{name!r} belongs to {weight!r}, whose codes are missing; {_FETCH}")
    reasons = [each for each in method.layouts_for(weight) if isinstance(each, str)]
    reason = reasons[0] if reasons else f"gives no layout that has both; {_MEND}"
    return Fault(codes, f"{codes!r} is {entries[codes].dtype_code} beside {name!r}, but {method.config} {reason}")
