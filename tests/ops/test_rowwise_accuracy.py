"""The row functions and losses against PyTorch in float64, at sizes that reach every way of sharing out a row."""

import numpy as np
import pytest

import mixprec as mxp
from reference import rowwise as reference
from reference.rounding import DTYPES
from support.checks import assert_same_bits, normal

# The type of x, and that of its output, the output's gradient and the weights.
TYPES = [("bf16", "bf16"), ("fp16", "fp16"), ("fp32", "fp32"), ("bf16", "fp32"), ("fp32", "fp16")]

# Rows in part of a warp, a warp and a block; lengths that are whole chunks, and that are not.
SHORT = [(5, 1), (67, 3), (300, 8), (41, 10), (33, 64), (19, 77), (9, 500), (6, 1024), (5, 2049), (3, 4096), (3, 4101)]
# A block, a cluster, and rows that are few enough to be spread over a GPU or too long to stay on it.
LONG = [(5, 20_000), (5, 50_257), (1, 70_001), (4, 2**18)]


def sizes(short, long):
    """Every type at the short sizes. The long ones take them in turn, unless the run is full."""
    cases = [pytest.param(shape, types) for shape in short for types in TYPES]
    for i, shape in enumerate(long):
        cases += [pytest.param(shape, t, marks=[pytest.mark.full] * (j != i * 3 % 5)) for j, t in enumerate(TYPES)]
    return pytest.mark.parametrize(("shape", "types"), cases, ids=lambda each: "-".join(map(str, each)))


def logits(rng, shape, fmt):
    return (4 * rng.standard_normal(shape) + 20 * rng.standard_normal((*shape[:-1], 1))).astype(DTYPES[fmt])


@sizes(SHORT, LONG)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmaxes(processor, rng, name, shape, types):
    x, dy = logits(rng, shape, types[0]), normal(rng, shape, types[1])
    y = getattr(mxp, name)(processor.put(x), out_dtype=types[1])
    getattr(reference, name)(x).check(processor.get(y))
    dx = getattr(mxp, f"{name}_backward")(processor.put(dy), y, out_dtype=types[0])
    getattr(reference, f"{name}_backward")(dy, processor.get(y)).check(processor.get(dx))


@pytest.mark.parametrize("axis", [0, 1, 2, -2, -3])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmaxes_along_any_axis(processor, rng, name, axis):
    x, dy = logits(rng, (5, 33, 18), "bf16"), normal(rng, (5, 33, 18), "bf16")
    y = getattr(mxp, name)(processor.put(x), axis)
    getattr(reference, name)(x, axis).check(processor.get(y))
    dx = getattr(mxp, f"{name}_backward")(processor.put(dy), y, axis)
    getattr(reference, f"{name}_backward")(dy, processor.get(y), axis).check(processor.get(dx))


def check_norm(processor, rng, kind, shape, types, groups=()):
    channels = shape[1 if groups else -1]
    x = (3 * rng.standard_normal(shape) + rng.standard_normal((shape[0], *[1] * (len(shape) - 1)))).astype(
        DTYPES[types[0]]
    )
    dy, weight = normal(rng, shape, types[1]), normal(rng, channels, types[1])
    parameters = [weight] if kind == "rms" else [weight, normal(rng, channels, types[0])]
    expected = reference.norm(kind, dy, x, *parameters, eps=1e-3, groups=groups[0] if groups else 1)
    x, dy, *parameters = map(processor.put, (x, dy, *parameters))
    y = getattr(mxp, f"{kind}_norm")(x, *groups, *parameters, 1e-3, out_dtype=types[1])
    gradients = getattr(mxp, f"{kind}_norm_backward")(dy, x, *groups, parameters[0], 1e-3)
    assert [each.dtype for each in gradients] == [x.dtype] + [np.float32] * len(parameters)
    for actual, wanted in zip((y, *gradients), expected, strict=False):
        wanted.check(processor.get(actual))


