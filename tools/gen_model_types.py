#!/usr/bin/env python3
"""Finds the model types that transformers loads rightly after `mixprec quantize`, and writes the command's list.

    tools/gen_model_types.py [TYPE ...]

With types, it only reports on those. The tiny models and the verdicts on what the command wrote are kept in the work
folder, so a second run loads only what has changed. Delete that folder, or a type's folder in it, to start afresh.
"""

import argparse
import contextlib
import gc
import hashlib
import json
import math
import multiprocessing.connection
import os
import re
import resource
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias
from unittest import mock

import compressed_loading
import huggingface_hub.constants
import torch
import transformers
from tiny_models import BLOCK, classes_of, expanded, filled, matrix_kinds, skeleton, tiny_config
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from mixprec._checkpoint.source import open_source
from mixprec._cli.model_types import LIST, Verified, model_types
from mixprec._cli.quantization import quantize
from mixprec._cli.selection import is_in_layer

CPU_SECONDS = 40
MEMORY_BYTES = 4 << 30
IN_FP8, ONLY_DEQUANTIZED, WRONG = "right", "right only when dequantised", "wrong"
UNCONVERTED, UNBUILT, NO_MODEL = "nothing to convert", "not built", "no model of its own"

Loaded: TypeAlias = tuple[Any, dict[str, Any]]  # A model, and the keys that were missing or unexpected.
# From a folder, the classes that load it and whether it is its type's first, to what `faults_of` gives.
Trial: TypeAlias = Callable[[Path, list[str], bool], Iterator[tuple[bool, str]]]


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def load(loader: str, folder: Path, in_fp8: bool = False) -> Loaded:
    """transformers chooses between its two ways by looking for a GPU, but neither needs one to load."""

    def choose(quantizer: Any, *arguments: Any, **options: Any) -> None:
        quantizer.quantization_config.dequantize = not in_fp8

    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment", choose):
        model, keys = getattr(transformers, loader).from_pretrained(folder, output_loading_info=True)
    return model, keys


def values_of(model: Any) -> dict[str, Any]:
    """Its tensors, with the codes in fp8 layers multiplied by their scales."""
    tensors = dict(model.state_dict())
    for path, module in model.named_modules():
        if not isinstance(module, FP8Linear | FP8Experts):
            continue
        for name in [f"{path}.{name}" for name, each in module.named_parameters() if each.ndim > 1]:
            if not name.endswith("_scale_inv"):
                codes, scales, block = tensors[name], tensors.pop(f"{name}_scale_inv"), module.block_size[0]
                grid = (*codes.shape[:-2], *(math.ceil(length / block) for length in codes.shape[-2:]))
                if codes.dtype != torch.float8_e4m3fn or scales.shape != grid:
                    raise ValueError(f"{name} is {codes.dtype} {codes.shape}, with scales of {scales.shape}")
                tensors[name] = codes.float() * expanded(scales, block, codes.shape)
    return tensors


def fault(loader: str, reference: Loaded, result: Path, in_fp8: bool) -> str | None:
    """How the quantised folder differs, once loaded, from the original. Its weights lose nothing in fp8."""
    original, original_keys = reference
    try:
        model, keys = load(loader, result, in_fp8)
        actual, expected = values_of(model), original.state_dict()
    except Exception as error:
        return brief(error)
    if missing := set(keys["missing_keys"]) - set(original_keys["missing_keys"]):
        return f"{min(missing)} is missing"
    unused = set(original_keys["unexpected_keys"])
    if unexpected := {key for key in keys["unexpected_keys"] if key.removesuffix("_scale_inv") not in unused}:
        return f"{min(unexpected)} is unexpected"
    if others := actual.keys() ^ expected.keys():
        return f"only one model has {min(others)}"
    for name in sorted(expected.keys() - set(original_keys["missing_keys"])):
        got, want = actual[name], expected[name]
        is_codes = got.dtype == torch.float8_e4m3fn
        if is_codes or got.shape != want.shape or not torch.allclose(got.float(), want.float(), rtol=1e-6, atol=0):
            return f"{name} has wrong values"
    return None


def save_sources(model_type: str, home: Path) -> list[tuple[str, list[str]]]:
    """Saves each class that differs, in each layout. Returns the folders, and the classes that may load each."""
    first, *others = classes_of(model_type)
    config = tiny_config(first)
    sources: list[tuple[str, list[str]]] = []
    seen: set[str] = set()
    base = transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES.get(model_type)
    for kind in [first, *others]:
        try:
            kinds = set(filter(is_in_layer, matrix_kinds(skeleton(kind, config))))
        except Exception:
            if kind is first:
                raise
            continue  # This head needs settings of its own.
        if sources and kinds <= seen and kind.__name__ != base:
            continue
        seen |= kinds
        model, layouts = filled(kind, config), []
        # The published layout has a tensor for each expert, and the names of the first release.
        for layout in ("published", "in-memory") if kind is first else ("published",):
            folder = home / f"{kind.__name__}-{layout}"
            model.save_pretrained(folder, save_original_format=layout == "published")
            with open_source(folder) as source:
                names = set(source.entries)
            if names not in layouts:
                layouts.append(names)
                sources.append((folder.name, [kind.__name__, *([] if sources else other_loaders(kind, config))]))
    return sources


