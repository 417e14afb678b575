import contextlib
import copy
import math
import pickle
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from reference import adamw
from reference.rounding import values
from support import backends
from support.checks import BF16, assert_same_bits, assert_values, normal, views_for

UPDATES = ["master", "stochastic", "kahan", "nearest"]
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6}
# Each weight's shape and format, and its gradient's format.
MODEL = [
    ((3, 3000), "bf16", "bf16"),
    ((0, 4), "bf16", "bf16"),
    ((131,), "fp16", "fp32"),
    ((), "bf16", "fp16"),
    ((8, 40), "fp32", "bf16"),
    ((2048,), "fp16", "fp16"),
    ((9, 8), "fp32", "fp64"),
]


def put_all(backend, arrays):
    return [backend.put(array) for array in arrays]


def one_weight(backend, value, dtype=BF16, size=1, **options):
    weight = backend.put(np.full(size, value, dtype))
    return weight, mxp.AdamW([weight], **options)


@pytest.mark.parametrize("moments", ["fp32", "bf16"])
@pytest.mark.parametrize("update", UPDATES)
def test_steps_give_the_bits_of_the_formula(kernels, rng, update, moments):
    weights, decays = [normal(rng, shape, fmt) for shape, fmt, _ in MODEL], [0.1 * i for i in range(len(MODEL))]
    models = [adamw.AdamW(w, i, update, moments, 5, **SETTINGS, weight_decay=decays[i]) for i, w in enumerate(weights)]
    weights, loss_scale = put_all(kernels, weights), mxp.LossScaler(48)
    options = {"update": update, "moments": moments, "seed": 5, "weight_decay": decays, "max_grad_norm": 3}
    optimizer = mxp.AdamW(weights, **SETTINGS, **options)
    for size in (1, 8, 0.5):
        grads = [(normal(rng, shape) * size).astype(normal(rng, 1, fmt).dtype) for shape, _, fmt in MODEL]
        result = optimizer.step(put_all(kernels, grads), loss_scale)
        grads = [grad.astype(np.float32) * np.float32(1 / 48) for grad in grads]
        norm = math.sqrt(sum(np.sum(values(grad) ** 2) for grad in grads))
        assert (result.skipped, result.grad_norm, result.nonfinite) == (False, np.float32(norm), [])
        for model, grad, weight, state in zip(models, grads, weights, optimizer.state_dict()["state"], strict=True):
            model.step(grad * np.float32(min(3 / (norm + 1e-6), 1)))
            assert_same_bits(kernels.get(weight), model.weights)
            assert_values(state["exp_avg"], model.first)
            assert_values(state["exp_avg_sq"], model.second)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_tensors_have_the_same_bits_everywhere(processor, rng, threads):
    def run(backend):
        arrays = put_all(backend, weights)
        optimizer = mxp.AdamW(arrays, update="stochastic", max_grad_norm=1)
        optimizer.step(put_all(backend, grads))
        return [backend.get(each) for each in arrays], optimizer.state_dict()["state"]

    weights, grads = ([normal(rng, n, "bf16") for n in [*range(420), 200_000]] for _ in range(2))
    expected, before = run(backends.NumPy()), mxp.get_num_threads()
    mxp.set_num_threads(threads)
    try:
        np.testing.assert_equal(run(processor), expected)
    finally:
        mxp.set_num_threads(before)


def test_float32_follows_pytorch(processor, rng):
    torch = pytest.importorskip("torch")
    start = normal(rng, 3000)
    theirs, ours = torch.tensor(start, requires_grad=True), processor.put(start)
    baseline, optimizer = (
        torch.optim.AdamW([theirs], lr=0.01, weight_decay=0.1),
        mxp.AdamW([ours], 0.01, weight_decay=0.1),
    )
    for step in range(100):
        grad = normal(rng, 3000, spread=4)
        theirs.grad = torch.tensor(grad)
        optimizer.lr = baseline.param_groups[0]["lr"] = 0.01 * (1 - step / 200)
        baseline.step()
        optimizer.step([processor.put(grad)])
    expected = theirs.detach().numpy()
    assert np.linalg.norm(processor.get(ours) - expected) < 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize(("update", "final"), [("nearest", 1), ("master", 1.1), ("kahan", 1.1), ("stochastic", 1.1)])
