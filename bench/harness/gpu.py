"""A GPU as a back end to measure on. CuPy provides the memory, the events and the graphs."""

import contextlib
import functools
import gc
import math
import os
import shutil
import statistics
import subprocess
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

import mixprec as mxp
from mixprec import _native

from ..baselines import cublaslt
from . import CUBLAS, TORCH, Backend, Candidate, Sampler, Shape, T, Unsupported, Work, baseline_module, interleave
from .accuracy import require_close
from .host_clock import can_drop_launches, dropping_launches, host_sampler

L2_MULTIPLE = 3  # Between two uses of an array, this many times the L2 cache's size is moved.
SAMPLE_SECONDS, TRIAL_SECONDS = 2e-3, 5e-4  # The shortest reported sample, and the shortest trial.
MOST_SETS = 2048  # With this limit, calls that move under about 75 KB on an H100 may hit in the L2 cache.
TRIAL_ROUNDS, FINALISTS = 3, 4
POOL_BYTES = 16 << 30  # The memory pools may keep this between cases. The largest case needs as much again.

# A thread loads all of its 16-byte vectors before it stores one.
COPY_THREADS, COPY_VECTORS = 256, 4
_copy_kernel = cupy.RawKernel(
    f"""
    extern "C" __global__ void bench_copy(const uint4* source, uint4* target, long long count) {{
      const long long first = blockIdx.x * {COPY_THREADS * COPY_VECTORS}LL + threadIdx.x;
      uint4 vectors[{COPY_VECTORS}];
      for (int i = 0; i < {COPY_VECTORS}; ++i)
        if (first + i * {COPY_THREADS} < count) vectors[i] = source[first + i * {COPY_THREADS}];
      for (int i = 0; i < {COPY_VECTORS}; ++i)
        if (first + i * {COPY_THREADS} < count) target[first + i * {COPY_THREADS}] = vectors[i];
    }}
    """,
    "bench_copy",
)


# Box and Muller's transform of SplitMix64's bits. CuPy's generator needs cuRAND, which no extra of ours brings.
_normal_kernel = cupy.ElementwiseKernel(
    "uint64 seed",
    "float32 y",
    """
    unsigned long long z = ((seed << 40) + i + 1) * 0x9E3779B97F4A7C15ull;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
    z ^= z >> 31;
    float radius = (unsigned(z >> 41) + 0.5f) / 8388608.0f, turn = (unsigned(z & 0x7FFFFF) + 0.5f) / 8388608.0f;
    y = sqrtf(-2.0f * logf(radius)) * cospif(2.0f * turn);
    """,
    "bench_normal",
)