def other_loaders(kind: Any, config: Any) -> list[str]:
    """A folder is often loaded without its head, or without its vision tower."""
    tables = {"AutoModel": transformers.MODEL_MAPPING, "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING}
    if "text_config" not in config.sub_configs:
        del tables["AutoModelForCausalLM"]
    return [name for name, table in tables.items() if table.get(type(config), kind) is not kind]


def conversions(source: Path, scratch: Path, is_first: bool) -> Iterator[tuple[str, Path]]:
    """Between them, these convert each weight that a full-sized model could have converted, and keep each."""

    def convert(name: str, block: int | None, skip: list[str]) -> tuple[list[str], Path]:
        return quantize(source, scratch / name, block, skip, allow_unverified=True)["converted"], scratch / name

    with open_source(source) as opened:
        shapes = {name: entry.shape for name, entry in opened.entries.items()}
    eligible = convert("probe", 1, [])[0]
    block = math.gcd(BLOCK, *(length for name in eligible for length in shapes[name]))
    yield f"blocks of {block}", convert("all", block, [])[1]
    if block < BLOCK:
        with contextlib.suppress(ValueError):  # No default block divides any weight.
            yield "default blocks", convert("default", None, [])[1]
    if is_first:
        # Other weights may have to be kept with those that are skipped, so not every one can be the only one left.
        for survivor in sorted(eligible, key=lambda name: not re.search(r"(o|out|down)_proj|dense", name))[:8]:
            with contextlib.suppress(ValueError):
                yield "most skipped", convert("few", block, [name for name in eligible if name != survivor])[1]
                break


def digest(*folders: Path) -> str:
    """Of what a loader reads. Whether the command asked for dequantising does not count, since both ways are tried."""
    hasher = hashlib.sha256()
    for folder in folders:
        config = json.loads((folder / "config.json").read_bytes())
        for key in ("dequantize", "ignored_layers"):
            config.get("quantization_config", {}).pop(key, None)
        hasher.update(json.dumps(config).encode() + (folder / "model.safetensors").read_bytes())
    return hasher.hexdigest()


def references_of(source: Path, loaders: list[str]) -> Iterator[tuple[str, Loaded]]:
    """What the folder's own class makes of it, and each other class that finds all its layers there."""
    own, *others = loaders
    reference = load(own, source)
    if missing := reference[1]["missing_keys"]:
        raise ValueError(f"transformers does not load what it saves: {min(missing)} is missing")
    yield own, reference
    for loader in others:
        try:
            reference = load(loader, source)
        except Exception:
            continue
        if not any(map(is_in_layer, reference[1]["missing_keys"])):
            yield loader, reference


def faults_of(source: Path, loaders: list[str], is_first: bool) -> Iterator[tuple[bool, str]]:
    """Each fault, after whether it was in fp8 layers."""
    references: dict[str, Loaded] = {}
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        for case, result in conversions(source, Path(scratch), is_first):
            record = source.parent / f"{digest(source, result)}.json"
            if not record.exists():
                references = references or dict(references_of(source, loaders))
                found = [
                    (in_fp8, f"{source.name}, {case}, {loader}: {cause}")
                    for loader, reference in references.items()
                    for in_fp8 in ((True,) if case == "most skipped" else (False, True))
                    if (cause := fault(loader, reference, result, in_fp8))
                ]
                record.write_text(json.dumps(found))
            yield from json.loads(record.read_bytes())


def compressed_faults_of(source: Path, loaders: list[str], is_first: bool) -> Iterator[tuple[bool, str]]:
    """As `faults_of`, in the layouts of compressed-tensors."""
    references = dict(references_of(source, loaders))
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        for case, result, is_for_all in compressed_loading.conversions(source, Path(scratch), is_first):
            for loader in references if is_for_all else loaders[:1]:
                for in_layers in (False, True):
                    try:
                        cause = compressed_loading.fault(loader, references[loader], result, in_layers)
                    except Exception as error:
                        cause = brief(error)
                    if cause:
                        yield in_layers, f"{source.name}, {case}, {loader}: {cause}"


def judge(model_type: str, home: Path, trial: Trial = faults_of) -> tuple[str, str]:
    """The verdict, and its cause."""
    plan = home / "sources.json"
    if not plan.exists():
        if not classes_of(model_type):
            return NO_MODEL, ""
        plan.write_text(json.dumps(save_sources(model_type, home)))
    faults, tried = [], 0
    for name, loaders in json.loads(plan.read_bytes()):
        try:
            faults += list(trial(home / name, loaders, not tried))
            tried += 1
        except ValueError as error:
            if "there is no weight to convert" not in str(error):
                raise
    if not faults:
        return IN_FP8 if tried else UNCONVERTED, ""
    in_fp8, cause = min(faults)
    return ONLY_DEQUANTIZED if in_fp8 else WRONG, cause


def judge_within_limits(model_type: str, home: Path, trial: Trial) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    try:
        verdict = judge(model_type, home, trial)
    except Exception as error:
        verdict = UNBUILT, brief(error)
    (home / trial.__name__).write_text(json.dumps(verdict))


def judge_in_children(model_types: list[str], work: Path, jobs: int, trial: Trial) -> Iterator[tuple[str, str, str]]:
    waiting = model_types[::-1]
    running: dict[Any, tuple[Path, Any]] = {}
    while waiting or running:
        if waiting and len(running) < jobs:
            home = work / waiting.pop()
            home.mkdir(parents=True, exist_ok=True)
            record = home / trial.__name__
            if record.exists() and verdict_in(record)[0] in (UNBUILT, NO_MODEL):
                yield home.name, *verdict_in(record)
                continue
            arguments = home.name, home, trial
            child = multiprocessing.get_context("fork").Process(target=judge_within_limits, args=arguments)
            child.start()
            running[child.sentinel] = home, child
            continue
        for sentinel in multiprocessing.connection.wait(running):
            home, child = running.pop(sentinel)
            child.join()
            record = home / trial.__name__
            if child.exitcode:
                record.write_text(json.dumps([UNBUILT, "it passed the limit on time or memory"]))
            yield home.name, *verdict_in(record)


def verdict_in(record: Path) -> tuple[str, str]:
    verdict, cause = json.loads(record.read_bytes())
    return verdict, cause


def report(model_types: list[str], work: Path, jobs: int, trial: Trial, layout: str) -> dict[str, str]:
    verdicts = {}
    for model_type, verdict, cause in judge_in_children(model_types, work, jobs, trial):
        verdicts[model_type] = verdict
        print(f"{model_type}, {layout}: {verdict}{': ' * bool(cause)}{cause}", flush=True)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts.values()).most_common())
    print(f"Of {len(verdicts)} model types in transformers {transformers.__version__}, {layout}: {counts}.")
    return verdicts


