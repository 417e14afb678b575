"""Converting transformers' stacked experts.

Such a module looks up its forward function in a registry, under the name in ``config._experts_implementation``. A
whole model shares that config, so a converted module gets a view of it that names mixprec's function and holds the
recipe. Its class, its parameters and its hooks stay as they are.
"""

from typing import Any

import torch

from .._core.random import Generator
from ._grouped_linear import project
from ._histories import Histories
from ._noise import Noise, seed_of_name
from ._routing import expert_weight_names, route


class ExpertsConfig:
    """A model's config as one converted module sees it. Pickles name this class."""

    _experts_implementation = "mixprec"

    def __init__(self, config: Any, recipe: str, emulate: str | None, states: dict[str, Any]) -> None:
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(self._experts_implementation, _forward)
        self.model_config, self.recipe, self.emulate = config, recipe, emulate
        self.states = states  # Each weight's LayerState, if the recipe has one.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.model_config, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExpertsConfig, (self.model_config, self.recipe, self.emulate, self.states)


def experts_config(layer: torch.nn.Module) -> ExpertsConfig | None:
    """None unless the layer holds converted experts."""
    config = vars(layer).get("config")
    return config if isinstance(config, ExpertsConfig) and expert_weight_names(layer) else None


def uses_plain_registry(layer: torch.nn.Module) -> bool:
    """A quantised class of experts has a registry of its own, which would not know mixprec's function."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    forward: Any = type(layer).forward
    return any(cell.cell_contents is ALL_EXPERTS_FUNCTIONS for cell in forward.__closure__)


def take_over_experts(layer: Any, name: str, recipe: str, emulate: str | None) -> None:
    earlier, weights = experts_config(layer), expert_weight_names(layer)
    states: dict[str, Any] = {}
    if earlier is not None and earlier.recipe == recipe:
        states = earlier.states
    elif recipe == "delayed":
        states = {weight: Histories() for weight in weights}
    elif recipe == "nvfp4":
        states = {weight: Noise(Generator(seed_of_name(f"{name}.{weight}"))) for weight in weights}
    shared = layer.config if earlier is None else earlier.model_config
    layer.config = ExpertsConfig(shared, recipe, emulate, states)


def experts_scaling_state(layer: torch.nn.Module) -> dict[str, Any]:
    """The objects that `scaling_state_dict` saves, by name."""
    config = experts_config(layer)
    return {
        f"{weight}.{role}": each
        for weight, state in (config.states.items() if config else ())
        for role, each in ({"generator": state.generator} if isinstance(state, Noise) else state.scalings).items()
    }


def _handle(layer: Any, name: str, weight: torch.Tensor) -> torch.Tensor | None:
    state = layer.config.states.get(name)
    if not isinstance(state, Histories):
        return None if state is None else state.handle
    # A computed weight does not require grad in the first pass of reentrant checkpointing.
    is_computed = not isinstance(weight, torch.nn.Parameter)
    if not (layer.training and (weight.requires_grad or is_computed)):
        return None
    if getattr(layer, "_is_replica", False):
        raise RuntimeError("experts: DataParallel's threads would share one history; use DDP, or another recipe")
    return state.handle


def _forward(
    layer: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    config, is_sharded = layer.config, "_is_fsdp_managed_module" in layer.__dict__
    if not isinstance(config, ExpertsConfig):
        raise ValueError("experts_implementation is 'mixprec', which names no recipe; call mixprec.torch.convert")
    weights = {name: getattr(layer, name) for name in ("gate_up_proj" if layer.has_gate else "up_proj", "down_proj")}

    def multiply(x: torch.Tensor, name: str, offsets: torch.Tensor) -> torch.Tensor:
        options = _handle(layer, name, weights[name]), layer.is_transposed, is_sharded, layer._fuses
        return project(x, weights[name], offsets, config.recipe, config.emulate, *options)

    return route(layer, weights["down_proj"].shape[0], hidden_states, top_k_index, top_k_weights, multiply)
