"""Bad input gets an error that names the argument and the cure, and nothing is written."""

import subprocess
import sys

import numpy as np
import pytest

import mixprec as mxp
from mixprec import _native
from mixprec._core import device as _device
from support import backends
from support.checks import BF16, E4M3, assert_values

X = np.ones((4, 256), np.float32)
H, F = X.astype(BF16), X.astype(E4M3)
ROWS, TENSOR = mxp.quantize(X, block=(1, 128)), mxp.quantize(X)
EXPERTS = np.ones((2, 256, 3), BF16)

BAD = [
    (lambda: mxp.cast(X.astype(int), "bf16"), TypeError, "cast: x has dtype int64; convert it"),
    (lambda: mxp.cast(X.astype(complex), "bf16"), TypeError, "x has dtype complex128"),
    (lambda: mxp.cast("1.5", "bf16"), TypeError, "x has type str; pass a NumPy"),
    (lambda: mxp.cast(None, "bf16"), TypeError, "x has type NoneType"),
    (lambda: mxp.cast(["1.5"], "bf16"), TypeError, "x is not made of real numbers"),
    (lambda: mxp.cast([1, None], "bf16"), TypeError, "x is not made of real numbers"),
    (lambda: mxp.cast([1j], "bf16"), TypeError, "x is not made of real numbers"),
    (lambda: mxp.cast([[1], [1, 2]], "bf16"), TypeError, "rows of equal length"),
    (lambda: mxp.cast(np.ma.masked_array(X), "bf16"), TypeError, r"x is a masked array.*filled"),
    (lambda: mxp.cast(ROWS, "bf16"), TypeError, r"x is a Quantized; pass its dequantize"),
    (lambda: mxp.cast(X, "fp8"), ValueError, "fmt is 'fp8'; pass 'fp32', 'tf32'"),
    (lambda: mxp.cast(X, "float8_e4m3"), ValueError, "fmt is 'float8_e4m3'"),
    (lambda: mxp.cast(X, np.float64), ValueError, "fmt is .*float64"),
    (lambda: mxp.cast(X, np.int8), TypeError, "fmt is .*int8"),
    (lambda: mxp.cast(X, None), TypeError, "fmt is None"),
    (lambda: mxp.cast(X, mxp.Format(4, 3)), ValueError, r"fmt is Format\("),
    (lambda: mxp.cast(X, "bf16", rounding="up"), ValueError, "rounding is 'up'; pass 'nearest'"),
    (lambda: mxp.cast(X, "bf16", saturate="no"), TypeError, "saturate is 'no'; pass True or False"),
    (
        lambda: mxp.cast(X, "bf16", rounding="stochastic", rng=3),
        TypeError,
        r"rng has type int; pass a mixprec.Generator",
    ),
    (lambda: mxp.cast(X, "bf16", rng=mxp.Generator(1)), ValueError, "rng is given .* pass rounding='stochastic'"),
    (lambda: mxp.cast(X, "bf16", device="gpu"), ValueError, "device is 'gpu'; pass 'cpu', 'cuda'"),
    (lambda: mxp.cast(X, "bf16", device="cuda:-1"), ValueError, "device is 'cuda:-1'"),
    (lambda: mxp.cast([1.0], "fp32", out=[0.0]), TypeError, "out has dtype float64"),
    (lambda: mxp.ulp([1.0], "bf16", out=[0.0]), ValueError, "out is read-only"),
    (lambda: mxp.amax(X, out=np.float32(0)), ValueError, "out is read-only"),
    (lambda: mxp.Format(9, 3), ValueError, "exponent_bits is 9; pass an integer from 2 to 8"),
    (lambda: mxp.Format(8, 24), ValueError, "mantissa_bits is 24"),
    (lambda: mxp.Format(8, 7, has_infinity=False), ValueError, "exponent_bits is 8"),
    (lambda: mxp.Format(4.0, 3), TypeError, "exponent_bits is 4.0"),
    (lambda: mxp.Generator(-1), ValueError, "seed is -1; pass an integer from 0"),
    (lambda: mxp.Generator(0, 2**24), ValueError, "subsequence is 16777216"),
    (lambda: mxp.Generator(0).load_state_dict({"seed": 1}), ValueError, "state has the keys .* pass what"),
    (lambda: mxp.set_num_threads(0), ValueError, "n is 0; pass an integer from 1"),
    (lambda: mxp.DeviceArray((3,)), TypeError, "to_device"),
    (lambda: mxp.to_host({"a": np.array(["x"])}), TypeError, r"x\['a'\] has dtype <U1"),
    (lambda: mxp.asarray(X, like="cuda"), TypeError, "like has type str"),
    (lambda: mxp.quantize(X, "bf16"), ValueError, "fmt is 'bf16'; pass 'e4m3' or 'e5m2'"),
    (lambda: mxp.quantize(X, block=128), TypeError, r"block is 128; pass None or \(rows, columns\)"),
    (lambda: mxp.quantize(X, block=(1, 128.0)), TypeError, "block is"),
    (lambda: mxp.quantize(X, block=(0, 128)), ValueError, r"block is \(0, 128\)"),
    (lambda: mxp.quantize(X[0], block=(128, 128)), ValueError, r"covers two axes but x has shape \(256,\); reshape"),
    (lambda: mxp.quantize(X, amax_floor=-1), ValueError, "amax_floor is -1; pass a finite"),
    (lambda: mxp.quantize(X, amax_floor=np.nan), ValueError, "amax_floor is nan"),
    (lambda: mxp.quantize(X, amax_floor=1e39), ValueError, "amax_floor is 1e"),
    (lambda: mxp.quantize(X, amax_floor="1"), TypeError, "amax_floor is '1'"),
    (lambda: mxp.quantize(X, amax_floor=X), TypeError, "amax_floor has type ndarray"),
    (lambda: mxp.quantize(X, out=F), TypeError, "out has type ndarray; pass a Quantized"),
    (lambda: mxp.quantize(X, out=ROWS), ValueError, "out has block .* pass the same block"),
    (lambda: mxp.quantize(X, "e5m2", out=TENSOR), TypeError, "out.data has dtype float8_e4m3fn"),
    (lambda: mxp.quantize_with_transpose(X[0]), ValueError, r"x has shape \(256,\); reshape it to two axes"),
    (lambda: mxp.quantize_with_transpose(X, out=TENSOR), TypeError, "pass a pair of Quantized"),
    (lambda: mxp.quantize_with_transpose(X, out=(TENSOR, TENSOR)), ValueError, r"out\[1\].data has shape"),
    (lambda: mxp.quantize_with_transpose(X, out=(TENSOR, TENSOR.T)), ValueError, r"out\[1\].data overlaps out\[0\]"),
    (lambda: mxp.round_to(X, (4, 3)), TypeError, r"round_to: fmt is \(4, 3\)"),
    (lambda: mxp.round_to(X, "bf16", out=H), TypeError, "out has dtype bfloat16; pass an array of dtype float32"),
    (lambda: mxp.DelayedScaling("bf16"), ValueError, "DelayedScaling: fmt is 'bf16'"),
    (lambda: mxp.DelayedScaling(history=0), ValueError, "history is 0; pass an integer from 1"),
    (lambda: mxp.DelayedScaling(margin=-1), ValueError, "margin is -1"),
    (lambda: mxp.autocast("e4m3"), ValueError, "autocast: fmt is 'e4m3'; pass 'bf16'"),
    (lambda: mxp.sum(X, 2), ValueError, "sum: axis is 2, but x has 2 axes"),
    (lambda: mxp.mean(X, (1, -1)), ValueError, "name each at most once"),
    (lambda: mxp.norm(X, 1.0), TypeError, "norm: axis is 1.0; pass an integer"),
    (lambda: mxp.cumsum(X, (0, 1)), TypeError, r"cumsum: axis is \(0, 1\); pass one integer"),
    (lambda: mxp.sum(X, method="fast"), ValueError, "method is 'fast'; pass 'pairwise'"),
    (lambda: mxp.sum(X, accumulator="int32"), ValueError, "accumulator is 'int32'; pass 'fp64'"),
    (lambda: mxp.sum([1.0], rounding="stochastic"), ValueError, "a float64 accumulator rounds only to nearest"),
    (lambda: mxp.sum(X, 1, out=H[:, 0]), TypeError, "out has dtype bfloat16"),
    (lambda: mxp.Quantized(F.view(np.uint8), 1.0), TypeError, "data has dtype uint8; pass float8"),
    (lambda: mxp.Quantized(F, X[:, :3], (1, 128)), ValueError, r"scale has shape \(4, 3\) .* needs \(4, 2\)"),
    (lambda: mxp.Quantized(F, np.ones((4, 2), int), (1, 128)), TypeError, "scale has dtype int64"),
    (
        lambda: mxp.matmul(H, H.T, bias=X[0]),
        ValueError,
        r"bias has shape \(256,\); pass one for each column, in shape \(4,\)",
    ),
    (lambda: mxp.matmul(H, H.T, bias=F[0, :4]), TypeError, "bias has dtype float8_e4m3fn; pass an array of float32"),
    (lambda: mxp.matmul(H, H.T, bias=[1, 2, 3, 4]), TypeError, "bias has dtype float64"),
    (lambda: mxp.matmul(H, H.T, accumulate=True), ValueError, "accumulate is True but there is no out"),
    (lambda: mxp.matmul(H, H.T, accumulate=X), TypeError, "accumulate is"),
    (lambda: mxp.matmul(H, H.T, split_k=0), ValueError, "split_k is 0; pass an integer from 1"),
    (lambda: mxp.matmul(H, H.T, split_k="auto"), TypeError, "split_k is 'auto'"),
    (
        lambda: mxp.grouped_matmul(H[0], EXPERTS, [4]),
        ValueError,
        r"grouped_matmul: a has shape .*; pass \(M, K\) and \(G, K, N\)",
    ),
    (lambda: mxp.grouped_matmul(H, EXPERTS.mT, [1, 4]), ValueError, "b needs 256 rows.* w.mT"),
    (lambda: mxp.grouped_matmul(H, EXPERTS, [0, 1, 4]), ValueError, "b has 2 matrices; .* no leading 0"),
    (
        lambda: mxp.grouped_matmul(H, EXPERTS, [3, 1]),
        ValueError,
        r"offsets\[1\] is 1, outside 3 to 4; .*cumulative sum",
    ),
    (lambda: mxp.grouped_matmul(H, EXPERTS, np.int32([-1, 4])), ValueError, r"offsets\[0\] is -1, outside 0 to 4"),
    (lambda: mxp.grouped_matmul(H, EXPERTS, [1, 2**40]), ValueError, r"offsets\[1\] is \d+, outside 1 to 4"),
    (
        lambda: mxp.grouped_matmul(H, EXPERTS, [1.0, 4.0]),
        TypeError,
        "offsets holds something other than 64-bit integers",
    ),
    (lambda: mxp.grouped_matmul(H, EXPERTS, X[0, :2]), TypeError, "offsets has dtype float32; pass int32 or int64"),
    (lambda: mxp.grouped_matmul(H, EXPERTS, [1, 4], bias=X[:3, :3]), ValueError, r"in shape \(3,\) or \(2, 3\)"),
    (lambda: mxp.grouped_matmul(H, EXPERTS, [1, 4], promote_every=128), ValueError, "grouped_matmul: promote_every"),
    (lambda: ROWS[:, :100], IndexError, "reaches into blocks"),
    (lambda: ROWS[:, ::-1], IndexError, "reaches into blocks"),
    (lambda: ROWS.T[0], IndexError, "reaches into blocks"),
    (lambda: ROWS.reshape(8, 128), ValueError, r"would cut blocks .* end it with \(256,\)"),
    (lambda: ROWS.reshape(2, 2, 256).T, ValueError, "use mT"),
    (lambda: ROWS.dequantize("e5m2"), ValueError, "dtype is 'e5m2'"),
    (lambda: np.asarray(ROWS), TypeError, "dequantize"),
    (lambda: mxp.matmul(H, H), ValueError, r"b has shape \(4, 256\); b needs 256 rows.* w.T"),
    (lambda: mxp.matmul(2.0, H), ValueError, "a has no axes"),
    (lambda: mxp.matmul(H.reshape(2, 2, 256), H.reshape(4, 256, 1)), ValueError, "leading axis"),
    (lambda: mxp.matmul(H, H.T.astype(np.int8)), TypeError, "b has dtype int8"),
    (lambda: mxp.matmul(H, H.T.astype(np.float16)), TypeError, "a is bf16 and b is fp16; pass compute="),
    (lambda: mxp.matmul(H, np.float64(X.T), emulate="h100"), TypeError, "b is float64.* compute='fp32'"),
    (lambda: mxp.matmul(X, X.T, emulate="v100"), ValueError, "no tf32 for float32 products; pass compute='fp16'"),
    (lambda: mxp.matmul(X, X.T, emulate="h100", promote_every=128), ValueError, "only to fp8"),
    (lambda: mxp.matmul(X, X.T, compute="e4m3"), ValueError, "compute is 'e4m3'; pass 'fp32', 'tf32'"),
    (lambda: mxp.matmul(ROWS, ROWS.T, compute="bf16"), ValueError, "compute rounds plain operands"),
    (lambda: mxp.matmul(H, H.T, emulate="h800"), ValueError, "emulate is 'h800'; pass 'v100'"),
    (lambda: mxp.matmul(H, H.T, emulate="v100"), ValueError, "no bf16; pass compute='fp16'"),
    (lambda: mxp.matmul(H, H.T, out_dtype="e4m3"), ValueError, "out_dtype is 'e4m3'"),
    (lambda: mxp.matmul(H, H.T, out=np.zeros((4, 4))), TypeError, "out has dtype float64"),
    (lambda: mxp.matmul(H, H.T, out=np.zeros((4, 4), BF16), out_dtype="fp32"), TypeError, "out has dtype bfloat16"),
    (lambda: mxp.matmul(H, H.T, emulate="h100", promote_every=None), ValueError, "only to fp8"),
    (lambda: mxp.matmul(F, F.T, promote_every=128), ValueError, "without emulate"),
    (lambda: mxp.matmul(F, F.T, emulate="h100", promote_every=48), ValueError, "is 48; .* multiple of 32"),
    (lambda: mxp.matmul(F, F.T, emulate="h100", promote_every=0), ValueError, "promote_every is 0"),
    (lambda: mxp.matmul(F, F.T, emulate="h100", promote_every=128.0), TypeError, "promote_every is 128.0"),
    (lambda: mxp.matmul(ROWS, ROWS.T, emulate="h100", promote_every=None), ValueError, "scales that change along K"),
    (lambda: mxp.matmul(ROWS.T, ROWS, emulate="h100", promote_every=128), ValueError, "that tensor cores take"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD, ids=[message for _, _, message in BAD])
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_bad_out_is_left_alone_and_no_noise_is_drawn(backend):
    generator, whole = mxp.Generator(1), backend.put(np.full((4, 4), 1.0001, np.float32))
    options = {"rounding": "stochastic", "rng": generator, **backend.options}
    for x, fmt, out, error, message in [
        (whole[:2], "tf32", whole[1:3], ValueError, "out overlaps x; pass an array with memory of its own"),
        (whole, "tf32", whole.T, ValueError, "out overlaps x"),
        (whole[:2], "bf16", whole[2:], TypeError, "out has dtype float32; pass an array of dtype bfloat16"),
        (whole[:2], "tf32", whole[3:], ValueError, r"out has shape \(1, 4\); pass an array of shape \(2, 4\)"),
    ]:
        with pytest.raises(error, match=message):
            mxp.cast(x, fmt, out=out, **options)
    codes = backend.put(np.ones((4, 4), E4M3))
    with pytest.raises(ValueError, match=r"out\.scale overlaps x"):
        mxp.quantize(whole, block=(1, -1), out=mxp.Quantized(codes, whole[:, :1], (1, -1)), **options)
    assert_values(backend.get(whole), np.float32(1.0001))
    assert_values(backend.get(codes), 1)
    assert generator.state_dict()["call"] == 0


def test_a_product_may_not_overwrite_an_operand_or_its_scales(backend):
    x, q = backend.put(np.ones((2, 2), BF16)), mxp.quantize(backend.put(X[:2]), block=(1, 128))
    w = mxp.quantize(backend.put(X[:2]), block=(128, 128))
    with pytest.raises(ValueError, match="out overlaps b"):
        mxp.matmul(backend.put(np.ones((2, 2), BF16)), x, out=x, **backend.options)
    with pytest.raises(ValueError, match=r"out overlaps a\.scale"):
        mxp.matmul(q, w.T, out=q.scale, **backend.options)
    assert_values(backend.get(x), 1)


def test_outputs_that_cannot_be_written():
    frozen = np.frombuffer(bytes(8), np.float32)
    twice = np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), (2,), (0,))
    for out, message in [
        (frozen, "read-only"),
        (np.zeros(2, ">f4"), "native byte order"),
        (twice, "elements that overlap"),
    ]:
        with pytest.raises(ValueError, match=message):
            mxp.cast([1, 2], "fp32", out=out)
        assert_values(out, 0)


