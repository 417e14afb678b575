import copy
import warnings

import numpy as np
import pytest

import mixprec as mxp
from support.checks import BF16, assert_same_bits, assert_values, normal

OVERFLOW, FORWARD = "a gradient was not finite", "the loss was not finite before scaling"


class Run:
    """One fp16 weight, whose true gradient the caller gives."""

    def __init__(self, backend, scaler, **options):
        self.backend, self.scaler, self.weight = backend, scaler, backend.put(np.float16([1, 1]))
        self.optimizer = mxp.AdamW({"w": self.weight}, **options)

    def step(self, gradient, loss=1.0):
        self.scaler.scale_loss(self.backend.put(np.float32(loss)))
        scaled = self.scaler.scale_loss(self.backend.put(np.float32([0, 1])))
        with np.errstate(all="ignore"):
            grad = np.float16(self.backend.get(scaled) * np.float32(gradient))
        return self.optimizer.step({"w": self.backend.put(grad)}, self.scaler)


@pytest.mark.parametrize(("gradient", "start", "skips", "end"), [(2, 2**16, 2, 2**14), (100, 2**10, 1, 2**9)])
def test_the_scale_halves_until_the_gradient_fits(library, gradient, start, skips, end):
    run = Run(library, mxp.LossScaler(start))
    assert [run.step(gradient).skipped for _ in range(4)] == [True] * skips + [False] * (4 - skips)
    assert run.scaler.get_scale() == library.get(run.scaler.scale_array) == end


def test_a_skipped_step_is_seen_and_named(library):
    run, scales, weights = Run(library, mxp.LossScaler(growth_interval=2), lr=0.1), [], []
    for gradient in (0.1, np.inf, 0.1, 0.1):
        assert run.step(gradient).nonfinite == ["w"] * (gradient == np.inf)
        scales.append(run.scaler.get_scale())
        weights.append(float(library.get(run.weight)[1]))
    assert scales == [65536, 32768, 32768, 65536]
    assert weights[0] == weights[1] > weights[2]
    assert run.scaler.history == [(1, 65536, 32768, OVERFLOW, "w"), (3, 32768, 65536, "growth", None)]


@pytest.mark.parametrize(("scaled", "unscaled"), [(np.float16(4e-9 * 2**16), 4.0018e-9), (2**-12, 2**-28)])
def test_small_gradients_survive(processor, scaled, unscaled):
    scaler, grad = mxp.LossScaler(), processor.put(np.float16([scaled]))
    result, found = scaler.unscale(grad)
    assert (processor.get(result), processor.get(found)) == (pytest.approx(unscaled, rel=1e-5), False)
    optimizer = mxp.AdamW([processor.put(np.float16([1]))], betas=(0, 0))
    optimizer.step([grad], scaler)
    assert optimizer.state_dict()["state"][0]["exp_avg"] == processor.get(result)


def test_unscale_serves_another_optimizer(kernels, rng):
    scaler = mxp.LossScaler(48)
    grads = {fmt: normal(rng, size, fmt) for fmt, size in [("fp16", 9000), ("bf16", 77), ("fp32", 8200), ("fp64", 3)]}
    for special in (1, np.nan):
        grads["bf16"][70] = special
        result, found = scaler.unscale({key: kernels.put(grad) for key, grad in grads.items()})
        assert_same_bits(kernels.get(found), np.array(special != 1))
        for key, grad in grads.items():
            assert_values(kernels.get(result[key]), grad.astype(np.float32) * np.float32(1 / 48))
        scaler.update(found)
    assert scaler.history == [(1, 48, 24, OVERFLOW, "bf16")]


def test_the_scale_serves_a_backward_pass_before_it_has_met_an_array(library):
    gradient = mxp.mse_loss_backward(mxp.LossScaler(8).scale_array, *(library.put(np.float32([x])) for x in (3, 1)))
    assert_values(library.get(gradient), 32)


def test_a_scale_that_was_left_behind_turns_nan(processor):
    scaler = mxp.LossScaler(8)
    early = scaler.scale_array
    scaler.scale_loss(processor.put(np.float32(1)))
    assert_values(early, np.nan if processor.on_gpu else 8)
    assert processor.get(scaler.scale_array) == 8


def test_gradients_that_come_and_go_keep_their_names():
    scaler, bad = mxp.LossScaler(min_scale=2**16), np.float32([np.inf])
    with pytest.warns(RuntimeWarning, match="'expert 0'"):
        for step in range(600):
            scaler.update(scaler.unscale({"shared": bad[:0], f"expert {step}": bad})[1])
    assert [change.tensor for change in scaler.history] == [f"expert {step}" for step in range(344, 600)]


