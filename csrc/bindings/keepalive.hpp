// Memory that must outlive the work queued on it. Every function here is called with the GIL held.
#pragma once

#include "bindings/casters.hpp"

namespace mixprec::bindings {

// Turns true once a stream has got to the point at which it was made or, during a capture, once the graph has gone.
class CompletionFlag {
 public:
  explicit CompletionFlag(cuda::Stream stream) : stream_(stream) { done(); }
  bool done();

 private:
  const cuda::Stream stream_;
  // The legacy stream is barred while a blocking stream is captured, so its flag may have to be made at a later poll.
  std::shared_ptr<std::atomic<bool>> flag_;
};

// Keeps `memory` until the flag that it returns is true.
std::shared_ptr<CompletionFlag> deferred_free(cuda::Stream stream, py::object memory);

bool has_deferred_frees();
// Polls only a few, so that a call stays quick when long-lived graphs pin many buffers. `stream` is the caller's, and
// is not being captured.
void poll_frees(cuda::Stream stream);

// An object that stands in for the owner of memory which `stream` uses, and lets it go only after that stream has.
// `stream_owner` is None for a foreign stream, whose owner may have destroyed it by the time the memory is dropped.
py::object kept_for_stream(cuda::Stream stream, py::object memory, py::object stream_owner);

}  // namespace mixprec::bindings
