"""What transformers, vLLM and SGLang need of a quantised model folder."""

import re
from collections.abc import Iterable, Mapping

from .._core.arrays import Shape
from .._core.blocks import ceil_div
from .._core.schemes import SCHEMES
from .weight_formats import WeightFormat

USUAL_BLOCK = 128
# What vLLM's usual kernel for integer and 4-bit weights, Marlin, takes: the groups, and a tile of the weight.
_MARLIN_GROUPS, _MARLIN_TILE = (-1, 16, 32, 64, 128), (64, 128)
_NOT_VERIFIED = "unknown, this model type is not verified"
_ONLY_DEQUANTISING = "unknown, this model type is verified only with dequantising"

# vLLM and SGLang join these neighbours into one weight, in this order.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_PARTNERS = {leaf: leaves for leaves in _JOINED for leaf in leaves}
_EXPERTS_ROOT = re.compile(r"(.*\.)?experts(?=\.)")
_ONE_EXPERT = re.compile(r"(^|\.)experts\.\d+\..*weight$")


def experts_of(name: str) -> str | None:
    """The module called `experts` that a tensor lies in. Every loader stacks its weights."""
    match = _EXPERTS_ROOT.match(name)
    return match[0] if match else None


def joined_with(name: str) -> list[str]:
    """The names of the weights that a server would join with this one, in order and with this one."""
    module, _, parameter = name.rpartition(".")
    parent, dot, leaf = module.rpartition(".")
    return [f"{parent}{dot}{each}.{parameter}" for each in _PARTNERS[leaf]] if leaf in _PARTNERS else [name]


def ends_inside_a_join(block: int, name: str, weights: Mapping[str, Shape]) -> bool:
    """Whether a block of the joined weight would span this weight and the next."""
    present = [each for each in joined_with(name) if each in weights]
    return name != present[-1] and weights[name][0] % block != 0


def dequantiser_raises(block: int, shape: Shape) -> bool:
    """transformers' dequantiser takes the block to be the weight's shape divided by that of its scales."""
    return any(length % ceil_div(length, block) for length in shape)


def dequantiser_misreads(block: int, shape: Shape) -> bool:
    """It reads 192 rows with two scales as two blocks of 96."""
    return not dequantiser_raises(block, shape) and any(length > block and length % block for length in shape)


def verdicts(converted: Mapping[str, Shape], block: int, is_verified: bool, has_fp8_layers: bool) -> dict[str, str]:
    """Whether each loader takes the result: "yes", or "no" or "unknown" with the reason."""
    short = _refusal("it raises on short blocks", (n for n, s in converted.items() if dequantiser_raises(block, s)))
    short_k = _refusal("the block must divide a layer's inputs", (n for n, s in converted.items() if s[1] % block))
    short_join = _refusal(
        "the block must divide the weights that they join",
        (name for name in converted if ends_inside_a_join(block, name, converted)),
    )
    otherwise = "yes" if is_verified else _NOT_VERIFIED
    if has_fp8_layers:
        in_fp8 = short_k or otherwise
        small = f"unknown, their usual kernels need blocks of {USUAL_BLOCK}" if block != USUAL_BLOCK else None
        served = short_k or short_join or small or otherwise
    else:
        in_fp8 = "no, it lacks fp8 layers for this model type, so config.json has it dequantise"
        served = _ONLY_DEQUANTISING
    return {"transformers, dequantising": short or otherwise, "transformers, in fp8": in_fp8, "vLLM and SGLang": served}


def misread_expert(converted: Iterable[str], weight_format: WeightFormat) -> str | None:
    """transformers stacks experts without their tensor scales, and reports nothing."""
    experts = (name for name in converted if experts_of(name))
    return next(experts, None) if SCHEMES[weight_format.scheme].has_tensor_scale else None


def compressed_verdicts(
    converted: Mapping[str, Shape],
    kept: Iterable[str],
    weight_format: WeightFormat,
    group: int,
    is_verified: bool,
    has_layers: bool,
) -> dict[str, str]:
    """As `verdicts`, for the layouts of compressed-tensors."""
    scheme = weight_format.scheme
    in_transformers = _refusal("it drops the tensor scales of experts", [misread_expert(converted, weight_format)])
    if scheme == "mxfp8":
        in_transformers = _refusal("it raises on mxfp8 experts", (name for name in converted if experts_of(name)))
    elif scheme != "e4m3":
        wide = (name for name in kept if _ONE_EXPERT.search(name))
        in_transformers = in_transformers or _refusal("it raises on experts that are kept", wide)

    otherwise = "yes" if is_verified else _NOT_VERIFIED
    served = otherwise if has_layers else _ONLY_DEQUANTISING
    if scheme not in ("e4m3", "mxfp8"):
        rows, columns = _MARLIN_TILE
        if group not in _MARLIN_GROUPS:
            served = f"unknown, its usual kernel takes no groups of {group}"
        elif any(shape[0] % rows or shape[1] % columns for shape in converted.values()):
            served = f"unknown, its usual kernel needs whole tiles of {rows}x{columns}"
    return {"transformers, with compressed-tensors": in_transformers or otherwise, "vLLM": served}


def _refusal(reason: str, names: Iterable[str | None]) -> str | None:
    return next((f"no, {reason}, as in {name}" for name in names if name), None)
