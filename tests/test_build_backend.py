"""When the build fetches nvcc, and when it warns."""

import importlib.util
from pathlib import Path

import pytest

pytest.importorskip("scikit_build_core")
ROOT = Path(__file__).parents[1]


@pytest.fixture
def backend(monkeypatch):
    spec = importlib.util.spec_from_file_location("mixprec_backend", ROOT / "backend/mixprec_backend.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for name in ("MIXPREC_CUDA", "CUDACXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(ROOT)
    return module


@pytest.mark.parametrize(
    ("driver", "has_nvcc", "setting", "fetches", "warns"),
    [
        (13010, False, "auto", True, False),
        (13010, True, "auto", False, False),
        (13010, False, "off", False, False),
        (12080, False, "auto", False, True),
        (12080, True, "auto", False, False),
        (0, False, "auto", False, False),
        (0, False, "on", True, False),
    ],
)
def test_nvcc_is_fetched_where_it_is_missing_and_of_use(
    backend, monkeypatch, driver, has_nvcc, setting, fetches, warns
):
    warnings = []
    monkeypatch.setattr(backend, "_warn", warnings.append)
    monkeypatch.setattr(backend, "_driver_version", lambda: driver)
    monkeypatch.setattr(backend.shutil, "which", lambda name, **_: name if has_nvcc and "nvcc" in name else None)
    for requires in (backend.get_requires_for_build_wheel, backend.get_requires_for_build_editable):
        assert (backend.TOOLKIT in requires({"cmake.define.MIXPREC_CUDA": setting})) == fetches
    assert ["CUDA 12.8" in each and "CPU only" in each for each in warnings] == [True] * 2 * warns
