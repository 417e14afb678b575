"""`from_pretrained`. It imports transformers and the checkpoint reader at the first call."""

import os
from pathlib import Path
from typing import Any

from .._core.arguments import type_name

_OLDEST_TRANSFORMERS = (5, 20)
# transformers would take these to choose or to quantise the files, which it does not read here.
_REFUSED = ("state_dict", "quantization_config", "gguf_file", "variant", "subfolder", "revision")
_SHARDING = ("distributed_config", "device_mesh", "tp_plan", "tp_size")


def require_transformers(function: str) -> None:
    import transformers

    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        oldest = "{}.{}".format(*_OLDEST_TRANSFORMERS)
        raise ImportError(
            f"{function} needs transformers {oldest} or later for this model, but has {transformers.__version__}; "
            "run: pip install --upgrade transformers"
        )


def from_pretrained(folder: str | os.PathLike[str], *, model_class: type | None = None, **kwargs: Any) -> Any:
    """Load a quantised folder as a transformers model whose weights stay packed, as after `quantize_weights`.

    Tensors are read one at a time, and go straight to their device. Any layout that `mixprec.load` reads will do.
    Activations are never quantised, so a checkpoint's scales for them are dropped. A quantised weight that no packed
    layer can hold, such as an embedding, is dequantised, with a warning if those are over a tenth of all.

    Args:
        folder: On this machine.
        model_class: A model class of transformers, or an auto class. By default, the one that config.json names.
        kwargs: As for transformers' ``from_pretrained``, such as ``dtype``, ``device_map`` or a setting of the config.

    Raises:
        ValueError: If the folder is not quantised, is damaged, or is in a layout that mixprec cannot represent.
    """
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"from_pretrained: folder has type {type_name(folder)}; pass a str or a Path")
    path = Path(folder)
    if not (os.fspath(folder) and (path / "config.json").exists()):
        raise FileNotFoundError(
            f"from_pretrained: {os.fspath(folder)!r} is not a folder with a config.json; for a model on the hub, pass "
            "what huggingface_hub.snapshot_download returns"
        )
    if not (model_class is None or (isinstance(model_class, type) and hasattr(model_class, "from_pretrained"))):
        raise TypeError(f"from_pretrained: model_class is {model_class!r}; pass a class such as transformers.AutoModel")
    for name in (*_REFUSED, *_SHARDING):
        if kwargs.pop(name, None):
            cure = "packed layers cannot be sharded" if name in _SHARDING else "the folder alone says what is loaded"
            raise TypeError(f"from_pretrained: {name} is not supported, since {cure}; leave it out")

    require_transformers("from_pretrained")
    from .._checkpoint.source import open_source
    from ._hf_loading import load_model

    with open_source(path) as source:
        return load_model(source, model_class, kwargs)
