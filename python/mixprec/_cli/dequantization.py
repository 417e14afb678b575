"""`mixprec dequantize`."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._checkpoint.folder import config_parts
from .._checkpoint.layouts.methods import CONFIG_KEYS
from .._checkpoint.source import FLOAT_TYPES, Source, open_source
from .._checkpoint.tensor_file import TensorFile
from .._checkpoint.tree import SCALE_SUFFIX
from .._core.arguments import listing
from .._core.arrays import Array
from .._core.formats import BF16, FP16, FP32, FP64, WIDE, DType, named_type
from .._ops.cast import cast
from .._ops.quantize import amax
from .._ops.quantized import Quantized
from .output import Facts, counted
from .rewriting import DTYPES_KEY, Conversion, check_destination, describe_files, rewrite

# transformers has had both names.
_DTYPE_SETTINGS = ("dtype", "torch_dtype")
_ACTIVATION_SCALES = ("activation_scale", "input_scale")


def dequantize(path: Path, destination: Path, dtype: str | None, block: int | None) -> Facts:
    try:
        chosen = None if dtype is None else named_type("dequantize", "--dtype", dtype, WIDE)
    except ValueError:
        raise ValueError(f"--dtype is {dtype!r}; pass {listing(type_.name for type_ in WIDE)}") from None
    with open_source(path, block) as source:
        check_destination(path, destination)
        _check_quantized(source)
        recorded = {name: type_ for file in source.files for name, type_ in _recorded_types(file).items()}
        configured = _configured_type(source)
        types = {name: chosen or recorded.get(name, configured) for name in source.quantized}

        def convert(name: str) -> Array:
            tensor = source.read(name)
            if not isinstance(tensor, Quantized):
                return tensor
            values = tensor.dequantize(FP32.name if types[name] is FP64 else types[name].name)
            largest, file = amax(values), source.homes[name]
            # Dequantising clamps a little past the limit, so a value at the limit can hide an overflow too.
            if types[name] is FP16 and largest >= FP16.format.max:
                largest = amax(tensor.dequantize())
                if np.isfinite(largest) and np.isinf(cast(largest, FP16.name)):
                    raise file.error(f"{name!r} holds values too large for fp16; pass --dtype bf16")
            if not np.isfinite(largest):
                raise file.error(f"{name!r} or its scales hold NaN or an infinity; fetch it again")
            return values.astype(types[name].dtype, copy=False)

        for part in config_parts(source.config):
            for key in (*CONFIG_KEYS, "expert_dtype"):
                part.pop(key, None)
            if chosen:
                part.update({key: chosen.dtype.name for key in _DTYPE_SETTINGS if key in part})
        modules = [name.removesuffix("weight") for name in source.quantized if name.endswith(".weight")]
        dropped = source.dropped | {module + scale for module in modules for scale in _ACTIVATION_SCALES}
        files = rewrite(source, destination, Conversion("Dequantising", convert, dropped, {}, source.config))
    return {**files, "converted": {name: type_.name for name, type_ in types.items()}}


def _check_quantized(source: Source) -> None:
    weights = source.weights()
    for name, entry in source.entries.items():
        # Without its quantization_config, a loader would take such codes for values.
        if entry.dtype_code.startswith("F8") and name not in weights and name not in source.dropped:
            raise ValueError(
                f"{source.path}: {name!r} is fp8, but its scales, {name + SCALE_SUFFIX!r}, are not there; "
                "pass a whole quantised checkpoint"
            )
        if name.endswith((SCALE_SUFFIX, ".weight_scale", ".weight_packed")):
            raise ValueError(f"{source.path}: {name!r} is part of no whole weight; pass a whole quantised checkpoint")
    if not weights:
        method = source.method()
        claim = f", though {method.config} gives the method {method.name!r}" if method.name else ""
        raise ValueError(f"{source.path} is not quantised: it holds no weight with scales{claim}")


def _recorded_types(file: TensorFile) -> dict[str, DType]:
    try:
        return {name: FLOAT_TYPES[code] for name, code in json.loads(file.metadata.get(DTYPES_KEY, "{}")).items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise file.error(f"{DTYPES_KEY} in its metadata is damaged; fetch it again") from None


def _configured_type(source: Source) -> DType:
    names = [part.get(key) for part in config_parts(source.config) for key in _DTYPE_SETTINGS]
    return next((type_ for name in names for type_ in WIDE if type_.dtype.name == name), BF16)


def describe(facts: Facts) -> Iterator[str]:
    counts = Counter(facts["converted"].values()).most_common()
    yield "Converted " + " and ".join(f"{counted(count, 'weight')} to {name}" for name, count in counts) + "."
    yield from describe_files(facts)
