// Calling CUDA lets other threads in, and dropping memory runs Python code that may come back here. So an entry always
// leaves its container before it is polled or dropped.
#include "bindings/keepalive.hpp"

#include <deque>
#include <functional>
#include <map>

#include "bindings/arrays.hpp"
#include "cuda/runtime/ordering.hpp"

namespace mixprec::bindings {
namespace {

struct DeferredFree {
  std::function<bool()> is_done;
  py::object memory;
};

// Neither is ever destroyed, since Python objects cannot be released after the interpreter has gone.
std::deque<DeferredFree>& pending = *new std::deque<DeferredFree>;
// Memory that was last used on a foreign stream, which cannot be watched until a caller shows that it is still alive.
using ParkedFrees = std::map<std::pair<int, CUstream_st*>, std::vector<py::object>>;
ParkedFrees& parked = *new ParkedFrees;

template <class Body>
void on_gpu([[maybe_unused]] int device, [[maybe_unused]] Body body) {
  if constexpr (ops::kHasCuda) {
    const ReleasedGil released;
    const cuda::DeviceGuard guard(device);
    body();
  }
}

// For a stream that the caller is using, and that is not being captured.
void unpark(cuda::Stream stream) {
  if (const auto node = parked.extract({stream.device, stream.handle})) deferred_free(stream, py::cast(node.mapped()));
}

// Waits for all of the GPU's streams, and then frees what was parked on them.
void wait_for_gpu(int device) {
  ParkedFrees finished;
  for (auto entry = parked.begin(); entry != parked.end();)
    if (const auto current = entry++; current->first.first == device) finished.insert(parked.extract(current));
  on_gpu(device, [] {
    const cuda::RelaxedCaptureMode relaxed;  // Another device may be in a capture.
    cuda::synchronize_device();
  });
}

struct StreamUser {
  cuda::Stream stream;
  py::object memory, stream_owner;

  static void finish(void* held) {
    if (!Py_IsInitialized()) return;
    auto* const user = static_cast<StreamUser*>(held);
    if (user->stream_owner.is_none()) {
      parked[{user->stream.device, user->stream.handle}].push_back(user->memory);
    } else {
      try {
        deferred_free(user->stream, py::make_tuple(user->memory, user->stream_owner));
      } catch (const std::exception&) {
        return;  // CUDA cannot say when the memory is idle, as in a forked child, so it is kept for good.
      }
    }
    delete user;
  }
};

}  // namespace

bool CompletionFlag::done() {
  if (!flag_) {
    std::shared_ptr<std::atomic<bool>> made;
    on_gpu(stream_.device, [&] { made = cuda::watch(stream_); });
    flag_ = made;
  }
  return flag_ && *flag_;
}

std::shared_ptr<CompletionFlag> deferred_free(cuda::Stream stream, py::object memory) {
  auto flag = std::make_shared<CompletionFlag>(stream);
  pending.push_back({[flag] { return flag->done(); }, std::move(memory)});
  return flag;
}

bool has_deferred_frees() { return !pending.empty() || !parked.empty(); }

void poll_frees(cuda::Stream stream) {
  constexpr size_t kMostPolls = 4;
  unpark(stream);
  for (size_t polls = std::min(pending.size(), kMostPolls); polls && !pending.empty(); --polls) {
    DeferredFree entry = std::move(pending.front());
    pending.pop_front();
    if (!entry.is_done()) pending.push_back(std::move(entry));
  }
}

py::object kept_for_stream(cuda::Stream stream, py::object memory, py::object stream_owner) {
  constexpr int kMostParkedStreams = 16;
  bool is_capturing = false;
  if (stream_owner.is_none()) on_gpu(stream.device, [&] { is_capturing = cuda::is_capturing(stream); });
  if (stream_owner.is_none() && !is_capturing) {
    unpark(stream);
    // These streams may never come back, and nothing else shows that they are done.
    const auto is_here = [&](const auto& entry) { return entry.first.first == stream.device; };
    if (std::ranges::count_if(parked, is_here) >= kMostParkedStreams) wait_for_gpu(stream.device);
  }
  return py::capsule(new StreamUser{stream, std::move(memory), std::move(stream_owner)}, StreamUser::finish);
}

void bind_keepalive(py::module_& module) {
  py::class_<CompletionFlag, std::shared_ptr<CompletionFlag>>(module, "CompletionFlag")
      .def_property_readonly("done", &CompletionFlag::done);
  module.def("deferred_free", deferred_free);
  module.def("free_after", [](py::object event, py::object memory) {
    pending.push_back({[event] { return event.attr("done").cast<bool>(); }, std::move(memory)});
  });
  module.def("count_deferred_frees", [] { return pending.size(); });
  module.def("synchronize_device", wait_for_gpu);
  // A producer's view, whose memory is kept until the legacy stream is done with it.
  module.def("kept_for_legacy_stream", [](const View& view) {
    const py::object owner = kept_for_stream({view.device, nullptr}, view.keeper, adapter_of(*view.library).self);
    ops::TensorView kept = view;
    kept.owner = owner.ptr();
    return View(kept);
  });
}

}  // namespace mixprec::bindings
