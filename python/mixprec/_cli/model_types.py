"""Which model folders `quantize` takes. tools/gen_model_types.py writes the list from a tiny model of each type."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._checkpoint.folder import CONFIG
from .._checkpoint.source import Source
from .selection import tower_of
from .weight_formats import WeightFormat

LIST = Path(__file__).with_suffix(".json")


class Verified(NamedTuple):
    transformers: str  # The version that loaded them.
    in_fp8: list[str]  # These come back right both dequantised and in fp8 layers.
    only_dequantized: list[str]
    parts: list[str]  # These come back right inside one of the others, and have no model of their own.
    wrong: list[str]
    # Those of the first two lists that also come back right from the layouts of compressed-tensors.
    compressed: list[str]
    compressed_only_dequantized: list[str]

    def taking(self, weight_format: WeightFormat) -> tuple[list[str], list[str]]:
        """The types whose layers take its codes, and those that must be dequantised as they load."""
        if weight_format.is_square:
            return self.in_fp8, self.only_dequantized
        return self.compressed, self.compressed_only_dequantized


@functools.cache
def verified() -> Verified:
    return Verified(**json.loads(LIST.read_bytes()))


def model_types(config: dict[str, Any], with_towers: bool = False) -> Iterator[Any]:
    """Those of a config and of the configs in it."""
    if model_type := config.get("model_type"):
        yield model_type
    for key, part in config.items():
        if isinstance(part, dict) and (with_towers or not tower_of(f"{key}.")):
            yield from model_types(part, with_towers)


def has_layers_for(config: dict[str, Any], weight_format: WeightFormat) -> bool:
    _, only_dequantized = verified().taking(weight_format)
    return not any(each in only_dequantized for each in model_types(config))


def check_not_adapter(folder: Source) -> None:
    is_adapter = folder.config is None or folder.files[0].path.name.startswith("adapter_")
    if is_adapter and (folder.path / "adapter_config.json").exists():
        raise ValueError(
            f"{folder.path} is a PEFT adapter, and PEFT would read fp8 codes as values; "
            "merge it into its model with merge_and_unload(), save that, and quantise the result"
        )


def doubt_about(folder: Source, weight_format: WeightFormat) -> str | None:
    """Why this folder's model is not known to load rightly after `quantize`, if it is not."""
    if folder.config is None:
        return f"has no {CONFIG} to give its model type"
    if not folder.config.get("model_type"):
        return f"has no model_type in its {CONFIG}"
    # Gemma 4 has these only if it has experts, which its tiny model has not.
    name = next((name for name in folder.entries if name.endswith(".router.scale")), None)
    if name and weight_format.is_square:
        return f"holds {name!r}, which transformers' AutoModel drops from an fp8 model"
    known = verified()
    whole, *parts = model_types(folder.config)
    models = [each for types in known.taking(weight_format) for each in types]
    unknown = [whole] if whole not in models else [part for part in parts if part not in models + known.parts]
    # A tower's weights are kept, so it matters only if no fp8 model that holds it loads.
    unknown += [part for part in model_types(folder.config, with_towers=True) if part in known.wrong]
    if not unknown:
        return None
    inside = "" if unknown[0] == whole else f" inside {whole!r}"
    where = f"with transformers {known.transformers}" + f" in {weight_format.name}" * (not weight_format.is_square)
    return f"has the model type {unknown[0]!r}{inside}, which is not verified {where}"
