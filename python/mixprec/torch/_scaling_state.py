"""Putting the layers' histories and generators, of all ranks, into a framework's checkpoints."""

import base64
import json
import warnings
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .._core.arguments import type_name
from ._convert import load_scaling_state_dict, scaling_state_dict


def _gathered(model: torch.nn.Module) -> list[str]:
    """Each rank's histories, as text that any kind of checkpoint can hold."""
    plain = json.dumps(scaling_state_dict(model), default=torch.Tensor.tolist)
    text = base64.b64encode(zlib.compress(plain.encode())).decode()
    if not dist.is_initialized():
        return [text]
    texts = [""] * dist.get_world_size()
    dist.all_gather_object(texts, text)
    return texts


def _restore(model: torch.nn.Module, texts: Sequence[str]) -> None:
    """Load this rank's histories. If the state has fewer ranks than the run, the extra ranks reuse the saved ones."""
    text = texts[dist.get_rank() % len(texts) if dist.is_initialized() else 0]
    state = json.loads(zlib.decompress(base64.b64decode(text)))
    for scaling in state.values():
        if "amax_history" in scaling:
            scaling["amax_history"] = np.array(scaling["amax_history"], np.float32)
    load_scaling_state_dict(model, state)


class ScalingState(torch.nn.Module):
    """A module whose ``state_dict`` holds `model`'s `scaling_state_dict`, for all ranks.

    Give it to accelerate's ``register_for_checkpointing`` or to ``torch.distributed.checkpoint``, or make it an
    attribute of a ``LightningModule``. Every rank must call ``state_dict``, as those do.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"ScalingState: model has type {type_name(model)}; pass a torch.nn.Module")
        super().__init__()
        object.__setattr__(self, "_model", model)  # A submodule would have its weights saved again.

    def get_extra_state(self) -> list[str]:
        return _gathered(self._model)

    def set_extra_state(self, state: Sequence[str]) -> None:
        _restore(self._model, state)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


class ScalingCallback:
    """With ``Trainer(..., callbacks=[ScalingCallback()])``, a run with delayed or nvfp4 layers resumes bit for bit.

    It keeps the `scaling_state_dict` of all ranks in each checkpoint's ``trainer_state.json``.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: torch.nn.Module, **kwargs: Any) -> None:
        if state.is_hyper_param_search:
            raise ValueError("ScalingCallback: Trainer does not tell it a trial's folder; search without this callback")
        if saved := state.stateful_callbacks.pop("ScalingCallback", None):
            _restore(model, saved["ranks"])
        elif state.global_step and scaling_state_dict(model):
            warnings.warn("ScalingCallback: the checkpoint was saved without it, so histories start anew", stacklevel=2)

    def on_save(self, args: Any, state: Any, control: Any, *, model: torch.nn.Module, **kwargs: Any) -> None:
        # This is the only event that every rank gets for every checkpoint, and it comes after the files are written.
        ranks = _gathered(model)
        if args.should_save:
            path = Path(args.output_dir, f"checkpoint-{state.global_step}", "trainer_state.json")
            saved, partial = json.loads(path.read_bytes()), path.with_suffix(".partial")
            saved["stateful_callbacks"]["ScalingCallback"] = {"ranks": ranks}
            partial.write_text(json.dumps(saved, indent=2) + "\n", "utf-8")
            partial.replace(path)

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Ignore every other event. Inheriting the handlers from ``TrainerCallback`` would import transformers."""
        if not name.startswith("on_"):
            raise AttributeError(f"'ScalingCallback' object has no attribute {name!r}")
        return _ignore
