"""A small language model with its backward pass written out, for NumPy or CuPy arrays. train_numpy.py trains it.

It embeds the last few bytes side by side, passes them through residual MLP blocks, and predicts the next byte.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import mixprec as mxp

BYTES, CONTEXT = 256, 16

Arrays = dict[str, Any]
# From the gradient of a layer's output to that of its input. It leaves its weights' gradients in a dict.
Backward = Callable[[Any, Arrays], Any]


def initial_weights(width: int, blocks: int, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    weights = {"embedding": rng.standard_normal((BYTES, width // CONTEXT), np.float32)}
    matrices = {"head": (BYTES, width)}
    for block in range(blocks):
        matrices |= {f"{block}.up": (4 * width, width), f"{block}.down": (width, 4 * width)}
    for name, shape in matrices.items():
        weights[name] = rng.standard_normal(shape, np.float32) / np.float32(2 * shape[1] ** 0.5)
    return weights | {f"{name}.norm": np.ones(width, np.float32) for name in (*range(blocks), "head")}


class Model:
    """Products and what lies between them are in `fmt`. The residual stream, norms and the loss are in float32.

    Args:
        fmt: ``"fp32"``, ``"bf16"`` or ``"fp16"``.
        fp8: Quantise the operands of the blocks' products to e4m3, as DeepSeek-V3 does.
    """

    def __init__(self, weights: Arrays, fmt: str, fp8: bool, xp: Any) -> None:
        self.weights, self.fmt, self.fp8 = weights, fmt, fp8
        self.one_hot = mxp.cast(xp.eye(BYTES, dtype=np.float32), fmt)

    def loss(self, contexts: Any, targets: Any) -> tuple[Any, Callable[[Any], Arrays]]:
        """The mean cross-entropy, and a function from the loss scale to the scaled gradients."""
        embedding = self.weights["embedding"]
        stream = mxp.cast(embedding[contexts].reshape(len(contexts), -1), "fp32")
        blocks = []
        for block in range(sum(name.endswith(".up") for name in self.weights)):
            change, backward = self._chain(
                stream, self._norm(block), self._linear(f"{block}.up"), self._relu, self._linear(f"{block}.down")
            )
            stream = mxp.accumulate(stream.copy(), change)
            blocks.append(backward)
        logits, head = self._chain(stream, self._norm("head"), self._linear("head"))

        def gradients(scale: Any) -> Arrays:
            grads: Arrays = {}
            d_stream = head(mxp.cross_entropy_backward(scale, logits, targets), grads)
            for backward in reversed(blocks):
                mxp.accumulate(d_stream, backward(mxp.cast(d_stream, self.fmt), grads))
            # A product adds each byte's gradients in a fixed order, which a scatter on a GPU would not.
            d_embedded = mxp.cast(d_stream, self.fmt).reshape(-1, embedding.shape[1])
            grads["embedding"] = self._product(self.one_hot[contexts.ravel()].T, d_embedded)
            return grads

        return mxp.cross_entropy(logits, targets), gradients

    def _product(self, a: Any, b: Any) -> Any:
        return mxp.matmul(a, b, out_dtype=self.fmt)

    def _chain(self, x: Any, *layers: Callable[[Any], tuple[Any, Backward]]) -> tuple[Any, Backward]:
        backwards = []
        for layer in layers:
            x, each = layer(x)
            backwards.append(each)

        def backward(dy: Any, grads: Arrays) -> Any:
            for each in reversed(backwards):
                dy = each(dy, grads)
            return dy

        return x, backward

    def _norm(self, owner: object) -> Callable[[Any], tuple[Any, Backward]]:
        name = f"{owner}.norm"

        def forward(x: Any) -> tuple[Any, Backward]:
            def backward(dy: Any, grads: Arrays) -> Any:
                dx, grads[name] = mxp.rms_norm_backward(dy, x, self.weights[name])
                return dx

            return mxp.rms_norm(x, self.weights[name], out_dtype=self.fmt), backward

        return forward

    def _linear(self, name: str) -> Callable[[Any], tuple[Any, Backward]]:
        def both_ways(x: Any, block: tuple[int, int]) -> Any:
            return mxp.quantize_with_transpose(x, block=block) if self.fp8 and name != "head" else (x, x.T)

        def forward(x: Any) -> tuple[Any, Backward]:
            (x, x_t), (w, w_t) = both_ways(x, (1, 128)), both_ways(self.weights[name], (128, 128))

            def backward(dy: Any, grads: Arrays) -> Any:
                dy, dy_t = both_ways(dy, (1, 128))
                grads[name] = self._product(dy_t, x_t.T)
                return self._product(dy, w_t.T)

            return self._product(x, w.T), backward

        return forward

    @staticmethod
    def _relu(x: Any) -> tuple[Any, Backward]:
        """On the bits, since NumPy is slow at 16-bit floats: a sign bit spreads into a mask."""
        integers = f"i{x.dtype.itemsize}"
        kept = ~(x.view(integers) >> (8 * x.dtype.itemsize - 1))

        def masked(values: Any, grads: Arrays | None = None) -> Any:
            return (values.view(integers) & kept).view(x.dtype)

        return masked(x), masked