def write_list(in_block_fp8: dict[str, str], compressed: dict[str, str], work: Path) -> None:
    def having(*wanted: str, verdicts: dict[str, str] = in_block_fp8) -> list[str]:
        return sorted(name for name, verdict in verdicts.items() if verdict in wanted)

    configs = [path for name in having(IN_FP8, ONLY_DEQUANTIZED) for path in (work / name).glob("*/config.json")]
    inside = {part for path in configs for part in model_types(json.loads(path.read_bytes()))}
    parts = sorted(inside - set(having(IN_FP8, ONLY_DEQUANTIZED, WRONG)))
    lists = having(IN_FP8), having(ONLY_DEQUANTIZED), parts, having(WRONG)
    further = having(IN_FP8, verdicts=compressed), having(ONLY_DEQUANTIZED, verdicts=compressed)
    known = Verified(transformers.__version__, *lists, *further)
    LIST.write_text(json.dumps(known._asdict(), indent=1) + "\n")


def prepare_to_fork() -> None:
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some default configs name a model to fetch.
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # A forked child cannot use its parent's threads.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    transformers.PreTrainedConfig.__repr__ = object.__repr__  # Each load formats its config for a log.
    # The children inherit what the first model imports.
    with tempfile.TemporaryDirectory() as folder:
        for trial in (faults_of, compressed_faults_of):
            judge("llama", Path(folder), trial)
    gc.freeze()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--work", type=Path, default=Path(__file__).parents[1] / "build/model-types")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    work = options.work / transformers.__version__
    prepare_to_fork()

    wanted = options.types or sorted(transformers.CONFIG_MAPPING.keys())
    in_block_fp8 = report(wanted, work, options.jobs, faults_of, "block fp8")
    taken = [name for name, verdict in in_block_fp8.items() if verdict in (IN_FP8, ONLY_DEQUANTIZED)]
    compressed = report(taken, work, options.jobs, compressed_faults_of, "compressed-tensors")
    if not options.types:
        write_list(in_block_fp8, compressed, work)


if __name__ == "__main__":
    main()