def test_a_thousand_updates_below_the_last_place(processor, update, final):
    weight, optimizer = one_weight(processor, 1, size=512, lr=1e-4, weight_decay=0, update=update)
    grads = [processor.put(np.full(512, -1, BF16))]
    for _ in range(1000):
        optimizer.step(grads)
    assert values(processor.get(weight)).mean() == pytest.approx(final, abs=0 if update == "nearest" else 0.006)
    if update == "master":
        assert optimizer.state_dict()["state"][0]["master"] == pytest.approx(1.1, abs=1e-4)


@pytest.mark.parametrize(
    ("start", "change", "dtype", "end"),
    [
        (0.02, 3e-5, BF16, 0.02001953125),
        (0.02, 1e-4, BF16, 0.02001953125 + 2**-13),
        (0.5, 1e-5, BF16, 0.5),
        (1, 1e-7, np.float16, 1),
        (0.5, 1e-5, np.float32, np.float32(0.50001)),
        (1, 1e-7, np.float32, 1 + 2**-23),
    ],
)
def test_which_updates_are_lost(processor, start, change, dtype, end):
    weight, optimizer = one_weight(processor, start, dtype, lr=change, weight_decay=0, update="nearest")
    optimizer.step([processor.put(np.float32([-1]))])
    assert_values(processor.get(weight), end)


@pytest.mark.parametrize("update", ["master", "stochastic"])
def test_weight_decay_and_the_second_moment_keep_float32(processor, update):
    weight, optimizer = one_weight(processor, 1, size=512, weight_decay=0.1, update=update)
    _, kicked = one_weight(processor, 1, size=512, moments="fp32" if update == "master" else "bf16")
    zeros = [processor.put(np.zeros(512, BF16))]
    kicked.step([processor.put(np.ones(512, BF16))])
    for _ in range(1000):
        optimizer.step(zeros)
        kicked.step(zeros)
    final = optimizer.state_dict()["state"][0].get("master", processor.get(weight))
    assert values(final).mean() == pytest.approx(0.9048, abs=1e-4 if update == "master" else 0.004)
    second = values(kicked.state_dict()["state"][0]["exp_avg_sq"]).mean()
    assert second == pytest.approx(3.68e-4, rel=1e-3 if update == "master" else 0.02)


def test_eps_does_not_vanish_in_fp16(library):
    weight, optimizer = one_weight(library, 1, np.float16, size=2, weight_decay=0)
    optimizer.step([library.put(np.float16([0, 1e-4]))])
    assert_values(library.get(weight), np.float16([1, 0.999]))


def test_sixteen_bytes_a_parameter():
    weight, optimizer = one_weight(backends.NumPy(), 1, size=10)
    assert 2 * weight.nbytes + sum(array.nbytes for array in optimizer.state_dict()["state"][0].values()) == 160


@pytest.mark.parametrize(("grad", "norm"), [([0, 0], 0), ([3e25, 4e25], 5e25)])
def test_clipping_at_the_extremes(processor, grad, norm):
    _, optimizer = one_weight(processor, 1, size=2, betas=(0, 0), max_grad_norm=1)
    result = optimizer.step([processor.put(np.float32(grad))])
    assert (result.skipped, result.grad_norm, optimizer.state_dict()["step"]) == (False, pytest.approx(norm), 1)
    assert optimizer.state_dict()["state"][0]["exp_avg"] == pytest.approx(np.float32(grad) / (norm or 1))


@pytest.mark.parametrize("special", [np.inf, np.nan])
@pytest.mark.parametrize("update", ["master", "kahan"])
def test_a_skipped_step_changes_nothing(library, rng, update, special):
    weights = {name: library.put(normal(rng, 9000, "bf16")) for name in "abc"}
    optimizer, grads = mxp.AdamW(weights, update=update), {name: normal(rng, 9000, "fp16") for name in "cba"}
    assert not optimizer.step({name: library.put(grad) for name, grad in grads.items()}).skipped
    before = [library.get(weight).copy() for weight in weights.values()], optimizer.state_dict()
    grads["b"][-1] = grads["c"][[0, 8999]] = special
    result = optimizer.step({name: library.put(grad) for name, grad in grads.items()})
    assert repr(result) == "StepResult(skipped=True, grad_norm=nan, nonfinite=['b', 'c'])"
    np.testing.assert_equal(([library.get(weight) for weight in weights.values()], optimizer.state_dict()), before)


