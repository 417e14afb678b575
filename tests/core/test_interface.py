"""The public interface, which later versions may add to but not change."""

import inspect
import pickle
import re

import pytest

import mixprec
from support import DATA

PROMISED = DATA / "interface.txt"


@pytest.fixture
def gen_api_docs():
    pytest.importorskip("torch")
    return pytest.importorskip("gen_api_docs")


def interface(gen_api_docs):
    for module in (mixprec, mixprec.torch):
        for name, value in gen_api_docs.members(module):
            yield f"{module.__name__}.{gen_api_docs.signature(name, value)}"
            for section in re.findall(r"Attributes:\n((?: .*\n?)+)", inspect.cleandoc(value.__doc__ or "")):
                yield from (
                    f"{module.__name__}.{name}.{each}" for each in re.findall(r"^    (\w+): ", section, re.MULTILINE)
                )
            for member in gen_api_docs.members(value):
                yield f"{module.__name__}.{name}.{gen_api_docs.signature(*member)}"


def test_the_signatures_are_those_promised(gen_api_docs):
    """A line of the file may only gain optional parameters, or a new line beside it."""
    assert list(interface(gen_api_docs)) == PROMISED.read_text().splitlines()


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


def test_the_reference_is_that_of_the_docstrings(gen_api_docs):
    assert gen_api_docs.PAGE.read_text("utf-8") == gen_api_docs.page(), "run tools/gen_api_docs.py"
