"""For gen_model_types.py: whether transformers loads a model rightly from the layouts of compressed-tensors."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from mixprec._cli.quantization import quantize


def conversions(source: Path, scratch: Path, is_first: bool) -> Iterator[tuple[str, Path, bool]]:
    """Each case, its folder, and whether every class is to load it.

    The three formats are the three ways to name a weight's tensors. A case is left out where the command's report says
    that transformers cannot load it.
    """

    def convert(case: str, name: str, skip: list[str], is_for_all: bool) -> list[tuple[str, Path, bool]]:
        facts = quantize(source, scratch / case, None, skip, True, name)
        eligible[:] = eligible or facts["converted"]
        is_refused = any(verdict.startswith("no,") for verdict in facts["loaders"].values())
        return [] if is_refused else [(case, scratch / case, is_for_all)]

    eligible: list[str] = []
    yield from convert("int8", "int8", [], True)
    if not is_first:
        return
    for name in ("row-fp8", "nvfp4"):
        with contextlib.suppress(ValueError):  # 16 divides no row.
            yield from convert(name, name, [], False)
    # Experts stay converted, since transformers takes none that are kept.
    dense = [name for name in eligible if ".experts." not in name]
    for survivor in sorted(dense, key=lambda name: not re.search(r"(o|out|down)_proj|dense", name))[:8]:
        with contextlib.suppress(ValueError):
            yield from convert("most skipped", "int8", [name for name in dense if name != survivor], True)
            break


def load(loader: str, folder: Path, in_layers: bool) -> tuple[Any, dict[str, Any]]:
    """With `in_layers`, the codes are loaded into the layers and widened there, as at the first forward pass."""

    def choose(quantizer: Any, *arguments: Any, **options: Any) -> None:
        quantizer.quantization_config.dequantize, quantizer.use_fp8_kernel = not in_layers, False

    with (
        mock.patch.object(CompressedTensorsHfQuantizer, "validate_environment", choose),
        contextlib.redirect_stderr(io.StringIO()),  # Its progress bars have no switch.
    ):
        model, keys = getattr(transformers, loader).from_pretrained(folder, output_loading_info=True)
        if in_layers:
            model.hf_quantizer.compressor.decompress_model(model)
    return model, keys


def fault(loader: str, reference: tuple[Any, dict[str, Any]], result: Path, in_layers: bool) -> str | None:
    """How the folder differs, once loaded, from the original, beyond what these formats lose of its weights."""
    original, original_keys = reference
    model, keys = load(loader, result, in_layers)
    actual, absent = model.state_dict(), set(original_keys["missing_keys"])
    if missing := set(keys["missing_keys"]) - absent:
        return f"{min(missing)} is missing"
    unused = set(original_keys["unexpected_keys"])
    if unexpected := {key for key in keys["unexpected_keys"] if re.sub(r"\.weight_\w+$", ".weight", key) not in unused}:
        return f"{min(unexpected)} is unexpected"
    for name, tensor in original.state_dict().items():
        if name in absent or not tensor.numel():
            continue
        if (
            name not in actual
            or actual[name].shape != tensor.shape
            or actual[name].dtype.itemsize == 1 < tensor.itemsize
        ):
            return f"{name} is not widened"
        got, want = actual[name].float(), tensor.float()
        if not torch.allclose(got, want, rtol=0.1, atol=0.005 * want.nan_to_num().abs().max().item(), equal_nan=True):
            return f"{name} has wrong values"
    return None
