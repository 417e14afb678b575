"""What `save` stores and `load` gives back."""

import enum
import json
import math
import struct
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

import mixprec as mxp
from reference import scaling
from support import DATA
from support.checks import BF16, E4M3, E5M2, assert_same_bits, misaligned, normal, views_for

SAMPLE = DATA / "format_1.safetensors"
INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [BF16, E4M3, E5M2, np.float16, np.float32, np.float64, np.complex64, *INTEGERS]
BLOCKS = [None, (1, 128), (128, 128), (128, 1), (1, -1), (64, 64), (1, 32), (-1, -1)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def round_trip(path, state, **options):
    mxp.save(path, state)
    return mxp.load(path, **options)


def assert_same_state(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same_state(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_state(*pair)
    elif isinstance(expected, mxp.Quantized):
        assert_same_state(*([q.data, q.scale, q.block] for q in (actual, expected)))
    elif isinstance(expected, np.ndarray | np.generic):
        assert_same_bits(np.asarray(actual), np.asarray(expected))
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected)
    else:
        assert actual == expected


def sample_state():
    """What the sample file holds: every kind of value in format version 1. Neither may change."""
    codes = np.arange(15, dtype=np.float32).reshape(3, 5)
    return {
        "w": mxp.Quantized(codes.astype(E4M3), np.float32([[1, 2, 3], [4, 5, 0.5]]), (2, 2)),
        "model": {"bias": np.array([1, -2], BF16), "g": mxp.Quantized(np.array([1, 2], E5M2), 0.25)},
        "state": {1: {"step": np.int64(3), "mask": np.array([True, False])}, 0: {}},
        "groups": [{"betas": (0.9, 0.999), "fused": None, "amsgrad": False, "name": "größe"}],
        "numbers": [7, 1.0, -0.0, -math.inf, math.nan, 2**64, -(2**53)],
        "digest": b"\x00\xff",
    }


def test_format_version_1_still_loads():
    assert_same_state(mxp.load(SAMPLE), sample_state())


def test_format_version_1_is_what_is_written(path):
    mxp.save(path, sample_state())
    with safe_open(path, "numpy") as ours, safe_open(SAMPLE, "numpy") as sample:
        assert (ours.metadata(), ours.keys()) == (sample.metadata(), sample.keys())
        assert (ours.metadata()["mixprec_version"], ours.metadata()["format"]) == ("1", "pt")
        assert {"w", "w_scale_inv", "model.bias", "state.1.mask"} < set(ours.keys())
        json.loads(ours.metadata()["mixprec_tree"], parse_constant=pytest.fail)


def test_equal_states_give_equal_files(path):
    letters = "".join(map(chr, [*range(256), 0x2028, 0x1F600]))
    state, files = {**sample_state(), letters: np.arange(3.0)}, set()
    for _ in range(10):
        assert_same_state(round_trip(path, state), state)
        files.add(path.read_bytes())
    assert len(files) == 1
    with safe_open(path, "numpy") as file:
        assert file.get_tensor(letters).tolist() == [0, 1, 2]


def test_every_dtype_keeps_its_bits(library, path, rng):
    state = {np.dtype(dtype).name: rng.integers(0, 256, (3, 256), np.uint8).view(dtype) for dtype in DTYPES}
    state |= {"bool": np.array([True, False]), "no axes": np.array(2, E4M3), "empty": np.ones((0, 3), BF16)}
    theirs = {name: library.put(x) for name, x in state.items()}
    assert_same_state(round_trip(path, theirs), state)
    loaded = mxp.load(path, like=theirs["bool"])
    assert_same_state({name: library.get(x) for name, x in loaded.items()}, state)


def test_views_are_stored_as_their_values(library, path, rng):
    x = normal(rng, (9, 12), "bf16")
    theirs, views = library.put(x), [lambda x: x, lambda x: x, *views_for(library)]
    assert_same_state(round_trip(path, {"v": [view(theirs) for view in views]}), {"v": [view(x) for view in views]})


def test_what_only_numpy_has(path):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    state = {"misaligned": misaligned(x), "broadcast": np.broadcast_to(x[0], (4, 3))}
    state |= {name: np.ones(2, getattr(ml_dtypes, f"float8_{name}")) for name in ("e8m0fnu", "e4m3fnuz", "e5m2fnuz")}
    assert_same_state(round_trip(path, {**state, "big": x.astype(">f4").T}), {**state, "big": x.T})


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_quantized_keeps_codes_scales_and_block(library, path, rng, block):
    def cases(put):
        matrix, stack = mxp.quantize(put(x[0]), block=block), mxp.quantize(put(x), "e5m2", block=block)
        return {"w": matrix, "t": matrix.T, "stack": stack.mT, "none": mxp.quantize(put(x[0, :0]), block=block)}

    x = normal(rng, (2, 130, 140))
    theirs, expected = cases(library.put), cases(np.asarray)
    assert_same_state(round_trip(path, theirs), expected)
    for name, q in mxp.load(path, like=theirs["w"]).items():
        host = expected[name]
        assert_same_bits(library.get(q.dequantize()), scaling.dequantize(host.data, host.scale, host.block))


def test_plain_values_keep_their_types_and_order(path):
    state = {
        "z": [0, True, 1.0, "1", None, b"", (), [], {}, ((1,), [2]), "\0\n\udc80😀"],
        3: {"3": -1, 3: -2, 2**70: 0, "": {"array": "z", "dict": []}},
        "integers": [2**53 - 1, 2**53, 2**64 - 1, -(2**64), 10**5000],
        "floats": [math.inf, -math.inf, math.nan, -math.nan, -0.0, 5e-324, 0.1, 1e22],
        "scalars": [np.float64(0.1), np.float32(0.1), np.uint64(2**64 - 1), np.bool_(True), BF16(3)],
        "__metadata__": "no tensor",
        "": np.ones(1),
    }
    assert_same_state(round_trip(path, state), state)
    assert round_trip(path, {}) == {}


def test_subclasses_come_back_as_their_base_types(path):
    part = enum.Enum("Part", {"HEAD": "head"}, type=str).HEAD
    state = OrderedDict([(part, np.ones(1)), (np.int64(2), [part, np.str_("a"), enum.IntEnum("N", "ONE").ONE])])
    assert_same_state(round_trip(path, state), {"head": np.ones(1), 2: ["head", "a", 1]})


def test_codes_and_scales_saved_as_arrays_stay_arrays_unless_a_block_is_passed(path):
    q = sample_state()["w"]
    state = {"model": {"w": q.data, "w_scale_inv": q.scale}}
    assert_same_state(round_trip(path, state), state)
    assert_same_state(mxp.load(path, block=(2, 2)), {"model": {"w": q}})


def test_names_choose_keys_paths_and_scales():
    state = sample_state()
    expected = {
        "model": state["model"],
        "w": state["w"],
        "model.g": state["model"]["g"],
        "groups.0.betas": (0.9, 0.999),
        "w_scale_inv": state["w"].scale,
    }
    assert_same_state(mxp.load(SAMPLE, names=iter(expected)), expected)
    assert mxp.load(SAMPLE, names=[]) == {}


def test_a_top_level_key_comes_before_a_path(path):
    assert round_trip(path, {"a.b": 1, "a": {"b": 2}, 5: 3}, names=["a.b", 5]) == {"a.b": 1, 5: 3}


def test_results_are_writable_and_outlive_the_file(path):
    x = np.arange(5000, dtype=np.float32)
    loaded = round_trip(path, {"a": x, "tied": x})
    loaded["a"] += 1
    assert_same_bits(mxp.load(path)["a"], x)
    mxp.save(path, loaded)
    again = mxp.load(path)
    path.write_bytes(b"")
    for state in (loaded, again):
        assert_same_state(state, {"a": x + 1, "tied": x})


def test_stochastic_rounding_resumes_bit_for_bit(path, rng):
    x, generator, resumed = normal(rng, 1000), mxp.Generator(2**64 - 1, subsequence=3), mxp.Generator(0)
    mxp.cast(x, "bf16", rounding="stochastic", rng=generator)
    resumed.load_state_dict(round_trip(path, generator.state_dict()))
    assert_same_bits(*(mxp.cast(x, "bf16", rounding="stochastic", rng=each) for each in (resumed, generator)))


X = np.ones(2, np.float32)
LOOP = []
LOOP.append(LOOP)
UNSTORABLE = [
    ({"a.b": X, "a": {"b": X}}, ValueError, r"mapping\['a'\]\['b'\] and mapping\['a.b'\] would both be stored as"),
    ({1: X, "1": X}, ValueError, "both be stored as '1'; change a key"),
    ({"w": mxp.quantize(X), "w_scale_inv": X}, ValueError, r"the scale of mapping\['w'\] would both"),
    ({"w_scale_inv": X, "w": mxp.quantize(X)}, ValueError, r"the scale of mapping\['w'\] and"),
    ({"__metadata__": X}, ValueError, "the metadata of safetensors"),
    ({"a": {"\udc80": X}}, ValueError, r"mapping\['a'\]\['.udc80'\] has a key that UTF-8 cannot hold"),
    ({"a": LOOP}, ValueError, r"mapping\['a'\] holds itself"),
    ({"a": {1.5: X}}, TypeError, r"mapping\['a'\] has the key 1.5; use str or int"),
    ({True: X}, TypeError, "has the key True"),
    ({"a": [{1}]}, TypeError, r"mapping\['a'\]\[0\] has type set, and nothing is pickled"),
    ({"a": range(3)}, TypeError, "has type range"),
    ({"a": mxp.Generator(0)}, TypeError, r"has type Generator.*pass its state_dict\(\)"),
    ({"a": X.astype(np.complex128)}, TypeError, "has dtype complex128"),
    ({"a": X.astype(object)}, TypeError, "has dtype object"),
    ({"a": np.ma.masked_array(X)}, TypeError, "is a masked array"),
    (X, TypeError, "mapping has type ndarray; pass a dict"),
]


@pytest.mark.parametrize(("state", "error", "message"), UNSTORABLE, ids=[case[2] for case in UNSTORABLE])
def test_what_cannot_be_stored_is_refused_before_writing(path, state, error, message):
    with pytest.raises(error, match=f"^save: .*{message}"):
        mxp.save(path, state)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"names": "w"}, TypeError, "names is 'w'; pass a list"),
        ({"names": [["w"]]}, TypeError, r"names holds \['w'\]"),
        ({"names": ["model.bais"]}, ValueError, "format_1.* nothing named 'model.bais'; the nearest .* 'model.bias'"),
        ({"block": 128}, TypeError, "block is 128; pass None or"),
        ({"block": (0, 128)}, ValueError, r"block is \(0, 128\)"),
        ({"block": (3, 3)}, ValueError, r"format_1.*block=\(3, 3\) \(from the argument\) needs \(1, 2\)"),
        ({"block": (2, 2)}, ValueError, r"format_1.*'model.g' has shape \(2,\), too few axes"),
        ({"like": "cuda"}, TypeError, "like has type str"),
    ],
)
def test_bad_arguments_of_load(options, error, message):
    with pytest.raises(error, match=f"^load: .*{message}"):
        mxp.load(SAMPLE, **options)