class Gpu(Backend):
    def __init__(self, tiny: bool, without: tuple[str, ...] = ()) -> None:
        super().__init__(tiny, without)
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.stream.use()
        self.name, self.capability, self.sms = _native.device_info(0)
        self.l2_bytes = cupy.cuda.Device().attributes["L2CacheSize"]
        self.workspace = cupy.empty(cublaslt.WORKSPACE_BYTES, np.uint8)
        self.normal((1,), 0)  # If CuPy cannot compile a kernel, say so once, and not for each case.
        self.torch: Any = None
        try:
            self.torch = self._pytorch()
        except Unsupported as reason:
            self._why_no_pytorch = str(reason)

    def _pytorch(self) -> Any:
        """Import PyTorch, and set it to work on the benchmark's stream."""
        self.require_wanted(TORCH)
        os.environ["CUBLASLT_WORKSPACE_SIZE"] = str(cublaslt.WORKSPACE_BYTES >> 10)
        torch = baseline_module("torch")
        if not torch.cuda.is_available():
            raise Unsupported("it finds no GPU")
        torch.cuda.set_stream(torch.cuda.ExternalStream(self.stream.ptr))
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        return torch

    def describe(self) -> dict[str, Any]:
        query, answer = ["nvidia-smi", "--query-gpu=driver_version,power.limit", "--format=csv,noheader"], ""
        if shutil.which(query[0]):  # nvidia-smi's own numbering ignores CUDA_VISIBLE_DEVICES.
            card = f"--id={cupy.cuda.Device().pci_bus_id}"
            answer = subprocess.run([*query, card], capture_output=True, text=True).stdout
        driver, _, power = answer.strip().partition(", ")
        cublas_version = None
        with contextlib.suppress(Unsupported):
            self.require_wanted(CUBLAS)
            cublas_version = cublaslt.version()
        return {
            "gpu": self.name,
            "capability": self.capability,
            "sms": self.sms,
            "l2_bytes": self.l2_bytes,
            "power_limit": power or None,
            "driver": driver or None,
            "cuda_driver": cupy.cuda.runtime.driverGetVersion(),
            "cublasLt": cublas_version,
            "cupy": cupy.__version__,
        }

    def normal(self, shape: Shape, seed: int) -> Any:
        return _normal_kernel(np.uint64(seed), cupy.empty(shape, np.float32))

    def own(self, x: Any) -> Any:
        return mxp.asarray(x, like=self.workspace)

    def tensors(self, x: Any) -> Any:
        if not self.torch:
            raise Unsupported(self._why_no_pytorch)
        return mxp.asarray(x, like=self.torch.empty(0, device="cuda"))

    def sets(self, nbytes: int, make: Callable[[], T]) -> list[T]:
        count = 2 if self.tiny else min(1 + math.ceil(L2_MULTIPLE * self.l2_bytes / nbytes), MOST_SETS)
        return [make() for _ in range(count)]

    def copy(self, elements: int, nbytes: int) -> Candidate:
        """The faster of the driver's copy and a kernel that moves 64 bytes a thread."""
        first = self.normal((max(nbytes // 32, 1) * 4,), 0)
        pairs = self.sets(nbytes, lambda: (first.copy(), cupy.zeros_like(first)))

        def by_driver(source: Any, target: Any) -> None:
            target.data.copy_from_device_async(source.data, source.nbytes)

        def by_kernel(source: Any, target: Any) -> None:
            count = source.nbytes // 16
            _copy_kernel((-(-count // (COPY_THREADS * COPY_VECTORS)),), (COPY_THREADS,), (source, target, count))

        def check(_: object) -> float:
            return require_close(pairs[0][1][-99:].get(), first[-99:].get(), 0)

        ways = [Candidate([functools.partial(way, *pair) for pair in pairs], check) for way in (by_driver, by_kernel)]
        best = self.fastest(ways)
        pairs[0][1].fill(0)
        return best

    def fastest(self, ways: list[Candidate]) -> Candidate:
        """The fastest of the ways that can run. If none can, the last one's error is raised."""
        if len(ways) == 1:
            return ways[0]
        samplers = {}
        for index, way in enumerate(ways):
            try:
                samplers[index] = self.sampler(way, brief=True)
            except (RuntimeError, Unsupported):
                if not samplers and way is ways[-1]:
                    raise
        if len(samplers) > FINALISTS:
            heat = {index: sample() for index, sample in samplers.items()}
            samplers = {index: samplers[index] for index in sorted(heat, key=heat.__getitem__)[:FINALISTS]}
        samples = interleave(samplers, 1 if self.tiny else TRIAL_ROUNDS)
        return ways[min(samples, key=lambda index: statistics.median(samples[index]))]

    def elapsed(self, work: Work) -> float:
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record(self.stream)
        work()
        end.record(self.stream)
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3

    def _captured(self, runs: list[Work], clock: str) -> Work:
        """PyTorch keeps its memory for a graph only if it makes the capture itself."""
        if clock == "torch":
            graph = self.torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="relaxed")
            finish = graph.capture_end
        else:
            self.stream.begin_capture()
            finish = self.stream.end_capture
        try:
            for run in runs:
                run()
        except Exception:
            with contextlib.suppress(RuntimeError):  # The first error is the one that explains.
                finish()
            raise
        made = finish()
        return graph.replay if clock == "torch" else functools.partial(made.launch, self.stream)

    def sampler(self, candidate: Candidate, brief: bool = False) -> Sampler:
        """Calls are replayed from a graph, so that no candidate's time includes Python's."""
        runs = candidate.runs
        if candidate.clock == "host":
            return functools.partial(self._host_time, host_sampler(runs, self.tiny))
        for run in runs:  # Whatever a first call sets up must not be captured.
            run()
        if candidate.clock == "waits":
            return lambda: self.elapsed(lambda: [run() for run in runs]) / len(runs)
        replay = self._captured(runs, candidate.clock)

        def sample() -> float:
            replay()  # A warm-up, which also hides the next launch's latency.
            return self.elapsed(replay) / len(runs)  # `runs` keeps the arrays of the graph alive.

        least_seconds = TRIAL_SECONDS if brief else SAMPLE_SECONDS
        if not self.tiny and (repeats := math.ceil(least_seconds / (sample() * len(runs)))) > 1:
            runs = runs * repeats
            replay = self._captured(runs, candidate.clock)
        return sample

    def _host_time(self, sample: Sampler) -> float:
        self.stream.synchronize()
        with dropping_launches() if can_drop_launches() else contextlib.nullcontext():
            return sample()

    def tidy(self) -> None:
        cupy.cuda.runtime.deviceSynchronize()
        pool = cupy.get_default_memory_pool()
        if pool.total_bytes() + (self.torch.cuda.memory_reserved() if self.torch else 0) > POOL_BYTES:
            gc.collect()
            pool.free_all_blocks()
            if self.torch:
                self.torch.cuda.empty_cache()
