"""A linear layer's three products in plain PyTorch: quantise, dequantise, multiply in float64."""

import torch

from .philox import random_bits

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SIGNS = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1], dtype=torch.float64)
_TWO = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64)
HADAMARD = SIGNS[:, None] * _TWO.kron(_TWO).kron(_TWO).kron(_TWO) / 4


def through_fp8(x, dtype, block=None, amax=None):
    x, (rows, columns), largest = x.detach().float(), block or x.shape, torch.finfo(dtype).max
    result = torch.empty_like(x, dtype=torch.float64)
    for top in range(0, x.shape[0], rows):
        for left in range(0, x.shape[1], columns):
            part = x[top : top + rows, left : left + columns]
            m = torch.tensor(largest) / (part.abs().max().clamp(min=1e-30) if amax is None else amax.float())
            result[top : top + rows, left : left + columns] = (part * m).clamp(-largest, largest).to(dtype).double() / m
    return result


def block_amaxes(x, block):
    """For each element, the largest magnitude in its block."""
    amaxes = torch.nn.functional.max_pool2d(x.abs()[None], block, ceil_mode=True)[0]
    return amaxes.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: x.shape[0], : x.shape[1]]


def through_mxfp8(x):
    x = x.detach().double()
    scale = 2 ** (block_amaxes(x, (1, 32)) / 448).log2().ceil().clamp(min=-127)
    return (x / scale).float().to(E4M3).double() * scale


def through_nvfp4(x, block=(1, 16), bits=None):
    """With `bits`, which holds 16 random bits for each element, the codes are rounded stochastically."""
    x = x.detach().float()
    ratio = torch.tensor(2688.0) / x.abs().max()
    scale = (block_amaxes(x, block) * (ratio * (1 / 6))).clamp(max=448).to(E4M3).float() * (1 / ratio)
    magnitude = (x * (1 / scale)).nan_to_num(0).abs().clamp(max=6).double()
    step = torch.where(magnitude < 2, 0.5, torch.where(magnitude < 4, 1, 2))
    steps = (magnitude / step).round() if bits is None else (magnitude / step + bits / 2**16).floor()
    return x.sign() * steps * step * scale


def transformed(x):
    """Each run of 16 in a row times HADAMARD, in bf16. Zeros fill the last run."""
    runs = torch.nn.functional.pad(x.detach().double(), (0, -x.shape[1] % 16)).unflatten(1, (-1, 16))
    return (runs @ HADAMARD).flatten(1).bfloat16()


def noisy_nvfp4(x, generator, draw):
    bits = random_bits(x.shape, generator["seed"], generator["subsequence"], generator["call"] + draw)
    return through_nvfp4(x, bits=torch.from_numpy(bits.astype(float)))


def nvfp4_products(x, w, bias, dy, generator):
    weights = through_nvfp4(w, (16, 16))
    y = through_nvfp4(x) @ weights.T + bias.detach().double()
    dy, dy_t = noisy_nvfp4(dy, generator, 0), noisy_nvfp4(transformed(dy.T), generator, 1)
    return y, dy @ weights, dy_t @ through_nvfp4(transformed(x.T)).T


def products(recipe, x, w, bias, dy, amaxes=(None, None, None), generator=None):
    """The output and the gradients of x and w.

    `amaxes` are those that delayed scaling remembers, and `generator` is the state of an nvfp4 layer's.
    """
    if recipe == "nvfp4":
        return nvfp4_products(x, w, bias, dy, generator)

    def stored(tensor, role):
        if recipe == "bf16":
            return tensor.detach().bfloat16().double()
        if recipe == "blockwise":
            return through_fp8(tensor, E4M3, (128, 128) if role == 1 else (1, 128))
        if recipe == "rowwise":
            return through_fp8(tensor, E4M3, (1, tensor.shape[1]))
        if recipe == "mxfp8":
            return through_mxfp8(tensor)
        return through_fp8(tensor, E5M2 if role == 2 else E4M3, amax=amaxes[role])

    y = stored(x, 0) @ stored(w, 1).T + bias.detach().double()
    return y, stored(dy, 2) @ stored(w.T, 1).T, stored(dy.T, 2) @ stored(x.T, 0).T
