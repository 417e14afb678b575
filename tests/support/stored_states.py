"""Every stateful class part-way through a run, for test_stored_states.py.

Run as a program under a release, it writes that release's states, pickles and next results to the file it is given.
"""

import pickle
import sys

import ml_dtypes
import numpy as np
import torch

import mixprec as mxp
import mixprec.torch as mxt


def values(seed, shape=(3, 5)):
    """Small multiples of 1/16, from no library's random numbers."""
    return ((np.arange(np.prod(shape)).reshape(shape) * (7 + 2 * seed) % 31 - 15) / 16).astype(np.float32)


class Case:
    """`make` returns the objects, and `step` advances them and returns what a user would see."""

    def state(self, parts):
        return [part.state_dict() if hasattr(part, "state_dict") else part for part in parts]

    def load(self, parts, states):
        for part, state in zip(parts, states, strict=True):
            if hasattr(part, "load_state_dict"):
                part.load_state_dict(state)
            else:
                part[...] = state


class CoreTraining(Case):
    def __init__(self, **options):
        self.options = options

    def make(self):
        weight = values(0).astype(ml_dtypes.bfloat16)
        return [weight, mxp.AdamW({"w": weight}, 0.003, seed=5, **self.options), mxp.LossScaler(64, growth_interval=2)]

    def step(self, parts, seed):
        weight, optimizer, scaler = parts
        optimizer.step({"w": values(seed) * scaler.get_scale()}, scaler)
        return [weight.astype(np.float32), scaler.get_scale()]


class CoreCasts(Case):
    def make(self):
        return [mxp.DelayedScaling("e5m2", history=4, margin=1), mxp.Generator(9, 2)]

    def step(self, parts, seed):
        scaling, generator = parts
        quantized = scaling.quantize(values(seed) / (1 + seed), rounding="stochastic", rng=generator)
        scaling.update()
        return [quantized.dequantize()]


class TorchTraining(CoreTraining):
    def make(self):
        weight = torch.nn.Parameter(torch.tensor(values(0)).bfloat16())
        optimizer = mxt.AdamW([("w", weight)], 0.003, max_grad_norm=1, **self.options)
        return [torch.nn.ParameterList([weight]), optimizer, mxt.GradScaler(64, growth_interval=2)]

    def step(self, parts, seed):
        (weight,), optimizer, scaler = parts
        scaler.scale((weight.float() * torch.tensor(values(seed))).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return [weight.detach().float().numpy(), scaler.get_scale()]


class Layer(Case):
    """Its inputs shrink from step to step, so a delayed layer that has lost its histories gives other bits."""

    def __init__(self, recipe):
        self.recipe = recipe

    def make(self):
        model = torch.nn.Sequential(mxt.Linear(5, 4, bias=False, recipe=self.recipe, emulate="h100"))
        model.load_state_dict({"0.weight": torch.tensor(values(0, (4, 5)))})
        return [model]

    def step(self, parts, seed):
        x = torch.tensor(values(seed) / (1 + seed), requires_grad=True)
        y = parts[0](x)
        y.backward(torch.tensor(values(seed, (3, 4)) / (1 + seed)))
        return [y.detach().numpy(), x.grad.numpy()]

    def state(self, parts):
        return [parts[0].state_dict(), mxt.scaling_state_dict(parts[0])]

    def load(self, parts, states):
        parts[0].load_state_dict(states[0])
        mxt.load_scaling_state_dict(parts[0], states[1])


_STORAGES = [("master", "fp32"), ("kahan", "bf16"), ("stochastic", "bf16")]
CASES = {
    **{f"AdamW {update}": CoreTraining(update=update, moments=moments) for update, moments in _STORAGES},
    **{f"torch.AdamW {update}": TorchTraining(update=update, moments=moments) for update, moments in _STORAGES},
    "DelayedScaling and Generator": CoreCasts(),
    **{f"Linear {recipe}": Layer(recipe) for recipe in ("bf16", "current", "delayed", "blockwise")},
}
BEFORE, AFTER = range(1, 4), range(4, 10)


def record(case):
    parts = case.make()
    for seed in BEFORE:
        case.step(parts, seed)
    stored = {"states": pickle.dumps(case.state(parts)), "objects": pickle.dumps(parts)}
    return stored | {"results": [case.step(parts, seed) for seed in AFTER]}


if __name__ == "__main__":
    with open(sys.argv[1], "wb") as file:
        pickle.dump({name: record(case) for name, case in CASES.items()}, file)
