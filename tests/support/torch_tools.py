"""What the tests of mixprec.torch share. Importing it skips them where PyTorch is missing."""

import collections
import contextlib
import importlib
import warnings

import pytest

from mixprec import _native

torch = pytest.importorskip("torch")
mxt = importlib.import_module("mixprec.torch")
linear = importlib.import_module("reference.linear")

RECIPES = ["bf16", "current", "delayed", "blockwise"]
ALL_RECIPES = [*RECIPES, "rowwise", "mxfp8", "nvfp4"]
_NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch finds no GPU")
NEEDS_CUDA = [pytest.mark.gpu, _NO_CUDA]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]


def network(recipe=None, dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(37, 131), torch.nn.GELU(), torch.nn.Linear(131, 37)).to(dtype)
    return mxt.convert(model, recipe, **options) if recipe else model


def batch(seed, dtype=torch.float32, rows=19):
    return (torch.randn(rows, 37, generator=torch.Generator().manual_seed(seed)) * (1 + seed % 3)).to(dtype)


def assert_same(actual, expected):
    """Tensors, or lists and dicts of them, numbers and strings."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    else:
        assert actual == expected


def distance(actual, expected):
    return ((actual.double().cpu() - expected.double().cpu()).norm() / expected.double().norm()).item()


@contextlib.contextmanager
def no_waiting():
    """Fails if PyTorch or mixprec makes the host wait for a GPU."""

    def refuse(*_):
        raise AssertionError("mixprec waited for the GPU")

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        for name in ("synchronize_device", "download", "upload"):
            patch.setattr(_native, name, refuse)
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        copies = _native.host_copy_count()
        try:
            yield
            assert _native.host_copy_count() == copies, "mixprec copied to or from the host"
        finally:
            torch.cuda.set_sync_debug_mode("default")


class OperatorCounts(importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode):
    """Inside, `of` counts the calls of each operator, by its name without a namespace."""

    def __init__(self):
        super().__init__()
        self.of = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.of[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


def results(model, x, run=None):
    """The output and every gradient of one pass."""
    x = x.clone().requires_grad_()
    model.zero_grad()
    y = (run or model)(x)
    y.float().square().sum().backward()
    return [y.detach(), x.grad, *(p.grad for p in model.parameters())]
