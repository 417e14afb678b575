"""States and pickles that commit 6ba19fa saved go on as they did there."""

import pickle
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")
from stored_states import AFTER, CASES

SAMPLE = Path(__file__).parent / "data" / "format_1.pickle"


@pytest.mark.parametrize("form", ["states", "objects"])
@pytest.mark.parametrize("name", CASES)
def test_a_run_goes_on_bit_for_bit(name, form):
    case, stored = CASES[name], pickle.loads(SAMPLE.read_bytes())[name]
    parts = saved = pickle.loads(stored[form])
    if form == "states":
        case.load(parts := case.make(), saved)
    np.testing.assert_equal([case.step(parts, seed) for seed in AFTER], stored["results"])
