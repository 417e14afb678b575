"""`mixprec quantize`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._checkpoint.source import FLOAT_TYPES, Source, open_source
from .._core.arrays import Array
from .._ops import quantize as _quantize
from .._ops.quantized import Quantized
from .loaders import verdicts
from .model_config import quantization_config
from .model_types import check_not_adapter, doubt_about, has_fp8_layers
from .output import Facts, counted, table
from .rewriting import Conversion, check_destination, describe_files, rewrite
from .selection import BLOCKS, SKIPPED, select, undivided


def quantize(path: Path, destination: Path, block: int | None, skip: list[str], allow_unverified: bool) -> Facts:
    with open_source(path) as source:
        check_destination(path, destination)
        _check_not_quantized(source)
        is_verified = source.is_folder and _check_model_type(source, allow_unverified)
        try:
            selection = select(source.entries, source.config is not None, block, skip)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

        def convert(name: str) -> Array | Quantized:
            tensor, file = source.read(name), source.homes[name]
            cure = f"mend it, or copy it as it is with --skip {name!r}"
            if name in selection.converted:
                quantized = _quantize.quantize(tensor, block=(selection.block, selection.block))
                if not np.isfinite(quantized.scale).all():
                    raise file.error(f"{name!r} holds NaN or an infinity, which would spoil its whole block; {cure}")
                return quantized
            # Infinities pass here, since attention masks hold them.
            is_checked = source.entries[name].dtype_code in FLOAT_TYPES and selection.kept[name] != SKIPPED
            if is_checked and np.isnan(_quantize.amax(tensor)):
                raise file.error(f"{name!r} holds NaN; {cure}")
            return tensor

        config = scheme = loaders = None
        if source.config is not None:
            in_fp8 = has_fp8_layers(source.config)
            scheme = quantization_config(selection, source.entries, in_fp8)
            loaders = verdicts(selection.converted, selection.block, is_verified, in_fp8)
            config = {**source.config, "quantization_config": scheme}
        dtypes = {name: source.entries[name].dtype_code for name in selection.converted}
        files = rewrite(source, destination, Conversion("Quantising", convert, (), dtypes, config))
    is_reduced = block is None and selection.block < BLOCKS[0]
    return {
        **files,
        "block": [selection.block, selection.block],
        "block_limited_by": undivided(2 * selection.block, selection.converted) if is_reduced else None,
        "converted": list(selection.converted),
        "kept": selection.kept,
        "quantization_config": scheme,
        "loaders": loaders,
    }


def _check_model_type(folder: Source, allow_unverified: bool) -> bool:
    """Whether it is verified."""
    check_not_adapter(folder)
    doubt = doubt_about(folder)
    if doubt and not allow_unverified:
        raise ValueError(
            f"{folder.path} {doubt}, so the result might load with wrong weights; "
            "pass --allow-unverified to convert it anyway, and compare the two models' outputs"
        )
    return doubt is None


def _check_not_quantized(source: Source) -> None:
    cure = "start from the original model"
    if method := source.method().name:
        raise ValueError(f"{source.path} is already quantised: its config has the method {method!r}; {cure}")
    for name, entry in source.entries.items():
        if (
            entry.dtype_code.startswith(("F8", "F6_", "F4"))
            or name in source.quantized
            or name.endswith((".qweight", ".weight_packed"))
        ):
            raise ValueError(f"{source.path} is already quantised: {name!r} is {entry.dtype_code}; {cure}")


def describe(facts: Facts) -> Iterator[str]:
    side = facts["block"][0]
    yield f"Converted {counted(len(facts['converted']), 'weight')} to e4m3 in blocks of {side}x{side}."
    if name := facts["block_limited_by"]:
        yield f"Blocks of {2 * side} would not divide {name}."
    if facts["kept"]:
        yield f"Kept {counted(len(facts['kept']), 'tensor')} unchanged:"
        examples = {reason: name for name, reason in reversed(facts["kept"].items())}
        counts = Counter(facts["kept"].values()).most_common()
        rows = [("", f"{count:,}", f"{why}: {examples[why]}{', ...' * (count > 1)}") for why, count in counts]
        yield from table(rows, "<><")
    if facts["loaders"]:
        yield "Loads in:"
        yield from table([("", f"{loader}:", verdict) for loader, verdict in facts["loaders"].items()], "<<<")
        if all(verdict.startswith("no,") for verdict in facts["loaders"].values()):
            yield "Only mixprec reads this model. For the others, leave --block out."
    else:
        yield "With no config.json, this is for mixprec.load and `mixprec dequantize`. For a model, pass its folder."
    yield from describe_files(facts)
