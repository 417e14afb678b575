"""The public interface, which later versions may add to but not change."""

import inspect
import pickle
import re
from pathlib import Path

import pytest

import mixprec

PROMISED = Path(__file__).with_name("data") / "interface.txt"


@pytest.fixture
def api_reference():
    pytest.importorskip("torch")
    return pytest.importorskip("api_reference")


def interface(api_reference):
    for module in (mixprec, mixprec.torch):
        for name, value in api_reference.members(module):
            yield f"{module.__name__}.{api_reference.signature(name, value)}"
            for section in re.findall(r"Attributes:\n((?: .*\n?)+)", inspect.cleandoc(value.__doc__ or "")):
                yield from (
                    f"{module.__name__}.{name}.{each}" for each in re.findall(r"^    (\w+): ", section, re.MULTILINE)
                )
            for member in api_reference.members(value):
                yield f"{module.__name__}.{name}.{api_reference.signature(*member)}"


def test_the_signatures_are_those_promised(api_reference):
    """A line of the file may only gain optional parameters, or a new line beside it."""
    assert list(interface(api_reference)) == PROMISED.read_text().splitlines()


def test_the_fields_of_a_scalers_history():
    scaler = mixprec.LossScaler()
    scaler.update(True)
    assert scaler.history[0]._fields == ("step", "before", "scale", "reason", "tensor")


def test_pickles_name_public_modules():
    for value in (mixprec.Generator(1), mixprec.Format(3, 2), mixprec.quantize([1.0])):
        assert b"mixprec._" not in pickle.dumps(value)


def test_nothing_else_looks_public():
    names = {name for name, value in vars(mixprec).items() if not name.startswith("_") and not inspect.ismodule(value)}
    assert names == set(mixprec.__all__)


def test_the_reference_is_that_of_the_docstrings(api_reference):
    assert api_reference.PAGE.read_text("utf-8") == api_reference.page(), "run .ci/api_reference.py"
