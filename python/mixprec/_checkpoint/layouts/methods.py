"""The layouts that each quant_method allows."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ..._core.blocks import Block
from ..folder import config_parts, read_json
from . import compressed_tensors
from .layout import EXPONENT_SCALES, FLOAT_SCALES, Layout, Method, usual_scale_shapes
from .settings import Unreadable, length, setting, sides, strings, unsupported

MODELOPT_CONFIG = "hf_quant_config.json"
# compressed-tensors first used the second.
CONFIG_KEYS = ("quantization_config", "compression_config")

Choice: TypeAlias = Callable[[str], Sequence[Layout | str]]

_FP8_TYPES = {"e4m3": ("F8_E4M3",), "e5m2": ("F8_E5M2",)}
_SCALE_NAMES = ("{weight}_scale_inv", "{module}.scale", "{weight}_scale", "{module}.qscale_weight")
_ROWS = Layout("e4m3", (1, -1), ("F8_E4M3",))
_MXFP8 = Layout("mxfp8", (1, 32), ("F8_E4M3",), scale_types=EXPONENT_SCALES)
_MXFP4 = Layout("mxfp4", (1, 32), ("I8", "U8"), scale_types=EXPONENT_SCALES)
_NVFP4 = Layout("nvfp4", (1, 16), ("U8",), scale_types=("F8_E4M3",), tensor_scale="{weight}_scale_2")
_GPT_OSS_ORIGINAL = _MXFP4._replace(
    code_types=("U8",), codes="{weight}.blocks", scale="{weight}.scales", has_block_axis=True
)
GPT_OSS = _GPT_OSS_ORIGINAL._replace(codes="{weight}_blocks", scale="{weight}_scales", is_transposed=True)
_MODELOPT = {
    "FP8": _ROWS._replace(block=None),
    "FP8_PER_CHANNEL_PER_TOKEN": _ROWS,
    "FP8_PB_WO": _ROWS._replace(block=(128, 128), scale_shapes=lambda grid, _: [grid, (grid[0], 1, grid[1], 1)]),
    "W8A16": Layout("int8", (1, -1), ("I8",)),
    "MXFP8": _MXFP8,
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), _MXFP4),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), _NVFP4),
}


def _always(*layouts: Layout | str) -> Choice:
    return lambda weight: layouts


def _fp8(config: dict[str, Any]) -> Choice:
    """DeepSeek's layouts, and those with a scale for each tensor, expert or row."""
    scale_types = (*FLOAT_SCALES, "U8") if config.get("scale_fmt") == "ue8m0" else FLOAT_SCALES
    blocks: dict[Block, Any] = dict.fromkeys([None, (-1, -1), (1, -1)], usual_scale_shapes)
    if (size := config.get("weight_block_size")) is not None:
        # Among block scales, only a scale with no axes is surely the whole tensor's.
        blocks = {sides("weight_block_size", size): usual_scale_shapes, None: lambda grid, block: [()]}
    layouts = [
        Layout(scheme, block, code_types, scale, scale_types, scale_shapes=scale_shapes)
        for scheme, code_types in _FP8_TYPES.items()
        for scale in _SCALE_NAMES
        for block, scale_shapes in blocks.items()
    ]
    if config.get("expert_dtype") == "fp4":
        layouts += [_MXFP4._replace(scale=scale) for scale in _SCALE_NAMES]
    return _always(*layouts)


def _modelopt(config: dict[str, Any]) -> Choice:
    config = setting(config, "quantization", dict, config)
    layers = setting(config, "quantized_layers", dict, {})
    by_module = {module: _modelopt_layout(setting(layers, module, dict, {})) for module in layers}
    otherwise = list(dict.fromkeys(by_module.values())) or [_modelopt_layout(config)]
    patterns = [*strings(config, "exclude_modules"), *strings(config, "ignore")]
    excluded = re.compile("|".join(map(fnmatch.translate, patterns)) or "$^")

    def of_weight(weight: str) -> Sequence[Layout | str]:
        module = weight.removesuffix(".weight")
        if module in by_module:
            return [by_module[module]]
        return ["excludes its module; mend the config or fetch it again"] if excluded.match(module) else otherwise

    return of_weight


def _modelopt_layout(config: dict[str, Any]) -> Layout | str:
    algorithm = setting(config, "quant_algo", str, "").upper()
    if (layout := _MODELOPT.get(algorithm)) is None:
        return unsupported(f"gives it ModelOpt's quant_algo {algorithm!r}")
    if layout.block is None or layout.block[1] == -1:
        return layout
    size = length(config, "group_size", layout.block[1])
    if layout.scheme == "e4m3":
        return layout._replace(block=(size, size))
    return layout if size == layout.block[1] else unsupported(f"gives it {algorithm} with a group_size of {size}")


_METHODS: dict[str | None, Callable[[dict[str, Any]], Choice]] = {
    None: lambda config: _always(_GPT_OSS_ORIGINAL),  # Its config says nothing, but its shapes leave no doubt.
    "fp8": _fp8,
    "fbgemm_fp8": lambda config: _always(_ROWS),
    "mxfp8": lambda config: _always(*(_MXFP8._replace(scale=scale) for scale in _SCALE_NAMES)),
    "mxfp4": lambda config: _always(GPT_OSS, _GPT_OSS_ORIGINAL),
    "modelopt": _modelopt,
    compressed_tensors.METHOD: compressed_tensors.layouts_for,
}


def is_known(method: Method) -> bool:
    return method.name in _METHODS


def read_method(path: Path) -> Method:
    """What the config.json at `path` says, or ModelOpt's file beside it. Neither need exist."""
    try:
        return _read_method(path)
    except ValueError as error:  # A damaged config matters only to the weights that need it.
        return Method(None, path, _always(), damage=str(error))


def _read_method(path: Path) -> Method:
    parts = config_parts(read_json(path)) if path.exists() else []
    config: Any = next((part[key] for part in parts for key in CONFIG_KEYS if part.get(key)), {})
    if not isinstance(config, dict):
        return Method(str(config), path, _always(f"gives {config!r:.60} as {CONFIG_KEYS[0]}; make it an object"))
    name, other = _name_of(config), path.with_name(MODELOPT_CONFIG)
    if name in (None, "modelopt") and "quant_algo" not in config and other.exists():
        name, path, config = "modelopt", other, read_json(other)
    config = {key: part[key] for part in parts for key in ("expert_dtype",) if key in part} | config
    cache_settings = [config, *(part for part in config.values() if isinstance(part, dict))]
    quantizes_cache = any(
        part.get(key) for part in cache_settings for key in ("kv_cache_scheme", "kv_cache_quant_algo")
    )
    try:
        if name not in _METHODS:
            raise Unreadable(unsupported(f"says that it is quantised by the method {name!r}"))
        return Method(name, path, _METHODS[name](config), quantizes_cache)
    except Unreadable as error:
        return Method(name, path, _always(str(error)))


def _name_of(config: dict[str, Any]) -> str | None:
    if name := config.get("quant_method"):
        name = str(name).lower()
        return "modelopt" if name.startswith("modelopt") else name.replace("compressed_", "compressed-")
    if "quant_algo" in config:
        return "modelopt"
    return compressed_tensors.METHOD if "config_groups" in config else None
