"""`mixprec quantize`."""

import functools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._checkpoint.layouts.storing import Storage
from .._checkpoint.source import FLOAT_TYPES, Source, open_source
from .._core.arrays import Array
from .._core.schemes import SCHEMES
from .._ops import quantize as _quantize
from .._ops.quantized import Quantized
from .loaders import compressed_verdicts, joined_with, misread_expert, verdicts
from .model_config import storage_of
from .model_types import check_not_adapter, doubt_about, has_layers_for
from .output import Facts, counted, table
from .rewriting import Conversion, check_destination, describe_files, rewrite
from .selection import SKIPPED, Selection, select, undivided
from .weight_formats import BLOCK_FP8, FORMATS, WeightFormat, named_format

_NOT_FINITE = "holds NaN or an infinity, which would spoil its whole block"


def quantize(
    path: Path,
    destination: Path,
    block: int | None,
    skip: list[str],
    allow_unverified: bool,
    format_name: str = BLOCK_FP8.name,
) -> Facts:
    chosen = named_format(format_name, block)
    with open_source(path) as source:
        check_destination(path, destination)
        _check_not_quantized(source)
        is_verified = source.is_folder and _check_model_type(source, chosen, allow_unverified)
        try:
            selection = select(source.entries, source.config is not None, chosen, block, skip)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

        config = storage = loaders = None
        if source.config is not None:
            storage, loaders = _for_loaders(source, selection, chosen, is_verified, allow_unverified)
            config = {**source.config, "quantization_config": storage.config}
        dtypes = {name: source.entries[name].dtype_code for name in selection.converted}
        # `save` stores block fp8 as loaders want it, and also records the block.
        layout = None if chosen.is_square else storage
        convert = _Converter(source, selection, chosen)
        files = rewrite(source, destination, Conversion("Quantising", convert, (), dtypes, config, layout))
    is_reduced = block is None and selection.block < chosen.sides[0]
    return {
        **files,
        "format": chosen.name,
        "block": list(chosen.block(selection.block)),
        "block_limited_by": undivided(chosen.block(2 * selection.block), selection.converted) if is_reduced else None,
        "converted": list(selection.converted),
        "kept": selection.kept,
        "quantization_config": storage and storage.config,
        "loaders": loaders,
    }


class _Converter:
    """Gives each tensor as it is to be written."""

    def __init__(self, source: Source, selection: Selection, weight_format: WeightFormat) -> None:
        self._source, self._selection = source, selection
        self._scheme, self._block = weight_format.scheme, weight_format.block(selection.block)
        self._amax = functools.cache(self._checked_amax)

    def __call__(self, name: str) -> Array | Quantized:
        if name in self._selection.converted:
            return self._quantized(name)
        tensor = self._source.read(name)
        # Infinities pass here, since attention masks hold them.
        is_checked = self._source.entries[name].dtype_code in FLOAT_TYPES and self._selection.kept[name] != SKIPPED
        if is_checked and np.isnan(_quantize.amax(tensor)):
            raise self._error(name, "holds NaN")
        return tensor

    def _quantized(self, name: str) -> Quantized:
        tensor = self._source.read(name)
        joined = [each for each in joined_with(name) if each in self._selection.converted]
        if SCHEMES[self._scheme].has_tensor_scale and self._source.config is not None and joined[1:]:
            # A server keeps one tensor scale for the weights that it joins. A further row gives each the amax of all.
            row = np.full((1, tensor.shape[1]), max(map(self._amax, joined)), np.float32)
            return _quantize.quantize(np.concatenate([tensor, row]), self._scheme, block=self._block)[:-1]
        quantized = _quantize.quantize(tensor, self._scheme, block=self._block)
        if not np.isfinite(quantized.scale).all():
            raise self._error(name, _NOT_FINITE)
        return quantized

    def _checked_amax(self, name: str) -> float:
        largest = float(_quantize.amax(self._source.read(name)))
        if not np.isfinite(largest):
            raise self._error(name, _NOT_FINITE)
        return largest

    def _error(self, name: str, cause: str) -> ValueError:
        return self._source.homes[name].error(f"{name!r} {cause}; mend it, or copy it as it is with --skip {name!r}")


def _check_model_type(folder: Source, weight_format: WeightFormat, allow_unverified: bool) -> bool:
    """Whether it is verified."""
    check_not_adapter(folder)
    doubt = doubt_about(folder, weight_format)
    if doubt and not allow_unverified:
        raise ValueError(
            f"{folder.path} {doubt}, so the result might load with wrong weights; "
            "pass --allow-unverified to convert it anyway, and compare the two models' outputs"
        )
    return doubt is None


def _for_loaders(
    folder: Source, selection: Selection, weight_format: WeightFormat, is_verified: bool, allow_unverified: bool
) -> tuple[Storage, dict[str, str]]:
    """How a model is stored, and which loaders take it so."""
    converted, has_layers = selection.converted, has_layers_for(folder.config or {}, weight_format)
    if (expert := misread_expert(converted, weight_format)) and not allow_unverified:
        raise ValueError(
            f"{folder.path} has experts, such as {expert!r}, which transformers loads wrongly in {weight_format.name}; "
            "pass --format mxfp4 or int4, or --allow-unverified if the result is only for mixprec or vLLM"
        )
    storage = storage_of(selection, folder.entries, weight_format, has_layers)
    if weight_format.is_square:
        return storage, verdicts(converted, selection.block, is_verified, has_layers)
    return storage, compressed_verdicts(
        converted, selection.kept, weight_format, selection.block, is_verified, has_layers
    )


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
    rows, side = facts["block"]
    scales = "with a scale for each row" if side < 0 else f"in blocks of {rows}x{side}"
    yield f"Converted {counted(len(facts['converted']), 'weight')} to {FORMATS[facts['format']].scheme} {scales}."
    if name := facts["block_limited_by"]:
        yield f"Blocks of {2 * side} would not divide {name}."
    if facts["kept"]:
        yield f"Kept {counted(len(facts['kept']), 'tensor')} unchanged:"
        examples = {reason: name for name, reason in reversed(facts["kept"].items())}
        counts = Counter(facts["kept"].values()).most_common()
        lines = [("", f"{count:,}", f"{why}: {examples[why]}{', ...' * (count > 1)}") for why, count in counts]
        yield from table(lines, "<><")
    if facts["loaders"]:
        yield "Loads in:"
        yield from table([("", f"{loader}:", verdict) for loader, verdict in facts["loaders"].items()], "<<<")
        if all(verdict.startswith("no,") for verdict in facts["loaders"].values()):
            yield "Only mixprec reads this model. For the others, leave --block out."
    else:
        yield "With no config.json, this is for mixprec.load and `mixprec dequantize`. For a model, pass its folder."
    yield from describe_files(facts)
