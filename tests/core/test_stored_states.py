"""States and pickles that commit 6ba19fa saved go on as they did there."""

import pickle

import numpy as np
import pytest

from support import DATA

pytest.importorskip("torch")
from support.stored_states import AFTER, CASES

SAMPLE = DATA / "format_1.pickle"


@pytest.mark.parametrize("form", ["states", "objects"])
@pytest.mark.parametrize("name", CASES)
def test_a_run_goes_on_bit_for_bit(name, form):
    case, stored = CASES[name], pickle.loads(SAMPLE.read_bytes())[name]
    parts = saved = pickle.loads(stored[form])
    if form == "states":
        case.load(parts := case.make(), saved)
    np.testing.assert_equal([case.step(parts, seed) for seed in AFTER], stored["results"])
