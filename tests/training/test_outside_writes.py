"""Weights that are written between two steps of AdamW, and the masters and remainders that they leave behind."""

import copy

import numpy as np
import pytest

import mixprec as mxp
from reference import adamw
from support import backends
from support.checks import BF16, assert_same_bits, assert_values, normal

SETTINGS = {"lr": 2e-3, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}
each_update = pytest.mark.parametrize("update", ["master", "kahan", "stochastic", "nearest"])


def rewritten(rng, weights):
    """New values, a clamp, a mask, a nudge to the next value, or the same again."""
    chosen = rng.random(weights.shape) < 0.5
    kinds = [
        normal(rng, weights.shape) * 10.0 ** rng.integers(-3, 2),
        np.clip(weights.astype(np.float32), -0.5, 0.5),
        np.where(chosen, weights, np.zeros_like(weights)),
        np.where(chosen, weights, np.nextafter(weights, weights + weights)),
        weights,
    ]
    return kinds[rng.integers(len(kinds))].astype(weights.dtype)


class CoreRun:
    def __init__(self, backend, weights, update):
        self.backend, self.update, self.arrays = backend, update, [backend.put(each) for each in weights]
        self.renew()

    def renew(self):
        self.optimizer = mxp.AdamW(self.arrays, **SETTINGS, update=self.update, seed=3)

    def weights(self):
        return [self.backend.get(each) for each in self.arrays]

    def write(self, _, weights):
        for array, values in zip(self.arrays, weights, strict=True):
            mxp.cast(self.backend.put(values), values.dtype, out=array)

    def step(self, grads):
        self.optimizer.step([self.backend.put(grad) for grad in grads])

    def extras(self, saved, name):
        return [state.get(name) for state in saved["state"]]


class TorchRun:
    def __init__(self, backend, weights, update):
        self.backend, self.update, self.torch = backend, update, backend.torch
        self.model = self.torch.nn.ParameterList(backend.put(each) for each in weights)
        self.renew()

    def renew(self):
        self.optimizer = pytest.importorskip("mixprec.torch").AdamW(self.model, **SETTINGS, update=self.update, seed=3)

    def weights(self):
        return [self.backend.get(each.detach()) for each in self.model]

    def write(self, rng, weights):
        torch, tensors = self.torch, [self.backend.put(each) for each in weights]
        routes = [
            torch.no_grad()(torch.Tensor.copy_),
            lambda p, values: p.data.copy_(values),
            lambda p, values: setattr(p, "data", values),
            lambda p, values: torch.nn.utils.vector_to_parameters(values.flatten(), [p]),
            lambda p, values: torch.from_dlpack(p.detach()).copy_(values),
            lambda p, values: p.untyped_storage().copy_(values.untyped_storage()),
            lambda p, values: mxp.cast(values, values.dtype, out=p.data),
            lambda p, values: torch.nn.ParameterList([p]).load_state_dict({"0": values}),
        ]
        for parameter, values in zip(self.model, tensors, strict=True):
            routes[rng.integers(len(routes))](parameter, values)

    def step(self, grads):
        for parameter, grad in zip(self.model, grads, strict=True):
            parameter.grad = self.backend.put(grad).to(parameter.dtype)
        self.optimizer.step()

    def extras(self, saved, name):
        return [self.backend.get(state[name]) if name in state else None for state in saved["state"].values()]


def interleave(kind, backend, update, rng, actions):
    start = [normal(rng, shape, fmt) for shape, fmt in [((5, 16), "bf16"), ((67,), "fp16"), ((3,), "fp32")]]
    models = [adamw.AdamW(each, place, update, "fp32", 3, **SETTINGS) for place, each in enumerate(start)]
    run, checkpoint, has_stepped = kind(backend, start, update), None, False
    for action in [
        "step",
        "save",
        *rng.choice(["step", "step", "skip", "write", "write", "swap", "save", "load"], actions),
    ]:
        if action in ("step", "skip"):
            grads = [normal(rng, each.shape).astype(each.dtype) for each in start]
            grads[2][0] = np.inf if action == "skip" else 1
            run.step(grads)
            for model, grad in zip(models, grads, strict=True) if action == "step" else ():
                model.step(grad.astype(np.float32))
            has_stepped = True
        elif action == "write":
            for model in models:
                model.weights = rewritten(rng, model.weights)
            run.write(rng, [model.weights for model in models])
        elif action == "swap":  # As for an evaluation and a checkpoint with averaged weights.
            run.write(rng, start)
            run.optimizer.state_dict()
            run.write(rng, [model.weights for model in models])
        elif action == "save":
            checkpoint = copy.deepcopy([run.optimizer.state_dict(), models])
            for model in checkpoint[1] if has_stepped else ():
                model.master, model.remainder = model.taken_up()
            for name in ("master", "remainder"):
                for extra, model in zip(run.extras(checkpoint[0], name), checkpoint[1], strict=True):
                    if extra is not None:
                        assert_values(extra, getattr(model, name))
        else:
            (saved, models), has_stepped = copy.deepcopy(checkpoint), False
            if rng.integers(2):
                run.renew()
            if weights_first := rng.integers(2):
                run.write(rng, [model.weights for model in models])
            run.optimizer.load_state_dict(saved)
            run.optimizer.load_state_dict(run.optimizer.state_dict())
            if not weights_first:
                run.write(rng, [model.weights for model in models])
        for weights, model in zip(run.weights(), models, strict=True):
            assert_same_bits(weights, model.weights)