def test_bad_paths(path):
    with pytest.raises(TypeError, match=r"save: path has type dict; .* first argument"):
        mxp.save({"x": X}, path)
    with pytest.raises(ValueError, match="load: path is empty"):
        mxp.load("")
    for folder in (path.parent, f"{path}/", f"{path}/."):
        with pytest.raises(ValueError, match="is a folder"):
            mxp.save(folder, {})
    for call in (mxp.load, lambda target: mxp.save(target, {})):
        with pytest.raises(FileNotFoundError) as caught:
            call(path / "inside")
        assert caught.value.filename == str(path / "inside")


SCHEMES = ["mxfp8", "mxfp4", "nvfp4", "int8", "int4"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_block_and_integer_formats(library, rng, path, scheme):
    q = mxp.quantize(normal(rng, (2, 5, 131)), scheme)
    state = {"w": q, "turned": q.mT, "part": [q[1, 2:4]]}
    loaded = round_trip(path, mxp.asarray(state, like=library.put(np.ones(1))), like=library.put(np.ones(1)))
    for got, saved in [(loaded["w"], q), (loaded["turned"], q.mT), (loaded["part"][0], q[1, 2:4])]:
        assert (got.scheme, got.block, got.shape) == (scheme, saved.block, saved.shape)
        assert_same_bits(library.get(got.data), saved.data)
        assert_same_bits(library.get(got.dequantize()), saved.dequantize())
    assert list(mxp.load(path)) == list(state)
    assert mxp.load(path, names=["part.0"])["part.0"].shape == (2, 131)


def test_format_version_2_is_written_only_for_those_formats(path):
    mxp.save(path, {"w": mxp.quantize(np.ones((3, 33)), "nvfp4").T})
    with safe_open(path, "numpy") as file:
        stored = {name: (file.get_slice(name).get_dtype(), file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        metadata = file.metadata()
    assert stored == {"w": ("U8", [3, 17]), "w_scale_inv": ("F8_E4M3", [3, 3]), "w_tensor_scale": ("F32", [])}
    node = {"coded": "w", "scheme": "nvfp4", "block": [1, 16], "shape": [3, 33], "transposed": True}
    assert (metadata["mixprec_version"], json.loads(metadata["mixprec_tree"])) == ("2", {"dict": [["w", node]]})
    with pytest.raises(ValueError, match=r"the file's metadata gives \(16, 1\)"):
        mxp.load(path, block=(1, 32))

    for old, new, cause in [(b"[3,33]", b"[3,35]", "does not fit its metadata"), (b"nvfp4", b"nvfp5", "damaged")]:
        damaged = path.with_name("damaged.safetensors")
        damaged.write_bytes(path.read_bytes().replace(old, new))
        with pytest.raises(ValueError, match=cause):
            mxp.load(damaged)
