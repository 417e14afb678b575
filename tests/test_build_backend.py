"""When the build fetches nvcc, and when it warns."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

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
    ("driver", "nvcc", "setting", "fetches", "warns"),
    [
        (13010, None, "auto", True, False),
        (13010, "11.5", "auto", True, False),
        (13010, "12.1", "auto", False, False),
        (13010, None, "off", False, False),
        (12080, None, "auto", False, True),
        (12080, None, "on", False, False),
        (12080, "12.10", "auto", False, False),
        (0, None, "auto", False, False),
        (0, None, "on", True, False),
    ],
)
def test_nvcc_is_fetched_where_it_is_missing_and_of_use(
    backend, monkeypatch, tmp_path, driver, nvcc, setting, fetches, warns
):
    warnings, program = [], tmp_path / "nvcc"
    program.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {nvcc}, V{nvcc}.88'")
    program.chmod(0o755)
    monkeypatch.setattr(backend, "_warn", warnings.append)
    monkeypatch.setattr(backend, "_driver_version", lambda: driver)
    monkeypatch.setattr(backend, "shutil", SimpleNamespace(which=lambda name, path: nvcc and program))
    for requires, settings in [
        (backend.get_requires_for_build_wheel, {"cmake.define.MIXPREC_CUDA": setting}),
        (
            backend.get_requires_for_build_editable,
            {"cmake.args": ["-DMIXPREC_CUDA_ARCH=90", f"-DMIXPREC_CUDA={setting}"]},
        ),
    ]:
        assert (backend.TOOLKIT in requires(settings)) == fetches
    assert ["CUDA 12.8" in each and "CPU only" in each for each in warnings] == [True] * 2 * warns
