// Copies and new memory for Views.
#include "ops/memory.hpp"

#include "bindings/call.hpp"
#include "cuda/cuda.hpp"

namespace mixprec::bindings {

void bind_memory(py::module_& module) {
  module.def("dtype_of", [](std::string_view function, std::string_view name, const View& view) {
    return Call(function).dtype_of(name, view);
  });
  module.def("copy", [](const View& source, const View& target) {
    Call call("copy");
    ops::copy(call, source, target, ops::CtrlC::kWaits);
  });
  // A kernel moves the counter's value to new memory, and advances the counter.
  module.def("next_philox_offset", [](py::handle site, Address counter) {
    Call call("Generator");
    call.run_at(site);
    const ops::TensorView offset = call.scratch({}, ops::kInt64Item);
    call.with_gpu(call.device(),
                  [&] { cuda::next_philox_offset(pointer<uint64_t>(counter), offset.as<uint64_t>(), call.stream()); });
    return View(offset);
  });
}

}  // namespace mixprec::bindings
