"""`mixprec info`."""

import platform
from collections.abc import Iterator

import ml_dtypes
import numpy as np
import safetensors

from .. import __version__, _native
from .._core.device import gpu_count, why_unusable
from .._core.threads import get_num_threads
from .._ops.tensor_core_models import model_of
from .output import Facts, counted, table


def survey() -> Facts:
    count, reason = gpu_count()
    return {
        "version": __version__,
        "python": platform.python_version(),
        "libraries": {library.__name__: library.__version__ for library in (np, ml_dtypes, safetensors)},
        "build": {"has_cuda": _native.HAS_CUDA, **_native.BUILD},
        "cpu": {
            "machine": platform.machine(),
            "level": _native.get_cpu_isa(),
            "levels": _native.cpu_isas(),
            "threads": get_num_threads(),
        },
        "gpus": [_gpu(device) for device in range(count)],
        "why_no_gpu": None if count else reason,
    }


def _gpu(device: int) -> Facts:
    name, capability, sms = _native.device_info(device)
    facts = {"name": name, "capability": f"{capability // 10}.{capability % 10}", "sms": sms, "model": model_of(device)}
    if reason := why_unusable(device):
        return {**facts, "kernels": None, "fp8": None, "why_no_kernels": reason}
    arch = _native.arch_of(capability)
    fp8 = "native" if arch.has_fp8_mma else "widened to fp16"
    return {**facts, "kernels": arch.mma_instruction, "fp8": fp8, "why_no_kernels": None}


def describe(facts: Facts) -> Iterator[str]:
    build, cpu = facts["build"], facts["cpu"]
    libraries = ", ".join(f"{name} {version}" for name, version in facts["libraries"].items())
    cuda = f"CUDA {build['cuda']} for {build['architectures']}" if build["has_cuda"] else "no CUDA"
    levels = f"{cpu['level']} kernels (it can run {', '.join(cpu['levels'])})"
    rows = [
        ("mixprec", facts["version"]),
        ("Python", f"{facts['python']}, with {libraries}"),
        ("Build", f"{build['compiler']}, {cuda}"),
        ("CPU", f"{cpu['machine']}, {counted(cpu['threads'], 'thread')}, {levels}"),
    ]
    for index, gpu in enumerate(facts["gpus"]):
        kernels = f"{gpu['kernels']} kernels, fp8 {gpu['fp8']}"
        rows.append((f"GPU {index}", f"{gpu['name']}, compute capability {gpu['capability']}, {gpu['sms']} SMs"))
        rows.append(("", kernels if gpu["kernels"] else f"no kernels run on it: {gpu['why_no_kernels']}"))
        model = f"emulate={gpu['model']!r} is the model of its tensor cores"
        rows.append(("", model if gpu["model"] else "emulate has no model of its tensor cores"))
    if not facts["gpus"]:
        rows.append(("GPU", f"none, so everything runs on the CPU: {facts['why_no_gpu']}"))
    return table(rows, "<<")