def test_two_models_keep_their_names(library):
    scaler, good, bad = mxp.LossScaler(), library.put(np.ones(2, BF16)), library.put(np.float16([np.inf]))
    for first, second, name in [(good, bad, "critic"), (bad, good, "actor")]:
        scaler.unscale({"actor": first})
        scaler.unscale({"critic": second})
        scaler.update(True)
        assert scaler.history[-1].tensor == name


@pytest.mark.parametrize(("growth", "backoff", "interval"), [(2, 0.5, 3), (1.7, 0.3, 2)])
def test_the_scale_follows_pytorch(processor, rng, growth, backoff, interval):
    torch = pytest.importorskip("torch")
    theirs, ours = (
        torch.amp.GradScaler("cpu", 1e4, growth, backoff, interval),
        mxp.LossScaler(1e4, growth, backoff, interval, 1e-30),
    )
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0)
    for gradient in rng.choice([3.3, np.inf], 80, p=[0.8, 0.2]).astype(np.float32):
        assert ours.scale_loss(0.7) == theirs.scale(torch.tensor(0.7)).item()
        weight.grad = torch.tensor([gradient])
        theirs.step(optimizer)
        theirs.update()
        unscaled, found = ours.unscale(processor.put(np.array([gradient])))
        ours.update(found)
        assert (processor.get(unscaled), ours.state_dict()) == (weight.grad.item(), theirs.state_dict())
    resumed = mxp.LossScaler(min_scale=1e-30)
    resumed.load_state_dict(theirs.state_dict())
    assert resumed.state_dict() == copy.deepcopy(ours).state_dict() == theirs.state_dict()


def test_the_scale_stops_at_the_floor_and_says_so_once(processor):
    run = Run(processor, mxp.LossScaler())
    with pytest.warns(
        RuntimeWarning, match=r"step 16 .* even at min_scale \(only the gradient 'w' was not finite\).* forward"
    ) as seen:
        for _ in range(300):
            run.step(np.nan)
        assert run.scaler.get_scale() == 1
    assert [each.filename for each in seen] == [__file__]
    assert [change.step for change in run.scaler.history] == list(range(44, 300))
    assert not run.step(1).skipped
    assert np.isfinite(processor.get(run.weight)).all()


def test_a_long_fall_is_reported(processor):
    run = Run(processor, mxp.LossScaler(min_scale=2**-100))
    with pytest.warns(RuntimeWarning, match="step 23 .* 24 steps in a row") as seen:
        for _ in range(30):
            assert run.step(np.nan).skipped
    assert len(seen) == 1


def test_a_forward_overflow_is_recorded(library):
    run = Run(library, mxp.LossScaler())
    with pytest.warns(RuntimeWarning, match="step 0 .* not finite before it was scaled") as seen:
        for _ in range(3):
            run.step(np.nan, loss=np.inf)
        assert [change.reason for change in run.scaler.history] == [FORWARD] * 3
    assert len(seen) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run.step(np.inf, loss=3e38)
        assert run.scaler.history[-1].reason == OVERFLOW


def test_a_gradient_that_overflows_when_unscaled_skips_the_step(processor):
    scaler = mxp.LossScaler(2**-10, min_scale=2**-20)
    assert mxp.AdamW([processor.put(np.ones(2, BF16))]).step([processor.put(np.float32([2**120, 1]))], scaler).skipped
    assert scaler.get_scale() == 2**-11


def test_the_scale_stays_finite(processor):
    run = Run(processor, mxp.LossScaler(2.0**126, growth_interval=1))
    assert [run.step(0).skipped for _ in range(4)] == [False] * 4
    assert run.scaler.get_scale() == 2.0**127


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mxp.LossScaler(0.5), ValueError, "init_scale is 0.5, below min_scale=1.0; lower min_scale"),
        (lambda: mxp.LossScaler(1e39), ValueError, "init_scale is 1e"),
        (lambda: mxp.LossScaler(growth_factor=0.5), ValueError, "growth_factor is 0.5"),
        (lambda: mxp.LossScaler(backoff_factor=2), ValueError, "backoff_factor is 2"),
        (lambda: mxp.LossScaler(growth_interval=0), ValueError, "growth_interval is 0"),
        (lambda: mxp.LossScaler(min_scale=0), ValueError, "min_scale is 0"),
        (lambda: mxp.LossScaler().load_state_dict({}), ValueError, r"state has the keys \[\]"),
        (lambda: mxp.LossScaler().update([True, False]), ValueError, r"found is float64 of shape \(2,\)"),
        (lambda: mxp.LossScaler().update(None), TypeError, "found has type NoneType"),
        (lambda: mxp.LossScaler().unscale([np.ones(2, int)]), TypeError, r"grads\[0\] has dtype int64"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
