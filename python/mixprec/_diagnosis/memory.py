"""The memory that training takes."""

from .._core.arguments import integer
from .._core.formats import WIDE, FormatLike, named_type
from .._training.settings import Storage


def training_memory(
    n_params: float,
    *,
    weights: FormatLike = "bf16",
    grads: FormatLike | None = None,
    update: str = "master",
    moments: FormatLike = "fp32",
) -> dict[str, int]:
    """The bytes that `AdamW` training holds for a model's parameters. Activations come on top.

    Args:
        n_params: A whole number, which may be written as ``7e9``.
        weights: ``"fp32"``, ``"bf16"`` or ``"fp16"``.
        grads: Likewise; by default, the weights' format.
        update: As for `AdamW`.
        moments: As for `AdamW`.

    Returns:
        The bytes of ``"weights"``, ``"gradients"``, ``"moments"``, ``"master"`` weights, Kahan's ``"remainder"``, and
        their ``"total"``.
    """
    function = "training_memory"
    is_whole = isinstance(n_params, float) and n_params.is_integer()
    count = integer(function, "n_params", int(n_params) if is_whole else n_params, 0, 10**18)
    weight_type = named_type(function, "weights", weights, WIDE)
    grad_type = weight_type if grads is None else named_type(function, "grads", grads, WIDE)
    kept = {name: type_.dtype for name, type_ in Storage.checked(function, update, moments).arrays(weight_type).items()}
    parts = {
        "weights": weight_type.dtype.itemsize,
        "gradients": grad_type.dtype.itemsize,
        "moments": kept["exp_avg"].itemsize + kept["exp_avg_sq"].itemsize,
        **{name: kept[name].itemsize if name in kept else 0 for name in ("master", "remainder")},
    }
    return {name: count * size for name, size in {**parts, "total": sum(parts.values())}.items()}
