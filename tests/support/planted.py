"""`python planted.py DEFECT=CHECK,... ARGUMENTS` runs the command with a defect in each of those kernels or operations.

The command's child process imports this file again with the same arguments, and so has the defects too.
"""

import ctypes
import functools
import resource
import sys
import threading

import numpy as np

import mixprec as mxp
from mixprec import _native
from mixprec._cli import main

# It gives up after about a minute, so that the GPU comes free whatever happens to the test.
SPIN = 'extern "C" __global__ void bad() { for (long long start = clock64(); clock64() - start < 100000000000;) {} }'
TRAP = 'extern "C" __global__ void bad() { __trap(); }'

defects = {name: defect for defect, name in (pair.split("=") for pair in sys.argv[1].split(","))}
state = {"kernel": None, "spoiled": False}
if {"spin", "trap"} & set(defects.values()):
    import cupy  # Importing it is slow, and must not count as a hang.


def overwrite(view, values):
    mxp.cast(mxp.asarray(np.asarray(values, np.float32), like=view), view.dtype, out=view)


def wrong_element(function, *arguments, **options):
    """Only results of five columns or more are wrong, so the smallest failing case is known."""
    result = function(*arguments, **options)
    if result.shape[-1] >= 5:
        overwrite(result[..., -1, 4], np.full(result.shape[:-2], 0.3))
    return result


def slightly_off(function, *arguments, **options):
    result = function(*arguments, **options)
    overwrite(result, mxp.to_host(result).astype(np.float32) * (1 + 2**-14))
    return result


def other_order(function, *arguments, **options):
    """A product that sums in another order: it is exact on integers, and only its rounding is wrong."""
    return function(*arguments, **{**options, "split_k": 2})


def no_store(function, *arguments, **options):
    return options["out"]


def stray_store(function, *arguments, **options):
    out = function(*arguments, **options)
    _native.fill_zero(out._view.stream, out._view.pointer + out.shape[-1] * out.dtype.itemsize, out.dtype.itemsize)
    return out


def hang(function, *arguments, **options):
    print("hanging", file=sys.stderr, flush=True)
    threading.Event().wait()


def crash(function, *arguments, **options):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def cuda_error(function, *arguments, **options):
    """Raise a CUDA error. As after a real one, every later call in the process fails."""
    state["spoiled"] = True
    raise RuntimeError("an illegal memory access was encountered")


def launch(source, function, *arguments, **options):
    cupy.RawKernel(source, "bad")((1,), (1,), ())
    return function(*arguments, **options)


spin, trap = functools.partial(launch, SPIN), functools.partial(launch, TRAP)


def plant(name):
    function = getattr(mxp, name)

    @functools.wraps(function)
    def defective(*arguments, **options):
        first = arguments[0].data if isinstance(arguments[0], mxp.Quantized) else arguments[0]
        if state["spoiled"]:
            cuda_error(function)
        if isinstance(first, mxp.DeviceArray):
            check = f"kernel{state['kernel']}" if name == "matmul" else name
        else:
            check = f"{_native.get_cpu_isa()}-{name}"
        if check in defects:
            return globals()[defects[check]](function, *arguments, **options)
        return function(*arguments, **options)

    for module in (mxp, sys.modules[function.__module__]):
        setattr(module, name, defective)


def force_gemm_plan(force, kernel, *arguments):
    state["kernel"] = kernel
    force(kernel, *arguments)


for each in ("matmul", "ulp", "amax", "cumsum", "mean", "softmax"):
    plant(each)
if _native.HAS_CUDA:
    _native.force_gemm_plan = functools.partial(force_gemm_plan, _native.force_gemm_plan)

if __name__ == "__main__":
    sys.exit(main(sys.argv[2:]))
