// What exists only in a CUDA build.
#include "cuda/cuda.hpp"

#include "bindings/recording.hpp"
#include "cuda/runtime/ordering.hpp"

namespace mixprec::bindings {
namespace {

// Binds `function`, which takes the stream first, to run on the stream's device.
template <class Result, class... Arguments>
void def_on_device(py::module_& module, const char* name, Result (*function)(cuda::Stream, Arguments...)) {
  module.def(
      name,
      [function](Where where, Arguments... arguments) {
        const cuda::DeviceGuard guard(where.first);
        return function(unpack(where), arguments...);
      },
      WithoutGil());
}

void upload(Where where, Address target, Address source, int64_t bytes) {
  const cuda::DeviceGuard guard(where.first);
  const cuda::RelaxedCaptureMode relaxed;
  cuda::upload(pointer(target), pointer(source), bytes, unpack(where));
}

void download(Where where, Address target, Address source, int64_t bytes) {
  const cuda::DeviceGuard guard(where.first);
  const cuda::RelaxedCaptureMode relaxed;
  cuda::download(pointer(target), pointer(source), bytes, unpack(where));
}

void copy_from_peer(Where where, Address target, Address source, int source_device, int64_t bytes) {
  const cuda::DeviceGuard guard(where.first);
  cuda::copy_from_peer(pointer(target), pointer(source), source_device, bytes, unpack(where));
}

void fill_zero(Where where, Address target, int64_t bytes) {
  const cuda::DeviceGuard guard(where.first);
  cuda::fill_zero(pointer(target), bytes, unpack(where));
}

void next_philox_offset(Where where, Address counter, Address ticket) {
  const cuda::DeviceGuard guard(where.first);
  cuda::next_philox_offset(pointer<uint64_t>(counter), pointer<uint64_t>(ticket), unpack(where));
}

void matmul(Where where, const ProductTuple& product, int capability) {
  const cuda::DeviceGuard guard(where.first);
  cuda::matmul(unpack(product), capability, unpack(where));
}

struct Allocation {
  Allocation(int device, int64_t bytes) : device(device), data(cuda::allocate(bytes, device)) {}
  Allocation(int device, int64_t bytes, Address source)
      : device(device), data(cuda::allocate_filled(pointer(source), bytes, device)) {}
  Allocation(const Allocation&) = delete;
  ~Allocation() { cuda::release(data, device); }

  const int device;
  void* const data;
};

struct Watch {
  std::shared_ptr<std::atomic<bool>> done;
};

}  // namespace

void bind_cuda(py::module_& module) {
  using cuda::Stream;
  module.def(
      "device_count",
      [] {
        std::string reason;
        const int count = cuda::device_count(reason);
        return std::pair(count, reason);
      },
      WithoutGil());
  module.def("current_device", cuda::current_device);
  module.def("device_info", [](int device) {
    const cuda::DeviceInfo& info = cuda::device_info(device);
    return std::tuple(info.name, info.capability, info.sms);
  });

  py::class_<Allocation>(module, "Allocation")
      .def(py::init<int, int64_t>())
      .def(py::init<int, int64_t, Address>())
      .def_property_readonly("pointer", [](const Allocation& allocation) { return uintptr_t(allocation.data); });
  py::class_<Watch>(module, "Watch").def_property_readonly("done", [](const Watch& watch) {
    return watch.done->load();
  });

  py::class_<cuda::Event>(module, "Event")
      .def(py::init<int>())
      .def(
          "record", [](cuda::Event& event, Where where) { event.record(unpack(where)); }, WithoutGil())
      .def(
          "block", [](cuda::Event& event, Where where) { event.block(unpack(where)); }, WithoutGil())
      .def_property_readonly("done", &cuda::Event::done);

  def_on_device(
      module, "synchronize_device", +[](Stream) {
        const cuda::RelaxedCaptureMode relaxed;  // Another device may be in a capture.
        cuda::synchronize_device();
      });
  def_on_device(
      module, "order_streams",
      +[](Stream earlier, uintptr_t later) { cuda::order_streams(earlier, unpack(Where{earlier.device, later})); });
  def_on_device(module, "is_capturing", +[](Stream stream) { return cuda::is_capturing(stream); });
  def_on_device(
      module, "watch", +[](Stream stream) {
        const auto done = cuda::watch(stream);
        return done ? std::optional(Watch{done}) : std::nullopt;
      });
  def_on_device(module, "allocate_pinned", +[](Stream, int bytes) { return uintptr_t(cuda::allocate_pinned(bytes)); });
  def_launch(module, "upload", upload);
  def_launch(module, "download", download);
  def_launch(module, "copy_from_peer", copy_from_peer);
  def_launch(module, "fill_zero", fill_zero);
  def_launch(module, "next_philox_offset", next_philox_offset);
  def_launch(module, "matmul", matmul);
  bind_plans(module);
}

}  // namespace mixprec::bindings
