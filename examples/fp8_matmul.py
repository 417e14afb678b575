"""Quantise two matrices to block-scaled fp8 and multiply them: on a GPU if there is one, else on the CPU.

A GPU's results are then compared with `emulate`'s, and any bit that differs is a failure.

fp8_matmul.py
fp8_matmul.py model.safetensors model.embed_tokens.weight model.layers.0.self_attn.q_proj.weight
"""

import argparse
import difflib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

import mixprec as mxp

PROMOTIONS = {"promoted every 128 products": 128, "never promoted": None}


def read_matrix(path: Path, name: str, rows: int | None = None) -> Any:
    try:
        file: Any = safe_open(path, framework="numpy")
    except (OSError, SafetensorError) as error:
        sys.exit(f"{path} cannot be read as a safetensors file: {error}")
    names = file.keys()
    if name not in names:
        sys.exit(f"{path} has no tensor {name!r}; the nearest names are {difflib.get_close_matches(name, names, 3, 0)}")
    tensor = file.get_slice(name)
    shape, dtype = tensor.get_shape(), tensor.get_dtype()
    if len(shape) != 2 or 0 in shape or dtype not in ("F64", "F32", "F16", "BF16"):
        sys.exit(f"{name} is {dtype} of shape {shape}; name a matrix of 16-, 32- or 64-bit floats")
    return tensor[: min(rows or shape[0], shape[0])]


def operands(arguments: argparse.Namespace) -> tuple[Any, Any]:
    if not arguments.file:
        rng = np.random.default_rng(0)
        return rng.standard_normal((arguments.rows, 2048), np.float32), rng.standard_normal((1024, 2048), np.float32)
    x, w = read_matrix(arguments.file, arguments.x, arguments.rows), read_matrix(arguments.file, arguments.w)
    if x.shape[1] != w.shape[1]:
        sys.exit(f"{arguments.x} has {x.shape[1]} columns and {arguments.w} has {w.shape[1]}; x @ w.T needs them equal")
    return x, w


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """A matrix and the milliseconds that it took, once warm. Fetching an element waits for the GPU."""
    mxp.to_host(work()[:1, :1])
    start = time.perf_counter()
    result = work()
    mxp.to_host(result[:1, :1])
    return result, (time.perf_counter() - start) * 1e3


def as_float64(x: Any) -> Any:
    return mxp.to_host(x.dequantize() if isinstance(x, mxp.Quantized) else x).astype(np.float64)


def error(result: Any, exact: Any) -> float:
    return float(np.linalg.norm(as_float64(result) - exact) / np.linalg.norm(exact))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="a safetensors file; without one the data is random")
    parser.add_argument("x", nargs="?", help="the name of the left matrix, (rows, inputs)")
    parser.add_argument("w", nargs="?", help="the name of the weight, (outputs, inputs)")
    parser.add_argument("--rows", type=int, default=1024, help="how many rows of x to take (default 1024)")
    libraries = parser.add_mutually_exclusive_group()
    for name, text in (
        ("numpy", "send NumPy arrays through the GPU"),
        ("cupy", "hold the matrices in CuPy arrays"),
        ("torch", "hold the matrices in PyTorch's CUDA tensors"),
    ):
        libraries.add_argument(f"--{name}", dest="library", action="store_const", const=name, help=text)
    parser.add_argument(
        "--emulate",
        choices=("v100", "a100", "ada", "h100", "b200"),
        help="the GPU to emulate (default: this machine's, or h100 if it has none)",
    )
    arguments = parser.parse_args()
    if arguments.file and not arguments.w:
        parser.error("name two tensors after the file")
    if arguments.rows < 1:
        parser.error("--rows must be 1 or more")
    if arguments.library and not mxp.cuda_available():
        parser.error(f"--{arguments.library} needs a GPU")
    return arguments


def for_the_gpu(x: Any, library: str | None) -> Any:
    if library == "cupy":
        import cupy

        return cupy.asarray(x)
    if library == "torch":
        import torch

        return mxp.asarray(x, like=torch.empty(0, device="cuda"))
    return x if library == "numpy" else mxp.to_device(x)


def compare(results: list[Any], x: Any, w: Any, model: str) -> None:
    """Quantise and multiply again on the CPU, and exit with an error unless every bit is the GPU's."""
    try:
        emulated = [mxp.matmul(mxp.quantize(x, block=(1, 128)), mxp.quantize(w, block=(128, 128)).T, emulate=model)]
    except ValueError as no_model:
        print(f"The GPU's bits are not compared ({no_model}). `mixprec check` tests its kernels without a model.")
        return
    a, b = mxp.quantize(x), mxp.quantize(w).T
    emulated += [mxp.matmul(a, b, out_dtype="fp32", promote_every=each, emulate=model) for each in PROMOTIONS.values()]
    for label, result, expected in zip(("block-scaled", *PROMOTIONS), results, emulated, strict=True):
        words = f"u{expected.itemsize}"
        if wrong := np.count_nonzero(mxp.to_host(result).view(words) != expected.view(words)):
            sys.exit(
                f"The GPU's result ({label}) differs from emulate={model!r} in {wrong} of {expected.size} elements; "
                "run `mixprec check` to learn whether the kernel or the model is wrong"
            )
    print(f"The GPU's results equal emulate={model!r} bit for bit")


def main() -> None:
    arguments = parse_arguments()
    x, w = on_host = operands(arguments)
    exact = as_float64(x) @ as_float64(w).T
    on_gpu = mxp.cuda_available()
    if on_gpu:
        x, w = (for_the_gpu(each, arguments.library) for each in on_host)
    device = "cuda" if arguments.library == "numpy" else None  # Other arrays are computed where they live.
    place = f"on the {'GPU' if on_gpu else 'CPU'}, in arrays of {type(x).__module__.split('.')[0]}"
    print(f"{tuple(x.shape)} @ {tuple(w.shape)}.T {place}")

    weight = mxp.quantize(w, block=(128, 128), device=device)
    y, milliseconds = timed(lambda: mxp.matmul(mxp.quantize(x, block=(1, 128), device=device), weight.T, device=device))
    print(f"Quantising x in 1x128 tiles and multiplying by 128x128 blocks of w took {milliseconds:.2f} ms")
    print(f"Error against the float64 product, in Frobenius norm: {error(y, exact):.2%}")

    # Only scales that are constant along K let a sum stay in the tensor core.
    a, b = mxp.quantize(x, device=device), mxp.quantize(w, device=device).T
    exact, results = as_float64(a) @ as_float64(b), [y]
    emulate = None if on_gpu else arguments.emulate or "h100"
    summer = f"an emulated {emulate.upper()}" if emulate else "this GPU"
    print(f"Error from summing alone, with one scale a tensor, on {summer}:")
    for label, every in PROMOTIONS.items():
        results.append(mxp.matmul(a, b, out_dtype="fp32", promote_every=every, emulate=emulate, device=device))
        print(f"  {label:<28} {error(results[-1], exact):.4%}")
    if on_gpu:
        compare(results, *on_host, arguments.emulate or "auto")


if __name__ == "__main__":
    main()