@each_update
def test_steps_writes_saves_and_loads_in_any_order(processor, rng, update):
    interleave(CoreRun, processor, update, rng, 60 if processor.on_gpu else 300)


@each_update
@pytest.mark.parametrize("backend", backends.cases(backends.Torch, backends.TorchCuda), indirect=True)
def test_pytorchs_parameters_in_any_order(backend, rng, update):
    interleave(TorchRun, backend, update, rng, 60 if backend.on_gpu else 300)


def in_runs(cases):
    """Each case fills a whole group of a CPU kernel, and then they come side by side."""
    cases = np.float32(cases)
    return np.concatenate([np.repeat(cases, 64, axis=0), cases])


def start_of_step(backend, update, weights, extra):
    """The weights after a step that adds nothing, and the masters or remainders that a state dict shows before it."""
    array, name = backend.put(weights), "master" if update == "master" else "remainder"
    optimizer, zeros = mxp.AdamW([array], 0, update=update), np.zeros(weights.shape, np.float32)
    state = optimizer.state_dict()
    optimizer.load_state_dict({**state, "state": [{**state["state"][0], name: extra}]})
    assert optimizer.step([backend.put(zeros + np.nan)]).skipped
    before = optimizer.state_dict()["state"][0][name]
    optimizer.step([backend.put(zeros)])
    return backend.get(array), before, optimizer.state_dict()["state"][0][name]


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bf16", "fp16"])
def test_which_masters_are_kept(kernels, dtype):
    info, nan = mxp.finfo(dtype), np.uint32(0x7FFF_FFFF).view(np.float32)
    half, tiny = info.eps / 2, info.smallest_subnormal / 4
    kept = [(1, 1 + half), (1, 1 - half / 2), (-0.0, -tiny), (0, tiny), (np.inf, 3.4e38)]
    dropped = [(1 + 2 * half, 1 + half), (1, 1 - 0.6 * half), (0, -tiny), (-0.0, 0), (1, -1), (np.inf, 1), (2, np.inf)]
    dropped += [(1 + 2 * half, 1 + 3 * half), (np.inf, np.uint32(0x7F80_0001).view(np.float32))]
    dropped += [(np.nan, 1), (-0.0, nan), (0, -nan), (3, np.nan)]
    weights, masters = in_runs(kept + dropped).T
    expected = in_runs([master for _, master in kept] + [weight for weight, _ in dropped])
    after_weights, before, after = start_of_step(kernels, "master", weights.astype(dtype), masters.copy())
    for actual, wanted in ((after_weights, weights), (before, expected), (after, expected)):
        assert_values(actual, wanted)
        assert (np.signbit(actual) == np.signbit(wanted)).all()


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bf16", "fp16"])
def test_which_remainders_are_kept(kernels, dtype):
    half = mxp.finfo(dtype).eps / 2
    kept = [(1, half), (1, -half / 2), (-3, half), (1 + 2 * half, half * (1 - 2**-8))]
    dropped = [(1, half * (1 + 2**-7)), (1, -half), (0, half), (2, np.nan), (2, -np.inf)]
    weights, remainders = in_runs(kept + dropped).T
    expected = in_runs([remainder for _, remainder in kept] + [0] * len(dropped))
    results = start_of_step(kernels, "kahan", weights.astype(dtype), remainders.astype(BF16))
    for actual, wanted in zip(results, (weights, expected, expected), strict=True):
        assert_values(actual, wanted)


@pytest.mark.parametrize("fmt", ["bf16", "fp16"])
def test_a_step_never_drops_a_remainder_of_its_own(kernels, rng, fmt):
    """Each finite weight has the largest remainder that a step can leave, on each side."""
    weights = np.arange(1 << 16, dtype=np.uint16).view(normal(rng, 1, fmt).dtype)
    with np.errstate(all="ignore"):
        weights = weights[(abs(weights.astype(np.float32)) < mxp.finfo(fmt).max) & (weights != 0)]
    sides = np.repeat([np.inf, -np.inf], weights.size).astype(weights.dtype)
    weights = np.tile(weights, 2)
    remainders = ((np.nextafter(weights, sides).astype(np.float64) - weights.astype(np.float64)) / 2).astype(BF16)
    after_weights, before, after = start_of_step(kernels, "kahan", weights, remainders)
    assert_values(before, remainders)
    assert_values(
        after_weights.astype(np.float64) + after.astype(np.float64),
        weights.astype(np.float64) + remainders.astype(np.float64),
    )
