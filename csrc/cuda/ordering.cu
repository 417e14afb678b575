#include "cuda/ordering.hpp"

#include "cuda/check.hpp"

namespace mixprec::cuda {
namespace {

constexpr const char* kOrdering = "ordering two streams";

bool is_legacy(Stream stream) { return !stream.handle || stream.handle == cudaStreamLegacy; }

// Zero if the stream is not being captured.
uint64_t capture_of(Stream stream) {
  if (is_legacy(stream)) return 0;
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream.handle, &status, &id), kOrdering);
  return status == cudaStreamCaptureStatusActive ? id + 1 : 0;
}

// Makes the event at its first use. The stream's device is current.
void record_on(cudaStream_t stream, cudaEvent_t& event) {
  if (!event) check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), kOrdering);
  check(cudaEventRecord(event, stream), kOrdering);
}

}  // namespace

RelaxedCaptureMode::RelaxedCaptureMode() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  previous_ = mode;
}

RelaxedCaptureMode::~RelaxedCaptureMode() {
  auto mode = cudaStreamCaptureMode(previous_);
  cudaThreadExchangeStreamCaptureMode(&mode);
}

Event::Event(int device) : device_(device) {}

// Failures are dropped, because this may run after CUDA has shut down.
Event::~Event() {
  if (!event_ && !captured_event_) return;
  try {
    const DeviceGuard guard(device_);
    for (const cudaEvent_t event : {event_, captured_event_})
      if (event) check(cudaEventDestroy(event), kOrdering);
  } catch (const std::runtime_error&) {
  }
}

void Event::record(Stream stream) {
  if (is_legacy(stream)) {
    is_on_legacy_stream_ = true;
    return;
  }
  const DeviceGuard guard(device_);
  if (const uint64_t capture = capture_of(stream)) {
    record_on(stream.handle, captured_event_);
    capture_ = capture;
  } else {
    record_on(stream.handle, event_);
    is_on_legacy_stream_ = false;
  }
}

void Event::block(Stream stream) {
  if (is_on_legacy_stream_ && is_legacy(stream) && stream.device == device_) return;
  const DeviceGuard guard(stream.device);
  if (const uint64_t capture = capture_of(stream)) {
    if (capture == capture_) check(cudaStreamWaitEvent(stream.handle, captured_event_), kOrdering);
    return;
  }
  if (is_on_legacy_stream_) {
    const DeviceGuard own(device_);
    record_on(cudaStreamLegacy, event_);
    is_on_legacy_stream_ = false;
  }
  if (event_) check(cudaStreamWaitEvent(stream.handle, event_), kOrdering);
}

bool Event::done() const {
  if (is_on_legacy_stream_ || !event_) return true;
  const DeviceGuard guard(device_);
  const RelaxedCaptureMode relaxed;
  const cudaError_t status = cudaEventQuery(event_);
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
