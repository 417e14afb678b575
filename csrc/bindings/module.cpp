#include <pybind11/numpy.h>

#include "bindings/hooks.hpp"
#include "cpu/cpu.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cuda/runtime/driver_version.hpp"
#include "ops/errors.hpp"

using namespace mixprec;
using namespace pybind11::literals;
namespace py = pybind11;

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const ops::TypeError& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
  });
  module.def(
      "address", [](const py::array& array) { return reinterpret_cast<uintptr_t>(array.data()); },
      py::arg().noconvert());
  module.attr("MOST_THREADS") = cpu::kMostThreads;
  module.def("get_num_threads", cpu::get_num_threads);
  module.def("set_num_threads", cpu::set_num_threads);
  module.def("cpu_isas", cpu::isas);
  module.def("get_cpu_isa", cpu::get_isa);
  module.def("set_cpu_isa", cpu::set_isa);
  module.def("connect", [](const py::kwargs& given) {
#define MIXPREC_CONNECT(name) \
  if (given.contains(#name)) bindings::hooks().name = py::object(given[#name]).release();
    MIXPREC_FOR_EACH_HOOK(MIXPREC_CONNECT)
  });
  bindings::bind_enums(module);
  bindings::bind_arguments(module);
  bindings::bind_arrays(module);
  bindings::bind_views(module);
  bindings::bind_keepalive(module);
  bindings::bind_memory(module);
  bindings::bind_cast(module);
  bindings::bind_quantize(module);
  bindings::bind_quantized(module);
  bindings::bind_matmul(module);
  bindings::bind_conv(module);
  bindings::bind_linear(module);
  bindings::bind_packed_weight(module);
  bindings::bind_rowwise(module);
  bindings::bind_reduce(module);
  bindings::bind_stats(module);
  bindings::bind_arch(module);
  bindings::bind_gradients(module);
  bindings::bind_loss_scaler(module);
  bindings::bind_adamw(module);
  bindings::bind_torch_state(module);
  bindings::bind_dlpack(module);
  bindings::bind_testing(module);
  py::dict build("compiler"_a = MIXPREC_COMPILER, "cuda"_a = py::none(), "architectures"_a = py::none());
  module.attr("BUILD") = build;
#ifdef MIXPREC_WITH_CUDA
  bindings::bind_cuda(module);
  module.def("driver_version", cuda::driver_version);
  module.attr("HAS_CUDA") = true;
  build["cuda"] = MIXPREC_NVCC, build["architectures"] = MIXPREC_ARCHITECTURES;
#else
  module.attr("HAS_CUDA") = false;
#endif
}
