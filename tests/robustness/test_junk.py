"""Whatever is passed for any argument of the interface, the call works or raises an error that says where."""

import contextlib
import dataclasses
import inspect
import os

import numpy as np
import pytest

import mixprec as mxp

JUNK = [
    None,
    True,
    -1,
    0,
    2**70,
    10**400,
    1.5,
    -1e300,
    np.nan,
    np.inf,
    1j,
    "",
    "x",
    "x\0",
    b"x",
    ...,
    object(),
    int,
    len,
]
JUNK += [[], (), {}, {1}, [None], ["x"], (1, 2, 3), (2**70, 1), {"a": None}, {1: 2}, [[1], [1, 2]], range(3)]
JUNK += [np.array(1), np.array("x"), np.array([None]), np.zeros((0, 0)), np.ones((1,) * 9), np.ones(3, bool)]
JUNK += [np.ones((4, 8), "M8[s]"), np.ones((4, 8), "f4,f4"), np.float16(2), np.dtype("U3"), mxp.Format(3, 2)]
JUNK += [mxp.quantize(np.ones((4, 8))), mxp.Generator(1)]


def matrix():
    return np.ones((4, 8), np.float32)


def good_arguments(function, name):
    """Valid arguments for the parameters that have no default."""
    if function.startswith("conv2d"):
        return np.ones((1, 1, 1, 1), np.float32)
    matrices = ("x", "y", "dy", "a", "logits", "target", "total", "grad", "weights", "updates", "like", "gate", "up")
    good = {name: matrix() for name in matrices} | {"params": [matrix()], "grads": [matrix()], "loss": np.float32(1)}
    good |= {"b": np.ones((1, 8, 4), np.float32), "offsets": [4], "targets": np.zeros(4, int), "fmt": "e4m3"}
    good |= {"data": mxp.cast(matrix(), "e4m3"), "scale": 1.0, "path": "saved", "mapping": {"x": matrix()}}
    good |= dict.fromkeys(("dloss", "p", "term", "max_norm", "n_params"), 1.0) | {"found": False}
    good |= dict.fromkeys(("groups", "seed", "exponent_bits", "mantissa_bits"), 2) | {"n": mxp.get_num_threads()}
    return good[name]


OBJECTS = {
    "AdamW": lambda: mxp.AdamW([matrix()]),
    "DelayedScaling": mxp.DelayedScaling,
    "Generator": lambda: mxp.Generator(0),
    "LossScaler": mxp.LossScaler,
    "Quantized": lambda: mxp.quantize(matrix()),
}
MADE_BY_MIXPREC = ("AUTOCAST_POLICY", "DeviceArray", "GroupedQuantized", "Report", "StepResult")
NAMES = [name for name in mxp.__all__ if name not in MADE_BY_MIXPREC and (name != "to_device" or mxp.cuda_available())]
NAMES += [
    f"{name}.{method}"
    for name in OBJECTS
    for method, _ in inspect.getmembers(getattr(mxp, name), inspect.isfunction)
    if not method.startswith("_") and method != "reshape"
]


def attempt(name, changes):
    first, _, method = name.partition(".")
    owner = OBJECTS[first]() if method else mxp
    function = getattr(owner, method or first)
    required = [key for key, each in inspect.signature(function).parameters.items() if each.default is each.empty]
    function(**{key: owner.state_dict() if key == "state" else good_arguments(name, key) for key in required} | changes)
    return list(inspect.signature(function).parameters)


@pytest.mark.parametrize("name", NAMES)
def test_any_argument_works_or_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mxp.save("saved", {"x": matrix()})
    faults = []
    for parameter in attempt(name, {}):
        for junk in JUNK:
            try:
                attempt(name, {parameter: junk})
            except Exception as error:
                allowed = (TypeError, ValueError, OSError) if parameter == "path" else (TypeError, ValueError)
                is_named = name.split(".")[-1] in str(error).split(":")[0] or isinstance(error, OSError)
                if not (isinstance(error, allowed) and is_named):
                    faults.append(f"{parameter}={junk!r:.40}: {error!r:.200}")
    assert not faults, os.linesep.join(faults)


@pytest.mark.parametrize("field", ["padded", "offsets", "shape", "block"])
def test_a_grouped_quantized_with_any_field_works_or_is_refused(field):
    _, good = mxp.quantize_with_transpose(matrix(), block=(1, 128), offsets=[1, 4])
    for junk in [*JUNK, (8, 4000), (4000, 4), np.int32([1, 4000]), np.arange(900)]:
        changed = dataclasses.replace(good, **{field: junk})
        with contextlib.suppress(TypeError, ValueError):
            assert changed.dequantize().shape == tuple(changed.shape)
        with contextlib.suppress(TypeError, ValueError):
            assert mxp.grouped_matmul(changed, good.T, [1, 4]).shape == (2, 8, 8)