def test_weights_and_gradients_may_be_views(library, rng):
    for view in views_for(library):
        expected, grad = normal(rng, (37, 72), "bf16"), normal(rng, (37, 72), "bf16")
        whole, packed = library.put(expected), view(expected).copy()
        for weight, gradient in ((view(whole), view(library.put(grad))), (packed, view(grad).copy())):
            mxp.AdamW([weight], 0.1, update="stochastic", moments="bf16").step([gradient])
        view(expected)[...] = packed
        assert_same_bits(library.get(whole), expected)


def test_a_gradient_may_be_another_parameters_weights(library):
    """As the gradients of a * b are."""
    a, b = (library.put(np.full(9000, value, np.float32)) for value in (0.25, -0.25))
    optimizer = mxp.AdamW([a, b], 0.5, betas=(0, 0), weight_decay=0)
    optimizer.step([b, a])
    assert_values(library.get(a), 0.75)
    assert_values(library.get(b), -0.75)
    optimizer.lr = 1
    optimizer.step([a, a])
    assert_values(library.get(b), -1.75)
    assert_values(optimizer.state_dict()["state"][1]["exp_avg"], 0.75)


@pytest.mark.parametrize("update", ["master", "kahan"])
def test_sync_master_takes_up_loaded_weights(library, update):
    weight, optimizer = one_weight(library, 1, update=update)
    optimizer.step([library.put(np.float32([1]))])
    mxp.cast(library.put(np.float32([3])), "bf16", out=weight)
    optimizer.sync_master()
    optimizer.lr = 0
    optimizer.step([library.put(np.float32([1]))])
    state = optimizer.state_dict()["state"][0]
    assert (library.get(weight), state.get("master", 3), state.get("remainder", 0)) == (3, 3, 0)


@pytest.mark.parametrize(("update", "moments"), [("master", "fp32"), ("stochastic", "bf16"), ("kahan", "bf16")])
def test_a_resumed_replica_equals_an_unbroken_one(library, rng, tmp_path, update, moments):
    start, options = {"w": normal(rng, 300, "bf16"), "b": normal(rng, 7)}, {"update": update, "moments": moments}
    like = library.put(np.zeros(1))
    grads = [mxp.asarray({key: normal(rng, w.shape) for key, w in start.items()}, like=like) for _ in range(6)]
    unbroken, broken = ({key: library.put(w) for key, w in start.items()} for _ in range(2))
    first, second = (
        mxp.AdamW(each, 0.01, weight_decay={"b": 0, "w": 0.1}, seed=3, **options) for each in (unbroken, broken)
    )
    for step, grad in enumerate(grads):
        if step == 3:
            mxp.save(tmp_path / "run", {"weights": broken, "optimizer": second.state_dict()})
            saved = mxp.load(tmp_path / "run", like=like)
            second = mxp.AdamW(broken := saved["weights"], **options)
            second.load_state_dict(saved["optimizer"])
        first.step(grad)
        mxp.cast([0.1], "bf16", rounding="stochastic")
        second.step(grad)
    np.testing.assert_equal((mxp.to_host(broken), second.state_dict()), (mxp.to_host(unbroken), first.state_dict()))
    assert second.state_dict()["state"]["b"]["exp_avg"].dtype == (BF16 if moments == "bf16" else np.float32)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_its_own_way(duplicate):
    original, grads = one_weight(backends.NumPy(), 1, lr=0.25, weight_decay=0), [np.float32([1])]
    result = original[1].step(grads)
    weight, optimizer = duplicate(original)
    optimizer.step(grads)
    assert (weight, original[0], original[1].state_dict()["state"][0]["master"]) == (0.5, 0.75, 0.75)
    with pytest.raises(TypeError, match="save its values"):
        duplicate(result)


