"""The check that the arrays of a list keep clear of each other."""

import itertools

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native

ARRANGEMENTS = {
    "columns": lambda n: list(np.ones((8, n), np.float32).T),
    "reversed columns": lambda n: list(np.ones((8, n), np.float32)[::-1, ::-1].T),
    "columns of uneven height": lambda n: [x[i % 3 :: 1 + i % 5] for i, x in enumerate(np.ones((20, n), np.float32).T)],
    "slabs": lambda n: list(np.ones((3, n, 4), np.float32).swapaxes(0, 1)),
    "lattices": lambda n: [
        x[i::20, j :: n // 20] for x in [np.ones((60, n), np.float32)] for i in range(20) for j in range(n // 20)
    ],
    "columns of each slab": lambda n: [
        c for slab in np.ones((3, 20, 4, n // 20), np.float32).swapaxes(0, 1) for c in slab.T
    ],
    "columns and a row between": lambda n: [y for x in [np.ones((8, n), np.float32)] for y in (*x[::2].T, x[1])],
}


def find_overlap(arrays, written_count):
    """The indices of two arrays that overlap, or None; and how many spans were sorted and pairs compared."""
    return _native.find_overlap([_native.view_of("", "", x) for x in arrays], written_count)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_interleaved_views_are_not_compared_in_pairs(arrangement):
    views = ARRANGEMENTS[arrangement](1000)
    assert mxp.clip_grad_norm(views, np.inf) == pytest.approx(sum(view.size for view in views) ** 0.5)
    assert len(views) <= find_overlap(views, len(views))[1] < 15 * len(views)
    with pytest.raises(ValueError, match=rf"grads\[(500|{len(views)})\] overlaps grads\[(500|{len(views)})\]"):
        mxp.clip_grad_norm([*views, views[500][-1:]], 1.0)


def test_it_agrees_with_comparing_every_byte(rng):
    memory, outcomes = np.zeros(6000, np.uint8), set()
    for _ in range(1500):
        steps, arrays, touched = rng.choice([12, 20, 24, 48, 60, 120, 240], 2), {}, {}
        for label in "abcdefg"[: rng.integers(4, 8)]:
            shape, strides = (*rng.integers(1, 5, 2), rng.integers(3)), (*(steps * rng.choice([-1, 1, 2], 2)), 2)
            start = 1440 + 2 * rng.integers(120)
            arrays[label] = np.ndarray(shape, np.float16, memory, start, strides)
            touched[label] = {start + np.dot(index, strides) for index in np.ndindex(shape)}
        written = {label for label in arrays if rng.random() < 0.7}
        pairs = {(a, b) for a, b in itertools.permutations(arrays, 2) if touched[a] & touched[b] and written & {a, b}}
        labels = sorted(arrays, key=lambda label: label not in written)
        found, _ = find_overlap([arrays[label] for label in labels], len(written))
        found = found and tuple(labels[index] for index in found)
        assert found in (pairs or {None})
        outcomes.add(found is None)
    assert outcomes == {False, True}
