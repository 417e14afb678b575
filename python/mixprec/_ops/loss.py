"""Cross-entropy and the mean squared error."""

from .. import _native
from .._core.arrays import Array
from .._core.formats import FormatLike


def cross_entropy(
    logits: Array,
    targets: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """``-log_softmax(logits)`` at each row's target, worked out in float32. No probability is stored.

    Args:
        logits: Of shape ``(..., classes)``.
        targets: int32 or int64 class numbers of shape ``(...)``, or a list of them.
        ignore_index: A row with this target has loss 0 and does not count toward the mean.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. The mean of no rows is NaN.
        out: Where to write.
        out_dtype: The result's dtype. By default it is `out`'s, else float32.

    Raises:
        ValueError: If a target on the host is out of range. One on a GPU gives NaN instead.
    """
    return _native.cross_entropy(logits, targets, ignore_index, reduction, out, out_dtype)


def cross_entropy_backward(
    dloss: Array,
    logits: Array,
    targets: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """The gradient of the logits. It is zero in a finite row that is ignored.

    Args:
        dloss: The gradient of the loss: a number, or an array of one element such as a loss scale. With
            ``reduction="none"`` it may also have the shape of `targets`.
        logits: As given to `cross_entropy`, like `targets`, `ignore_index` and `reduction`.
        out: Where to write. It may be `logits` itself.
        out_dtype: The result's dtype. By default it is `out`'s, else `logits`'s.
    """
    return _native.cross_entropy_backward(dloss, logits, targets, ignore_index, reduction, out, out_dtype)


def mse_loss(
    x: Array,
    target: Array,
    *,
    reduction: str = "mean",
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """``(x - target)**2``, worked out in float32 and reduced in a fixed order.

    Args:
        x: A floating-point array with any strides.
        target: Of the same shape, in any floating-point dtype. It is not broadcast.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. The mean of nothing is NaN.
        out: Where to write.
        out_dtype: The result's dtype. By default it is `out`'s, else float32.
    """
    return _native.mse_loss(x, target, reduction, out, out_dtype)


def mse_loss_backward(
    dloss: Array,
    x: Array,
    target: Array,
    *,
    reduction: str = "mean",
    out: Array | None = None,
    out_dtype: FormatLike | None = None,
) -> Array:
    """The gradient of `x`, by default in its dtype. That of `target` is the negative.

    `dloss` is a number, or an array of one element such as a loss scale. With ``reduction="none"`` it may also
    have the shape of `x`.
    """
    return _native.mse_loss_backward(dloss, x, target, reduction, out, out_dtype)