def test_a_master_survives_saving(library):
    _, optimizer = one_weight(library, 1, lr=2**-12, weight_decay=0)
    optimizer.step([library.put(np.float32([-1]))])
    _, resumed = one_weight(library, 1)
    resumed.load_state_dict(optimizer.state_dict())
    assert_same_bits(resumed.state_dict()["state"][0]["master"], np.float32([1 + 2**-12]))


def test_equal_tensors_and_steps_get_independent_noise():
    weights = [np.ones(100_000, BF16) for _ in range(2)]
    optimizer, results = mxp.AdamW(weights, 2**-8, weight_decay=0, update="stochastic"), []
    for _ in range(2):
        optimizer.step([np.full(100_000, -1, BF16)] * 2)
        for weight in weights:
            results.append(weight.copy())
            weight[...] = 1
    for other in results[1:]:
        assert np.mean(results[0] == other) == pytest.approx(0.5, abs=0.008)


W, G = np.ones(3, BF16), np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("params", "options", "error", "message"),
    [
        ([], {}, ValueError, "params has 0 arrays"),
        (3, {}, TypeError, "params has type int; pass a list or a dict"),
        ([W, W[1:]], {}, ValueError, r"params\[1\] overlaps params\[0\]; pass each array once, tied"),
        ({"w": np.ones(3)}, {}, TypeError, r"params\['w'\] has dtype float64, and is changed in place"),
        ([np.broadcast_to(W, (2, 3))], {}, ValueError, r"params\[0\] is read-only"),
        ([W], {"lr": -1}, ValueError, "lr is -1; pass a finite number"),
        ([W], {"lr": math.nan}, ValueError, "lr is nan"),
        ([W], {"lr": "1e-3"}, TypeError, "lr is '1e-3'"),
        ([W], {"betas": 0.9}, TypeError, "betas is 0.9; pass two numbers"),
        ([W], {"betas": (0.9, 1)}, ValueError, r"betas\[1\] is 1; pass a finite number in \[0, 1\)"),
        ([W], {"eps": 0}, ValueError, "eps is 0"),
        ([W], {"weight_decay": [0.1, 0]}, ValueError, "weight_decay has 2 items but params has 1"),
        ([W], {"weight_decay": -0.1}, ValueError, "weight_decay is -0.1"),
        ([W], {"update": "fp32"}, ValueError, "update is 'fp32'; pass 'nearest', 'master'"),
        ([W], {"moments": "fp16"}, ValueError, "moments is 'fp16'; pass 'fp32' or 'bf16'"),
        ([W], {"max_grad_norm": 0}, ValueError, "max_grad_norm is 0"),
        ([W], {"seed": -1}, ValueError, "seed is -1"),
    ],
)
def test_bad_settings(params, options, error, message):
    with pytest.raises(error, match=message):
        mxp.AdamW(params, **options)


@pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")
def test_bad_gradients_and_states_change_nothing():
    weights, loss_scale = {"a": W.copy(), "b": W.copy()}, mxp.LossScaler(growth_interval=1)
    optimizer, other = mxp.AdamW(weights, 0.5), mxp.AdamW({"a": W.copy(), "b": W.copy()})
    other.step({"a": G, "b": G})
    before, state = optimizer.state_dict(), other.state_dict()
    for grads, error, message in [
        ([G, G], TypeError, "pass a dict with the same keys"),
        ({"a": G}, ValueError, r"grads lacks the keys \['b'\]"),
        ({"a": G, "b": G, "c": G}, ValueError, r"grads has the extra keys \['c'\]"),
        ({"a": G, "b": G[:2]}, ValueError, r"grads\['b'\] has shape \(2,\) but params\['b'\] has \(3,\)"),
        ({"a": G, "b": None}, TypeError, r"grads\['b'\] has type NoneType"),
        ({"a": G, "b": G.astype(int)}, TypeError, r"grads\['b'\] has dtype int64"),
    ]:
        with pytest.raises(error, match=message):
            optimizer.step(grads, loss_scale)
    with pytest.raises(TypeError, match="scaler has type float"):
        optimizer.step({"a": G, "b": G}, 1024.0)

    def with_b(**arrays):
        return {"state": {**state["state"], "b": {**state["state"]["b"], **arrays}}}

    for change, message in [
        ({"update": "kahan"}, "state has update='kahan'"),
        ({"lr": -1}, "lr is -1"),
        ({"step": -1}, "is -1"),
        ({"epoch": 1}, "state has the keys"),
        ({"state": {"a": state["state"]["a"]}}, "lacks the keys"),
        (with_b(master=W), r"\['b'\]\['master'\] is bfloat16 of shape \(3,\), not float32"),
        (with_b(remainder=W), r"state\['state'\]\['b'\] has the keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict({**state, **change})
    np.testing.assert_equal(
        (optimizer.state_dict(), weights, loss_scale.get_scale()), (before, {"a": W, "b": W}, 2**16)
    )

    weights["a"].shape = (3, 1)
    with pytest.raises(ValueError, match=r"params\['a'\] has changed its shape"):
        optimizer.step({"a": G[:, None], "b": G})


def spoilt(backend, *names):
    return {name: backend.put(np.float32([1, np.nan if name in names else 1])) for name in "abc"}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("b", "the gradient of parameter 'b' was not finite"),
        ("ab", "2 gradients were not finite, the last of them that of parameter 'b'"),
        ("abc", "no gradient was finite. Look for bad input or an overflow in the forward pass$"),
    ],
)
def test_each_long_run_of_skipped_steps_gives_one_warning(processor, names, cause):
    optimizer, good, bad = mxp.AdamW(spoilt(processor)), spoilt(processor), spoilt(processor, *names)
    for grads in [*23 * [bad], good, bad, good]:
        optimizer.step(grads)
    optimizer.state_dict()
    for count in (24, 30):
        with pytest.warns(RuntimeWarning, match=f"24 steps in a row were skipped.* because {cause}") as seen:
            for grads in [*count * [bad], good]:
                optimizer.step(grads)
            optimizer.state_dict()
        assert [each.filename for each in seen] == [__file__]


@pytest.mark.parametrize(
    ("names", "loss", "blamed"), [("b", 1, "b"), ("bc", 1, None), ("abc", 1, None), ("b", np.inf, None)]
)
def test_a_gradient_is_blamed_only_if_nothing_else_overflowed(processor, names, loss, blamed):
    loss_scale = mxp.LossScaler(1)
    loss_scale.scale_loss(processor.put(np.float32(loss)))
    with pytest.warns(RuntimeWarning, match="step 0 was skipped") as seen:
        result = mxp.AdamW(spoilt(processor)).step(spoilt(processor, *names), loss_scale)
        assert (loss_scale.history[0].tensor, result.nonfinite) == (blamed, list(names))
    assert re.findall("gradient '(.)'", str(seen[0].message)) == [blamed] * bool(blamed)


def test_overflows_in_two_lists_blame_neither(processor):
    loss_scale = mxp.LossScaler()
    for name in "ab":
        loss_scale.unscale({name: processor.put(np.float32([np.inf]))})
    loss_scale.update(True)
    assert loss_scale.history[0].tensor is None


@pytest.mark.parametrize("function", ["step", "clip_grad_norm", "accumulate"])
def test_ctrl_c_waits_for_transposed_arrays_to_be_written_back(library, rng, monkeypatch, function):
    def run(interrupts):
        arrays, grads = ([library.put(each).T for each in part] for part in data)
        optimizer, loss_scale = mxp.AdamW(arrays), mxp.LossScaler()
        call, kernel = {
            "step": (lambda: optimizer.step(grads, loss_scale), "adamw"),
            "clip_grad_norm": (lambda: mxp.clip_grad_norm(arrays, 1), "clip_grad_norm"),
            "accumulate": (lambda: mxp.accumulate(arrays, grads), "accumulate"),
        }[function]
        if interrupts:
            launch = getattr(_native, kernel)
            monkeypatch.setattr(_native, kernel, lambda *args: (launch(*args), signal.raise_signal(signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt) if interrupts else contextlib.nullcontext():
            call()
        return [library.get(each.T) for each in arrays], optimizer.state_dict(), loss_scale.state_dict()

    data, previous = normal(rng, (2, 2, 5, 7)), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        np.testing.assert_equal(run(False), run(True))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_step_runs_on_any_thread():
    weight, optimizer = one_weight(backends.NumPy(), 1, lr=0.25, weight_decay=0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(optimizer.step, [np.float32([1])]).result()
    assert weight == 0.75