# With many rows each of a GPU's row groups takes several rows, and its sums take two rounds.
@sizes(SHORT, [(5000, 24), (75, 1001), (21, 8192), (11, 12_290), (5, 70_001), (1, 40_000), (3, 2**18)])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norms(processor, rng, kind, shape, types):
    check_norm(processor, rng, kind, shape, types)


# The last number is the groups. Channels run from one element to more than a CTA holds.
@sizes(
    [(7, 12, 4), (3, 6, 5, 6), (5, 8, 7, 7, 2), (2, 4, 8, 8, 1), (2, 6, 600, 3), (2, 2, 1025, 2)],
    [(300, 24, 3, 3), (2, 260, 65, 2), (3, 6, 64, 64, 2), (1, 3, 30_001, 1), (1, 4, 200_000, 4), (3, 3000, 25, 1)],
)
def test_group_norm(processor, rng, shape, types):
    check_norm(processor, rng, "group", shape[:-1], types, shape[-1:])


@pytest.mark.parametrize(("kind", "eps"), [("layer", 1e-5), ("rms", 1e-6), ("group", 1e-5)])
def test_the_norms_defaults(processor, rng, kind, eps):
    x, dy, groups = normal(rng, (3, 4, 40)) / 512, normal(rng, (3, 4, 40)), [2] * (kind == "group")
    y = getattr(mxp, f"{kind}_norm")(processor.put(x), *groups)
    gradients = getattr(mxp, f"{kind}_norm_backward")(processor.put(dy), processor.put(x), *groups)
    for actual, wanted in zip((y, *gradients), reference.norm(kind, dy, x, eps=eps, groups=2), strict=False):
        wanted.check(processor.get(actual))


