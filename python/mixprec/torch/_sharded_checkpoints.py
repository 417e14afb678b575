"""Lets torch.distributed.checkpoint load a checkpoint of PyTorch's AdamW into mixprec's.

Its planner fills in the state dict of the optimiser that is to be loaded, and refuses any entry that the checkpoint
lacks. An optimiser has no way to mark an entry as optional, so the planner's set-up is wrapped.
"""

import functools
from typing import Any

from .._training.masters import EXTRAS

_OUR_OPTIONS = ("update", "moments", "max_grad_norm", "seed")
_THEIR_OPTIONS = ("amsgrad", "maximize", "decoupled_weight_decay")


@functools.cache
def accept_pytorchs_checkpoints() -> None:
    from torch.distributed.checkpoint import DefaultLoadPlanner

    set_up = DefaultLoadPlanner.set_up_planner

    @functools.wraps(set_up)
    def set_up_planner(planner: DefaultLoadPlanner, *args: Any, **kwargs: Any) -> None:
        set_up(planner, *args, **kwargs)
        if planner.metadata is not None:
            _adapt(planner.state_dict, planner.mappings, planner.metadata.state_dict_metadata)

    DefaultLoadPlanner.set_up_planner = set_up_planner


def _adapt(wanted: dict[str, Any], paths: dict[str, tuple[Any, ...]], saved: dict[str, Any]) -> None:
    """Changes nothing unless a group of mixprec's AdamW is to be loaded from one of PyTorch's."""
    groups = [
        group
        for group in (key.removesuffix("moments") for key in paths if key.endswith(".moments"))
        if f"{group}amsgrad" in saved and all(group + name in wanted for name in _OUR_OPTIONS)
    ]
    for group in groups:
        *parents, last = paths[f"{group}moments"]
        for name in _OUR_OPTIONS:
            if group + name not in saved:
                del wanted[group + name]
        for name in _THEIR_OPTIONS:  # They are read so that load_state_dict can refuse them.
            if group + name in saved:
                wanted[group + name], paths[group + name] = None, (*parents, last.removesuffix("moments") + name)
    states = tuple({group.partition("param_groups.")[0] + "state." for group in groups})
    for key in wanted.keys() - saved.keys():
        if key.startswith(states) and key.rpartition(".")[2] in EXTRAS:
            del wanted[key]
