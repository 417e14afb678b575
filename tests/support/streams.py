"""CuPy and PyTorch with their streams and graphs."""

import contextlib
import ctypes
import gc
import types

from support import backends


class CuPyStreams(backends.CuPy):
    def side_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    @contextlib.contextmanager
    def short_lived_stream(self):
        """A stream that the library does not own, and that is destroyed at the end."""
        handle = self.cupy.cuda.runtime.streamCreate()
        with self.cupy.cuda.Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, handle))):
            yield
        self.synchronize()
        self.cupy.cuda.runtime.streamDestroy(handle)

    def synchronize(self):
        self.cupy.cuda.runtime.deviceSynchronize()

    def keep_busy(self):
        self.cupy.ones(200_000).cumsum()

    def fill(self, x, value):
        x.fill(value)

    def capture(self, work):
        """Returns what `work` returned, and a function that replays it and waits."""
        # With no pool, scratch that is dropped too early is really freed.
        self.cupy.cuda.set_allocator(None)
        gc.collect()
        self.cupy.cuda.runtime.deviceSynchronize()
        with self.side_stream() as stream:
            stream.begin_capture()
            try:
                result = work()
            finally:
                graph = stream.end_capture()
        gc.collect()

        def replay():
            self.cupy.cuda.runtime.deviceSynchronize()
            graph.launch(stream)
            stream.synchronize()

        return result, replay


class TorchStreams(backends.TorchCuda):
    def side_stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    @contextlib.contextmanager
    def short_lived_stream(self):
        cuda, handle = self.torch.cuda, ctypes.c_void_p()
        cuda.check_error(cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
        with cuda.stream(cuda.ExternalStream(handle.value)):
            yield
        self.synchronize()
        cuda.check_error(cuda.cudart().cudaStreamDestroy(handle.value))

    def synchronize(self):
        self.torch.cuda.synchronize()

    def keep_busy(self):
        self.torch.cuda._sleep(10_000_000)

    def fill(self, x, value):
        x.fill_(value)

    def capture(self, work):
        gc.collect()  # Freeing an earlier test's GPU memory would spoil the capture.
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph, stream=self.torch.cuda.Stream()):
            result = work()
        return result, graph.replay
