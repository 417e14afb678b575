"""The tensors and the quantization_config with which quantised weights are written to a model folder."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._core.arrays import Array, Shape
from ..._core.blocks import Block, ceil_div
from ..._core.schemes import SCHEMES
from ..._ops.quantized import Quantized
from .compressed_tensors import FORMATS, METHOD, OWN_TRANSPOSED, PATTERN
from .layout import OFFSET_BITS, WORD, Layout, on_host
from .methods import GPT_OSS

_GPT_OSS_EXPERTS = re.compile(r".*\.mlp\.experts\.(gate_up|down)_proj")
# Servers multiply fp8 weights by fp8 activations, which they scale at run time. The key is the weights' strategy.
_ACTIVATIONS = {
    "channel": {"strategy": "token"},
    "tensor": {"strategy": "tensor"},
}


class Kind(NamedTuple):
    """All that a config says of a quantised weight."""

    scheme: str
    block: Block  # Before any transposition.
    is_transposed: bool = False  # Whether its blocks, or its pairs of codes, run down the columns.


def kind_of(weight: Quantized) -> Kind:
    block, pair_axis = weight.block, weight._encoding and weight._encoding[1]
    if block is None:
        return Kind(weight.scheme, None)
    is_transposed = pair_axis == -2 if pair_axis else block[1] == 1 != block[0]
    block = (block[1], block[0]) if is_transposed else block
    return Kind(weight.scheme, (1, 16) if weight.scheme == "nvfp4" else block, is_transposed)


class Storage:
    """How one model's quantised weights are stored. `config` is its quantization_config.

    fp8 in square blocks of one size is stored as DeepSeek stores it, gpt-oss's experts alone as OpenAI stores them, and
    everything else as compressed-tensors does.

    Args:
        kinds: Those of all the quantised weights, by their names in the plain model's files.
        left: The linear layers and modules of experts that are not quantised.
    """

    def __init__(self, kinds: Mapping[str, Kind], left: Iterable[str]) -> None:
        left, distinct = list(dict.fromkeys(left)), list(dict.fromkeys(kinds.values()))
        scheme, block, _ = distinct[0]
        self._kinds = kinds
        self.config: dict[str, Any]
        if len(distinct) == 1 and scheme == "e4m3" and block and block[0] == block[1] > 0:
            self._layouts = {distinct[0]: Layout(scheme, block, ("F8_E4M3",), "{weight}_scale_inv")}
            self.config = {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": list(block),
                "ignored_layers": left,
                "modules_to_not_convert": [f"{re.escape(module)}$" for module in left],
            }
        elif distinct == [Kind("mxfp4", (1, 32), True)] and all(map(_GPT_OSS_EXPERTS.fullmatch, kinds)):
            self._layouts = {distinct[0]: GPT_OSS}
            self.config = {"quant_method": "mxfp4", "modules_to_not_convert": left}
        else:
            formats = {kind: next(each for each in FORMATS if each.layout.scheme == kind.scheme) for kind in distinct}
            self._layouts = {kind: formats[kind].layout._replace(block=kind.block) for kind in distinct}
            groups = [
                {"targets": targets, **_group(kind, *formats[kind][:3])} for kind, targets in _targets(kinds).items()
            ]
            names = {group["format"] for group in groups}
            self.config = {
                "quant_method": METHOD,
                "format": names.pop() if len(names) == 1 else "mixed-precision",
                "quantization_status": "compressed",
                "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
                "ignore": left,
            }

    def tensors(self, name: str, weight: Quantized) -> dict[str, Array]:
        """Row-major NumPy arrays, which share the weight's memory where they can."""
        kind = self._kinds[name]
        layout, stored = self._layouts[kind], weight.mT if kind.is_transposed else weight
        codes, scale, *rest = map(on_host, stored._parts)
        if WORD in layout.code_types:
            codes, rest = _words(codes, stored.shape, kind.scheme), [np.array(stored.shape, np.int64)]
        elif SCHEMES[kind.scheme].is_packed and stored.shape[-1] % (32 if layout.has_block_axis else 2):
            raise ValueError(
                f"save: {name!r} has {stored.shape[-1]} inputs, which its layout cannot record; leave it wide"
            )
        if layout.has_block_axis:
            codes = codes.reshape(*scale.shape, 16)
        if scale.dtype == SCHEMES["mxfp8"].scale_dtype:
            scale = scale.view(np.uint8)
        if stored.block != kind.block:  # Each row of a square nvfp4 block gets a copy of its scale.
            scale = scale.repeat(16, -2)[..., : stored.shape[-2], :]
        if layout.tensor_scale_divides:
            rest = [1 / rest[0].reshape(1)]
        return dict(zip(layout.names(name), map(np.ascontiguousarray, (codes, scale, *rest)), strict=True))


def _words(codes: Array, shape: Shape, scheme: str) -> Array:
    words = np.zeros((*shape[:-1], 4 * ceil_div(codes.shape[-1], 4)), np.uint8)
    np.bitwise_xor(codes.view(np.uint8), OFFSET_BITS[scheme], out=words[..., : codes.shape[-1]])
    return words.view(np.int32)


def _targets(kinds: Mapping[str, Kind]) -> dict[Kind, list[str]]:
    """The commonest kind is that of every linear layer, which survives a loader's renaming. The rest go by name."""
    modules: dict[Kind, list[str]] = defaultdict(list)
    for name, kind in kinds.items():
        modules[kind].append(name.removesuffix(".weight"))
    commonest, *others = sorted(modules, key=lambda kind: -len(modules[kind]))
    # transformers finds the scheme of experts by a pattern that holds the word.
    return {commonest: ["Linear"]} | {
        kind: [f"{PATTERN}{re.escape(module)}$" if "experts" in module else module for module in modules[kind]]
        for kind in others
    }


def _group(kind: Kind, format_name: str, type_name: str, bits: int) -> dict[str, Any]:
    numbers = {"num_bits": bits, "type": type_name, "symmetric": True}
    scales: dict[str, Any]
    match kind.block:
        case None:
            scales = {"strategy": "tensor"}
        case (1, -1):
            scales = {"strategy": "channel"}
        case (1, size):
            scales = {"strategy": "tensor_group" if kind.scheme == "nvfp4" else "group", "group_size": size}
        case _:
            scales = {"strategy": "block", "block_structure": list(kind.block)}
    if (scale_dtype := SCHEMES[kind.scheme].scale_dtype) != np.float32:
        scales["scale_dtype"] = f"torch.{scale_dtype if kind.scheme == 'nvfp4' else 'uint8'}"
    activations = _ACTIVATIONS.get(scales["strategy"]) if kind.scheme == "e4m3" else None
    return {
        "format": OWN_TRANSPOSED * kind.is_transposed + format_name,
        "weights": {**numbers, **scales, "dynamic": False},
        "input_activations": activations and {**numbers, **activations, "dynamic": True},
        "output_activations": None,
    }
