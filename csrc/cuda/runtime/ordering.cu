#include "cuda/runtime/ordering.hpp"

#include "cuda/runtime/check.hpp"

namespace mixprec::cuda {
namespace {

constexpr const char* kOrdering = "ordering two streams";

}  // namespace

uint64_t capture_of(Stream stream) {
  if (is_legacy(stream)) return 0;
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream.handle, &status, &id), kOrdering);
  return status == cudaStreamCaptureStatusActive ? id + 1 : 0;
}

bool is_legacy(Stream stream) { return !stream.handle || stream.handle == cudaStreamLegacy; }

bool legacy_stream_is_barred() {
  cudaStreamCaptureStatus status;
  if (cudaStreamIsCapturing(cudaStreamLegacy, &status) == cudaSuccess) return false;
  cudaGetLastError();
  return true;
}

RelaxedCaptureMode::RelaxedCaptureMode() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  previous_ = mode;
}

RelaxedCaptureMode::~RelaxedCaptureMode() {
  auto mode = cudaStreamCaptureMode(previous_);
  cudaThreadExchangeStreamCaptureMode(&mode);
}

// A green context shares the events of the primary one, which is never destroyed.
Context context_for_events(Stream stream) {
  const Context context = context_of(stream);
  return is_partition(context) ? primary_context(stream.device) : context;
}

// The stream's device is current.
void Event::Slot::record(Stream stream) {
  if (const Context wanted = context_for_events(stream); wanted != context) {
    const ContextGuard guard(wanted);
    cudaEvent_t made;
    check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), kOrdering);
    context = wanted;
    if (const cudaEvent_t old = std::exchange(handle, made)) check(cudaEventDestroy(old), kOrdering);
  }
  check(cudaEventRecord(handle, stream.handle), kOrdering);
}

Event::Event(int device) : device_(device) {}

// Failures are dropped, because this may run after CUDA has shut down.
Event::~Event() {
  if (!event_.handle && !captured_event_.handle) return;
  try {
    const DeviceGuard guard(device_);
    for (const cudaEvent_t event : {event_.handle, captured_event_.handle})
      if (event) check(cudaEventDestroy(event), kOrdering);
  } catch (const std::runtime_error&) {
  }
}

void Event::record(Stream stream) {
  const DeviceGuard guard(device_);
  if (is_legacy(stream) && legacy_stream_is_barred()) return;  // No work can have been queued there either.
  if (const uint64_t capture = capture_of(stream)) {
    captured_event_.record(stream);
    capture_ = capture;
  } else {
    event_.record(stream);
    is_on_legacy_stream_ = is_legacy(stream);
  }
}

void Event::block(Stream stream) {
  if (is_on_legacy_stream_ && is_legacy(stream) && stream.device == device_) return;
  const DeviceGuard guard(stream.device);
  if (const uint64_t capture = capture_of(stream)) {
    if (capture == capture_) check(cudaStreamWaitEvent(stream.handle, captured_event_.handle), kOrdering);
    return;
  }
  if (event_.handle) check(cudaStreamWaitEvent(stream.handle, event_.handle), kOrdering);
}

bool Event::done() const {
  if (is_on_legacy_stream_ || !event_.handle) return true;
  const DeviceGuard guard(device_);
  const RelaxedCaptureMode relaxed;
  const cudaError_t status = cudaEventQuery(event_.handle);
  if (status == cudaErrorNotReady) {
    cudaGetLastError();
    return false;
  }
  check(status, "asking whether a stream has finished");
  return true;
}

void copy_from_peer(void* target, const void* source, int source_device, int64_t bytes, Stream stream) {
  check(cudaMemcpyPeerAsync(target, stream.device, source, source_device, bytes, stream.handle),
        "copying from another GPU");
}

}  // namespace mixprec::cuda
