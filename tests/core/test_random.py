import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mixprec as mxp
from reference import philox
from reference import rounding as reference
from reference.rounding import FORMATS, values
from support.checks import BF16, assert_same_bits, assert_values, bits, normal

HALFWAY = np.full(100_000, 1 + 2**-8, np.float32)


def draw(backend, x, fmt="bf16", rng=None):
    return backend.get(mxp.cast(backend.put(x), fmt, rounding="stochastic", rng=rng, **backend.options))


def assert_frequency(hits, probability):
    assert abs(hits.mean() - probability) <= 5 * (probability * (1 - probability) / hits.size) ** 0.5


def test_the_counter_holds_subsequence_and_call(backend, rng):
    x, seed, subsequence, first_call = normal(rng, (5, 77)), 2**64 - 3, 2**24 - 2, 2**40 - 2
    generator = mxp.Generator(0)
    generator.load_state_dict({"seed": seed, "subsequence": subsequence, "call": first_call})
    for call in (first_call, first_call + 1, 0):
        random_bits = philox.random_bits(x.shape, seed, subsequence, call)
        assert_same_bits(
            draw(backend, x, "e5m2", generator), reference.cast(x, "e5m2", "stochastic", random_bits=random_bits)
        )


def test_specials_never_move(processor):
    x = np.repeat(np.uint32([0x7F800000, 0x7FFFFFFF, 0x7F800001]), 1000).view(np.float32)
    assert_values(draw(processor, x), np.repeat([np.inf, np.nan, np.nan], 1000))


@pytest.mark.parametrize(
    ("value", "count", "fmt", "low", "high", "probability"),
    [(2**-11, 10**6, "e4m3", 0, 2**-9, 1 / 4), (1 + 2**-15, 10**7, "bf16", 1, 1.0078125, 1 / 256)],
)
def test_frequencies(processor, value, count, fmt, low, high, probability):
    result = values(draw(processor, np.full(count, value, np.float32), fmt, mxp.Generator(1)))
    assert np.all((result == low) | (result == high))
    assert_frequency(result == high, probability)


@pytest.mark.parametrize("fmt", FORMATS)
def test_the_mean_is_the_input_in_every_binade(fmt):
    spec = FORMATS[fmt]
    low = -(2.0 ** np.arange(spec.min_exponent - spec.mantissa_bits, np.log2(spec.max)))[:, None]
    high = low - reference.gap(low, spec)
    result = values(mxp.cast(np.tile(low + 0.3 * (high - low), 4000), fmt, rounding="stochastic", rng=mxp.Generator(2)))
    assert np.all((result == low) | (result == high))
    for hits in result == high:
        assert_frequency(hits, 0.3)


def test_small_steps_add_up(processor):
    total, generator = np.ones(4096, BF16), mxp.Generator(3)
    for _ in range(1024):
        total = draw(processor, total.astype(np.float32) + np.float32(2**-10), rng=generator)
    assert values(total).mean() == pytest.approx(2, abs=0.01)


def test_the_default_generator_never_repeats(backend):
    results = [bits(draw(backend, HALFWAY)) for _ in range(3)]
    for first, second in ((0, 1), (0, 2), (1, 2)):
        assert_frequency(results[first] == results[second], 0.5)


def test_the_default_generator_is_the_one_that_is_used(processor):
    twin = copy.deepcopy(mxp.default_generator())
    assert_same_bits(draw(processor, HALFWAY), draw(processor, HALFWAY, rng=twin))


def test_replicas_agree_across_a_restart_unless_their_subsequences_differ(processor):
    steady, restarted, other_rank = mxp.Generator(7), mxp.Generator(7), mxp.Generator(7, subsequence=1)
    for step in range(6):
        draw(processor, HALFWAY[:10])  # Unrelated random bits.
        if step == 3:
            state, restarted = restarted.state_dict(), mxp.Generator(0)
            restarted.load_state_dict(state)
        if step == 4:
            restarted = pickle.loads(pickle.dumps(restarted))
        result = draw(processor, HALFWAY, rng=steady)
        assert_same_bits(draw(processor, HALFWAY, rng=restarted), result)
        assert_frequency(draw(processor, HALFWAY, rng=other_rank) == result, 0.5)


def test_every_use_takes_one_call_number():
    generator = mxp.Generator(1)
    uses = [
        lambda: mxp.cast([], "bf16", rounding="stochastic", rng=generator),
        lambda: mxp.quantize([[1.0]], block=(1, 128), rounding="stochastic", rng=generator),
        lambda: mxp.quantize([], rounding="stochastic", rng=generator),
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda use: use(), uses * 100))
    assert generator.state_dict() == {"seed": 1, "subsequence": 0, "call": 300}