@pytest.mark.parametrize("other", backends.LIBRARIES[1:])
def test_mixed_libraries_and_devices(other):
    other = other()
    error, theirs = ValueError if other.on_gpu else TypeError, other.put(np.zeros((4, 256), BF16))
    with pytest.raises(
        error, match=r"b is a \w+ array on .* but a is a NumPy array on the CPU; .*asarray\(b, like=a\)"
    ):
        mxp.matmul(H, theirs.T)
    with pytest.raises(error, match=r"asarray\(out, like=x\)"):
        mxp.cast(X, "bf16", out=theirs)
    with pytest.raises(error, match=r"asarray\(scale, like=data\)"):
        mxp.Quantized(F, other.put(np.float32(1)))
    assert_values(other.get(theirs), 0)


def test_a_gpu_request_without_a_gpu_says_what_is_missing(no_gpu_env):
    program = """
import sys, mixprec as mxp
assert not mxp.cuda_available() and mxp.cast([1.0], "bf16") == 1
assert not {"torch", "cupy"} & set(sys.modules)
for call in (lambda: mxp.cast([1.0], "bf16", device="cuda"), lambda: mxp.to_device([1.0])):
    try:
        call()
    except ValueError as error:
        print(error)
"""
    first, second = subprocess.check_output([sys.executable, "-c", program], env=no_gpu_env, text=True).splitlines()
    assert first.startswith("cast: device='cuda' needs a GPU, but ")
    assert second.startswith("to_device: device needs a GPU, but ")
    assert first.endswith("or stay on the CPU")


