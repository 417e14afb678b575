// Ordering between the streams and devices that share one piece of device state. This header needs no CUDA toolkit.
#pragma once

#include "cuda/runtime/context.hpp"

struct CUevent_st;

namespace mixprec::cuda {

bool is_legacy(Stream stream);

// While a blocking stream is being captured, any use of the legacy stream would spoil the capture.
bool legacy_stream_is_barred();

// While it lives, this thread may wait and poll without spoiling the capture of some other stream.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode();
  ~RelaxedCaptureMode();
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;

 private:
  int previous_;
};

// The context in which to make an event that will be recorded on this stream.
Context context_for_events(Stream stream);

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
  // A CUDA event can be recorded only in the context that made it, though a stream of any other may wait for it.
  struct Slot {
    CUevent_st* handle = nullptr;
    Context context{};

    void record(Stream stream);
  };

  const int device_;
  Slot event_, captured_event_;
  uint64_t capture_ = 0;              // The capture in which `captured_event_` was last recorded.
  bool is_on_legacy_stream_ = false;  // Later work on that stream then needs no wait.
};

// Copies to the stream's device from another one, with or without peer access.
void copy_from_peer(void* target, const void* source, int source_device, int64_t bytes, Stream stream);

}  // namespace mixprec::cuda
