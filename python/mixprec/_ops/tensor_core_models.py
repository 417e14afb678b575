"""The tensor-core models that `emulate` names, and the GPUs that each one fits."""

from .. import _native
from .._core.arguments import choice, listing
from .._core.device import gpu_count

GPUS = dict(_native.TensorCoreModel.__members__)

_BY_CAPABILITY = {70: "v100", 80: "a100", 86: "a100", 87: "a100", 89: "ada", 90: "h100", 100: "b200"}
_NAMES = {name: name for name in (*GPUS, "auto")}


def model_of(device: int) -> str | None:
    """What `emulate` calls this GPU, or None if it has no model of it."""
    return _BY_CAPABILITY.get(_native.device_info(device)[1])


def named_model(function: str, emulate: object) -> str:
    """The key of `GPUS` that a caller's `emulate` stands for. "auto" is the model of the current GPU."""
    name = choice(function, "emulate", emulate, _NAMES)
    if name != "auto":
        return name
    count, reason = gpu_count()
    if count == 0:
        raise ValueError(f"{function}: emulate='auto' needs a GPU, but {reason}, or pass {listing(GPUS)}")
    device = _native.current_device()
    model = model_of(device)
    if model is None:
        raise ValueError(
            f"{function}: emulate is 'auto', but there is no model of {_native.device_info(device)[0]}; "
            f"pass {listing(GPUS)} for the bits of another GPU"
        )
    return model