@pytest.mark.gpu
def test_gpu_data_is_never_computed_on_the_cpu():
    x = mxp.to_device(H)
    with pytest.raises(ValueError, match=r"device is 'cpu' but x is on GPU 0; .*to_host"):
        mxp.cast(x, "fp32", device="cpu")
    with pytest.raises(ValueError, match="emulate='h100' runs on the CPU"):
        mxp.matmul(x, x.T, emulate="h100")
    with pytest.raises(TypeError, match=r"a is float64.* compute="):
        mxp.matmul(np.float64(X), X.T, device="cuda")
    with pytest.raises(ValueError, match="names GPU 99; pass one from 0"):
        mxp.to_device(X, 99)


@pytest.mark.parametrize(
    ("capability", "built", "wanted"),
    [(89, "sm_80", 89), (90, "sm_80, sm_89", 90), (120, "sm_90a", 89), (86, "sm_89", 80)],
)
def test_a_build_for_other_gpus_names_the_cure(monkeypatch, capability, built, wanted):
    monkeypatch.setattr(_device, "gpu_count", lambda: (1, ""))
    monkeypatch.setattr(_device, "why_unusable", _device.why_unusable.__wrapped__)
    monkeypatch.setattr(_native, "device_info", lambda device: ("A card", capability, 10), raising=False)
    monkeypatch.setitem(_native.BUILD, "architectures", built)
    with pytest.raises(ValueError, match=f"is for {built}; install it again .* MIXPREC_CUDA_ARCH={wanted}$"):
        mxp.cast(X, "bf16", device="cuda:0")


def test_masked_arrays_are_refused_inside_lists_too():
    masked, labels = np.ma.array([1.0, 2.0, 1e9], mask=[0, 0, 1]), np.ma.array([0, 1], mask=[0, 1])
    for call in (
        lambda: mxp.mean([masked, masked]),
        lambda: mxp.cast(([[1, 2, 3], masked],), "bf16"),
        lambda: mxp.sum(list(masked)),
        lambda: mxp.analyze([[masked]], "fp16"),
        lambda: mxp.cross_entropy(np.ones((1, 2, 3)), [labels]),
        lambda: mxp.mse_loss_backward(np.ma.array(1.0, mask=True), np.ones(2), np.ones(2)),
    ):
        with pytest.raises(TypeError, match="masked array, whose mask would be lost"):
            call()
    assert mxp.mean([masked.data[:2], masked.data[:2]]) == 1.5
