"""Small modules in the forms that `convert` fuses. They are here so that pickles and other processes can find them."""

from support.torch_tools import mxt, torch

WIDTH = 37


class Mlp(torch.nn.Module):
    def __init__(self, bias=False, activation=torch.nn.SiLU):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(WIDTH, 136, bias) for _ in range(2))
        self.down, self.activation = torch.nn.Linear(136, WIDTH, bias), activation()

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Branches(torch.nn.Module):
    """Three layers on one input, as in attention."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        q = self.q(x).view(x.shape)
        k, v = self.k(x), self.v(x)
        return q * k + v


def block(recipe="blockwise", dtype=torch.float32, **options):
    torch.manual_seed(0)
    return mxt.convert(torch.nn.Sequential(Branches(), Mlp()).to(dtype), recipe, **options)