@pytest.mark.parametrize("columns", [50, 3000, pytest.param(70_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", ["layer", "rms", "group"])
def test_statistics_survive_any_mean_and_size(processor, rng, kind, columns):
    means, spreads = np.array([[1e6, 0, 0, 1e37, 0, 0, 1e-20], [1, 1e25, 1, 1e36, 1e-30, 1, 1e-25]])[..., None, None]
    x = np.float32(means + spreads * rng.standard_normal((7, 1, columns)))
    x[5, 0, 0] = 1e4
    dy, groups = normal(rng, x.shape), [1] * (kind == "group")
    y = getattr(mxp, f"{kind}_norm")(processor.put(x), *groups, eps=0)
    gradients = getattr(mxp, f"{kind}_norm_backward")(processor.put(dy), processor.put(x), *groups, eps=0)
    for actual, wanted in zip((y, *gradients), reference.norm(kind, dy, x, eps=0), strict=False):
        wanted.check(processor.get(actual))


def check_cross_entropy(processor, dloss, x, targets, out_dtype=None, **options):
    loss, gradient = reference.cross_entropy(dloss, x, targets, **options)
    x, targets = processor.put(x), processor.put(targets)
    dloss = dloss if isinstance(dloss, float) else processor.put(dloss)
    actual = processor.get(mxp.cross_entropy(x, targets, **options))
    assert actual.dtype == np.float32
    loss.check(actual)
    gradient.check(processor.get(mxp.cross_entropy_backward(dloss, x, targets, out_dtype=out_dtype, **options)))
    expected = processor.get(mxp.cross_entropy_backward(dloss, x, targets, **options))
    assert mxp.cross_entropy_backward(dloss, x, targets, out=x, **options) is x
    assert_same_bits(processor.get(x), expected)


@sizes(SHORT, [*LONG, (9000, 5)])
def test_cross_entropy(processor, rng, shape, types):
    targets = rng.integers(0, shape[1], shape[0])
    targets[0], targets[-1], targets[1:-1:4] = 0, shape[1] - 1, -100
    check_cross_entropy(processor, 1024.0, logits(rng, shape, types[0]), targets, types[1])


# A GPU gives a short row's loss to one lane. The rows' offsets differ widely, so a neighbour's logit would show.
@pytest.mark.parametrize("fmt", ["bf16", "fp16", "fp32"])
def test_each_short_rows_loss(processor, rng, fmt):
    for classes in (*range(1, 19), 21, 32, 100, 129, 193, 196, 197, 256, 377, 383):
        x = logits(rng, (32 + 11 * (classes % 10), classes), fmt)
        targets = rng.integers(0, classes, len(x))
        losses = mxp.cross_entropy(processor.put(x), processor.put(targets), reduction="none")
        reference.cross_entropy(1.0, x, targets, reduction="none")[0].check(processor.get(losses))


# On a small GPU each row group wraps around its pipeline, with every lane busy, and some have no row in the last pass.
def test_many_rows_of_a_round_length(processor, rng):
    shape, types = (1301, 256), ("bf16", "bf16")
    test_softmaxes(processor, rng, "softmax", shape, types)
    test_cross_entropy(processor, rng, shape, types)
    check_norm(processor, rng, "layer", shape, types)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(("reduction", "dloss"), [("mean", ()), ("sum", ()), ("none", ()), ("none", (3, 7))], ids=str)
def test_cross_entropy_reductions(processor, rng, reduction, dloss, dtype):
    x, targets = logits(rng, (3, 7, 5), "bf16"), rng.integers(0, 5, (3, 7), dtype)
    check_cross_entropy(processor, normal(rng, dloss, "fp16"), x, targets, ignore_index=2, reduction=reduction)


@sizes([(1,), (3, 5), (8195,)], [(70, 1000), (300_001,)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mse_loss(processor, rng, reduction, shape, types):
    x, target = normal(rng, shape, types[0]), normal(rng, shape, types[1])
    for dloss in (3.0, normal(rng, shape if reduction == "none" else (), types[1])):
        loss, gradient = reference.mse_loss(dloss, x, target, reduction)
        dloss = dloss if isinstance(dloss, float) else processor.put(dloss)
        arrays = processor.put(x), processor.put(target)
        dx = processor.get(mxp.mse_loss_backward(dloss, *arrays, reduction=reduction))
        assert dx.dtype == x.dtype
        gradient.check(dx)
    actual = processor.get(mxp.mse_loss(*arrays, reduction=reduction))
    assert actual.dtype == np.float32
    loss.check(actual)


@pytest.mark.full
@pytest.mark.parametrize("shape", [(1, 4_000_001), (5, 1_000_003)])
def test_rows_longer_than_a_cluster_holds(processor, rng, shape):
    test_softmaxes(processor, rng, "softmax", shape, ("fp32", "fp32"))
    test_cross_entropy(processor, rng, shape, ("bf16", "fp32"))
    check_norm(processor, rng, "layer", shape, ("bf16", "bf16"))
    check_norm(processor, rng, "group", (shape[0], 2, shape[1] // 2), ("fp32", "bf16"), [1])


@pytest.mark.full
@pytest.mark.parametrize("case", range(150))
def test_random_shapes(processor, request, case):
    rng = np.random.default_rng([request.config.getoption("--seed"), case])

    def length(most):
        multiple = rng.choice([1, 1, 4, 8])
        return int(multiple * np.ceil(np.exp(rng.uniform(0, np.log(most))) / multiple))

    types, columns = TYPES[case % len(TYPES)], length(100_000)
    shape = length(max(2, 100_000 // columns)), columns
    test_softmaxes(processor, rng, rng.choice(["softmax", "log_softmax"]), shape, types)
    test_cross_entropy(processor, rng, shape, types)
    check_norm(processor, rng, rng.choice(["layer", "rms"]), shape, types)
    groups, spatial = length(5), length(20_000)
    channels = groups * length(max(2, 20_000 // spatial))
    check_norm(
        processor, rng, "group", (length(max(2, 100_000 // (channels * spatial))), channels, spatial), types, [groups]
    )
