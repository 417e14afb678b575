"""A linear layer's three products in plain PyTorch: quantise, dequantise, multiply in float64."""

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def through_fp8(x, dtype, block=None, amax=None):
    x, (rows, columns), largest = x.detach().float(), block or x.shape, torch.finfo(dtype).max
    result = torch.empty_like(x, dtype=torch.float64)
    for top in range(0, x.shape[0], rows):
        for left in range(0, x.shape[1], columns):
            part = x[top : top + rows, left : left + columns]
            m = torch.tensor(largest) / (part.abs().max().clamp(min=1e-30) if amax is None else amax.float())
            result[top : top + rows, left : left + columns] = (part * m).clamp(-largest, largest).to(dtype).double() / m
    return result


def products(recipe, x, w, bias, dy, amaxes=(None, None, None)):
    """The output and the gradients of x and w. `amaxes` are those that delayed scaling remembers."""

    def stored(tensor, role):
        if recipe == "bf16":
            return tensor.detach().bfloat16().double()
        if recipe == "blockwise":
            return through_fp8(tensor, E4M3, (128, 128) if role == 1 else (1, 128))
        return through_fp8(tensor, E5M2 if role == 2 else E4M3, amax=amaxes[role])

    y = stored(x, 0) @ stored(w, 1).T + bias.detach().double()
    return y, stored(dy, 2) @ stored(w.T, 1).T, stored(dy.T, 2) @ stored(x.T, 0).T
