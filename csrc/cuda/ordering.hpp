// Ordering between the streams and devices that take turns with one piece of state. This header needs no CUDA toolkit.
#pragma once

#include "cuda/runtime.hpp"

struct CUevent_st;

namespace mixprec::cuda {

// While it lives, this thread may wait and poll without spoiling the capture of some other stream.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode();
  ~RelaxedCaptureMode();
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;

 private:
  int previous_;
};

// A point in one device's streams. It keeps no stream's handle, since the owner may destroy a stream at any time.
//
// CUDA cannot order work inside a capture against work outside it, so each capture has a point of its own.
class Event {
 public:
  explicit Event(int device);
  ~Event();
  Event(const Event&) = delete;

  // Moves the point to the end of `stream`, which belongs to this event's device.
  void record(Stream stream);

  // Work that `stream` is given from now on waits for the point. The stream may belong to any device.
  void block(Stream stream);

  // Whether memory that was used up to the point may now be freed on the legacy stream.
  bool done() const;

 private:
  const int device_;
  CUevent_st *event_ = nullptr, *captured_event_ = nullptr;
  uint64_t capture_ = 0;  // The capture in which `captured_event_` was last recorded.
  // The legacy stream is never destroyed, so its event is recorded only when another stream needs it.
  bool is_on_legacy_stream_ = false;
};

// Copies to the stream's device from another one, with or without peer access.
void copy_from_peer(void* target, const void* source, int source_device, int64_t bytes, Stream stream);

}  // namespace mixprec::cuda
